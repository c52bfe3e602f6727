//! Symmetric buffers, and views of parts of them.

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use bytemuck::Pod;

use crate::data::{Home, Region, Sealed};
use crate::element::{Element, is_erased};
use crate::memory::{Identity, Storage};
use crate::{Data, DataMut, Error, Memory, Result, Stream};

/// Memory that every rank of a group on one host can address. Make one with [`Group::alloc`](crate::Group::alloc).
///
/// Each rank has its own part and its own length. The capacity is the same on all. Collectives in
/// which all ranks pass the same buffers work in place, with no staging.
///
/// Dropping is local and does not wait. Slices, views and address tables borrow the buffer, so none
/// survives growth:
///
/// ```compile_fail,E0502
/// # fn stale(world: &mut rankwire::Group) -> rankwire::Result<()> {
/// let mut buffer = world.alloc::<f32>(rankwire::Memory::Host, 8)?;
/// let view = buffer.view(..4)?;
/// world.grow(&mut buffer, 100, 1.5)?;
/// view.read(rankwire::Stream::NONE)?;
/// # Ok(()) }
/// ```
pub struct Buffer<T> {
    pub(crate) storage: Storage,
    pub(crate) len: usize,
    pub(crate) element: Element,
    pub(crate) item: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    /// How many elements this rank asked for.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether this rank asked for none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many elements every rank's part has room for.
    pub fn capacity(&self) -> usize {
        self.storage.addresses().capacity
    }

    /// Where it lives.
    pub fn memory(&self) -> Memory {
        self.storage.memory
    }

    /// This rank's elements, if they are in host memory.
    #[inline]
    pub fn as_slice(&self) -> Result<&[T]> {
        // SAFETY: `on_host` vouches for the address, and any bytes are a `T`. Peers write only
        // during a call that borrows this mutably, or after a failed one, which spoils it.
        Ok(unsafe { std::slice::from_raw_parts(self.on_host()?, self.len) })
    }

    /// As [`as_slice`](Self::as_slice), for writing.
    #[inline]
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        // SAFETY: as in `as_slice`. A peer that still reads after a failed call discards the result.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.on_host()?, self.len) })
    }

    #[inline]
    fn on_host(&self) -> Result<*mut T> {
        self.storage.check()?;
        match (self.len, self.memory()) {
            (0, _) => Ok(std::ptr::dangling_mut()),
            (_, Memory::Host) => Ok(self.storage.start().cast()),
            (_, Memory::Gpu) => Err(Error::invalid(
                "buffer",
                "is in GPU memory, which has no slices: use read and write",
            )),
        }
    }

    /// Copies this rank's elements to the host, after the work on `stream`.
    pub fn read(&self, stream: &Stream) -> Result<Vec<T>> {
        self.region().read(stream)
    }

    /// Overwrites all of this rank's elements, after the work on `stream`. Done on return.
    pub fn write(&mut self, values: &[T], stream: &Stream) -> Result<()> {
        self.region().write(values, stream)
    }

    /// Some of this rank's elements, as an input.
    #[inline]
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        if start > end || end > self.len {
            return Err(Error::invalid(
                "range",
                format_args!("is {start}..{end}, but the length is {}", self.len),
            ));
        }
        Ok(View { buffer: self, start, len: end - start })
    }

    /// Some of this rank's elements, as an output.
    #[inline]
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.view(range).map(ViewMut)
    }

    /// The address of this rank's part, on the host or the GPU.
    ///
    /// Addresses are valid until the buffer is grown or dropped; finish your own kernels before
    /// dropping it. Order accesses of different ranks with a barrier or another collective, and do
    /// not write to a part while its rank holds a slice of it.
    pub fn as_ptr(&self) -> *mut T {
        self.storage.addresses().own.cast()
    }

    /// The address of each rank's part. It is null for a rank on another host, and where the GPUs
    /// cannot reach each other.
    pub fn peers(&self) -> &[*mut T] {
        let peers = &self.storage.addresses().peers;
        // SAFETY: thin pointers have one layout, whatever they point to.
        unsafe { std::slice::from_raw_parts(peers.as_ptr().cast(), peers.len()) }
    }

    /// Whether `rank` is on this rank's host. Outside the group it is unknown, and counts as being so.
    pub fn is_on_this_host(&self, rank: usize) -> bool {
        let Identity { roster, rank: own, ranks, .. } = &self.storage.identity;
        rank < *ranks
            && roster.as_ref().is_none_or(|roster| roster.host_of(rank) == roster.host_of(*own))
    }

    /// A copy of [`peers`](Self::peers) in the buffer's own memory, for kernels to index.
    pub fn peer_table(&self) -> *const *mut T {
        match self.memory() {
            Memory::Host => self.peers().as_ptr(),
            Memory::Gpu => self.storage.addresses().gpu_table.cast(),
        }
    }
}

/// Part of a [`Buffer`], to be read.
#[derive(Clone, Copy)]
pub struct View<'a, T> {
    buffer: &'a Buffer<T>,
    start: usize,
    len: usize,
}

/// Part of a [`Buffer`], to be read and written.
pub struct ViewMut<'a, T>(View<'a, T>);

impl<T: Pod> View<'_, T> {
    /// Copies the elements to the host, after the work on `stream`.
    pub fn read(&self, stream: &Stream) -> Result<Vec<T>> {
        self.region().read(stream)
    }
}

impl<T: Pod> ViewMut<'_, T> {
    /// Overwrites all the elements, after the work on `stream`. Done on return.
    pub fn write(&mut self, values: &[T], stream: &Stream) -> Result<()> {
        self.region().write(values, stream)
    }
}

impl<T> Sealed for Buffer<T> {
    #[inline]
    fn region(&self) -> Region<'_> {
        Region { start: self.storage.start(), len: self.len, home: Home::Buffer(&self.storage) }
    }
}

impl<T> Sealed for View<'_, T> {
    #[inline]
    fn region(&self) -> Region<'_> {
        let whole = self.buffer.region();
        Region {
            start: whole.start.wrapping_add(self.start * self.buffer.element.size),
            len: self.len,
            ..whole
        }
    }
}

impl<T> Sealed for ViewMut<'_, T> {
    #[inline]
    fn region(&self) -> Region<'_> {
        self.0.region()
    }
}

impl<T: Pod> Data for Buffer<T> {
    type Item = T;

    #[inline(always)]
    fn element(&self) -> Element {
        if is_erased::<T>() { self.element } else { Element::of::<T>() }
    }
}

impl<T: Pod> Data for View<'_, T> {
    type Item = T;

    #[inline(always)]
    fn element(&self) -> Element {
        self.buffer.element()
    }
}

impl<T: Pod> Data for ViewMut<'_, T> {
    type Item = T;

    #[inline(always)]
    fn element(&self) -> Element {
        self.0.element()
    }
}

impl<T: Pod> DataMut for Buffer<T> {}

impl<T: Pod> DataMut for ViewMut<'_, T> {}
