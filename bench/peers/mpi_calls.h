// Each operation as an MPI user would write it, on host or GPU pointers.
#pragma once

#include <mpi.h>

#include <memory>

#include "harness.h"

struct MpiWorld {
    int rank, ranks;
    std::atomic<unsigned long>* ball;
    MPI_Win window;

    MpiWorld() {
        MPI_Init(nullptr, nullptr);
        MPI_Comm_rank(MPI_COMM_WORLD, &rank);
        MPI_Comm_size(MPI_COMM_WORLD, &ranks);
        MPI_Aint bytes;
        MPI_Comm host;
        int unit, near;
        MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host);
        MPI_Comm_size(host, &near);
        MPI_Win_allocate_shared(4096, 1, MPI_INFO_NULL, host, &ball, &window);
        MPI_Win_shared_query(window, 0, &bytes, &unit, &ball);
        ball = near == ranks ? ball + 128 : nullptr;
        if (ball && rank == 0) *ball = 0;
    }
    ~MpiWorld() {
        MPI_Win_free(&window);
        MPI_Finalize();
    }
    void barrier() { MPI_Barrier(MPI_COMM_WORLD); }
    double max(double value) {
        MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
        return value;
    }
};

// Persistent requests, which are freed with the last copy of this.
struct Requests {
    std::shared_ptr<std::vector<MPI_Request>> all{new std::vector<MPI_Request>, [](auto* done) {
        for (auto& request : *done) MPI_Request_free(&request);
        delete done;
    }};

    MPI_Request* add() { return &all->emplace_back(); }
    void start() const { if (!all->empty()) MPI_Startall(all->size(), all->data()); }
    void wait() const { MPI_Waitall(all->size(), all->data(), MPI_STATUSES_IGNORE); }
    void run() const { start(), wait(); }
};

// Between the packed faces of a halo, but for those that a rank sends to itself.
inline Requests mpi_faces(const Halo& halo, double* packed, double* arrived) {
    Requests requests;
    for (auto& face : halo.faces)
        if (!face.local) MPI_Recv_init(arrived + face.at, face.count, MPI_DOUBLE, face.from, face.tag, MPI_COMM_WORLD, requests.add());
    for (auto& face : halo.faces)
        if (!face.local) MPI_Send_init(packed + face.at, face.count, MPI_DOUBLE, face.to, face.tag, MPI_COMM_WORLD, requests.add());
    return requests;
}

inline MPI_Datatype mpi_type(Element element) {
    return element == Element::F32 ? MPI_FLOAT : element == Element::F64 ? MPI_DOUBLE : element == Element::I32 ? MPI_INT32_T : MPI_UINT16_T;
}

// MPI has no bf16, so its users give it a sum of their own, which can only run on the host.
template <typename App> MPI_Op mpi_sum(Element element) {
    if (element != Element::BF16) return MPI_SUM;
    static MPI_Op own = MPI_OP_NULL;
#ifndef __CUDACC__
    auto add = [](void* terms, void* sums, int* count, MPI_Datatype*) { App::add(Element::BF16, sums, terms, *count); };
    if (own == MPI_OP_NULL) MPI_Op_create(add, true, &own);
#endif
    return own;
}

