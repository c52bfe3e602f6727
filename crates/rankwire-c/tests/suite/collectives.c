#include "suite.h"

// The sum over the first `ranks` ranks of `100 * rank + i`.
static size_t total(size_t ranks, size_t i) { return 100 * ranks * (ranks - 1) / 2 + ranks * i; }

static rankwire_array mine(Rank *r, size_t len) { return ramp(r, len, 100 * r->me); }

static void copies(Rank *r) {
    size_t n = r->size, last = n - 1, at_root = r->me == last;
    rankwire_array one = mine(r, 3), all = mine(r, 3 * n), out = ramp(r, 3 * n, -1), block = mine(r, 3);
    rankwire_array gathered = ramp(r, 3 * n * at_root, -1), to_scatter = mine(r, 3 * n * at_root);
    OK(rankwire_barrier(r->group, r->stream));
    OK(rankwire_all_gather(r->group, one, out, r->stream));
    EXPECT(r, out, 3 * n, 100 * (i / 3) + i % 3);
    OK(rankwire_gather(r->group, one, gathered, last, r->stream));
    EXPECT(r, gathered, 3 * n * at_root, 100 * (i / 3) + i % 3);
    OK(rankwire_all_to_all(r->group, all, out, r->stream));
    EXPECT(r, out, 3 * n, 100 * (i / 3) + 3 * r->me + i % 3);
    OK(rankwire_scatter(r->group, to_scatter, block, last, r->stream));
    EXPECT(r, block, 3, 100 * last + 3 * r->me + i);
    OK(rankwire_broadcast(r->group, one, last, r->stream));
    EXPECT(r, one, 3, 100 * last + i);
    OK(rankwire_broadcast(r->group, all, r->me == 1 ? RANKWIRE_ROOT_HERE : RANKWIRE_ROOT_ELSEWHERE, r->stream));
    EXPECT(r, all, 3 * n, 100 + i);
}

static void reductions(Rank *r) {
    size_t n = r->size;
    rankwire_array in = mine(r, 5), out = ramp(r, 5, -9), all = mine(r, 5 * n), data = mine(r, 5);
    OK(rankwire_exclusive_scan(r->group, in, out, RANKWIRE_SUM, r->stream));
    EXPECT(r, out, 5, r->me ? total(r->me, i) : i - 9);
    OK(rankwire_scan(r->group, in, out, RANKWIRE_SUM, r->stream));
    EXPECT(r, out, 5, total(r->me + 1, i));
    OK(rankwire_reduce_into(r->group, in, out, RANKWIRE_MAX, 1, r->stream));
    EXPECT(r, out, 5, r->me == 1 ? 100 * (n - 1) + i : total(r->me + 1, i));
    OK(rankwire_reduce_scatter(r->group, all, out, RANKWIRE_SUM, r->stream));
    EXPECT(r, out, 5, total(n, 5 * r->me + i));
    OK(rankwire_all_reduce_into(r->group, in, out, RANKWIRE_SUM, r->stream));
    EXPECT(r, out, 5, total(n, i));
    OK(rankwire_reduce(r->group, data, RANKWIRE_SUM, 1, r->stream));
    EXPECT(r, data, 5, r->me == 1 ? total(n, i) : 100 * r->me + i);
    OK(rankwire_all_reduce(r->group, in, RANKWIRE_MIN, r->stream));
    EXPECT(r, in, 5, i);
}

static void each_constant_is_its_reduction(Rank *r) {
    rankwire_group *pair;
    OK(rankwire_split(r->group, r->me < 2 ? 0 : RANKWIRE_NONE, 0, &pair));
    keep(r, pair);
    const int32_t inputs[2][3] = {{12, 0, 0}, {10, 4, 0}};
    const struct {
        rankwire_reduction reduction;
        int32_t result[3];
    } cases[] = {{RANKWIRE_SUM, {22, 4}},        {RANKWIRE_PRODUCT, {120, 0}},  {RANKWIRE_MIN, {10, 0}},
                 {RANKWIRE_MAX, {12, 4}},        {RANKWIRE_AVERAGE, {11, 2}},   {RANKWIRE_BIT_AND, {8, 0}},
                 {RANKWIRE_BIT_OR, {14, 4}},     {RANKWIRE_BIT_XOR, {6, 4}},    {RANKWIRE_LOGICAL_AND, {1, 0}},
                 {RANKWIRE_LOGICAL_OR, {1, 1}},  {RANKWIRE_LOGICAL_XOR, {0, 1}}};
    rankwire_array in = array_of(r, inputs[r->me % 2], 3, RANKWIRE_I32), out = ramp(r, 3, -1);
    for (size_t c = 0; c < sizeof cases / sizeof *cases; c++) {
        OK(rankwire_all_reduce_into(pair, in, out, cases[c].reduction, r->stream));
        EXPECT(r, out, 3, r->me < 2 ? cases[c].result[i] : (int32_t)i - 1);
    }
}

