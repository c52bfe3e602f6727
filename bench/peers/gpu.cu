// NCCL and CUDA-aware MPI on GPU memory.
// Usage: [mpiexec -n N] gpu LIBRARY THREADS OPERATIONS SIZES MODES BATCHES
// LIBRARY is nccl or mpi. With THREADS above 1, the ranks are threads and MPI is not used.

#include <nccl.h>

#include <barrier>
#include <cstring>

#include "../../crates/rankwire-cli/src/bench/app.cu"
#include "mpi_calls.h"

#define MUST(call)                                                   \
    if (int status = (call)) {                                       \
        fprintf(stderr, "%s failed with code %d\n", #call, status); \
        _Exit(1);                                                    \
    }

__global__ void add_to(float* target, const float* source, size_t count) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) target[i] += source[i];
}

struct Faces {
    Face all[8];
    double *array, *packed;
    // Null unless the halo is indexed.
    const unsigned* sources;
};

// One launch does all faces. Packing also copies those that a rank sends to itself.
template <bool PACKS> __global__ void move_faces(const __grid_constant__ Faces faces) {
    const Face& face = faces.all[blockIdx.y];
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x, rest = i / max(face.counts[0], 1u);
    if (i >= face.count || (face.local && !PACKS)) return;
    unsigned offset = faces.sources ? i : i % face.counts[0] * face.strides[0] + rest % face.counts[1] * face.strides[1] + rest / face.counts[1] * face.strides[2];
    double *ghost = faces.array + face.target + offset, *packed = faces.packed + face.at + i;
    if (PACKS) *(face.local ? ghost : packed) = faces.array[faces.sources ? faces.sources[face.at + i] : face.source + offset];
    else *ghost = *packed;
}

void choose_gpu(int rank, int ranks) {
    int gpus;
    MUST(cudaGetDeviceCount(&gpus));
    MUST(cudaSetDevice(rank * std::min(gpus, ranks) / ranks));
}

struct GpuApp {
    cudaStream_t stream, side;
    cudaEvent_t event;
    unsigned* flag;
    // Arrays are cut from one allocation: freeing memory deadlocks threads that share a GPU in NCCL.
    char* pool = nullptr;
    size_t used = 0, capacity = 0;
    // MPI knows nothing of streams.
    bool blocking = false;

    explicit GpuApp(int rank, int ranks) {
        choose_gpu(rank, ranks);
        for (auto each : {&stream, &side}) MUST(cudaStreamCreateWithFlags(each, cudaStreamNonBlocking));
        MUST(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
        MUST(cudaMalloc(&flag, 256));
        MUST(cudaMemset(flag, 0, 256));
        // So does loading a kernel at its first launch.
        fill({}), check({}), mark({}, true), add(nullptr, nullptr, 0);
        move_faces<true><<<1, 1, 0, stream>>>({}), move_faces<false><<<1, 1, 0, stream>>>({}), synchronize();
    }

    static unsigned blocks(size_t count) { return std::clamp<size_t>((count + 2047) / 2048, 1, 4096); }
    float* allocate(size_t count) {
        size_t start = std::exchange(used, used + (count * sizeof(float) + 4095) / 4096 * 4096);
        MUST(used > capacity);
        return (float*)(pool + start);
    }
    void release() { used = 0; }
    void synchronize() { MUST(cudaStreamSynchronize(stream)); }
    void fill(Pattern p) { ::fill<<<blocks(p.count), 256, 0, stream>>>(p); }
    void check(Pattern p) { p.wrong = flag, ::check<<<blocks(p.count), 256, 0, stream>>>(p); }

    void mark(Marks m, bool checks) { m.wrong = checks ? flag : nullptr, ::mark<<<blocks(8 * m.count), 256, 0, stream>>>(m); }

    void upload(void* target, const void* source, size_t bytes) {
        MUST(cudaMemcpyAsync(target, source, bytes, cudaMemcpyHostToDevice, stream));
        synchronize();
    }

    void add(float* target, const float* source, size_t count) {
        add_to<<<blocks(count), 256, 0, stream>>>(target, source, count);
        if (blocking) synchronize();
    }

    void copy(float* target, const float* source, size_t count) {
        MUST(cudaMemcpyAsync(target, source, count * sizeof(float), cudaMemcpyDeviceToDevice, stream));
    }

    void follow(cudaStream_t later, cudaStream_t earlier) {
        MUST(cudaEventRecord(event, earlier));
        MUST(cudaStreamWaitEvent(later, event));
    }

    bool wrong() {
        unsigned found;
        synchronize();
        MUST(cudaMemcpyAsync(&found, flag, sizeof found, cudaMemcpyDeviceToHost, stream));
        MUST(cudaMemsetAsync(flag, 0, sizeof found, stream));
        synchronize();
        return found != 0;
    }
};

struct ThreadWorld {
    int rank, ranks;
    std::atomic<unsigned long>* ball;
    std::barrier<>& gate;
    std::vector<double>& values;

