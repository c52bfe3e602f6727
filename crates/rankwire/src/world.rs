//! Forming the world: the group of all ranks.

use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::call::{Call, Operation};
use crate::member::GpuChoice;
use crate::membership::{Job, Label, MAX_RANKS, Process};
use crate::sync::{Board, Seat};
use crate::{Error, Group, Result};

/// Makes this process one rank of its job, and returns once all have joined.
///
/// The job is the processes that `rankwire run`, `mpirun`, `srun` or `torchrun` started on this
/// host. A program started by itself is a world of one.
pub fn join() -> Result<Group> {
    greet(take_seats(1)?.remove(0))
}

/// Runs `body` on `count` threads, each a rank, and returns their results in rank order.
///
/// Under a launcher, the threads of all the job's processes form one world, numbered process by
/// process. If ranks fail, this returns the error that caused the others. A panic is resumed.
pub fn threads<R: Send>(
    count: usize,
    body: impl Fn(&mut Group) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let (seats, body) = (take_seats(count)?, &body);
    let outcomes = std::thread::scope(|scope| {
        let spawn = |seat: Seat| {
            let thread = std::thread::Builder::new().name(format!("rank {}", seat.rank()));
            thread
                .spawn_scoped(scope, move || body(&mut greet(seat)?))
                .map_err(Error::os("start a thread"))
        };
        let threads: Vec<_> = seats.into_iter().map(spawn).collect();
        let finish = |thread: std::thread::ScopedJoinHandle<_>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(|thread| thread.and_then(finish)).collect::<Vec<_>>()
    });
    let errors = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    match errors.min_by_key(|error| matches!(error, Error::Gone { .. } | Error::Refused { .. })) {
        Some(cause) => Err(cause.clone()),
        None => outcomes.into_iter().collect(),
    }
}

/// How many processes the launcher started: 1 if there is none. This does not join them.
pub fn processes() -> Result<usize> {
    Ok(Job::from_environment()?.processes)
}

pub(crate) fn check_rank_count(argument: &'static str, count: usize) -> Result<()> {
    match count {
        1..=MAX_RANKS => Ok(()),
        _ => Err(Error::invalid(
            argument,
            format_args!("makes {count} ranks, but a world has 1 to {MAX_RANKS}"),
        )),
    }
}

fn take_seats(count: usize) -> Result<Vec<Seat>> {
    check_rank_count("count", count)?;
    let process = Arc::new(Process::join(count)?);
    check_rank_count("count", process.world_size())?;
    let members: Box<[usize]> = (0..process.world_size()).collect();
    if process.own_ranks().start == 0 {
        process.send(Label::WORLD, Board::create(members.len())?.as_fd(), &members)?;
    }
    let seat = |rank| {
        let memory = process.take(Label::WORLD)?.expect("joining waits for it");
        let board = Board::open(memory, members.clone())?;
        Ok(Seat::new(Arc::clone(&process), board, Label::WORLD.group, rank))
    };
    process.own_ranks().map(seat).collect()
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Greeting {
    cores: [u8; CpuSet::MAX_CPU],
    p2p: i8,
}

/// The first round, in which the ranks find out whether each can have a core.
fn greet(mut seat: Seat) -> Result<Group> {
    let mut cores = [0u8; CpuSet::MAX_CPU];
    if let Ok(allowed) = sched_getaffinity(None) {
        cores.iter_mut().enumerate().for_each(|(core, bit)| *bit = allowed.is_set(core).into());
    }
    seat.enter(Call::new(Operation::Join))?;
    let p2p = seat.switches.p2p;
    for (rank, Greeting { cores: theirs, p2p: their_p2p }) in
        seat.gather(Ok(Greeting { cores, p2p }))?.enumerate()
    {
        cores.iter_mut().zip(theirs).for_each(|(bit, theirs)| *bit |= theirs);
        if their_p2p != p2p {
            let problem = format!("rank {rank} has {their_p2p}, and all must have the same");
            return Err(Error::Setting { name: "RANKWIRE_P2P", value: p2p.to_string(), problem });
        }
    }
    seat.crowded = cores.iter().filter(|&&bit| bit != 0).count() < seat.size();
    let gpu = Arc::new(GpuChoice::new(&seat));
    Ok(Group::new(seat, gpu))
}
