// Correct programs at the corners of the standard. Usage: semantics SCENARIO...

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <cmath>
#include <complex>
#include <thread>

#include "common.h"

const MPI_Comm WORLD = MPI_COMM_WORLD;

// The values are small and whole, so that no order of combining them rounds or overflows.
template <typename T> void reduce_as(MPI_Datatype type, std::vector<MPI_Op> ops, bool is_handled = true) {
    for (MPI_Op op : ops) {
        T own[37], found[37], model[37];
        for (int i = 0; i < 37; i++) own[i] = T((i * 5 + me * (i + 3)) % 4 - (T(-1) != T(1) && i % 2));
        (is_handled ? handled : passed)++;
        CHECK(MPI_Allreduce(own, found, 37, type, op, WORLD) == MPI_SUCCESS);
        PMPI_Allreduce(own, model, 37, type, op, WORLD);
        for (int i = 0; i < 37; i++) CHECK(found[i] == model[i]);
    }
}

// Some MPIs compare unsigned numbers as signed, or saturate short ones, so here the standard is the model.
template <typename T> void reduce_unsigned(MPI_Datatype type) {
    T greatest = me == 1 ? T(-1) : 1, least = greatest;
    HANDLED(MPI_Allreduce(MPI_IN_PLACE, &greatest, 1, type, MPI_MAX, WORLD));
    HANDLED(MPI_Allreduce(MPI_IN_PLACE, &least, 1, type, MPI_MIN, WORLD));
    CHECK(greatest == T(-1) && least == 1);
    reduce_as<T>(type, {MPI_BAND, MPI_BOR, MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR});
}

void reductions() {
    std::vector<MPI_Op> real = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX}, whole = real;
    whole.insert(whole.end(), {MPI_BAND, MPI_BOR, MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR});
    reduce_as<signed char>(MPI_SIGNED_CHAR, {MPI_SUM, MPI_MIN, MPI_MAX}), reduce_as<short>(MPI_SHORT, whole), reduce_as<int>(MPI_INT, whole);
    reduce_as<long>(MPI_LONG, whole), reduce_as<long long>(MPI_LONG_LONG, whole), reduce_as<int32_t>(MPI_INT32_T, whole);
    reduce_unsigned<unsigned char>(MPI_UNSIGNED_CHAR), reduce_unsigned<uint16_t>(MPI_UINT16_T), reduce_unsigned<unsigned>(MPI_UNSIGNED);
    reduce_unsigned<unsigned long>(MPI_UNSIGNED_LONG), reduce_as<MPI_Aint>(MPI_AINT, real), reduce_as<int>(MPI_INTEGER, real);
    reduce_as<float>(MPI_FLOAT, real), reduce_as<double>(MPI_DOUBLE, real), reduce_as<double>(MPI_DOUBLE_PRECISION, real);
    reduce_as<bool>(MPI_C_BOOL, {MPI_LAND, MPI_LOR, MPI_LXOR}), reduce_as<unsigned char>(MPI_BYTE, {MPI_BAND, MPI_BOR, MPI_BXOR});
    reduce_as<std::complex<float>>(MPI_C_FLOAT_COMPLEX, {MPI_SUM}), reduce_as<std::complex<double>>(MPI_C_DOUBLE_COMPLEX, {MPI_SUM});
    reduce_as<std::complex<double>>(MPI_C_DOUBLE_COMPLEX, {MPI_PROD}, false), reduce_as<long double>(MPI_LONG_DOUBLE, real, false);
}

// Values tie, so that locations decide.
template <typename Value, typename Index> void locate(MPI_Datatype type, int count) {
    struct Pair {
        Value value;
        Index index;
    };
    std::vector<Pair> own(count), found(count), model(count);
    for (int i = 0; i < count; i++) own[i] = {Value((me + i) % 3 % 2 - 1), Index((me + i) % 2 ? me : -me - 1)};
    for (MPI_Op op : {MPI_MAXLOC, MPI_MINLOC}) {
        HANDLED(MPI_Allreduce(own.data(), found.data(), count, type, op, WORLD));
        PMPI_Allreduce(own.data(), model.data(), count, type, op, WORLD);
        for (int i = 0; i < count; i++) CHECK(found[i].value == model[i].value && found[i].index == model[i].index);
    }
}

