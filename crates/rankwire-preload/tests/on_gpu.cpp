// What only GPU memory can show. Usage: on_gpu SCENARIO...

#include "memory.h"

const MPI_Comm WORLD = MPI_COMM_WORLD;

int* pinned(size_t count) {
    void* start;
    CHECK(cudaMallocHost(&start, count * sizeof(int)) == cudaSuccess);
    return (int*)start;
}

// The last element is written last, and read first.
void complete_on_return() {
    Memory input{true}, output{true};
    int* last = pinned(1);
    for (int count : {1, 1 << 24}) {
        int *own = input.fill(std::vector<int>(count, me + 1)), *total = output.fill(std::vector<int>(count, 0));
        int expected = ranks * (ranks + 1) / 2;
        for (int round = 0; round < 4; round++, expected *= ranks) {
            HANDLED(MPI_Allreduce(round ? MPI_IN_PLACE : own, total, count, MPI_INT, MPI_SUM, WORLD));
            CHECK(cudaStreamQuery(cudaStreamLegacy) == cudaSuccess);
            copy_bytes(last, total + count - 1, sizeof(int));
            CHECK(*last == expected);
        }
        CHECK(output.holds(std::vector<int>(count, expected / ranks)));
    }
}

void pinned_memory() {
    Memory memory{true};
    int *on_host = pinned(1), *on_gpu = memory.fill({1});
    *on_host = 1;
    HANDLED(MPI_Allreduce(MPI_IN_PLACE, me % 2 ? on_host : on_gpu, 1, MPI_INT, MPI_SUM, WORLD));
    CHECK(me % 2 ? *on_host == ranks : memory.holds({ranks}));
}

void mixed_mismatch() {
    MPI_Comm comm = split(0, me);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    for (bool on_gpu : {true, me == 0}) {
        Memory memory{on_gpu};
        char text[MPI_MAX_ERROR_STRING];
        int length, *data = memory.fill({1, 2});
        handled++, MPI_Error_string(MPI_Allreduce(MPI_IN_PLACE, data, me == 1 ? 2 : 1, MPI_INT, MPI_SUM, comm), text, &length);
        CHECK(strstr(text, "rank 0") && strstr(text, "rank 1") && memory.holds({1, 2}));
        HANDLED(MPI_Allreduce(MPI_IN_PLACE, data, 2, MPI_INT, MPI_SUM, comm));
        CHECK(memory.holds({ranks, 2 * ranks}));
    }
    MPI_Comm_free(&comm);
}

// It must come last.
void reset_before_finalize() {
    HANDLED(MPI_Barrier(WORLD));
    CHECK(cudaDeviceReset() == cudaSuccess);
    HANDLED(MPI_Barrier(WORLD));
}

int main(int, char** arguments) {
    start(MPI_THREAD_SINGLE);
    return run_scenarios(arguments + 1, {SCENARIO(complete_on_return), SCENARIO(pinned_memory), SCENARIO(mixed_mismatch), SCENARIO(reset_before_finalize)});
}
