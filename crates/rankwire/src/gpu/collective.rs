//! Queues collectives.

use std::sync::Arc;

use arrayvec::ArrayVec;

use super::Engine;
use super::combine::{REDUCE_TILE_BYTES, WIDE};
use super::leader::Lead;
use super::program::Dialect;
use super::stage::Stage;
use crate::cuda::Queue;
use crate::membership::topology::{GpuPath, MAX_GPU_RANKS};
use crate::plan::{self, Area, Kept, Mover, Place, Plan, Point, Staging};
use crate::sync::Seat;
use crate::task::{self, Operands, Task};
use crate::{Error, Result};

/// A kernel whose blocks wait is given at most this many tiles for each.
const PASSES: usize = 4;
/// Up to this length, one barrier and a copy are faster than the two barriers of a direct call.
const SMALL_BYTES: usize = 256 << 10;
/// A staged move is divided once each party would otherwise read this much from the others.
const DIVIDE_BYTES: usize = 1 << 20;
/// A shorter block is still in the GPU's cache when a second party reads it.
const UNCACHED_BYTES: usize = 8 << 20;
/// One rank's share of any plan for this many ranks fits in one program.
const ONE_LAUNCH_RANKS: usize = 8;

impl Engine {
    /// Meets the other ranks and queues the tasks.
    pub fn run(&mut self, seat: &mut Seat, tasks: &[Task], queue: &Arc<Queue>) -> Result<()> {
        if let Some(ranks) =
            tasks.iter().map(|task| task.plan.ranks).find(|&ranks| ranks > MAX_GPU_RANKS)
        {
            let problem = format!("makes {ranks} in all, and the limit on GPUs is {MAX_GPU_RANKS}");
            return Err(seat.refuse(Error::invalid("arrays", problem)));
        }
        self.conduct(seat, task::regions(tasks), ["input", "output"], queue, |engine, seat| {
            let small = tasks
                .iter()
                .all(|task| task.input_bytes() <= Operands::stage_share(tasks, SMALL_BYTES));
            let path = engine.topology.path;
            let through_buffers = path == GpuPath::Relay || path == GpuPath::Fused && !small;
            let direct = engine.operands.resolve(seat, task::regions(tasks), through_buffers)
                || path == GpuPath::Events;
            let staged = !direct && tasks.iter().any(|task| task.plan.longest_block() > 0);
            let stage = staged.then(|| engine.stage(seat, small)).transpose()?;
            engine.lead(seat, queue, |lead, operands| {
                follow_schedule(lead, tasks, operands, stage.as_deref())
            })
        })
    }

    /// Collective the first time.
    fn stage(&mut self, seat: &mut Seat, small: bool) -> Result<Arc<Stage>> {
        // A copy within a GPU changes its context, which takes 300 µs. One to or from the host does not.
        let path = self.topology.path;
        let on_host = path == GpuPath::ThroughHost || path == GpuPath::Relay && small;
        let bytes = match () {
            // A small call takes one window, however its blocks are rounded.
            () if small => 2 * SMALL_BYTES,
            () if on_host => 16 << 20,
            // Each window costs two launches, which it takes this much to hide.
            () => 64 << 20,
        };
        let stage = match &mut self.stages[usize::from(small)] {
            Some(stage) => stage,
            none => none.insert(Arc::new(Stage::new(
                seat,
                self.gpu,
                &self.topology,
                on_host,
                2,
                bytes,
            )?)),
        };
        Ok(Arc::clone(stage))
    }
}

/// How far into its share a staged task starts. Stages that are misaligned as the arrays are allow wide
/// accesses. All parties go by the same array.
fn skew(tasks: &[Task], task: usize, operands: &Operands) -> usize {
    let first = Place { rank: tasks[task].plan.senders.start, area: Area::Input, offset: 0 };
    operands.address(tasks, task, first, 0, |_| 0) % WIDE
}

