//! Non-blocking and planned collectives, which own their data.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError};

use super::Collective;
use super::backlog::{Backlog, Job};
use crate::call::Operation;
use crate::cuda::{Mark, Queue};
use crate::member::Member;
use crate::{Error, Group, Result, Stream};

/// The caller's function that makes a collective of the data.
trait Describe<D>: Send {
    fn collective<'a>(&self, data: &'a mut D) -> Collective<'a>;

    /// It is compiled with the function, so that the checks fold as a direct call's do.
    fn run(&self, data: &mut D, member: &mut Member, stream: &Stream) -> Result<()> {
        member.run_quickly(self.collective(data), stream)
    }
}

impl<D, F: for<'a> Fn(&'a mut D) -> Collective<'a> + Send> Describe<D> for F {
    #[inline(always)]
    fn collective<'a>(&self, data: &'a mut D) -> Collective<'a> {
        self(data)
    }
}

/// A collective with the data that it works on, from [`Group::start`] or [`Group::plan`].
///
/// While it is in flight, the data is out of reach. Dropping it then does not cancel it.
#[must_use = "only `wait` says whether the collective succeeded"]
pub struct Request<D> {
    work: Arc<Mutex<Work<D>>>,
    flight: Option<Flight>,
}

struct Flight {
    backlog: Arc<Backlog>,
    number: u64,
    /// The stream that it was started on.
    queue: Option<Arc<Queue>>,
}

struct Work<D> {
    data: D,
    describe: Box<dyn Describe<D>>,
    /// On a GPU stream: what the collective must follow.
    after: Option<Mark>,
    /// What the caller's stream must follow.
    outcome: Result<Option<Mark>>,
}

impl Group {
    /// Starts the collective that `describe` makes of `data`, and returns without waiting for any
    /// other rank. It counts as called here, in the order of this group's calls, and goes on even if
    /// this thread is busy. On a GPU it follows the work now on `stream`, and overlaps later work.
    ///
    /// ```
    /// # use rankwire::{Collective, Reduction::Sum, Stream};
    /// # rankwire::threads(2, |world| {
    /// let mut sum = world.start(vec![1, 2], |data| Collective::all_reduce(data, Sum), Stream::NONE);
    /// assert_eq!(*sum.wait()?, [2, 4]);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn start<D: Send + 'static>(
        &mut self,
        data: D,
        describe: impl for<'a> Fn(&'a mut D) -> Collective<'a> + Send + 'static,
        stream: &Stream,
    ) -> Request<D> {
        let mut request = Request::new(data, Box::new(describe));
        request.start(self, stream);
        request
    }

    /// Checks on all ranks the collective that `describe` makes of `data`, and sets up what it
    /// needs, without running it. The result can be [run](Request::run) or
    /// [started](Request::start) any number of times. If the check fails, it says so at the first
    /// [`wait`](Request::wait), so that the data is not lost.
    pub fn plan<D: Send + 'static>(
        &mut self,
        data: D,
        describe: impl for<'a> Fn(&'a mut D) -> Collective<'a> + Send + 'static,
    ) -> Request<D> {
        let mut request = Request::new(data, Box::new(describe));
        let work = request.idle_work();
        let checked = self.member().and_then(|member| {
            member.map_or(Ok(()), |mut member| {
                member.rehearse(&work.describe.collective(&mut work.data))
            })
        });
        work.outcome = checked.map(|()| None);
        request
    }
}

