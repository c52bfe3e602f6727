// One kernel on each rank passes rows round a ring, with no call from the host between the steps:
//
//     rankwire run -n 2 -- ./ring

#include <rankwire.h>

#include <cstdio>
#include <cstdlib>
#include <rankwire.cuh>

constexpr unsigned WIDTH = 256, STEPS = 5;
enum Slot : unsigned { FILLED, EMPTIED, SLOTS };

// Each rank's part of the buffer is its inbox. At each step, a row moves one rank on and grows by 1.
__global__ void pass_rows(rankwire::Signals signals, unsigned* const* inboxes, unsigned ranks, unsigned* row) {
    unsigned rank = signals.rank(), next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    row[threadIdx.x] = 1000 * rank + threadIdx.x;
    for (unsigned step = 1; step <= STEPS; step++) {
        rankwire::put(inboxes, row, WIDTH, next, 0);
        signals.signal(next, FILLED, step);
        // A wait fails if the other rank has gone.
        if (!signals.wait(previous, FILLED, step)) return;
        row[threadIdx.x] = inboxes[rank][threadIdx.x] + 1;
        signals.signal(previous, EMPTIED, step);
        if (!signals.wait(next, EMPTIED, step)) return;
    }
}

[[noreturn]] static void fail(const char* message) {
    fprintf(stderr, "ring: %s\n", message);
    exit(1);
}

static void must(rankwire_status status) {
    if (status != RANKWIRE_OK) fail(rankwire_last_error());
}

static void must(cudaError_t status) {
    if (status != cudaSuccess) fail(cudaGetErrorString(status));
}

int main() {
    rankwire_group* world;
    size_t rank, ranks;
    int gpu;
    must(rankwire_join(&world));
    must(rankwire_rank(world, &rank));
    must(rankwire_size(world, &ranks));
    must(rankwire_get_gpu(world, &gpu));
    must(cudaSetDevice(gpu));

    cudaStream_t own_stream;
    unsigned *row, *rows;
    must(cudaStreamCreateWithFlags(&own_stream, cudaStreamNonBlocking));
    must(cudaMalloc(&row, WIDTH * sizeof *row));
    must(cudaMalloc(&rows, ranks * WIDTH * sizeof *rows));

    rankwire_stream* stream;
    rankwire_buffer* inbox;
    rankwire_buffer_info inboxes;
    rankwire_signals* signals;
    must(rankwire_stream_wrap(world, own_stream, &stream));
    must(rankwire_alloc(world, RANKWIRE_GPU, WIDTH, RANKWIRE_U32, &inbox));
    must(rankwire_buffer_describe(inbox, &inboxes));
    if (!inboxes.peers[(rank + 1) % ranks]) fail("this rank's GPU cannot address the next one's");
    must(rankwire_signals_create(world, SLOTS, &signals));

    rankwire::Signals for_kernel;
    must(rankwire_signals_for_kernel(signals, stream, &for_kernel, sizeof for_kernel));
    pass_rows<<<1, WIDTH, 0, own_stream>>>(for_kernel, (unsigned* const*)inboxes.peer_table, ranks, row);
    must(cudaGetLastError());

    // A collective on the program's own memory follows the kernel in the stream.
    rankwire_array gathered = rankwire_gpu(rows, ranks * WIDTH, RANKWIRE_U32);
    must(rankwire_all_gather(world, rankwire_gpu(row, WIDTH, RANKWIRE_U32), gathered, stream));
    must(rankwire_synchronize(world, stream));

    auto* found = new unsigned[ranks * WIDTH];
    must(cudaMemcpy(found, rows, ranks * WIDTH * sizeof *rows, cudaMemcpyDeviceToHost));
    for (size_t at = 0; at < ranks * WIDTH; at++) {
        size_t origin = (at / WIDTH + STEPS * (ranks - 1)) % ranks;
        if (found[at] != 1000 * origin + at % WIDTH + STEPS) fail("a row is wrong");
    }
    if (rank == 0) printf("%zu rows went %u steps round the ring\n", ranks, STEPS);
    delete[] found;

    must(rankwire_quiesce(world));
    must(rankwire_free(signals));
    must(rankwire_free(inbox));
    must(rankwire_free(stream));
    must(rankwire_free(world));
    must(cudaFree(row));
    must(cudaFree(rows));
    must(cudaStreamDestroy(own_stream));
}
