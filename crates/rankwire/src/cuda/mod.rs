//! The CUDA driver, loaded at run time. No other module calls it.

mod device;
mod kernel;
mod last_use;
mod memory;
mod stream;

use cudarc::driver::sys;

pub use device::Gpu;
pub use kernel::{Kernel, Module};
pub(crate) use last_use::{LastUse, Mark};
pub(crate) use memory::{GRANULE, Mapped, Physical, Pinned, Reservation, Scratch};
pub use stream::Stream;
pub(crate) use stream::{Event, FlagOps, Queue};

use crate::{Error, Result};

/// Calls the driver and turns its status into a `Result`. It needs an `unsafe` block.
macro_rules! driver {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
use driver;

#[inline]
fn check(call: &'static str, status: sys::CUresult) -> Result<()> {
    if status == sys::CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(call, status)) }
}

#[cold]
fn failure(call: &'static str, status: sys::CUresult) -> Error {
    let mut text = c"unknown error".as_ptr();
    // SAFETY: the driver has been loaded, and sets `text` to a static string or to null.
    let text = unsafe {
        let _ = sys::cuGetErrorString(status, &mut text);
        (!text.is_null()).then(|| std::ffi::CStr::from_ptr(text).to_string_lossy())
    };
    Error::Cuda { call, message: format!("{} (code {})", text.unwrap_or_default(), status as u32) }
}
