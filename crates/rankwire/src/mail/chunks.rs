//! Packing and unpacking a block on the host, a *chunk* at a time, so that the two overlap.
//!
//! A long block would leave the cache before it is read. So while the receiver keeps up, chunks go
//! round a *ring* at the block's start. Once it does not, or memory has won a [`race`], the rest go to
//! their own places. A receiver that is not a host never keeps up, and so finds the message in one piece.

use std::ops::Range;
use std::time::Instant;

use super::Parcel;
use super::envelope::{Letter, PACKED};
use crate::host::{layout, race, streaming};
use crate::plan::layout::{Action, Side, Transfer};
use crate::sync::protocol::Ring;

const CHUNK_BYTES: usize = 32 << 10;
const RING_CHUNKS: usize = 8;
// A chunk has over half of its bytes, whatever the size of its elements.
const _: () = assert!(race::RACE_BYTES <= CHUNK_BYTES / 2);
/// A shorter block stays in the cache anyway.
const RING_FROM_BYTES: usize = 2 << 20;
/// In all, a sender waits for places in the ring for about as long as a copy to memory would take.
const PATIENT_BYTES_PER_SECOND: f64 = 10e9;

/// What a sender does between chunks. It says whether there was anything to do.
pub(super) type Meanwhile<'a> = Option<&'a mut dyn FnMut() -> bool>;

/// A parcel and its block.
pub(super) struct Chunks<'a> {
    parcel: &'a Parcel<'a>,
    letter: Letter,
    block: usize,
    /// The elements in each.
    each: usize,
    pub count: usize,
}

impl Parcel<'_> {
    /// From or to a block.
    #[inline]
    pub(super) fn transfer(&self, block: usize, packs: bool) -> Transfer<'_> {
        let (array, block) = (self.side(), Side::dense(block));
        let (source, target) = if packs { (array, block) } else { (block, array) };
        Transfer {
            source,
            target,
            count: self.count,
            size: self.element.size,
            action: Action::Copy,
        }
    }

    /// As `transfer`, for a block that starts with the `elements`.
    #[inline]
    pub(super) fn chunk_transfer(
        &self,
        block: usize,
        elements: &Range<usize>,
        packs: bool,
    ) -> Transfer<'_> {
        self.transfer(block.wrapping_sub(elements.start * self.element.size), packs)
    }

    /// The elements in a chunk of about `bytes`, and the number of chunks.
    #[inline]
    fn divide(&self, bytes: usize) -> (usize, usize) {
        if self.bytes() <= bytes {
            return (self.count, usize::from(self.bytes() > 0));
        }
        let each = (bytes / self.element.size).max(1);
        (each, self.count.div_ceil(each))
    }

    /// The elements of each chunk of about `bytes`.
    #[inline]
    pub(super) fn chunks(&self, bytes: usize) -> impl Iterator<Item = Range<usize>> {
        let ((each, chunks), count) = (self.divide(bytes), self.count);
        (0..chunks).map(move |chunk| chunk * each..count.min((chunk + 1) * each))
    }

    #[inline]
    pub(super) fn takes_the_ring(&self) -> bool {
        self.bytes() >= RING_FROM_BYTES
    }
}

impl<'a> Chunks<'a> {
    /// # Safety
    /// The parcel must be borrowed host memory, and `block` the letter's, which is as long. Until
    /// this is dropped, the caller must be the letter's sender or its receiver.
    #[inline]
    pub unsafe fn new(parcel: &'a Parcel<'a>, letter: Letter, block: usize) -> Self {
        let (each, count) = parcel.divide(CHUNK_BYTES);
        Self { parcel, letter, block, each, count }
    }

    #[inline]
    fn ring(&self) -> Option<&Ring> {
        let after_offset = self.letter.note.get().cast::<u64>().wrapping_add(1);
        // SAFETY: it lies within the note, where a long block's sender has cleared it.
        self.parcel.takes_the_ring().then(|| unsafe { &*after_offset.cast() })
    }

    #[inline(always)]
    fn carry(&self, chunk: usize, in_ring: bool, packs: bool, streams: bool) {
        let elements = chunk * self.each..self.parcel.count.min((chunk + 1) * self.each);
        let place = if in_ring { chunk % RING_CHUNKS } else { chunk };
        let block = self.block + place * self.each * self.parcel.element.size;
        let transfer = self.parcel.chunk_transfer(block, &elements, packs);
        // SAFETY: see `new`. A sender packs only where the receiver has finished, and that unpacks
        // only what has been packed.
        unsafe { layout::run_streaming_if(streams, &transfer, elements) }
    }

    #[inline]
    fn outgrows_the_cache(&self) -> bool {
        streaming::outgrows_the_cache(self.parcel.bytes())
    }

    /// The envelope's progress once so many have been packed.
    #[inline]
    fn progress(&self, packed: usize) -> u32 {
        if packed >= self.count { PACKED } else { 1 + packed as u32 }
    }

    /// Before the envelope is posted. Gives the progress to post it with.
    #[inline]
    pub fn pack_first(&self) -> u32 {
        if self.count > 0 {
            self.carry(0, false, true, false);
        }
        self.progress(1)
    }

    /// Waits a little for the receiver if it `may_spin`, and that has started or `meanwhile` is given.
    #[inline(never)]
    pub fn pack_rest(&self, may_spin: bool, mut meanwhile: Meanwhile) {
        let mut patience = self.parcel.bytes() as f64 / PATIENT_BYTES_PER_SECOND;
        let (mut ring, mut unpacked, is_expected) = (self.ring(), 0, meanwhile.is_some());
        let mut work = || meanwhile.as_mut().is_some_and(|work| work());
        let mut streams = self.outgrows_the_cache();
        for chunk in 1..self.count {
            let mut idle_since = None;
            while let Some(counts) = ring.filter(|_| chunk >= unpacked + RING_CHUNKS) {
                unpacked = counts.unpacked();
                if chunk < unpacked + RING_CHUNKS || work() {
                    idle_since = None;
                    continue;
                }
                let now = Instant::now();
                patience -= (now - idle_since.replace(now).unwrap_or(now)).as_secs_f64();
                ring = ring.filter(|_| may_spin && (is_expected || unpacked > 0) && patience > 0.0);
            }
            let is_first_reuse = chunk == RING_CHUNKS && ring.is_some();
            // SAFETY: the receiver has given back the ring's first place, which has room for a race.
            if is_first_reuse && unsafe { race::memory_wins(self.block as _) } {
                (ring, streams) = (None, true);
            }
            self.carry(chunk, ring.is_some(), true, streams && ring.is_none());
            ring.inspect(|ring| ring.note_packed(chunk));
            self.letter.mark.advance(self.progress(chunk + 1));
            work();
        }
    }

    /// The first chunk that the receiver has not unpacked, as far as the envelope tells.
    #[inline]
    pub fn unpacked(&self) -> usize {
        self.ring().map_or(0, Ring::unpacked)
    }

    #[inline]
    pub fn is_packed(&self, chunk: usize) -> bool {
        chunk < self.count && self.letter.has_packed(chunk as u32 + 1)
    }

    /// # Safety
    /// The chunk must have been packed, and those before it unpacked.
    #[inline]
    pub unsafe fn unpack(&self, chunk: usize) {
        let ring = self.ring();
        self.carry(
            chunk,
            ring.is_some_and(|ring| ring.holds(chunk)),
            false,
            self.outgrows_the_cache(),
        );
        ring.inspect(|ring| ring.note_unpacked(chunk));
    }
}
