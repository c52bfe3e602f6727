//! Making groups from groups.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHashSet;

use crate::call::{Call, Operation};
use crate::membership::Label;
use crate::memory::Ledger;
use crate::sync::{Board, Seat};
use crate::{Group, Result};

/// What each rank brings to a split.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Ballot {
    colour: [u8; 16],
    key: i64,
    /// The new group's identity if this rank comes first in it, or 0 if it joins none.
    id: u64,
}

impl Group {
    /// Splits the group: ranks with the same `colour` form a new one, ordered by `key` and then by
    /// their rank here. A rank with no colour gets an empty group that it is outside.
    ///
    /// Groups are independent, and different threads can use them at once.
    pub fn split(&mut self, colour: impl Into<Option<usize>>, key: i64) -> Result<Self> {
        self.divide(Operation::Split, Ok(colour.into().map(spell)), key)
    }

    /// The members on this rank's host.
    pub fn this_host(&mut self) -> Result<Self> {
        let host = self.host()?;
        self.split(host, 0)
    }

    /// The members that use this rank's GPU.
    pub fn this_gpu(&mut self) -> Result<Self> {
        let colour = self.colour_of_gpu();
        self.divide(Operation::Split, colour, 0)
    }

    fn host(&mut self) -> Result<usize> {
        Ok(self.member()?.map_or(0, |member| member.seat.roster.host_of(member.seat.group_rank)))
    }

    /// Pretend hosts share their GPUs.
    fn colour_of_gpu(&mut self) -> Result<Option<[u8; 16]>> {
        Ok(Some((u128::from_ne_bytes(self.gpu()?.uuid()) ^ self.host()? as u128).to_ne_bytes()))
    }

    /// A group of this rank alone.
    pub fn alone(&mut self) -> Result<Self> {
        self.split(self.rank(), 0)
    }

    /// The group of the first rank of each `colour`, its *leader*. The other ranks get the same
    /// group from outside, so that all can run the same code.
    pub fn leaders(&mut self, colour: usize) -> Result<Self> {
        self.divide(Operation::Leaders, Ok(Some(spell(colour))), 0)
    }

    /// The [leaders](Self::leaders) of the GPUs: one rank on each.
    pub fn gpu_leaders(&mut self) -> Result<Self> {
        let colour = self.colour_of_gpu();
        self.divide(Operation::Leaders, colour, 0)
    }

    /// After a failure, the group of the members that are left, in their old order. Each of them must
    /// call this or drop the group, and [`world_ranks`](Self::world_ranks) says who did.
    ///
    /// The old group stops for good, and calls that others are still making on it fail. A call that
    /// failed on one rank may have succeeded on another, so agree on where to go on from. Drop
    /// other groups first, or a rank that waits for this one there never gets here.
    ///
    /// The group must be on one host.
    pub fn shrink(&mut self) -> Result<Self> {
        let gpu = Arc::clone(&self.gpu);
        let Some(member) = &mut self.member()? else { return Ok(Self::outside(0, gpu)) };
        member.seat.begin_span(Call::new(Operation::Shrink));
        Ok(Self::new(member.seat.shrink()?, gpu))
    }

    fn divide(
        &mut self,
        operation: Operation,
        colour: Result<Option<[u8; 16]>>,
        key: i64,
    ) -> Result<Self> {
        let gpu = Arc::clone(&self.gpu);
        let Some(member) = &mut self.member()? else { return Ok(Self::outside(0, gpu)) };
        member.seat.enter(Call::new(operation))?;
        let id = Seat::draw_group(member.seat.world_rank());
        let ballot = colour
            .map(|colour| colour.map_or(Ballot::zeroed(), |colour| Ballot { colour, key, id }));
        let (ballots, own) = (member.gather(ballot)?, member.rank());

        let voters =
            (0..ballots.len()).filter(|&rank| ballots[rank].id != 0 && ballots[own].id != 0);
        let mut alike = voters.clone().filter(|&rank| ballots[rank].colour == ballots[own].colour);
        let mut seen = FxHashSet::default();
        let mut ranks: Vec<_> = match operation {
            Operation::Leaders => {
                voters.filter(|&rank| seen.insert(ballots[rank].colour)).collect()
            }
            _ => alike.clone().collect(),
        };
        ranks.sort_by_key(|&rank| ballots[rank].key);
        let id = ranks.first().map_or(u64::MAX, |&first| ballots[first].id);

        // Made before the last round, so that a leader's is there until its guests have it too.
        let (leader, seat) =
            (alike.next().map(|leader| member.world_rank(leader)), &mut member.seat);
        let leader = leader.filter(|leader| {
            operation == Operation::Leaders && seat.process().own_ranks().contains(leader)
        });
        let label = leader.map(|leader| Label { group: id, round: 0, owner: leader as u64 });
        let ledger = label
            .map(|label| seat.process().object(label, || Ok(Ledger::default())))
            .transpose()?;

        let new = take_seat(seat, &ranks, id);
        let mut group = match member.conclude(new)? {
            Some(new) => Self::new(new, gpu),
            None => Self::outside(ranks.len(), gpu),
        };
        (group.ledger, group.allocations) = (ledger, member.seat.process().settings.count_from);
        Ok(group)
    }
}

fn spell(colour: usize) -> [u8; 16] {
    (colour as u128).to_ne_bytes()
}

/// Has the first of `ranks` on each host make a board. Gives a seat at it if this rank is one of them.
fn take_seat(parent: &mut Seat, ranks: &[usize], id: u64) -> Result<Option<Seat>> {
    let (roster, own) = (Arc::clone(&parent.roster), parent.group_rank);
    let rank = ranks.iter().position(|&rank| rank == own);
    let near: Vec<_> =
        ranks.iter().filter_map(|&peer| rank.and(roster.place_near(own, peer))).collect();
    let created =
        (near.first() == Some(&parent.rank())).then(|| Board::create(near.len())).transpose();
    let seat = parent.pass(created, near.into_iter())?.and_then(|descriptors| {
        let memory =
            descriptors.first().map(|sent| sent.clone().expect("the first rank has sent it"));
        memory.map(|memory| parent.in_part(memory, id, ranks)).transpose()
    });
    parent.agree(seat)
}
