//! Calls of a group that spans hosts.
//!
//! Each host has a board of its own, and the executors work within it. A call is checked there, and
//! then by the hosts' leaders on the butterfly, with short host data *riding* along. Longer data
//! follows the check. From then on, whatever goes wrong is raised as a fault.
//!
//! Reductions and broadcasts are a *vector* for each host, and the other collectives are *blocks*
//! from rank to rank, unless those are short.

mod bag;
mod blocks;
mod check;
mod deliveries;
mod halo;
mod pass;
mod vector;
mod venue;
mod widen;

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, OnceLock};

pub(crate) use blocks::Deal;
use check::Check;
pub(crate) use deliveries::{Deliveries, Delivery};
pub(crate) use halo::FarHalo;
pub(crate) use venue::{Venue, pipeline};

use crate::call::Call;
use crate::member::Member;
use crate::net::{Lane, Line};
use crate::plan::Roster;
use crate::task::{self, Task};
use crate::{Error, Memory, Result, Stream};

/// Up to this length, copying data into the check's letters is faster than sending it after them.
const RIDE_BYTES: usize = 256 << 10;

/// What a rank has for a group that spans hosts.
pub(crate) struct Far {
    pub line: Arc<Line>,
    /// Counts the calls that have crossed hosts.
    calls: u64,
    /// Those of the last batch.
    pub parts: Vec<Call>,
    flat: OnceLock<Arc<Roster>>,
}

impl Far {
    pub fn new(line: Arc<Line>) -> Box<Self> {
        let calls = line.process.settings.count_from;
        Box::new(Self { line, calls, parts: Vec::new(), flat: OnceLock::new() })
    }

    /// Numbers a call. Gives the lane of its check.
    #[inline]
    fn begin(&mut self, call: Call) -> Lane {
        self.calls += 1;
        self.line.remember(self.calls, call);
        Lane { call: self.calls, part: 0 }
    }

    /// For the data of the last call's task number `index`. Its windows count on from there.
    fn lane(&self, index: usize) -> Lane {
        Lane { call: self.calls, part: (index as u64 + 1) << 40 }
    }
}

/// A member that acts as if its host's ranks were the whole group.
pub(crate) struct Near<'a> {
    member: &'a mut Member,
    far: Option<Box<Far>>,
}

impl Near<'_> {
    /// None if the group is on one host.
    #[inline]
    pub fn parts(&mut self) -> Option<(&mut Far, &mut Member)> {
        Some((self.far.as_mut()?, self.member))
    }
}

impl Deref for Near<'_> {
    type Target = Member;

    fn deref(&self) -> &Member {
        self.member
    }
}

impl DerefMut for Near<'_> {
    fn deref_mut(&mut self) -> &mut Member {
        self.member
    }
}

impl Drop for Near<'_> {
    fn drop(&mut self) {
        self.member.far = self.far.take();
    }
}

impl Member {
    pub fn near(&mut self) -> Near<'_> {
        Near { far: self.far.take(), member: self }
    }

    fn far(&mut self) -> &mut Far {
        self.far.as_mut().expect("the group spans hosts")
    }

    /// From the outcome of a round on this host, to one that all hosts share.
    #[inline]
    pub fn conclude<T>(&mut self, near: Result<T>) -> Result<T> {
        if self.far.is_none() || near.is_err() && self.seat.is_poisoned() {
            return near;
        }
        let verdict = self.check_across(near.as_ref().err());
        match (near, verdict) {
            (Err(own), Err(Error::Refused { .. })) => Err(own),
            (near, verdict) => verdict.and(near),
        }
    }

    fn check_across(&mut self, refusal: Option<&Error>) -> Result<()> {
        if let Some(check) = self.open_check(refusal) {
            check.run().map_err(|error| self.tell_host(error))?;
        }
        self.seat.meet()
    }

    /// Every rank counts the call, and a leader gets its check.
    #[inline]
    fn open_check(&mut self, refusal: Option<&Error>) -> Option<Check> {
        let (call, leads) = (self.seat.call(), self.seat.rank() == 0);
        let far = self.far();
        let lane = far.begin(call);
        leads.then(|| Check::new(&far.line, lane, call, &far.parts, refusal))
    }

    /// On a leader whose check has failed: takes the place of the round that the others wait in.
    #[cold]
    fn tell_host(&mut self, error: Error) -> Error {
        match error {
            Error::Refused { .. } => self.seat.refuse(error),
            Error::Mismatch { ranks, .. } if self.seat.survives_mismatches => {
                self.seat.refuse(error.as_refusal_by(ranks[1]))
            }
            _ => self.give_up(error),
        }
    }

    /// A mismatch or a departure lets the others finish their earlier calls. Nothing else does.
    #[cold]
    pub fn give_up(&mut self, error: Error) -> Error {
        match error {
            Error::Gone { .. } | Error::Mismatch { .. } => self.seat.poisoned(error),
            _ => self.break_off(error),
        }
    }

    /// Stops all hosts, which have started a call that this rank cannot finish.
    #[cold]
    pub fn break_off(&mut self, error: Error) -> Error {
        let cause = match error {
            Error::Refused { rank, reason } => Error::Failed { rank, reason },
            other => other,
        };
        self.seat.board().stop(self.seat.rank(), &cause);
        self.seat.fail(cause)
    }

    /// As `execute`.
    pub fn execute_across(
        &mut self,
        tasks: &[Task],
        memory: Memory,
        stream: &Stream,
    ) -> Result<()> {
        if memory == Memory::Host {
            stream.wait().map_err(|error| self.refuse(error))?;
            match tasks {
                [task] if vector::is_vector(&task.plan) && self.vector_rides(task) => {
                    return self.cross_vector(task, &Venue::Host, None);
                }
                [task]
                    if !vector::is_vector(&task.plan)
                        && self.block_rides(task.plan.longest_block()) =>
                {
                    return self.ride_blocks(task);
                }
                _ => {}
            }
        }
        self.at_venue(task::regions(tasks), memory, stream, |member, venue| {
            tasks.iter().enumerate().try_for_each(|(index, task)| {
                let lane = member.far().lane(index);
                match member.takes_a_pass(&task.plan) {
                    true => member.cross_vector(task, venue, Some(lane)),
                    false => member.cross_blocks(&Deal::of(task, member.rank()), task, venue, lane),
                }
            })
        })
    }
}
