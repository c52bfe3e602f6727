//! Reaching into other ranks' parts of a buffer, and the signals that order that.

use std::ffi::c_void;

use rankwire::{KernelSignals, Signals};

use crate::argument::{invalid, write_list};
use crate::array::rankwire_array;
use crate::buffer::rankwire_buffer;
use crate::group::{answer, rankwire_group, together};
use crate::handle::{exclusive, kind, shared, vacancy};
use crate::status::{guarded, rankwire_status};
use crate::stream::{open_stream, rankwire_stream};

/// For each pair of ranks, some slots that one sets to rising values and the other waits for. What a
/// rank wrote before a signal can be read after the wait for it.
pub enum rankwire_signals {}
kind!(rankwire_signals, signals, Signals);

/// Copies `data`, from either kind of memory, into rank `to`'s part from element `start` on. Nothing
/// else may use those elements meanwhile. With GPU memory on both sides, it runs in the order of
/// `stream`. Otherwise it follows the stream's work, and is done on return.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_put(
    buffer: *const rankwire_buffer,
    data: rankwire_array,
    to: usize,
    start: usize,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let (buffer, stream) = (shared("buffer", buffer)?, open_stream(stream)?);
        // SAFETY: C orders the ranks' accesses.
        unsafe { buffer.put(&*data.open_on("data", || Ok(stream.gpu()))?, to, start, &stream) }
    })
}

/// Fills `data` from rank `from`'s part, from element `start` on. Otherwise as `rankwire_put`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_get(
    buffer: *const rankwire_buffer,
    data: rankwire_array,
    from: usize,
    start: usize,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let (buffer, stream) = (shared("buffer", buffer)?, open_stream(stream)?);
        let mut data = data.open_on("data", || Ok(stream.gpu()))?;
        // SAFETY: C orders the ranks' accesses.
        unsafe { buffer.get(&mut *data, from, start, &stream) }
    })
}

/// Makes `slots` signals from every rank to every rank, all at 0. Collective, on one host.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_signals_create(
    group: *mut rankwire_group,
    slots: usize,
    signals: Option<&mut *mut rankwire_signals>,
) -> rankwire_status {
    let signals = vacancy("signals", signals);
    together(
        group,
        |_| signals,
        |group, signals| group.signals(slots).map(|made| signals.fill(made)),
    )
}

/// Sets this rank's `slot` at rank `to` to `value`, which must not be less than the last. With a GPU
/// stream, that happens after its earlier work.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_signal(
    signals: *mut rankwire_signals,
    to: usize,
    slot: usize,
    value: u64,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| exclusive("signals", signals)?.signal(to, slot, value, &*open_stream(stream)?))
}

/// Waits until rank `from` has set its `slot` here to at least `value`. With a GPU stream, only the
/// stream's later work waits. A thread that has yet to signal must then not call `cudaFree` first.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_signals_wait(
    signals: *mut rankwire_signals,
    from: usize,
    slot: usize,
    value: u64,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| exclusive("signals", signals)?.wait(from, slot, value, &*open_stream(stream)?))
}

/// What rank `from` has set its `slot` here to so far.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_signals_value(
    signals: *mut rankwire_signals,
    from: usize,
    slot: usize,
    value: Option<&mut u64>,
) -> rankwire_status {
    answer("value", value, || exclusive("signals", signals)?.value(from, slot))
}

/// Fills a `rankwire::Signals` of rankwire.cuh, which has `size` bytes, for a kernel that is about to
/// be launched on `stream`. Ask again for each launch: that keeps the signals alive, and tells the
/// peers that this rank has work under way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_signals_for_kernel(
    signals: *mut rankwire_signals,
    stream: *const rankwire_stream,
    for_kernel: *mut c_void,
    size: usize,
) -> rankwire_status {
    guarded(|| {
        const SIZE: usize = size_of::<KernelSignals>();
        if size != SIZE {
            return Err(invalid("size", format_args!("is {size}, but the signals take {SIZE}")));
        }
        let handle = exclusive("signals", signals)?.for_kernel(&*open_stream(stream)?)?;
        // SAFETY: C has room for this many bytes.
        unsafe { write_list("for_kernel", for_kernel.cast(), bytemuck::bytes_of(&handle)) }
    })
}
