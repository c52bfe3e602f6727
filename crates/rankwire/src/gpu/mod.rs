//! Runs tasks on GPU memory.
//!
//! Ranks first meet on the host, in a round that checks the call and says where the operands are.
//! Only then is anything queued, so a GPU never waits for a rank that has not made the call, and
//! neither a late rank's `cudaFree` nor its first launch of a kernel can deadlock. The host waits
//! for the other ranks' hosts, never for a GPU.

mod fan;
mod leader;
mod program;
mod stage;

use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};
pub(crate) use fan::{Fan, Role};
use leader::{Leader, Work};
use stage::Stage;

use crate::cuda::{Event, Gpu, LastUse, Queue};
use crate::membership::topology::{GpuPath, MAX_GPU_RANKS, Site, Topology};
use crate::memory::gpu::GpuMemory;
use crate::settings::GpuLink;
use crate::sync::{Fault, Seat};
use crate::task::{Operands, Task};
use crate::{Error, Result};

/// One rank's GPU side of a group. Give it up with [`retire`](Self::retire).
pub(crate) struct Engine {
    pub gpu: Gpu,
    pub topology: Topology,
    operands: Operands,
    /// Operations share flags and stages, so each follows the last, whatever their streams.
    pub last_use: LastUse,
    /// None if the rank is alone in its party.
    party: Option<Arc<Party>>,
    /// This rank's place in its party. The leader's is 0.
    place: usize,
    leader: Option<Leader>,
    /// For large calls and for small ones, each made at first use.
    stages: [Option<Stage>; 2],
    _signals: Option<GpuMemory>,
}

/// Orders the streams of a party's members with their leader's.
struct Party {
    /// By place: the member's earlier work is done. The leader's says that the operation is.
    events: Vec<Event>,
    /// Held while the leader uses the members' memory, so that none gives up halfway through.
    queueing: Mutex<()>,
}

impl Engine {
    /// Collective: it fails on all ranks or none.
    pub fn new(seat: &mut Seat, gpu: Result<Gpu>) -> Result<Self> {
        let topology = survey(seat, &gpu)?;
        let gpu = gpu?;
        let signals = (topology.path == GpuPath::Fused)
            .then(|| GpuMemory::new(seat, gpu, &topology, program::SIGNALS_BYTES));
        let signals = signals.transpose()?;
        let members: Vec<_> = topology.members(topology.party_of[seat.rank()]).collect();
        let place = members.iter().position(|&rank| rank == seat.rank()).expect("it is a member");
        let party = (members.len() > 1).then(|| {
            seat.process().object(seat.label(seat.round(), members[0]), || {
                let events = members.iter().map(|_| Event::new(gpu)).collect::<Result<_>>()?;
                Ok(Party { events, queueing: Mutex::new(()) })
            })
        });
        let leader = (place == 0).then(|| Leader::new(seat, gpu, &topology, signals.as_ref()));
        let (party, leader) =
            seat.agree(party.transpose().and_then(|party| Ok((party, leader.transpose()?))))?;
        let (operands, last_use) = Default::default();
        Ok(Self {
            gpu,
            topology,
            operands,
            last_use,
            party,
            place,
            leader,
            stages: [None, None],
            _signals: signals,
        })
    }

    /// Meets the other ranks and queues the tasks.
    pub fn run(&mut self, seat: &mut Seat, tasks: &[Task], queue: &Arc<Queue>) -> Result<()> {
        let _entered = self.gpu.enter().map_err(|error| seat.refuse(error))?;
        self.prepare(seat, tasks, queue).map_err(|error| seat.refuse(error))?;
        Operands::offer(seat, tasks);
        let queued = self.meet_and_queue(seat, tasks, queue);
        if let Some(party) = self.party.as_ref().filter(|_| self.place > 0) {
            let _queueing = party.queueing.lock().unwrap();
            queue.wait(&party.events[0]).map_err(|error| seat.fail(error))?;
        }
        queued
    }

    /// All that can go wrong on this rank alone, before the others rely on it.
    fn prepare(&mut self, seat: &Seat, tasks: &[Task], queue: &Arc<Queue>) -> Result<()> {
        queue.refuse_capture()?;
        for task in tasks {
            if task.plan.ranks > MAX_GPU_RANKS {
                return Err(Error::invalid(
                    "arrays",
                    format_args!(
                        "makes {} in all, and the limit on GPUs is {MAX_GPU_RANKS}",
                        task.plan.ranks
                    ),
                ));
            }
            for (argument, regions) in [("input", task.inputs), ("output", task.outputs)] {
                for region in regions.iter().filter(|region| region.len > 0) {
                    match region.gpu() {
                        Some(gpu) if gpu == self.gpu => {
                            region.storage().map_or(Ok(()), |storage| storage.use_on(queue))?
                        }
                        Some(gpu) => {
                            return Err(Error::invalid(
                                argument,
                                format_args!("is on {gpu:?}, but this rank uses {:?}", self.gpu),
                            ));
                        }
                        None => {}
                    }
                }
            }
            task.outputs
                .iter()
                .filter_map(|output| output.storage())
                .for_each(|storage| storage.expect_write(seat));
        }
        self.last_use.move_to(queue)?;
        seat.board().note_gpu_queued(seat.rank(), seat.round() + 1);
        match &self.party {
            Some(party) if self.place > 0 => queue.record(&party.events[self.place]),
            _ => Ok(()),
        }
    }

