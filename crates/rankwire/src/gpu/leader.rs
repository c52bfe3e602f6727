//! What a party's leader does: it turns schedules into launches, copies and flag operations.

use std::sync::Arc;

use super::program::{Peers, Writer};
use super::stage::Stage;
use crate::Result;
use crate::cuda::{FlagOps, Gpu, Pinned, Queue};
use crate::membership::topology::{GpuPath, Topology};
use crate::memory::gpu::GpuMemory;
use crate::plan::{self, Mover, Place, Plan, Point, Schedule, Staging};
use crate::sync::{Board, Seat};
use crate::task::{Operands, Task};

// A party's two relay flags. Only party 0 waits for the first, and only it sets the second.
const ARRIVED: usize = 0;
const RELEASED: usize = 1;

/// A staged move is divided once each party would otherwise read this much from the others.
const DIVIDE_BYTES: usize = 1 << 20;
/// One rank's share of any plan for this many ranks fits in one program.
const ONE_LAUNCH_RANKS: usize = 8;

pub(super) struct Leader {
    party: usize,
    writer: Writer,
    flags: FlagOps,
    /// Which bit of the flags the next barrier uses.
    turn: u32,
    addresses: Vec<usize>,
    /// Counts windows, whose stages alternate.
    windows: u64,
    /// The board's control words, if there are other parties. Dropped before the board.
    control: Option<Pinned>,
    board: Arc<Board>,
}

/// One call, as the leader sees it.
pub(super) struct Work<'a> {
    pub topology: &'a Topology,
    pub tasks: &'a [Task<'a>],
    pub operands: &'a Operands,
    /// None if the call is direct.
    pub stage: Option<&'a Stage>,
    pub queue: &'a Queue,
}

impl Leader {
    pub fn new(
        seat: &Seat,
        gpu: Gpu,
        topology: &Topology,
        signals: Option<&GpuMemory>,
    ) -> Result<Self> {
        let board = Arc::clone(seat.board());
        let (start, bytes) = board.control();
        // SAFETY: this keeps the board, and so its mapping, for longer.
        let control = (topology.parties > 1)
            .then(|| unsafe { Pinned::new(gpu, start, bytes) })
            .transpose()?;
        let leaders = (0..topology.parties).filter_map(|party| topology.members(party).next());
        let peers = control.as_ref().zip(signals).map(|(control, signals)| Peers {
            fault: control.address(board.fault_word()),
            signals: signals.address(0) as u64,
            signals_stride: signals.stride as u64,
            leaders: leaders.fold(0, |mask, rank| mask | 1 << rank),
            rank: seat.rank() as u32,
            several_gpus: u32::from(!topology.one_gpu()),
        });
        let crowd = if signals.is_some() { topology.crowd } else { 1 };
        let writer = Writer::new(gpu, peers.unwrap_or_default(), crowd)?;
        let party = topology.party_of[seat.rank()];
        Ok(Self {
            party,
            writer,
            flags: FlagOps::default(),
            turn: 0,
            addresses: Vec::new(),
            windows: 0,
            control,
            board,
        })
    }

    /// Queues this party's share of the work.
    ///
    /// # Safety
    /// The GPU must have been entered, and every other leader must queue the same call. The
    /// operands, the stage and this leader must last until the queue has run it.
    pub unsafe fn queue(&mut self, work: &Work) -> Result<()> {
        let Work { topology, tasks, operands, stage, .. } = *work;
        let direct = stage.is_none();
        let share = Operands::stage_share(tasks, stage.map_or(0, |stage| stage.bytes));
        let divided = |plan: &Plan| {
            plan.is_divisible()
                && match topology.path {
                    _ if direct => true,
                    GpuPath::Fused => {
                        (plan.reduces() && plan.receivers().count() > 1 || topology.parties > 2)
                            && plan.longest_block() * (plan.ranks - 1) >= DIVIDE_BYTES
                    }
                    // Spares the other parties a kernel, and the GPU a change of context.
                    _ => plan.reduces(),
                }
        };
        let party_of =
            operands.by_array(if direct { &topology.worker_of } else { &topology.party_of });
        let party = self.party;
        let schedule = |index: usize| {
            let task @ Task { plan, .. } = &tasks[index];
            Schedule {
                task: index,
                plan,
                longest: plan.longest_block(),
                party,
                party_of: &party_of,
                staging: if direct { Staging::Direct } else { Staging::Through(share) },
                workers: divided(plan).then_some(topology.workers),
                grain: task.grain(),
            }
        };
        let load = |Task { plan, .. }: &Task| {
            let sharers = if direct && divided(plan) { topology.workers } else { 1 };
            plan.longest_block() * plan.input_blocks().max(plan.output_blocks()) / sharers
        };
        let load = tasks.iter().map(load).sum();
        if topology.path == GpuPath::Fused
            && !topology.threaded
            && matches!(tasks, [task] if task.inputs.len() == 1 && task.plan.ranks <= ONE_LAUNCH_RANKS)
        {
            self.writer.is_one_launch(load);
        }
        let mut mover = GpuMover {
            long: self.writer.is_long(load, direct),
            one_worker: topology.workers == 1
                && (direct || tasks.iter().all(|task| divided(&task.plan))),
            leader: self,
            work,
            share,
        };
        plan::run(tasks.len(), schedule, &mut mover)?;
        mover.launch()?;
        mover.submit_flags()
    }
}

