//! Runs rankwire's own protocol files under loom, in the order in which the library calls them.

mod primitive;
#[path = "../../../rankwire/src/sync/protocol/mod.rs"]
mod protocol;

use std::time::Duration;

use primitive::{Plain, yield_now};
use protocol::{Bell, Note, Postmark, Presence, Ring, Slot, Stages, Step};

/// Tries `body` on every rank, in all orders with up to three pre-emptions. `check` gets their results.
fn model<S: Default + 'static, R: 'static>(
    ranks: usize,
    body: fn(&S, usize) -> R,
    check: fn(Vec<R>),
) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(move || {
        let shared = std::rc::Rc::new(S::default());
        let spawn = |rank| {
            let shared = std::rc::Rc::clone(&shared);
            loom::thread::spawn(move || body(&shared, rank))
        };
        let others = Vec::from_iter((1..ranks).map(spawn));
        let first = body(&shared, 0);
        check(
            [first]
                .into_iter()
                .chain(others.into_iter().map(|other| other.join().unwrap()))
                .collect(),
        );
    });
}

fn spin<T>(ready: impl Fn() -> Option<T>) -> T {
    std::iter::repeat_with(|| ready().or_else(|| (yield_now(), None).1)).flatten().next().unwrap()
}

fn sleep<T>(bell: &Bell, ready: impl Fn() -> Option<T>) -> T {
    std::iter::repeat_with(|| bell.sleep(Duration::MAX, &ready)).flatten().next().unwrap()
}

#[derive(Default)]
struct Board {
    slots: [[Slot<u64>; 2]; 3],
    stages: [[Plain<u64>; 2]; 3],
    presence: [Presence; 3],
    bell: Bell,
}

impl Board {
    fn post(&self, rank: usize, round: u64) {
        let turn = Slot::<u64>::turn(round);
        // SAFETY: loom checks it.
        unsafe {
            self.stages[rank][turn].write(round + 100);
            self.slots[rank][turn].post(round, round);
        }
    }

    fn slot(&self, rank: usize, round: u64) -> &Slot<u64> {
        &self.slots[rank][Slot::<u64>::turn(round)]
    }

    fn check(&self, rank: usize, round: u64) {
        let stage = &self.stages[rank][Slot::<u64>::turn(round)];
        // SAFETY: loom checks it.
        assert_eq!(unsafe { [self.slot(rank, round).value(), stage.read()] }, [round, round + 100]);
    }
}

#[test]
fn two_slots_need_no_closing_barrier() {
    let body = |board: &Board, rank| {
        for round in 1..=4 {
            board.post(rank, round);
            spin(|| board.slot(1 - rank, round).has(round).then_some(()));
            board.check(1 - rank, round);
        }
    };
    model(2, body, drop);
}

#[test]
fn two_ranks_can_swap_stages_after_any_round() {
    let body = |board: &Board, rank| {
        let mut stages = Stages::default();
        for (round, swaps) in (1..).zip([true, true, false, true, false, false]) {
            let [own, other] = [rank, 1 - rank].map(|rank| {
                let (desk, turn) = stages.place(rank, round);
                &board.stages[desk][turn]
            });
            // SAFETY: loom checks it.
            unsafe {
                own.write(2 * round + rank as u64);
                board.slot(rank, round).post(round, round);
                spin(|| board.slot(1 - rank, round).has(round).then_some(()));
                assert_eq!(other.read(), 2 * round + 1 - rank as u64);
            }
            if swaps {
                stages.swap(round);
            }
        }
    };
    model(2, body, drop);
}

#[test]
fn ranks_can_keep_the_stages_of_a_round_that_used_none() {
    let body = |board: &Board, rank| {
        let mut stages = Stages::default();
        for (round, is_used) in (1..).zip([true, false, true, true, false, false, true]) {
            let [own, other] = [rank, 1 - rank].map(|rank| {
                let (desk, turn) = stages.place(rank, round);
                is_used.then_some(&board.stages[desk][turn])
            });
            // SAFETY: loom checks it.
            unsafe {
                own.inspect(|own| own.write(round));
                board.slot(rank, round).post(round, round);
                spin(|| board.slot(1 - rank, round).has(round).then_some(()));
                other.inspect(|other| assert_eq!(other.read(), round));
            }
            if !is_used {
                stages.keep();
            }
        }
    };
    model(2, body, drop);
}

