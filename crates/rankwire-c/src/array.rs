//! The arrays that calls read and write.

use std::ffi::c_void;
use std::ops::{Deref, DerefMut};
use std::panic::catch_unwind;

use rankwire::bindings::RawArray;
use rankwire::{Error, Gpu, Group, Result};

use crate::argument::invalid;
use crate::buffer::rankwire_buffer;
use crate::element::{element_of, rankwire_type};
use crate::handle::{Shared, shared};
use crate::status::{guarded, rankwire_status};
use crate::stream::{open_stream, rankwire_stream};

/// Elements that a call reads or writes. It owns nothing, and can be kept and copied. Its fields
/// are private: make one with `rankwire_host`, `rankwire_gpu`, `rankwire_whole` or `rankwire_view`.
/// What is wrong with it is reported by the call that is given it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct rankwire_array {
    origin: *const c_void,
    offset: usize,
    len: usize,
    element: rankwire_type,
    place: u32,
}

/// A struct that C has left at zero.
const ABSENT: u32 = 0;
const HOST: u32 = 1;
/// The offset is the GPU's ordinal.
const GPU: u32 = 2;
/// The origin is a buffer.
const WHOLE: u32 = 3;
const VIEW: u32 = 4;
/// Not found where it was said to be. Each call looks again, and says what is wrong.
const SAID_HOST: u32 = 5;
const SAID_GPU: u32 = 6;

/// Keeps an array's buffer from being freed or grown.
pub(crate) type Hold = Option<Shared<rankwire_buffer>>;

/// An array argument.
pub(crate) struct OpenArray {
    raw: RawArray<'static>,
    _hold: Hold,
}

impl Deref for OpenArray {
    type Target = RawArray<'static>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.raw
    }
}

impl DerefMut for OpenArray {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.raw
    }
}

impl rankwire_array {
    pub(crate) const ABSENT: Self =
        Self { origin: std::ptr::null(), offset: 0, len: 0, element: 0, place: ABSENT };

    #[inline(always)]
    pub(crate) fn is_absent(self) -> bool {
        self.place == ABSENT
    }

    /// Asks the driver now, so that calls need not.
    fn own(origin: *const c_void, len: usize, element: rankwire_type, said: u32) -> Self {
        let unchecked = Self { origin, offset: 0, len, element, place: said };
        match catch_unwind(|| unchecked.find().map(|gpu| gpu.map(Gpu::ordinal)).ok()) {
            Ok(Some(None)) => Self { place: HOST, ..unchecked },
            Ok(Some(Some(offset))) => Self { place: GPU, offset, ..unchecked },
            _ => unchecked,
        }
    }

    /// The GPU that it is on, if that is as it was said to be.
    #[cold]
    fn find(&self) -> Result<Option<Gpu>> {
        if ![SAID_HOST, SAID_GPU].contains(&self.place) {
            return Err(invalid("fields", "have not been set by rankwire"));
        }
        let start = if self.len == 0 { std::ptr::null() } else { self.origin };
        // SAFETY: only its place is looked at.
        let found = unsafe { RawArray::find(start as _, self.len, element_of(self.element)?) }?;
        match (found.gpu(), self.place) {
            (Some(gpu), SAID_HOST) => {
                Err(invalid("start", format_args!("is in the memory of {gpu:?}, not the host's")))
            }
            (None, SAID_GPU) => Err(invalid("start", "is not in the memory of a GPU")),
            (gpu, _) => Ok(gpu),
        }
    }

    /// For a call on `group`.
    #[inline(always)]
    pub(crate) fn open(&self, argument: &'static str, group: &Group) -> Result<OpenArray> {
        self.open_on(argument, || group.gpu().map(Some))
    }

