//! Persistent one-way links between two ranks.

use std::ffi::c_char;

use rankwire::bindings::{Erased, RawArray, called_from};
use rankwire::{Gpu, Group, Receiver, Result, Sender, Span, Stream};

use crate::argument::text;
use crate::array::rankwire_array;
use crate::group::{answer, rankwire_group};
use crate::handle::{Kind, exclusive, kind, vacancy};
use crate::status::{guarded, rankwire_status};
use crate::stream::{open_stream, rankwire_stream};

/// The sending end of a channel. It holds no array.
pub enum rankwire_sender {}
kind!(rankwire_sender, sender, Declared<Sender<Erased>>);

/// The receiving end of a channel. From a start to its wait, the span belongs to the channel.
pub enum rankwire_receiver {}
kind!(rankwire_receiver, receiver, Declared<Receiver<Erased>>);

/// The elements of an array that a channel carries: `count` blocks of `block` elements. The first is
/// at `start`, and each is `stride` elements after the one before. NULL stands for the whole array.
#[repr(C)]
pub struct rankwire_span {
    start: usize,
    block: usize,
    count: usize,
    stride: usize,
}

pub(crate) fn span_of(span: Option<&rankwire_span>) -> Span {
    span.map_or((..).into(), |span| Span::strided(span.start, span.block, span.count, span.stride))
}

/// A channel's end or a hub, with the GPU of the array that it was declared for.
pub(crate) struct Declared<T> {
    pub end: T,
    gpu: Option<Gpu>,
}

/// The place in C's source that errors name.
pub(crate) struct Site(String);

impl Site {
    /// # Safety
    /// `site` must be null or a string.
    pub unsafe fn new(site: *const c_char) -> Self {
        // SAFETY: the caller's promise is the same.
        Self(unsafe { text(site) }.map_or("an unnamed place".into(), Into::into))
    }

    pub fn declare<T, K: Kind<Object = Declared<T>>>(
        self,
        group: *mut rankwire_group,
        data: rankwire_array,
        (argument, target): (&'static str, Option<&mut *mut K>),
        declare: impl FnOnce(&Group, &RawArray) -> Result<T>,
    ) -> rankwire_status {
        guarded(|| {
            let (target, group) = (vacancy(argument, target)?, exclusive("group", group)?);
            let data = data.open("data", &group)?;
            let end = called_from(&self.0, || declare(&group, &data))?;
            target.fill(Declared { end, gpu: data.gpu() });
            Ok(())
        })
    }

    pub fn resize<T, K: Kind<Object = Declared<T>>>(
        self,
        (argument, handle): (&'static str, *mut K),
        data: rankwire_array,
        resize: impl FnOnce(&mut T, &RawArray) -> Result<()>,
    ) -> rankwire_status {
        guarded(|| {
            let Declared { end, gpu } = &mut *exclusive(argument, handle)?;
            let data = data.open_on("data", || Ok(*gpu))?;
            called_from(&self.0, || resize(end, &data)).map(|()| *gpu = data.gpu())
        })
    }
}

/// A call on a channel's end or a hub that takes an array.
#[inline(always)]
pub(crate) fn transfer<T, K: Kind<Object = Declared<T>>>(
    (argument, handle): (&'static str, *mut K),
    data: &rankwire_array,
    stream: *const rankwire_stream,
    call: impl FnOnce(&mut T, &mut RawArray, &Stream) -> Result<()>,
) -> rankwire_status {
    guarded(|| {
        let Declared { end, gpu } = &mut *exclusive(argument, handle)?;
        let (stream, mut hold) = (open_stream(stream)?, None);
        // SAFETY: the hold lasts for the call.
        let mut data =
            unsafe { data.read("data", || Ok(*gpu), &mut hold) }.map_err(|error| *error)?;
        call(end, &mut data, &stream)
    })
}

/// Declares the sending end of a channel to rank `to`, for this `span` of arrays like `data`. Not
/// collective: `to` declares a receiver with the same `tag`. Errors name `site`: pass `RANKWIRE_HERE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_sender_create(
    group: *mut rankwire_group,
    to: usize,
    tag: u32,
    data: rankwire_array,
    span: Option<&rankwire_span>,
    site: *const c_char,
    sender: Option<&mut *mut rankwire_sender>,
) -> rankwire_status {
    // SAFETY: C vouches for the string.
    unsafe { Site::new(site) }.declare(group, data, ("sender", sender), |group, data| {
        group.sender(to, tag, data, span_of(span))
    })
}

/// Changes the span, or the kind of memory, for the sends that start from now on. Not collective.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_sender_resize(
    sender: *mut rankwire_sender,
    data: rankwire_array,
    span: Option<&rankwire_span>,
    site: *const c_char,
) -> rankwire_status {
    // SAFETY: C vouches for the string.
    unsafe { Site::new(site) }
        .resize(("sender", sender), data, |sender, data| sender.resize(data, span_of(span)))
}

/// Sends the span of `data`, without waiting for the receiver. `data` is free again on return, or for
/// the stream's later work.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_sender_start(
    sender: *mut rankwire_sender,
    data: rankwire_array,
    stream: *const rankwire_stream,
) -> rankwire_status {
    transfer(("sender", sender), &data, stream, |sender, data, stream| sender.start(data, stream))
}

