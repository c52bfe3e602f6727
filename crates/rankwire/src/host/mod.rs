//! Runs tasks on host memory.
//!
//! A small call is one round: each rank posts its whole input, and works out its own output. A
//! larger one first agrees on where the operands are, then follows a schedule whose barriers are
//! rounds: directly between buffers where that pays, and otherwise through the board's stages.

mod combine;
mod copy;
mod exchange;
pub(crate) mod hint;
pub(crate) mod layout;
pub(crate) mod race;
pub(crate) mod streaming;

pub(crate) use combine::Lanes;
pub use combine::{Reduce, Reducer};
pub(crate) use copy::copy;
pub(crate) use exchange::HostHalo;
use race::{Publisher, RACE_BYTES};
use smallvec::SmallVec;

use crate::data::Region;
use crate::plan::{self, Area, Kept, Move, Mover, Place, Point, Staging};
use crate::sync::{INLINE_BYTES, STAGE_BYTES, Seat};
use crate::task::{self, Operands, Task};
use crate::{Error, Result};

/// The most that a rank posts in a single round.
pub(crate) const SMALL_BYTES: usize = 16 << 10;
/// Up to this length, a reduction is not worth dividing however many ranks there are.
const TINY_BYTES: usize = 512;
/// Below this length, an input that a peer has read is still in that peer's cache when its owner
/// next writes it. Between distant cores, taking it back costs more than staging does.
const CACHED_BYTES: usize = 4 << 20;

// What a rank says in the round that opens a larger call.
/// Where its operands are, as the call may be direct.
const OFFERS: u8 = 0;
/// That the call is staged.
const STAGES: u8 = 1;
/// That too, and that its first window is in its stage: it did not wait for the others to copy that.
const HAS_PUBLISHED: u8 = 2;

pub(crate) struct Executor {
    /// Each rank is its own party.
    party_of: Vec<usize>,
    operands: Operands,
    lanes: LaneLists,
    publisher: Publisher,
}

/// Room for the addresses of a transfer.
struct LaneLists {
    sources: Vec<*const u8>,
    targets: Vec<*mut u8>,
}

// SAFETY: the addresses mean nothing between calls.
unsafe impl Send for LaneLists {}
// SAFETY: as above.
unsafe impl Sync for LaneLists {}

impl LaneLists {
    /// Each target says whether a copy streams to it.
    ///
    /// # Safety
    /// The addresses must be valid for `bytes`, and a target either a source or apart from them all.
    #[inline(always)]
    unsafe fn transfer(
        &mut self,
        reducer: Option<&Reducer>,
        bytes: usize,
        mut sources: impl Iterator<Item = *const u8>,
        targets: impl Iterator<Item = (*mut u8, bool)>,
    ) -> Result<()> {
        let Some(reducer) = reducer else {
            let source = sources.next().expect("a copy has a source");
            for (target, streams) in targets.filter(|target| target.0.cast_const() != source) {
                // SAFETY: the caller vouches for the addresses.
                unsafe { streaming::copy_if(streams, target, source, bytes) };
            }
            return Ok(());
        };
        let lanes = Lanes {
            sources: fill(&mut self.sources, sources),
            targets: fill(&mut self.targets, targets.map(|target| target.0)),
            bytes,
        };
        // SAFETY: the caller vouches for the addresses, and plans cut only between elements.
        unsafe { reduce(reducer, &lanes) }
    }
}

/// # Safety
/// As for `Reducer::apply`.
#[inline(always)]
unsafe fn reduce(reducer: &Reducer, lanes: &Lanes) -> Result<()> {
    // SAFETY: the caller's promise is the same.
    if unsafe { reducer.apply(lanes) } {
        Ok(())
    } else {
        Err(Error::invalid("reduction", "panicked"))
    }
}

