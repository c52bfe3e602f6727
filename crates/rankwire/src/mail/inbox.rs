//! The receiver's end of a chain of envelopes, and the matching of messages to receives.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use rustc_hash::FxHashMap;

use super::envelope::{FULL, Kind, Letter};
use super::far::{FarMessage, Tally};
use super::segments::segment_of;
use super::straight::Invitation;
use super::{Mail, State, Tag};
use crate::Result;
use crate::call::Call;
use crate::membership::Wait;
use crate::net::{Awaited, Lane};

#[derive(Default)]
pub(super) struct Inbox {
    next: Option<Letter>,
    serial: u64,
    /// See `short`.
    pub lingering: Option<Letter>,
    messages: VecDeque<(Tag, Message)>,
    tally: Tally,
    /// The receives that have been started and not finished, in order.
    started: VecDeque<(Tag, u64)>,
    last_number: u64,
    /// The descriptors of the sender's GPU segments.
    pub segments: FxHashMap<u64, Arc<OwnedFd>>,
    /// From the peer's receiving channels.
    pub invitations: FxHashMap<Tag, Invitation>,
}

pub(super) enum Message {
    Near(Letter),
    Far(Box<FarMessage>),
}

impl Message {
    #[inline]
    pub fn call(&self) -> Call {
        match self {
            Self::Near(letter) => letter.header().call,
            Self::Far(message) => message.call,
        }
    }
}

/// A receive's place in line: the `n`th that waits for a tag gets the `n`th message with it.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub from: usize,
    pub tag: Tag,
    /// The greatest, if it has not been started and so comes after all that have.
    number: u64,
}

impl Claim {
    #[inline]
    pub fn last(from: usize, tag: Tag) -> Self {
        Self { from, tag, number: u64::MAX }
    }
}

impl Inbox {
    /// The envelope after those that have been read, if no message or receive is ahead of `claim`.
    #[inline(always)]
    pub fn next_for(&self, claim: Claim) -> Option<Letter> {
        self.next.filter(|_| self.messages.is_empty() && self.ahead_of(claim) == 0)
    }

    #[inline(always)]
    pub fn step_to(&mut self, next: Letter) {
        (self.next, self.serial) = (Some(next), self.serial + 1);
    }

    #[inline(always)]
    fn ahead_of(&self, claim: Claim) -> usize {
        if self.started.front().is_none_or(|first| first.1 >= claim.number) {
            return 0;
        }
        let earlier = self.started.iter().take_while(|started| started.1 < claim.number);
        earlier.filter(|started| started.0 == claim.tag).count()
    }

    #[inline]
    fn find(&self, claim: Claim) -> Option<usize> {
        let ahead = self.ahead_of(claim);
        (0..self.messages.len()).filter(|&index| self.messages[index].0 == claim.tag).nth(ahead)
    }
}

