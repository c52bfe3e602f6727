//! What a rank posts in the first round of a collective with varying counts: its count to each rank,
//! its count from each rank, and perhaps its input.

use crate::host::copy;
use crate::sync::{INLINE_BYTES, STAGE_BYTES, Seat};

/// In place of an expected count: the receiver learns it from the call.
pub(super) const ANY: usize = usize::MAX;

// The first inline byte says which form a notice has.
/// A word for each count, with the form in its low byte: two ranks' words fill the inline bytes.
const COUNTS: u8 = 0;
/// The same, from a rank that has no input for the others.
const COUNTS_AND_NOTHING: u8 = 1;
/// The words are in the stage, and the input follows them.
const COUNTS_AND_INPUT: u8 = 2;
/// A signed byte for each count, then the input, all in the cache line that announces them.
const SHORT: u8 = 3;

#[derive(Clone, Copy)]
pub(super) struct Notice {
    form: u8,
    counts: *mut u8,
    ranks: usize,
}

impl Notice {
    #[inline(always)]
    fn at(seat: &Seat, rank: usize, round: u64, form: u8) -> Self {
        let counts = match form {
            SHORT => seat.payload(rank, round, INLINE_BYTES).wrapping_add(1),
            COUNTS_AND_INPUT => seat.payload(rank, round, STAGE_BYTES),
            _ => seat.payload(rank, round, Self::word_bytes(seat.size())),
        };
        Self { form, counts, ranks: seat.size() }
    }

    #[inline(always)]
    fn word_bytes(ranks: usize) -> usize {
        2 * ranks * size_of::<u64>()
    }

    /// Leaves this rank's for the next round.
    ///
    /// # Safety
    /// `input` must hold the `carried` bytes, which must be few enough for a small call.
    #[inline(always)]
    pub unsafe fn post(
        seat: &mut Seat,
        sends: impl Fn(usize) -> usize,
        expects: impl Fn(usize) -> usize,
        input: *const u8,
        carried: Option<usize>,
    ) -> Self {
        let (ranks, round) = (seat.size(), seat.round() + 1);
        let (mut own, mut fits) = (Self::at(seat, seat.rank(), round, SHORT), false);
        // SAFETY: by the board's rule 3 this rank owns its next payloads. A stage has room for the
        // counts of the largest group and a small input.
        unsafe {
            if carried.is_some_and(|bytes| 2 * ranks + bytes < INLINE_BYTES) {
                fits = true;
                for peer in 0..ranks {
                    for (index, count) in [(peer, sends(peer)), (ranks + peer, expects(peer))] {
                        fits &= count as i8 as usize == count;
                        own.counts.add(index).write(count as u8);
                    }
                }
            }
            if !fits {
                let form = match carried {
                    None => COUNTS,
                    Some(0) => COUNTS_AND_NOTHING,
                    Some(_) => COUNTS_AND_INPUT,
                };
                own = Self::at(seat, seat.rank(), round, form);
                for peer in 0..ranks {
                    for (index, count) in [(peer, sends(peer)), (ranks + peer, expects(peer))] {
                        let word = (count as u64) << 8 | u64::from(form);
                        own.counts.cast::<u64>().add(index).write_unaligned(word.to_le());
                    }
                }
            }
            seat.offer(own.form);
            if let Some((place, bytes)) = own.input().zip(carried.filter(|&bytes| bytes > 0)) {
                copy(place, input, bytes);
            }
        }
        own
    }

    /// What `rank` posted for the round that has just been completed. Good until the next.
    #[inline(always)]
    pub fn of(seat: &Seat, rank: usize) -> Self {
        Self::at(seat, rank, seat.round(), seat.offered(rank))
    }

    #[inline(always)]
    pub fn count(self, index: usize) -> usize {
        assert!(index < 2 * self.ranks);
        // SAFETY: the rank posted this many counts, which stay as they are by the board's rule 3.
        unsafe {
            match self.form {
                SHORT => self.counts.add(index).read() as i8 as usize,
                _ => {
                    let word = self.counts.cast::<i64>().add(index).read_unaligned();
                    (i64::from_le(word) >> 8) as usize
                }
            }
        }
    }

    #[inline(always)]
    pub fn is_inline(self) -> bool {
        self.form == SHORT
            || self.form != COUNTS_AND_INPUT && Self::word_bytes(self.ranks) <= INLINE_BYTES
    }

    #[inline(always)]
    pub fn input(self) -> Option<*mut u8> {
        let counts = match self.form {
            SHORT => 2 * self.ranks,
            // Starting on a cache line makes it faster to copy.
            _ => Self::word_bytes(self.ranks).next_multiple_of(64),
        };
        (self.form != COUNTS).then_some(self.counts.wrapping_add(counts))
    }
}
