//! Finds out whether a group's cores are near each other, so that calls may read inputs in place.
//!
//! An input that a peer has read is still in that peer's cache when its owner next writes it. Between
//! distant cores, taking it back costs more than staging does.

use super::race::{self, RACE_BYTES};
use crate::Result;
use crate::sync::Seat;

/// A survey takes about as long as the shortest of these calls. Virtual cores move, so it is repeated.
const CALLS_PER_SURVEY: u32 = 128;

/// The same on all ranks.
#[derive(Default)]
pub(super) struct Distance {
    pub is_short: bool,
    calls: u32,
}

impl Distance {
    /// Collective, at the end of each call that has gone by the distance.
    pub fn review(&mut self, seat: &mut Seat) -> Result<()> {
        // A call that is made only once is spared it.
        self.calls = (self.calls + 1) % CALLS_PER_SURVEY;
        if self.calls == 2 {
            self.is_short = all_are_near(seat)?;
        }
        Ok(())
    }
}

/// Each rank has its neighbour read a room, and then races for that.
#[inline(never)]
fn all_are_near(seat: &mut Seat) -> Result<bool> {
    let (rank, ranks, round) = (seat.rank(), seat.size(), seat.round() + 1);
    let [own, neighbours] =
        [rank, (rank + 1) % ranks].map(|of| seat.payload(of, round, RACE_BYTES));
    // SAFETY: by the board's rule 3 this rank owns its next stage.
    unsafe { own.write_bytes(0, RACE_BYTES) };
    seat.step()?;
    // SAFETY: by rule 2 the neighbour has filled it.
    std::hint::black_box(unsafe { neighbours.cast::<[u8; RACE_BYTES]>().read() });
    seat.step()?;
    // SAFETY: it is this rank's next stage again.
    seat.offer(u8::from(unsafe { race::memory_wins(own) }));
    seat.step()?;
    Ok((0..ranks).all(|rank| seat.offered::<u8>(rank) == 0))
}
