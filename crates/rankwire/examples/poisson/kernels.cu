// The GPU forms of the steps in slab.rs.

typedef unsigned long long Index;

struct Step {
    const double* x;
    double* y;
    Index len;
    double a, b;
    double* sum;
    const double* const* peers;
    Index size, rank, ranks, below;
};

#define FOR_EACH_POINT(i) for (Index i = blockIdx.x * blockDim.x + threadIdx.x; i < s.len; i += gridDim.x * blockDim.x)

extern "C" __global__ void apply(const Step s) {
    Index plane = s.size * s.size;
    FOR_EACH_POINT(i) {
        Index column = i % s.size, row = i / s.size % s.size;
        double west = column > 0 ? s.x[i - 1] : 0, east = column + 1 < s.size ? s.x[i + 1] : 0;
        double south = row > 0 ? s.x[i - s.size] : 0, north = row + 1 < s.size ? s.x[i + s.size] : 0;
        double down = i >= plane ? s.x[i - plane] : s.rank > 0 ? s.peers[s.rank - 1][s.below + i] : 0;
        double up = i + plane < s.len ? s.x[i + plane] : s.rank + 1 < s.ranks ? s.peers[s.rank + 1][i + plane - s.len] : 0;
        s.y[i] = 6 * s.x[i] - west - east - south - north - down - up;
    }
}

extern "C" __global__ void combine(const Step s) {
    FOR_EACH_POINT(i) s.y[i] = s.a * s.x[i] + s.b * s.y[i];
}

extern "C" __global__ void dot(const Step s) {
    double sum = 0;
    FOR_EACH_POINT(i) sum += s.x[i] * s.y[i];
    for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
    if (threadIdx.x % 32 == 0) atomicAdd(s.sum, sum);
}