impl Mail {
    /// Reads the envelopes that `from` has posted since the last time.
    pub(super) fn drain<'a>(
        &self,
        state: &'a mut State,
        from: usize,
    ) -> Result<Option<&'a mut Inbox>> {
        self.drain_until(state, from, |_| false)
    }

    /// As `drain`, until the inbox `has_enough`. Looking at one more envelope is a cache miss.
    #[inline(always)]
    fn drain_until<'a>(
        &self,
        state: &'a mut State,
        from: usize,
        mut has_enough: impl FnMut(&Inbox) -> bool,
    ) -> Result<Option<&'a mut Inbox>> {
        let State { inboxes, segments, .. } = state;
        let first = || self.board.pigeonhole(self.rank, from).first.load(Acquire);
        let inbox = match inboxes.entry(from) {
            Entry::Vacant(_) if first() == 0 => return Ok(None),
            entry => entry.or_default(),
        };
        if inbox.next.is_none() && first() != 0 {
            (inbox.next, inbox.serial) =
                (Some(segments.letter(first())?), self.process.settings.count_from);
        }
        while !has_enough(inbox)
            && let Some(letter) = inbox.next.filter(|letter| letter.is_posted())
        {
            let header = letter.header();
            inbox.step_to(segments.letter(header.next)?);
            let descriptor = matches!(header.kind, Kind::OnNewGpuSegment | Kind::Piece)
                .then(|| self.process.take(self.label(from, self.rank, inbox.serial - 1)));
            let descriptor = descriptor.transpose().map_err(|error| self.fail(error))?.flatten();
            if header.kind as u8 > Kind::Straight as u8 {
                inbox.invitations.entry(header.tag).or_default().hear(letter, descriptor);
                continue;
            }
            inbox
                .segments
                .extend(descriptor.map(|descriptor| (segment_of(letter.note(), 0).0, descriptor)));
            inbox.messages.push_back((header.tag, Message::Near(letter)));
        }
        Ok(Some(inbox))
    }

    /// Reads every chain, so that this rank lets go of memory that its peers have taken back.
    pub fn read_all(&self) {
        let mut state = self.lock();
        (0..self.board.size()).for_each(|from| drop(self.drain(&mut state, from)));
    }

    /// Takes a place in line, which must be given up by receiving or by [`withdraw`](Self::withdraw).
    #[inline]
    pub fn claim(&self, from: usize, tag: Tag) -> Claim {
        let mut state = self.lock();
        let inbox = state.inboxes.entry(from).or_default();
        inbox.last_number += 1;
        inbox.started.push_back((tag, inbox.last_number));
        self.note_started(from, inbox, false);
        Claim { from, tag, number: inbox.last_number }
    }

    pub fn withdraw(&self, claim: Claim) {
        if let Some(inbox) = self.lock().inboxes.get_mut(&claim.from) {
            self.leave_line(inbox, claim);
        }
    }

    #[inline(always)]
    pub(super) fn leave_line(&self, inbox: &mut Inbox, claim: Claim) {
        let started = &mut inbox.started;
        let left = match started.front() {
            None => None,
            Some(first) if first.1 == claim.number => started.pop_front(),
            Some(_) => (started.binary_search_by_key(&claim.number, |started| started.1).ok())
                .and_then(|index| started.remove(index)),
        };
        if left.is_some() {
            self.note_started(claim.from, inbox, false);
        }
    }

    /// A sender on another host may be `told` at once.
    #[inline(always)]
    fn note_started(&self, from: usize, inbox: &Inbox, told: bool) {
        let expected = inbox.started.len() as u64;
        match self.far(from).zip(self.line.as_ref()) {
            Some((rank, line)) => line.set_tally(rank, [inbox.tally.received, expected], told),
            None => self.board.pigeonhole(self.rank, from).expected.store(expected, Relaxed),
        }
    }

    /// Has `look` see the claim's message, if that has been posted. If it is `needed` and never will
    /// be, that is an error.
    #[inline]
    fn find<R>(
        &self,
        claim: Claim,
        needed: bool,
        look: impl FnOnce(&mut Inbox, usize) -> R,
    ) -> Result<Option<R>> {
        // It may post and then leave between the two looks.
        let present = if needed { self.check_present(claim.from) } else { Ok(()) };
        let mut state = self.lock();
        let Some((from, line)) = self.far(claim.from).zip(self.line.as_ref()) else {
            let (mut found, mut searched) = (None, 0);
            let has_it = |inbox: &Inbox| {
                // Searching after every envelope would be quadratic.
                let mut new =
                    inbox.messages.range(std::mem::replace(&mut searched, inbox.messages.len())..);
                if new.any(|message| message.0 == claim.tag) {
                    found = inbox.find(claim);
                }
                found.is_some()
            };
            let inbox = self.drain_until(&mut state, claim.from, has_it)?;
            let found = inbox.zip(found).map(|(inbox, index)| look(inbox, index));
            return found.map_or(present.map(|()| None), |found| Ok(Some(found)));
        };
        let (inbox, lane) = (state.inboxes.entry(claim.from).or_default(), Lane::MESSAGES);
        loop {
            if let Some(index) = inbox.find(claim) {
                return Ok(Some(look(inbox, index)));
            }
            let letter = if needed {
                line.expect(Awaited { from, lane, call: None })
            } else {
                line.try_take(from, lane)
            };
            let Some(letter) = letter? else { return Ok(None) };
            let (tag, message) = FarMessage::read(letter).map_err(|error| self.fail(error))?;
            inbox.messages.push_back((tag, Message::Far(Box::new(message))));
        }
    }

    /// As `find`, and the claim is over.
    #[inline]
    pub(super) fn take(&self, claim: Claim) -> Result<Option<Message>> {
        self.take_if(claim, true, |_| true)
    }

    #[inline]
    pub(super) fn take_if(
        &self,
        claim: Claim,
        needed: bool,
        is_wanted: impl FnOnce(&Message) -> bool,
    ) -> Result<Option<Message>> {
        let taken = self.find(claim, needed, |inbox, index| {
            let index = Some(index).filter(|&index| is_wanted(&inbox.messages[index].1))?;
            let (_, message) = inbox.messages.remove(index)?;
            if let Message::Far(far) = &message {
                let tells = inbox.tally.count(far.call.bytes());
                inbox.started.retain(|started| started.1 != claim.number);
                self.note_started(claim.from, inbox, tells);
            }
            self.leave_line(inbox, claim);
            Some(message)
        });
        taken.map(Option::flatten)
    }

    /// The call of the claim's message. See `find`.
    pub(super) fn peek(&self, claim: Claim, needed: bool) -> Result<Option<Call>> {
        self.find(claim, needed, |inbox, index| inbox.messages[index].1.call())
    }

    /// Whether `receive` would return without waiting for the sender.
    pub fn has_arrived(&self, claim: Claim, on_host: bool) -> Result<bool> {
        self.check()?;
        let arrived = self.find(claim, true, |inbox, index| {
            match (&mut inbox.messages[index].1, self.far(claim.from)) {
                (Message::Far(message), Some(from)) if on_host => {
                    message.is_under_way(self.line(), from)
                }
                (Message::Near(letter), _) if on_host => Ok(letter.is(FULL)),
                _ => Ok(true),
            }
        });
        arrived?.unwrap_or(Ok(false))
    }

    /// How many elements the claim's message has, if it has been posted.
    pub fn count_of(&self, claim: Claim) -> Result<Option<usize>> {
        self.check()?;
        Ok(self.peek(claim, false)?.map(Call::elements))
    }

    #[cold]
    pub(super) fn awaited(&self, claims: impl Iterator<Item = Claim> + Clone) -> Wait {
        let first = claims.clone().next();
        let what =
            format_args!("for a message with {} from", first.map_or(Tag(0), |claim| claim.tag));
        let wait = Wait::on(what, claims.map(|claim| self.world_rank(claim.from)));
        // Any one of several would do, so none is to blame.
        let Some(claim) = first.filter(|_| wait.ranks.len() == 1) else {
            return Wait::other(wait.text);
        };
        Wait { heard: self.far(claim.from).and_then(|from| self.line().heard_of(from)), ..wait }
    }

    /// Waits until one of the claims has a message, and says which. A sender that has left is an
    /// error if `each` claim will be needed, and otherwise only once all have.
    pub fn wait_for_any(
        &self,
        claims: impl Iterator<Item = Claim> + Clone,
        each: bool,
    ) -> Result<usize> {
        self.check()?;
        let found = std::cell::Cell::new(0);
        let ready = || {
            let (mut gone, mut all_gone) = (None, true);
            for (index, claim) in claims.clone().enumerate() {
                match self.peek(claim, true) {
                    Ok(Some(_)) => {
                        found.set(index);
                        return Ok(true);
                    }
                    Ok(None) => all_gone &= claim.from == self.rank,
                    Err(error) => gone = gone.or(Some(error)),
                }
            }
            gone.filter(|_| each || all_gone).map_or(Ok(false), Err)
        };
        self.wait(ready, || self.awaited(claims.clone())).map(|()| found.get())
    }
}