impl<D: Send + 'static> Request<D> {
    fn new(data: D, describe: Box<dyn Describe<D>>) -> Self {
        Self {
            work: Arc::new(Mutex::new(Work { data, describe, after: None, outcome: Ok(None) })),
            flight: None,
        }
    }

    fn idle_work(&mut self) -> &mut Work<D> {
        let work = Arc::get_mut(&mut self.work)
            .expect("the backlog lets go of a job before it counts as finished");
        work.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts it again, as [`Group::start`] does. If the last run has not been waited for, that is
    /// done first; if it failed, this does nothing, and the next `wait` gives that error.
    pub fn start(&mut self, group: &mut Group, stream: &Stream) {
        if let Err(error) = self.try_start(group, stream)
            && self.flight.is_none()
        {
            self.idle_work().outcome = Err(error);
        }
    }

    fn try_start(&mut self, group: &mut Group, stream: &Stream) -> Result<()> {
        let work = self.finish()?;
        if !group.is_member() {
            return Ok(());
        }
        // What goes wrong here is told to the other ranks when the job runs.
        (work.after, work.outcome) =
            match stream.0.as_ref().map(|queue| pin_order(work, group, queue)).transpose() {
                Ok(after) => (after, Ok(None)),
                Err(error) => (None, Err(error)),
            };
        let wire = || group.member.as_ref()?.seat.process().undriven_wire().cloned();
        let backlog = match &mut group.backlog {
            Some(backlog) => backlog,
            none => none.insert(Backlog::new(wire())?),
        };
        let number = backlog.push(&mut group.member, Arc::clone(&self.work) as _)?;
        self.flight =
            Some(Flight { backlog: Arc::clone(backlog), number, queue: stream.0.clone() });
        Ok(())
    }

    /// Runs it on this thread, as [`Group::run`] does, after waiting for the last run.
    pub fn run(&mut self, group: &mut Group, stream: &Stream) -> Result<&mut D> {
        let Work { data, describe, .. } = self.finish()?;
        if let Some(member) = &mut group.member()? {
            describe.run(data, member, stream)?;
        }
        Ok(data)
    }

    /// Whether it is over, on the GPU too. If so, [`wait`](Self::wait) returns at once.
    pub fn test(&mut self) -> bool {
        if self
            .flight
            .as_ref()
            .is_some_and(|flight| flight.backlog.test(flight.number) == Ok(false))
        {
            // The helper may need this core.
            std::thread::yield_now();
            return false;
        }
        let work = self.work.try_lock();
        !work.is_ok_and(
            |work| matches!(&work.outcome, Ok(Some(end)) if end.has_passed() == Ok(false)),
        )
    }

    /// Waits for the other ranks, and gives access to the data. On a GPU stream, the result is there
    /// for the work that is queued on it from now on. An error is returned once.
    pub fn wait(&mut self) -> Result<&mut D> {
        self.finish().map(|work| &mut work.data)
    }

    fn finish(&mut self) -> Result<&mut Work<D>> {
        if let Some(flight) = &self.flight {
            flight.backlog.finish(flight.number)?;
        }
        let queue = self.flight.take().and_then(|flight| flight.queue);
        let work = self.idle_work();
        if let Some((end, queue)) = std::mem::replace(&mut work.outcome, Ok(None))?.zip(queue) {
            end.hold_back(&queue)?;
        }
        Ok(work)
    }

    /// Waits, and gives the data back with the outcome.
    ///
    /// # Panics
    /// In a child that was forked while it was in flight.
    pub fn into_inner(mut self) -> (D, Result<()>) {
        let outcome = self.wait().map(drop);
        let work = Arc::into_inner(self.work).expect("it is no longer in flight");
        (work.into_inner().unwrap_or_else(PoisonError::into_inner).data, outcome)
    }
}

/// Fixes what the collective follows now, so that it does not wait for work that is queued later.
fn pin_order<D>(work: &mut Work<D>, group: &mut Group, queue: &Arc<Queue>) -> Result<Mark> {
    let now = Mark::new(queue)?;
    let Collective { input, output, .. } = work.describe.collective(&mut work.data);
    [input, output]
        .iter()
        .filter_map(|region| region.storage())
        .for_each(|storage| storage.tracker.last_used_before(&now));
    if let Some(engine) = group.member.as_mut().and_then(|member| member.engines[0].as_ref()) {
        engine.tracker.last_used_before(&now);
    }
    Ok(now)
}

impl<D: Send> Job for Mutex<Work<D>> {
    fn run(&self, member: &mut Member) {
        let Work { data, describe, after, outcome } =
            &mut *self.lock().unwrap_or_else(PoisonError::into_inner);
        let after = std::mem::replace(outcome, Ok(None)).map(|_| after.take());
        let run = AssertUnwindSafe(|| member.run_aside(&**describe, data, after));
        *outcome = catch_unwind(run)
            .unwrap_or_else(|_| Err(member.seat.fail(Error::invalid("describe", "panicked"))));
    }
}

impl Member {
    /// Runs a collective on this rank's side stream if it is to follow `after`. Marks its end there.
    fn run_aside<D>(
        &mut self,
        describe: &dyn Describe<D>,
        data: &mut D,
        after: Result<Option<Mark>>,
    ) -> Result<Option<Mark>> {
        let side = after.and_then(|after| after.map(|after| self.side_queue(&after)).transpose());
        match side {
            Ok(side) => {
                let stream = Stream(side);
                describe.run(data, self, &stream)?;
                stream.0.as_ref().map(Mark::new).transpose()
            }
            Err(error) => {
                self.seat.enter(describe.collective(data).uncounted_call())?;
                Err(self.refuse(error))
            }
        }
    }

    fn side_queue(&mut self, after: &Mark) -> Result<Arc<Queue>> {
        let side = match &mut self.side {
            Some(side) => side,
            none => none.insert(Queue::urgent(self.gpu.get()?)?),
        };
        after.hold_back(side).map(|()| Arc::clone(side))
    }

    /// Checks and prepares a collective without moving data.
    fn rehearse(&mut self, collective: &Collective) -> Result<()> {
        let (rank, ranks) = (self.rank(), self.size());
        let fixed = collective.is_simple();
        let call = if fixed { collective.call(ranks) } else { collective.uncounted_call() };
        self.enter_batch(Operation::Rehearse, std::iter::once(call))?;
        self.agree(if fixed {
            collective.check_equal(rank, ranks)
        } else {
            collective.check(rank, &collective.pattern(ranks))
        })?;
        if collective.memory() == crate::Memory::Host {
            return Ok(());
        }
        let prepared = self.engine().map(drop);
        self.conclude(prepared)
    }
}
