//! Runs a call through rankwire. A side that is not one array in the call's memory is staged.

use rankwire::Reduction::Sum;
use rankwire::bindings::{AnyReduction, Custom, Description, Element, Form, RawArray};
use rankwire::{Error, Gpu, Result, Stream};

use crate::call::Call;
use crate::call::Operation::*;
use crate::communicator::Member;
use crate::datatype::{BYTE, Datatype};
use crate::mpi::Handle;
use crate::side::{Blocks, Footprint, Side};
use crate::staging::{self, Direction, KEPT_BYTES, Stage};

/// Above this length, MPI is faster on scattered host data, which it does not copy end to end first.
const SCATTERED_BYTES: usize = 32 << 10;

/// How far a transfer that failed had come.
pub enum Failure {
    /// The other ranks know nothing of it.
    Unprepared(Error),
    /// It failed on all ranks, and nothing has been written unless the group has stopped.
    Refused,
    /// The others may have their results.
    Unfinished(Error),
}

#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    pub call: Call<'a>,
    form: Form,
    comm: Handle,
    /// Those of what is sent and what is received.
    footprints: [Footprint; 2],
    /// Where rankwire works on it. At first, that is the GPU which holds all of this rank's data.
    pub gpu: Option<Gpu>,
    /// Copies are of bytes, as the ranks have compared their types already.
    pub is_bytewise: bool,
}

impl<'a> Transfer<'a> {
    #[inline(always)]
    pub fn new(call: Call<'a>, form: Form, comm: Handle, member: &mut Member) -> Self {
        let sent = call.send.map_or(
            Footprint::NOTHING,
            #[inline(always)]
            |side| side.footprint(&Footprint::NOTHING),
        );
        let received = call.receive.map_or(
            Footprint::NOTHING,
            #[inline(always)]
            |side| side.footprint(&sent),
        );
        let gpu = match (sent.bytes, received.bytes) {
            (0, 0) => sent.gpu.or(received.gpu),
            (0, _) => received.gpu,
            (_, 0) => sent.gpu,
            _ => sent.gpu.filter(|_| sent.gpu == received.gpu),
        };
        let gpu = gpu.filter(|&gpu| member.takes(gpu));
        Self { call, form, comm, footprints: [sent, received], gpu, is_bytewise: false }
    }

