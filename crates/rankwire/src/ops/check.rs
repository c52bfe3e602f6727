//! From a collective's arguments to its fingerprint and its task, or to what is wrong with them.
//!
//! The checks fold down to a few instructions only while no pointer into the collective is stored, or
//! chosen at run time. So they copy its fields first.

use std::slice::from_ref;

use super::{Collective, Root};
use crate::call::{Call, Operation};
use crate::data::Region;
use crate::element::Element;
use crate::plan::{Blocks, Plan};
use crate::task::Task;
use crate::{Error, Memory, Reduction, Result};

/// A reduction is cut between elements, so one from every rank must fit in a stage.
const LARGEST_REDUCED_ELEMENT: usize = 256;

impl Collective<'_> {
    #[inline(always)]
    fn root(&self) -> usize {
        match self.root {
            Some(Root::Rank(root)) => root,
            _ => 0,
        }
    }

    /// The plan, before its lengths are known.
    #[inline(always)]
    pub(super) fn pattern(&self, ranks: usize) -> Plan<'static> {
        use Operation::*;
        match self.operation {
            Broadcast | BroadcastValue | BroadcastArrays => Plan::broadcast(ranks, self.root()),
            AllReduce | AllReduceArrays => Plan::all_reduce(ranks),
            Reduce => Plan::reduce(ranks, self.root()),
            ReduceScatter => Plan::reduce_scatter(ranks),
            Scan => Plan::scan(ranks, true),
            ExclusiveScan => Plan::scan(ranks, false),
            Gather | GatherVarying => Plan::gather(ranks, self.root()),
            Scatter | ScatterVarying => Plan::scatter(ranks, self.root()),
            AllToAll | AllToAllVarying | AllToAllValues | Migrate => Plan::all_to_all(ranks),
            AllGather | AllGatherVarying | AllGatherValue | Barrier => Plan::all_gather(ranks),
            _ => unreachable!("only collectives have plans"),
        }
    }

    #[inline(always)]
    pub(super) fn varies(&self) -> bool {
        self.send_counts.is_some() || self.receive_counts.is_some()
    }

    /// Whether it needs no round of its own to find counts or a root.
    #[inline(always)]
    pub(super) fn is_simple(&self) -> bool {
        !self.varies() && !matches!(self.root, Some(Root::Me(_)))
    }

    /// The elements in a block, from the argument that every rank has a use for.
    #[inline(always)]
    fn count(&self, pattern: &Plan) -> usize {
        match (pattern.addressed, pattern.output_blocks()) {
            (false, _) => self.input.len,
            (true, 1) => self.output.len,
            (true, _) => self.input.len / pattern.ranks,
        }
    }

    #[inline(always)]
    pub(super) fn memory(&self) -> Memory {
        if self.input.memory() == Memory::Gpu { Memory::Gpu } else { self.output.memory() }
    }

    /// The fingerprint, but for the count.
    #[inline(always)]
    pub(super) fn uncounted_call(&self) -> Call {
        let mut call = Call::new(self.operation).of(self.element).memory(self.memory());
        if let Some(reducer) = &self.reducer {
            call = call.reduction(reducer.builtin);
        }
        if self.root.is_some() { call.root(self.root()) } else { call }
    }

    #[inline(always)]
    pub(super) fn call(&self, ranks: usize) -> Call {
        self.uncounted_call().count(self.count(&self.pattern(ranks)))
    }

    /// The task of a collective whose blocks are all of one length.
    pub(crate) fn task(&self, rank: usize, ranks: usize) -> Result<Task<'_>> {
        self.check_equal(rank, ranks).map(|()| self.unchecked_task(ranks))
    }

    #[inline(always)]
    pub(super) fn unchecked_task(&self, ranks: usize) -> Task<'_> {
        let pattern = self.pattern(ranks);
        let bytes = self.count(&pattern) * self.element.size;
        self.task_of(pattern.with(Blocks::Equal(bytes)))
    }

    #[inline(always)]
    pub(super) fn check_equal(&self, rank: usize, ranks: usize) -> Result<()> {
        let pattern = self.pattern(ranks);
        self.check(rank, &pattern)?;
        let count = self.count(&pattern);
        if pattern.sends(rank) {
            check_length("input", self.input.len, pattern.input_blocks(), count)?;
        }
        if pattern.receives(rank) {
            check_length("output", self.output.len, pattern.output_blocks(), count)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn task_of<'a>(&'a self, plan: Plan<'a>) -> Task<'a> {
        let (inputs, outputs) = (from_ref(&self.input), from_ref(&self.output));
        Task { plan, inputs, outputs, element: self.element, reducer: self.reducer }
    }

    /// All but the lengths.
    #[inline(always)]
    pub(super) fn check(&self, rank: usize, pattern: &Plan) -> Result<()> {
        if self.root() >= pattern.ranks {
            return Err(Error::no_such_rank("root", self.root(), pattern.ranks));
        }
        if let Some(reducer) = &self.reducer {
            match reducer.builtin {
                Some(reduction) if !reducer.applies() => {
                    return Err(does_not_apply(reduction, self.element));
                }
                None if self.memory() == Memory::Gpu => {
                    return Err(Error::invalid(
                        "reduction",
                        "is a closure, which cannot run on GPU memory",
                    ));
                }
                None if !(1..=LARGEST_REDUCED_ELEMENT).contains(&self.element.size) => {
                    return Err(Error::invalid(
                        "reduction",
                        format_args!("needs elements of 1 to {LARGEST_REDUCED_ELEMENT} bytes"),
                    ));
                }
                _ => {}
            }
        }
        self.input.check()?;
        self.output.check()?;
        if let Some(element) = self.unchecked {
            element.check("output", self.element)?;
        }
        if self.memory() == Memory::Gpu {
            self.check_on_gpu(rank, pattern)?;
        }
        if self.may_overlap() { self.check_apart(rank, pattern) } else { Ok(()) }
    }

    /// Borrowing keeps typed host memory apart.
    #[inline(always)]
    pub(super) fn may_overlap(&self) -> bool {
        self.unchecked.is_some() || self.memory() == Memory::Gpu
    }

    #[inline(always)]
    fn check_on_gpu(&self, rank: usize, pattern: &Plan) -> Result<()> {
        let on_host = |region: Region| region.len > 0 && region.memory() == Memory::Host;
        let argument = match () {
            () if pattern.sends(rank) && on_host(self.input) => "input",
            () if pattern.receives(rank) && on_host(self.output) => "output",
            () => return Ok(()),
        };
        Err(Error::invalid(argument, "is in host memory, but the other argument is in GPU memory"))
    }

    #[inline(always)]
    fn check_apart(&self, rank: usize, pattern: &Plan) -> Result<()> {
        let in_place =
            pattern.is_divisible() && !self.varies() && self.input.start == self.output.start;
        if !in_place
            && pattern.sends(rank)
            && pattern.receives(rank)
            && self.input.overlaps(self.element, &self.output, self.element)
            && !self.keeps_own_block(rank, pattern)
        {
            return Err(Error::invalid("output", "overlaps `input`"));
        }
        Ok(())
    }

    /// Whether it is a gather or a scatter whose shorter array is this rank's block of the longer.
    #[inline(always)]
    fn keeps_own_block(&self, rank: usize, pattern: &Plan) -> bool {
        let Self { input, output, send_counts, receive_counts, .. } = *self;
        let (block, whole, counts) = match (pattern.input_blocks(), pattern.output_blocks()) {
            _ if pattern.reduces() => return false,
            (1, _) => (input, output, receive_counts),
            (_, 1) => (output, input, send_counts),
            _ => return false,
        };
        let before = counts.map_or(rank.saturating_mul(block.len), |counts| {
            counts.iter().take(rank).fold(0, |sum, &count| count.saturating_add(sum))
        });
        let offset = (block.start as usize).checked_sub(whole.start as usize);
        offset == Some(before.saturating_mul(self.element.size))
    }
}

#[cold]
fn does_not_apply(reduction: Reduction, element: Element) -> Error {
    Error::invalid("reduction", format_args!("is {reduction:?}, which does not apply to {element}"))
}

#[inline(always)]
fn check_length(argument: &'static str, len: usize, blocks: usize, count: usize) -> Result<()> {
    #[cold]
    fn wrong(argument: &'static str, len: usize, blocks: usize, count: usize) -> Error {
        let each = if blocks == 1 { "" } else { " for each rank" };
        Error::invalid(
            argument,
            format_args!(
                "has {len} elements, but needs {}: {count}{each}",
                blocks as u128 * count as u128
            ),
        )
    }
    if blocks.checked_mul(count) == Some(len) {
        Ok(())
    } else {
        Err(wrong(argument, len, blocks, count))
    }
}