/// With no `stage`, the call is direct.
fn follow_schedule(
    lead: &mut Lead,
    tasks: &[Task],
    operands: &Operands,
    stage: Option<&Stage>,
) -> Result<()> {
    let (topology, party, direct) = (lead.topology, lead.party(), stage.is_none());
    let share = Operands::stage_share(tasks, stage.map_or(0, |stage| stage.bytes));
    let divided = |plan: &Plan| match topology.path {
        // Blocks are then read once for all receivers. Between GPUs, they would cross a link twice.
        _ if !plan.is_divisible() => {
            direct
                && plan.is_common()
                && topology.one_gpu()
                && plan.longest_block() >= UNCACHED_BYTES
        }
        _ if direct => true,
        GpuPath::Fused => {
            (plan.reduces() && plan.receivers().count() > 1 || topology.parties > 2)
                && plan.longest_block() * (plan.ranks - 1) >= DIVIDE_BYTES
        }
        // Spares the other parties a kernel, and the GPU a change of context.
        _ => plan.reduces(),
    };
    let party_of =
        Task::by_array(tasks, if direct { &topology.worker_of } else { &topology.party_of });
    let spares_context = topology.path == GpuPath::Relay
        && party >= topology.workers
        && stage.is_some_and(Stage::is_on_host);
    let kept = if spares_context { Kept::Staged } else { Kept::AtPublish };
    let schedule = |index: usize| {
        let workers = divided(&tasks[index].plan).then_some(topology.workers);
        let room = || share - skew(tasks, index, operands);
        let staging = if direct { Staging::Direct } else { Staging::Through(room()) };
        tasks[index].schedule(index, (party, &party_of), staging, workers, kept)
    };
    let load = |Task { plan, .. }: &Task| {
        let sharers = if direct && divided(plan) { topology.workers } else { 1 };
        plan.longest_block() * plan.input_blocks().max(plan.output_blocks()) / sharers
    };
    let tiles = tasks.iter().map(load).sum::<usize>().div_ceil(REDUCE_TILE_BYTES);
    let writer = lead.speak(Dialect::Collective);
    if topology.path == GpuPath::Fused
        && !topology.threaded
        && tiles <= 2 * writer.waiters
        && matches!(tasks, [task] if task.inputs.len() == 1 && task.plan.ranks <= ONE_LAUNCH_RANKS)
    {
        writer.is_brief();
    }
    let mut mover = GpuMover {
        long: topology.path == GpuPath::Fused && tiles > PASSES * writer.waiters,
        one_worker: topology.workers == 1
            && (direct || tasks.iter().all(|task| divided(&task.plan))),
        lead,
        tasks,
        operands,
        stage,
        share,
    };
    if mover.lead.opens_graph && !direct {
        mover.barrier(Point::Midway)?;
    }
    plan::run(tasks.len(), schedule, &mut mover)
}

struct GpuMover<'a, 'l> {
    lead: &'a mut Lead<'l>,
    tasks: &'a [Task<'a>],
    operands: &'a Operands,
    stage: Option<&'a Stage>,
    share: usize,
    /// Too much work for the blocks that may wait. It is faster in launches of its own, which end
    /// at each barrier and so can be of any size.
    long: bool,
    one_worker: bool,
}

impl Mover for GpuMover<'_, '_> {
    fn next_window(&mut self) {
        self.lead.leader.windows += u64::from(self.stage.is_some());
    }

    fn transfer(
        &mut self,
        task: usize,
        reduce: bool,
        bytes: usize,
        sources: impl Iterator<Item = Place>,
        targets: impl Iterator<Item = Place>,
    ) -> Result<()> {
        let (queue, turn) = (self.lead.queue, self.lead.leader.windows as usize % 2);
        let stage = |rank| {
            self.stage.expect("only a staged schedule names it").address(rank, turn)
                + skew(self.tasks, task, self.operands)
        };
        let address = |place| self.operands.address(self.tasks, task, place, self.share, stage);
        let mut addresses: ArrayVec<_, { 2 * MAX_GPU_RANKS }> = sources.map(address).collect();
        let sources = addresses.len();
        // A block that is in place needs no copy.
        let in_place = (!reduce).then(|| addresses[0]);
        addresses.extend(targets.map(address).filter(|&target| Some(target) != in_place));
        if addresses.len() == sources {
            return Ok(());
        }
        if !reduce && self.lead.party() >= self.lead.topology.workers {
            // A copy engine runs beside the worker's context, where a kernel would displace it.
            return addresses[1..]
                .iter()
                .try_for_each(|&target| self.lead.copy(target, addresses[0], bytes));
        }
        let Task { element, reducer, .. } = self.tasks[task];
        let rule = reducer.and_then(|reducer| Some((element, reducer.builtin?))).filter(|_| reduce);
        // SAFETY: a schedule stays within the operands and stages, for which the lead vouches.
        unsafe { self.lead.writer()?.combine(queue, rule, &addresses, sources, bytes) }
    }

    fn barrier(&mut self, point: Point) -> Result<()> {
        self.lead.barrier(point, self.one_worker && point != Point::Midway)?;
        if self.long { self.lead.launch() } else { Ok(()) }
    }
}
