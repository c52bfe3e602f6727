// Every collective in every form must leave just the bytes that the real MPI does, gaps included.
// Usage: matrix PLACEMENT, which is one of those in main.

#include "memory.h"

enum Operation { BCAST, GATHER, SCATTER, ALLGATHER, ALLTOALL, GATHERV, SCATTERV, ALLGATHERV, ALLTOALLV, REDUCE, ALLREDUCE, SCATTER_BLOCK, REDUCE_SCATTER };
// How ranks describe a record of two ints.
enum Types { PLAIN, GROUPED, BYTES, STRUCTS, SHIFTED, SWAPPED, GAPS };
enum Places { END_TO_END, REVERSED, OVERLAPPING };

struct Case {
    Operation operation;
    Types types;
    Places places;
    int records;
    bool in_place;
    MPI_Comm comm;
};

struct Description {
    MPI_Datatype type;
    int per_record;
};

Description describe(Types types, bool is_odd) {
    static MPI_Datatype pair = row_of(2, MPI_INT), mixed = pair_of(MPI_INT, 0, MPI_FLOAT, 4), wrapped = row_of(1, mixed);
    static MPI_Datatype shifted = pair_of(MPI_INT, 8, MPI_INT, 12), swapped = pair_of(MPI_INT, 4, MPI_INT, 0), gaps = pair_of(MPI_INT, 0, MPI_INT, 8);
    if (types == STRUCTS) return {is_odd ? mixed : wrapped, 1};
    if (types == GAPS) return {gaps, 1};
    if (types == PLAIN || !is_odd) return {MPI_INT, 2};
    return types == BYTES ? Description{MPI_BYTE, 8} : Description{types == GROUPED ? pair : types == SHIFTED ? shifted : swapped, 1};
}

// One side's arguments. Those that MPI must ignore stay as they are here.
struct Side {
    MPI_Datatype type = MPI_DATATYPE_NULL;
    int count = -1;
    std::vector<int> counts, starts;
    size_t ints = 4;

    Side() {}
    Side(Description description, const std::vector<int>& records, Places places)
        : type(description.type), count(records[0] * description.per_record), counts(records), starts(records) {
        int end = 0, blocks = records.size();
        for (int index = 0; index < blocks; index++) {
            int block = places == REVERSED ? blocks - 1 - index : index;
            counts[block] *= description.per_record;
            starts[block] = places == OVERLAPPING ? 0 : end * description.per_record;
            end += records[block] + (places == REVERSED);
        }
        ints += 3 * end;
    }
};

template <typename Pick> int make_call(const Case& c, int root, void* from, const Side& s, void* to, const Side& r, Pick pick) {
#define CALL(name, ...) pick(MPI_##name, PMPI_##name)(__VA_ARGS__, c.comm)
    const int *sends = s.counts.data(), *sources = s.starts.data(), *receives = r.counts.data(), *targets = r.starts.data();
    switch (c.operation) {
    case BCAST: return CALL(Bcast, to, r.count, r.type, root);
    case GATHER: return CALL(Gather, from, s.count, s.type, to, r.count, r.type, root);
    case SCATTER: return CALL(Scatter, from, s.count, s.type, to, r.count, r.type, root);
    case ALLGATHER: return CALL(Allgather, from, s.count, s.type, to, r.count, r.type);
    case ALLTOALL: return CALL(Alltoall, from, s.count, s.type, to, r.count, r.type);
    case GATHERV: return CALL(Gatherv, from, s.count, s.type, to, receives, targets, r.type, root);
    case SCATTERV: return CALL(Scatterv, from, sends, sources, s.type, to, r.count, r.type, root);
    case ALLGATHERV: return CALL(Allgatherv, from, s.count, s.type, to, receives, targets, r.type);
    case ALLTOALLV: return CALL(Alltoallv, from, sends, sources, s.type, to, receives, targets, r.type);
    case REDUCE: return CALL(Reduce, from, to, s.count, MPI_INT, MPI_SUM, root);
    case ALLREDUCE: return CALL(Allreduce, from, to, s.count, MPI_INT, MPI_SUM);
    case SCATTER_BLOCK: return CALL(Reduce_scatter_block, from, to, s.count, MPI_INT, MPI_SUM);
    default: return CALL(Reduce_scatter, from, to, sends, MPI_INT, MPI_SUM);
    }
}

