// Adds terms without error to the accumulator of src/exact/accumulator.rs, whose layout this matches.
//
// A warp takes the whole units out of its terms as src/exact/host.rs explains, with a unit that
// suits the largest of them, and repeats on what is left until that is nothing.

typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

constexpr int LOWEST = -2 * 1074;
constexpr u32 LIMBS = 136;
enum Count : u32 { NotANumber = LIMBS, PlusInfinity, MinusInfinity, MinusZero, NotMinusZero, WORDS };
constexpr u32 THREADS = 256;
constexpr u32 TERMS_PER_THREAD = 8;
constexpr u32 WARP = 0xffffffff;

struct Terms {
    const void *a, *b;
    u64 count;
    // The blocks' common accumulator, then a count of those that have finished.
    u64* partial;
    // In host memory.
    u64* result;
};

// Adds value * 2^exponent.
void add(u64* words, i64 value, int exponent) {
    u32 position = exponent - LOWEST;
    __int128 shifted = __int128(value) << position % 32;
    u64* limbs = words + position / 32;
    atomicAdd(limbs, u64(u32(shifted)));
    atomicAdd(limbs + 1, u64(u32(shifted >> 32)));
    atomicAdd(limbs + 2, u64(shifted >> 64));
}

int exponent_field(double value) { return __double2hiint(value) >> 20 & 0x7ff; }

bool signs_differ(double a, double b) { return (__double2hiint(a) ^ __double2hiint(b)) < 0; }

// Adds a * b, whatever they are.
__noinline__ void add_product(u64* words, double a, double b) {
    if (exponent_field(a) == 0x7ff || exponent_field(b) == 0x7ff) {
        double product = a * b;
        words[product != product ? NotANumber : product > 0 ? PlusInfinity : MinusInfinity] = 1;
        return;
    }
    auto mantissa = [](double x) { return (__double_as_longlong(x) & (1ll << 52) - 1) | i64(exponent_field(x) != 0) << 52; };
    __int128 product = __int128(mantissa(a)) * mantissa(b);
    int exponent = max(exponent_field(a), 1) + max(exponent_field(b), 1) - 2 * 1075;
    i64 sign = signs_differ(a, b) ? -1 : 1;
    add(words, sign * (i64(product) & (1ll << 53) - 1), exponent);
    add(words, sign * i64(product >> 53), exponent + 53);
}

// Adds all of the warp's terms, whose lowest bits must be above the subnormal range.
template <u32 N> void add_by_levels(u64* words, double (&terms)[N]) {
    for (;;) {
        // The largest exponent field, which is 0 only if nothing is left.
        int top = 0;
#pragma unroll
        for (double term : terms) top = max(top, exponent_field(term));
        for (int lanes = 16; lanes > 0; lanes /= 2) top = max(top, __shfl_xor_sync(WARP, top, lanes));
        if (top == 0) return;
        int unit = top - 1022 - 51;
        double shifter = __hiloint2double((unit + 1075) << 20 | 1 << 19, 0);
        i64 units = 0;
#pragma unroll
        for (double& term : terms) {
            double shifted = term + shifter;
            units += __double_as_longlong(shifted) - __double_as_longlong(shifter);
            term -= shifted - shifter;
        }
        for (int lanes = 16; lanes > 0; lanes /= 2) units += __shfl_xor_sync(WARP, units, lanes);
        if (threadIdx.x % 32 == 0) add(words, units, unit);
    }
}

template <typename T, bool DOT> void accumulate(const Terms& input) {
    // Only the product of two doubles is inexact. Its error is a second term.
    constexpr bool TWO_TERMS = DOT && sizeof(T) == 8;
    __shared__ u64 words[WORDS];
    if (threadIdx.x < WORDS) words[threadIdx.x] = 0;
    __syncthreads();

    bool minus_zero = false, not_minus_zero = false;
    constexpr u32 TILE = THREADS * TERMS_PER_THREAD;
    for (u32 tile = blockIdx.x * TILE; tile < input.count; tile += gridDim.x * TILE) {
        T as[TERMS_PER_THREAD], bs[TERMS_PER_THREAD];
        auto index = [&](u32 i) { return tile + i * THREADS + threadIdx.x; };
#pragma unroll
        for (u32 i = 0; i < TERMS_PER_THREAD; i++) {
            as[i] = index(i) < input.count ? ((const T*)input.a)[index(i)] : T(-0.0);
            bs[i] = DOT && index(i) < input.count ? ((const T*)input.b)[index(i)] : T(1);
        }
        double terms[TERMS_PER_THREAD * (TWO_TERMS ? 2 : 1)];
#pragma unroll
        for (u32 i = 0; i < TERMS_PER_THREAD; i++) {
            double a = as[i], b = bs[i], term = a * b;
            bool zero = a == 0 || b == 0;
            minus_zero |= zero && signs_differ(a, b);
            not_minus_zero |= !(zero && signs_differ(a, b));
            // Outside this range, a shifter would overflow, or an error or a remainder be subnormal.
            bool extreme = exponent_field(term) > 2000 || (exponent_field(term) < 128 && !zero);
            if (extreme) add_product(words, a, b);
            terms[i] = extreme ? 0 : term;
            if (TWO_TERMS) terms[TERMS_PER_THREAD + i] = extreme ? 0 : fma(a, b, -term);
        }
        add_by_levels(words, terms);
    }
    if (minus_zero) words[MinusZero] = 1;
    if (not_minus_zero) words[NotMinusZero] = 1;
    __syncthreads();

    if (threadIdx.x < WORDS && words[threadIdx.x] != 0) atomicAdd(input.partial + threadIdx.x, words[threadIdx.x]);
    __threadfence();
    __syncthreads();
    bool last = threadIdx.x == 0 && atomicInc((u32*)(input.partial + WORDS), gridDim.x - 1) == gridDim.x - 1;
    if (__syncthreads_or(last) && threadIdx.x < WORDS) {
        __threadfence();
        input.result[threadIdx.x] = atomicExch(input.partial + threadIdx.x, 0);
    }
}

#define KERNEL(name, T, DOT) \
    extern "C" __global__ void __launch_bounds__(THREADS) name(const Terms terms) { accumulate<T, DOT>(terms); }

KERNEL(sum_f32, float, false)
KERNEL(sum_f64, double, false)
KERNEL(dot_f32, float, true)
KERNEL(dot_f64, double, true)
