//! How failures reach C: as a status, with a message that the thread keeps.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use rankwire::{Error, Result};

use self::rankwire_status::*;

/// How a call went. `rankwire_last_error` has the details of a failure.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub enum rankwire_status {
    /// Success.
    RANKWIRE_OK = 0,
    /// An argument is wrong, or a handle is null, freed or in use. Nothing has changed.
    RANKWIRE_INVALID,
    /// Another rank could not start the collective, so none did. The group still works.
    RANKWIRE_REFUSED,
    /// An allocation does not fit. The group still works.
    RANKWIRE_OUT_OF_MEMORY,
    /// GPU work was asked for, and there is no GPU.
    RANKWIRE_NO_GPU,
    /// Two ranks made different calls. This and the next four poison the group.
    RANKWIRE_MISMATCH,
    /// A rank that the call needs has left or died.
    RANKWIRE_GONE,
    /// A wait outlasted the timeout.
    RANKWIRE_TIMEOUT,
    /// A rank broke down in the middle of a call, or a function of the caller's failed.
    RANKWIRE_FAILED,
    /// MPI failed, or cannot be used.
    RANKWIRE_NETWORK,
    /// The buffer was being written by a call that failed.
    RANKWIRE_SPOILED,
    /// The CUDA driver reported an error.
    RANKWIRE_CUDA,
    /// The operating system reported an error.
    RANKWIRE_OS,
    /// An environment variable cannot be understood.
    RANKWIRE_SETTING,
    /// The processes of the job cannot form a world.
    RANKWIRE_JOIN,
    /// A handle was used in a child of `fork`.
    RANKWIRE_FORKED,
    /// A bug in rankwire. Free the group, so that its other ranks do not wait.
    RANKWIRE_INTERNAL,
}

thread_local! {
    /// A panic has only a message.
    static LAST: RefCell<(CString, Option<Error>)> = RefCell::default();
}

/// The message of this thread's last failure, or "". It is valid until the next one.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_last_error() -> *const c_char {
    LAST.try_with(|last| last.borrow().0.as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, as in "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

fn status_of(error: &Error) -> rankwire_status {
    match error {
        Error::Invalid { .. } => RANKWIRE_INVALID,
        Error::Refused { .. } => RANKWIRE_REFUSED,
        Error::OutOfMemory { .. } => RANKWIRE_OUT_OF_MEMORY,
        Error::NoGpu(_) => RANKWIRE_NO_GPU,
        Error::Mismatch { .. } => RANKWIRE_MISMATCH,
        Error::Gone { .. } => RANKWIRE_GONE,
        Error::Timeout { .. } => RANKWIRE_TIMEOUT,
        Error::Network(_) => RANKWIRE_NETWORK,
        Error::Spoiled(_) => RANKWIRE_SPOILED,
        Error::Cuda { .. } => RANKWIRE_CUDA,
        Error::Os { .. } => RANKWIRE_OS,
        Error::Setting { .. } => RANKWIRE_SETTING,
        Error::Join(_) => RANKWIRE_JOIN,
        Error::Forked => RANKWIRE_FORKED,
        _ => RANKWIRE_FAILED,
    }
}

#[cold]
fn remember(message: &str, error: Option<Error>) -> rankwire_status {
    let status = error.as_ref().map_or(RANKWIRE_INTERNAL, status_of);
    let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
    // C++ destructors can run after the thread's own.
    let _ = LAST.try_with(|last| last.replace((message, error)));
    status
}

/// The body of every function that C calls.
#[inline(always)]
pub(crate) fn guarded(body: impl FnOnce() -> Result<()>) -> rankwire_status {
    #[cold]
    fn failed(error: Error) -> rankwire_status {
        remember(&error.to_string(), Some(error))
    }
    catch_unwind(AssertUnwindSafe(|| body().map_or_else(failed, |()| RANKWIRE_OK))).unwrap_or_else(
        |panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
            remember(&format!("rankwire has a bug, and panicked: {text}"), None)
        },
    )
}

/// Runs a function of `rank`'s. If that passes on the status of its last failure, so does this.
pub(crate) fn call_back(rank: usize, function: impl FnOnce() -> c_int) -> Result<()> {
    LAST.with_borrow_mut(|last| last.1 = None);
    let returned = function();
    if returned == 0 {
        return Ok(());
    }
    let passed_on = LAST.with_borrow_mut(|last| last.1.take());
    let own = || Error::Failed { rank, reason: format!("its function returned {returned}") };
    Err(passed_on.filter(|error| status_of(error) as c_int == returned).unwrap_or_else(own))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_with_its_message() {
        assert_eq!(guarded(|| panic!("lost\0{}", std::hint::black_box(7))), RANKWIRE_INTERNAL);
        // SAFETY: the message is a string, and this thread has no other failure.
        let message = unsafe { std::ffi::CStr::from_ptr(rankwire_last_error()) };
        assert_eq!(message, c"rankwire has a bug, and panicked: lost 7");
    }
}
