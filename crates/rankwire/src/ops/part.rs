//! Making a group with no call from the ranks that stay outside. Its members settle it by messages.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::fd::AsFd;
use std::sync::Arc;

use bytemuck::Pod;

use crate::data::Sealed;
use crate::error::Report;
use crate::mail::{Claim, Mail, Parcel, Tag};
use crate::membership::Label;
use crate::sync::{Board, Seat};
use crate::{Data, Error, Group, Result, Stream};

impl Group {
    /// The group of these `ranks`, in this order. Only they call it, with the same list, and it does
    /// not count among this group's collectives. Calls that threads make at once need a `tag` each.
    pub fn part(&self, ranks: &[usize], tag: u32) -> Result<Self> {
        let (mail, mut sorted) = (self.mail()?, ranks.to_vec());
        sorted.sort_unstable();
        sorted.last().map(|&last| mail.find_peer("ranks", last)).transpose()?;
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::invalid("ranks", format_args!("has {} twice", pair[0])));
        }
        let Some(rank) = ranks.iter().position(|&rank| rank == self.rank()) else {
            return Err(Error::invalid("ranks", format_args!("lacks this rank, {}", self.rank())));
        };
        let founders = Founders { mail, ranks, rank, tag: Tag(1 << 62 | u64::from(tag)) };
        Ok(Self::new(founders.take_seat()?, Arc::clone(&self.gpu)))
    }
}

struct Founders<'a> {
    mail: &'a Mail,
    ranks: &'a [usize],
    /// This one's number among them.
    rank: usize,
    tag: Tag,
}

impl Founders<'_> {
    fn take_seat(&self) -> Result<Seat> {
        let (process, roster) = (&self.mail.process, Arc::new(self.mail.roster.part(self.ranks)));
        let (own, near) = (roster.world_rank(self.rank), roster.around(self.rank));
        let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one(self.ranks);
        let [group, first_digest] = self.spread([Seat::draw_group(own), digest])?;
        let label = Label { group, round: 0, owner: roster.world_rank(near[0]) as u64 };
        let takers = Vec::from_iter(near.iter().map(|&rank| roster.world_rank(rank)));
        let sent = self.agree(match () {
            () if digest != first_digest => {
                Err(Error::invalid("ranks", "is not the list that the first of them has"))
            }
            () if near[0] != self.rank => Ok(()),
            () => Board::create(near.len())
                .and_then(|memory| process.send(label, memory.as_fd(), &takers)),
        });
        // Also after a failure, or the descriptor would stay with the process.
        let memory = process.take(label);
        sent?;
        let seat = memory.and_then(|memory| {
            let memory = memory.expect("it was sent before the ranks agreed");
            Seat::new(Arc::clone(process), memory, group, roster, self.rank)
        });
        self.agree(seat).map(|mut seat| {
            self.mail.pass_on(&mut seat);
            seat
        })
    }

    fn send<T: Pod>(&self, value: T, to: usize) -> Result<()> {
        let (to, data) = (self.mail.find_peer("ranks", to)?, [value]);
        let parcel = Parcel::whole(data.element(), data.region());
        self.mail.send(to, self.tag, &parcel, Stream::NONE, None)
    }

    fn receive<T: Pod>(&self, from: usize) -> Result<T> {
        let claim = Claim::last(self.mail.find_peer("ranks", from)?, self.tag);
        let mut data = [T::zeroed()];
        let parcel = Parcel::whole(data.element(), data.region_mut());
        self.mail.receive(claim, &parcel, Stream::NONE, None).map(|()| data[0])
    }

    /// The first rank's `value`.
    fn spread<T: Pod>(&self, value: T) -> Result<T> {
        if self.rank > 0 {
            return self.receive(self.ranks[0]);
        }
        // A rank that has gone is found out in the next step, which tells the others.
        self.ranks[1..].iter().for_each(|&to| drop(self.send(value, to)));
        Ok(value)
    }

    /// Succeeds on all or on none.
    fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        const FINE: [u8; Report::BYTES] = [u8::MAX; Report::BYTES];
        let own = self.mail.roster.world_rank(self.mail.group_rank);
        let report = |error: &Error| {
            let (mut report, encoded) = (FINE, Report::new(own, error).encode());
            report[..encoded.len()].copy_from_slice(&encoded);
            report
        };
        let mut verdict =
            outcome.as_ref().err().map_or(FINE, |error| report(&error.as_refusal_by(own)));
        if self.rank > 0 {
            self.send(verdict, self.ranks[0])?;
        }
        for &from in self.ranks[1..].iter().filter(|_| self.rank == 0) {
            let heard = self.receive(from).unwrap_or_else(|error| report(&error));
            verdict = if verdict == FINE { heard } else { verdict };
        }
        match self.spread(verdict)? {
            FINE => outcome,
            verdict => outcome.and(Err(Report::decode(own, &verdict))),
        }
    }
}
