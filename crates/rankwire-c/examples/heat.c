// Heat spreads over a periodic square, which is cut among the ranks. Run it alone, or under a launcher:
//
//     rankwire run -n 4 -- ./heat

#include <math.h>
#include <rankwire.h>
#include <stdio.h>
#include <stdlib.h>

enum { EDGE = 96, STEPS = 200 };

static void must(rankwire_status status) {
    if (status != RANKWIRE_OK) {
        fprintf(stderr, "heat: %s\n", rankwire_last_error());
        exit(1);
    }
}

int main(void) {
    rankwire_group *world;
    rankwire_grid *grid;
    rankwire_halo *halo;
    rankwire_range mine[2];
    rankwire_halo_info array;
    size_t rank;
    must(rankwire_join(&world));
    must(rankwire_rank(world, &rank));
    must(rankwire_grid_create(world, 2, (size_t[]){0, 0}, (bool[]){true, true}, NULL, NULL, &grid));
    must(rankwire_grid_block(grid, (size_t[]){EDGE, EDGE}, mine));
    must(rankwire_halo_create(grid, world, (size_t[]){mine[0].len, mine[1].len}, NULL, &halo));
    must(rankwire_halo_describe(halo, &array));

    const size_t rows = array.shape[0], columns = array.shape[1];
    const double turn = 2 * acos(-1) / EDGE;
    double *u = calloc(array.cells, sizeof *u), *next = calloc(array.cells, sizeof *next);
    if (!u || !next) return 1;
    for (size_t i = 1; i < rows - 1; i++)
        for (size_t j = 1; j < columns - 1; j++)
            u[i * columns + j] = sin(turn * (mine[0].start + i)) * sin(turn * (mine[1].start + j));

    double energy = 0;
    for (int step = 0; step < STEPS; step++) {
        must(rankwire_halo_exchange(halo, world, rankwire_host(u, array.cells, RANKWIRE_F64), NULL));
        energy = 0;
        for (size_t i = 1; i < rows - 1; i++)
            for (size_t at = i * columns + 1; at < (i + 1) * columns - 1; at++) {
                next[at] = (u[at - columns] + u[at - 1] + u[at] + u[at + 1] + u[at + columns]) / 5;
                energy += next[at] * next[at];
            }
        double *old = u;
        u = next, next = old;
    }
    must(rankwire_all_reduce(world, rankwire_host(&energy, 1, RANKWIRE_F64), RANKWIRE_SUM, NULL));

    // Each step scales this wave by one factor.
    double expected = EDGE * EDGE / 4 * pow((1 + 4 * cos(turn)) / 5, 2 * STEPS);
    if (rank == 0) printf("energy %.9f, expected %.9f\n", energy, expected);
    free(u);
    free(next);
    must(rankwire_free(halo));
    must(rankwire_free(grid));
    must(rankwire_free(world));
    return fabs(energy / expected - 1) < 1e-10 ? 0 : 1;
}
