//! What the preload knows about handles, for as long as they live.
//!
//! MPI reuses the handles of freed objects. An attribute on each tells of its end, however it is freed.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::mpi::{self, Handle};

const SHORTCUTS: usize = 1024;

/// Spares a handle's users the lock. It is written under the lock, and stays that handle's until the
/// handle is removed, when nobody may be using it.
struct Shortcut<T> {
    /// 0 if it is free.
    handle: AtomicUsize,
    entry: AtomicPtr<T>,
}

pub struct Registry<T> {
    /// Leaked boxes, as their users hold pointers to them.
    entries: Mutex<BTreeMap<Handle, *mut T>>,
    shortcuts: [Shortcut<T>; SHORTCUTS],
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
        let shortcuts = [const {
            Shortcut { handle: AtomicUsize::new(0), entry: AtomicPtr::new(std::ptr::null_mut()) }
        }; _];
        Self { entries: Mutex::new(BTreeMap::new()), shortcuts }
    }

    #[inline(always)]
    fn shortcut(&self, handle: Handle) -> &Shortcut<T> {
        let hash = (handle as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        &self.shortcuts[(hash >> (64 - SHORTCUTS.ilog2())) as usize]
    }

    /// The entry, which stays until the handle is removed. If there is none yet, `make` may give one.
    #[inline(always)]
    pub fn get(&self, handle: Handle, make: impl FnOnce() -> Option<T>) -> Option<*mut T> {
        let shortcut = self.shortcut(handle);
        if handle != 0 && shortcut.handle.load(Acquire) == handle as usize {
            return Some(shortcut.entry.load(Relaxed));
        }
        self.look_up(handle, make)
    }

    #[cold]
    #[inline(never)]
    fn look_up(&self, handle: Handle, make: impl FnOnce() -> Option<T>) -> Option<*mut T> {
        let mut entries = self.entries.lock().unwrap();
        if !entries.contains_key(&handle) {
            // It may wait for other ranks.
            drop(entries);
            let made = Box::new(make()?);
            entries = self.entries.lock().unwrap();
            entries.entry(handle).or_insert_with(|| Box::into_raw(made));
        }
        let (entry, shortcut) = (entries[&handle], self.shortcut(handle));
        if shortcut.handle.load(Relaxed) == 0 {
            shortcut.entry.store(entry, Relaxed);
            shortcut.handle.store(handle as usize, Release);
        }
        Some(entry)
    }

    /// # Safety
    /// Nobody may be using the entry.
    pub unsafe fn remove(&self, handle: Handle) -> Option<T> {
        let mut entries = self.entries.lock().unwrap();
        let entry = entries.remove(&handle)?;
        let _ = self.shortcut(handle).handle.compare_exchange(handle as usize, 0, Relaxed, Relaxed);
        // SAFETY: it was a box, and nothing leads to it any more.
        Some(*unsafe { Box::from_raw(entry) })
    }

    pub fn handles(&self) -> Vec<Handle> {
        self.entries.lock().unwrap().keys().copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{Handle, Registry, SHORTCUTS};

    #[test]
    fn handles_that_share_shortcuts_keep_their_own_entries() {
        let (registry, handles) = (Registry::new(), 1..=3 * SHORTCUTS as Handle);
        // SAFETY: each entry is read before its handle is removed.
        let read = |handle, value| unsafe { *registry.get(handle, || Some(value)).unwrap() };
        for life in 0..2 {
            handles.clone().for_each(|handle| assert_eq!(read(handle, (handle, life)).1, life));
            handles.clone().for_each(|handle| assert_eq!(read(handle, (0, 9)), (handle, life)));
            for handle in handles.clone() {
                // SAFETY: nothing holds the entry.
                assert_eq!(unsafe { registry.remove(handle) }, Some((handle, life)));
            }
        }
        assert_eq!(registry.get(0, || None), None);
    }
}
