//! Streams, and the copies and events that are queued on them.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys;

use super::{Event, Gpu, check, driver};
use crate::{Error, Result};

const LEGACY_STREAM: usize = 1;
const PER_THREAD_STREAM: usize = 2;

/// Where GPU work is queued. Operations on GPU memory return at once and run in the stream's order.
///
/// Operations on host memory first wait for the stream, and are complete when they return.
pub struct Stream(pub(crate) Option<Arc<Queue>>);

impl Stream {
    /// No stream: results are ready on return. GPU work is ordered on CUDA's legacy default stream.
    pub const NONE: &'static Self = &Self(None);

    /// A new stream that does not synchronise with the default stream.
    pub fn new(gpu: Gpu) -> Result<Self> {
        Ok(Self(Some(Queue::new(gpu)?)))
    }

    /// As [`new`](Self::new), with the highest priority. Calls on it overlap a kernel that fills the GPU.
    pub fn urgent(gpu: Gpu) -> Result<Self> {
        Ok(Self(Some(Queue::urgent(gpu)?)))
    }

    /// Wraps the caller's `CUstream` or `cudaStream_t`. Null is the legacy default stream.
    ///
    /// # Safety
    /// `raw` must be null or a stream, and must not be destroyed before this is dropped.
    pub unsafe fn from_raw(gpu: Gpu, raw: *mut c_void) -> Result<Self> {
        if raw as usize == PER_THREAD_STREAM {
            return Err(Error::invalid(
                "raw",
                "is the per-thread default stream, which other threads cannot order",
            ));
        }
        let (_entered, mut context) = (gpu.enter()?, null_mut());
        // SAFETY: the caller vouches for the stream, and the driver writes only to `context`.
        unsafe { driver!(cuStreamGetCtx(raw.cast(), &mut context))? };
        if context != gpu.context()? {
            return Err(Error::invalid(
                "raw",
                format_args!("is not a stream of the primary context of {gpu:?}"),
            ));
        }
        Ok(Self(Some(Queue::borrowed(gpu, raw.cast()))))
    }

    /// Its GPU, if it is a GPU stream.
    #[inline]
    pub fn gpu(&self) -> Option<Gpu> {
        self.0.as_ref().map(|queue| queue.gpu)
    }

    /// The `CUstream`, for the caller's own work. Null if this is no GPU stream.
    pub fn raw(&self) -> *mut c_void {
        self.0.as_ref().map_or(null_mut(), |queue| queue.raw.cast())
    }

    /// The point after all that has been queued so far.
    pub fn record(&self) -> Result<Event> {
        self.0.as_ref().ok_or_else(|| Error::invalid("stream", "is no GPU stream"))?.new_event()
    }

    /// Makes the stream's later work wait for `event`. The host does not wait.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        let queue = self.0.as_ref().ok_or_else(|| Error::invalid("stream", "is no GPU stream"))?;
        let _entered = queue.gpu.enter()?;
        queue.wait(event)
    }

    /// Gives `body` a stream for `queue`, whose end does not count as that of the caller's stream.
    pub(crate) fn lending<R>(queue: &Arc<Queue>, body: impl FnOnce(&Self) -> R) -> R {
        let mut stream = Self(Some(Arc::clone(queue)));
        let result = body(&stream);
        stream.0 = None;
        result
    }

    /// Blocks until the stream is idle, before the host touches what its work may be using.
    #[inline]
    pub(crate) fn wait(&self) -> Result<()> {
        #[inline(never)]
        fn wait_on(queue: &Queue) -> Result<()> {
            let _entered = queue.gpu.enter()?;
            queue.refuse_capture()?;
            queue.synchronize()
        }
        self.0.as_deref().map_or(Ok(()), wait_on)
    }

    /// The queue for work on `gpu`.
    pub(crate) fn queue_on(&self, gpu: Gpu) -> Result<Arc<Queue>> {
        match &self.0 {
            None => Ok(Queue::borrowed(gpu, LEGACY_STREAM as _)),
            Some(queue) if queue.gpu == gpu => Ok(Arc::clone(queue)),
            Some(queue) => Err(Error::invalid(
                "stream",
                format_args!("is on {:?}, but the work is on {gpu:?}", queue.gpu),
            )),
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // The caller may now destroy its stream, while buffers still refer to the work on it.
        if let Some(queue) =
            self.0.as_ref().filter(|queue| !queue.owned && Arc::strong_count(queue) > 1)
        {
            let end = queue.mark();
            *queue.end.lock().unwrap() = Some(end);
        }
    }
}

/// A CUDA stream. Methods that queue work need its GPU to have been entered.
pub(crate) struct Queue {
    pub gpu: Gpu,
    pub(super) raw: sys::CUstream,
    owned: bool,
    /// Stands in for a caller's stream that may no longer exist.
    end: Mutex<Option<Result<Arc<Event>>>>,
}

// SAFETY: the driver lets any thread use a stream, and the per-thread stream is refused.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

