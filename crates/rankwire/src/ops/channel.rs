//! Persistent one-way links between two ranks.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::span::{Fitted, Span};
use crate::bindings::call_site;
use crate::cuda::Queue;
use crate::data::Region;
use crate::element::Element;
use crate::mail::{Aim, Claim, Mail, Parcel, Tag, Target};
use crate::sync::Token;
use crate::{Data, DataMut, Error, Event, Group, Memory, Result, Stream};

/// Who is at the other end of a channel.
#[derive(Clone, Copy)]
pub(crate) struct Peer {
    /// None past the edge of a grid, where a channel does nothing.
    pub rank: Option<usize>,
    /// The user's is the low half.
    pub tag: u64,
    pub second_way: bool,
}

impl Peer {
    fn of(rank: usize, tag: u32) -> Self {
        Self { rank: Some(rank), tag: tag.into(), second_way: false }
    }
}

/// What both ends of a channel have.
struct End {
    mail: Arc<Mail>,
    /// As the mail numbers it.
    peer: Option<usize>,
    tag: Tag,
    element: Element,
    memory: Memory,
    span: Fitted,
    site: Arc<str>,
}

impl End {
    /// Also gives the number of its first message.
    #[track_caller]
    fn declare(
        group: &Group,
        peer: Peer,
        sends: bool,
        (element, array): (Element, &Region),
        span: Span,
    ) -> Result<(Self, u64)> {
        let (mail, tag) = (Arc::clone(group.mail()?), Tag(1 << 63 | peer.tag));
        let (memory, site) = (array.memory(), &call_site());
        let span = Self::fit(&mail, array, element, span, site)?;
        let other = peer.rank.map(|rank| mail.find_peer(if sends { "to" } else { "from" }, rank));
        let other = other.transpose().map_err(|error| at(site, error))?;
        let end = Self { mail, peer: other, tag, element, memory, span, site: Arc::clone(site) };
        let Some(other) = other else { return Ok((end, 0)) };
        let in_use = || {
            at(
                site,
                Error::invalid(
                    "tag",
                    format_args!(
                        "is {}, which another channel with that rank has",
                        peer.tag as u32
                    ),
                ),
            )
        };
        end.mail.declare(other, tag, sends).ok_or_else(in_use).map(|number| (end, number))
    }

    fn fit(
        mail: &Mail,
        array: &Region,
        element: Element,
        span: Span,
        site: &str,
    ) -> Result<Fitted> {
        mail.check().and(array.check())?;
        if array.gpu().is_some() {
            array.check_gpu("data", mail.ready_gpu()?).map_err(|error| at(site, error))?;
        }
        span.fit(array, element.size).map_err(|problem| at(site, Error::invalid("span", problem)))
    }

    #[track_caller]
    fn resize(&mut self, data: &(impl Data + ?Sized), span: Span) -> Result<()> {
        let (array, site) = (&data.region(), call_site());
        self.span = Self::fit(&self.mail, array, data.element(), span, &site)?;
        (self.element, self.memory, self.site) = (data.element(), array.memory(), site);
        Ok(())
    }

    #[inline(always)]
    fn parcel<'a>(&'a self, element: Element, region: Region<'a>) -> Result<Parcel<'a>> {
        element.check("data", self.element).map_err(|error| at(&self.site, error))?;
        let Fitted { ref layout, count, end } = self.span;
        if region.len < end || region.memory() != self.memory {
            return Err(self.misfit(region.len, region.memory()));
        }
        Ok(Parcel { region, layout, count, element })
    }

    #[cold]
    fn misfit(&self, len: usize, memory: Memory) -> Error {
        let problem = match self.span.end {
            end if len < end => format!("has {len} elements, but the span needs {end}"),
            _ => format!("is in {memory} memory, not {}", self.memory),
        };
        at(&self.site, Error::invalid("data", problem))
    }
}

#[cold]
fn at(site: &str, error: Error) -> Error {
    match error {
        Error::Invalid { argument, problem } => {
            Error::invalid(argument, format_args!("{problem}, for the channel declared at {site}"))
        }
        other => other,
    }
}

impl Group {
    /// Declares the sending end of a channel to rank `to`, for this `span` of arrays like `data`.
    /// Not collective: `to` declares a [`receiver`](Self::receiver) with the same `tag`.
    #[track_caller]
    pub fn sender<T: Pod>(
        &self,
        to: usize,
        tag: u32,
        data: &(impl Data<Item = T> + ?Sized),
        span: impl Into<Span>,
    ) -> Result<Sender<T>> {
        Sender::declare(self, Peer::of(to, tag), data, span.into())
    }

    /// Declares the receiving end of a channel from rank `from`. If `data` is a GPU buffer, a sender
    /// on a GPU writes straight into it.
    #[track_caller]
    pub fn receiver<T: Pod>(
        &self,
        from: usize,
        tag: u32,
        data: &(impl Data<Item = T> + ?Sized),
        span: impl Into<Span>,
    ) -> Result<Receiver<T>> {
        Receiver::declare(self, Peer::of(from, tag), data, span.into())
    }
}

