//! Tagged sends and receives.

use rankwire::{Arrival, Receiving, Sending};

use crate::array::rankwire_array;
use crate::group::{RANKWIRE_NONE, answer, rankwire_group, unless_none};
use crate::handle::{exclusive, kind, vacancy};
use crate::status::{guarded, rankwire_status};
use crate::stream::{open_stream, rankwire_stream};

/// A send that has been started. The message is on its way whatever becomes of this.
pub enum rankwire_sending {}
kind!(rankwire_sending, sending, Sending);

/// A receive that has been started. Freeing it leaves its message to the next receive.
pub enum rankwire_receiving {}
kind!(rankwire_receiving, receiving, Receiving);

/// A message that is waiting to be received.
#[repr(C)]
pub struct rankwire_arrival {
    /// The rank that sent it, or `RANKWIRE_NONE` if there is no message.
    from: usize,
    /// How many elements it has.
    len: usize,
}

impl From<Arrival> for rankwire_arrival {
    fn from(Arrival { from, len }: Arrival) -> Self {
        Self { from, len }
    }
}

/// Sends `data` to rank `to`, which must receive as many elements of the same type, into either kind
/// of memory. `data` is free again on return, or for the stream's later work. This waits for `to`
/// only while over 1,024 earlier messages, or 64 MiB of them, are waiting there.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_send(
    group: *mut rankwire_group,
    data: rankwire_array,
    to: usize,
    tag: u32,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let group = exclusive("group", group)?;
        group.send(&*data.open("data", &group)?, to, tag, &*open_stream(stream)?)
    })
}

/// Fills `data` with the next message that has `tag` from rank `from`. In host memory it is there on
/// return. On a GPU this waits only for the sender's call, and the stream waits for the data.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_receive(
    group: *mut rankwire_group,
    data: rankwire_array,
    from: usize,
    tag: u32,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let group = exclusive("group", group)?;
        group.receive(&mut *data.open("data", &group)?, from, tag, &*open_stream(stream)?)
    })
}

/// Sends `input` and receives `output`. Ranks that all call this, in any pattern, cannot deadlock.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_send_receive(
    group: *mut rankwire_group,
    input: rankwire_array,
    to: usize,
    output: rankwire_array,
    from: usize,
    tag: u32,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let group = exclusive("group", group)?;
        let (input, mut output) = (input.open("input", &group)?, output.open("output", &group)?);
        group.send_receive((&*input, to), (&mut *output, from), tag, &*open_stream(stream)?)
    })
}

/// As `rankwire_send`, but it never waits for `to`.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_start_send(
    group: *mut rankwire_group,
    data: rankwire_array,
    to: usize,
    tag: u32,
    stream: *const rankwire_stream,
    sending: Option<&mut *mut rankwire_sending>,
) -> rankwire_status {
    guarded(|| {
        let (sending, group) = (vacancy("sending", sending)?, exclusive("group", group)?);
        let (data, stream) = (data.open("data", &group)?, open_stream(stream)?);
        group.start_send(&*data, to, tag, &stream).map(|started| sending.fill(started))
    })
}

/// Whether the wait would return at once.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_sending_test(
    sending: *mut rankwire_sending,
    done: Option<&mut bool>,
) -> rankwire_status {
    answer("done", done, || exclusive("sending", sending)?.test())
}

/// Waits as `rankwire_send` does, and frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_sending_finish(sending: *mut rankwire_sending) -> rankwire_status {
    guarded(|| exclusive("sending", sending)?.take().wait())
}

/// Reserves the next message that has `tag` from rank `from`, without waiting.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_start_receive(
    group: *mut rankwire_group,
    from: usize,
    tag: u32,
    receiving: Option<&mut *mut rankwire_receiving>,
) -> rankwire_status {
    guarded(|| {
        let receiving = vacancy("receiving", receiving)?;
        exclusive("group", group)?.start_receive(from, tag).map(|started| receiving.fill(started))
    })
}

/// Whether the message has arrived.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_receiving_test(
    receiving: *mut rankwire_receiving,
    done: Option<&mut bool>,
) -> rankwire_status {
    answer("done", done, || exclusive("receiving", receiving)?.test())
}

/// Receives as `rankwire_receive` does. That frees the handle, whether it succeeds or not.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_receiving_finish(
    receiving: *mut rankwire_receiving,
    data: rankwire_array,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let (receiving, stream) = (exclusive("receiving", receiving)?.take(), open_stream(stream)?);
        receiving.wait(&mut *data.open_on("data", || Ok(stream.gpu()))?, &stream)
    })
}

/// Waits for a message with `tag`, from one rank or with `RANKWIRE_NONE` from any, and leaves it to
/// be received.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_probe(
    group: *mut rankwire_group,
    from: usize,
    tag: u32,
    arrival: Option<&mut rankwire_arrival>,
) -> rankwire_status {
    answer("arrival", arrival, || {
        Ok(exclusive("group", group)?.probe(unless_none(from), tag)?.into())
    })
}

/// As `rankwire_probe`, without waiting.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_try_probe(
    group: *mut rankwire_group,
    from: usize,
    tag: u32,
    arrival: Option<&mut rankwire_arrival>,
) -> rankwire_status {
    answer("arrival", arrival, || {
        let found = exclusive("group", group)?.try_probe(unless_none(from), tag)?;
        Ok(found.unwrap_or(Arrival { from: RANKWIRE_NONE, len: 0 }).into())
    })
}