    fn meet_and_queue(&mut self, seat: &mut Seat, tasks: &[Task], queue: &Queue) -> Result<()> {
        seat.meet()?;
        let topology = &self.topology;
        let small = tasks
            .iter()
            .all(|task| task.input_bytes() <= Operands::stage_share(tasks, stage::SMALL_BYTES));
        let through_buffers = match topology.path {
            GpuPath::Fused => !small,
            path => path == GpuPath::Relay,
        };
        let direct =
            self.operands.resolve(seat, tasks, through_buffers) || topology.path == GpuPath::Events;
        let staged = !direct && tasks.iter().any(|task| task.plan.longest_block() > 0);
        let stage = &mut self.stages[usize::from(small)];
        if staged && stage.is_none() {
            *stage = Some(Stage::new(seat, self.gpu, topology, small)?);
        }
        if let Some(leader) = &mut self.leader {
            let events = self.party.as_ref().map_or(&[][..], |party| &party.events);
            let _queueing = self.party.as_ref().map(|party| party.queueing.lock().unwrap());
            // A member that has given up raised the fault before it let go of its memory.
            seat.check()?;
            let work = Work {
                topology,
                tasks,
                operands: &self.operands,
                stage: stage.as_ref().filter(|_| staged),
                queue,
            };
            let ordered = events.iter().skip(1).try_for_each(|event| queue.wait(event));
            // SAFETY: all ranks have agreed on the call, and a leader that cannot queue it raises a
            // fault. Buffers and this engine are freed only after their last use; for other
            // memory, that is the promise made to `GpuSlice::from_raw`.
            let queued = ordered.and_then(|()| unsafe { leader.queue(&work) });
            let recorded = events.first().map_or(Ok(()), |done| queue.record(done));
            queued.and(recorded).map_err(|error| seat.fail(error))?;
        }
        // No thread returns, and perhaps blocks the driver, until all its process's work is queued.
        if topology.threaded { seat.step() } else { Ok(()) }
    }

    /// Frees the engine once its work is done. Until then, the process goes on watching its peers.
    pub fn retire(mut self, seat: &Seat) {
        let (board, process) = (Arc::clone(seat.board()), Arc::clone(seat.process()));
        let (rank, round) = (seat.rank(), seat.round());
        std::mem::take(&mut self.last_use).then(process.generation, move |outcome| {
            match outcome {
                Ok(()) if board.has_fault() => {}
                Ok(()) => board.note_gpu_finished(rank, round + 1),
                Err(error) => board.raise(Fault::Failed, rank, &error.to_string()),
            }
            drop((self, process));
        });
    }
}

/// Finds out which GPUs the ranks use, and how they are connected.
fn survey(seat: &mut Seat, gpu: &Result<Gpu>) -> Result<Topology> {
    #[derive(Clone, Copy, Pod, Zeroable)]
    #[repr(C)]
    struct Card {
        uuid: [u8; 16],
        mps: u8,
        link: u8,
    }
    let (ranks, link) = (seat.size(), seat.process().settings.gpu_link);
    let card = gpu.clone().and_then(|gpu| {
        if ranks > MAX_GPU_RANKS {
            return Err(Error::invalid(
                "memory",
                format_args!("is on GPUs, where the limit is {MAX_GPU_RANKS} ranks, not {ranks}"),
            ));
        }
        // Whether MPS serves a process is known once it has a context.
        let _entered = gpu.enter()?;
        Ok(Card { uuid: gpu.uuid(), mps: gpu.under_mps().into(), link: link as u8 })
    });
    let cards: Vec<_> = seat.gather(card)?.collect();
    let gpu = gpu.clone()?;
    let reaches =
        cards.iter().rev().fold(0u64, |mask, card| mask << 1 | u64::from(gpu.reaches(card.uuid)));
    let reaches: Vec<_> = seat.gather(Ok(reaches))?.collect();
    let site = |rank: usize| {
        let process = seat.process().process_of(seat.board().members[rank]);
        Site { process, uuid: cards[rank].uuid, mps: cards[rank].mps != 0, reaches: reaches[rank] }
    };
    // If the processes were given different settings, the most cautious one holds.
    let link = [GpuLink::Host, GpuLink::Peer]
        .into_iter()
        .find(|&link| cards.iter().any(|card| card.link == link as u8));
    let topology =
        Topology::choose(&(0..ranks).map(site).collect::<Vec<_>>(), link.unwrap_or(GpuLink::Auto));
    if topology.path == GpuPath::ThroughHost && link != Some(GpuLink::Host) && seat.rank() == 0 {
        eprintln!(
            "rankwire: some ranks' GPUs cannot see or reach each other, so GPU data passes through host memory"
        );
    }
    Ok(topology)
}
