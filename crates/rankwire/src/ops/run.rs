//! Running collectives at once: singly, in batches, and the barrier.

use smallvec::SmallVec;

use super::{Collective, Root};
use crate::call::{Call, Operation};
use crate::data::Region;
use crate::element::Element;
use crate::member::Member;
use crate::membership::Patience;
use crate::sync::STAGE_BYTES;
use crate::task::{Operands, Task};
use crate::{Error, Group, MAX_BATCH, Memory, Result, Stream};

impl Group {
    /// Runs one collective.
    #[inline(always)]
    pub fn run(&mut self, collective: Collective, stream: &Stream) -> Result<()> {
        let mut member = self.member()?;
        let Some(member) = member.as_deref_mut() else { return Ok(()) };
        member.run_quickly(collective, stream)
    }

    /// Runs up to [`MAX_BATCH`] independent collectives together. Small ones take a single round on
    /// the host, and a single launch on the GPU.
    ///
    /// They must be on one kind of memory, with equal counts and with roots given by rank.
    pub fn batch(&mut self, collectives: &mut [Collective], stream: &Stream) -> Result<()> {
        let Some(member) = &mut self.member()? else { return Ok(()) };
        let (rank, ranks) = (member.rank(), member.size());
        member.enter_batch(
            Operation::Batch,
            collectives.iter().map(|collective| collective.call(ranks)),
        )?;
        let Some(first) = collectives.first() else { return member.meet() };
        let mut tasks = SmallVec::new();
        batch_tasks(collectives, &mut tasks, rank, ranks, member.seat.size())
            .map_err(|error| member.refuse(error))?;
        member.execute(&tasks, first.memory(), stream)
    }

    /// With no GPU stream, returns once all ranks have called it. With one, holds back the stream's
    /// later work until all ranks' streams have done their earlier work.
    ///
    /// What a rank wrote before the barrier can be read by all after it.
    #[inline]
    pub fn barrier(&mut self, stream: &Stream) -> Result<()> {
        let Some(member) = &mut self.member()? else { return Ok(()) };
        if stream.gpu().is_some() {
            return member.barrier_on(stream);
        }
        member.seat.enter(Call::new(Operation::Barrier))?;
        member.meet()
    }
}

impl Member {
    /// Inlined, and with nothing in it that takes the collective's address, this folds down to the
    /// few instructions that one operation needs.
    #[inline(always)]
    pub(super) fn run_quickly(&mut self, collective: Collective, stream: &Stream) -> Result<()> {
        let (rank, ranks) = (self.seat.rank(), self.seat.size());
        if stream.gpu().is_none()
            && self.far.is_none()
            && collective.is_simple()
            && collective.memory() == Memory::Host
            && collective.check_equal(rank, ranks).is_ok()
            && let Some(total) = collective.unchecked_task(ranks).small_bytes()
        {
            self.seat.enter(collective.call(ranks))?;
            // Arrays are indexed, which keeps them in memory.
            let (inputs, outputs) = (&[collective.input], &[collective.output]);
            let task = Task { inputs, outputs, ..collective.unchecked_task(ranks) };
            return self.host.run_small(&mut self.seat, &[task], total);
        }
        if collective.varies() {
            return self.run_varying(&Collective { ..collective }, stream);
        }
        self.run(Collective { ..collective }, stream)
    }

    #[inline(never)]
    fn run(&mut self, mut collective: Collective, stream: &Stream) -> Result<()> {
        if let Some(Root::Me(claim)) = collective.root {
            collective.root = Some(Root::Rank(self.find_root(claim)?));
        }
        if collective.varies() {
            return self.run_varying(&collective, stream);
        }
        let (rank, ranks) = (self.rank(), self.size());
        self.seat.enter(collective.call(ranks))?;
        match collective.task(rank, ranks) {
            Ok(task) => self.execute(&[task], collective.memory(), stream),
            Err(error) => Err(self.refuse(error)),
        }
    }

    fn barrier_on(&mut self, stream: &Stream) -> Result<()> {
        self.seat.enter(Call::new(Operation::Barrier).memory(Memory::Gpu))?;
        let nothing =
            Collective::new(Operation::Barrier, Element::of::<u8>(), Region::EMPTY, Region::EMPTY);
        self.execute(&[nothing.task_of(nothing.pattern(self.size()))], Memory::Gpu, stream)
    }

    pub(super) fn find_root(&mut self, claim: bool) -> Result<usize> {
        self.seat.enter(Call::new(Operation::FindRoot))?;
        let own = if claim { [self.rank() + 1, !self.rank()] } else { [0; 2] };
        match self.maximum(Ok(own))? {
            [0, _] => return Err(Error::invalid("root", "is claimed by no rank")),
            [past_last, not_first] if past_last - 1 == !not_first => return Ok(past_last - 1),
            _ => {}
        }
        let claims = self.gather(Ok(u8::from(claim)))?;
        let claimants = (0..claims.len()).filter(|&rank| claims[rank] != 0);
        let claimants = Patience::name_ranks(claimants.map(|rank| self.world_rank(rank)));
        Err(Error::invalid("root", format_args!("is claimed by {claimants}")))
    }
}

fn batch_tasks<'a>(
    collectives: &'a [Collective],
    tasks: &mut SmallVec<Task<'a>, 8>,
    rank: usize,
    ranks: usize,
    on_host: usize,
) -> Result<()> {
    let refuse = |problem: String| Err(Error::invalid("collectives", problem));
    if collectives.len() > MAX_BATCH {
        return refuse(format!("has {} calls, and the limit is {MAX_BATCH}", collectives.len()));
    }
    for (index, collective) in collectives.iter().enumerate() {
        if !collective.is_simple() {
            return refuse(format!(
                "has varying counts or a claimed root at {index}, which need a round of their own"
            ));
        }
        if collective.memory() != collectives[0].memory() {
            return refuse(format!("mixes host and GPU memory, at 0 and {index}"));
        }
        let conflicts = |other: &Collective| {
            collective.may_overlap()
                && (writes_into(other, collective) || writes_into(collective, other))
        };
        if let Some(other) = collectives[..index].iter().position(conflicts) {
            return refuse(format!("has calls that overlap in memory, at {other} and {index}"));
        }
        tasks.push(collective.task(rank, ranks)?);
    }
    // Across hosts, each task has a stage to itself.
    if on_host == ranks { check_room(tasks) } else { Ok(()) }
}

fn writes_into(writer: &Collective, other: &Collective) -> bool {
    [other.input, other.output]
        .iter()
        .any(|region| writer.output.overlaps(writer.element, region, other.element))
}

/// Tasks that run together share a stage, and each needs room for an element of every block.
fn check_room(tasks: &[Task]) -> Result<()> {
    let share = Operands::stage_share(tasks, STAGE_BYTES);
    if tasks.iter().any(|task| task.grain() * task.plan.input_blocks() > share) {
        return Err(Error::invalid(
            "collectives",
            "has too many calls for a group of this size: split the batch",
        ));
    }
    Ok(())
}
