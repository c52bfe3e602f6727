//! What the preload knows about handles, for as long as they live.
//!
//! MPI reuses the handles of freed objects. An attribute on each tells of its end, however it is freed.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::LocalKey;

use crate::mpi::{self, Handle};

const RECENT: usize = 32;

/// A thread's last look-ups, each with the era that it is good for. They spare it the lock.
pub struct Recent<T>([Cell<(Handle, u64, *mut T)>; RECENT]);

impl<T> Recent<T> {
    pub const fn new() -> Self {
        Self([const { Cell::new((0, 0, std::ptr::null_mut())) }; RECENT])
    }

    #[inline(always)]
    fn slot(&self, handle: Handle) -> &Cell<(Handle, u64, *mut T)> {
        &self.0[((handle as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - RECENT.ilog2()))
            as usize]
    }
}

pub struct Registry<T> {
    /// Leaked boxes, as their users hold pointers to them.
    entries: Mutex<BTreeMap<Handle, *mut T>>,
    /// Counts the removals, from 1.
    era: AtomicU64,
}

// SAFETY: the registry only moves its values between threads. Who may use one is up to its callers.
unsafe impl<T: Send> Sync for Registry<T> {}

/// A duplicate gets an entry of its own, at its first use.
pub extern "C" fn never_copy(
    _: Handle,
    _: c_int,
    _: usize,
    _: usize,
    _: usize,
    copied: &mut c_int,
) -> c_int {
    *copied = 0;
    mpi::SUCCESS
}

impl<T> Registry<T> {
    pub const fn new() -> Self {
        Self { entries: Mutex::new(BTreeMap::new()), era: AtomicU64::new(1) }
    }

    /// The entry, which stays until the handle is removed. If there is none yet, `make` may give one.
    #[inline(always)]
    pub fn get(
        &self,
        recent: &'static LocalKey<Recent<T>>,
        handle: Handle,
        make: impl FnOnce() -> Option<T>,
    ) -> Option<*mut T> {
        let (era, seen) = (self.era.load(Acquire), recent.try_with(std::ptr::from_ref).ok()?);
        // SAFETY: it has no destructor, and so lasts as long as this thread.
        let slot = unsafe { &*seen }.slot(handle);
        if let (known, known_in, entry) = slot.get()
            && (known, known_in) == (handle, era)
        {
            return Some(entry);
        }
        let entry = self.look_up(handle, make)?;
        slot.set((handle, era, entry));
        Some(entry)
    }

    #[cold]
    #[inline(never)]
    fn look_up(&self, handle: Handle, make: impl FnOnce() -> Option<T>) -> Option<*mut T> {
        if let Some(&entry) = self.entries.lock().unwrap().get(&handle) {
            return Some(entry);
        }
        // Outside the lock, as it may wait for other ranks.
        let made = Box::new(make()?);
        Some(*self.entries.lock().unwrap().entry(handle).or_insert_with(|| Box::into_raw(made)))
    }

    /// # Safety
    /// Nobody may be using the entry.
    pub unsafe fn remove(&self, handle: Handle) -> Option<T> {
        let entry = self.entries.lock().unwrap().remove(&handle)?;
        self.era.fetch_add(1, Release);
        // SAFETY: it was a box, and no thread's record of it is good any more.
        Some(*unsafe { Box::from_raw(entry) })
    }

    pub fn handles(&self) -> Vec<Handle> {
        self.entries.lock().unwrap().keys().copied().collect()
    }
}
