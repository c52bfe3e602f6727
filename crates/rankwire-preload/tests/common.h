// What the test programs share. They reach the real MPI by its PMPI names, as their model.
#pragma once

#define OMPI_SKIP_MPICXX 1
#define MPICH_SKIP_MPICXX 1
#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <utility>
#include <vector>

inline int me, ranks;
inline thread_local std::string context;
inline std::atomic<long> handled, passed;

#define CHECK(condition)                                                                                        \
    do {                                                                                                        \
        if (condition) break;                                                                                   \
        fprintf(stderr, "FAILED on rank %d at %s:%d: %s %s\n", me, __FILE__, __LINE__, #condition, context.c_str()); \
        _exit(1);                                                                                               \
    } while (0)

// Each makes a collective, and notes who should run it.
#define HANDLED(call) CHECK((handled++, (call) == MPI_SUCCESS))
#define PASSED(call) CHECK((passed++, (call) == MPI_SUCCESS))

inline void start(int level) {
    int granted;
    CHECK(MPI_Init_thread(nullptr, nullptr, level, &granted) == MPI_SUCCESS && granted >= level);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
}

// Prints what the line of RANKWIRE_STATS must say.
inline int finish() {
    long counts[] = {handled, passed};
    PMPI_Allreduce(MPI_IN_PLACE, counts, 2, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    if (me == 0) printf("expected: handled %ld calls, passed on %ld\n", counts[0], counts[1]);
    fflush(stdout);
    return MPI_Finalize();
}

inline MPI_Datatype committed(MPI_Datatype type) {
    MPI_Type_commit(&type);
    return type;
}

inline MPI_Datatype row_of(int count, MPI_Datatype part) {
    MPI_Datatype type;
    MPI_Type_contiguous(count, part, &type);
    return committed(type);
}

inline MPI_Datatype pair_of(MPI_Datatype first, MPI_Aint first_at, MPI_Datatype second, MPI_Aint second_at) {
    MPI_Datatype type, parts[] = {first, second};
    MPI_Aint places[] = {first_at, second_at};
    int counts[] = {1, 1};
    MPI_Type_create_struct(2, counts, places, parts, &type);
    return committed(type);
}

inline MPI_Comm split(int colour, int key) {
    MPI_Comm comm;
    MPI_Comm_split(MPI_COMM_WORLD, colour, key, &comm);
    return comm;
}

#define SCENARIO(name) {#name, name}

// Runs the scenarios that the arguments name.
inline int run_scenarios(char** names, const std::map<std::string, void (*)()>& scenarios) {
    for (; *names; names++) {
        context = *names;
        CHECK(scenarios.count(*names));
        scenarios.at(*names)();
    }
    return finish();
}
