// rankwire through rankwire.h: on host memory, or on GPU memory if it is compiled as CUDA.
// Usage: rankwire run -n N -- through_c SOCKET BATCHES
// It takes only f32 and halos, with no offset or skew, in use or back to back.

#include <rankwire.h>

#include <map>
#include <numeric>

#ifdef __CUDACC__
#include "../../crates/rankwire-cli/src/bench/app.cu"
#else
#include "host_app.h"
#endif
#include "harness.h"

inline void must(rankwire_status status) {
    if (status == RANKWIRE_OK) return;
    fprintf(stderr, "%s\n", rankwire_last_error());
    _Exit(1);
}

// Makes a call whose last argument is its result.
template <typename T, typename F, typename... Arguments> T made(F call, Arguments... arguments) {
    T result;
    must(call(arguments..., &result));
    return result;
}

struct World {
    rankwire_group* all = made<rankwire_group*>(rankwire_join);
    int rank = made<size_t>(rankwire_rank, all), ranks = made<size_t>(rankwire_size, all);
    rankwire_buffer* court = made<rankwire_buffer*>(rankwire_alloc, all, RANKWIRE_HOST, 1, RANKWIRE_U64);
    std::atomic<unsigned long>* ball = (decltype(ball))made<rankwire_buffer_info>(rankwire_buffer_describe, court).peers[0];

    void barrier() { must(rankwire_barrier(all, nullptr)); }
    double max(double value) {
        must(rankwire_all_reduce(all, rankwire_host(&value, 1, RANKWIRE_F64), RANKWIRE_MAX, nullptr));
        return value;
    }
};

#ifdef __CUDACC__
constexpr rankwire_memory MEMORY = RANKWIRE_GPU;

struct Work {
    rankwire_group* all;
    rankwire_stream* stream = made<rankwire_stream*>(rankwire_stream_create, all, MEMORY);
    cudaStream_t raw = (cudaStream_t)made<void*>(rankwire_stream_raw, stream);
    rankwire_buffer* verdict = made<rankwire_buffer*>(rankwire_alloc, all, MEMORY, 1, RANKWIRE_U32);
    unsigned* flag = (unsigned*)made<rankwire_buffer_info>(rankwire_buffer_describe, verdict).data;

    explicit Work(rankwire_group* all) : all(all) { cudaSetDevice(made<int>(rankwire_get_gpu, all)); }

    static unsigned blocks(size_t count) { return std::clamp<size_t>((count + 2047) / 2048, 1, 4096); }
    void fill(Pattern p) { ::fill<<<blocks(p.count), 256, 0, raw>>>(p); }
    void check(Pattern p) { p.wrong = flag, ::check<<<blocks(p.count), 256, 0, raw>>>(p); }
    void mark(Marks m, bool checks) { m.wrong = checks ? flag : nullptr, ::mark<<<blocks(8 * m.count), 256, 0, raw>>>(m); }
    void synchronize() { must(rankwire_synchronize(all, stream)); }

    void upload(void* target, const void* source, size_t bytes) {
        must(rankwire_copy(rankwire_host(source, bytes, RANKWIRE_BYTE), rankwire_gpu(target, bytes, RANKWIRE_BYTE), stream));
    }

    bool wrong() {
        unsigned found, none = 0;
        must(rankwire_copy(rankwire_whole(verdict), rankwire_host(&found, 1, RANKWIRE_U32), stream));
        upload(flag, &none, sizeof none);
        return found != 0 || cudaGetLastError() != cudaSuccess;
    }
};
#else
constexpr rankwire_memory MEMORY = RANKWIRE_HOST;

struct Work : HostApp {
    rankwire_group* all;
    rankwire_stream* stream = nullptr;

    explicit Work(rankwire_group* all) : all(all) {}
};
#endif

struct App : Work {
    using Work::Work;
    bool in_buffers = false;
    rankwire_type type = RANKWIRE_F32;
    std::map<void*, rankwire_array> described;
    HostApp heap;
    std::vector<void*> handles;

