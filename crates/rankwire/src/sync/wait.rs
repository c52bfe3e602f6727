//! The one wait loop: spin briefly, then yield, then sleep.

use std::time::Duration;

use super::idle::make_progress;
use super::{Board, call_back};
use crate::call::{Call, Operation};
use crate::membership::{Patience, Process, Wait};
use crate::trace::{self, Span};
use crate::{Error, Result};

const SPIN_FOR: Duration = Duration::from_micros(50);
/// Waking from sleep takes tens of microseconds, which is a small part of a wait this long.
const YIELD_FOR: Duration = Duration::from_millis(2);
/// Between looks at what nobody announces, and at transfers that move only while they are looked at.
const LONGEST_NAP: Duration = Duration::from_millis(20);
const SENDING_NAP: Duration = Duration::from_micros(100);

/// One rank at a board, and how it waits.
pub(crate) struct Waiter<'a> {
    board: &'a Board,
    rank: usize,
    process: &'a Process,
    /// Ranks outnumber cores, so spinning would keep the awaited rank from running.
    crowded: bool,
    timeout: Option<Duration>,
    awake_for: Duration,
    heeds_faults: bool,
}

impl<'a> Waiter<'a> {
    #[inline]
    pub fn new(
        board: &'a Board,
        rank: usize,
        process: &'a Process,
        crowded: bool,
        timeout: Option<Duration>,
    ) -> Self {
        Self { board, rank, process, crowded, timeout, awake_for: YIELD_FOR, heeds_faults: true }
    }

    /// Keeps it from sleeping for this much longer.
    pub fn awake_for(self, longer: Duration) -> Self {
        Self { awake_for: self.awake_for + longer, ..self }
    }

    /// Has it go on waiting in a group that has a fault.
    pub fn past_faults(self) -> Self {
        Self { heeds_faults: false, ..self }
    }

    /// Waits until `ready` is true or fails, or until the group has a fault. It is not asked again
    /// after that.
    ///
    /// Unless `announced`, nobody rings the bell for the event, so sleeps are kept to a small part
    /// of the time waited. `waiting` describes the wait.
    pub fn until(
        &self,
        announced: bool,
        ready: impl Fn() -> Result<bool>,
        waiting: impl Fn() -> Wait,
    ) -> Result<()> {
        let (board, world_rank) = (self.board, self.board.members[self.rank]);
        let settled = || match ready() {
            Ok(true) => Some(Ok(())),
            Ok(false) => self.heeds_faults.then(|| board.fault()).flatten().map(Err),
            // A fault is the likelier cause of a departure than the other way round.
            Err(error) => Some(Err(board.fault().unwrap_or(error))),
        };
        let stop = |error: Error| {
            board.stop(self.rank, &error);
            error
        };
        let mut patience = Patience::new(self.timeout, self.process.settings.report_after);
        let wire = self.process.undriven_wire();
        let (mut span, mut activity, mut described) = (None, None, Duration::ZERO);
        loop {
            if let Some(outcome) = settled() {
                return outcome;
            }
            if trace::is_on() {
                span = span.or_else(|| Span::begin(world_rank, Call::new(Operation::Wait), None));
                span.iter_mut().for_each(|span| span.set_peer(waiting().ranks.first().copied()));
            }
            let called_back = call_back().map_err(|reason| {
                stop(Error::Failed { rank: world_rank, reason: reason.into() })
            })?;
            // What this rank has sent may be what the awaited one is waiting for.
            let sending = wire.is_some_and(|wire| wire.pump());
            let waited = patience.waited();
            let stays_awake = make_progress(waited) || called_back;
            if waited < SPIN_FOR && !self.crowded {
                std::hint::spin_loop();
            } else if waited < YIELD_FOR {
                std::thread::yield_now();
            } else {
                if waited - described > described.min(Duration::from_secs(1)) {
                    activity = activity.or_else(|| self.process.activities.take(world_rank));
                    activity.iter().for_each(|activity| activity.describe(&waiting().text));
                    described = waited;
                }
                match patience.check(world_rank, || self.process.explain(waiting())) {
                    Ok(_) if stays_awake || waited < self.awake_for => std::thread::yield_now(),
                    Ok(longest) => {
                        let longest = match () {
                            () if sending => SENDING_NAP,
                            // A trace must see who comes last.
                            () if announced && wire.is_none() && span.is_none() => longest,
                            () => longest.min(waited / 32).min(LONGEST_NAP),
                        };
                        if let Some(outcome) = board.sleep(longest, settled) {
                            return outcome;
                        }
                    }
                    Err(error) => return Err(stop(error)),
                }
            }
        }
    }
}