/// Writes the reduction of the sources to `target`, or with no reducer the one source.
///
/// # Safety
/// All must be valid for `bytes` of whole elements, and the target either a source or apart from them.
#[inline]
pub(crate) unsafe fn combine(
    reducer: Option<&Reducer>,
    sources: &[usize],
    target: usize,
    bytes: usize,
) -> Result<()> {
    let sources: SmallVec<_, 2> = sources.iter().map(|&source| source as *const u8).collect();
    // SAFETY: the caller's promise is the same.
    unsafe {
        match reducer {
            Some(reducer) => {
                return reduce(
                    reducer,
                    &Lanes { sources: &sources, targets: &[target as _], bytes },
                );
            }
            None if sources[0] as usize == target => {}
            None => copy(target as _, sources[0], bytes),
        }
    }
    Ok(())
}

/// Runs a task whose arrays are all this rank's, without a round.
///
/// # Safety
/// Its plan must stay within its arrays, and its outputs be apart from its inputs.
pub(crate) unsafe fn run_alone(task: &Task) -> Result<()> {
    for to in task.plan.receivers() {
        for Move { from, source, target, bytes } in task.plan.moves_into(to) {
            let sources: Vec<_> =
                from.map(|array| task.inputs[array].start as usize + source).collect();
            // SAFETY: the caller's promise is the same.
            unsafe {
                combine(
                    task.reducer.as_ref(),
                    &sources,
                    task.outputs[to].start as usize + target,
                    bytes,
                )?
            };
        }
    }
    Ok(())
}

/// Swaps the stages of a round in which this rank has posted about `bytes`. The next call is likely to be
/// as long, and by the board's rule 3 its stage is free.
#[inline(always)]
pub(crate) fn end_small_round(seat: &mut Seat, bytes: usize) {
    seat.swap_stages();
    if bytes > INLINE_BYTES {
        hint::will_write(
            seat.payload(seat.rank(), seat.round() + 1, bytes) as usize,
            bytes.min(1 << 10),
        );
    }
}

/// Unlike `clear` and `extend`, this is short enough to inline.
#[inline(always)]
fn fill<T>(list: &mut Vec<T>, items: impl Iterator<Item = T>) -> &[T] {
    let mut len = 0;
    for item in items {
        match list.get_mut(len) {
            Some(slot) => *slot = item,
            None => list.push(item),
        }
        len += 1;
    }
    &list[..len]
}

impl Executor {
    pub fn new(ranks: usize) -> Self {
        Self {
            party_of: (0..ranks).collect(),
            operands: Operands::default(),
            publisher: Publisher::default(),
            lanes: LaneLists {
                sources: vec![std::ptr::null(); ranks],
                targets: vec![std::ptr::null_mut(); ranks],
            },
        }
    }

    /// Meets the other ranks and runs the tasks.
    pub fn run(&mut self, seat: &mut Seat, tasks: &[Task]) -> Result<()> {
        match tasks.iter().map(Task::small_bytes).sum() {
            Some(total @ ..=SMALL_BYTES) => self.run_small(seat, tasks, total),
            _ => self.run_scheduled(seat, tasks),
        }
    }

    /// As `run`, for tasks whose `small_bytes` add up to `total`.
    #[inline(always)]
    pub fn run_small(&mut self, seat: &mut Seat, tasks: &[Task], total: usize) -> Result<()> {
        let (rank, round) = (seat.rank(), seat.round() + 1);
        let mut offset = 0;
        for task in tasks {
            let bytes = task.input_bytes();
            for (array, input) in task.inputs.iter().enumerate() {
                if task.plan.sends(rank * task.inputs.len() + array) {
                    // SAFETY: a sender's input is this long, and by the board's rule 3 it owns its payload.
                    unsafe {
                        copy(seat.payload(rank, round, total).add(offset), input.start, bytes)
                    };
                }
                offset += bytes;
            }
        }
        seat.meet()?;
        let mut offset = 0;
        for task in tasks {
            let (each, bytes) = (task.inputs.len(), task.input_bytes());
            let input_of = |seat: &Seat, sender: usize| {
                seat.payload(sender / each, round, total)
                    .wrapping_add(offset + sender % each * bytes)
            };
            // SAFETY: all ranks made the same call, so each sender posted its input there.
            unsafe { self.deliver(seat, task, input_of)? };
            offset += each * bytes;
        }
        if total > INLINE_BYTES {
            end_small_round(seat, total);
        }
        Ok(())
    }

