//! A send and a receive in one call. Long host messages take turns, a chunk at a time, so that neither
//! piles up outside the cache.

use super::chunks::Chunks;
use super::envelope::{FULL, Header, Kind};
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
        let (input, output) = (&outgoing.region, &incoming.region);
        if incoming.takes_the_ring()
            && self.far(from).is_some() == self.far(to).is_some()
            && output.gpu().is_none()
            && output.check().is_ok()
            && !input.overlaps(outgoing.element, output, incoming.element)
        {
            let claim = self.claim(from, tag);
            let outcome = match self.far(from) {
                None => self.take_turns((outgoing, to), (incoming, claim), stream),
                Some(_) => self.take_turns_far((outgoing, to), (incoming, claim), stream),
            };
            return outcome.inspect_err(|_| self.withdraw(claim));
        }
        self.send(to, tag, outgoing, stream, None)?;
        self.receive(Claim::last(from, tag), incoming, stream, None)
    }

    #[inline(never)]
    fn take_turns(
        &self,
        (outgoing, to): (&Parcel, usize),
        (incoming, claim): (&Parcel, Claim),
        stream: &Stream,
    ) -> Result<()> {
        let mut chunks = None;
        let mut unpack_one = || {
            chunks = chunks.take().or_else(|| self.chunks_ahead(claim, incoming));
            let next = chunks.as_ref().map(|chunks| (chunks, chunks.unpacked()));
            let next = next.filter(|(chunks, chunk)| chunks.is_packed(*chunk));
            // SAFETY: it has been packed, and they go in order.
            next.map(|(chunks, chunk)| unsafe { chunks.unpack(chunk) }).is_some()
        };
        self.send_while((to, claim.tag), outgoing, stream, None, Some(&mut unpack_one))?;
        self.receive_any(claim, incoming, stream, None)
    }

    /// A rank waits for a chunk only after it has sent a later one, so the waits form no circle.
    #[inline(never)]
    fn take_turns_far(
        &self,
        (outgoing, to): (&Parcel, usize),
        (incoming, claim): (&Parcel, Claim),
        stream: &Stream,
    ) -> Result<()> {
        let (expected, mut taken, mut outcome) =
            (incoming.call(Operation::Send, false), None, Ok(false));
        let mut deliver_one = || -> Result<bool> {
            let fits = |message: &Message| matches!(message, Message::Far(far) if far.call == expected && far.is_from_a_host());
            if taken.is_none() && self.look_at(claim, fits) == Some(true) {
                taken = self.take(claim)?;
            }
            match &mut taken {
                Some(Message::Far(message)) => {
                    self.deliver_far_chunk(claim.from, message, incoming)
                }
                _ => Ok(false),
            }
        };
        let mut meanwhile = || {
            outcome = std::mem::replace(&mut outcome, Ok(false)).and_then(|_| deliver_one());
            outcome == Ok(true)
        };
        self.send_while((to, claim.tag), outgoing, stream, None, Some(&mut meanwhile))?;
        let Some(Message::Far(message)) = taken else {
            return outcome.and_then(|_| self.receive_any(claim, incoming, stream, None));
        };
        (outcome.and_then(|_| self.receive_far(claim.from, *message, incoming, None)))
            .map_err(|error| self.fail(error))
    }

    /// Those of the claim's message, if it has come and `receive` will find nothing wrong with it.
    fn chunks_ahead<'a>(&self, claim: Claim, parcel: &'a Parcel) -> Option<Chunks<'a>> {
        let near = |message: &Message| match *message {
            Message::Near(letter) => Some(letter),
            Message::Far(_) => None,
        };
        let letter = self.look_at(claim, near)?.filter(|letter| {
            let Header { kind, call, .. } = letter.header();
            kind == Kind::OnHost && call == parcel.call(Operation::Send, false) && letter.is(FULL)
        })?;
        let block = self.lock().segments.address(letter.note(), parcel.bytes()).ok()?;
        // SAFETY: the parcel is borrowed host memory that fits the message, which the claim reserves.
        Some(unsafe { Chunks::new(parcel, letter, block as usize) })
    }
}
