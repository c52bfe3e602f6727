// Wrong programs. The last rank is the one that differs. Usage: errors SCENARIO...

#include "common.h"

MPI_Comm comm;
bool differs;
int data[64], result[64];
// The classes that the handler has been given.
std::vector<int> reports;

int class_of(int code) {
    MPI_Error_class(code, &code);
    return code;
}

void note(MPI_Comm* on, int* code, ...) {
    CHECK(*on == comm);
    reports.push_back(class_of(*code));
}

void set_handler() {
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(note, &handler);
    comm = split(0, me);
    MPI_Comm_set_errhandler(comm, handler);
}

// Nothing has been written, and the communicator goes on working.
void expect_mismatch(int code, std::vector<std::string> words) {
    char text[MPI_MAX_ERROR_STRING];
    int length;
    handled++;
    CHECK(class_of(code) == MPI_ERR_OTHER && std::exchange(reports, {}) == std::vector{MPI_ERR_OTHER});
    MPI_Error_string(code, text, &length);
    context = text;
    words.insert(words.end(), {"rank 0", "rank " + std::to_string(ranks - 1)});
    for (auto& word : words) CHECK(strstr(text, word.c_str()));
    for (int value : result) CHECK(value == 0);
    HANDLED(MPI_Barrier(comm));
}

void mismatches() {
    set_handler();
    std::fill_n(data, 64, 1);
    expect_mismatch(differs ? MPI_Barrier(comm) : MPI_Allreduce(data, result, 1, MPI_INT, MPI_SUM, comm), {"MPI_Barrier", "MPI_Allreduce"});
    expect_mismatch(MPI_Allreduce(data, result, 2 + differs, MPI_INT, MPI_SUM, comm), {"2 x MPI_INT", "3 x MPI_INT"});
    expect_mismatch(MPI_Allreduce(data, result, 1, MPI_INT, differs ? MPI_MAX : MPI_SUM, comm), {"MPI_MAX", "MPI_SUM"});
    expect_mismatch(MPI_Allreduce(data, result, 1, differs ? MPI_UNSIGNED : MPI_INT, MPI_MAX, comm), {"MPI_UNSIGNED", "MPI_INT"});
    expect_mismatch(MPI_Allreduce(data, result, 1, MPI_2INT, differs ? MPI_MAXLOC : MPI_MINLOC, comm), {"MPI_MAXLOC", "MPI_MINLOC"});
    expect_mismatch(MPI_Reduce(data, result, 1, MPI_INT, MPI_SUM, differs, comm), {"root 0", "root 1"});
    expect_mismatch(MPI_Bcast(me ? result : data, 4, differs ? MPI_FLOAT : MPI_INT, 0, comm), {"MPI_Bcast", "4 x MPI_FLOAT", "4 x MPI_INT"});
    expect_mismatch(MPI_Bcast(me ? result : data, differs ? 0 : 4, MPI_BYTE, 0, comm), {"0 x MPI_BYTE", "4 x MPI_BYTE"});
    MPI_Datatype one_way = pair_of(MPI_INT, 0, MPI_FLOAT, 4), other_way = pair_of(MPI_FLOAT, 0, MPI_INT, 4);
    expect_mismatch(MPI_Gather(data, 1, differs ? other_way : one_way, result, 1, one_way, 0, comm), {"MPI_Gather", "derived type"});

    std::vector<int> ones(ranks, 1), counts(ones), starts;
    for (int rank = 0; rank < ranks; rank++) starts.push_back(2 * rank);
    counts[0] += differs;
    expect_mismatch(MPI_Alltoallv(data, counts.data(), starts.data(), MPI_INT, result, ones.data(), starts.data(), MPI_INT, comm), {"sends 2 x", "expects 1 x"});
    expect_mismatch(MPI_Gatherv(data, 1 + differs, MPI_INT, result, ones.data(), starts.data(), MPI_INT, 0, comm), {"MPI_Gatherv"});
    expect_mismatch(MPI_Allgatherv(data, 1, MPI_INT, result, counts.data(), starts.data(), MPI_INT, comm), {"MPI_Allgatherv"});
    // The totals agree.
    counts[0] = 2 + differs, counts[1] = 1 - differs;
    expect_mismatch(MPI_Reduce_scatter(data, result, counts.data(), MPI_INT, MPI_SUM, comm), {"MPI_Reduce_scatter"});
}

// The real MPI reports these, so they must end just as they do there.
#define AS_IN_MPI(name, ...)                                        \
    do {                                                            \
        int expected = class_of(PMPI_##name(__VA_ARGS__, comm));    \
        context = #name "(" #__VA_ARGS__ ")", passed++;             \
        CHECK(class_of(MPI_##name(__VA_ARGS__, comm)) == expected); \
        CHECK(reports.size() == 2 && reports[0] == reports[1]);     \
        reports.clear();                                            \
    } while (0)

void bad_arguments() {
    set_handler();
    AS_IN_MPI(Bcast, data, 1, MPI_INT, ranks);
    AS_IN_MPI(Bcast, data, -1, MPI_INT, 0);
    AS_IN_MPI(Bcast, data, 1, MPI_DATATYPE_NULL, 0);
    AS_IN_MPI(Allreduce, data, result, 1, MPI_INT, MPI_OP_NULL);
    AS_IN_MPI(Allreduce, data, result, 1, MPI_FLOAT, MPI_BXOR);
    // No other rank needs to take part.
    if (differs) AS_IN_MPI(Bcast, data, 1, MPI_INT, -7);
    HANDLED(MPI_Barrier(comm));
}

// These two end the job, through the default handler.
void fatal_mismatch() { MPI_Bcast(data, 1 + differs, MPI_INT, 0, MPI_COMM_WORLD); }

void early_finalize() {
    MPI_Barrier(MPI_COMM_WORLD);
    if (!differs) MPI_Barrier(MPI_COMM_WORLD);
    else MPI_Finalize(), exit(0);
}

int main(int, char** arguments) {
    start(MPI_THREAD_SINGLE);
    differs = me == ranks - 1;
    return run_scenarios(arguments + 1, {SCENARIO(mismatches), SCENARIO(bad_arguments), SCENARIO(fatal_mismatch), SCENARIO(early_finalize)});
}
