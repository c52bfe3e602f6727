// The application's side of a GPU benchmark. bench/peers/gpu.cu includes this too.

// Element i stands for value + ripple * ((phase + i) % 251).
struct Pattern {
    float* data;
    unsigned long long count;
    unsigned* wrong;
    float value, ripple;
    unsigned long long phase;
};

// Visits the elements four at a time where they are aligned for it.
template <typename Quad, typename Single> __device__ void visit(const Pattern& p, Quad quad, Single single) {
    unsigned long long thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
    unsigned long long quads = p.ripple == 0 && (unsigned long long)p.data % 16 == 0 ? p.count / 4 : 0;
    for (auto i = thread; i < quads; i += threads) quad(((float4*)p.data)[i]);
    for (auto i = 4 * quads + thread; i < p.count; i += threads) single(p.data[i], p.value + p.ripple * ((p.phase + i) % 251));
}

extern "C" __global__ void fill(const Pattern p) {
    visit(p, [&](float4& x) { x = {p.value, p.value, p.value, p.value}; }, [](float& x, float value) { x = value; });
}

extern "C" __global__ void check(const Pattern p) {
    bool wrong = false;
    visit(
        p, [&](float4 x) { wrong |= x.x != p.value | x.y != p.value | x.z != p.value | x.w != p.value; },
        [&](float x, float value) { wrong |= x != value; });
    if (wrong) *p.wrong = 1;
}

// Two arrays, and a third for a result.
struct Arrays {
    void *a, *b, *result;
    unsigned long long count;
};

// The plain copy that a collective is measured against: `count` times 16 bytes.
extern "C" __global__ void copy(const Arrays arrays) {
    for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < arrays.count; i += gridDim.x * blockDim.x)
        ((float4*)arrays.result)[i] = ((const float4*)arrays.a)[i];
}

// The rounded sum that an exact one is measured against: of a, or of a times b. Adds to the result.
template <typename T> __device__ void plain_sum(const Arrays& arrays) {
    __shared__ T warps[32];
    T sum = 0;
#pragma unroll 4
    for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < arrays.count; i += gridDim.x * blockDim.x)
        sum += ((const T*)arrays.a)[i] * (arrays.b ? ((const T*)arrays.b)[i] : T(1));
    for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
    warps[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x > 0) return;
    for (unsigned warp = 1; warp < blockDim.x / 32; warp++) sum += warps[warp];
    atomicAdd((T*)arrays.result, sum);
}

extern "C" __global__ void plain_sum_f32(const Arrays arrays) { plain_sum<float>(arrays); }
extern "C" __global__ void plain_sum_f64(const Arrays arrays) { plain_sum<double>(arrays); }

// Some elements of a halo's array, each of which stands for its label plus the base.
struct Marks {
    double* array;
    const unsigned* indices;
    const double* labels;
    unsigned long long count;
    unsigned* wrong;
    double base;
};

// With no flag to set, writes them. With one, checks them.
extern "C" __global__ void mark(const Marks m) {
    for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < m.count; i += gridDim.x * blockDim.x) {
        if (!m.wrong) m.array[m.indices[i]] = m.labels[i] + m.base;
        else if (m.array[m.indices[i]] != m.labels[i] + m.base) *m.wrong = 1;
    }
}
