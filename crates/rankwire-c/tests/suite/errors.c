#include <math.h>

#include "suite.h"

static void bad_handles(Rank *r) {
    rankwire_stream *stream, *reused;
    size_t number;
    void *raw;
    INVALID(rankwire_rank(NULL, &number), "`group` is null");
    INVALID(rankwire_rank(r->group, NULL), "`rank` is null");
    INVALID(rankwire_rank((rankwire_group *)&number, &number), "is not a handle");
    INVALID(rankwire_rank((rankwire_group *)UINTPTR_MAX, &number), "is not a handle");
    INVALID(rankwire_rank((rankwire_group *)r->stream, &number), "is a stream, not a group");
    INVALID(rankwire_free(NULL), "is null");
    INVALID(rankwire_free(&number), "is not a handle");

    OK(rankwire_stream_create(r->group, RANKWIRE_HOST, &stream));
    OK(rankwire_free(stream));
    INVALID(rankwire_free(stream), "has been freed");
    OK(rankwire_stream_create(r->group, RANKWIRE_HOST, &reused));
    INVALID(rankwire_stream_raw(stream, &raw), "`stream` has been freed");
    OK(rankwire_stream_raw(keep(r, reused), &raw));
    CHECK(raw == NULL);
    OK(rankwire_stream_raw(r->stream, &raw));
    CHECK((raw != NULL) == (r->memory == RANKWIRE_GPU));

    INVALID(rankwire_set_timeout(r->group, NAN), "`seconds`");
    INVALID(rankwire_set_timeout(r->group, 0), "`seconds`");
    INVALID(rankwire_set_gpu(r->group, -1), "negative");
    INVALID(rankwire_vector_type(99, 3, &(rankwire_type){0}), "`number` is 99");
    INVALID(rankwire_struct_type(0, "Nothing", &(rankwire_type){0}), "has 0 bytes");
    INVALID(rankwire_struct_type(4, NULL, &(rankwire_type){0}), "`name` is null");
}

