// One-sided communication from inside a kernel. Needs compute capability 7.0, and no other header.
//
// `peers` is a buffer's `peer_table()`, and a Signals comes from `Signals::for_kernel`. Every function
// is called by all threads of a block together, with the same arguments.
#pragma once

namespace rankwire {

namespace detail {

using u64 = unsigned long long;

struct alignas(64) Slot {
    u64 value, awaited;
};

// Stored when the group has failed.
constexpr u64 RELEASED = ~0ull >> 1;

__device__ inline unsigned thread_in_block() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }

template <typename T> __device__ void copy(T* target, const T* source, u64 count) {
    for (u64 i = thread_in_block(); i < count; i += blockDim.x * blockDim.y * blockDim.z) target[i] = source[i];
}

}  // namespace detail

// Copies `count` elements into rank `to`'s part of a buffer, from element `start` on.
template <typename T> __device__ void put(T* const* peers, const T* data, detail::u64 count, unsigned to, detail::u64 start) {
    __syncthreads();
    detail::copy(peers[to] + start, data, count);
}

// Copies `count` elements from rank `from`'s part of a buffer, from element `start` on.
template <typename T> __device__ void get(T* const* peers, T* data, detail::u64 count, unsigned from, detail::u64 start) {
    detail::copy(data, peers[from] + start, count);
    __syncthreads();
}

class Signals {
    detail::u64 start, stride;
    unsigned each, own_rank;

    __device__ detail::Slot* at(unsigned to, unsigned from, unsigned slot) const {
        return (detail::Slot*)(start + to * stride) + from * each + slot;
    }

public:
    __device__ unsigned rank() const { return own_rank; }

    // Sets this rank's `slot` at rank `to`, once all that this block has written can be seen there.
    // Blocks that signal independently need a slot each.
    __device__ void signal(unsigned to, unsigned slot, detail::u64 value) const {
        __syncthreads();
        if (detail::thread_in_block() == 0)
            asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(&at(to, own_rank, slot)->value), "l"(value) : "memory");
    }

    // Waits until rank `from` has set its `slot` here to at least `value`. False if it never will:
    // the kernel should return, and `synchronize` says why.
    [[nodiscard]] __device__ bool wait(unsigned from, unsigned slot, detail::u64 value) const {
        detail::u64 seen = 0;
        if (detail::thread_in_block() == 0) {
            volatile detail::Slot* own = at(own_rank, from, slot);
            for (unsigned looks = 1; seen < value; looks++) {
                asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(seen) : "l"(&own->value) : "memory");
                // The host ends a wait for a rank that has gone.
                if (looks % 1024 == 0 && own->awaited < value) own->awaited = value;
            }
        }
        return !__syncthreads_or(seen == detail::RELEASED);
    }
};

}  // namespace rankwire
