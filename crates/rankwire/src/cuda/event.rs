//! Points in streams.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys;

use super::stream::completion;
use super::{Gpu, driver};
use crate::Result;

/// How many unused events a GPU keeps. Making one takes longer than recording it.
const SPARES: usize = 256;

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Caller,
    This,
    /// It goes back to its GPU's spares.
    Pool,
}

/// A CUDA event: a point in one stream, which others can [wait for](super::Stream::wait_for).
pub struct Event {
    gpu: Gpu,
    pub(super) raw: sys::CUevent,
    owner: Owner,
}

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    pub(crate) fn new(gpu: Gpu) -> Result<Self> {
        let (_entered, mut raw) = (gpu.enter()?, null_mut());
        // SAFETY: the driver writes only to `raw`.
        unsafe {
            driver!(cuEventCreate(&mut raw, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?
        };
        Ok(Self { gpu, raw, owner: Owner::This })
    }

    /// One that may have been recorded before.
    pub(super) fn spare(gpu: Gpu) -> Result<Self> {
        let spare = gpu.spare_events().pop();
        let mut event = spare.map_or_else(
            || Self::new(gpu),
            |raw| Ok(Self { gpu, raw: raw as _, owner: Owner::Pool }),
        )?;
        event.owner = Owner::Pool;
        Ok(event)
    }

    /// Wraps the caller's `CUevent` or `cudaEvent_t`.
    ///
    /// # Safety
    /// `raw` must be an event of `gpu`, and must not be destroyed before this is dropped.
    pub unsafe fn from_raw(gpu: Gpu, raw: *mut c_void) -> Self {
        Self { gpu, raw: raw.cast(), owner: Owner::Caller }
    }

    /// The `CUevent`, for the caller's own calls. It is valid until this is dropped.
    pub fn raw(&self) -> *mut c_void {
        self.raw.cast()
    }

    /// Whether its stream has passed it.
    pub fn has_happened(&self) -> Result<bool> {
        let _entered = self.gpu.enter()?;
        // SAFETY: the event exists.
        completion("cuEventQuery", unsafe { sys::cuEventQuery(self.raw) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if self.owner == Owner::Pool {
            let mut spares = self.gpu.spare_events();
            if spares.len() < SPARES {
                return spares.push(self.raw as usize);
            }
        }
        if self.owner != Owner::Caller {
            // SAFETY: this is its last use. Streams that wait for it are unaffected.
            let _ = self
                .gpu
                .enter()
                .and_then(|_entered| unsafe { driver!(cuEventDestroy_v2(self.raw)) });
        }
    }
}
