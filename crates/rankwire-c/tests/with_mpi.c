// Runs the suite over MPI, on at least 3 processes. Usage: with_mpi adopt|init

#define _POSIX_C_SOURCE 200809L
#include <mpi.h>
#include <pthread.h>

#include "suite/suite.h"

static rankwire_memory memory = RANKWIRE_HOST;

static void *use_elsewhere(void *cluster) {
    rankwire_group *world;
    INVALID(rankwire_cluster_join(cluster, &world), "is another thread's");
    INVALID(rankwire_free(cluster), "is another thread's");
    return NULL;
}

// All processes but the first, in reverse order.
static void adopt(void) {
    rankwire_cluster *cluster;
    rankwire_group *world;
    MPI_Comm rest;
    pthread_t other;
    int process, processes, sum = 1;
    size_t rank, size;
    INVALID(rankwire_mpi_adopt((uintptr_t)MPI_COMM_WORLD, &cluster), "before MPI has been started");
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &process);
    MPI_Comm_size(MPI_COMM_WORLD, &processes);
    MPI_Comm_split(MPI_COMM_WORLD, process ? 0 : MPI_UNDEFINED, -process, &rest);
    if (process == 0) {
        INVALID(rankwire_mpi_adopt((uintptr_t)rest, &cluster), "`communicator` is null");
    } else {
        OK(rankwire_mpi_adopt((uintptr_t)rest, &cluster));
        MPI_Comm_free(&rest);
        CHECK(pthread_create(&other, NULL, use_elsewhere, cluster) == 0 && pthread_join(other, NULL) == 0);
        OK(rankwire_cluster_join(cluster, &world));
        OK(rankwire_rank(world, &rank));
        OK(rankwire_size(world, &size));
        CHECK((int)rank == processes - 1 - process && (int)size == processes - 1);
        run_scenarios(world, &memory);
        OK(rankwire_free(world));
        OK(rankwire_free(cluster));
    }
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    CHECK(sum == processes);
    MPI_Finalize();
}

static void init(void) {
    rankwire_cluster *cluster;
    int finalised;
    OK(rankwire_mpi_init(&cluster));
    OK(rankwire_cluster_threads(cluster, 1, run_scenarios, &memory));
    OK(rankwire_free(cluster));
    MPI_Finalized(&finalised);
    CHECK(finalised);
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    strcmp(arguments[1], "adopt") ? init() : adopt();
}
