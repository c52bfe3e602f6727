//! Runs a call through rankwire. A side that is not one array in the call's memory is staged.

use rankwire::Gpu;
use rankwire::Reduction::Sum;
use rankwire::bindings::{AnyReduction, Custom, Element};

use crate::call::Call;
use crate::call::Operation::*;
use crate::communicator::Member;
use crate::datatype::{BYTE, Datatype};
use crate::forms::{Arrays, Failure};
use crate::mpi::Handle;
use crate::side::{Blocks, Footprint, Side};
use crate::staging::{self, Direction, KEPT_BYTES, Stage};

/// Above this length, MPI is faster on scattered host data, which it does not copy end to end first.
const SCATTERED_BYTES: usize = 32 << 10;

#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    call: Call<'a>,
    comm: Handle,
    sent: Footprint,
    received: Footprint,
    /// Where rankwire works on it. At first, that is the GPU which holds all of this rank's data.
    pub gpu: Option<Gpu>,
    /// Copies are of bytes, as the ranks have compared their types already.
    pub is_bytewise: bool,
}

impl<'a> Transfer<'a> {
    #[inline(always)]
    pub fn new(call: Call<'a>, comm: Handle, member: &mut Member) -> Self {
        let sent = Footprint::of(call.send, Footprint::NOTHING);
        let received = Footprint::of(call.receive, sent);
        let gpu = match (sent.bytes, received.bytes) {
            (0, 0) => sent.gpu.or(received.gpu),
            (0, _) => received.gpu,
            (_, 0) => sent.gpu,
            _ if sent.gpu == received.gpu => sent.gpu,
            _ => None,
        };
        let gpu = gpu.filter(|&gpu| member.takes(gpu));
        Self { call, comm, sent, received, gpu, is_bytewise: false }
    }

