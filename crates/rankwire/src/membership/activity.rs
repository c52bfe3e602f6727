//! What each rank of a host is waiting for, in words. Only long waits are written down, and only
//! reports read them, so a reader may see the end of one text and the start of the next.
//!
//! The same memory holds the host's counters.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};

use crate::Result;
use crate::memory::shared::{self, Mapping};

#[repr(C)]
struct Entry {
    /// A rank can wait on several threads, and the first has the entry.
    is_taken: AtomicBool,
    /// Up to the first 0.
    text: [AtomicU8; 255],
}

pub(crate) struct Activities {
    mapping: Mapping,
    /// In rising order.
    world_ranks: Box<[usize]>,
}

/// One wait's hold on its rank's entry.
pub(crate) struct Activity<'a>(&'a Entry);

impl Activities {
    /// The counters have the place of one more entry, at the start.
    fn bytes(ranks: usize) -> usize {
        (1 + ranks) * size_of::<Entry>()
    }

    fn counter(&self, index: usize) -> &AtomicU64 {
        // SAFETY: the mapping starts with these words, which are only used atomically.
        unsafe { &(*self.mapping.start().cast::<[AtomicU64; 2]>())[index] }
    }

    /// Greater than any that a rank of this host has drawn before.
    pub fn draw_number(&self) -> u64 {
        self.counter(0).fetch_add(1, AcqRel) + 1
    }

    /// See `net/crossing.rs`.
    pub fn tangled_processes(&self) -> &AtomicU64 {
        self.counter(1)
    }

    pub(super) fn create(ranks: usize) -> Result<OwnedFd> {
        shared::create_filled(Self::bytes(ranks))
    }

    pub(super) fn open(memory: BorrowedFd, world_ranks: Box<[usize]>) -> Result<Self> {
        Ok(Self { mapping: Mapping::new(memory, Self::bytes(world_ranks.len()))?, world_ranks })
    }

    fn entry(&self, world_rank: usize) -> Option<&Entry> {
        let place = self.world_ranks.binary_search(&world_rank).ok()?;
        // SAFETY: the mapping has an entry for each rank. Zeros are valid, and all fields are cells.
        Some(unsafe { &*self.mapping.start().cast::<Entry>().add(1 + place) })
    }

    pub fn take(&self, world_rank: usize) -> Option<Activity<'_>> {
        self.entry(world_rank).filter(|entry| !entry.is_taken.swap(true, Acquire)).map(Activity)
    }

    /// As in "is waiting in barrier() for rank 2". None for a rank on another host.
    pub fn of(&self, world_rank: usize) -> Option<String> {
        let bytes = self.entry(world_rank)?.text.iter().map(|byte| byte.load(Relaxed));
        Some(match &Vec::from_iter(bytes.take_while(|&byte| byte != 0))[..] {
            [] => "is not waiting in rankwire".into(),
            text => format!("is waiting {}", String::from_utf8_lossy(text)),
        })
    }
}

impl Activity<'_> {
    pub fn describe(&self, text: &str) {
        self.0
            .text
            .iter()
            .zip(text.bytes().chain([0]))
            .for_each(|(to, byte)| to.store(byte, Relaxed));
    }
}

impl Drop for Activity<'_> {
    fn drop(&mut self) {
        self.describe("");
        self.0.is_taken.store(false, Release);
    }
}
