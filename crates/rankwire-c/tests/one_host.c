// Runs the suite on threads, or with 0 of them as one process of a job. Usage: one_host host|gpu THREADS

#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <sched.h>

#include "suite/suite.h"

static int rank_1_fails(rankwire_group *world, void *status) {
    size_t rank;
    OK(rankwire_rank(world, &rank));
    if (rank != 1) return rankwire_barrier(world, NULL);
    return status ? *(int *)status : (int)rankwire_send(world, rankwire_host(NULL, 0, RANKWIRE_U8), 9, 0, NULL);
}

static int leak_world(rankwire_group *world, void *leaked) {
    INVALID(rankwire_free(world), "is lent");
    *(rankwire_group **)leaked = world;
    return 0;
}

static void *wait_in_barrier(void *group) {
    // The other thread's look at the group can be in the way.
    while (rankwire_barrier(group, NULL) != RANKWIRE_OK) CHECK(strstr(rankwire_last_error(), "is in use"));
    return NULL;
}

// Rank 1 comes to the barrier only once rank 0 has tried to free the group under its waiting thread.
static int free_while_waiting(rankwire_group *world, void *unused) {
    rankwire_group *group;
    size_t rank, size;
    pthread_t waiter;
    OK(rankwire_rank(world, &rank));
    OK(rankwire_split(world, 0, 0, &group));
    if (rank == 0) {
        CHECK(pthread_create(&waiter, NULL, wait_in_barrier, group) == 0);
        while (rankwire_size(group, &size) == RANKWIRE_OK) sched_yield();
        INVALID(rankwire_free(group), "is in use");
    }
    OK(rankwire_barrier(world, NULL));
    if (rank == 0) CHECK(pthread_join(waiter, &unused) == 0);
    else OK(rankwire_barrier(group, NULL));
    return rankwire_free(group);
}

static void threads_report_causes(void) {
    rankwire_group *leaked;
    CHECK(strcmp(rankwire_last_error(), "") == 0 && strchr(rankwire_version(), '.'));
    INVALID(rankwire_threads(3, rank_1_fails, NULL), "`to` is 9");
    FAILS(rankwire_threads(3, rank_1_fails, &(int){42}), RANKWIRE_FAILED, "rank 1 failed: its function returned 42");
    INVALID(rankwire_threads(0, rank_1_fails, NULL), "`count`");
    INVALID(rankwire_threads(1, NULL, NULL), "`body` is null");
    OK(rankwire_threads(1, leak_world, &leaked));
    INVALID(rankwire_barrier(leaked, NULL), "has been freed");
    OK(rankwire_threads(2, free_while_waiting, NULL));
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    rankwire_memory memory = strcmp(arguments[1], "gpu") ? RANKWIRE_HOST : RANKWIRE_GPU;
    rankwire_group *world;
    if (atoi(arguments[2]) > 0) {
        threads_report_causes();
        OK(rankwire_threads(atoi(arguments[2]), run_scenarios, &memory));
        return 0;
    }
    OK(rankwire_join(&world));
    run_scenarios(world, &memory);
    OK(rankwire_free(world));
}