void check(const Case& c, Memory& input, Memory& output, bool is_handled) {
    static int serial = 0;
    int rank, size;
    MPI_Comm_rank(c.comm, &rank), MPI_Comm_size(c.comm, &size);
    context = "in operation " + std::to_string(c.operation) + ", types " + std::to_string(c.types) + ", places " + std::to_string(c.places) +
              ", records " + std::to_string(c.records) + ", in place " + std::to_string(c.in_place) + ", ranks " + std::to_string(size);
    Operation op = c.operation;
    int root = ++serial / 2 % size;
    bool gathers = op == GATHER || op == GATHERV, scatters = op == SCATTER || op == SCATTERV, reduces = op >= REDUCE;
    bool swaps = op == ALLTOALL || op == ALLTOALLV, collects = gathers || op == ALLGATHER || op == ALLGATHERV;
    bool varies = (op >= GATHERV && op <= ALLTOALLV) || op == REDUCE_SCATTER, leads = rank == root || !(gathers || scatters || op == REDUCE);
    // Some blocks are empty.
    std::vector<int> all;
    for (int peer = 0; peer < size; peer++) all.push_back(c.records * (varies ? (peer + swaps * rank + serial) % 3 : 1));
    std::vector<int> own = {all[rank]};
    bool in_place = c.in_place && leads;
    Side s, r;
    if ((leads || !scatters) && (!in_place || scatters || reduces))
        s = Side(describe(c.types, rank % 2), scatters || swaps || op >= SCATTER_BLOCK ? all : own, c.places);
    if ((leads || scatters) && !(in_place && scatters))
        r = Side(describe(c.types, (rank + serial) % 2), collects || swaps ? all : own, c.places == OVERLAPPING ? END_TO_END : c.places);

    std::vector<int> sent(s.ints), received(std::max(s.ints, r.ints));
    for (size_t i = 0; i < sent.size(); i++) sent[i] = (i * 7 + serial) * 8 + rank;
    for (size_t i = 0; i < received.size(); i++) received[i] = -(i * 5 + serial) * 8 - rank;
    auto call = [&](void* from, void* to, auto pick) {
        from = in_place && !scatters ? MPI_IN_PLACE : scatters && !leads ? nullptr : from;
        to = in_place && scatters ? MPI_IN_PLACE : !scatters && !leads ? nullptr : to;
        return make_call(c, root, from, s, to, r, pick);
    };
    (is_handled ? handled : passed)++;
    int* result = output.fill(received);
    CHECK(call(input.fill(sent), result, [](auto preloaded, auto) { return preloaded; }) == MPI_SUCCESS);
    // Read at once, before the model's call gives a late result the time to arrive.
    output.holds(received);
    std::vector<int> found = output.host;
    CHECK(input.holds(sent));

    // The model of a reduce-scatter in place is one that is not: MPI leaves the rest of the buffer undefined.
    if (in_place && op >= SCATTER_BLOCK) sent = received, in_place = false;
    CHECK(call(sent.data(), received.data(), [](auto, auto real) { return real; }) == MPI_SUCCESS);
    CHECK(found == received);
}

int main(int, char** arguments) {
    std::string placement = arguments[1];
#ifdef WITH_GPU
    // Open MPI's smcuda turns itself off in a process that has no context yet.
    CHECK(cudaFree(nullptr) == cudaSuccess);
#endif
    start(MPI_THREAD_SINGLE);
    // Whether the input and the output are on the GPU. Only MPI can pack gaps there.
    std::map<std::string, std::pair<bool, bool>> placements = {
        {"host", {false, false}}, {"gpu", {true, true}}, {"by-rank", {me % 2, me % 2}}, {"by-side", {me % 2 == 0, me % 2}}, {"gpu-gaps", {true, true}}};
    Memory input{placements.at(placement).first}, output{placements.at(placement).second};
    bool on_host = placement == "host";
    std::vector<MPI_Comm> comms = {MPI_COMM_WORLD, split(me == 1, -me)};
    if (placement == "gpu-gaps") {
        for (Operation operation : {BCAST, GATHER, SCATTER}) check({operation, GAPS, END_TO_END, 3, false, MPI_COMM_WORLD}, input, output, false);
        return finish();
    }
    for (MPI_Comm comm : comms)
        for (int operation = BCAST; operation <= REDUCE_SCATTER; operation++)
            for (int types = PLAIN; types <= (operation >= REDUCE ? PLAIN : on_host ? GAPS : SHIFTED); types++)
                for (int places = END_TO_END; places <= (operation >= GATHERV && operation <= ALLTOALLV ? OVERLAPPING : END_TO_END); places++)
                    for (int records : {0, 1, 101, 5003, 70001})
                        for (int in_place = 0; in_place <= (operation != BCAST); in_place++) {
                            // Long scattered host data is left to MPI.
                            bool is_long = records > 101, is_left = is_long && types == GAPS && comm == MPI_COMM_WORLD;
                            if (is_long && !is_left && (types > BYTES || (places != END_TO_END && placement != "gpu"))) continue;
                            if (records > 5003 && (types != PLAIN || comm != MPI_COMM_WORLD)) continue;
                            if (!on_host && types != PLAIN && (records != 101 || comm != MPI_COMM_WORLD)) continue;
                            check({Operation(operation), Types(types), Places(places), records, in_place == 1, comm}, input, output, !is_left);
                        }
    return finish();
}