void pairs() {
    locate<double, int>(MPI_DOUBLE_INT, 1), locate<long, int>(MPI_LONG_INT, 1), locate<long double, int>(MPI_LONG_DOUBLE_INT, 1);
    for (int count : {1, 30000}) {
        locate<float, int>(MPI_FLOAT_INT, count), locate<int, int>(MPI_2INT, count), locate<int, int>(MPI_2INTEGER, count);
        locate<float, float>(MPI_2REAL, count), locate<double, double>(MPI_2DOUBLE_PRECISION, count);
    }
    struct {
        double value;
        int index, padding;
    } own[] = {{1, -me, 7}, {me == 1 ? NAN : me, me, 7}, {-0.0 * me, 9 - me, 7}}, found[3] = {}, model[3] = {};
    for (MPI_Op op : {MPI_MAXLOC, MPI_MINLOC}) {
        PASSED(MPI_Allreduce(own, found, 3, MPI_DOUBLE_INT, op, WORLD));
        PMPI_Allreduce(own, model, 3, MPI_DOUBLE_INT, op, WORLD);
        for (int i = 0; i < 3; i++) CHECK(memcmp(&found[i], &model[i], 12) == 0);
    }
    found[0] = {1, -me, 8 + me};
    HANDLED(MPI_Allreduce(MPI_IN_PLACE, found, 1, MPI_DOUBLE_INT, MPI_MAXLOC, WORLD));
    CHECK(found[0].index == 1 - ranks && found[0].padding == 8 + me);
    own[1].padding = 20 + me;
    HANDLED(MPI_Bcast(own, 3, MPI_DOUBLE_INT, 0, WORLD));
    CHECK(own[2].index == 9 && own[1].padding == 20 + me);
}

// Composes maps x -> a x + b, which does not commute. The two numbers are `STRIDE` apart.
template <int STRIDE> void compose(void* left, void* right, int* count, MPI_Datatype*) {
    auto *f = (unsigned*)left, *g = (unsigned*)right;
    for (int i = 0; i < *count; i++, f += STRIDE + 1, g += STRIDE + 1) g[STRIDE] += g[0] * f[STRIDE], g[0] *= f[0];
}

void user_operations() {
    for (int stride : {1, 2})
        for (int count : {1, 50000}) {
            MPI_Op op;
            MPI_Op_create(stride == 1 ? compose<1> : compose<2>, false, &op);
            MPI_Datatype type = pair_of(MPI_UNSIGNED, 0, MPI_UNSIGNED, 4 * stride);
            std::vector<unsigned> own(3 * count), found(own), model(own);
            for (size_t i = 0; i < own.size(); i++) own[i] = i * 3 + me + 2;
            (stride == 1 ? handled : passed)++;
            CHECK(MPI_Allreduce(own.data(), found.data(), count, type, op, WORLD) == MPI_SUCCESS);
            PMPI_Allreduce(own.data(), model.data(), count, type, op, WORLD);
            CHECK(found == model);
            MPI_Type_free(&type), MPI_Op_free(&op);
        }
}

void signatures() {
    // Equal signatures with no part in common.
    struct { int a; float b; int c; float d; } record = {me, 1.0f * me, me, 1.0f * me};
    MPI_Datatype by_halves = row_of(2, pair_of(MPI_INT, 0, MPI_FLOAT, 4));
    MPI_Datatype by_ends = pair_of(MPI_INT, 0, pair_of(pair_of(MPI_FLOAT, 0, MPI_INT, 4), 0, MPI_FLOAT, 8), 4);
    HANDLED(MPI_Bcast(&record, 1, me % 2 ? by_halves : by_ends, 1, WORLD));
    CHECK(record.a == 1 && record.d == 1);

    double value = me + 0.5;
    char packed[17];
    int end = 0;
    MPI_Pack(&value, 1, MPI_DOUBLE, packed + 1, 16, &end, WORLD);
    HANDLED(me == 0 ? MPI_Bcast(packed + 1, end, MPI_PACKED, 0, WORLD) : MPI_Bcast(&value, 1, MPI_DOUBLE, 0, WORLD));
    CHECK(value == 0.5);
    HANDLED(MPI_Bcast(nullptr, 0, me % 2 ? MPI_INT : MPI_DOUBLE, 0, WORLD));

    // One rank's numbers are not aligned.
    alignas(8) char bytes[16];
    value = me;
    memcpy(bytes + me % 2, &value, 8);
    PASSED(MPI_Allreduce(bytes + me % 2, &value, 1, MPI_DOUBLE, MPI_MAX, WORLD));
    CHECK(value == ranks - 1);
}

void bottom() {
    for (int apart : {1, 2}) {
        int values[] = {me, me, me};
        MPI_Aint start;
        MPI_Get_address(values, &start);
        MPI_Datatype type = pair_of(MPI_INT, start, MPI_INT, start + 4 * apart);
        (apart == 1 ? handled : passed)++;
        CHECK(MPI_Bcast(MPI_BOTTOM, 1, type, 1, WORLD) == MPI_SUCCESS);
        CHECK(values[0] == 1 && values[apart] == 1 && values[3 - apart] == me);
        MPI_Type_free(&type);
    }
}