static void each_constant_is_its_type(Rank *r) {
    const struct {
        rankwire_type type;
        const char *name;
    } cases[] = {{RANKWIRE_BYTE, "of 1-byte type"}, {RANKWIRE_I8, "of i8,"},   {RANKWIRE_U8, "of u8,"},
                 {RANKWIRE_I16, "of i16,"},         {RANKWIRE_U16, "of u16,"}, {RANKWIRE_I32, "of i32,"},
                 {RANKWIRE_U32, "of u32,"},         {RANKWIRE_I64, "of i64,"}, {RANKWIRE_U64, "of u64,"},
                 {RANKWIRE_F16, "of f16,"},         {RANKWIRE_BF16, "of bf16,"}, {RANKWIRE_F32, "of f32,"},
                 {RANKWIRE_F64, "of f64,"},         {RANKWIRE_COMPLEX_F32, "of Complex<f32>"},
                 {RANKWIRE_COMPLEX_F64, "of Complex<f64>"}, {RANKWIRE_LOCATED_I32, "of Located<i32>"},
                 {RANKWIRE_LOCATED_I64, "of Located<i64>"}, {RANKWIRE_LOCATED_F32, "of Located<f32>"},
                 {RANKWIRE_LOCATED_F64, "of Located<f64>"}};
    rankwire_type atom, again, other;
    OK(rankwire_struct_type(24, "Atom", &atom));
    OK(rankwire_struct_type(24, "Atom", &again));
    OK(rankwire_struct_type(24, "Bond", &other));
    CHECK(atom == again && atom != other);
    for (size_t c = 0; c < sizeof cases / sizeof *cases; c++)
        INVALID(rankwire_copy(rankwire_host(NULL, 0, cases[c].type), rankwire_host(NULL, 0, atom), NULL), cases[c].name);

    struct {
        double value;
        uint64_t location;
    } least = {r->me == 1 ? -2.5 : 1.0, 70 + r->me};
    rankwire_array located = array_of(r, &least, 1, RANKWIRE_LOCATED_F64);
    OK(rankwire_all_reduce(r->group, located, RANKWIRE_MIN, r->stream));
    download(r, located, &least, 1, RANKWIRE_LOCATED_F64);
    CHECK(least.value == -2.5 && least.location == 71);
}

// Rank 0 has nothing, and with its own memory passes null pointers.
static void varying_counts(Rank *r) {
    size_t n = r->size, last = n - 1, sum = n * last / 2, counts[RANKS], own[RANKS], arrived[RANKS];
    int32_t laid[LONGEST];
    for (size_t rank = 0, at = 0; rank < n; rank++) {
        counts[rank] = rank, own[rank] = r->me;
        for (size_t i = 0; i < rank; i++) laid[at++] = 100 * rank + i;
    }
    size_t at_root = r->me == last;
    rankwire_array in = mine(r, r->me), out = ramp(r, sum, -1), gathered = ramp(r, sum * at_root, -1);
    rankwire_array back = ramp(r, r->me, -1), dealt = mine(r, sum), collected = ramp(r, n * r->me, -1);
    OK(rankwire_all_gather_varying(r->group, in, out, counts, r->stream));
    EXPECT(r, out, sum, laid[i]);
    OK(rankwire_gather_varying(r->group, in, gathered, at_root ? counts : NULL, last, r->stream));
    EXPECT(r, gathered, sum * at_root, laid[i]);
    OK(rankwire_scatter_varying(r->group, gathered, at_root ? counts : NULL, back, last, r->stream));
    EXPECT(r, back, r->me, 100 * r->me + i);

    size_t first = r->me * (r->me - 1) / 2;
    OK(rankwire_all_to_all_varying(r->group, dealt, counts, collected, own, r->stream));
    EXPECT(r, collected, n * r->me, 100 * (i / r->me) + first + i % r->me);
    rankwire_buffer *moved = new_buffer(r, 0, RANKWIRE_I32);
    OK(rankwire_migrate(r->group, dealt, counts, moved, arrived, r->stream));
    CHECK(memcmp(arrived, own, n * sizeof *own) == 0);
    EXPECT(r, rankwire_whole(moved), n * r->me, 100 * (i / r->me) + first + i % r->me);
}

