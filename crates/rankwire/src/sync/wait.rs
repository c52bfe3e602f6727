//! The one wait loop: spin briefly, then yield, then sleep.

use std::time::Duration;

use super::{Fault, Seat, call_back};
use crate::membership::Patience;
use crate::{Error, Result};

const SPIN_FOR: Duration = Duration::from_micros(50);
/// Waking from sleep takes tens of microseconds, which is a small part of a wait this long.
const YIELD_FOR: Duration = Duration::from_millis(2);

impl Seat {
    /// Waits until `ready` is true or fails, or until the group has a fault.
    ///
    /// Unless `announced`, nobody rings the bell for the event, so sleeps are kept to a small part
    /// of the time waited. `waiting` describes the wait.
    pub(crate) fn wait_until(
        &self,
        announced: bool,
        ready: impl Fn() -> Result<bool>,
        waiting: impl Fn() -> String,
    ) -> Result<()> {
        let board = self.board();
        let settled = || match ready() {
            Ok(true) => Some(Ok(())),
            Ok(false) => board.fault().map(Err),
            // A fault is the likelier cause of a departure than the other way round.
            Err(error) => Some(Err(board.fault().unwrap_or(error))),
        };
        let mut patience = Patience::new(self.timeout, self.process().settings.report_after);
        loop {
            if let Some(outcome) = settled() {
                return outcome;
            }
            let called_back = call_back().map_err(|reason| {
                board.raise(Fault::Failed, self.rank(), reason);
                Error::Failed { rank: self.world_rank(), reason: reason.into() }
            })?;
            let waited = patience.waited();
            if waited < SPIN_FOR && !self.crowded {
                std::hint::spin_loop();
            } else if waited < YIELD_FOR {
                std::thread::yield_now();
            } else {
                match patience.check(self.world_rank(), &waiting) {
                    Ok(_) if called_back => std::thread::yield_now(),
                    Ok(longest) => {
                        let longest = if announced { longest } else { longest.min(waited / 32) };
                        board.sleep(longest, || settled().is_some());
                    }
                    Err(waiting) => {
                        board.raise(Fault::Timeout, self.rank(), &waiting);
                        return Err(Error::Timeout { rank: self.world_rank(), waiting });
                    }
                }
            }
        }
    }
}