// These blocks are too long to go through a copy. They lie end to end, though their indices are far apart.
void resized_blocks() {
    const int count = 20000;
    MPI_Datatype row = row_of(count, MPI_INT), resized;
    MPI_Type_create_resized(row, 0, sizeof(int), &resized);
    std::vector<int> own(count, me), all(count * ranks, -1), ones(ranks, 1), places;
    for (int rank = 0; rank < ranks; rank++) places.push_back(rank * count);
    HANDLED(MPI_Allgatherv(own.data(), count, MPI_INT, all.data(), ones.data(), places.data(), committed(resized), WORLD));
    for (int i = 0; i < count * ranks; i++) CHECK(all[i] == i / count);
    MPI_Type_free(&resized), MPI_Type_free(&row);
}

void read_only_input() {
    for (int count : {1, 200000}) {
        size_t bytes = sizeof(int) * count * ranks;
        int* all = (int*)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        for (int i = 0; i < count * ranks; i++) all[i] = i;
        mprotect(all, bytes, PROT_READ);
        std::vector<int> own(count);
        HANDLED(MPI_Scatter(all, count, MPI_INT, me == 1 ? MPI_IN_PLACE : own.data(), count, MPI_INT, 1, WORLD));
        CHECK(me == 1 || own.back() == (me + 1) * count - 1);
        HANDLED(MPI_Bcast(me == 1 ? all : own.data(), count, MPI_INT, 1, WORLD));
        CHECK(me == 1 || own.back() == count - 1);
        munmap(all, bytes);
    }
}

// Rank 1 reaches the barrier only after rank 0, which waits in it, has answered a synchronous send.
void progress() {
    std::vector<int> data(1 << 20, me);
    for (MPI_Comm comm : {split(0, 0), WORLD, WORLD}) {
        MPI_Request request = MPI_REQUEST_NULL;
        if (me == 0) MPI_Irecv(data.data(), data.size(), MPI_INT, 1, MPI_ANY_TAG, WORLD, &request);
        if (me == 1) usleep(30000), MPI_Ssend(data.data(), data.size(), MPI_INT, 0, 0, WORLD);
        HANDLED(MPI_Barrier(comm));
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(me > 1 || data.back() == 1);
    }
}

void check_members(MPI_Comm comm) {
    int size;
    MPI_Comm_size(comm, &size);
    std::vector<int> found(size), model(size);
    CHECK(MPI_Allgather(&me, 1, MPI_INT, found.data(), 1, MPI_INT, comm) == MPI_SUCCESS);
    PMPI_Allgather(&me, 1, MPI_INT, model.data(), 1, MPI_INT, comm);
    CHECK(found == model);
}

void reused_handles() {
    std::map<MPI_Comm, int> comms;
    std::map<MPI_Datatype, int> types;
    for (int round = 0; round < 60; round++) {
        MPI_Comm comm = split(me % (1 + round % 3), round % 2 ? me : -me);
        comms[comm]++, handled++, check_members(comm);
        MPI_Comm_free(&comm);
        std::vector<int> data(8, me);
        MPI_Datatype type = round % 2 ? row_of(1 + round % 7, MPI_INT) : pair_of(MPI_INT, 0, MPI_INT, 8);
        types[type]++;
        HANDLED(MPI_Bcast(data.data(), 1, type, 1, WORLD));
        for (int i = 0; i < 8; i++) CHECK(data[i] == ((round % 2 ? i <= round % 7 : i == 0 || i == 2) ? 1 : me));
        MPI_Type_free(&type);
    }
    CHECK(comms.size() < 60 && types.size() < 60);
}

void other_communicators() {
    MPI_Comm half = split(me % 2, me), inter, merged, ring, few;
    MPI_Intercomm_create(half, 0, WORLD, 1 - me % 2, 0, &inter);
    int remote = 0, one = 1, size;
    PASSED(MPI_Allreduce(&one, &remote, 1, MPI_INT, MPI_SUM, inter));
    MPI_Comm_remote_size(inter, &size);
    CHECK(remote == size);
    MPI_Intercomm_merge(inter, me % 2 == 0, &merged);
    MPI_Cart_create(WORLD, 1, &ranks, &one, true, &ring);
    for (MPI_Comm comm : {half, merged, ring, MPI_COMM_SELF}) handled++, check_members(comm);
    // The other ranks take no part.
    MPI_Group all, two;
    int members[] = {1, 0};
    MPI_Comm_group(WORLD, &all), MPI_Group_incl(all, 2, members, &two);
    if (me < 2) MPI_Comm_create_group(WORLD, two, 0, &few), handled++, check_members(few);
}

