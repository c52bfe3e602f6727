#include "suite.h"

static void tagged(Rank *r) {
    rankwire_array out = ramp(r, 4, 100 * r->me), first = ramp(r, 4, -1), second = ramp(r, 4, -1), third = ramp(r, 4, -1);
    rankwire_arrival arrival;
    rankwire_sending *sending;
    rankwire_receiving *receiving;
    bool done = true;
    OK(rankwire_start_receive(r->group, r->previous, 2, &receiving));
    OK(rankwire_receiving_test(receiving, &done));
    OK(rankwire_try_probe(r->group, RANKWIRE_NONE, 1, &arrival));
    CHECK(!done && arrival.from == RANKWIRE_NONE);
    OK(rankwire_barrier(r->group, NULL));

    OK(rankwire_send(r->group, out, r->next, 1, r->stream));
    OK(rankwire_probe(r->group, RANKWIRE_NONE, 1, &arrival));
    CHECK(arrival.from == r->previous && arrival.len == 4);
    OK(rankwire_receive(r->group, first, r->previous, 1, r->stream));
    EXPECT(r, first, 4, 100 * r->previous + i);

    OK(rankwire_start_send(r->group, out, r->next, 2, r->stream, &sending));
    OK(rankwire_sending_test(sending, &done));
    CHECK(done);
    OK(rankwire_receiving_finish(receiving, second, r->stream));
    OK(rankwire_sending_finish(sending));
    INVALID(rankwire_free(sending), "has been freed");
    EXPECT(r, second, 4, 100 * r->previous + i);

    OK(rankwire_send_receive(r->group, out, r->previous, third, r->next, 3, r->stream));
    EXPECT(r, third, 4, 100 * r->next + i);
}

static void channels(Rank *r) {
    rankwire_array out = ramp(r, 12, 100 * r->me), into = ramp(r, 6, -9);
    rankwire_sender *sender;
    rankwire_receiver *receiver;
    bool done = true, straight = true;
    OK(rankwire_sender_create(r->group, r->next, 7, out, &(rankwire_span){1, 2, 3, 4}, RANKWIRE_HERE, &sender));
    OK(rankwire_receiver_create(r->group, r->previous, 7, into, NULL, RANKWIRE_HERE, &receiver));
    keep(r, sender), keep(r, receiver);
    if (r->memory == RANKWIRE_HOST) OK(rankwire_receiver_register(receiver, into));
    OK(rankwire_receiver_start(receiver, into, r->stream));
    OK(rankwire_receiver_test(receiver, &done));
    CHECK(!done);
    OK(rankwire_barrier(r->group, NULL));
    OK(rankwire_sender_start(sender, out, r->stream));
    OK(rankwire_receiver_wait(receiver, into, r->stream));
    OK(rankwire_sender_wait(sender));
    OK(rankwire_sender_test(sender, &done));
    OK(rankwire_sender_went_straight(sender, &straight));
    CHECK(done && (!straight || r->memory == RANKWIRE_GPU));
    EXPECT(r, into, 6, 100 * r->previous + 1 + 4 * (i / 2) + i % 2);

    OK(rankwire_sender_resize(sender, out, &(rankwire_span){11, 1, 1, 0}, RANKWIRE_HERE));
    OK(rankwire_receiver_resize(receiver, into, &(rankwire_span){0, 1, 1, 0}, "solver.c:12"));
    INVALID(rankwire_receiver_wait(receiver, into, r->stream), "has not been started, for the channel declared at solver.c:12");
    OK(rankwire_receiver_start(receiver, into, r->stream));
    OK(rankwire_sender_start(sender, out, r->stream));
    OK(rankwire_receiver_wait(receiver, into, r->stream));
    EXPECT(r, into, 6, 100 * r->previous + (i ? 1 + 4 * (i / 2) + i % 2 : 11));

    INVALID(rankwire_sender_create(r->group, r->next, 7, out, NULL, RANKWIRE_HERE, &sender), "messages.c:");
    CHECK(sender == NULL);
}

