//! Forming a new group from the ranks that are left after a failure.
//!
//! Each survivor *volunteers* on the old board. Once every rank has or is gone, all know the same
//! volunteers. The first of those that is still there makes the new board. One that goes before it
//! has a seat there is marked as departed, and the others shrink that group in turn.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::protocol::Step;
use super::{Board, Seat, Wait};
use crate::membership::Label;
use crate::{Error, MAX_WORLD_RANKS, Result};

/// No call has a round of this number.
const ROUND: u64 = u64::MAX - 1;

impl Seat {
    /// Collective among the ranks that are left. Stops the old group.
    pub fn shrink(&mut self) -> Result<Self> {
        let (board, rank) = (Arc::clone(self.board()), self.rank());
        let refuse = |problem| Err(Error::invalid("group", problem));
        let cause = match self.check() {
            Err(Error::Forked) => return Err(Error::Forked),
            _ if self.line.is_some() => {
                return refuse("spans hosts, and only a group on one host can be shrunk");
            }
            _ if board.presence(rank).has_taken(Step::Volunteered).is_some() => {
                return refuse("has been shrunk already");
            }
            Err(cause) => cause,
            Ok(()) => Error::Failed { rank: self.world_rank(), reason: "it called shrink".into() },
        };
        board.stop(rank, &self.poisoned(cause));
        match self.succeed().inspect_err(|_| board.depart(rank, false))? {
            (seat, true) => Ok(seat),
            (mut seat, false) => seat.shrink(),
        }
    }

    /// Also says whether all volunteers have a seat.
    fn succeed(&self) -> Result<(Self, bool)> {
        let volunteers = self.call_the_roll(Step::Volunteered, &Vec::from_iter(0..self.size()))?;
        let found = self.find_board(&volunteers);
        // A rank that went before it had finished may have sent one too.
        let label = |founder| self.label(ROUND, founder);
        let taken = Vec::from_iter(volunteers.iter().map(|&rank| self.process().take(label(rank))));
        let group = found?;
        let sent_by_founder = |&index: &usize| {
            let Label { owner, .. } = label(volunteers[index]);
            owner == group % MAX_WORLD_RANKS as u64
        };
        let founder = (0..volunteers.len()).find(sent_by_founder).expect("it is one of them");
        let memory = taken[founder].clone()?.expect("it was sent before it was announced");
        let seat = self.in_part(memory, group, &volunteers)?;
        let seated = self.call_the_roll(Step::Seated, &volunteers)?;
        for place in (0..volunteers.len()).filter(|&place| !seated.contains(&volunteers[place])) {
            seat.board().depart(place, false);
        }
        Ok((seat, seated.len() == volunteers.len()))
    }

    /// Takes `step`, and gives those of the `ranks` that do.
    fn call_the_roll(&self, step: Step, ranks: &[usize]) -> Result<Vec<usize>> {
        let (board, ranks) = (self.board(), ranks.iter().copied());
        board.presence(self.rank()).take(step);
        board.wake_sleepers();
        let answer = |rank| board.presence(rank).has_taken(step);
        let late = || ranks.clone().filter(|&rank| answer(rank).is_none());
        let waiting = || Wait::on("in shrink() for", late().map(|rank| board.members[rank]));
        self.waiter().past_faults().until(true, || Ok(late().next().is_none()), waiting)?;
        Ok(ranks.clone().filter(|&rank| answer(rank) == Some(true)).collect())
    }

    /// Gives the new group's identity, once its founder has sent its memory.
    fn find_board(&self, volunteers: &[usize]) -> Result<u64> {
        let board = self.board();
        let founder = || volunteers.iter().copied().find(|&rank| !board.presence(rank).is_gone());
        let ready = || Ok(founder() == Some(self.rank()) || board.successor().is_some());
        let waiting = || Wait::on("in shrink() for", founder().map(|rank| board.members[rank]));
        self.waiter().past_faults().until(true, ready, waiting)?;
        if let Some(group) = board.successor() {
            return Ok(group);
        }
        let (memory, group) =
            (Board::create(volunteers.len())?, Self::draw_group(self.world_rank()));
        let takers = Vec::from_iter(volunteers.iter().map(|&rank| board.members[rank]));
        self.process().send(self.label(ROUND, self.rank()), memory.as_fd(), &takers)?;
        board.announce_successor(group);
        Ok(group)
    }
}