// Only rank 0 makes each mistake. The others hear why, and the group goes on working.
static void one_ranks_mistakes(Rank *r) {
    int32_t values[4] = {0};
    bool errs = r->me == 0;
    rankwire_array good = ramp(r, 2, 1), unmade;
    rankwire_buffer *buffer = new_buffer(r, 2, RANKWIRE_I32), *freed, *made = buffer;
    rankwire_buffer_info info;
    memset(&unmade, 0, sizeof unmade);
    OK(rankwire_buffer_describe(buffer, &info));
    OK(rankwire_alloc(r->group, r->memory, 2, RANKWIRE_I32, &freed));
    OK(rankwire_free(freed));
    const struct {
        rankwire_array array;
        const char *text;
    } cases[] = {
        {rankwire_host(NULL, 2, RANKWIRE_I32), "`start` is null"},
        {rankwire_host((char *)values + 1, 2, RANKWIRE_I32), "not aligned"},
        {rankwire_host(values, SIZE_MAX, RANKWIRE_I32), "overflows"},
        {rankwire_host(values, 2, 77), "is 77, which is no type"},
        {rankwire_host(values, 2, UINT32_MAX), "which is no type"},
        {rankwire_gpu(values, 2, RANKWIRE_I32), "is not in the memory of a GPU"},
        {rankwire_whole(freed), "`buffer` has been freed"},
        {rankwire_whole((rankwire_buffer *)r->stream), "is a stream, not a buffer"},
        {rankwire_view(buffer, 1, 2), "the length is 2"},
        {rankwire_view(buffer, 1, SIZE_MAX), "the length is 2"},
        {unmade, "have not been set by rankwire"},
    };
    for (size_t c = 0; c < sizeof cases / sizeof *cases; c++)
        REFUSED(r, rankwire_all_reduce(r->group, errs ? cases[c].array : good, RANKWIRE_SUM, r->stream), cases[c].text);
    if (r->memory == RANKWIRE_GPU)
        REFUSED(r, rankwire_broadcast(r->group, errs ? rankwire_host(info.data, 2, RANKWIRE_I32) : good, 0, r->stream), "not the host's");

    rankwire_group *part;
    rankwire_grid *grid;
    rankwire_request *request;
    double sum;
    rankwire_collective collective = {.operation = errs ? 99 : RANKWIRE_ALL_REDUCE, .output = good};
    REFUSED(r, rankwire_all_reduce(r->group, good, errs ? 11 : RANKWIRE_SUM, r->stream), "`reduction` is 11");
    REFUSED(r, rankwire_barrier(r->group, errs ? (rankwire_stream *)buffer : NULL), "is a buffer, not a stream");
    REFUSED(r, rankwire_run(r->group, &collective, r->stream), "`operation` is 99");
    REFUSED(r, rankwire_plan(r->group, &collective, &request), "`operation` is 99");
    REFUSED(r, rankwire_batch(r->group, errs ? NULL : &collective, 1, r->stream), "`collectives` is null");
    REFUSED(r, rankwire_exact_sum(r->group, rankwire_host(&(double){1}, 1, RANKWIRE_F64), errs ? NULL : &sum, NULL), "`result` is null");
    REFUSED(r, rankwire_split(r->group, 0, 0, errs ? NULL : &part), "`part` is null");
    REFUSED(r, rankwire_split_scope(r->group, errs ? 4 : RANKWIRE_ALONE, &part), "`scope` is 4");
    REFUSED(r, rankwire_grid_create(r->group, errs ? SIZE_MAX : 1, (size_t[]){0}, NULL, NULL, NULL, &grid), "the limit is 6");
    REFUSED(r, rankwire_grow(r->group, errs ? freed : buffer, 50, 1), "has been freed");
    REFUSED(r, rankwire_alloc(r->group, errs ? 2 : r->memory, 1, RANKWIRE_I32, &made), "`memory` is 2");
    CHECK(made == NULL);

    // Buffers are still numbered alike on all ranks.
    OK(rankwire_grow(r->group, new_buffer(r, 1, RANKWIRE_I32), 9, 1));
    OK(rankwire_all_reduce(r->group, good, RANKWIRE_SUM, r->stream));
    EXPECT(r, good, 2, r->size * (1 + i));
}

static void the_librarys_own_checks(Rank *r) {
    double values[4] = {0};
    rankwire_array two = rankwire_host(values, 2, RANKWIRE_F64);
    rankwire_buffer *huge;
    INVALID(rankwire_all_reduce_into(r->group, two, rankwire_host(values + 1, 2, RANKWIRE_F64), RANKWIRE_SUM, NULL), "overlaps");
    INVALID(rankwire_all_reduce_into(r->group, two, rankwire_host(values + 2, 2, RANKWIRE_I64), RANKWIRE_SUM, NULL), "of i64, not f64");
    INVALID(rankwire_all_gather(r->group, two, rankwire_host(values + 2, 2, RANKWIRE_F64), NULL), "has 2 elements, but needs");
    INVALID(rankwire_all_gather_varying(r->group, two, rankwire_host(values + 2, 2, RANKWIRE_F64), NULL, NULL), "`counts`");
    INVALID(rankwire_all_reduce(r->group, two, RANKWIRE_BIT_OR, NULL), "does not apply to f64");
    INVALID(rankwire_broadcast(r->group, two, -1, NULL), "`root`");
    rankwire_status status = rankwire_alloc(r->group, RANKWIRE_HOST, SIZE_MAX / 16, RANKWIRE_F64, &huge);
    FAILS(status, status == RANKWIRE_REFUSED && r->me > 0 ? status : RANKWIRE_OUT_OF_MEMORY, "out of host memory");
}