/// Made only by `Leader::queue`, whose caller's promises make its `unsafe` blocks sound.
struct GpuMover<'a> {
    leader: &'a mut Leader,
    work: &'a Work<'a>,
    share: usize,
    long: bool,
    /// Only party 0 works between the barriers.
    one_worker: bool,
}

impl GpuMover<'_> {
    fn launch(&mut self) -> Result<()> {
        // SAFETY: see the type.
        unsafe { self.leader.writer.launch(self.work.queue) }
    }

    fn submit_flags(&mut self) -> Result<()> {
        // SAFETY: see the type.
        unsafe { self.leader.flags.submit(self.work.queue) }
    }

    /// Half of a barrier between streams: the other parties signal party 0, or it signals them.
    /// A flag is not set again before its waiter has answered, so two bits in turn are enough.
    fn relay(&mut self, which: usize) {
        let Leader { party, flags, turn, control, board, .. } = &mut *self.leader;
        let control = control.as_ref().expect("there are several parties");
        let others = if *party == 0 { 1..self.work.topology.parties } else { *party..*party + 1 };
        for flag in others.map(|other| control.address(board.relay_flag(other, which))) {
            if (*party == 0) == (which == RELEASED) {
                flags.set(flag, 1 << *turn)
            } else {
                flags.wait(flag, 1 << *turn)
            }
        }
        *turn ^= u32::from(which == RELEASED);
    }
}

impl Mover for GpuMover<'_> {
    fn next_window(&mut self) {
        self.leader.windows += u64::from(self.work.stage.is_some());
    }

    fn transfer(
        &mut self,
        task: usize,
        reduce: bool,
        bytes: usize,
        sources: impl Iterator<Item = Place>,
        targets: impl Iterator<Item = Place>,
    ) -> Result<()> {
        self.submit_flags()?;
        let Work { topology, tasks, operands, stage, queue } = *self.work;
        let Leader { party, writer, addresses, windows, .. } = &mut *self.leader;
        let stage = |rank| stage.expect("only a staged schedule names it").address(rank, *windows);
        let address = |place| operands.address(task, place, self.share, stage);
        addresses.clear();
        addresses.extend(sources.map(address));
        let sources = addresses.len();
        addresses.extend(targets.map(address));
        if !reduce && *party >= topology.workers {
            // A copy engine runs beside the worker's context, where a kernel would displace it.
            // SAFETY: see the type.
            return addresses[1..].iter().try_for_each(|&target| unsafe {
                queue.copy(target as u64, addresses[0] as u64, bytes)
            });
        }
        let Task { element, reducer, .. } = &tasks[task];
        let reduction = reducer.and_then(|reducer| reducer.builtin).filter(|_| reduce);
        // SAFETY: see the type.
        unsafe {
            writer.transfer(
                queue,
                reduction.map(|reduction| (element.kind, reduction, element.size)),
                bytes,
                addresses,
                sources,
            )
        }
    }

    fn barrier(&mut self, point: Point) -> Result<()> {
        match self.work.topology.path {
            GpuPath::Events => {}
            GpuPath::Fused => {
                // SAFETY: see the type.
                unsafe { self.leader.writer.barrier(self.work.queue)? };
                if self.long {
                    self.launch()?;
                }
            }
            GpuPath::Relay | GpuPath::ThroughHost => {
                self.launch()?;
                if !self.one_worker || point == Point::BeforeWork {
                    self.relay(ARRIVED);
                }
                if !self.one_worker || point == Point::AfterWork {
                    self.relay(RELEASED);
                }
            }
        }
        Ok(())
    }
}