// The App also gives add and copy, which are finished when they return.
template <typename App> Call mpi_call(App& app, const Shape& shape, const Operands& operands) {
    const MPI_Comm all = MPI_COMM_WORLD;
    const MPI_Datatype type = mpi_type(shape.element);
    const MPI_Op sum = mpi_sum<App>(shape.element);
    if (sum == MPI_OP_NULL) return {};
    if (shape.is({"barrier"})) return [=](int root) { MPI_Barrier(all); };
    char *in = operands.inputs[0], *out = operands.outputs[0], *second = operands.outputs.back();
    int n = shape.count, share = shape.shares[shape.rank];
    std::vector<int> counts(shape.shares.begin(), shape.shares.end()), starts, arriving(shape.ranks, share), places;
    for (int rank = 0; rank < shape.ranks; rank++) starts.push_back(shape.shares_before(rank)), places.push_back(rank * share);

    if (shape.is({"broadcast"})) return [=](int root) { MPI_Bcast(out, n, type, root, all); };
    if (shape.is({"all-reduce"})) return [=](int root) { MPI_Allreduce(in, out, n, type, sum, all); };
    if (shape.is({"all-reduce-in-place"})) return [=](int root) { MPI_Allreduce(MPI_IN_PLACE, out, n, type, sum, all); };
    if (shape.is({"reduce"})) return [=](int root) { MPI_Reduce(in, out, n, type, sum, root, all); };
    if (shape.is({"reduce-scatter"})) return [=](int root) { MPI_Reduce_scatter_block(in, out, n, type, sum, all); };
    if (shape.is({"scan", "exclusive-scan"})) {
        MPI_Comm reversed;
        MPI_Comm_split(all, 0, -shape.rank, &reversed);
        return [=, scan = shape.is({"scan"}) ? MPI_Scan : MPI_Exscan](int root) { scan(in, out, n, type, sum, root % 2 ? reversed : all); };
    }
    if (shape.is({"all-gather"})) return [=](int root) { MPI_Allgather(in, n, type, out, n, type, all); };
    if (shape.is({"gather"})) return [=](int root) { MPI_Gather(in, n, type, out, n, type, root, all); };
    if (shape.is({"scatter"})) return [=](int root) { MPI_Scatter(in, n, type, out, n, type, root, all); };
    if (shape.is({"all-to-all"})) return [=](int root) { MPI_Alltoall(in, n, type, out, n, type, all); };
    if (shape.is({"all-gather-varying"})) return [=](int root) { MPI_Allgatherv(in, share, type, out, counts.data(), starts.data(), type, all); };
    if (shape.is({"gather-varying"})) return [=](int root) { MPI_Gatherv(in, share, type, out, counts.data(), starts.data(), type, root, all); };
    if (shape.is({"scatter-varying"})) return [=](int root) { MPI_Scatterv(in, counts.data(), starts.data(), type, out, share, type, root, all); };
    if (shape.is({"all-to-all-varying", "migrate"}))
        return [=, learns = shape.is({"migrate"})](int root) mutable {
            if (learns) MPI_Alltoall(counts.data(), 1, MPI_INT, arriving.data(), 1, MPI_INT, all);
            MPI_Alltoallv(in, counts.data(), starts.data(), type, out, arriving.data(), places.data(), type, all);
        };
    if (shape.is({"send-receive"}))
        return [=](int root) { MPI_Sendrecv(in, n, type, shape.next(), 0, out, n, type, shape.previous(), 0, all, MPI_STATUS_IGNORE); };
    if (shape.is({"channel"})) {
        Requests requests;
        MPI_Recv_init(out, n, type, shape.previous(), 0, all, requests.add());
        MPI_Send_init(in, n, type, shape.next(), 0, all, requests.add());
        return [=](int root) { requests.run(); };
    }
    if (shape.is({"all-reduce-batch"}))
        return [=](int root) {
            for (size_t i = 0; i < operands.inputs.size(); i++) MPI_Allreduce(operands.inputs[i], operands.outputs[i], n, type, sum, all);
        };
    if (shape.is({"all-reduce-arrays"}))
        return [=, &app](int root) {
            app.add(shape.element, out, second, n);
            MPI_Allreduce(MPI_IN_PLACE, out, n, type, sum, all);
            app.copy(second, out, shape.bytes(n));
        };
    if (shape.is({"broadcast-arrays"}))
        return [=, &app](int root) {
            MPI_Bcast(out, n, type, root, all);
            app.copy(second, out, shape.bytes(n));
        };
#ifndef __CUDACC__  // Open MPI's non-blocking reductions do not take GPU memory.
    if (shape.is({"all-reduce-started"}))
        return [=](int root) {
            MPI_Request request;
            MPI_Iallreduce(in, out, n, type, sum, all, &request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        };
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
    if (shape.is({"all-reduce-planned"})) {
        Requests requests;
        MPI_Allreduce_init(in, out, n, type, sum, all, MPI_INFO_NULL, requests.add());
        return [=](int root) { requests.run(); };
    }
#endif
#endif
    return {};
}