    /// Fills this rank's output from copies of the other senders' inputs.
    ///
    /// # Safety
    /// `input_of` must give addresses at which whole inputs can be read.
    #[inline(always)]
    pub unsafe fn deliver(
        &mut self,
        seat: &mut Seat,
        task: &Task,
        input_of: impl Fn(&Seat, usize) -> *mut u8,
    ) -> Result<()> {
        let own = seat.rank() * task.inputs.len()..(seat.rank() + 1) * task.inputs.len();
        // Several arrays all get the same bytes.
        let receivers = task.plan.receivers_among(own.clone());
        let Some(first) = receivers.clone().next() else { return Ok(()) };
        for Move { from, source, target, bytes } in task.plan.moves_into(first) {
            let input = |sender: usize| match task.inputs.get(sender.wrapping_sub(own.start)) {
                Some(input) => input.start,
                None => input_of(seat, sender),
            };
            let sources = from.map(|sender| input(sender).wrapping_add(source).cast_const());
            let target = receivers
                .clone()
                .map(|array| (task.outputs[array - own.start].start.wrapping_add(target), false));
            // SAFETY: the caller vouches for the inputs, and the output's length has been checked.
            unsafe { self.lanes.transfer(task.reducer.as_ref(), bytes, sources, target) }
                .map_err(|error| seat.fail(error))?;
        }
        Ok(())
    }

    fn run_scheduled(&mut self, seat: &mut Seat, tasks: &[Task]) -> Result<()> {
        let outcome = self.follow_schedule(seat, tasks);
        // After a fault, peers that have not noticed it yet may still be writing.
        if let Err(fault) = &outcome
            && seat.board().has_fault()
        {
            let outputs =
                tasks.iter().flat_map(|task| task.outputs).filter_map(|output| output.storage());
            outputs.for_each(|storage| storage.spoil(fault.clone()));
        }
        outcome
    }

    fn follow_schedule(&mut self, seat: &mut Seat, tasks: &[Task]) -> Result<()> {
        let (party, ranks, regions) = (seat.rank(), seat.size(), task::regions(tasks));
        let pays =
            |task: &Task| task.plan.longest_block() >= CACHED_BYTES || task.is_within_one_buffer();
        let output_bytes = |task: &Task| task.outputs[0].len * task.element.size;
        let in_buffer = |region: &Region| region.buffer_of(seat).is_some();
        let opening = match () {
            () if ranks == 1 || tasks.iter().all(pays) && regions.clone().all(in_buffer) => OFFERS,
            // A batch lists its calls in the stage.
            () if seat.call().parts().is_some() => STAGES,
            () => HAS_PUBLISHED,
        };
        let share = Operands::stage_share(tasks, STAGE_BYTES);
        let party_of = Task::by_array(tasks, &self.party_of);
        let schedule = |index: usize, direct: bool| {
            let plan = &tasks[index].plan;
            let workers = (plan.is_divisible() && (direct || plan.reduces())).then_some(ranks);
            let staging = if direct { Staging::Direct } else { Staging::Through(share) };
            let kept = match () {
                () if plan.addressed => Kept::AtEnd,
                () if plan.root().is_some() && !plan.is_broadcast() => Kept::Ahead,
                // A block that is published is still in the cache when its window is worked on.
                () => Kept::AtWork,
            };
            tasks[index].schedule(index, (party, &party_of), staging, workers, kept)
        };
        self.operands.keep_to_own(ranks, regions.clone());
        let (operands, lanes, window_round) =
            (&mut self.operands, &mut self.lanes, seat.round() + 1);
        let mut mover = HostMover {
            seat,
            tasks,
            operands,
            lanes,
            publisher: &mut self.publisher,
            direct: false,
            is_ahead: false,
            streams: streaming::outgrows_the_cache(tasks.iter().map(output_bytes).sum()),
            share,
            window_round,
        };
        match opening {
            OFFERS => Operands::offer(mover.seat, regions.clone()),
            STAGES => {}
            _ => (0..tasks.len())
                .try_for_each(|index| schedule(index, false).publish_first(&mut mover))?,
        }
        mover.seat.offer(opening);
        mover.seat.meet()?;
        let mut peers = (0..ranks).filter(|&peer| peer != party);
        let is_common = peers.all(|peer| mover.seat.offered::<u8>(peer) == opening);
        mover.is_ahead = is_common && opening == HAS_PUBLISHED;
        let direct = is_common
            && opening == OFFERS
            && (mover.operands.resolve(mover.seat, regions, true) || ranks == 1);
        mover.direct = direct;
        plan::run(tasks.len(), |index| schedule(index, direct), &mut mover)
            .map_err(|error| seat.fail(error))?;
        // A rank that gave up may have changed its input while the others were reading it.
        if direct { seat.check() } else { Ok(()) }
    }
}

