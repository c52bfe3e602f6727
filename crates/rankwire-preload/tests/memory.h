// An argument's memory, on the host or, if WITH_GPU is defined, on a GPU.
#pragma once

#include "common.h"

#ifdef WITH_GPU
#include <cuda_runtime_api.h>

// Nothing orders this stream after a collective, so it sees only results that are complete on return.
inline void copy_bytes(void* target, const void* source, size_t bytes) {
    static cudaStream_t stream = nullptr;
    if (!stream) CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
    CHECK(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream) == cudaSuccess);
    CHECK(cudaStreamSynchronize(stream) == cudaSuccess);
}
#endif

struct Memory {
    bool on_gpu;
    int* start = nullptr;
    size_t capacity = 0;

    int* fill(const std::vector<int>& values) {
        if (!on_gpu) return (host = values).data();
#ifdef WITH_GPU
        if (values.size() > capacity) {
            CHECK(cudaFree(start) == cudaSuccess);
            CHECK(cudaMalloc((void**)&start, (capacity = 2 * values.size()) * sizeof(int)) == cudaSuccess);
        }
        copy_bytes(start, values.data(), values.size() * sizeof(int));
#endif
        CHECK(start != nullptr);
        return start;
    }

    bool holds(const std::vector<int>& values) {
#ifdef WITH_GPU
        if (on_gpu) host.resize(values.size()), copy_bytes(host.data(), start, values.size() * sizeof(int));
#endif
        return host == values;
    }

    std::vector<int> host = {};
};