    #[inline(always)]
    fn datatype(&self) -> &'a Datatype {
        match (self.call.send, self.call.receive) {
            (Some(side), _) | (_, Some(side)) => side.datatype,
            _ => unreachable!("only a barrier has no side"),
        }
    }

    /// Whether rankwire gives MPI's result on this rank, and is not known to be slower.
    pub fn is_possible(&self) -> bool {
        let Self { sent, received, .. } = *self;
        let can_stage = |side: Option<Side>, at: Footprint| match () {
            () if at.is_whole => !at.start.is_null() || at.bytes == 0,
            () if at.gpu.is_some() => at.has_whole_blocks,
            // Under `MPI_BOTTOM`, the parts of a type may be in different kinds of memory.
            () => at.bytes <= SCATTERED_BYTES && side.is_some_and(|side| !side.base.is_null()),
        };
        // A program that works in place may have no room for a copy.
        let is_too_long = self.overwrites_input() && self.gpu.is_none() && self.room() > KEPT_BYTES;
        let datatype = self.datatype();
        let is_on_host = sent.gpu.or(received.gpu).is_none();
        let can_reduce = self.call.op.is_none_or(|op| match op.number {
            // A pair with padding is whole only if it is alone.
            Some(_) if op.located(datatype).is_some() => is_on_host && sent.is_whole,
            Some(_) => op.builtin(datatype).is_some(),
            None => {
                let is_array = datatype.is_gapless(2) && datatype.start == 0;
                is_array && (1..=256).contains(&datatype.size) && is_on_host
            }
        });
        can_reduce
            && !is_too_long
            && can_stage(self.call.send, sent)
            && can_stage(self.call.receive, received)
    }

    /// Whether rankwire's own check of the call is as strict as MPI's rules.
    #[inline(always)]
    pub fn is_self_evident(&self) -> bool {
        let is_alike = match (self.call.send, self.call.receive) {
            (Some(send), Some(receive)) => {
                std::ptr::eq(send.datatype, receive.datatype)
                    || send.datatype.unit == receive.datatype.unit
            }
            _ => true,
        };
        is_alike && !self.call.is_uneven_reduction()
    }

    #[inline(always)]
    fn is_staged(&self, side: Footprint) -> bool {
        side.bytes > 0 && (!side.is_whole || side.gpu != self.gpu)
    }

    /// Whether rankwire cannot write the result where it belongs.
    #[inline(always)]
    fn overwrites_input(&self) -> bool {
        self.call.is_uneven_reduction()
            || self.call.in_place
                && matches!(
                    self.call.operation,
                    Reduce_scatter | Reduce_scatter_block | Alltoall | Alltoallv
                )
    }

    /// The bytes of rankwire's output.
    fn room(&self) -> usize {
        if self.call.is_uneven_reduction() { self.sent.bytes } else { self.received.bytes }
    }

    /// rankwire's element, and how many of those one of MPI's is.
    #[inline(always)]
    fn element(&self, datatype: &'a Datatype) -> (&'a Element, usize) {
        match self.call.op {
            Some(op) if op.number.is_some() => {
                (op.located(datatype).unwrap_or(&datatype.number), 1)
            }
            Some(_) => (&datatype.whole, 1),
            None if self.is_bytewise => (&BYTE, datatype.size),
            None => (&datatype.unit, datatype.units),
        }
    }

    /// Tries a call that needs no staging and no reduction of the user's. None if it is another.
    ///
    /// # Safety
    /// The program must have kept MPI's rules for the call's memory and handles.
    #[inline(always)]
    pub unsafe fn run_plain(self, member: &mut Member) -> Option<Result<(), Failure>> {
        let reduction = match self.call.op {
            Some(op) => op.builtin(self.datatype())?,
            None => Sum,
        };
        if self.is_staged(self.sent)
            || self.is_staged(self.received)
            || self.overwrites_input()
            || !self.is_self_evident()
        {
            return None;
        }
        let arrays = [self.sent.start, self.received.start];
        // SAFETY: both sides are whole and in this memory, and the caller vouches for them.
        Some(unsafe { self.run_on(member, arrays, AnyReduction::Builtin(reduction)) })
    }

    /// Collective, unless it fails as `Unprepared`.
    ///
    /// # Safety
    /// As for `run_plain`. It must be possible, and self-evident unless the ranks have compared their calls.
    pub unsafe fn run(&self, member: &mut Member) -> Result<(), Failure> {
        let (Self { call, sent, received, gpu, comm, .. }, datatype) = (*self, self.datatype());
        // A scatter in place leaves the root's block as it is. Its memory may be read-only.
        let keeps_own = call.in_place && matches!(call.operation, Scatter | Scatterv);
        let stages_output = self.is_staged(received)
            || self.overwrites_input()
            || keeps_own && self.is_staged(sent);
        let [mut input, mut output] = [sent.start, received.start];
        if let Some(side) = call.send.filter(|_| self.is_staged(sent)) {
            input = member.stages[0].room(sent.bytes, gpu)?;
            // SAFETY: the caller vouches for the side, and `is_possible` for its length and memory.
            unsafe { staging::copy(Direction::Pack, (side, sent), input, comm) }?;
        }
        if stages_output {
            output = member.stages[1].room(self.room(), gpu)?;
        }

        let merge = |total: &mut [u8], next: &mut [u8]| {
            // SAFETY: the caller vouches for the operation, and `is_possible` for the type.
            call.op.is_some_and(|op| unsafe { op.merge(datatype, total, next) })
        };
        let (custom, builtin) = (Custom::new(&merge), call.op.and_then(|op| op.builtin(datatype)));
        let reduction = builtin.map_or(AnyReduction::Custom(&custom), AnyReduction::Builtin);
        // SAFETY: each is a stage with room for its side, or a whole side in this memory.
        unsafe { self.run_on(member, [input, output], reduction)? };

        if let Some(side) = call.receive.filter(|_| stages_output && !keeps_own) {
            let all = call.send.filter(|_| call.is_uneven_reduction());
            let own = output
                .wrapping_add(all.map_or(0, |all| all.elements_before(call.rank)) * datatype.size);
            // SAFETY: as for the input. The stage holds the side from there on.
            unsafe { staging::copy(Direction::Unpack, (side, received), own, comm) }
                .map_err(|error| Failure::Unfinished(error.into()))?;
        }
        member.stages.iter_mut().for_each(Stage::trim);
        Ok(())
    }

    /// A side's length in rankwire's elements. If it has a list of `counts`, this converts those too.
    #[inline(always)]
    fn measure(&self, side: Option<Side<'a>>, footprint: Footprint, counts: &mut [usize]) -> usize {
        let Some(side) = side else { return 0 };
        let units = self.element(side.datatype).1;
        if let Blocks::Listed(_, Some(_)) = side.blocks {
            for (rank, count) in counts.iter_mut().enumerate() {
                *count = side.count(rank) * units;
            }
        }
        footprint.count * units
    }

    /// # Safety
    /// The input and the output must be arrays in this memory, long enough for their sides.
    #[inline(always)]
    unsafe fn run_on(
        &self,
        member: &mut Member,
        [input, output]: [*mut u8; 2],
        reduction: AnyReduction<'a>,
    ) -> Result<(), Failure> {
        let (call, [sends, receives]) = (self.call, &mut member.counts);
        let input = (input, self.measure(call.send, self.sent, sends));
        let output = (output, self.measure(call.receive, self.received, receives));
        let (operation, output) = match call.operation {
            Bcast if call.send.is_some() => (Bcast, input),
            _ if call.is_uneven_reduction() => (Allreduce, (output.0, input.1)),
            operation => (operation, output),
        };
        let (element, root) = (self.element(self.datatype()).0, call.root.unwrap_or(0));
        // SAFETY: the caller vouches for both.
        unsafe {
            Arrays { input, output, element, gpu: self.gpu, reduction, root }.run(operation, member)
        }
    }
}