static void exact_sums(Rank *r) {
    double terms[] = {1e100, 1, -1e100}, weights[] = {2, 3, 2}, result;
    rankwire_array a = array_of(r, terms, 3, RANKWIRE_F64), b = array_of(r, weights, 3, RANKWIRE_F64);
    OK(rankwire_exact_sum(r->group, a, &result, r->stream));
    CHECK(result == r->size);
    OK(rankwire_exact_dot(r->group, a, b, &result, r->stream));
    CHECK(result == 3 * r->size);
    OK(rankwire_exact_sum(r->group, array_of(r, terms, r->me ? 3 : 0, RANKWIRE_F64), &result, r->stream));
    CHECK(result == r->size - 1);
}

// Strings of digits, joined: associative, and not commutative.
static int join_digits(void *total, const void *next, size_t count, void *base) {
    for (size_t i = 0; i < count; i++) {
        int32_t *joined = (int32_t *)total + i, digits = ((const int32_t *)next)[i];
        for (int32_t left = digits; left; left /= *(int32_t *)base) *joined *= *(int32_t *)base;
        *joined += digits;
    }
    return 0;
}

static void a_reduction_of_our_own(Rank *r) {
    int32_t base = 10, expected = 0, digits[2] = {r->me + 1, r->me + 1};
    for (size_t rank = 0; rank < r->size; rank++) expected = 10 * expected + rank + 1;
    rankwire_collective join = {.operation = RANKWIRE_ALL_REDUCE, .merge = join_digits, .context = &base};
    rankwire_request *request;
    join.output = rankwire_host(digits, 1, RANKWIRE_I32);
    OK(rankwire_run(r->group, &join, NULL));
    join.output = rankwire_host(digits + 1, 1, RANKWIRE_I32);
    OK(rankwire_start(r->group, &join, NULL, &request));
    OK(rankwire_request_wait(keep(r, request)));
    CHECK(digits[0] == expected && digits[1] == expected);
}

static void requests_and_batches(Rank *r) {
    size_t n = r->size, counts[RANKS];
    rankwire_array in = mine(r, 4), out = ramp(r, 4, -1), all = ramp(r, 4 * n, -1), data = mine(r, 4);
    rankwire_request *started, *planned;
    bool done = false;
    for (size_t rank = 0; rank < n; rank++) counts[rank] = 4;
    rankwire_collective gather = {.operation = RANKWIRE_ALL_GATHER_VARYING, .input = in, .output = all, .receive_counts = counts};
    OK(rankwire_start(r->group, &gather, r->stream, &started));
    memset(counts, 0xff, sizeof counts);
    while (!done) OK(rankwire_request_test(started, &done));
    OK(rankwire_request_wait(keep(r, started)));
    EXPECT(r, all, 4 * n, 100 * (i / 4) + i % 4);

    OK(rankwire_plan(r->group, &(rankwire_collective){.operation = RANKWIRE_ALL_REDUCE, .output = data}, &planned));
    EXPECT(r, data, 4, 100 * r->me + i);
    OK(rankwire_request_start(keep(r, planned), r->group, r->stream));
    OK(rankwire_request_wait(planned));
    OK(rankwire_request_run(planned, r->group, r->stream));
    EXPECT(r, data, 4, n * total(n, i));

    rankwire_array spread = mine(r, 2);
    rankwire_collective both[] = {{.operation = RANKWIRE_ALL_REDUCE, .input = in, .output = out, .reduction = RANKWIRE_MAX},
                                  {.operation = RANKWIRE_BROADCAST, .output = spread, .root = 1}};
    OK(rankwire_batch(r->group, both, 2, r->stream));
    EXPECT(r, out, 4, 100 * (n - 1) + i);
    EXPECT(r, spread, 2, 100 + i);
}

static void several_arrays(Rank *r) {
    rankwire_array arrays[2];
    const rankwire_stream *streams[] = {r->stream, r->stream};
    arrays[0] = mine(r, 4);
    arrays[1] = ramp(r, 4, 100 * r->me + 7);
    OK(rankwire_broadcast_arrays(r->group, arrays, 2, 1, 1, streams));
    EXPECT(r, arrays[0], 4, 107 + i);
    OK(rankwire_all_reduce_arrays(r->group, arrays, 2, RANKWIRE_SUM, NULL));
    EXPECT(r, arrays[1], 4, 2 * r->size * (107 + i));
}

