// What the examples' kernels share.

typedef unsigned long long Index;

#define FOR_EACH(i, count) for (Index i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)
