//! The callbacks that run while a call waits: the user's, and a front end's.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::time::Duration;

static PROGRESS: OnceLock<fn(Duration)> = OnceLock::new();

/// Has every wait of this process call `progress` over and over, with the time that it has taken so
/// far, and never sleep. Only the first function that is set counts.
pub fn set_progress(progress: fn(Duration)) {
    let _ = PROGRESS.set(progress);
}

/// Whether there was a function to call.
pub(super) fn make_progress(waited: Duration) -> bool {
    PROGRESS.get().inspect(|progress| progress(waited)).is_some()
}

struct Hook<'a> {
    callback: &'a mut dyn FnMut(),
    panic: Option<Box<dyn Any + Send>>,
}

thread_local! {
    static HOOK: Cell<Option<NonNull<Hook<'static>>>> = const { Cell::new(None) };
    static IS_CALLING_BACK: Cell<bool> = const { Cell::new(false) };
}

/// Puts a hook back, also when unwinding.
struct Restore(Option<NonNull<Hook<'static>>>);

impl Drop for Restore {
    #[inline]
    fn drop(&mut self) {
        HOOK.set(self.0);
    }
}

/// Runs `body`. Whenever a rankwire call in it waits on this thread, `callback` is called over and
/// over, so that a host runtime's scheduler keeps turning. Such waits do not sleep.
///
/// The callback may use other groups. If it panics, the waiting call's group fails, and the panic
/// resumes when `body` returns. Its GPU calls are outside the order that rankwire keeps between
/// groups, so those that wait for other processes can deadlock with a GPU call in `body`.
#[inline(always)]
pub fn while_waiting<R>(mut callback: impl FnMut(), body: impl FnOnce() -> R) -> R {
    let mut hook = Hook { callback: &mut callback, panic: None };
    let restore = Restore(HOOK.replace(Some(NonNull::from(&mut hook).cast())));
    let result = body();
    drop(restore);
    hook.panic.map_or(result, |panic| resume_unwind(panic))
}

/// Whether there was a callback to call.
pub(crate) fn call_back() -> Result<bool, &'static str> {
    // Taking it out keeps a wait inside the callback from calling it again.
    let restore = Restore(HOOK.take());
    let Some(mut hook) = restore.0 else { return Ok(false) };
    // SAFETY: `while_waiting` keeps the hook alive and untouched for as long as it is installed.
    let hook = unsafe { hook.as_mut() };
    if hook.panic.is_none() {
        let outer = IS_CALLING_BACK.replace(true);
        hook.panic = catch_unwind(AssertUnwindSafe(&mut *hook.callback)).err();
        IS_CALLING_BACK.set(outer);
    }
    if hook.panic.is_some() { Err("its waiting callback panicked") } else { Ok(true) }
}

pub(super) fn is_calling_back() -> bool {
    IS_CALLING_BACK.get()
}
