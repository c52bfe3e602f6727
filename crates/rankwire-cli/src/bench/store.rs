//! Allocates the arrays of a cell, which may start some elements into their memory.

use std::any::Any;

use rankwire::bindings::RawArray;
use rankwire::{DataMut, GpuSlice, Group, Memory, Number, Result, ViewMut};

use super::Interface;
use super::operation::Shape;

const PAGE_BYTES: usize = 4096;
/// Where `malloc` puts a long array. Short ones go there too, as their place changes a call's time and
/// would otherwise differ between contestants.
const PLACE_IN_PAGE: usize = 16;

/// Owns the memory of arrays.
pub struct Store {
    pub memory: Memory,
    pub interface: Interface,
    pub shape: Shape,
    kept: Vec<Box<dyn Any>>,
}

impl Store {
    pub fn new(memory: Memory, interface: Interface, shape: Shape) -> Self {
        Self { memory, interface, shape, kept: Vec::new() }
    }

    /// # Safety
    /// The result must not be used once the store has been dropped.
    unsafe fn keep<T: Any>(&mut self, owner: T) -> &'static mut T {
        self.kept.push(Box::new(owner));
        let kept = self.kept.last_mut().and_then(|kept| kept.downcast_mut());
        // SAFETY: the box does not move what it holds, and the store never looks at it again.
        unsafe { &mut *std::ptr::from_mut(kept.expect("it was just pushed")) }
    }

    /// The address of an array in the memory at `allocation`.
    fn start<T>(&self, allocation: *mut T) -> usize {
        allocation as usize + self.shape.offset * self.shape.element.size()
    }

    /// The address of `len` elements of the caller's own memory.
    fn own(&mut self, world: &mut Group, len: usize) -> Result<usize> {
        let words = ((self.shape.offset + len) * self.shape.element.size()).div_ceil(8);
        // SAFETY: the references end here.
        let allocation = unsafe {
            match self.memory {
                Memory::Host => {
                    let room = self.keep(vec![u64::MAX; words + PAGE_BYTES / 8]).as_mut_ptr();
                    room.wrapping_byte_add(PLACE_IN_PAGE.wrapping_sub(room.addr()) % PAGE_BYTES)
                }
                // Behind a raw pointer, a buffer is treated like any other allocation.
                Memory::Gpu => self.keep(world.alloc::<u64>(Memory::Gpu, words)?).as_ptr(),
            }
        };
        Ok(self.start(allocation))
    }
}

pub trait Array: DataMut<Item: Number> + Send + Sized + 'static {
    /// Also gives its address.
    ///
    /// # Safety
    /// The store must be for this kind of array and element, and must outlive the array and the
    /// work that is queued on it.
    unsafe fn new(store: &mut Store, world: &mut Group, len: usize) -> Result<(Self, usize)>;
}

impl<T: Number + Send> Array for &'static mut [T] {
    unsafe fn new(store: &mut Store, world: &mut Group, len: usize) -> Result<(Self, usize)> {
        let address = store.own(world, len)?;
        // SAFETY: nothing else has these elements, and the caller vouches for the store.
        Ok((unsafe { std::slice::from_raw_parts_mut(address as *mut T, len) }, address))
    }
}

impl<T: Number + Send> Array for GpuSlice<T> {
    unsafe fn new(store: &mut Store, world: &mut Group, len: usize) -> Result<(Self, usize)> {
        let address = store.own(world, len)?;
        // SAFETY: the caller vouches for the store.
        Ok((unsafe { Self::from_raw(world.gpu()?, address as *mut T, len) }?, address))
    }
}

impl<T: Number + Sync> Array for ViewMut<'static, T> {
    unsafe fn new(store: &mut Store, world: &mut Group, len: usize) -> Result<(Self, usize)> {
        let offset = store.shape.offset;
        // SAFETY: the caller vouches for the store.
        let buffer = unsafe { store.keep(world.alloc(store.memory, offset + len)?) };
        let address = store.start(buffer.as_ptr());
        Ok((buffer.view_mut(offset..)?, address))
    }
}

/// Serves any element in any memory, so that each call is compiled once for all of them.
impl Array for RawArray<'static> {
    unsafe fn new(store: &mut Store, world: &mut Group, len: usize) -> Result<(Self, usize)> {
        let (element, offset, memory) =
            (store.shape.element.erased(), store.shape.offset, store.memory);
        let gpu = (memory == Memory::Gpu).then(|| world.gpu()).transpose()?;
        // SAFETY: nothing else has these elements, and the caller vouches for the store.
        unsafe {
            if store.interface == Interface::Own {
                let address = store.own(world, len)?;
                return Ok((RawArray::new(address as *mut u8, len, element, gpu)?, address));
            }
            let buffer = store.keep(world.alloc_erased(element, memory, offset + len, false)?);
            Ok((RawArray::view(buffer, offset, len)?, store.start(buffer.as_ptr())))
        }
    }
}
