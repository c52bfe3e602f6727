#include "suite.h"

static size_t in_order(const size_t *coordinates, void *unused) { return (void)unused, coordinates[0]; }

static size_t reversed(const size_t *coordinates, void *size) { return *(size_t *)size - 1 - coordinates[0]; }

// The ranks in one periodic column.
static rankwire_grid *column(Rank *r) {
    rankwire_grid *grid;
    OK(rankwire_grid_create(r->group, 2, (size_t[]){0, 1}, (bool[]){true, true}, in_order, NULL, &grid));
    return keep(r, grid);
}

static void geometry(Rank *r) {
    size_t place = r->size - 1 - r->me, at[2], rank, size;
    rankwire_grid *grid, *slice;
    rankwire_group *part;
    rankwire_grid_info info;
    rankwire_range block[2];
    rankwire_path paths[RANKS];
    OK(rankwire_grid_create(r->group, 2, (size_t[]){0, 1}, NULL, reversed, &r->size, &grid));
    OK(rankwire_grid_describe(keep(r, grid), &info));
    CHECK(info.dimensions == 2 && info.extents[0] == r->size && info.coordinates[0] == place);
    CHECK(!info.periodic[0] && info.partitioned[0] && !info.partitioned[1]);
    OK(rankwire_grid_coordinates_of(grid, 0, at));
    OK(rankwire_grid_rank_at(grid, at, &rank));
    CHECK(at[0] == r->size - 1 && at[1] == 0 && rank == 0);
    INVALID(rankwire_grid_coordinates_of(grid, r->size, at), "not on the grid");
    OK(rankwire_grid_neighbour(grid, (ptrdiff_t[]){1, 0}, &rank));
    CHECK(rank == (r->me ? r->me - 1 : RANKWIRE_NONE));
    OK(rankwire_grid_block(grid, (size_t[]){5 * r->size, 7}, block));
    CHECK(block[0].start == 5 * place && block[0].len == 5 && block[1].start == 0 && block[1].len == 7);

    for (int forced = 1; forced >= 0; forced--) {
        OK(rankwire_grid_force_partitioned(grid, forced ? 1 : RANKWIRE_NONE));
        OK(rankwire_grid_describe(grid, &info));
        CHECK(info.partitioned[1] == forced);
    }
    OK(rankwire_grid_sub(grid, r->group, (size_t[]){0}, 1, &part, &slice));
    OK(rankwire_rank(keep(r, part), &rank));
    OK(rankwire_size(part, &size));
    OK(rankwire_grid_describe(keep(r, slice), &info));
    CHECK(rank == place && size == r->size && info.dimensions == 1);
    OK(rankwire_grid_paths(grid, r->group, r->memory, paths));
    CHECK(paths[r->me] == (r->memory == RANKWIRE_GPU ? RANKWIRE_PATH_SAME_GPU : RANKWIRE_PATH_SAME_HOST));
}

static void sums_can_stay_local(Rank *r) {
    rankwire_grid *grid = column(r), *local;
    rankwire_array data = ramp(r, 1, r->me);
    OK(rankwire_grid_with_local_sums(grid, &local));
    OK(rankwire_grid_all_reduce(keep(r, local), r->group, data, RANKWIRE_SUM, r->stream));
    EXPECT(r, data, 1, r->me);
    OK(rankwire_grid_all_reduce(local, r->group, data, RANKWIRE_MAX, r->stream));
    OK(rankwire_grid_all_reduce(grid, r->group, data, RANKWIRE_SUM, r->stream));
    EXPECT(r, data, 1, r->size * (r->size - 1));
}

static void random_numbers_repeat_and_differ_by_rank(Rank *r) {
    rankwire_grid *grid = column(r);
    rankwire_random *first, *again;
    uint64_t bits, all[RANKS];
    double number;
    OK(rankwire_grid_random(grid, 7, &first));
    OK(rankwire_grid_random(grid, 7, &again));
    OK(rankwire_random_bits(keep(r, first), &bits));
    OK(rankwire_random_uniform(keep(r, again), &number));
    CHECK(number == (double)(bits >> 11) / (double)(1ull << 53));
    OK(rankwire_all_gather(r->group, rankwire_host(&bits, 1, RANKWIRE_U64), rankwire_host(all, r->size, RANKWIRE_U64), NULL));
    CHECK(all[r->next] != bits);
}

