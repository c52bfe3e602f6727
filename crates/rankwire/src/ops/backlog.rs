//! The calls that have been started on a group and have not run yet.
//!
//! They run in order, on whichever thread gets to them first: the one that waits for them, or a
//! helper. The helper takes only calls that have lain for a tick or been tested, so a call that is
//! waited for at once never changes threads, and one that is forgotten still lets its peers finish.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use crate::member::Member;
use crate::membership::{ASK_EVERY, Generation, is_interrupted};
use crate::net::{Wire, leave_transfers_to_others};
use crate::sync::call_back;
use crate::{Error, Result};

const TICK: Duration = Duration::from_micros(250);
/// The helper stops ticking after this many ticks with no new call.
const IDLE_TICKS: u32 = 200;

pub(super) trait Job: Send + Sync {
    /// Must not panic.
    fn run(&self, member: &mut Member);
}

pub(crate) struct Backlog {
    state: Mutex<State>,
    wake_helper: Condvar,
    helper_finished: Condvar,
    generation: Generation,
    /// The network, if the helper may not call it and so waits for its callers to.
    wire: Option<Arc<Wire>>,
}

#[derive(Default)]
struct State {
    /// None while a job runs, and while the group has it back.
    member: Option<Box<Member>>,
    jobs: VecDeque<Arc<dyn Job>>,
    /// Jobs are numbered from 1. The helper may take those up to `due`.
    started: u64,
    due: u64,
    finished: u64,
    helper_parked: bool,
    closed: bool,
}

impl Backlog {
    pub(super) fn new(wire: Option<Arc<Wire>>) -> Result<Arc<Self>> {
        let (state, wake_helper, helper_finished) = Default::default();
        let backlog = Arc::new(Self {
            state,
            wake_helper,
            helper_finished,
            generation: Generation::current(),
            wire,
        });
        let helped = Arc::clone(&backlog);
        let helper = std::thread::Builder::new().name("rankwire-help".into());
        helper.spawn(move || helped.help()).map_err(Error::os("start the helper thread"))?;
        Ok(backlog)
    }

    fn lock(&self) -> Result<MutexGuard<'_, State>> {
        if self.generation.is_inherited() {
            Err(Error::Forked)
        } else {
            Ok(self.state.lock().unwrap())
        }
    }

    /// Adds a job, and takes the member if the group had it. Returns the job's number.
    pub(super) fn push(&self, member: &mut Option<Box<Member>>, job: Arc<dyn Job>) -> Result<u64> {
        let mut state = self.lock()?;
        if member.is_some() {
            state.member = member.take();
        }
        state.jobs.push_back(job);
        state.started += 1;
        if std::mem::take(&mut state.helper_parked) {
            self.wake_helper.notify_one();
        }
        Ok(state.started)
    }

    /// Whether a job has run. If not, the helper is told to hurry.
    pub(super) fn test(&self, number: u64) -> Result<bool> {
        let mut state = self.lock()?;
        self.wire.as_ref().map(|wire| wire.pump());
        if state.finished < number && state.due < number {
            state.due = number;
            self.wake_helper.notify_one();
        }
        Ok(state.finished >= number)
    }

    /// Returns once a job has run.
    pub(super) fn finish(&self, number: u64) -> Result<()> {
        self.run_up_to(self.lock()?, number).map(drop)
    }

    /// Finishes all jobs, and gives the member back.
    pub(crate) fn reclaim(&self) -> Result<Box<Member>> {
        let state = self.lock()?;
        let last = state.started;
        Ok(self.run_up_to(state, last)?.member.take().expect("no job is running"))
    }

    /// The jobs that are left still run. Then the rank leaves the group.
    pub(crate) fn close(&self) {
        let Ok(mut state) = self.lock() else { return };
        (state.closed, state.due) = (true, state.started);
        let idle = if state.finished == state.started { state.member.take() } else { None };
        self.wake_helper.notify_one();
        drop((state, idle));
    }

    fn run_up_to<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        number: u64,
    ) -> Result<MutexGuard<'a, State>> {
        while state.finished < number {
            if state.member.is_some() {
                state = self.run_next(state);
                continue;
            }
            drop(state);
            // A panic in the callback resumes later, and the other thread's job is unharmed.
            let called_back = call_back().unwrap_or(false);
            if let Some(wire) = &self.wire {
                wire.pump_until(|| self.state.lock().unwrap().member.is_some() || called_back);
            }
            state = self.lock()?;
            if !called_back && state.member.is_none() && state.finished < number {
                drop(self.helper_finished.wait_timeout(state, ASK_EVERY).unwrap());
                if is_interrupted() {
                    return Err(Error::invalid(
                        "request",
                        "is still running: the wait was interrupted",
                    ));
                }
                state = self.lock()?;
            }
        }
        Ok(state)
    }

    fn run_next<'a>(&'a self, mut state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        let (mut member, job) =
            state.member.take().zip(state.jobs.pop_front()).expect("there is a job to run");
        drop(state);
        job.run(&mut member);
        member.seat.end_span();
        drop(job);
        let mut state = self.state.lock().unwrap();
        state.member = Some(member);
        state.finished += 1;
        state
    }

    fn help(&self) {
        leave_transfers_to_others();
        let mut state = self.state.lock().unwrap();
        let (mut seen, mut idle_ticks) = (0, 0);
        while !(state.closed && state.finished == state.started) {
            if state.member.is_some() && state.finished < state.due {
                state = self.run_next(state);
                self.helper_finished.notify_all();
            } else if idle_ticks > IDLE_TICKS {
                (state.helper_parked, idle_ticks) = (true, 0);
                state = self.wake_helper.wait(state).unwrap();
            } else {
                let idle = seen == state.started && state.finished == seen;
                (seen, idle_ticks) = (state.started, if idle { idle_ticks + 1 } else { 0 });
                state = self.wake_helper.wait_timeout(state, TICK).unwrap().0;
                state.due = state.due.max(seen);
            }
        }
        // Requests may keep the backlog for much longer.
        let member = state.member.take();
        drop((state, member));
    }
}
