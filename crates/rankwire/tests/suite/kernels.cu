// Kernels that stand for the caller's own in the tests.

struct Slow {
    const unsigned* source;
    unsigned* target;
    unsigned long long count;
    unsigned add, microseconds;
};

// After a pause, target = source + add. With no source, target = add.
extern "C" __global__ void slow(const Slow s) {
    for (unsigned waited = 0; waited < s.microseconds; waited++) {
        long long start = clock64();
        while (clock64() - start < 2000) {}
    }
    for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < s.count; i += gridDim.x * blockDim.x)
        s.target[i] = (s.source ? s.source[i] : 0) + s.add;
}
