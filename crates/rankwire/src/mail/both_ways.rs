//! A send and a receive in one call. Long host messages take turns, a chunk at a time, so that neither
//! piles up outside the cache.

use super::chunks::Chunks;
use super::envelope::{FULL, Kind};
use super::inbox::Message;
use super::{Claim, Mail, Parcel, Tag};
use crate::call::Operation;
use crate::{Result, Stream};

impl Mail {
    #[inline(always)]
    pub fn send_receive(
        &self,
        (outgoing, to): (&Parcel, usize),
        (incoming, from): (&Parcel, usize),
        tag: Tag,
        stream: &Stream,
    ) -> Result<()> {
        let (input, output, claim) = (&outgoing.region, &incoming.region, Claim::last(from, tag));
        if incoming.takes_the_ring()
            && self.far(from).is_some() == self.far(to).is_some()
            && output.gpu().is_none()
            && output.check().is_ok()
            && !input.overlaps(outgoing.element, output, incoming.element)
        {
            return self.take_turns((outgoing, to), (incoming, claim), stream);
        }
        self.send(to, tag, outgoing, stream, None)?;
        self.receive(claim, incoming, stream, None)
    }

    /// Only a message that `receive` would find nothing wrong with is taken early.
    #[inline(never)]
    fn take_turns(
        &self,
        (outgoing, to): (&Parcel, usize),
        (incoming, claim): (&Parcel, Claim),
        stream: &Stream,
    ) -> Result<()> {
        let fits = |message: &Message| {
            let is_flowing = match message {
                Message::Near(letter) => letter.header().kind == Kind::OnHost && letter.is(FULL),
                Message::Far(message) => message.is_from_a_host(),
            };
            is_flowing && message.call() == incoming.call(Operation::Send, false)
        };
        let (mut taken, mut outcome) = (None, Ok(false));
        let mut deliver_one = || {
            if taken.is_none() {
                taken = self.take_if(claim, false, fits)?;
            }
            let deliver = |message| self.try_deliver_chunk(claim.from, message, incoming);
            taken.as_mut().map_or(Ok(false), deliver)
        };
        let mut meanwhile = || {
            if outcome.is_ok() {
                outcome = deliver_one();
            }
            outcome == Ok(true)
        };
        self.send_while((to, claim.tag), outgoing, stream, None, Some(&mut meanwhile))?;
        let Some(message) = taken else {
            return outcome.and_then(|_| self.receive_any(claim, incoming, stream, None));
        };
        let _span = self.span(Operation::Receive, incoming, claim.from);
        let rest = outcome.and_then(|_| self.deliver(claim, message, incoming, None));
        rest.map_err(|error| self.fail(error))
    }

    /// False if the next has not come, or none is left. The message must fit the host parcel.
    fn try_deliver_chunk(
        &self,
        from: usize,
        message: &mut Message,
        parcel: &Parcel,
    ) -> Result<bool> {
        let letter = match message {
            Message::Near(letter) => *letter,
            Message::Far(message) => return self.try_deliver_far_chunk(from, message, parcel),
        };
        let block = self.lock().segments.address(letter.note(), parcel.bytes())?;
        // SAFETY: the parcel is borrowed, the message has been taken, and chunks go in order.
        unsafe {
            let chunks = Chunks::new(parcel, letter, block as usize);
            let next = Some(chunks.unpacked()).filter(|&next| chunks.is_packed(next));
            Ok(next.map(|next| chunks.unpack(next)).is_some())
        }
    }
}
