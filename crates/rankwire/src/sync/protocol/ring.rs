//! How far a long message's chunks have gone round the ring that `mail/chunks.rs` describes.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::primitive::AtomicU32;

/// Both count chunks.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Ring {
    packed: AtomicU32,
    unpacked: AtomicU32,
}

impl Ring {
    /// The envelope's progress, which follows, publishes this.
    #[inline]
    pub fn note_packed(&self, chunk: usize) {
        self.packed.store(chunk as u32 + 1, Relaxed);
    }

    /// Whether a chunk that is known to be packed lies in the ring.
    #[inline]
    pub fn holds(&self, chunk: usize) -> bool {
        chunk < self.packed.load(Relaxed) as usize
    }

    /// Gives the chunk's place back.
    #[inline]
    pub fn note_unpacked(&self, chunk: usize) {
        self.unpacked.store(chunk as u32 + 1, Release);
    }

    #[inline]
    pub fn unpacked(&self) -> usize {
        self.unpacked.load(Acquire) as usize
    }
}
