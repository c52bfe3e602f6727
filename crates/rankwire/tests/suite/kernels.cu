// Kernels that stand for the caller's own in the tests.

struct Slow {
    const unsigned* source;
    unsigned* target;
    unsigned long long count;
    unsigned add, microseconds;
};

// After a pause, target = source + add. With no source, target = add.
extern "C" __global__ void slow(const Slow s) {
    // So much shared memory does not fit beside a block of another kernel that has asked for little.
    __shared__ volatile unsigned hoard[12000];
    hoard[threadIdx.x * 40] = 0;
    for (unsigned waited = 0; waited < s.microseconds; waited++) {
        long long start = clock64();
        while (clock64() - start < 2000) {}
    }
    for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < s.count; i += gridDim.x * blockDim.x)
        s.target[i] = (s.source ? s.source[i] : 0) + s.add;
}

#include "../../include/rankwire.cuh"

struct Ring {
    rankwire::Signals signals;
    unsigned* const* peers;
    unsigned ranks, steps;
};

// A rank's part has three rows of 256: its own, one that the rank before puts, and one that it gets.
// At each step its own becomes the put one plus 1. At the end it gets that of the rank after.
extern "C" __global__ void ring(const Ring r) {
    unsigned rank = r.signals.rank(), next = (rank + 1) % r.ranks, previous = (rank + r.ranks - 1) % r.ranks;
    unsigned* own = r.peers[rank];
    for (unsigned step = 1; step <= r.steps; step++) {
        rankwire::put(r.peers, own, 256, next, 256);
        r.signals.signal(next, 0, step);
        if (!r.signals.wait(previous, 0, step)) return;
        own[threadIdx.x] = own[256 + threadIdx.x] + 1;
        r.signals.signal(previous, 1, step);
        if (!r.signals.wait(next, 1, step)) return;
    }
    rankwire::get(r.peers, own + 512, 256, next, 0);
}
