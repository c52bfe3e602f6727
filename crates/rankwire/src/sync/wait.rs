//! The one wait loop: spin briefly, then yield, then sleep.

use std::time::Duration;

use super::{Board, Fault, call_back};
use crate::membership::Patience;
use crate::{Error, Result};

const SPIN_FOR: Duration = Duration::from_micros(50);
/// Waking from sleep takes tens of microseconds, which is a small part of a wait this long.
const YIELD_FOR: Duration = Duration::from_millis(2);

/// One rank at a board, and how it waits.
pub(crate) struct Waiter<'a> {
    pub board: &'a Board,
    pub rank: usize,
    /// Ranks outnumber cores, so spinning would keep the awaited rank from running.
    pub crowded: bool,
    pub timeout: Option<Duration>,
    pub report_after: Option<Duration>,
}

impl Waiter<'_> {
    /// Waits until `ready` is true or fails, or until the group has a fault.
    ///
    /// Unless `announced`, nobody rings the bell for the event, so sleeps are kept to a small part
    /// of the time waited. `waiting` describes the wait.
    pub fn until(
        &self,
        announced: bool,
        ready: impl Fn() -> Result<bool>,
        waiting: impl Fn() -> String,
    ) -> Result<()> {
        let (board, world_rank) = (self.board, self.board.members[self.rank]);
        let settled = || match ready() {
            Ok(true) => Some(Ok(())),
            Ok(false) => board.fault().map(Err),
            // A fault is the likelier cause of a departure than the other way round.
            Err(error) => Some(Err(board.fault().unwrap_or(error))),
        };
        let mut patience = Patience::new(self.timeout, self.report_after);
        loop {
            if let Some(outcome) = settled() {
                return outcome;
            }
            let called_back = call_back().map_err(|reason| {
                board.raise(Fault::Failed, self.rank, reason);
                Error::Failed { rank: world_rank, reason: reason.into() }
            })?;
            let waited = patience.waited();
            if waited < SPIN_FOR && !self.crowded {
                std::hint::spin_loop();
            } else if waited < YIELD_FOR {
                std::thread::yield_now();
            } else {
                match patience.check(world_rank, &waiting) {
                    Ok(_) if called_back => std::thread::yield_now(),
                    Ok(longest) => {
                        let longest = if announced { longest } else { longest.min(waited / 32) };
                        board.sleep(longest, || settled().is_some());
                    }
                    Err(waiting) => {
                        board.raise(Fault::Timeout, self.rank, &waiting);
                        return Err(Error::Timeout { rank: world_rank, waiting });
                    }
                }
            }
        }
    }
}
