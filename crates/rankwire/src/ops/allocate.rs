//! Allocating and growing symmetric buffers.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use crate::call::{Call, Operation};
use crate::element::Element;
use crate::gpu::Engine;
use crate::member::Member;
use crate::memory::gpu::{ALIGNMENT, GpuMemory};
use crate::memory::host::HostMemory;
use crate::memory::{Backing, Identity, Storage};
use crate::{Buffer, Error, Group, Memory, Result};

impl Group {
    /// Allocates a buffer of zeros. Ranks may ask for different lengths: the capacity is the
    /// largest. It fails on all ranks or none.
    ///
    /// Outside the group this returns at once, with a buffer of length 0. In a group of
    /// [leaders](Self::leaders), that buffer has the addresses of the leader's, if the leader is a
    /// thread of the same process. They are null otherwise.
    pub fn alloc<T: Pod>(&mut self, memory: Memory, len: usize) -> Result<Buffer<T>> {
        self.allocate(Operation::Alloc, Element::of::<T>(), memory, len)
    }

    /// As [`alloc`](Self::alloc) with the same `len` on all ranks, which saves agreeing on one.
    pub fn alloc_equal<T: Pod>(&mut self, memory: Memory, len: usize) -> Result<Buffer<T>> {
        self.allocate(Operation::AllocEqual, Element::of::<T>(), memory, len)
    }

    /// Sets this rank's length to `len`. If any rank's is past the capacity, that becomes the
    /// largest `len * factor`. The contents stay, new memory is zero, and addresses may change.
    ///
    /// This costs one round when the capacity suffices. It fails on all ranks or none, and then
    /// leaves the buffer as it was.
    pub fn grow<T: Pod>(&mut self, buffer: &mut Buffer<T>, len: usize, factor: f64) -> Result<()> {
        self.resize(Operation::Grow, buffer, len, factor)
    }

    /// As [`grow`](Self::grow) with the same `len` on all ranks. When the capacity suffices, this
    /// does not communicate.
    pub fn grow_equal<T: Pod>(
        &mut self,
        buffer: &mut Buffer<T>,
        len: usize,
        factor: f64,
    ) -> Result<()> {
        self.resize(Operation::GrowEqual, buffer, len, factor)
    }

    /// Counts an allocating call, and tells guests when it is over.
    pub(crate) fn counted<R>(&mut self, call: impl FnOnce(&mut Self) -> R) -> R {
        self.allocations += 1;
        let outcome = call(self);
        if let Some(ledger) = self.ledger.as_ref().filter(|_| self.is_member()) {
            ledger.advance(self.allocations);
        }
        outcome
    }

    pub(crate) fn allocate<T: Pod>(
        &mut self,
        operation: Operation,
        element: Element,
        memory: Memory,
        len: usize,
    ) -> Result<Buffer<T>> {
        const { assert!(align_of::<T>() <= ALIGNMENT, "buffers are aligned to 512 bytes") };
        self.counted(|group| {
            let (number, rank, ranks) = (group.allocations, group.rank(), group.size());
            let roster = group.member()?.map(|member| Arc::clone(&member.seat.roster));
            let identity = Identity {
                group: group.token,
                number,
                rank,
                ranks,
                roster,
                ledger: group.ledger.clone(),
            };
            let (backing, len, capacity) = match &mut group.member()? {
                Some(member) => member
                    .allocate(operation, element, memory, len)
                    .map(|(backing, capacity)| (backing, len, capacity))?,
                None => (Backing::Guest { after_calls: number }, 0, 0),
            };
            Ok(Buffer {
                storage: Storage::new(identity, memory, backing, capacity),
                len,
                element,
                item: PhantomData,
            })
        })
    }

    fn resize<T: Pod>(
        &mut self,
        operation: Operation,
        buffer: &mut Buffer<T>,
        len: usize,
        factor: f64,
    ) -> Result<()> {
        self.counted(|group| {
            let (token, calls) = (group.token, group.allocations);
            match &mut group.member()? {
                Some(member) => member.grow(buffer, operation, len, factor),
                None if buffer.storage.identity.group != token => Err(foreign_buffer("buffer")),
                None => {
                    buffer.storage.follow_leader(calls);
                    Ok(())
                }
            }
        })
    }
}

pub(super) fn foreign_buffer(argument: &'static str) -> Error {
    Error::invalid(argument, "was allocated by another group")
}

impl Member {
    /// The memory, and its capacity.
    fn allocate(
        &mut self,
        operation: Operation,
        element: Element,
        memory: Memory,
        len: usize,
    ) -> Result<(Backing, usize)> {
        let call = Call::new(operation).of(element).memory(memory);
        let capacity = if operation == Operation::AllocEqual {
            self.seat.enter(call.count(len))?;
            len
        } else {
            self.seat.enter(call)?;
            self.maximum(Ok([len]))?[0]
        };
        let bytes = capacity as u128 * element.size as u128;
        let backing = match memory {
            Memory::Host => HostMemory::new(&mut self.seat, bytes).map(Backing::Host),
            Memory::Gpu => {
                self.mail.read_all();
                let allocate = |(engine, seat): (&mut Engine, _)| {
                    GpuMemory::new(seat, engine.gpu, &engine.topology, bytes)
                };
                self.engine().and_then(allocate).map(Backing::Gpu)
            }
        };
        Ok((self.conclude(backing)?, capacity))
    }

    pub(super) fn grow<T: Pod>(
        &mut self,
        buffer: &mut Buffer<T>,
        operation: Operation,
        len: usize,
        factor: f64,
    ) -> Result<()> {
        let Storage { identity, .. } = &buffer.storage;
        let call = Call::new(operation).of(buffer.element).buffer(identity.number);
        let equal = operation == Operation::GrowEqual;
        self.seat.enter(if equal { call.count(len) } else { call })?;
        let asked = match factor {
            _ if identity.group != self.seat.token => Err(foreign_buffer("buffer")),
            1.0..f64::INFINITY => Ok([len, len.max((len as f64 * factor).ceil() as usize)]),
            _ => Err(Error::invalid(
                "factor",
                format_args!("is {factor}, but must be a finite number of at least 1"),
            )),
        };
        if !(equal && asked.is_ok() && len <= buffer.capacity()) {
            let [needed, wanted] = self.maximum(asked)?;
            if needed > buffer.capacity() {
                self.enlarge(&mut buffer.storage, buffer.element.size, wanted)?;
            }
        }
        buffer.len = len;
        Ok(())
    }

    fn enlarge(&mut self, storage: &mut Storage, size: usize, capacity: usize) -> Result<()> {
        let old_capacity = storage.addresses().capacity;
        let (rank, kept, bytes) =
            (self.seat.rank(), old_capacity * size, capacity as u128 * size as u128);
        match storage.backing_mut() {
            Backing::Host(old) => {
                let new = HostMemory::new(&mut self.seat, bytes);
                let new = self.conclude(new)?;
                // SAFETY: both parts are this rank's, and at least `kept` long. No peer writes to
                // either before the round below.
                unsafe { new.address(rank).copy_from_nonoverlapping(old.address(rank), kept) };
                self.seat.step()?;
                *old = new;
            }
            Backing::Gpu(memory) => {
                let extended = self
                    .engine()
                    .and_then(|(engine, seat)| memory.extend(seat, &engine.topology, bytes));
                // If another host fails, this one's addresses may have changed all the same.
                self.conclude(extended).inspect_err(|_| storage.moved(old_capacity))?;
            }
            Backing::Guest { .. } => unreachable!("a member's buffers have memory"),
        }
        storage.moved(capacity);
        Ok(())
    }
}
