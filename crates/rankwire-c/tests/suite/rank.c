#include <stdio.h>

#include "suite.h"

void check(bool holds, const char *site, const char *what) {
    if (holds) return;
    fprintf(stderr, "FAILED at %s: %s\n", site, what);
    _Exit(1);
}

void check_status(rankwire_status found, rankwire_status expected, const char *text, const char *site) {
    if (found == expected && strstr(rankwire_last_error(), text)) return;
    fprintf(stderr, "FAILED at %s: expected status %d with \"%s\", but got %d. The last error is: %s\n", site, expected,
            text, found, rankwire_last_error());
    _Exit(1);
}

void *keep(Rank *r, void *handle) {
    CHECK(r->kept_count < sizeof r->kept / sizeof *r->kept);
    return r->kept[r->kept_count++] = handle;
}

rankwire_buffer *new_buffer(Rank *r, size_t len, rankwire_type type) {
    rankwire_buffer *buffer;
    OK(rankwire_alloc(r->group, r->memory, len, type, &buffer));
    return keep(r, buffer);
}

// Behind a raw pointer, a buffer is treated like any other allocation.
rankwire_array array_of(Rank *r, const void *values, size_t len, rankwire_type type) {
    rankwire_buffer *buffer = new_buffer(r, len, type);
    rankwire_buffer_info info;
    OK(rankwire_copy(rankwire_host(values, len, type), rankwire_whole(buffer), r->stream));
    if (!r->own_memory) return rankwire_whole(buffer);
    OK(rankwire_buffer_describe(buffer, &info));
    return (r->memory == RANKWIRE_GPU ? rankwire_gpu : rankwire_host)(len ? info.data : NULL, len, type);
}

rankwire_array ramp(Rank *r, size_t len, int32_t first) {
    int32_t values[LONGEST] = {0};
    CHECK(len <= LONGEST);
    for (size_t i = 0; i < len; i++) values[i] = first + (int32_t)i;
    return array_of(r, values, len, RANKWIRE_I32);
}

void download(Rank *r, rankwire_array array, void *values, size_t len, rankwire_type type) {
    OK(rankwire_synchronize(r->group, r->stream));
    OK(rankwire_copy(array, rankwire_host(values, len, type), r->stream));
}

int run_scenarios(rankwire_group *world, void *memory) {
    const Scenario *lists[] = {COLLECTIVES, MESSAGES, GRIDS, ERRORS};
    Rank r = {.group = world, .memory = *(rankwire_memory *)memory};
    rankwire_group *host;
    size_t near, count = 0;
    OK(rankwire_set_timeout(world, 20));
    OK(rankwire_rank(world, &r.me));
    OK(rankwire_size(world, &r.size));
    CHECK(r.size >= 2 && r.size <= RANKS);
    OK(rankwire_stream_create(world, r.memory, &r.stream));
    OK(rankwire_split_scope(world, RANKWIRE_THIS_HOST, &host));
    OK(rankwire_size(host, &near));
    OK(rankwire_free(host));
    r.next = (r.me + 1) % r.size, r.previous = (r.me + r.size - 1) % r.size, r.one_host = near == r.size;

    for (size_t list = 0; list < sizeof lists / sizeof *lists; list++)
        for (const Scenario *scenario = lists[list]; scenario->name; scenario++)
            for (int own = 0; own < 2; own++, count++) {
                if (r.me == 0 && getenv("SUITE_VERBOSE")) fprintf(stderr, "%s, own memory %d\n", scenario->name, own);
                r.own_memory = own;
                scenario->run(&r);
                OK(rankwire_synchronize(world, r.stream));
                OK(rankwire_quiesce(world));
                while (r.kept_count) OK(rankwire_free(r.kept[--r.kept_count]));
            }
    OK(rankwire_free(r.stream));
    if (r.me == 0) printf("%zu scenarios passed on %zu ranks\n", count, r.size);
    return 0;
}
