// The GPU forms of the steps in block.rs.

#include "../common/items.cuh"

struct Step {
    const double* x;
    double* y;
    Index len;
    double a, b;
    double* sum;
    Index shape[3];
};

extern "C" __global__ void apply(const Step s) {
    unsigned row = s.shape[2], plane = s.shape[1] * row;
    FOR_EACH(i, s.len) {
        unsigned layer = i / plane, within = i % plane;
        if (layer - 1 < s.shape[0] - 2 && within / row - 1 < s.shape[1] - 2 && within % row - 1 < row - 2)
            s.y[i] = 6 * s.x[i] - s.x[i - 1] - s.x[i + 1] - s.x[i - row] - s.x[i + row] - s.x[i - plane] - s.x[i + plane];
    }
}

extern "C" __global__ void combine(const Step s) {
    FOR_EACH(i, s.len) s.y[i] = s.a * s.x[i] + s.b * s.y[i];
}

extern "C" __global__ void dot(const Step s) {
    double sum = 0;
    FOR_EACH(i, s.len) sum += s.x[i] * s.y[i];
    for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
    if (threadIdx.x % 32 == 0) atomicAdd(s.sum, sum);
}