/// Whether the wait would return at once.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_sender_test(
    sender: *mut rankwire_sender,
    done: Option<&mut bool>,
) -> rankwire_status {
    answer("done", done, || exclusive("sender", sender)?.end.test())
}

/// Waits as `rankwire_send` does, which keeps a sender from running ever further ahead.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_sender_wait(sender: *mut rankwire_sender) -> rankwire_status {
    guarded(|| exclusive("sender", sender)?.end.wait())
}

/// Whether the last send went straight into the receiver's array, with no copy on the way.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_sender_went_straight(
    sender: *mut rankwire_sender,
    straight: Option<&mut bool>,
) -> rankwire_status {
    answer("straight", straight, || Ok(exclusive("sender", sender)?.end.went_straight()))
}

/// Declares the receiving end of a channel from rank `from`. If `data` is in a GPU buffer, a sender
/// on a GPU writes straight into it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_receiver_create(
    group: *mut rankwire_group,
    from: usize,
    tag: u32,
    data: rankwire_array,
    span: Option<&rankwire_span>,
    site: *const c_char,
    receiver: Option<&mut *mut rankwire_receiver>,
) -> rankwire_status {
    // SAFETY: C vouches for the string.
    unsafe { Site::new(site) }.declare(group, data, ("receiver", receiver), |group, data| {
        group.receiver(from, tag, data, span_of(span))
    })
}

/// Changes the span or the array, for the receives that start from now on. Not collective.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_receiver_resize(
    receiver: *mut rankwire_receiver,
    data: rankwire_array,
    span: Option<&rankwire_span>,
    site: *const c_char,
) -> rankwire_status {
    // SAFETY: C vouches for the string.
    unsafe { Site::new(site) }
        .resize(("receiver", receiver), data, |receiver, data| receiver.resize(data, span_of(span)))
}

/// Lets the sender write straight into the caller's own GPU memory. Between processes, that must be
/// from `cudaMalloc`. Free it only once both ends have been freed, and both ranks have synchronised.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_receiver_register(
    receiver: *mut rankwire_receiver,
    data: rankwire_array,
) -> rankwire_status {
    // SAFETY: C keeps the allocation.
    transfer(("receiver", receiver), &data, std::ptr::null(), |receiver, data, _| unsafe {
        receiver.register(data)
    })
}

/// Gives the span of `data` to the next message, after the work on `stream`. It does not wait. Start
/// receives before sends, so that messages can go straight.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_receiver_start(
    receiver: *mut rankwire_receiver,
    data: rankwire_array,
    stream: *const rankwire_stream,
) -> rankwire_status {
    transfer(("receiver", receiver), &data, stream, |end, data, stream| end.start(data, stream))
}

/// Whether the wait would return without waiting for the sender.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_receiver_test(
    receiver: *mut rankwire_receiver,
    done: Option<&mut bool>,
) -> rankwire_status {
    answer("done", done, || exclusive("receiver", receiver)?.end.test())
}

/// Finishes the receive, into the array that it was started with, as `rankwire_receive` does.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_receiver_wait(
    receiver: *mut rankwire_receiver,
    data: rankwire_array,
    stream: *const rankwire_stream,
) -> rankwire_status {
    transfer(("receiver", receiver), &data, stream, |end, data, stream| end.wait(data, stream))
}
