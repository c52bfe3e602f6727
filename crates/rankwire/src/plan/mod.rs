//! Collectives as pure data: who moves and reduces which bytes. No I/O and no CUDA.
//!
//! *Senders* have an input and *receivers* an output. A *block* is what one sender has for one
//! receiver. In an *addressed* plan, a sender's input holds a different block for each receiver,
//! in rank order; otherwise all of it goes to each. A receiver *merges* its blocks by laying them
//! end to end or by reducing them. A [`Schedule`] then says which rank does which part.

pub(crate) mod butterfly;
pub(crate) mod cartesian;
pub(crate) mod exchange;
pub(crate) mod frontier;
pub(crate) mod layout;
pub(crate) mod pass;
mod roster;
#[cfg(test)]
mod scale;
mod schedule;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub(crate) use roster::Roster;
pub(crate) use schedule::{Area, Kept, Mover, Place, Point, Schedule, Staging, run};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Merge {
    Concatenate,
    Reduce,
    /// Reduces the blocks of the lower ranks, and the receiver's own if `inclusive`.
    Prefix {
        inclusive: bool,
    },
}

/// The lengths of the blocks, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Blocks<'a> {
    Equal(usize),
    /// By sender, then receiver, for all ranks.
    Table(&'a [usize]),
    /// As that, for blocks that need not lie end to end.
    Placed(&'a [Placement]),
}

/// A block's offset in its sender's input and in its receiver's output.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Placement {
    pub source: usize,
    pub target: usize,
    pub bytes: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Plan<'a> {
    pub ranks: usize,
    pub senders: Range<usize>,
    receivers: Range<usize>,
    /// A rank whose output is its input, and already right.
    satisfied: Option<usize>,
    pub addressed: bool,
    pub merge: Merge,
    pub blocks: Blocks<'a>,
}

/// The inputs of `from` at offset `source`, copied or reduced to an output at offset `target`.
#[derive(Clone, Debug)]
pub(crate) struct Move {
    pub from: Range<usize>,
    pub source: usize,
    pub target: usize,
    pub bytes: usize,
}

impl Plan<'static> {
    #[inline(always)]
    pub fn all_gather(ranks: usize) -> Self {
        Self {
            ranks,
            senders: 0..ranks,
            receivers: 0..ranks,
            satisfied: None,
            addressed: false,
            merge: Merge::Concatenate,
            blocks: Blocks::Equal(0),
        }
    }

    #[inline(always)]
    pub fn gather(ranks: usize, root: usize) -> Self {
        Self { receivers: only(root), ..Self::all_gather(ranks) }
    }

    #[inline(always)]
    pub fn broadcast(ranks: usize, root: usize) -> Self {
        Self { senders: only(root), satisfied: Some(root), ..Self::all_gather(ranks) }
    }

    /// A copy from one input to the outputs of `receivers`, but for one that is `satisfied`.
    pub fn hand_over(
        ranks: usize,
        sender: usize,
        receivers: Range<usize>,
        satisfied: Option<usize>,
    ) -> Self {
        Self { senders: only(sender), receivers, satisfied, ..Self::all_gather(ranks) }
    }

    #[inline(always)]
    pub fn all_to_all(ranks: usize) -> Self {
        Self { addressed: true, ..Self::all_gather(ranks) }
    }

    #[inline(always)]
    pub fn scatter(ranks: usize, root: usize) -> Self {
        Self { senders: only(root), ..Self::all_to_all(ranks) }
    }

    #[inline(always)]
    pub fn all_reduce(ranks: usize) -> Self {
        Self { merge: Merge::Reduce, ..Self::all_gather(ranks) }
    }

    #[inline(always)]
    pub fn reduce(ranks: usize, root: usize) -> Self {
        Self { receivers: only(root), ..Self::all_reduce(ranks) }
    }

    #[inline(always)]
    pub fn reduce_scatter(ranks: usize) -> Self {
        Self { addressed: true, ..Self::all_reduce(ranks) }
    }

    #[inline(always)]
    pub fn scan(ranks: usize, inclusive: bool) -> Self {
        let receivers = usize::from(!inclusive)..ranks;
        Self { receivers, merge: Merge::Prefix { inclusive }, ..Self::all_gather(ranks) }
    }
}

#[inline(always)]
fn only(rank: usize) -> Range<usize> {
    rank..rank.saturating_add(1)
}