static void buffers(Rank *r) {
    rankwire_buffer *buffer = new_buffer(r, 4 + r->me, RANKWIRE_I32), *equal;
    rankwire_buffer_info info;
    rankwire_array whole = rankwire_whole(buffer);
    OK(rankwire_buffer_describe(buffer, &info));
    CHECK(info.len == 4 + r->me && info.capacity == 3 + r->size && info.memory == r->memory);
    CHECK(info.peers[r->me] == info.data && info.peer_table);
    OK(rankwire_copy(rankwire_host((int32_t[]){1, 2}, 2, RANKWIRE_I32), rankwire_view(buffer, 1, 2), r->stream));
    OK(rankwire_all_reduce(r->group, rankwire_view(buffer, 2, 1), RANKWIRE_SUM, r->stream));
    OK(rankwire_grow(r->group, buffer, 100, 2));
    EXPECT(r, whole, 100, i == 1 ? 1 : i == 2 ? 2 * r->size : 0);
    OK(rankwire_buffer_describe(buffer, &info));
    CHECK(info.capacity == 200);
    OK(rankwire_barrier(r->group, NULL));
    if (r->memory == RANKWIRE_HOST && r->one_host) CHECK(((int32_t *)info.peer_table[r->next])[1] == 1);

    OK(rankwire_alloc_equal(r->group, r->memory, 3, RANKWIRE_I32, &equal));
    OK(rankwire_grow_equal(r->group, keep(r, equal), 9, 1));
    EXPECT(r, rankwire_whole(equal), 9, 0);
}

static void expect_members(Rank *r, rankwire_group *group, size_t size, size_t rank, size_t first) {
    size_t found_size, found_rank, members[RANKS] = {RANKWIRE_NONE};
    OK(rankwire_size(keep(r, group), &found_size));
    OK(rankwire_rank(group, &found_rank));
    OK(rankwire_world_ranks(group, members));
    CHECK(found_size == size && found_rank == rank && members[0] == first);
}

static void groups(Rank *r) {
    rankwire_group *part;
    size_t last = r->size - 1;
    OK(rankwire_split(r->group, 0, -(int64_t)r->me, &part));
    expect_members(r, part, r->size, last - r->me, last);
    OK(rankwire_split_scope(r->group, RANKWIRE_ALONE, &part));
    expect_members(r, part, 1, 0, r->me);
    OK(rankwire_leaders(r->group, 5, &part));
    expect_members(r, part, 1, r->me != 0, r->me ? RANKWIRE_NONE : 0);
    if (r->me < 2) {
        OK(rankwire_part(r->group, (size_t[]){1, 0}, 2, &part));
        expect_members(r, part, 2, 1 - r->me, 1);
    }
    OK(rankwire_set_p2p(r->group, 3));
    OK(rankwire_set_within_host(r->group, true));
    if (r->memory == RANKWIRE_HOST) return;

    int32_t gpu;
    size_t sharing, gpus;
    OK(rankwire_get_gpu(r->group, &gpu));
    OK(rankwire_set_gpu(r->group, gpu));
    OK(rankwire_split_scope(r->group, RANKWIRE_THIS_GPU, &part));
    OK(rankwire_size(keep(r, part), &sharing));
    OK(rankwire_split_scope(r->group, RANKWIRE_GPU_LEADERS, &part));
    OK(rankwire_size(keep(r, part), &gpus));
    CHECK((sharing == r->size) == (gpus == 1));
}

typedef struct {
    Rank *r;
    rankwire_array data;
} Step;

static int sum_step(rankwire_group *group, void *context) {
    Step *step = context;
    CHECK(group == step->r->group);
    INVALID(rankwire_free(group), "is lent");
    return rankwire_all_reduce(group, step->data, RANKWIRE_SUM, step->r->stream);
}

static void graphs(Rank *r) {
    Step step = {r, mine(r, 4)};
    rankwire_graph *graph;
    if (r->memory == RANKWIRE_HOST) {
        INVALID(rankwire_capture(r->group, r->stream, sum_step, &step, &graph), "is no GPU stream");
        return;
    }
    OK(rankwire_capture(r->group, r->stream, sum_step, &step, &graph));
    EXPECT(r, step.data, 4, 100 * r->me + i);
    OK(rankwire_graph_launch(keep(r, graph), r->group, r->stream));
    OK(rankwire_graph_launch(graph, r->group, r->stream));
    EXPECT(r, step.data, 4, r->size * total(r->size, i));
}

const Scenario COLLECTIVES[] = {
    {"copies", copies},
    {"reductions", reductions},
    {"each constant is its reduction", each_constant_is_its_reduction},
    {"each constant is its type", each_constant_is_its_type},
    {"varying counts", varying_counts},
    {"exact sums", exact_sums},
    {"a reduction of our own", a_reduction_of_our_own},
    {"requests and batches", requests_and_batches},
    {"several arrays", several_arrays},
    {"buffers", buffers},
    {"groups", groups},
    {"graphs", graphs},
    {NULL, NULL},
};
