//! Copies for a front end whose callers' data must be rearranged before or after a call.
//!
//! GPU work is ordered on CUDA's legacy default stream, as calls with [`Stream::NONE`] are.

use crate::cuda::Scratch;
use crate::{Gpu, Result, Stream, host};

/// GPU memory of one rank's own, whose contents start out undefined.
pub struct GpuScratch(Scratch);

impl GpuScratch {
    /// Not collective.
    pub fn new(gpu: Gpu, bytes: usize) -> Result<Self> {
        Scratch::new(&Stream::NONE.queue_on(gpu)?, bytes.max(1)).map(Self)
    }

    /// The address of its first byte.
    pub fn start(&self) -> *mut u8 {
        self.0.address() as _
    }
}

/// Makes the `copies`, each a target, a source and a length. They are done on return.
///
/// # Safety
/// Each range must be valid, on `gpu` or on the host, and a target apart from its source.
pub unsafe fn copy_on(
    gpu: Option<Gpu>,
    mut copies: impl Iterator<Item = (*mut u8, *mut u8, usize)>,
) -> Result<()> {
    let Some(gpu) = gpu else {
        // SAFETY: the caller vouches for the ranges.
        copies.for_each(|(target, source, bytes)| unsafe { host::copy(target, source, bytes) });
        return Ok(());
    };
    let (_entered, queue) = (gpu.enter()?, Stream::NONE.queue_on(gpu)?);
    // SAFETY: the caller vouches for the ranges, and the copies end before this returns.
    let queued = copies.try_for_each(|(target, source, bytes)| unsafe {
        queue.copy(target as _, source as _, bytes)
    });
    queued.and(queue.synchronize())
}