    void barrier() { gate.arrive_and_wait(); }
    double max(double value) {
        values[rank] = value;
        barrier();
        value = *std::max_element(values.begin(), values.end());
        barrier();
        return value;
    }
};

Call nccl_call(GpuApp& app, ncclComm_t all, const Shape& shape, const Operands& operands) {
    const cudaStream_t stream = app.stream;
    const ncclDataType_t real = ncclFloat;
    auto sum = [=](const float* in, float* out, size_t count, cudaStream_t on) { MUST(ncclAllReduce(in, out, count, real, ncclSum, all, on)); };
    if (shape.is({"barrier"})) return [=, word = app.allocate(1)](int root) { sum(word, word, 1, stream); };
    float *in = operands.inputs[0], *out = operands.outputs[0], *second = operands.outputs.back();
    size_t n = shape.count;

    if (shape.is({"broadcast"})) return [=](int root) { MUST(ncclBroadcast(out, out, n, real, root, all, stream)); };
    if (shape.is({"all-reduce", "all-reduce-in-place"})) return [=](int root) { sum(in, out, n, stream); };
    if (shape.is({"reduce"})) return [=](int root) { MUST(ncclReduce(in, out, n, real, ncclSum, root, all, stream)); };
    if (shape.is({"reduce-scatter"})) return [=](int root) { MUST(ncclReduceScatter(in, out, n, real, ncclSum, all, stream)); };
    if (shape.is({"all-gather"})) return [=](int root) { MUST(ncclAllGather(in, out, n, real, all, stream)); };
    if (shape.is({"gather"})) return [=](int root) { MUST(ncclGather(in, out, n, real, root, all, stream)); };
    if (shape.is({"scatter"})) return [=](int root) { MUST(ncclScatter(in, out, n, real, root, all, stream)); };
    if (shape.is({"all-to-all"})) return [=](int root) { MUST(ncclAlltoAll(in, out, n, real, all, stream)); };
    // NCCL cannot tell a host the counts, so for a migration it is given them for free.
    if (shape.is({"all-gather-varying", "gather-varying", "scatter-varying", "all-to-all-varying", "migrate"})) {
        bool to_root = shape.gathers(), from_root = shape.scatters();
        return [=, rank = shape.rank, ranks = shape.ranks, step = shape.input_blocks() > 1 ? n : 0](int root) {
            auto linked = [=](int from, int to) { return (!from_root || from == root) && (!to_root || to == root); };
            MUST(ncclGroupStart());
            for (int peer = 0; peer < ranks; peer++) {
                if (linked(rank, peer)) MUST(ncclSend(in + peer * step, n, real, peer, all, stream));
                if (linked(peer, rank)) MUST(ncclRecv(out + (from_root ? 0 : peer * n), n, real, peer, all, stream));
            }
            MUST(ncclGroupEnd());
        };
    }
    if (shape.is({"send-receive", "channel"}))
        return [=](int root) {
            MUST(ncclGroupStart());
            MUST(ncclSend(in, n, real, shape.next(), all, stream));
            MUST(ncclRecv(out, n, real, shape.previous(), all, stream));
            MUST(ncclGroupEnd());
        };
    if (shape.is({"all-reduce-started", "all-reduce-planned"}))
        return [=, &app](int root) { app.follow(app.side, stream), sum(in, out, n, app.side), app.follow(stream, app.side); };
    if (shape.is({"all-reduce-batch"}))
        return [=](int root) {
            MUST(ncclGroupStart());
            for (size_t i = 0; i < operands.inputs.size(); i++) sum(operands.inputs[i], operands.outputs[i], n, stream);
            MUST(ncclGroupEnd());
        };
    if (shape.is({"all-reduce-arrays"})) return [=, &app](int root) { app.add(out, second, n), sum(out, out, n, stream), app.copy(second, out, n); };
    if (shape.is({"broadcast-arrays"}))
        return [=, &app](int root) {
            MUST(ncclBroadcast(out, out, n, real, root, all, stream));
            app.copy(second, out, n);
        };
    return {};
}

// A pack kernel and an unpack kernel around what `connect` makes of the packed faces and their target.
template <typename Connect> Call hand_packed(GpuApp& app, const Halo& halo, double* array, const unsigned* sources, Connect connect) {
    Faces outgoing{{}, array, (double*)app.allocate(2 * halo.ghost_count), halo.indexed ? sources : nullptr};
    std::copy(halo.faces.begin(), halo.faces.end(), outgoing.all);
    Faces incoming = outgoing;
    // Indexed ghosts lie end to end, and need no unpacking.
    incoming.packed = halo.indexed ? array + halo.faces[0].target : (double*)app.allocate(2 * halo.ghost_count);
    dim3 blocks((halo.faces[0].count + 255) / 256, halo.faces.size());
    return [=, &app, &halo, send = connect(outgoing.packed, incoming.packed)](int) {
        move_faces<true><<<blocks, 256, 0, app.stream>>>(outgoing);
        send();
        if (!halo.indexed) move_faces<false><<<blocks, 256, 0, app.stream>>>(incoming);
    };
}

template <typename World> void run(World& world, bool nccl, ncclUniqueId id, char** arguments) {
    GpuApp app(world.rank, world.ranks);
    Harness harness(app, world, arguments);
    // The least is enough for halos with the usual edges.
    size_t bytes = std::max<size_t>(512 << 20, (std::stoul(harness.sizes.back()) + 4096) * std::max(8, 2 * world.ranks));
    MUST(cudaMalloc(&app.pool, app.capacity = bytes));
    if (!nccl) {
        app.blocking = true;
        harness.run_halos("own", "by hand", [&](auto& halo, double* array, unsigned* sources) {
            return hand_packed(app, halo, array, sources, [&](double* packed, double* arrived) {
                return [&app, requests = mpi_faces(halo, packed, arrived)] { app.synchronize(), requests.run(); };
            });
        });
        return harness.run("own", true, [&](auto& shape, auto& operands) -> Call {
            Call call = mpi_call(app, shape, operands);
            if (!call) return call;
            return [&app, call](int root) { app.synchronize(), call(root); };
        });
    }
    ncclComm_t all;
    MUST(ncclCommInitRank(&all, world.ranks, id, world.rank));
    auto prepare = [&](auto& shape, auto& operands) { return nccl_call(app, all, shape, operands); };
    auto plan = [&](const Halo& halo, double* array, unsigned* sources) {
        return hand_packed(app, halo, array, sources, [&](double* packed, double* arrived) {
            return [=, &app, &halo] {
                MUST(ncclGroupStart());
                for (auto& face : halo.faces) {
                    if (face.local) continue;
                    MUST(ncclSend(packed + face.at, face.count, ncclDouble, face.to, all, app.stream));
                    MUST(ncclRecv(arrived + face.at, face.count, ncclDouble, face.from, all, app.stream));
                }
                MUST(ncclGroupEnd());
            };
        });
    };
    harness.run("own", false, prepare);
    harness.run_halos("own", "by hand", plan);
    if (getenv("PEER_WINDOWS")) {
        ncclWindow_t window;
        MUST(ncclMemAlloc((void**)&app.pool, bytes));
        MUST(ncclCommWindowRegister(all, app.pool, bytes, &window, NCCL_WIN_COLL_SYMMETRIC));
        world.barrier();
        harness.run("buffer", false, prepare);
        harness.run_halos("buffer", "by hand", plan);
    }
    world.barrier();
}

int main(int, char** arguments) {
    bool nccl = strcmp(arguments[1], "nccl") == 0;
    int threads = atoi(arguments[2]);
    ncclUniqueId id{};
    if (threads == 1) {
        // Open MPI's smcuda turns itself off in a process that has no context yet.
        if (!nccl) choose_gpu(atoi(getenv("OMPI_COMM_WORLD_RANK")), atoi(getenv("OMPI_COMM_WORLD_SIZE")));
        MpiWorld world;
        if (nccl && world.rank == 0) MUST(ncclGetUniqueId(&id));
        MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
        run(world, nccl, id, arguments + 3);
    } else {
        MUST(ncclGetUniqueId(&id));
        alignas(128) std::atomic<unsigned long> ball = 0;
        std::barrier<> gate(threads);
        std::vector<double> values(threads);
        std::vector<std::jthread> ranks;
        for (int rank = 0; rank < threads; rank++)
            ranks.emplace_back([&, rank] {
                ThreadWorld world{rank, threads, &ball, gate, values};
                run(world, nccl, id, arguments + 3);
            });
    }
    // Tearing NCCL down takes seconds.
    _Exit(0);
}