impl Task<'_> {
    /// The length of a rank's inputs, if the task is best done in a single round.
    #[inline(always)]
    pub fn small_bytes(&self) -> Option<usize> {
        let (plan, bytes) = (&self.plan, self.inputs.len() * self.input_bytes());
        let divides = plan.reduces() && plan.is_divisible() && bytes > TINY_BYTES;
        let limit =
            if divides { SMALL_BYTES / plan.ranks.saturating_sub(1).max(1) } else { SMALL_BYTES };
        (bytes <= limit && !plan.varies()).then_some(bytes)
    }
}

struct HostMover<'a> {
    seat: &'a mut Seat,
    tasks: &'a [Task<'a>],
    operands: &'a mut Operands,
    lanes: &'a mut LaneLists,
    publisher: &'a mut Publisher,
    direct: bool,
    /// The schedule has not yet reached its first barrier, which the opening round has stood for.
    is_ahead: bool,
    /// The outputs are too long to stay in the cache.
    streams: bool,
    share: usize,
    /// The round that publishes the current window.
    window_round: u64,
}

impl Mover for HostMover<'_> {
    fn next_window(&mut self) {
        self.window_round = self.seat.round() + u64::from(!self.is_ahead);
    }

    fn end_window(&mut self) {
        self.seat.swap_stages();
    }

    fn transfer(
        &mut self,
        task: usize,
        reduce: bool,
        bytes: usize,
        sources: impl Iterator<Item = Place>,
        targets: impl Iterator<Item = Place>,
    ) -> Result<()> {
        if self.is_ahead {
            return Ok(());
        }
        let stage = |rank| self.seat.payload(rank, self.window_round, STAGE_BYTES) as usize;
        let address =
            |place| self.operands.address(self.tasks, task, place, self.share, stage) as *mut u8;
        let reducer = self.tasks[task].reducer.as_ref().filter(|_| reduce);
        let sources = sources.map(|place| address(place).cast_const());
        let targets = targets.map(|place| {
            let target = address(place);
            let streams = match place.area {
                Area::Stage if reduce || bytes < RACE_BYTES => false,
                // SAFETY: the copy is about to overwrite this room, and does not read it.
                Area::Stage => unsafe { self.publisher.streams_to(target) },
                _ => self.streams,
            };
            (target, streams)
        });
        // SAFETY: a schedule stays within the operands and stages, and gives each byte one writer
        // between two barriers. The rounds that are its barriers keep the board's rule 3.
        unsafe { self.lanes.transfer(reducer, bytes, sources, targets) }
    }

    fn barrier(&mut self, point: Point) -> Result<()> {
        // With nothing to publish, the round that opened the call has done this.
        if std::mem::take(&mut self.is_ahead) || self.direct && point == Point::BeforeWork {
            Ok(())
        } else {
            self.seat.step()
        }
    }
}