#[test]
fn whoever_has_seen_all_posts_wakes_the_sleepers() {
    let body = |board: &Board, rank| {
        board.post(rank, 1);
        sleep(&board.bell, || (0..3).all(|peer| board.slot(peer, 1).has(1)).then_some(()));
        board.bell.ring();
        (0..3).for_each(|peer| board.check(peer, 1));
    };
    model(3, body, drop);
}

#[test]
fn a_post_before_a_departure_is_seen_and_the_next_is_an_error() {
    let body = |board: &Board, rank| {
        if rank == 1 {
            board.post(1, 1);
            board.presence[1].depart(false);
            return board.bell.ring();
        }
        let expect = |round| {
            let gone = || board.presence[1].departure();
            sleep(&board.bell, || {
                Some(board.slot(1, round).expect(round, gone)).filter(|seen| *seen != Ok(false))
            })
        };
        assert_eq!(expect(1), Ok(true));
        board.check(1, 1);
        assert_eq!(expect(2), Err(false));
    };
    model(2, body, drop);
}

#[test]
fn a_note_is_whole_and_has_one_author() {
    let body = |note: &Note<2>, rank| {
        if rank > 0 {
            note.write(&[rank as u8; 2]);
        }
        note.read(<[u8]>::to_vec)
    };
    model(3, body, |seen| {
        assert!([Some(vec![1; 2]), Some(vec![2; 2])].contains(&seen[1]), "{seen:?}");
        assert!(seen[1] == seen[2] && (seen[0].is_none() || seen[0] == seen[1]), "{seen:?}");
    });
}

/// A chain of two envelopes, in which each names the other, and a block of two chunks.
#[test]
fn an_envelope_and_its_block_go_back_and_forth() {
    const FULL: u32 = 1;
    const EMPTY: u32 = 2;
    let body = |(marks, chunks): &([Postmark; 2], [Plain<usize>; 2]), rank| {
        for message in 0..3 {
            let (mark, next) = (&marks[message % 2], &marks[1 - message % 2]);
            if rank == 0 {
                spin(|| (message == 0 || next.is(EMPTY)).then_some(()));
                next.clear();
                next.let_streams_pass(false);
                mark.set(FULL);
            }
            for (packed, chunk) in (1..).zip(chunks) {
                // SAFETY: loom checks it.
                unsafe {
                    if rank == 0 {
                        chunk.write(message);
                        mark.advance(packed);
                    } else {
                        spin(|| (mark.progress() >= packed).then_some(()));
                        assert_eq!((mark.is(FULL), chunk.read()), (true, message));
                    }
                }
            }
            if rank == 1 {
                mark.set(EMPTY);
            }
        }
    };
    model(2, body, drop);
}

/// The ring has one place. The sender goes on to the chunks' own as soon as it finds that taken.
#[test]
fn chunks_go_round_a_ring_while_the_receiver_keeps_up() {
    let body = |(mark, ring, places): &(Postmark, Ring, [Plain<usize>; 3]), rank| {
        let mut in_ring = true;
        for chunk in 0..3 {
            // SAFETY: loom checks it.
            unsafe {
                if rank == 0 {
                    in_ring &= ring.unpacked() >= chunk;
                    places[if in_ring { 0 } else { chunk }].write(chunk + 1);
                    if in_ring {
                        ring.note_packed(chunk);
                    }
                    mark.advance(chunk as u32 + 1);
                } else {
                    spin(|| (mark.progress() as usize > chunk).then_some(()));
                    assert_eq!(places[if ring.holds(chunk) { 0 } else { chunk }].read(), chunk + 1);
                    ring.note_unpacked(chunk);
                }
            }
        }
    };
    model(2, body, drop);
}

/// Ranks 1 and 2 take the first step and not the second.
#[test]
fn ranks_that_go_during_a_shrink_count_as_far_as_they_came() {
    let body = |board: &Board, rank: usize| {
        if rank > 0 {
            let own = &board.presence[rank];
            own.take(Step::Volunteered);
            if rank == 1 {
                own.depart(true)
            } else {
                own.note_end_of_process()
            }
            return board.bell.ring();
        }
        for other in &board.presence[1..] {
            let answer = |step| sleep(&board.bell, || other.has_taken(step));
            assert_eq!([Step::Volunteered, Step::Seated].map(answer), [true, false]);
        }
    };
    model(3, body, drop);
}