impl Queue {
    pub fn new(gpu: Gpu) -> Result<Arc<Self>> {
        Self::with_priority(gpu, 0)
    }

    /// Its blocks go ahead of those that other streams have yet to start.
    pub fn urgent(gpu: Gpu) -> Result<Arc<Self>> {
        // The driver clamps this to its highest.
        Self::with_priority(gpu, -100)
    }

    fn with_priority(gpu: Gpu, priority: i32) -> Result<Arc<Self>> {
        let (_entered, mut raw) = (gpu.enter()?, null_mut());
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the driver writes only to `raw`.
        unsafe { driver!(cuStreamCreateWithPriority(&mut raw, flags, priority))? };
        Ok(Arc::new(Self { gpu, raw, owned: true, end: Mutex::default() }))
    }

    fn borrowed(gpu: Gpu, raw: sys::CUstream) -> Arc<Self> {
        Arc::new(Self { gpu, raw, owned: false, end: Mutex::default() })
    }

    pub fn is_capturing(&self) -> Result<bool> {
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream exists, and the driver writes only to `status`.
        unsafe { driver!(cuStreamIsCapturing(self.raw, &mut status))? };
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    pub fn refuse_capture(&self) -> Result<()> {
        if self.is_capturing()? {
            return Err(Error::invalid(
                "stream",
                "is being captured. Only collectives, halos and messages can be, by `Group::capture`, on the stream that it was given",
            ));
        }
        Ok(())
    }

    /// An event after all that has been queued so far. Enters the GPU by itself.
    pub(super) fn mark(&self) -> Result<Arc<Event>> {
        let end = self.end.lock().unwrap();
        end.clone().unwrap_or_else(|| {
            let (_entered, event) = (self.gpu.enter()?, Event::spare(self.gpu)?);
            self.refuse_capture()?;
            self.record(&event)?;
            Ok(Arc::new(event))
        })
    }

    /// As `mark`, also within a capture, for callers to keep.
    pub fn new_event(&self) -> Result<Event> {
        let (_entered, event) = (self.gpu.enter()?, Event::spare(self.gpu)?);
        self.record(&event).map(|()| event)
    }

    pub fn has_ended(&self) -> bool {
        self.end.lock().unwrap().is_some()
    }

    pub fn is_same_stream(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
            || self.raw == other.raw
                && self.gpu == other.gpu
                && !self.has_ended()
                && !other.has_ended()
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both exist.
        unsafe { driver!(cuEventRecord(event.raw, self.raw)) }
    }

    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both exist.
        unsafe { driver!(cuStreamWaitEvent(self.raw, event.raw, 0)) }
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream exists.
        completion("cuStreamQuery", unsafe { sys::cuStreamQuery(self.raw) })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream exists.
        unsafe { driver!(cuStreamSynchronize(self.raw)) }
    }

    /// # Safety
    /// Both ranges, on the host or a GPU, must be valid until the copy has run.
    pub unsafe fn copy(&self, target: u64, source: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        unsafe { driver!(cuMemcpyAsync(target, source, bytes, self.raw)) }
    }

    /// As `copy`, for pooled and virtual memory of GPUs that may have no peer access. It cannot be
    /// captured.
    ///
    /// # Safety
    /// As for `copy`.
    pub unsafe fn copy_between(
        &self,
        target: (Gpu, u64),
        source: (Gpu, u64),
        bytes: usize,
    ) -> Result<()> {
        let (to, from) = (target.0.context()?, source.0.context()?);
        // SAFETY: the caller vouches for the ranges.
        unsafe { driver!(cuMemcpyPeerAsync(target.1, to, source.1, from, bytes, self.raw)) }
    }

    /// Copies `rows` rows of `bytes`. Each end is an address and the distance between its rows.
    ///
    /// # Safety
    /// As for `copy`.
    pub unsafe fn copy_rows(
        &self,
        target: (u64, usize),
        source: (u64, usize),
        bytes: usize,
        rows: usize,
    ) -> Result<()> {
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            srcHost: std::ptr::null(),
            srcDevice: source.0,
            srcArray: null_mut(),
            srcPitch: source.1,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            dstHost: null_mut(),
            dstDevice: target.0,
            dstArray: null_mut(),
            dstPitch: target.1,
            WidthInBytes: bytes,
            Height: rows,
        };
        // SAFETY: the caller vouches for the ranges.
        unsafe { driver!(cuMemcpy2DAsync_v2(&copy, self.raw)) }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: this is its last use. The driver lets queued work finish.
            let _ = self
                .gpu
                .enter()
                .and_then(|_entered| unsafe { driver!(cuStreamDestroy_v2(self.raw)) });
        }
    }
}

pub(super) fn completion(call: &'static str, status: sys::CUresult) -> Result<bool> {
    if status == sys::CUresult::CUDA_ERROR_NOT_READY {
        Ok(false)
    } else {
        check(call, status).map(|()| true)
    }
}