// Run by itself. A process has up to 128 groups.
void many_communicators() {
    std::vector<MPI_Comm> comms(140);
    for (size_t i = 0; i < comms.size(); i++) MPI_Comm_dup(WORLD, &comms[i]), (i < 128 ? handled : passed)++, check_members(comms[i]);
    for (MPI_Comm& comm : comms) MPI_Comm_free(&comm);
    handled++, check_members(split(0, -me));
}

void threads() {
    std::vector<std::thread> workers;
    for (int worker = 0; worker < 3; worker++)
        workers.emplace_back([worker, own = split(0, worker % 2 ? me : -me)] {
            for (int round = 0; round < 4; round++) {
                MPI_Comm comm;
                MPI_Comm_dup(own, &comm);
                MPI_Datatype type = row_of(worker + 1, MPI_INT);
                for (int step = 0; step < 50; step++) {
                    int sum = worker + step, data[] = {me + step, me, me};
                    HANDLED(MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm));
                    HANDLED(MPI_Bcast(data, 1, type, 0, comm));
                    CHECK(sum == ranks * (worker + step) && data[0] == step + (worker % 2 ? 0 : ranks - 1));
                }
                MPI_Type_free(&type), MPI_Comm_free(&comm);
            }
        });
    for (auto& worker : workers) worker.join();
}

void children() {
    int status;
    if (fork() == 0) _exit(3);
    CHECK(wait(&status) > 0 && WEXITSTATUS(status) == 3);
    CHECK(system("grep -q rankwire_preload /proc/$$/maps && ! grep -q /libmpi /proc/$$/maps") == 0);
    handled++, check_members(WORLD);
}

void large_counts() {
#if MPI_VERSION >= 4
    MPI_Datatype type;
    MPI_Type_contiguous_c(2, MPI_INT, &type);
    std::vector<MPI_Count> counts(ranks, 1);
    std::vector<MPI_Aint> starts;
    for (int rank = 0; rank < ranks; rank++) starts.push_back(ranks - 1 - rank);
    std::vector<int> own(2, me), all(2 * ranks);
    HANDLED(MPI_Allgatherv_c(own.data(), 2, MPI_INT, all.data(), counts.data(), starts.data(), committed(type), WORLD));
    CHECK(all[1] == ranks - 1 && all.back() == 0);
    HANDLED((me % 2 ? MPI_Bcast_c(own.data(), 2, MPI_INT, 1, WORLD) : MPI_Bcast(own.data(), 2, MPI_INT, 1, WORLD)));
    CHECK(own[1] == 1);
#endif
}

// Libraries clean up in the callbacks of MPI_Comm_free and MPI_Finalize.
void late_collectives() {
    int key;
    auto callback = [](MPI_Comm comm, int, void*, void*) { return check_members(comm == MPI_COMM_SELF ? WORLD : comm), MPI_SUCCESS; };
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, callback, &key, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
    for (int round = 0; round < 6; round++) {
        MPI_Comm comm = split(0, round % 2 ? me : -me);
        MPI_Comm_set_attr(comm, key, nullptr);
        handled++, check_members(comm);
        passed++, MPI_Comm_free(&comm);
    }
}

// It needs a GPU.
void no_cuda_context() {
    void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    CHECK(driver != nullptr);
    auto initialise = (int (*)(unsigned))dlsym(driver, "cuInit");
    auto state = (int (*)(int, unsigned*, int*))dlsym(driver, "cuDevicePrimaryCtxGetState");
    for (int round = 0; round < 2; round++) {
        std::vector<double> data(1 << 18, 1);
        HANDLED(MPI_Barrier(WORLD));
        HANDLED(MPI_Allreduce(MPI_IN_PLACE, data.data(), data.size(), MPI_DOUBLE, MPI_SUM, WORLD));
        unsigned flags;
        int is_active = 1;
        CHECK(data.back() == ranks && initialise(0) == 0 && state(0, &flags, &is_active) == 0);
        CHECK(!is_active);
    }
}

int main(int, char** arguments) {
    start(arguments[1] == std::string("threads") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE);
    return run_scenarios(arguments + 1, {SCENARIO(reductions), SCENARIO(pairs), SCENARIO(user_operations), SCENARIO(signatures), SCENARIO(bottom),
                                         SCENARIO(read_only_input), SCENARIO(progress), SCENARIO(reused_handles), SCENARIO(other_communicators),
                                         SCENARIO(many_communicators), SCENARIO(threads), SCENARIO(children), SCENARIO(large_counts),
                                         SCENARIO(late_collectives), SCENARIO(resized_blocks), SCENARIO(no_cuda_context)});
}
