//! Finds out whether bytes for another core are better written past the cache.
//!
//! Writing where that core has read takes the lines back from it. If the two share no cache, that is
//! slower than going through memory. Virtual cores do not say what they share, and they move.

use std::time::Instant;

use super::streaming::copy_if;

/// The room that a race needs. Shorter copies are too quick to time.
pub(crate) const RACE_BYTES: usize = 2 * LAP_BYTES;
const LAP_BYTES: usize = 8 << 10;
/// The other core must take this many times as long, as streaming costs a write to memory as well as a read.
const MARGIN: u32 = 2;
const COPIES_PER_RACE: u32 = 32;

/// Whether memory is nearer than the core that has last read `room`, which this overwrites.
///
/// # Safety
/// `room` must be valid for writing `RACE_BYTES`.
pub(crate) unsafe fn memory_wins(room: *mut u8) -> bool {
    static ZEROS: [u8; LAP_BYTES] = [0; _];
    let time = |streams, target, source| {
        let started = Instant::now();
        // SAFETY: each is the zeros or a half of the room, and the two differ.
        unsafe { copy_if(streams, std::hint::black_box(target), source, LAP_BYTES) };
        started.elapsed()
    };
    let (zeros, in_memory) = (std::hint::black_box(ZEROS.as_ptr()), room.wrapping_add(LAP_BYTES));
    time(true, in_memory, zeros);
    let (from_core, from_memory) = (time(false, room, zeros), time(false, room, in_memory));
    from_core > MARGIN * from_memory
}

/// Has a rank's long copies to its stage made in the way that won the last race.
#[derive(Default)]
pub(super) struct Publisher {
    streams: bool,
    copies: u32,
}

impl Publisher {
    /// Whether the next copy to `room` streams. This may overwrite the room.
    ///
    /// # Safety
    /// As for `memory_wins`.
    pub unsafe fn streams_to(&mut self, room: *mut u8) -> bool {
        self.copies = (self.copies + 1) % COPIES_PER_RACE;
        if self.copies == 0 {
            // SAFETY: the caller's promise is the same.
            self.streams = unsafe { memory_wins(room) };
        }
        self.streams
    }
}

#[cfg(test)]
mod tests {
    use super::{COPIES_PER_RACE, Publisher, RACE_BYTES, copy_if};

    #[test]
    fn a_copy_is_whole_whichever_way_it_is_made() {
        let source = Vec::from_iter((1..=251u8).cycle().take(2 * RACE_BYTES));
        for (streams, copies) in [(false, 0), (true, 0), (true, COPIES_PER_RACE - 1)] {
            for bytes in [RACE_BYTES, RACE_BYTES + 1001] {
                let (mut target, mut expected) = (vec![7; source.len()], vec![7; source.len()]);
                expected[5..5 + bytes].copy_from_slice(&source[..bytes]);
                let mut publisher = Publisher { streams, copies };
                let room = target.as_mut_ptr().wrapping_add(5);
                // SAFETY: both ranges lie within their vectors.
                unsafe { copy_if(publisher.streams_to(room), room, source.as_ptr(), bytes) };
                assert!(target == expected, "{bytes} bytes, after {copies} copies");
            }
        }
    }
}