static void channels_by_direction(Rank *r) {
    rankwire_grid *grid = column(r);
    rankwire_array out = ramp(r, 2, 100 * r->me), into = ramp(r, 2, -1);
    rankwire_sender *sender;
    rankwire_receiver *receiver;
    OK(rankwire_grid_sender(grid, r->group, (ptrdiff_t[]){1, 0}, 0, out, NULL, RANKWIRE_HERE, &sender));
    OK(rankwire_grid_receiver(grid, r->group, (ptrdiff_t[]){-1, 0}, 0, into, NULL, RANKWIRE_HERE, &receiver));
    OK(rankwire_receiver_start(keep(r, receiver), into, r->stream));
    OK(rankwire_sender_start(keep(r, sender), out, r->stream));
    OK(rankwire_receiver_wait(receiver, into, r->stream));
    EXPECT(r, into, 2, 100 * r->previous + i);
}

// For a block of 2 by 3 with widths of 1 and 2, in an array of 4 by 7 that started as a ramp.
static size_t after_exchange(Rank *r, size_t index, bool corners, bool column_major) {
    size_t row = column_major ? index % 4 : index / 7, place = column_major ? index / 4 : index % 7;
    bool ghost_row = row == 0 || row == 3, ghost_place = place < 2 || place > 4;
    if (ghost_row && ghost_place && !corners) return 100 * r->me + index;
    size_t owner = row == 0 ? r->previous : row == 3 ? r->next : r->me;
    row = (row + 1) % 2 + 1, place = (place + 1) % 3 + 2;
    return 100 * owner + (column_major ? 4 * place + row : 7 * row + place);
}

static void cartesian_halos(Rank *r) {
    rankwire_grid *grid = column(r);
    rankwire_halo *halo;
    rankwire_halo_info info;
    OK(rankwire_halo_create(grid, r->group, (size_t[]){2, 3}, NULL, &halo));
    OK(rankwire_halo_describe(keep(r, halo), &info));
    CHECK(info.cells == 20 && info.shape[0] == 4 && info.shape[1] == 5 && info.shape[2] == 0);

    for (int way = 0; way < 3; way++) {
        rankwire_halo_options options = {(size_t[]){1, 2}, way == 1, way == 2 ? RANKWIRE_COLUMN_MAJOR : RANKWIRE_ROW_MAJOR};
        rankwire_field fields[2];
        memset(fields, 0, sizeof fields);
        for (int field = 0; field < 2; field++) fields[field].data = ramp(r, 28, 100 * r->me);
        OK(rankwire_halo_create(grid, r->group, (size_t[]){2, 3}, &options, &halo));
        keep(r, halo);
        if (way == 0) {
            for (int field = 0; field < 2; field++) OK(rankwire_halo_exchange(halo, r->group, fields[field].data, r->stream));
        } else if (way == 1) {
            OK(rankwire_halo_exchange_fields(halo, r->group, fields, 2, r->stream));
        } else {
            OK(rankwire_halo_start(halo, r->group, fields, 2, r->stream));
            if (r->me == 0) INVALID(rankwire_halo_finish(halo, r->group, NULL, 2, r->stream), "`fields` is null");
            OK(rankwire_halo_finish(halo, r->group, fields, 2, r->stream));
        }
        for (int field = 0; field < 2; field++) EXPECT(r, fields[field].data, 28, after_exchange(r, i, way == 1, way == 2));
    }
}

// Each rank owns two elements, and needs one of the next rank's.
static void indexed_halos(Rank *r) {
    uint64_t owned[] = {2 * r->me, 2 * r->me + 1}, needed = 2 * r->next;
    double positions[3][3] = {{r->me, 1, 2}}, shift[3] = {0, 0, 10};
    rankwire_type vector;
    rankwire_halo *halo;
    rankwire_field field;
    OK(rankwire_vector_type(RANKWIRE_F64, 3, &vector));
    field.data = array_of(r, positions, 3, vector);
    field.shifts = array_of(r, shift, 1, vector);
    OK(rankwire_halo_create_indexed(r->group, owned, 2, &needed, 1, &halo));
    OK(rankwire_halo_exchange_fields(keep(r, halo), r->group, &field, 1, r->stream));
    download(r, field.data, positions, 3, vector);
    CHECK(positions[2][0] == r->next && positions[2][1] == 1 && positions[2][2] == 12);

    needed++;
    rankwire_array forces = ramp(r, 3, 100 * r->me);
    OK(rankwire_halo_rebuild(halo, r->group, owned, 2, &needed, 1));
    OK(rankwire_halo_add_back(halo, r->group, forces, r->stream));
    EXPECT(r, forces, 3, 100 * r->me + i + (i == 1 ? 100 * r->previous + 2 : 0));
}

const Scenario GRIDS[] = {
    {"geometry", geometry},
    {"local sums", sums_can_stay_local},
    {"random numbers", random_numbers_repeat_and_differ_by_rank},
    {"channels by direction", channels_by_direction},
    {"Cartesian halos", cartesian_halos},
    {"indexed halos", indexed_halos},
    {NULL, NULL},
};
