//! Host memory without a name: it lasts as long as a descriptor or a mapping of it does.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use rustix::fs::{self, FallocateFlags, MemfdFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::cuda::{Gpu, Pinned};
use crate::{Error, Result};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Zeros that take up no memory until they are touched.
pub(crate) fn create(bytes: usize) -> Result<OwnedFd> {
    check_file_limit(bytes as u64)?;
    fs::memfd_create("rankwire", MemfdFlags::CLOEXEC)
        .and_then(|memory| fs::ftruncate(&memory, bytes as u64).map(|()| memory))
        .map_err(Error::os("create shared memory"))
}

/// Zeros that are taken now, so that a shortage is an error here and not a signal later.
pub(crate) fn create_filled(bytes: usize) -> Result<OwnedFd> {
    create(bytes).and_then(|memory| take_pages(memory.as_fd(), 0, bytes).map(|()| memory))
}

/// The kernel counts shared memory as a file, and kills a process that passes the limit.
fn check_file_limit(bytes: u64) -> Result<()> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if bytes > limit => Err(Error::os("create shared memory")(format!(
            "{bytes} bytes are needed, and `ulimit -f` allows {limit}"
        ))),
        _ => Ok(()),
    }
}

/// It is unmapped when the last clone has gone.
#[derive(Clone)]
pub(crate) struct Mapping {
    start: *mut u8,
    bytes: usize,
    /// In its file.
    offset: u64,
    _unmap: Arc<Unmap>,
}

struct Unmap(Range<usize>);

// SAFETY: a mapping belongs to no thread, and gives out only a raw pointer.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(memory: BorrowedFd, bytes: usize) -> Result<Self> {
        Self::at(memory, 0, bytes, MapFlags::empty())
    }

    /// Pages that exist already, or that are `made` now, also past the end of `memory`.
    pub fn part(memory: BorrowedFd, offset: u64, bytes: usize, made: bool) -> Result<Self> {
        let flags = if made { MapFlags::empty() } else { MapFlags::POPULATE };
        let mapping = Self::at(memory, offset, bytes, flags)?;
        if made {
            mapping.populate(memory, 0..bytes)?;
        }
        Ok(mapping)
    }

    /// A long one starts on a huge page.
    fn at(memory: BorrowedFd, offset: u64, bytes: usize, flags: MapFlags) -> Result<Self> {
        let alignment = if bytes < HUGE_PAGE_BYTES { 1 } else { HUGE_PAGE_BYTES };
        let room = bytes.saturating_add(alignment - 1);
        // SAFETY: the kernel picks a range that nothing else uses.
        let reserved =
            unsafe { mm::mmap_anonymous(null_mut(), room, ProtFlags::empty(), MapFlags::PRIVATE) };
        let reserved: *mut u8 = reserved.map_err(cannot_map(bytes))?.cast();
        let _unmap = Arc::new(Unmap(reserved as usize..reserved as usize + room));
        let start = reserved.map_addr(|address| address.next_multiple_of(alignment));
        let mapping = Self { start, bytes, offset, _unmap };
        mapping.map(memory, 0..bytes, flags).map(|()| mapping)
    }

    fn map(&self, memory: BorrowedFd, pages: Range<usize>, flags: MapFlags) -> Result<()> {
        assert!(pages.end <= self.bytes);
        let (start, offset) =
            (self.start.wrapping_add(pages.start), self.offset + pages.start as u64);
        let flags = MapFlags::SHARED | MapFlags::FIXED | flags;
        // SAFETY: the range is this mapping's, and gets the pages that it has or is reserved for.
        let mapped =
            unsafe { mm::mmap(start.cast(), pages.len(), READ_WRITE, flags, memory, offset) };
        mapped.map(drop).map_err(cannot_map(pages.len()))
    }

    /// Lets `gpu` address the first `bytes`, or all if there are fewer.
    pub fn pin(&self, gpu: Gpu, bytes: usize) -> Result<Pinned> {
        // SAFETY: the clone keeps the range mapped.
        unsafe { Pinned::new(gpu, self.start, bytes.min(self.bytes), Box::new(self.clone())) }
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    /// Takes these whole pages of `memory` now, on this thread's NUMA node, so that a shortage is
    /// an error here and not a signal later.
    pub fn populate(&self, memory: BorrowedFd, pages: Range<usize>) -> Result<()> {
        self.take_huge_pages(memory, pages.clone())?;
        take_pages(memory, self.offset + pages.start as u64, pages.len())?;
        self.map(memory, pages, MapFlags::POPULATE)
    }

    /// Those that fit, for as long as the kernel grants them. Most systems give shared memory none
    /// unless asked in this way.
    fn take_huge_pages(&self, memory: BorrowedFd, pages: Range<usize>) -> Result<()> {
        const MADV_COLLAPSE: libc::c_int = 25;
        for huge in pages.start.div_ceil(HUGE_PAGE_BYTES)..pages.end / HUGE_PAGE_BYTES {
            // It must have a page already, and lie within the file.
            let start = huge * HUGE_PAGE_BYTES;
            take_pages(memory, self.offset + (start + HUGE_PAGE_BYTES - 1) as u64, 1)?;
            let start = self.start.wrapping_add(start).cast();
            // SAFETY: this changes no contents.
            if unsafe { libc::madvise(start, HUGE_PAGE_BYTES, MADV_COLLAPSE) } != 0 {
                break;
            }
        }
        Ok(())
    }
}

fn cannot_map(bytes: usize) -> impl FnOnce(rustix::io::Errno) -> Error {
    move |error| Error::os("map shared memory")(format!("{bytes} bytes: {error}"))
}

pub(crate) fn take_pages(memory: BorrowedFd, offset: u64, bytes: usize) -> Result<()> {
    // Older kernels undo the whole call on any signal, such as a profiler's.
    const PIECE_BYTES: u64 = 2 << 20;
    let end = offset + bytes as u64;
    check_file_limit(end)?;
    let take = |start: u64| {
        let bytes = PIECE_BYTES.min(end - start);
        rustix::io::retry_on_intr(|| fs::fallocate(memory, FallocateFlags::empty(), start, bytes))
    };
    let taken = (offset..end).step_by(PIECE_BYTES as usize).try_for_each(take);
    taken.map_err(|error| Error::os("fill shared memory")(format!("{bytes} bytes: {error}")))
}

impl Drop for Unmap {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's, and its users hold on to it.
        let _ = unsafe { mm::munmap(self.0.start as _, self.0.len()) };
    }
}