    /// An empty GPU array has no address to tell its GPU by, so it is on `gpu`, or else on the host.
    #[inline(always)]
    pub(crate) fn open_on(
        &self,
        argument: &'static str,
        gpu: impl FnOnce() -> Result<Option<Gpu>>,
    ) -> Result<OpenArray> {
        let mut hold = None;
        // SAFETY: the two stay together.
        let raw = unsafe { self.read(argument, gpu, &mut hold) }.map_err(|error| *error)?;
        Ok(OpenArray { raw, _hold: hold })
    }

    /// As `open_on`. Its error is boxed and nothing takes the address of its values, so that they
    /// stay in registers.
    ///
    /// # Safety
    /// The result may be used only while `hold` is kept.
    #[inline(always)]
    pub(crate) unsafe fn read(
        self,
        argument: &'static str,
        gpu: impl FnOnce() -> Result<Option<Gpu>>,
        hold: &mut Hold,
    ) -> Result<RawArray<'static>, Box<Error>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.locate(gpu, hold) }.map_err(|error| within(argument, error))
    }

    /// # Safety
    /// As for `read`.
    #[inline(always)]
    unsafe fn locate(
        self,
        gpu: impl FnOnce() -> Result<Option<Gpu>>,
        hold: &mut Hold,
    ) -> Result<RawArray<'static>, Box<Error>> {
        let gpu = match self.place {
            HOST => None,
            WHOLE | VIEW => {
                let buffer = shared("buffer", self.origin.cast::<rankwire_buffer>())?;
                let (object, whole) = (std::ptr::from_ref(&*buffer), buffer.len());
                *hold = Some(buffer);
                let len = if self.place == WHOLE { whole } else { self.len };
                // SAFETY: the buffer is on the heap, and is held. C orders its own use of it.
                return Ok(unsafe { RawArray::view(&*object, self.offset, len) }?);
            }
            GPU => Some(Gpu::get(self.offset)?),
            SAID_GPU if self.len == 0 => gpu()?,
            _ => Self { ..self }.find()?,
        };
        // SAFETY: C vouched for the elements when it made the array, and they have been found.
        Ok(unsafe { RawArray::new(self.origin as _, self.len, element_of(self.element)?, gpu) }?)
    }
}

/// Says which argument an error is about.
#[cold]
fn within(argument: &'static str, mut error: Box<Error>) -> Box<Error> {
    if let Error::Invalid { .. } = *error {
        *error = invalid(argument, format_args!("is an array whose {error}"));
    }
    error
}

/// `len` elements of the caller's own host memory. With none, `start` may be NULL.
///
/// Where there is a CUDA driver, this asks it about the address. Keep the result to save that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_host(
    start: *const c_void,
    len: usize,
    type_: rankwire_type,
) -> rankwire_array {
    rankwire_array::own(start, len, type_, SAID_HOST)
}

/// As `rankwire_host`, for GPU memory from any allocator. It must stay allocated until the streams
/// of all calls on it have passed them, also after an error and in every replay of a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_gpu(
    start: *const c_void,
    len: usize,
    type_: rankwire_type,
) -> rankwire_array {
    rankwire_array::own(start, len, type_, SAID_GPU)
}

/// All of this rank's elements of a buffer, however many it has at the time of a call.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_whole(buffer: *const rankwire_buffer) -> rankwire_array {
    rankwire_array { origin: buffer.cast(), place: WHOLE, ..rankwire_array::ABSENT }
}

/// `len` of this rank's elements of a buffer, from number `start` on.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_view(
    buffer: *const rankwire_buffer,
    start: usize,
    len: usize,
) -> rankwire_array {
    rankwire_array { offset: start, len, place: VIEW, ..rankwire_whole(buffer) }
}

/// Copies `source` to a `target` as long, after the work on `stream`. Done on return. At least one of
/// them must be in host memory.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_copy(
    source: rankwire_array,
    target: rankwire_array,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let source = source.open_on("source", || Ok(None))?;
        target.open_on("target", || Ok(None))?.copy_from(&source, &*open_stream(stream)?)
    })
}