/// The sending end of a channel. It borrows its array only while a send starts.
pub struct Sender<T> {
    end: End,
    aim: Aim,
    element: PhantomData<T>,
}

impl<T: Pod> Sender<T> {
    #[track_caller]
    pub(crate) fn declare(
        group: &Group,
        peer: Peer,
        data: &(impl Data + ?Sized),
        span: Span,
    ) -> Result<Self> {
        let (end, number) =
            End::declare(group, peer, true, (data.element(), &data.region()), span)?;
        Ok(Self { end, aim: Aim::new(number, peer.second_way), element: PhantomData })
    }

    /// Changes the span, or the kind of memory, for the sends that start from now on. Not collective.
    #[track_caller]
    pub fn resize(
        &mut self,
        data: &(impl Data<Item = T> + ?Sized),
        span: impl Into<Span>,
    ) -> Result<()> {
        self.end.resize(data, span.into())
    }

    /// Sends the span of `data`, without waiting for the receiver. `data` is free again on return,
    /// or for the stream's later work.
    #[inline]
    pub fn start(&mut self, data: &(impl Data<Item = T> + ?Sized), stream: &Stream) -> Result<()> {
        let (end, parcel) = (&self.end, self.end.parcel(data.element(), data.region())?);
        if let Some(to) = end.peer {
            end.mail.send(to, end.tag, &parcel, stream, Some(&mut self.aim))?;
            self.aim.number += 1;
        }
        Ok(())
    }

    /// As [`start`](Self::start), once `event` has happened. For GPU memory, only `stream` waits.
    pub fn start_after(
        &mut self,
        event: &Event,
        data: &(impl Data<Item = T> + ?Sized),
        stream: &Stream,
    ) -> Result<()> {
        stream.wait_for(event)?;
        self.start(data, stream)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn test(&self) -> Result<bool> {
        self.end.peer.map_or(Ok(true), |to| self.end.mail.test_room(to))
    }

    /// Waits as [`Group::send`] does, which keeps a sender from running ever further ahead.
    #[inline]
    pub fn wait(&mut self) -> Result<()> {
        self.end.peer.map_or(Ok(()), |to| self.end.mail.wait_for_room(to))
    }

    /// Whether the last send went straight into the receiver's array, with no copy on the way.
    pub fn went_straight(&self) -> bool {
        self.aim.went_straight
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        if let Some(to) = self.end.peer.filter(|_| !self.end.mail.is_inherited()) {
            self.end.mail.undeclare(to, self.end.tag, true, self.aim.number);
        }
    }
}

/// Which GPU memory a sender has been invited to write.
#[derive(Clone, Copy, PartialEq)]
enum Invited {
    Buffer { group: Token, number: u64, capacity: usize },
    Registered { start: usize, len: usize },
}

impl Invited {
    fn to(array: &Region) -> Option<Self> {
        array.gpu().filter(|_| array.len > 0)?;
        Some(array.storage().map_or(
            Self::Registered { start: array.start as usize, len: array.len },
            |storage| Self::Buffer {
                group: storage.identity.group,
                number: storage.identity.number,
                capacity: storage.addresses().capacity,
            },
        ))
    }
}

struct Started {
    claim: Option<Claim>,
    address: usize,
    queue: Option<Arc<Queue>>,
}

/// The receiving end of a channel.
///
/// From [`start`](Self::start) to [`wait`](Self::wait), the span belongs to the channel: in GPU
/// memory, the sender may write it at any time. The rest of the array is free. Dropping it
/// in between discards the message, if that has been sent.
pub struct Receiver<T> {
    end: End,
    /// Of the next message.
    number: u64,
    target: Option<(Invited, Target)>,
    started: Option<Started>,
    element: PhantomData<T>,
}

impl<T: Pod> Receiver<T> {
    #[track_caller]
    pub(crate) fn declare(
        group: &Group,
        peer: Peer,
        data: &(impl Data + ?Sized),
        span: Span,
    ) -> Result<Self> {
        let array = data.region();
        let (end, number) = End::declare(group, peer, false, (data.element(), &array), span)?;
        let mut receiver = Self { end, number, target: None, started: None, element: PhantomData };
        receiver.invite_to_buffer(&array);
        Ok(receiver)
    }

    fn invite(&mut self, array: &Region) -> Result<()> {
        let invited = Invited::to(array)
            .filter(|&invited| self.target.as_ref().is_none_or(|target| target.0 != invited));
        if let Some((invited, from)) =
            invited.zip(self.end.peer.filter(|&from| self.end.mail.can_invite(from)))
        {
            self.target = None;
            self.target = Some((invited, self.end.mail.invite(from, self.end.tag, array)?));
        }
        Ok(())
    }

