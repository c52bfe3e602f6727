//! Non-blocking calls, planned ones and batches.

use std::cell::Cell;

use rankwire::Reduction::{Max, Sum};
use rankwire::{Buffer, Collective, Memory, Result, Stream};

use crate::model::{draw, reduce_all};
use crate::rank::{Rank, assert_fails, assert_same_bits, random};
use crate::{Scenario, named};

pub const ALL: &[Scenario] = named![
    groups_may_start_in_opposite_orders,
    groups_may_race_on_threads,
    starting_waits_for_nobody,
    started_calls_go_on_while_their_rank_is_busy,
    started_and_blocking_calls_keep_their_order,
    a_plan_is_checked_once_and_reused,
    batches_match_the_model,
    a_callback_runs_while_waiting,
    quiesce_finishes_everything,
];

fn sum(data: &mut Buffer<usize>) -> Collective<'_> {
    Collective::all_reduce(data, Sum)
}

fn starting_waits_for_nobody(rank: &mut Rank) -> Result<()> {
    let (mut other, data) = (rank.fork()?, rank.buffer(&[1; 9])?);
    if rank.me > 0 {
        other.group.barrier(Stream::NONE)?;
    }
    let mut request = rank.group.start(data, sum, &rank.stream);
    if rank.me == 0 {
        assert!(rank.size == 1 || !request.test());
        other.group.barrier(Stream::NONE)?;
    }
    while !request.test() {}
    assert_eq!(request.wait()?.read(&rank.stream)?, [rank.size; 9]);
    Ok(())
}

fn started_calls_go_on_while_their_rank_is_busy(rank: &mut Rank) -> Result<()> {
    let (mut other, data) = (rank.fork()?, rank.buffer(&[1; 40_000])?);
    let mut request = rank.group.start(data, sum, &rank.stream);
    if rank.me > 0 {
        request.wait()?;
    }
    other.group.barrier(Stream::NONE)?;
    assert!(request.wait()?.read(&rank.stream)? == [rank.size; 40_000]);

    // So do those whose request and group are dropped.
    let data = other.buffer(&[2; 40_000])?;
    let mut request = other.group.start(data, sum, &other.stream);
    if rank.me > 0 {
        assert!(request.wait()?.read(&other.stream)? == [2 * rank.size; 40_000]);
    }
    Ok(())
}

fn started_and_blocking_calls_keep_their_order(rank: &mut Rank) -> Result<()> {
    let buffers =
        (1..=6).map(|len| rank.buffer(&vec![len; len * 1500])).collect::<Result<Vec<_>>>()?;
    let streams = [&rank.stream, Stream::NONE].into_iter().cycle();
    let mut requests: Vec<_> = buffers
        .into_iter()
        .zip(streams)
        .map(|(data, stream)| rank.group.start(data, sum, stream))
        .collect();
    if rank.me.is_multiple_of(2) {
        requests.reverse();
    } else {
        rank.group.barrier(Stream::NONE)?;
    }
    for request in &mut requests {
        let data = request.wait()?.read(&rank.stream)?;
        assert!(data.iter().all(|&value| value == data.len() / 1500 * rank.size));
    }
    if rank.me.is_multiple_of(2) { rank.group.barrier(Stream::NONE) } else { Ok(()) }
}

fn a_plan_is_checked_once_and_reused(rank: &mut Rank) -> Result<()> {
    let (data, size) = (rank.buffer(&[4; 3])?, rank.size);
    let (data, outcome) =
        rank.group.plan(data, move |data| Collective::broadcast(data, size)).into_inner();
    assert_fails(outcome, &["`root`"]);
    let mut planned = rank.group.plan(data, sum);
    assert_eq!(planned.wait()?.read(&rank.stream)?, [4; 3]);
    for step in 0..20 {
        planned.wait()?.write(&[step; 3], &rank.stream)?;
        if (step + rank.me).is_multiple_of(2) {
            planned.start(&mut rank.group, &rank.stream);
        } else {
            planned.run(&mut rank.group, &rank.stream)?;
        }
        assert_eq!(planned.wait()?.read(&rank.stream)?, [step * size; 3]);
    }
    Ok(())
}

