//! Tagged sends and receives.

use std::sync::Arc;

use bytemuck::Pod;

use crate::mail::{Claim, Mail, Parcel, Tag};
use crate::{Data, DataMut, Error, Group, Result, Stream};

/// A message that is waiting to be received, from [`Group::probe`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    /// The rank that sent it.
    pub from: usize,
    /// How many elements it has.
    pub len: usize,
}

/// A send from [`Group::start_send`]. The message is on its way whatever becomes of this.
pub struct Sending {
    mail: Arc<Mail>,
    to: usize,
}

/// A receive from [`Group::start_receive`]. Dropping it leaves its message to the next receive.
#[must_use = "only `wait` delivers the message"]
pub struct Receiving {
    mail: Arc<Mail>,
    claim: Claim,
}

impl Group {
    #[inline]
    pub(crate) fn mail(&self) -> Result<&Arc<Mail>> {
        self.mail
            .as_ref()
            .ok_or_else(|| Error::invalid("group", "is one that this rank is outside"))
    }

    /// Sends `data` to rank `to`, which must receive as many elements of the same type, into either
    /// kind of memory. Messages with one tag arrive in order. `data` is free again on return, or
    /// for the stream's later work.
    ///
    /// This waits for `to` only while the earlier messages that it has not started to receive are
    /// over [`MAX_BACKLOG_MESSAGES`](crate::MAX_BACKLOG_MESSAGES) or
    /// [`MAX_BACKLOG_BYTES`](crate::MAX_BACKLOG_BYTES).
    #[inline]
    pub fn send<T: Pod>(
        &self,
        data: &(impl Data<Item = T> + ?Sized),
        to: usize,
        tag: u32,
        stream: &Stream,
    ) -> Result<()> {
        let (mail, to) = self.post(data, to, tag, stream)?;
        mail.wait_for_room(to)
    }

    /// As [`send`](Self::send), but `to` never holds it back.
    pub fn start_send<T: Pod>(
        &self,
        data: &(impl Data<Item = T> + ?Sized),
        to: usize,
        tag: u32,
        stream: &Stream,
    ) -> Result<Sending> {
        let (mail, to) = self.post(data, to, tag, stream)?;
        Ok(Sending { mail: Arc::clone(mail), to })
    }

    #[inline]
    fn post<T: Pod>(
        &self,
        data: &(impl Data<Item = T> + ?Sized),
        to: usize,
        tag: u32,
        stream: &Stream,
    ) -> Result<(&Arc<Mail>, usize)> {
        let mail = self.mail()?;
        let to = mail.find_peer("to", to)?;
        mail.send(to, Tag(tag.into()), &Parcel::whole(data.element(), data.region()), stream, None)
            .map(|()| (mail, to))
    }

    /// Fills `data` with the next message that has `tag` from rank `from`. In host memory it is there
    /// on return. On a GPU this waits only for the sender's call, and the stream waits for the data.
    #[inline]
    pub fn receive<T: Pod>(
        &self,
        data: &mut (impl DataMut<Item = T> + ?Sized),
        from: usize,
        tag: u32,
        stream: &Stream,
    ) -> Result<()> {
        let mail = self.mail()?;
        mail.receive(
            Claim::last(mail.find_peer("from", from)?, Tag(tag.into())),
            &Parcel::whole(data.element(), data.region_mut()),
            stream,
            None,
        )
    }

    /// Reserves the next message that has `tag` from rank `from`, without waiting.
    pub fn start_receive(&self, from: usize, tag: u32) -> Result<Receiving> {
        let mail = self.mail()?;
        let from = mail.check().and(mail.find_peer("from", from))?;
        Ok(Receiving { mail: Arc::clone(mail), claim: mail.claim(from, Tag(tag.into())) })
    }

    /// Sends `input` to `to` and receives `output` from `from`. Ranks that all call this, in a ring
    /// or in any other pattern, cannot deadlock.
    pub fn send_receive<T: Pod, U: Pod>(
        &self,
        (input, to): (&(impl Data<Item = T> + ?Sized), usize),
        (output, from): (&mut (impl DataMut<Item = U> + ?Sized), usize),
        tag: u32,
        stream: &Stream,
    ) -> Result<()> {
        let mail = self.mail()?;
        let (from, to) = (mail.find_peer("from", from)?, mail.find_peer("to", to)?);
        let outgoing = Parcel::whole(input.element(), input.region());
        let incoming = Parcel::whole(output.element(), output.region_mut());
        mail.send_receive((&outgoing, to), (&incoming, from), Tag(tag.into()), stream)?;
        mail.wait_for_room(to)
    }

    /// Waits for a message with `tag`, from one rank or with `None` from any, and leaves it to be
    /// received.
    pub fn probe(&self, from: impl Into<Option<usize>>, tag: u32) -> Result<Arrival> {
        let (mail, senders) = (self.mail()?, self.senders(from.into())?);
        let peers = senders.clone().filter_map(|from| mail.find_peer("from", from).ok());
        let found =
            mail.wait_for_any(peers.map(|from| Claim::last(from, Tag(tag.into()))), false)?;
        self.try_probe(senders.start + found, tag)?
            .map_or_else(|| self.probe((senders.len() == 1).then_some(senders.start), tag), Ok)
    }

    /// As [`probe`](Self::probe), without waiting.
    pub fn try_probe(&self, from: impl Into<Option<usize>>, tag: u32) -> Result<Option<Arrival>> {
        let mail = self.mail()?;
        for from in self.senders(from.into())? {
            if let Some(len) =
                mail.count_of(Claim::last(mail.find_peer("from", from)?, Tag(tag.into())))?
            {
                return Ok(Some(Arrival { from, len }));
            }
        }
        Ok(None)
    }

    fn senders(&self, from: Option<usize>) -> Result<std::ops::Range<usize>> {
        let mail = self.mail()?;
        from.map_or(Ok(0..self.size()), |from| mail.find_peer("from", from).map(|_| from..from + 1))
    }
}

impl Sending {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn test(&self) -> Result<bool> {
        self.mail.test_room(self.to)
    }

    /// Waits as [`Group::send`] does.
    pub fn wait(self) -> Result<()> {
        self.mail.wait_for_room(self.to)
    }
}

impl Receiving {
    /// Whether the message has arrived.
    pub fn test(&self) -> Result<bool> {
        self.mail.has_arrived(self.claim, true)
    }

    /// As [`Group::receive`].
    pub fn wait<T: Pod>(
        self,
        data: &mut (impl DataMut<Item = T> + ?Sized),
        stream: &Stream,
    ) -> Result<()> {
        self.mail.receive(
            self.claim,
            &Parcel::whole(data.element(), data.region_mut()),
            stream,
            None,
        )
    }
}

impl Drop for Receiving {
    fn drop(&mut self) {
        if !self.mail.is_inherited() {
            self.mail.withdraw(self.claim);
        }
    }
}
