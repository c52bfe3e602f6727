// Times the patterns that suit the preload least. The PMPI names reach MPI alone, so one run has both.
// Usage: mpiexec -x LD_PRELOAD=... -n N preload_costs

#define OMPI_SKIP_MPICXX 1
#include <mpi.h>

#include <algorithm>
#include <cstdio>
#include <vector>

const MPI_Comm WORLD = MPI_COMM_WORLD;
#define CALL(name) (preloaded ? MPI_##name : PMPI_##name)

template <typename Step> void report(const char* name, int steps, Step step) {
    std::vector<double> times[2];
    for (int batch = 0; batch < 14; batch++) {
        PMPI_Barrier(WORLD);
        double start = MPI_Wtime();
        for (int i = 0; i < steps; i++) step(batch % 2, i);
        double us = (MPI_Wtime() - start) / steps * 1e6;
        PMPI_Allreduce(MPI_IN_PLACE, &us, 1, MPI_DOUBLE, MPI_MAX, WORLD);
        times[batch % 2].push_back(us);
    }
    int rank;
    MPI_Comm_rank(WORLD, &rank);
    for (auto& each : times) std::sort(each.begin(), each.end());
    if (rank == 0) printf("| %s | %.3g | %.3g |\n", name, times[0][3], times[1][3]);
}

void add(void* left, void* right, int* count, MPI_Datatype*) {
    for (int i = 0; i < *count; i++) ((double*)right)[i] += ((double*)left)[i];
}

int main() {
    MPI_Init(nullptr, nullptr);
    std::vector<double> in(1 << 16), out(in);
    MPI_Op own;
    MPI_Op_create(add, true, &own);
    MPI_Datatype column;
    MPI_Type_vector(64, 1, 2, MPI_DOUBLE, &column);
    MPI_Type_commit(&column);
    std::vector<MPI_Comm> kept;

    auto sum = [&](bool preloaded, MPI_Comm comm) { CALL(Allreduce)(in.data(), out.data(), 1, MPI_DOUBLE, MPI_SUM, comm); };
    report("all-reduce of 8 B", 2000, [&](bool preloaded, int) { sum(preloaded, WORLD); });
    report("the same on `MPI_COMM_SELF`", 2000, [&](bool preloaded, int) { sum(preloaded, MPI_COMM_SELF); });
    report("the same with a user's operation", 2000, [&](bool preloaded, int) { CALL(Allreduce)(in.data(), out.data(), 1, MPI_DOUBLE, own, WORLD); });
    report("512 KiB with a user's operation", 20, [&](bool preloaded, int) { CALL(Allreduce)(in.data(), out.data(), in.size(), MPI_DOUBLE, own, WORLD); });
    report("`MPI_MAXLOC` of one pair", 2000, [&](bool preloaded, int) { CALL(Allreduce)(in.data(), out.data(), 1, MPI_DOUBLE_INT, MPI_MAXLOC, WORLD); });
    report("broadcast of 8 B, always from rank 0", 2000, [&](bool preloaded, int) { CALL(Bcast)(out.data(), 1, MPI_DOUBLE, 0, WORLD); });
    report("the same of 64 strided doubles", 2000, [&](bool preloaded, int) { CALL(Bcast)(out.data(), 1, column, 0, WORLD); });
    report("reduce of 8 B, always to rank 0", 2000, [&](bool preloaded, int) { CALL(Reduce)(in.data(), out.data(), 1, MPI_DOUBLE, MPI_SUM, 0, WORLD); });
    report("duplicate, all-reduce and free", 100, [&](bool preloaded, int) {
        MPI_Comm comm;
        MPI_Comm_dup(WORLD, &comm), sum(preloaded, comm), MPI_Comm_free(&comm);
    });
    report("duplicate, all-reduce and keep", 10, [&](bool preloaded, int) { MPI_Comm_dup(WORLD, &kept.emplace_back()), sum(preloaded, kept.back()); });
    MPI_Finalize();
}
