//! Streams, and the two kinds of memory.

use std::ffi::c_void;
use std::ops::Deref;

use rankwire::{Memory, Result, Stream};

use crate::argument::choice;
use crate::group::{answer, rankwire_group};
use crate::handle::{Shared, exclusive, kind, shared, vacancy};
use crate::status::{guarded, rankwire_status};

/// Where GPU work is queued. Calls on GPU memory run in its order, and calls on host memory first
/// wait for it. Any call takes NULL for no stream: its results are then there on return.
pub enum rankwire_stream {}
kind!(rankwire_stream, stream, Stream);

/// Where elements live.
pub type rankwire_memory = u32;
/// In the host's memory.
pub const RANKWIRE_HOST: rankwire_memory = 0;
/// In the memory of the rank's GPU.
pub const RANKWIRE_GPU: rankwire_memory = 1;

pub(crate) fn memory_of(memory: rankwire_memory) -> Result<Memory> {
    choice("memory", memory, &[Memory::Host, Memory::Gpu])
}

/// A stream argument, which cannot be freed while this lives.
pub(crate) struct OpenStream(Option<Shared<rankwire_stream>>);

#[inline(always)]
pub(crate) fn open_stream(stream: *const rankwire_stream) -> Result<OpenStream> {
    Ok(OpenStream(if stream.is_null() { None } else { Some(shared("stream", stream)?) }))
}

impl Deref for OpenStream {
    type Target = Stream;

    #[inline(always)]
    fn deref(&self) -> &Stream {
        self.0.as_deref().unwrap_or(Stream::NONE)
    }
}

/// A stream for work on `memory`: a new non-blocking one on this rank's GPU, or for the host one
/// that acts as NULL does.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_stream_create(
    group: *mut rankwire_group,
    memory: rankwire_memory,
    stream: Option<&mut *mut rankwire_stream>,
) -> rankwire_status {
    guarded(|| {
        let stream = vacancy("stream", stream)?;
        exclusive("group", group)?.stream(memory_of(memory)?).map(|made| stream.fill(made))
    })
}

/// Wraps a `cudaStream_t` of this rank's GPU, which must outlive the handle. NULL is the legacy
/// default stream. The per-thread default stream is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_stream_wrap(
    group: *mut rankwire_group,
    raw: *mut c_void,
    stream: Option<&mut *mut rankwire_stream>,
) -> rankwire_status {
    guarded(|| {
        let (stream, gpu) = (vacancy("stream", stream)?, exclusive("group", group)?.gpu()?);
        // SAFETY: C vouches for its stream.
        unsafe { Stream::from_raw(gpu, raw) }.map(|made| stream.fill(made))
    })
}

/// Its `cudaStream_t`, for the caller's own work. NULL if it is no GPU stream.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_stream_raw(
    stream: *const rankwire_stream,
    raw: Option<&mut *mut c_void>,
) -> rankwire_status {
    answer("raw", raw, || Ok(open_stream(stream)?.raw()))
}

/// Waits for `stream` and for all that this rank has started on the group. Success is what says that
/// the results of GPU calls are good. Not collective.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_synchronize(
    group: *mut rankwire_group,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| exclusive("group", group)?.synchronize(&*open_stream(stream)?))
}