// Rank 0 is the hub. Each other rank has two elements of its array, in reverse order the second time.
static void hubs(Rank *r) {
    size_t others = r->size - 1, senders[RANKS], from;
    rankwire_range ranges[RANKS], range;
    rankwire_array own = ramp(r, 2, 100 * r->me), reply = ramp(r, 2, -1);
    rankwire_array all = ramp(r, 2 * others, -1), replies = ramp(r, 2 * others, 50);
    if (r->me > 0) {
        rankwire_sender *sender;
        rankwire_receiver *receiver;
        OK(rankwire_sender_create(r->group, 0, 1, own, NULL, NULL, &sender));
        OK(rankwire_receiver_create(r->group, 0, 2, reply, NULL, NULL, &receiver));
        keep(r, sender), keep(r, receiver);
        for (int turn = 0; turn < 2; turn++) {
            OK(rankwire_receiver_start(receiver, reply, r->stream));
            OK(rankwire_sender_start(sender, own, r->stream));
            OK(rankwire_receiver_wait(receiver, reply, r->stream));
            EXPECT(r, reply, 2, 50 + 2 * (turn ? others - r->me : r->me - 1) + i);
        }
        return;
    }
    rankwire_hub *hub;
    for (size_t k = 0; k < others; k++) senders[k] = k + 1, ranges[k] = (rankwire_range){2 * k, 2};
    OK(rankwire_hub_create(r->group, senders, ranges, others, 1, 2, all, RANKWIRE_HERE, &hub));
    OK(rankwire_hub_start(keep(r, hub), all, r->stream));
    for (size_t k = 0; k <= others; k++) {
        OK(rankwire_hub_next(hub, all, r->stream, &from, &range));
        CHECK(k < others ? range.start == 2 * (from - 1) && range.len == 2 : from == RANKWIRE_NONE);
        if (k < others) OK(rankwire_hub_reply(hub, from, replies, r->stream));
    }
    EXPECT(r, all, 2 * others, 100 * (i / 2 + 1) + i % 2);

    for (size_t k = 0; k < others; k++) ranges[k].start = 2 * (others - 1 - k);
    OK(rankwire_hub_resize(hub, ranges, others, all, RANKWIRE_HERE));
    OK(rankwire_hub_start(hub, all, r->stream));
    OK(rankwire_hub_wait(hub, all, r->stream));
    OK(rankwire_hub_reply_to_all(hub, replies, r->stream));
    EXPECT(r, all, 2 * others, 100 * (others - i / 2) + i % 2);
}

static void one_sided(Rank *r) {
    rankwire_signals *signals;
    if (!r->one_host) {
        INVALID(rankwire_signals_create(r->group, 1, &signals), "spans hosts");
        return;
    }
    rankwire_buffer *window = new_buffer(r, 6, RANKWIRE_I32);
    rankwire_array out = ramp(r, 3, 100 * r->me), back = ramp(r, 3, -1);
    uint64_t value;
    OK(rankwire_signals_create(r->group, 2, &signals));
    OK(rankwire_put(window, out, r->next, 3, r->stream));
    OK(rankwire_signal(keep(r, signals), r->next, 1, 5, r->stream));
    // A stream then waits only for a signal that has been queued.
    OK(rankwire_barrier(r->group, NULL));
    OK(rankwire_signals_wait(signals, r->previous, 1, 5, r->stream));
    EXPECT(r, rankwire_whole(window), 6, i < 3 ? 0 : 100 * r->previous + i - 3);
    OK(rankwire_signals_value(signals, r->previous, 1, &value));
    CHECK(value == 5);
    OK(rankwire_get(window, back, r->next, 3, r->stream));
    EXPECT(r, back, 3, 100 * r->me + i);
    INVALID(rankwire_put(window, out, r->next, 4, r->stream), "capacity of 6");
    INVALID(rankwire_signals_for_kernel(signals, r->stream, &value, sizeof value), "`size` is 8");
}

typedef struct {
    Rank *r;
    rankwire_group *other;
    int32_t calls;
} Waiting;

static void wake_rank_0(void *context) {
    Waiting *w = context;
    if (w->calls++ == 0 && w->r->me == 1) OK(rankwire_send(w->other, rankwire_host(&w->calls, 1, RANKWIRE_I32), 0, 0, NULL));
}

static void meet(void *context) { OK(rankwire_barrier(((Waiting *)context)->r->group, NULL)); }

// Rank 0 comes to the barrier only once rank 1 has been called back in it.
static void called_back_while_waiting(Rank *r) {
    Waiting waiting = {r, NULL, 0};
    int32_t calls = 1;
    OK(rankwire_split(r->group, 0, 0, &waiting.other));
    keep(r, waiting.other);
    if (r->me == 0) OK(rankwire_receive(waiting.other, rankwire_host(&calls, 1, RANKWIRE_I32), 1, 0, NULL));
    OK(rankwire_while_waiting(wake_rank_0, meet, &waiting));
    CHECK(calls == 1 && (r->me != 1 || waiting.calls > 0));
    INVALID(rankwire_while_waiting(NULL, meet, &waiting), "`callback` is null");
}

const Scenario MESSAGES[] = {
    {"tagged", tagged}, {"channels", channels}, {"hubs", hubs}, {"one-sided", one_sided},
    {"while waiting", called_back_while_waiting}, {NULL, NULL},
};