fn batches_match_the_model(rank: &mut Rank) -> Result<()> {
    const LONGEST: usize = 30_000;
    let (me, size, mut rng) = (rank.me, rank.size, random(5));
    let (mut sums, mut peaks) =
        (rank.both_kinds::<f32>(LONGEST)?, rank.both_kinds::<i64>(LONGEST)?);
    let (mut inputs, mut outputs) =
        (rank.both_kinds::<u8>(LONGEST * size)?, rank.both_kinds::<u8>(LONGEST * size)?);
    for case in 0..16 {
        let [a, b, c] = [(); 3].map(|()| rng.usize(..[3, 200, 200, LONGEST][case / 4]));
        let floats: Vec<Vec<f32>> = (0..size).map(|_| draw(&mut rng, a)).collect();
        let ints: Vec<Vec<i64>> = (0..size).map(|_| draw(&mut rng, b)).collect();
        let bytes: Vec<Vec<u8>> = (0..size).map(|_| draw(&mut rng, c * size)).collect();
        let (kind, stream) = (case % 2, &rank.stream);
        let (sum, peak, input, output) =
            (&mut sums[kind], &mut peaks[kind], &mut inputs[kind], &mut outputs[kind]);
        sum.write(&floats[me], stream)
            .and(peak.write(&ints[me], stream))
            .and(input.write(&bytes[me], stream))?;
        sum.with(0..a, |sum| {
            peak.with(0..b, |peak| {
                input.with(0..c * size, |input| {
                    output.with(0..c * size, |output| {
                        let mut calls = [
                            Collective::all_reduce(sum, Sum),
                            Collective::all_to_all(input, output),
                            Collective::all_reduce(peak, Max),
                        ];
                        rank.group.batch(&mut calls, stream)
                    })
                })
            })
        })?;
        assert_same_bits(
            &sum.read(a, stream)?,
            &reduce_all(&Vec::from_iter(floats.iter().map(Vec::as_slice)), Sum),
            case,
        );
        assert_same_bits(
            &peak.read(b, stream)?,
            &reduce_all(&Vec::from_iter(ints.iter().map(Vec::as_slice)), Max),
            case,
        );
        assert_same_bits(
            &output.read(c * size, stream)?,
            &Vec::from_iter(bytes.iter().flat_map(|bytes| bytes[me * c..][..c].to_vec())),
            case,
        );
    }
    rank.group.batch(&mut [], &rank.stream)?;
    let mut many = [[1u8]; rankwire::MAX_BATCH + 1];
    let mut calls: Vec<_> = many.iter_mut().map(|one| Collective::all_reduce(one, Sum)).collect();
    assert_fails(rank.group.batch(&mut calls, Stream::NONE), &["the limit is 64"]);
    rank.group.batch(&mut calls[1..], Stream::NONE)?;
    assert!(many[0] == [1] && many[1..] == [[size as u8]; rankwire::MAX_BATCH]);
    Ok(())
}

/// The other ranks do not make the call until rank 0's callback has met them elsewhere.
fn a_callback_runs_while_waiting(rank: &mut Rank) -> Result<()> {
    let (mut other, met) = (rank.fork()?, Cell::new(rank.size == 1));
    let mut meet = || {
        if !met.replace(true) {
            other.group.barrier(Stream::NONE).unwrap();
        }
    };
    if rank.me > 0 {
        meet();
    }
    rankwire::while_waiting(meet, || rank.group.barrier(&rank.stream))?;
    assert!(met.get());
    Ok(())
}

fn quiesce_finishes_everything(rank: &mut Rank) -> Result<()> {
    let data = rank.buffer(&[1; 50_000])?;
    let (peers, reachable) = (data.peers().to_vec(), rank.memory == Memory::Host);
    let mut request = rank.group.start(data, sum, &rank.stream);
    rank.group.quiesce()?;
    assert!(request.test());
    for &address in peers.iter().filter(|address| reachable && !address.is_null()) {
        assert_eq!(crate::buffers::peek(rank, address.wrapping_add(49_999), 1)?, [rank.size]);
    }
    rank.group.barrier(Stream::NONE)
}

fn groups_may_start_in_opposite_orders(rank: &mut Rank) -> Result<()> {
    let mut parts = [rank.fork()?, rank.fork()?];
    for len in [3, 300_000, 3, 3] {
        let mut work = Vec::new();
        for (value, part) in (1..).zip(&mut parts) {
            work.push((part.buffer(&vec![value; len])?, value, part));
        }
        work.rotate_left(rank.me % 2);
        let started = work.into_iter().map(|(data, value, part)| {
            (
                part.group.start(data, |data| Collective::all_reduce(data, Sum), &part.stream),
                value,
                part,
            )
        });
        for (mut request, value, part) in Vec::from_iter(started) {
            assert!(request.wait()?.read(&part.stream)? == vec![value * rank.size; len]);
        }
    }
    Ok(())
}

/// Processes would queue the two threads' calls in different orders, if nothing settled one.
fn groups_may_race_on_threads(rank: &mut Rank) -> Result<()> {
    let race = |mut part: Rank| {
        let (previous, next) = part.ring();
        let (mut data, mut passed) = (part.buffer(&[0; 100])?, part.buffer(&[0; 100])?);
        let mut halo =
            part.group.grid(&[0]).periodic().build()?.halo(&[98]).plan(&mut part.group)?;
        for step in 0..40 {
            data.write(&[step; 100], &part.stream)?;
            for _ in 0..3 {
                part.group.all_reduce(&mut data, Sum, &part.stream)?;
            }
            halo.exchange(&mut part.group, &mut data, &part.stream)?;
            part.group.send_receive((&data, next), (&mut passed, previous), 0, &part.stream)?;
            assert_eq!(passed.read(&part.stream)?, [step * part.size.pow(3); 100]);
        }
        part.group.quiesce()
    };
    let (one, other) = (rank.fork()?, rank.fork()?);
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| race(other));
        race(one).and(thread.join().unwrap())
    })
}