    // As `made`, for a handle that lasts as long as the arrays.
    template <typename T, typename... Call> T* keep(Call... call) { return (T*)handles.emplace_back(made<T*>(call...)); }

    // As in `rankwire bench`, the caller's own GPU memory is a buffer behind a raw pointer.
    void* allocate(size_t bytes) {
        size_t size = type == RANKWIRE_F32 ? sizeof(float) : sizeof(double), len = (bytes + size - 1) / size;
        if (!in_buffers && MEMORY == RANKWIRE_HOST) {
            void* data = heap.allocate(len * size);
            return described[data] = rankwire_host(data, len, type), data;
        }
        auto* buffer = keep<rankwire_buffer>(rankwire_alloc, all, MEMORY, len, type);
        void* data = made<rankwire_buffer_info>(rankwire_buffer_describe, buffer).data;
        described[data] = in_buffers ? rankwire_whole(buffer) : rankwire_gpu(data, len, type);
        return data;
    }

    void release() {
        must(rankwire_synchronize(all, stream));
        for (; !handles.empty(); handles.pop_back()) must(rankwire_free(handles.back()));
        described.clear(), heap.release();
    }
};

#define CALL(function, ...) [=](int root) { must(rankwire_##function(all, __VA_ARGS__)); }

Call collective(App& app, const Shape& shape, const Operands& operands) {
    rankwire_group* all = app.all;
    const rankwire_stream* stream = app.stream;
    if (shape.is({"barrier"})) return CALL(barrier, stream);
    const rankwire_array in = app.described[operands.inputs[0]], out = app.described[operands.outputs[0]];
    const std::vector<rankwire_array> both{out, app.described[operands.outputs.back()]};
    const std::vector<const rankwire_stream*> streams(2, stream);
    const std::vector<size_t> counts(shape.ranks, shape.count);
    const rankwire_collective sum{.operation = RANKWIRE_ALL_REDUCE, .input = in, .output = out};
    const size_t next = shape.next(), previous = shape.previous();

    if (shape.is({"broadcast"})) return CALL(broadcast, out, root, stream);
    if (shape.is({"all-reduce"})) return CALL(all_reduce_into, in, out, RANKWIRE_SUM, stream);
    if (shape.is({"all-reduce-in-place"})) return CALL(all_reduce, out, RANKWIRE_SUM, stream);
    if (shape.is({"reduce"})) return CALL(reduce_into, in, out, RANKWIRE_SUM, root, stream);
    if (shape.is({"reduce-scatter"})) return CALL(reduce_scatter, in, out, RANKWIRE_SUM, stream);
    if (shape.is({"all-gather"})) return CALL(all_gather, in, out, stream);
    if (shape.is({"gather"})) return CALL(gather, in, out, root, stream);
    if (shape.is({"scatter"})) return CALL(scatter, in, out, root, stream);
    if (shape.is({"all-to-all"})) return CALL(all_to_all, in, out, stream);
    if (shape.is({"all-gather-varying"})) return CALL(all_gather_varying, in, out, counts.data(), stream);
    if (shape.is({"gather-varying"})) return CALL(gather_varying, in, out, counts.data(), root, stream);
    if (shape.is({"scatter-varying"})) return CALL(scatter_varying, in, counts.data(), out, root, stream);
    if (shape.is({"all-to-all-varying"})) return CALL(all_to_all_varying, in, counts.data(), out, counts.data(), stream);
    if (shape.is({"send-receive"})) return CALL(send_receive, in, next, out, previous, 0, stream);
    if (shape.is({"all-reduce-arrays"})) return CALL(all_reduce_arrays, both.data(), 2, RANKWIRE_SUM, streams.data());
    if (shape.is({"broadcast-arrays"})) return CALL(broadcast_arrays, both.data(), 2, root, 0, streams.data());
    if (shape.is({"migrate"}) && app.in_buffers) {
        // A cell's output is allocated first.
        auto* output = (rankwire_buffer*)app.handles[0];
        return CALL(migrate, in, counts.data(), output, nullptr, stream);
    }
    if (shape.is({"all-reduce-batch"})) {
        std::vector<rankwire_collective> sums(shape.arrays(), sum);
        for (int i = 0; i < shape.arrays(); i++)
            sums[i].input = app.described[operands.inputs[i]], sums[i].output = app.described[operands.outputs[i]];
        return CALL(batch, sums.data(), sums.size(), stream);
    }
    if (shape.is({"scan", "exclusive-scan"})) {
        auto* reversed = app.keep<rankwire_group>(rankwire_split, all, 0, -shape.rank);
        auto scan = shape.is({"scan"}) ? rankwire_scan : rankwire_exclusive_scan;
        return [=](int root) { must(scan(root % 2 ? reversed : all, in, out, RANKWIRE_SUM, stream)); };
    }
    if (shape.is({"channel"})) {
        auto* sender = app.keep<rankwire_sender>(rankwire_sender_create, all, next, 0, in, nullptr, RANKWIRE_HERE);
        auto* receiver = app.keep<rankwire_receiver>(rankwire_receiver_create, all, previous, 0, out, nullptr, RANKWIRE_HERE);
        return [=](int) {
            must(rankwire_receiver_start(receiver, out, stream));
            must(rankwire_sender_start(sender, in, stream));
            must(rankwire_receiver_wait(receiver, out, stream));
            must(rankwire_sender_wait(sender));
        };
    }
    if (shape.is({"all-reduce-started"}))
        return [=](int) {
            auto* request = made<rankwire_request*>(rankwire_start, all, &sum, stream);
            must(rankwire_request_wait(request));
            must(rankwire_free(request));
        };
    if (shape.is({"all-reduce-planned"})) {
        auto* request = app.keep<rankwire_request>(rankwire_plan, all, &sum);
        return [=](int) { must(rankwire_request_start(request, all, stream)), must(rankwire_request_wait(request)); };
    }
    return {};
}

