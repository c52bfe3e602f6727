// What the scenarios share. Each runs on every rank, with buffers and then with the caller's own memory.
#ifndef SUITE_H
#define SUITE_H

#include <rankwire.h>
#include <stdlib.h>
#include <string.h>

// The most ranks, and the most elements in an array that is compared.
enum { RANKS = 8, LONGEST = 512 };

typedef struct {
    rankwire_group *group;
    rankwire_stream *stream;
    size_t me, size, next, previous;
    rankwire_memory memory;
    bool own_memory, one_host;
    // Freed after each scenario.
    void *kept[64];
    size_t kept_count;
} Rank;

typedef struct {
    const char *name;
    void (*run)(Rank *);
} Scenario;

// Each list ends with a null name.
extern const Scenario COLLECTIVES[], MESSAGES[], GRIDS[], ERRORS[];

// A `rankwire_body`, whose context is a `rankwire_memory`.
int run_scenarios(rankwire_group *world, void *memory);

void check(bool holds, const char *site, const char *what);
void check_status(rankwire_status found, rankwire_status expected, const char *text, const char *site);
#define CHECK(condition) check(condition, RANKWIRE_HERE, #condition)
#define OK(call) check_status(call, RANKWIRE_OK, "", RANKWIRE_HERE)
#define FAILS(call, status, text) check_status(call, status, text, RANKWIRE_HERE)
#define INVALID(call, text) FAILS(call, RANKWIRE_INVALID, text)
// For a collective in which only rank 0 has a bad argument.
#define REFUSED(r, call, text) FAILS(call, (r)->me == 0 ? RANKWIRE_INVALID : RANKWIRE_REFUSED, text)

void *keep(Rank *r, void *handle);
// These are collective.
rankwire_buffer *new_buffer(Rank *r, size_t len, rankwire_type type);
rankwire_array array_of(Rank *r, const void *values, size_t len, rankwire_type type);
// Integers that count up from `first`.
rankwire_array ramp(Rank *r, size_t len, int32_t first);

void download(Rank *r, rankwire_array array, void *values, size_t len, rankwire_type type);

// Checks that each element `i` of an array of integers is `value`.
#define EXPECT(r, array, len, value)                                         \
    do {                                                                     \
        int32_t found[LONGEST];                                              \
        CHECK((len) <= LONGEST);                                             \
        download(r, array, found, len, RANKWIRE_I32);                        \
        for (size_t i = 0; i != (len); i++) CHECK(found[i] == (int32_t)(value)); \
    } while (0)

#endif
