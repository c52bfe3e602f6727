// The application's side of a GPU benchmark. bench/peers/gpu_app.cuh includes this too.

#include "pattern.h"

// Writes the elements, or checks them. `encode` gives the bits of a value.
template <bool CHECKS, typename Encode> __device__ void visit_as(const Pattern& p, Encode encode) {
    using Word = decltype(encode(0));
    constexpr unsigned LANES = 16 / sizeof(Word);
    unsigned long long thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
    // With no ripple, the aligned middle goes 16 bytes at a time.
    unsigned long long head = -(unsigned long long)p.data % 16 / sizeof(Word);
    unsigned long long vectors = p.ripple == 0 && p.count > head ? (p.count - head) / LANES : 0;
    unsigned long long repeated = encode(p.value) * (~0ull / Word(~0ull));
    bool wrong = false;
    for (auto i = thread; i < vectors; i += threads) {
        ulonglong2* vector = (ulonglong2*)((Word*)p.data + head) + i;
        ulonglong2 bits = {repeated, repeated};
        if (CHECKS) bits = *vector, wrong |= bits.x != repeated | bits.y != repeated;
        else *vector = bits;
    }
#pragma unroll 1
    for (auto single = thread; single < p.count - vectors * LANES; single += threads) {
        auto i = single < head ? single : single + vectors * LANES;
        Word word = encode(p.value + p.ripple * ((p.phase + i) % p.period));
        if (CHECKS) wrong |= ((Word*)p.data)[i] != word;
        else ((Word*)p.data)[i] = word;
    }
    if (wrong) *p.wrong = 1;
}

template <bool CHECKS> __device__ void visit(const Pattern& p) {
    switch (p.element) {
    case Element::F32: return visit_as<CHECKS>(p, [](float value) { return __float_as_uint(value); });
    case Element::F64: return visit_as<CHECKS>(p, [](float value) { return (unsigned long long)__double_as_longlong(value); });
    case Element::BF16: return visit_as<CHECKS>(p, [](float value) { return (unsigned short)(__float_as_uint(value) >> 16); });
    case Element::I32: return visit_as<CHECKS>(p, [](float value) { return (unsigned)value; });
    }
}

extern "C" __global__ void fill(const Pattern p) { visit<false>(p); }
extern "C" __global__ void check(const Pattern p) { visit<true>(p); }

// The arithmetic that calls are overlapped with. It is launched as 4096 blocks of 256 threads.
extern "C" __global__ void compute(float* unused) {
    float x = threadIdx.x;
#pragma unroll 32
    for (int step = 0; step < 2048; step++) x = fmaf(x, 0.999f, 1.0f);
    // It never is, but the compiler must do the work to know.
    if (x == 0.5f) *unused = x;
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

// With no flag to set, writes them. With one, checks them.
extern "C" __global__ void mark(const Marks m) {
    for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < m.count; i += gridDim.x * blockDim.x) {
        if (!m.wrong) m.array[m.indices[i]] = m.labels[i] + m.base;
        else if (m.array[m.indices[i]] != m.labels[i] + m.base) *m.wrong = 1;
    }
}