Call exchange(App& app, int rank, const Halo& shape, double* array) {
    rankwire_halo* halo;
    if (shape.indexed) {
        std::vector<uint64_t> owned(shape.cells - shape.ghost_count), needed;
        std::iota(owned.begin(), owned.end(), rank * owned.size());
        for (auto& face : shape.faces)
            for (unsigned i = 0; i < face.count; i++) needed.push_back(face.from * owned.size() + shape.sources[face.at + i]);
        halo = app.keep<rankwire_halo>(rankwire_halo_create_indexed, app.all, owned.data(), owned.size(), needed.data(), needed.size());
    } else {
        const size_t extents[4] = {}, block[4] = {shape.edge, shape.edge, shape.edge, shape.edge};
        const bool periodic[4] = {true, true, true, true};
        auto* grid = app.keep<rankwire_grid>(rankwire_grid_create, app.all, shape.dimensions, extents, periodic, nullptr, nullptr);
        halo = app.keep<rankwire_halo>(rankwire_halo_create, grid, app.all, block, nullptr);
    }
    return [halo, all = app.all, field = app.described[array], stream = app.stream](int) {
        must(rankwire_halo_exchange(halo, all, field, stream));
    };
}

int main(int, char** arguments) {
    World world;
    App app(world.all);
    Harness harness(app, world, arguments + 1);
    harness.take_turns([&] {
        for (bool in_buffers : {false, true}) {
            const char* interface = in_buffers ? "buffer" : "own";
            app.in_buffers = in_buffers, app.type = RANKWIRE_F32;
            harness.run(interface, false, [&](auto& shape, auto& operands) { return collective(app, shape, operands); });
            app.type = RANKWIRE_F64;
            harness.run_halos(interface, "", [&](auto& halo, double* array, unsigned*) { return exchange(app, world.rank, halo, array); });
        }
    });
    must(rankwire_quiesce(world.all));
    must(rankwire_free(world.all));
}
