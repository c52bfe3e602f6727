//! Making groups from groups.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytemuck::{Pod, Zeroable};

use crate::call::{Call, Operation};
use crate::member::Member;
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
        // A job that spans hosts cannot join.
        self.split(0, 0)
    }

    /// The members that use this rank's GPU.
    pub fn this_gpu(&mut self) -> Result<Self> {
        self.divide(Operation::Split, self.gpu().map(|gpu| Some(gpu.uuid())), 0)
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
        self.divide(Operation::Leaders, self.gpu().map(|gpu| Some(gpu.uuid())), 0)
    }

    fn divide(
        &mut self,
        operation: Operation,
        colour: Result<Option<[u8; 16]>>,
        key: i64,
    ) -> Result<Self> {
        static GROUPS: AtomicU64 = AtomicU64::new(1);
        let gpu = Arc::clone(&self.gpu);
        let Some(Member { seat, .. }) = self.member()? else { return Ok(Self::outside(0, gpu)) };
        seat.enter(Call::new(operation))?;
        let id = GROUPS.fetch_add(1, Relaxed) << 16 | seat.world_rank() as u64;
        let ballot = colour
            .map(|colour| colour.map_or(Ballot::zeroed(), |colour| Ballot { colour, key, id }));
        let ballots: Vec<_> = seat.gather(ballot)?.collect();

        let alike = |rank: usize| {
            let (ballots, own) = (&ballots, ballots[rank]);
            (0..ballots.len()).filter(move |&other| {
                own.id != 0 && ballots[other].id != 0 && ballots[other].colour == own.colour
            })
        };
        let mut ranks: Vec<_> = match operation {
            Operation::Leaders => {
                (0..seat.size()).filter(|&rank| alike(rank).next() == Some(rank)).collect()
            }
            _ => alike(seat.rank()).collect(),
        };
        ranks.sort_by_key(|&rank| ballots[rank].key);
        let id = ranks.first().map_or(u64::MAX, |&first| ballots[first].id);

        // Made before the last round, so that a leader's is there until its guests have it too.
        let leader = alike(seat.rank()).next().map(|leader| seat.board().members[leader]);
        let leader = leader.filter(|leader| {
            operation == Operation::Leaders && seat.process().own_ranks().contains(leader)
        });
        let label = leader.map(|leader| Label { group: id, round: 0, owner: leader as u64 });
        let ledger = label
            .map(|label| seat.process().object(label, || Ok(Ledger::default())))
            .transpose()?;

        let mut group = match take_seat(seat, &ranks, id)? {
            Some(new) => Self::new(new, gpu),
            None => Self::outside(ranks.len(), gpu),
        };
        group.ledger = ledger;
        Ok(group)
    }
}

fn spell(colour: usize) -> [u8; 16] {
    (colour as u128).to_ne_bytes()
}

/// Has the first of `ranks` make their board. Gives a seat at it if this rank is one of them.
fn take_seat(parent: &mut Seat, ranks: &[usize], id: u64) -> Result<Option<Seat>> {
    let members: Box<[usize]> = ranks.iter().map(|&rank| parent.board().members[rank]).collect();
    let place = ranks.iter().position(|&rank| rank == parent.rank());
    let created = (place == Some(0)).then(|| Board::create(ranks.len())).transpose();
    let passed = parent.pass(created, ranks.iter().copied().filter(|_| place.is_some()))?;
    let seat = passed.and_then(|descriptors| {
        let Some(place) = place else { return Ok(None) };
        let memory = descriptors[0].as_ref().expect("the first rank has sent it");
        let mut seat = Seat::new(
            Arc::clone(parent.process()),
            Board::open(Arc::clone(memory), members)?,
            id,
            place,
        );
        (seat.crowded, seat.timeout, seat.switches) =
            (parent.crowded, parent.timeout, parent.switches);
        Ok(Some(seat))
    });
    parent.agree(seat)
}