static void what_a_request_uses_stays(Rank *r) {
    rankwire_buffer *buffer;
    rankwire_stream *stream;
    rankwire_request *request;
    int32_t sum = 1;
    OK(rankwire_alloc(r->group, r->memory, 2, RANKWIRE_I32, &buffer));
    OK(rankwire_stream_create(r->group, r->memory, &stream));
    rankwire_collective collective = {.operation = RANKWIRE_ALL_REDUCE, .output = rankwire_whole(buffer)};
    OK(rankwire_start(r->group, &collective, stream, &request));
    INVALID(rankwire_free(buffer), "is in use");
    INVALID(rankwire_free(stream), "is in use");
    OK(rankwire_request_wait(request));
    OK(rankwire_synchronize(r->group, stream));
    OK(rankwire_free(stream));
    INVALID(rankwire_grow(r->group, buffer, 99, 1), "is in use");
    OK(rankwire_free(request));
    OK(rankwire_free(buffer));

    collective.output = rankwire_host(&sum, 1, RANKWIRE_I32);
    OK(rankwire_start(r->group, &collective, NULL, &request));
    OK(rankwire_free(request));
    CHECK(sum == (int32_t)r->size);
}

static rankwire_group *copy_of_world(Rank *r) {
    rankwire_group *group;
    OK(rankwire_split(r->group, 0, 0, &group));
    return group;
}

// Between hosts it stops the group.
static void a_bad_field(Rank *r) {
    rankwire_group *group = keep(r, copy_of_world(r));
    rankwire_halo *halo;
    uint64_t owned = r->me, needed = r->next;
    double values[2] = {0};
    OK(rankwire_halo_create_indexed(group, &owned, 1, &needed, 1, &halo));
    rankwire_status status = rankwire_halo_exchange(keep(r, halo), group, rankwire_host(r->me ? values : NULL, 2, RANKWIRE_F64), NULL);
    if (r->one_host) {
        REFUSED(r, status, "`field` is an array whose `start` is null");
    } else {
        CHECK((status ? status : rankwire_barrier(group, NULL)) != RANKWIRE_OK && strstr(rankwire_last_error(), "is null"));
    }
}

static int give_up(void *total, const void *next, size_t count, void *group) {
    (void)total, (void)next, (void)count;
    INVALID(rankwire_barrier(group, NULL), "`group` is in use");
    INVALID(rankwire_free(group), "is in use");
    return 1;
}

static void poisoned_groups(Rank *r) {
    float values[2] = {0};
    rankwire_group *group = keep(r, copy_of_world(r)), *survivors;
    FAILS(rankwire_all_reduce(group, rankwire_host(values, 1 + !r->me, RANKWIRE_F32), RANKWIRE_SUM, NULL), RANKWIRE_MISMATCH, "but rank");
    FAILS(rankwire_barrier(group, NULL), RANKWIRE_MISMATCH, "all_reduce");
    if (!r->one_host) return;

    group = keep(r, copy_of_world(r));
    rankwire_collective failing = {.operation = RANKWIRE_ALL_REDUCE, .output = rankwire_host(values, 2, RANKWIRE_F32), .merge = give_up, .context = group};
    CHECK(rankwire_run(group, &failing, NULL) != RANKWIRE_OK);
    CHECK(rankwire_barrier(group, NULL) != RANKWIRE_OK);

    group = keep(r, copy_of_world(r));
    OK(rankwire_set_timeout(group, r->me ? INFINITY : 0.02));
    if (r->me == 0) FAILS(rankwire_barrier(group, NULL), RANKWIRE_TIMEOUT, "rank 0 timed out");

    group = copy_of_world(r);
    if (r->me > 0) {
        size_t members[RANKS];
        FAILS(rankwire_barrier(group, NULL), RANKWIRE_GONE, "rank 0 left");
        OK(rankwire_shrink(group, &survivors));
        OK(rankwire_barrier(keep(r, survivors), NULL));
        OK(rankwire_world_ranks(survivors, members));
        CHECK(members[0] == 1 && members[r->size - 2] == r->size - 1);
    }
    OK(rankwire_free(group));
}

const Scenario ERRORS[] = {
    {"bad handles", bad_handles},
    {"one rank's mistakes", one_ranks_mistakes},
    {"the library's own checks", the_librarys_own_checks},
    {"what a request uses stays", what_a_request_uses_stays},
    {"a bad field", a_bad_field},
    {"poisoned groups", poisoned_groups},
    {NULL, NULL},
};
