//! Many senders that fill one array, and get their parts of another back.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use crate::bindings::call_site;
use crate::mail::Mail;
use crate::{Data, DataMut, Error, Group, Receiver, Result, Sender, Stream};

/// The receiving end of several channels, each of which fills its own range of one array, and a
/// channel back to each sender for the same range. Make one with [`Group::hub`].
pub struct Hub<T> {
    mail: Arc<Mail>,
    spokes: Vec<Spoke<T>>,
}

struct Spoke<T> {
    rank: usize,
    range: Range<usize>,
    receiver: Receiver<T>,
    sender: Sender<T>,
}

impl Group {
    /// Declares a hub, for these senders and their ranges of `data`. Not collective: each of them
    /// declares a [`sender`](Self::sender) with `tag`, and a [`receiver`](Self::receiver) with
    /// `reply_tag`. If this rank is one of them, the two must differ.
    #[track_caller]
    pub fn hub<T: Pod>(
        &self,
        senders: &[(usize, Range<usize>)],
        [tag, reply_tag]: [u32; 2],
        data: &(impl Data<Item = T> + ?Sized),
    ) -> Result<Hub<T>> {
        check_apart("senders", senders.iter().map(|sender| &sender.1))?;
        let mut spokes = Vec::with_capacity(senders.len());
        for (rank, range) in senders.iter().cloned() {
            let receiver = self.receiver(rank, tag, data, range.clone())?;
            spokes.push(Spoke {
                rank,
                receiver,
                sender: self.sender(rank, reply_tag, data, range.clone())?,
                range,
            });
        }
        Ok(Hub { mail: Arc::clone(self.mail()?), spokes })
    }
}

#[track_caller]
fn check_apart<'a>(
    argument: &'static str,
    ranges: impl Iterator<Item = &'a Range<usize>>,
) -> Result<()> {
    let mut ranges: Vec<_> = ranges.filter(|range| !range.is_empty()).collect();
    ranges.sort_by_key(|range| range.start);
    match ranges.windows(2).find(|pair| pair[0].end > pair[1].start) {
        Some(pair) => {
            let site = call_site();
            Err(Error::invalid(
                argument,
                format_args!(
                    "has the overlapping ranges {:?} and {:?}, at {site}",
                    pair[0], pair[1]
                ),
            ))
        }
        None => Ok(()),
    }
}

impl<T: Pod> Hub<T> {
    /// Gives the senders new ranges, in the order in which they were declared. Not collective.
    #[track_caller]
    pub fn resize(
        &mut self,
        ranges: &[Range<usize>],
        data: &(impl Data<Item = T> + ?Sized),
    ) -> Result<()> {
        check_apart("ranges", ranges.iter())?;
        let len = data.region().len;
        let problem = match ranges.iter().find(|range| range.start > range.end || range.end > len) {
            _ if ranges.len() != self.spokes.len() => {
                format!("has {} entries for {} senders", ranges.len(), self.spokes.len())
            }
            _ if self.spokes.iter().any(|spoke| spoke.receiver.claim().is_some()) => {
                "cannot change while messages are awaited".into()
            }
            Some(range) => format!("has {range:?}, but `data` has {len} elements"),
            None => {
                for (spoke, range) in self.spokes.iter_mut().zip(ranges) {
                    spoke.receiver.resize(data, range.clone())?;
                    spoke.sender.resize(data, range.clone())?;
                    spoke.range = range.clone();
                }
                return Ok(());
            }
        };
        Err(Error::invalid("ranges", format_args!("{problem}, at {}", call_site())))
    }

    /// Starts a receive from every sender, as [`Receiver::start`] does.
    pub fn start(
        &mut self,
        data: &mut (impl DataMut<Item = T> + ?Sized),
        stream: &Stream,
    ) -> Result<()> {
        self.spokes.iter_mut().try_for_each(|spoke| spoke.receiver.start(data, stream))
    }

    /// Finishes whichever receive is ready first, as [`Receiver::wait`] does, and gives its sender
    /// and range. None once all have been finished.
    pub fn next(
        &mut self,
        data: &mut (impl DataMut<Item = T> + ?Sized),
        stream: &Stream,
    ) -> Result<Option<(usize, Range<usize>)>> {
        let claims = self.spokes.iter().filter_map(|spoke| spoke.receiver.claim());
        if claims.clone().next().is_none() {
            return Ok(None);
        }
        let first = self.mail.wait_for_any(claims, true)?;
        let mut awaited = self.spokes.iter_mut().filter(|spoke| spoke.receiver.claim().is_some());
        let spoke = awaited.nth(first).expect("it is one of them");
        spoke.receiver.wait(data, stream)?;
        Ok(Some((spoke.rank, spoke.range.clone())))
    }

    /// Finishes all receives that are left.
    pub fn wait(
        &mut self,
        data: &mut (impl DataMut<Item = T> + ?Sized),
        stream: &Stream,
    ) -> Result<()> {
        while self.next(data, stream)?.is_some() {}
        Ok(())
    }

    /// Sends rank `to` its range of `data`, which can be another array in the same kind of memory.
    pub fn reply(
        &mut self,
        to: usize,
        data: &(impl Data<Item = T> + ?Sized),
        stream: &Stream,
    ) -> Result<()> {
        let spoke = self.spokes.iter_mut().find(|spoke| spoke.rank == to);
        let spoke = spoke.ok_or_else(|| {
            Error::invalid("to", format_args!("is {to}, which is none of the hub's senders"))
        })?;
        spoke.sender.start(data, stream)?;
        spoke.sender.wait()
    }

    /// Sends every sender its range of `data`.
    pub fn reply_to_all(
        &mut self,
        data: &(impl Data<Item = T> + ?Sized),
        stream: &Stream,
    ) -> Result<()> {
        self.spokes.iter_mut().try_for_each(|spoke| spoke.sender.start(data, stream))?;
        self.spokes.iter_mut().try_for_each(|spoke| spoke.sender.wait())
    }
}
