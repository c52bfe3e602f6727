//! Many senders that fill one array, and get their parts of another back.

use std::ffi::c_char;
use std::ops::Range;

use rankwire::Hub;
use rankwire::bindings::Erased;

use crate::argument::{given, list};
use crate::array::rankwire_array;
use crate::channel::{Declared, Site, transfer};
use crate::group::{RANKWIRE_NONE, rankwire_group};
use crate::handle::kind;
use crate::status::rankwire_status;
use crate::stream::rankwire_stream;

/// The receiving end of several channels, each of which fills its own range of one array, and a
/// channel back to each sender for the same range.
pub enum rankwire_hub {}
kind!(rankwire_hub, hub, Declared<Hub<Erased>>);

/// `len` elements or cells, from number `start` on.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct rankwire_range {
    start: usize,
    len: usize,
}

impl rankwire_range {
    fn get(&self) -> Range<usize> {
        self.start..self.start.saturating_add(self.len)
    }
}

impl From<Range<usize>> for rankwire_range {
    fn from(range: Range<usize>) -> Self {
        Self { start: range.start, len: range.len() }
    }
}

/// Declares a hub, for `count` senders and their ranges of `data`. Not collective: each of them
/// declares a sender with `tag`, and a receiver with `reply_tag`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_hub_create(
    group: *mut rankwire_group,
    senders: *const usize,
    ranges: *const rankwire_range,
    count: usize,
    tag: u32,
    reply_tag: u32,
    data: rankwire_array,
    site: *const c_char,
    hub: Option<&mut *mut rankwire_hub>,
) -> rankwire_status {
    // SAFETY: C vouches for the string and the lists.
    let (site, senders, ranges) = unsafe {
        (Site::new(site), list("senders", senders, count), list("ranges", ranges, count))
    };
    site.declare(group, data, ("hub", hub), |group, data| {
        let senders = senders?.iter().copied().zip(ranges?.iter().map(rankwire_range::get));
        group.hub(&Vec::from_iter(senders), [tag, reply_tag], data)
    })
}

/// Gives the senders new ranges, in the order in which they were declared. Not collective.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_hub_resize(
    hub: *mut rankwire_hub,
    ranges: *const rankwire_range,
    count: usize,
    data: rankwire_array,
    site: *const c_char,
) -> rankwire_status {
    // SAFETY: C vouches for the string and the list.
    let (site, ranges) = unsafe { (Site::new(site), list("ranges", ranges, count)) };
    site.resize(("hub", hub), data, |hub, data| {
        hub.resize(&Vec::from_iter(ranges?.iter().map(rankwire_range::get)), data)
    })
}

/// Starts a receive from every sender.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_hub_start(
    hub: *mut rankwire_hub,
    data: rankwire_array,
    stream: *const rankwire_stream,
) -> rankwire_status {
    transfer(("hub", hub), &data, stream, |hub, data, stream| hub.start(data, stream))
}

/// Finishes whichever receive is ready first, and gives its sender and range. Once all have been
/// finished, the sender is `RANKWIRE_NONE`.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_hub_next(
    hub: *mut rankwire_hub,
    data: rankwire_array,
    stream: *const rankwire_stream,
    sender: Option<&mut usize>,
    range: Option<&mut rankwire_range>,
) -> rankwire_status {
    transfer(("hub", hub), &data, stream, |hub, data, stream| {
        let (sender, range) = (given("sender", sender)?, given("range", range)?);
        let next = hub.next(data, stream)?.unwrap_or((RANKWIRE_NONE, 0..0));
        (*sender, *range) = (next.0, next.1.into());
        Ok(())
    })
}

/// Finishes all receives that are left.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_hub_wait(
    hub: *mut rankwire_hub,
    data: rankwire_array,
    stream: *const rankwire_stream,
) -> rankwire_status {
    transfer(("hub", hub), &data, stream, |hub, data, stream| hub.wait(data, stream))
}

/// Sends rank `to` its range of `data`, which can be another array in the same kind of memory.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_hub_reply(
    hub: *mut rankwire_hub,
    to: usize,
    data: rankwire_array,
    stream: *const rankwire_stream,
) -> rankwire_status {
    transfer(("hub", hub), &data, stream, |hub, data, stream| hub.reply(to, data, stream))
}

/// Sends every sender its range of `data`.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_hub_reply_to_all(
    hub: *mut rankwire_hub,
    data: rankwire_array,
    stream: *const rankwire_stream,
) -> rankwire_status {
    transfer(("hub", hub), &data, stream, |hub, data, stream| hub.reply_to_all(data, stream))
}
