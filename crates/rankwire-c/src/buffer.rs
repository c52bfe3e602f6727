//! Allocating, growing and addressing buffers.

use std::ffi::c_void;

use rankwire::bindings::Erased;
use rankwire::{Buffer, Group, Memory, Result};

use crate::element::{element_of, rankwire_type};
use crate::group::{answer, rankwire_group, together_as};
use crate::handle::{exclusive, kind, shared, vacancy};
use crate::status::rankwire_status;
use crate::stream::{RANKWIRE_GPU, RANKWIRE_HOST, memory_of, rankwire_memory};

/// Memory that every rank of a group on one host can address. Each rank has its own part and its own
/// length. Freeing it is local: finish your own kernels on it first.
pub enum rankwire_buffer {}
kind!(rankwire_buffer, buffer, Buffer<Erased>);

/// What a buffer is now. The addresses are valid until it is grown or freed.
#[repr(C)]
pub struct rankwire_buffer_info {
    /// This rank's part.
    data: *mut c_void,
    /// How many elements this rank asked for.
    len: usize,
    /// How many elements every rank's part has room for.
    capacity: usize,
    memory: rankwire_memory,
    /// Each rank's part, listed in host memory. NULL for one that this rank cannot address.
    peers: *const *mut c_void,
    /// The same list in the buffer's own kind of memory, for kernels.
    peer_table: *const *mut c_void,
}

fn allocate(
    group: *mut rankwire_group,
    (memory, len, type_, equal): (rankwire_memory, usize, rankwire_type, bool),
    buffer: Option<&mut *mut rankwire_buffer>,
) -> rankwire_status {
    let buffer = vacancy("buffer", buffer);
    together_as(
        Group::refuse_allocation,
        group,
        |_| Ok((buffer?, memory_of(memory)?, element_of(type_)?)),
        |group, (buffer, memory, element)| {
            group.alloc_erased(element, memory, len, equal).map(|made| buffer.fill(made))
        },
    )
}

fn resize(
    group: *mut rankwire_group,
    buffer: *mut rankwire_buffer,
    call: impl FnOnce(&mut Group, &mut Buffer<Erased>) -> Result<()>,
) -> rankwire_status {
    together_as(
        Group::refuse_allocation,
        group,
        |_| exclusive("buffer", buffer),
        |group, mut buffer| call(group, &mut buffer),
    )
}

/// Allocates a buffer of zeros. Collective, and it fails on all ranks or none. Ranks may ask for
/// different lengths: the capacity is the largest.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_alloc(
    group: *mut rankwire_group,
    memory: rankwire_memory,
    len: usize,
    type_: rankwire_type,
    buffer: Option<&mut *mut rankwire_buffer>,
) -> rankwire_status {
    allocate(group, (memory, len, type_, false), buffer)
}

/// As `rankwire_alloc` with the same `len` on all ranks, which saves agreeing on one.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_alloc_equal(
    group: *mut rankwire_group,
    memory: rankwire_memory,
    len: usize,
    type_: rankwire_type,
    buffer: Option<&mut *mut rankwire_buffer>,
) -> rankwire_status {
    allocate(group, (memory, len, type_, true), buffer)
}

/// Sets this rank's length. Collective. If any rank's is past the capacity, that becomes the largest
/// `len * factor`. The contents stay, new memory is zero, and addresses may change.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_grow(
    group: *mut rankwire_group,
    buffer: *mut rankwire_buffer,
    len: usize,
    factor: f64,
) -> rankwire_status {
    resize(group, buffer, |group, buffer| group.grow(buffer, len, factor))
}

/// As `rankwire_grow` with the same `len` on all ranks. Within the capacity, it does not communicate.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_grow_equal(
    group: *mut rankwire_group,
    buffer: *mut rankwire_buffer,
    len: usize,
    factor: f64,
) -> rankwire_status {
    resize(group, buffer, |group, buffer| group.grow_equal(buffer, len, factor))
}

/// Its addresses and lengths. Order the accesses of different ranks with a barrier or a signal.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_buffer_describe(
    buffer: *const rankwire_buffer,
    info: Option<&mut rankwire_buffer_info>,
) -> rankwire_status {
    answer("info", info, || {
        let buffer = shared("buffer", buffer)?;
        Ok(rankwire_buffer_info {
            data: buffer.as_ptr().cast(),
            len: buffer.len(),
            capacity: buffer.capacity(),
            memory: if buffer.memory() == Memory::Gpu { RANKWIRE_GPU } else { RANKWIRE_HOST },
            peers: buffer.peers().as_ptr().cast(),
            peer_table: buffer.peer_table().cast(),
        })
    })
}