    fn invite_to_buffer(&mut self, array: &Region) {
        if array.storage().is_some() {
            // Without an invitation, messages take one more copy.
            let _ = self.invite(array);
        }
    }

    #[inline]
    fn check_idle(&self) -> Result<()> {
        match self.started {
            None => Ok(()),
            Some(_) => Err(at(
                &self.end.site,
                Error::invalid("receiver", "has been started and not waited for"),
            )),
        }
    }

    /// Lets the sender write straight into the caller's own GPU memory, as it does into a buffer.
    /// Between processes, that must be from `cudaMalloc`.
    ///
    /// A thread of this process on another GPU cannot, and its messages take one more copy.
    ///
    /// # Safety
    /// The allocation must not be freed until both ends of the channel have been dropped, and both
    /// ranks have synchronised.
    pub unsafe fn register(&mut self, data: &impl DataMut<Item = T>) -> Result<()> {
        let array = data.region();
        self.check_idle()
            .and(self.end.mail.check())
            .and(self.end.parcel(data.element(), array).map(drop))?;
        self.invite(&array).map_err(|error| at(&self.end.site, error))
    }

    /// Changes the span or the array, for the receives that start from now on. Not collective.
    #[track_caller]
    pub fn resize(
        &mut self,
        data: &(impl Data<Item = T> + ?Sized),
        span: impl Into<Span>,
    ) -> Result<()> {
        self.check_idle()?;
        self.end.resize(data, span.into())?;
        self.invite_to_buffer(&data.region());
        Ok(())
    }

    /// Gives the span of `data` to the next message, after the work on `stream`. It does not wait.
    ///
    /// A message goes straight only into the array that was declared, and only if this comes before
    /// its send or at about the same time. So start receives first.
    #[inline]
    pub fn start(
        &mut self,
        data: &mut (impl DataMut<Item = T> + ?Sized),
        stream: &Stream,
    ) -> Result<()> {
        self.check_idle()?;
        let (end, parcel) = (&self.end, self.end.parcel(data.element(), data.region_mut())?);
        let target =
            self.target.as_mut().filter(|target| Some(target.0) == Invited::to(&parcel.region));
        let queue =
            target.as_ref().and(parcel.region.gpu()).map(|gpu| stream.queue_on(gpu)).transpose()?;
        let target = target.map(|target| (&mut target.1, self.number));
        let claim = end
            .peer
            .map(|from| end.mail.start_receive(from, end.tag, &parcel, stream, target))
            .transpose()?;
        self.started = Some(Started { claim, address: parcel.region.start as usize, queue });
        Ok(())
    }

    #[inline]
    fn started(&self) -> Result<&Started> {
        self.started
            .as_ref()
            .ok_or_else(|| at(&self.end.site, Error::invalid("receiver", "has not been started")))
    }

    /// Whether [`wait`](Self::wait) would return without waiting for the sender.
    pub fn test(&self) -> Result<bool> {
        self.started()?.claim.map_or(Ok(true), |claim| {
            self.end.mail.has_arrived(claim, self.end.memory == Memory::Host)
        })
    }

    /// Finishes the receive, into the array that it was started with. In host memory the message is
    /// there on return. On a GPU this waits only for the sender's call, and `stream` for the data.
    #[inline]
    pub fn wait(
        &mut self,
        data: &mut (impl DataMut<Item = T> + ?Sized),
        stream: &Stream,
    ) -> Result<()> {
        let (started, parcel) =
            (self.started()?, self.end.parcel(data.element(), data.region_mut())?);
        if started.address != parcel.region.start as usize {
            return Err(at(
                &self.end.site,
                Error::invalid("data", "is not the array that the receive was started with"),
            ));
        }
        if let Some(claim) = started.claim {
            self.end.mail.receive(claim, &parcel, stream, Some(&self.end.site))?;
        }
        (self.started, self.number) = (None, self.number + 1);
        self.target.iter_mut().for_each(|target| target.1.forget_offer());
        Ok(())
    }

    /// As [`wait`](Self::wait). Gives an event at which the data is there, for other streams.
    pub fn wait_with_event(
        &mut self,
        data: &mut (impl DataMut<Item = T> + ?Sized),
        stream: &Stream,
    ) -> Result<Event> {
        let queue = stream.queue_on(self.end.mail.gpu.get()?)?;
        self.wait(data, stream)?;
        queue.new_event()
    }

    pub(super) fn claim(&self) -> Option<Claim> {
        self.started.as_ref()?.claim
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        let End { mail, peer, tag, .. } = &self.end;
        let Some(from) = peer.filter(|_| !mail.is_inherited()) else { return };
        let target = self.target.as_ref().map(|target| &target.1);
        if let Some(Started { claim: Some(claim), queue, .. }) = &self.started {
            self.number +=
                u64::from(mail.cancel_receive(*claim, target, queue.as_ref()) == Ok(true));
        }
        if target.is_some() {
            let _ = mail.retract(from, *tag);
        }
        mail.undeclare(from, *tag, false, self.number);
    }
}