impl Plan<'_> {
    #[inline(always)]
    pub fn with<'b>(self, blocks: Blocks<'b>) -> Plan<'b> {
        let Self { ranks, senders, receivers, satisfied, addressed, merge, blocks: _ } = self;
        Plan { ranks, senders, receivers, satisfied, addressed, merge, blocks }
    }

    #[inline(always)]
    pub fn sends(&self, rank: usize) -> bool {
        self.senders.contains(&rank)
    }

    #[inline(always)]
    pub fn receives(&self, rank: usize) -> bool {
        self.receivers.contains(&rank) && self.satisfied != Some(rank)
    }

    #[inline(always)]
    pub fn links(&self, from: usize, to: usize) -> bool {
        self.sends(from) && self.receives(to)
    }

    #[inline(always)]
    pub fn receivers(&self) -> impl Iterator<Item = usize> + Clone {
        self.receivers_among(0..usize::MAX)
    }

    /// The result does not refer to the plan, which can then stay in registers.
    #[inline(always)]
    pub fn receivers_among(&self, ranks: Range<usize>) -> impl Iterator<Item = usize> + Clone {
        let (Range { start, end }, satisfied) = (self.receivers.clone(), self.satisfied);
        (start.max(ranks.start)..end.min(ranks.end)).filter(move |&rank| satisfied != Some(rank))
    }

    /// The receivers that need a sender's input.
    #[inline(always)]
    pub fn readers_of(&self, from: usize) -> impl Iterator<Item = usize> {
        let first = match self.merge {
            Merge::Prefix { inclusive } => from + usize::from(!inclusive),
            _ => 0,
        };
        self.receivers().filter(move |&to| to >= first)
    }

    /// Whether any rank but `from` may need its input.
    #[inline(always)]
    pub fn is_read_by_others(&self, from: usize) -> bool {
        self.sends(from) && self.receivers != only(from)
    }

    #[inline(always)]
    pub fn reduces(&self) -> bool {
        self.merge != Merge::Concatenate
    }

    #[inline(always)]
    pub fn is_broadcast(&self) -> bool {
        self.satisfied.is_some()
    }

    /// Its one sender or one receiver, if it has several ranks.
    #[inline(always)]
    pub fn root(&self) -> Option<usize> {
        let mut sides = [&self.senders, &self.receivers].into_iter();
        sides
            .find(|side| side.len() == 1 && !matches!(self.merge, Merge::Prefix { .. }))
            .map(|side| side.start)
    }

    /// How many blocks an input holds.
    #[inline(always)]
    pub fn input_blocks(&self) -> usize {
        if self.addressed { self.ranks } else { 1 }
    }

    /// How many blocks an output holds.
    #[inline(always)]
    pub fn output_blocks(&self) -> usize {
        if self.reduces() { 1 } else { self.senders.len() }
    }

    /// Whether all receivers get the same bytes.
    #[inline(always)]
    pub fn is_common(&self) -> bool {
        !self.addressed && !matches!(self.merge, Merge::Prefix { .. })
    }

    /// Whether the plan is one move, which any number of ranks can share.
    #[inline(always)]
    pub fn is_divisible(&self) -> bool {
        self.is_common() && self.output_blocks() == 1 && !self.varies()
    }

    #[inline(always)]
    pub fn varies(&self) -> bool {
        !matches!(self.blocks, Blocks::Equal(_))
    }

    #[inline(always)]
    pub fn longest_block(&self) -> usize {
        match self.blocks {
            Blocks::Equal(bytes) => bytes,
            Blocks::Table(table) => table.iter().copied().max().unwrap_or(0),
            Blocks::Placed(table) => table.iter().map(|block| block.bytes).max().unwrap_or(0),
        }
    }

    /// The part of `from`'s input that goes to `to`.
    #[inline(always)]
    pub fn block(&self, from: usize, to: usize) -> Range<usize> {
        let before = if self.addressed { to } else { 0 };
        let (start, bytes) = match self.blocks {
            Blocks::Equal(bytes) => (before * bytes, bytes),
            Blocks::Table(table) => {
                let row = &table[from * self.ranks..];
                (row[..before].iter().sum(), row[to])
            }
            Blocks::Placed(table) => {
                let Placement { source, bytes, .. } = table[from * self.ranks + to];
                (source, bytes)
            }
        };
        start..start + bytes
    }

    /// What fills the output of `to`, which must be a receiver.
    #[inline(always)]
    pub fn moves_into(&self, to: usize) -> impl Iterator<Item = Move> {
        let mut filled = 0;
        (0..self.output_blocks()).map(
            #[inline(always)]
            move |index| {
                let from = match self.merge {
                    Merge::Concatenate => only(self.senders.start + index),
                    Merge::Reduce => self.senders.clone(),
                    Merge::Prefix { inclusive } => 0..to + usize::from(inclusive),
                };
                let block = self.block(from.start, to);
                let target = match self.blocks {
                    Blocks::Placed(table) => table[from.start * self.ranks + to].target,
                    _ => filled,
                };
                filled += block.len();
                Move { from, source: block.start, target, bytes: block.len() }
            },
        )
    }
}