    #[inline(always)]
    fn datatype(&self) -> &'a Datatype {
        self.call.send.or(self.call.receive).expect("only a barrier has no side").datatype
    }

    /// Whether rankwire gives MPI's result on this rank, and is not known to be slower.
    #[inline(always)]
    pub fn is_possible(&self) -> bool {
        let [sent, received] = self.footprints;
        let can_stage = |side: Option<Side>, at: Footprint| match () {
            () if at.is_whole => !at.start.is_null() || at.bytes == 0,
            () if at.gpu.is_some() => at.has_whole_blocks,
            // Under `MPI_BOTTOM`, the parts of a type may be in different kinds of memory.
            () => at.bytes <= SCATTERED_BYTES && side.is_some_and(|side| !side.base.is_null()),
        };
        // A program that works in place may have no room for a copy.
        let is_too_long = self.overwrites_input() && self.gpu.is_none() && self.room() > KEPT_BYTES;
        let datatype = self.datatype();
        let can_reduce = self.call.op.is_none_or(|op| match op.number {
            Some(_) => op.builtin(datatype).is_some(),
            None => {
                let is_array = datatype.is_gapless(2) && datatype.start == 0;
                is_array
                    && (1..=256).contains(&datatype.size)
                    && sent.gpu.or(received.gpu).is_none()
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
        let sides = self.call.send.zip(self.call.receive);
        sides.is_none_or(|(send, receive)| send.datatype.unit == receive.datatype.unit)
            && !self.call.is_uneven_reduction()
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
    #[inline(always)]
    fn room(&self) -> usize {
        self.footprints[usize::from(!self.call.is_uneven_reduction())].bytes
    }

    /// rankwire's element, and how many of those one of MPI's is.
    #[inline(always)]
    fn element(&self, datatype: &Datatype) -> (Element, usize) {
        match self.call.op {
            Some(op) if op.number.is_some() => (Element::number(datatype.kind), 1),
            Some(_) => (datatype.whole, 1),
            None if self.is_bytewise => (BYTE, datatype.size),
            None => (datatype.unit, datatype.units),
        }
    }

    /// Collective, unless it fails as `Unprepared`.
    ///
    /// # Safety
    /// It must be possible, and self-evident unless the ranks have compared their calls. The program
    /// must have kept MPI's rules for the call's memory and handles.
    #[inline(always)]
    pub unsafe fn run(&self, member: &mut Member) -> Result<(), Failure> {
        let (Self { call, footprints: [sent, received], gpu, .. }, datatype) =
            (*self, self.datatype());
        let is_staged = |at: Footprint| at.bytes > 0 && (!at.is_whole || at.gpu != gpu);
        // A scatter in place leaves the root's block as it is. Its memory may be read-only.
        let keeps_own = call.in_place && matches!(call.operation, Scatter | Scatterv);
        let stages_output =
            is_staged(received) || self.overwrites_input() || keeps_own && is_staged(sent);
        let Member { group, stages: [outgoing, incoming], counts, .. } = member;

        let mut lens = [0; 2];
        for (index, side) in [call.send, call.receive].into_iter().enumerate() {
            let Some(side) = side else { continue };
            let units = self.element(side.datatype).1;
            lens[index] = self.footprints[index].count * units;
            if let Blocks::Listed(_, Some(_)) = side.blocks {
                counts[index].clear();
                counts[index].extend((0..call.ranks).map(|rank| side.count(rank) * units));
            }
        }
        let output_len = lens[usize::from(!call.is_uneven_reduction())];
        let element = self.element(datatype).0;
        let input = match call.send.filter(|_| is_staged(sent)) {
            // SAFETY: the caller vouches for the side, and `is_possible` for its length and memory.
            Some(side) => unsafe { pack(outgoing, (side, sent), gpu, self.comm) }
                .map_err(Failure::Unprepared)?,
            None => sent.start,
        };
        let output = match stages_output {
            true => incoming.room(self.room(), gpu).map_err(Failure::Unprepared)?,
            false => received.start,
        };
        let array = |start, len| {
            // SAFETY: each is a stage of this length, or a whole side in this memory.
            unsafe { RawArray::new(start, len, element, gpu) }.map_err(Failure::Unprepared)
        };
        let (input, target) = (array(input, lens[0])?, array(output, output_len)?);
        let target = if call.operation == Bcast && call.send.is_some() { input } else { target };

        let mut description = Description { form: self.form, input, output: target };
        let outcome = match call.op.map(|op| (op, op.builtin(datatype))) {
            // SAFETY: the caller vouches for the operation, and `is_possible` for the type.
            Some((op, None)) => run_custom(group, description, &|total, next| unsafe {
                op.merge(datatype, total, next)
            }),
            builtin => {
                let reduction = AnyReduction::Builtin(builtin.and_then(|op| op.1).unwrap_or(Sum));
                group.run(description.collective(reduction, &counts[0], &counts[1]), Stream::NONE)
            }
        };
        let mut finished = outcome.map_err(|_| Failure::Refused);
        if let Some(side) = call.receive.filter(|_| stages_output && !keeps_own && finished.is_ok())
        {
            let skipped = call
                .send
                .filter(|_| call.is_uneven_reduction())
                .map_or(0, |all| all.elements_before(call.rank));
            let packed = output.wrapping_add(skipped * datatype.size);
            // SAFETY: as for the input. The stage holds the side from there on.
            finished =
                unsafe { staging::copy(Direction::Unpack, (side, received), packed, self.comm) }
                    .map_err(Failure::Unfinished);
        }
        if stages_output || is_staged(sent) {
            [outgoing, incoming].into_iter().for_each(Stage::trim);
        }
        finished
    }
}

/// # Safety
/// As for `staging::copy`.
unsafe fn pack(
    stage: &mut Stage,
    side: (Side, Footprint),
    gpu: Option<Gpu>,
    comm: Handle,
) -> Result<*mut u8> {
    let packed = stage.room(side.1.bytes, gpu)?;
    // SAFETY: the stage has room, and the caller vouches for the rest.
    unsafe { staging::copy(Direction::Pack, side, packed, comm) }.map(|()| packed)
}

#[inline(never)]
fn run_custom(
    group: &mut rankwire::Group,
    mut description: Description,
    merge: &dyn Fn(&mut [u8], &[u8]) -> bool,
) -> Result<()> {
    group.run(
        description.collective(AnyReduction::Custom(&Custom::new(merge)), &[], &[]),
        Stream::NONE,
    )
}
