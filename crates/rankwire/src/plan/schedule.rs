//! One party's share of a plan, as a sequence of transfers and barriers.
//!
//! A *party* acts for one or more ranks, whose memory it can always reach. If it can reach all the
//! others' too, the schedule is *direct*. Otherwise data passes through a *stage* of each rank,
//! one *window* of every block at a time, in three phases:
//!
//! 1. *Publish*: copy what other parties need from the inputs to the stages.
//! 2. *Work*: carry out the moves. Either each party serves its own receivers, or each of the
//!    plan's moves is *divided* among workers, each of which serves all receivers with its piece.
//! 3. *Collect*: copy the pieces that other workers left in the stages to the outputs.
//!
//! A direct schedule is the same with one window and nothing to publish or collect.

use std::iter::once;
use std::ops::Range;

use smallvec::SmallVec;

use super::{Move, Plan};
use crate::Result;

/// Pieces and lanes start on multiples of this where they can: no two share a pair of cache lines.
const ALIGNMENT: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Area {
    Input,
    Output,
    Stage,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub rank: usize,
    pub area: Area,
    pub offset: usize,
}

/// Where in the work a barrier is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Point {
    BeforeWork,
    Midway,
    AfterWork,
}

/// What an executor does for a schedule.
pub(crate) trait Mover {
    /// Switches to the other of the ranks' two stages, which nobody is still reading.
    fn next_window(&mut self);

    /// All parties call this when they have read a window that has no barrier after its work.
    fn end_window(&mut self) {}

    /// Writes the one source, or else the sources' reduction, to every target. `bytes` is not 0.
    /// Transfers between two barriers are independent of each other.
    fn transfer(
        &mut self,
        task: usize,
        reduce: bool,
        bytes: usize,
        sources: impl Iterator<Item = Place>,
        targets: impl Iterator<Item = Place>,
    ) -> Result<()>;

    fn barrier(&mut self, point: Point) -> Result<()>;
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Staging {
    Direct,
    /// Through stages of this many bytes, with room for a grain of every input block.
    Through(usize),
}

/// How a staged copy that is not divided moves the blocks that stay within a party.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kept {
    /// Along with the others.
    AtWork,
    /// As they are published, if the others get the same ones, which saves reading them twice.
    AtPublish,
    /// Before each window's barrier, while the party would otherwise wait for the others to publish.
    Ahead,
    /// After the last window, when no other party has to wait for it.
    AtEnd,
    /// Through the stage, as the others.
    Staged,
}

pub(crate) struct Schedule<'a> {
    /// Tells the mover which of the schedules that run together a transfer is for.
    pub task: usize,
    pub plan: &'a Plan<'a>,
    /// The plan's longest block.
    pub longest: usize,
    pub party: usize,
    pub party_of: &'a [usize],
    pub staging: Staging,
    /// Divides the moves among parties `0..workers`. The plan must be divisible, or else common and direct.
    /// A direct reduction must be divided if it can be in place: nobody may read what another overwrites.
    pub workers: Option<usize>,
    /// Transfers are cut only at multiples of this many bytes.
    pub grain: usize,
    pub kept: Kept,
}

/// Runs `tasks` schedules side by side, so that they share their barriers. All are staged alike.
pub(crate) fn run<'a>(
    tasks: usize,
    schedule: impl Fn(usize) -> Schedule<'a>,
    mover: &mut impl Mover,
) -> Result<()> {
    let schedules = SmallVec::<_, 8>::from_iter((0..tasks).map(schedule));
    let schedules = || schedules.iter();
    let closes =
        schedules().any(|task| task.workers.is_some() || matches!(task.staging, Staging::Direct));
    for window in 0..schedules().map(|task| task.windows()).max().unwrap_or(0) {
        mover.next_window();
        schedules().try_for_each(|task| task.publish(mover, &task.window(window)))?;
        mover.barrier(Point::BeforeWork)?;
        schedules().try_for_each(|task| task.work(mover, &task.window(window)))?;
        if closes {
            mover.barrier(Point::AfterWork)?;
            schedules().try_for_each(|task| task.collect(mover, &task.window(window)))?;
        } else {
            mover.end_window();
        }
    }
    schedules().try_for_each(|task| task.finish(mover))
}

impl Schedule<'_> {
    /// With `kept` changed to `AtWork` where it does not apply. Only such a schedule can be run.
    #[inline]
    pub fn settled(self) -> Self {
        let (plan, is_staged) = (self.plan, matches!(self.staging, Staging::Through(_)));
        let applies = is_staged && self.workers.is_none() && !plan.reduces();
        let kept = match self.kept {
            Kept::AtPublish if plan.addressed || plan.receivers().all(|to| self.is_own(to)) => {
                Kept::AtWork
            }
            kept if applies => kept,
            _ => Kept::AtWork,
        };
        Self { kept, ..self }
    }

    fn own_receivers(&self) -> impl Iterator<Item = usize> + Clone {
        self.plan.receivers().filter(|&to| self.is_own(to))
    }

    /// The longest window.
    fn lane(&self) -> usize {
        match self.staging {
            Staging::Direct => self.longest,
            Staging::Through(stage) => {
                let room = stage / self.plan.input_blocks();
                let unit = if room < ALIGNMENT { self.grain } else { self.unit() };
                (room / unit * unit).min(self.longest.next_multiple_of(unit))
            }
        }
    }

    fn windows(&self) -> usize {
        if self.longest == 0 { 1 } else { self.longest.div_ceil(self.lane()) }
    }

    fn window(&self, index: usize) -> Window {
        let lane = self.lane();
        let start = (index * lane).min(self.longest);
        Window { start, bytes: lane.min(self.longest - start), lane }
    }

    fn unit(&self) -> usize {
        if self.grain.is_power_of_two() { self.grain.max(ALIGNMENT) } else { self.grain }
    }

    fn is_own(&self, rank: usize) -> bool {
        self.party_of[rank] == self.party
    }

    /// The part of a divided window that this party works on.
    fn piece(&self, window: &Window, workers: usize) -> Range<usize> {
        let share = window.bytes.div_ceil(workers).next_multiple_of(self.unit());
        let edge = |worker: usize| (worker * share).min(window.bytes);
        edge(self.party)..edge(self.party + 1)
    }

    fn others_pieces(&self, window: &Window, workers: usize) -> [Range<usize>; 2] {
        let own = self.piece(window, workers);
        [0..own.start, own.end..window.bytes]
    }

    /// What `run` does before its first barrier, which needs no other party.
    pub fn publish_first(&self, mover: &mut impl Mover) -> Result<()> {
        self.publish(mover, &self.window(0))
    }

    fn publish(&self, mover: &mut impl Mover, window: &Window) -> Result<()> {
        if matches!(self.staging, Staging::Direct) {
            return Ok(());
        }
        let plan = self.plan;
        for rank in plan.senders.clone().filter(|&rank| self.is_own(rank)) {
            let place = |area, offset| Place { rank, area, offset };
            if let Some(workers) = self.workers {
                for piece in self.others_pieces(window, workers) {
                    let input = place(Area::Input, window.start + piece.start);
                    self.copy(mover, piece.len(), input, once(place(Area::Stage, piece.start)))?;
                }
                continue;
            }
            let readers =
                plan.readers_of(rank).filter(|&to| !self.is_own(to) || self.kept == Kept::Staged);
            let also = self.own_receivers().filter(|_| self.kept == Kept::AtPublish);
            let outputs = also.map(|to| self.output_for(rank, to, window));
            for to in readers.take(plan.input_blocks()) {
                let block = plan.block(rank, to);
                let input = place(Area::Input, block.start + window.start);
                let stage = place(Area::Stage, self.lane_for(window, rank, to));
                let targets = once(stage).chain(outputs.clone());
                self.copy(mover, window.within(block.len()), input, targets)?;
            }
        }
        self.keep(mover, Kept::Ahead, window)
    }

    /// Where a window of the block from `from` lies in the output of `to`.
    fn output_for(&self, from: usize, to: usize, window: &Window) -> Place {
        let block = self.plan.moves_into(to).nth(from - self.plan.senders.start);
        let offset = block.expect("a copy has a move for each sender").target + window.start;
        Place { rank: to, area: Area::Output, offset }
    }

    /// Where in the stage of `from` its block for `to` lies. Two ranks use the same lane for each other.
    fn lane_for(&self, window: &Window, from: usize, to: usize) -> usize {
        let ahead = if to < from { to + self.plan.ranks - from } else { to - from };
        if self.plan.addressed { ahead * window.lane } else { 0 }
    }

    fn work(&self, mover: &mut impl Mover, window: &Window) -> Result<()> {
        let plan = self.plan;
        let mut own = self.own_receivers();
        if let Some(workers) = self.workers {
            self.serve(mover, window, self.piece(window, workers), plan.receivers())
        } else if plan.is_common() {
            self.serve(mover, window, 0..window.bytes, own)
        } else {
            own.try_for_each(|to| self.serve(mover, window, 0..window.bytes, once(to)))
        }
    }

    /// Carries out `piece` of the window for `receivers`, who all get the same bytes.
    fn serve(
        &self,
        mover: &mut impl Mover,
        window: &Window,
        piece: Range<usize>,
        receivers: impl Iterator<Item = usize> + Clone,
    ) -> Result<()> {
        let Some(first) = receivers.clone().next() else { return Ok(()) };
        let kept = self.kept;
        let place = |rank, area, offset| {
            let is_staged = !self.is_own(rank) || kept == Kept::Staged && area == Area::Input;
            if matches!(self.staging, Staging::Direct) || !is_staged {
                Place { rank, area, offset: offset + window.start + piece.start }
            } else {
                Place {
                    rank,
                    area: Area::Stage,
                    offset: self.lane_for(window, rank, first) + piece.start,
                }
            }
        };
        for Move { from, source, target, bytes } in self.plan.moves_into(first) {
            let bytes = window.within(bytes).min(piece.end).saturating_sub(piece.start);
            let is_left_out = matches!(kept, Kept::AtPublish | Kept::Ahead | Kept::AtEnd)
                && self.is_own(from.start);
            if bytes > 0 && !is_left_out {
                let sources = from.map(|rank| place(rank, Area::Input, source));
                let targets = receivers.clone().map(|rank| place(rank, Area::Output, target));
                mover.transfer(self.task, self.plan.reduces(), bytes, sources, targets)?;
            }
        }
        Ok(())
    }

    fn collect(&self, mover: &mut impl Mover, window: &Window) -> Result<()> {
        let staged = matches!(self.staging, Staging::Through(_));
        let pieces =
            self.workers.filter(|_| staged).map(|workers| self.others_pieces(window, workers));
        for piece in pieces.into_iter().flatten() {
            for rank in self.own_receivers() {
                let place = |area, offset| Place { rank, area, offset };
                let output = place(Area::Output, window.start + piece.start);
                self.copy(mover, piece.len(), place(Area::Stage, piece.start), once(output))?;
            }
        }
        Ok(())
    }

    fn finish(&self, mover: &mut impl Mover) -> Result<()> {
        self.keep(mover, Kept::AtEnd, &Window { start: 0, bytes: self.longest, lane: 0 })
    }

    /// Copies a window of the blocks that stay within the party, if this is `when`.
    fn keep(&self, mover: &mut impl Mover, when: Kept, window: &Window) -> Result<()> {
        for to in self.own_receivers().take_while(|_| self.kept == when) {
            for Move { from, source, target, bytes } in self.plan.moves_into(to) {
                if self.is_own(from.start) {
                    let place =
                        |rank, area, offset| Place { rank, area, offset: offset + window.start };
                    let (input, output) =
                        (place(from.start, Area::Input, source), place(to, Area::Output, target));
                    self.copy(mover, window.within(bytes), input, once(output))?;
                }
            }
        }
        Ok(())
    }

    fn copy(
        &self,
        mover: &mut impl Mover,
        bytes: usize,
        source: Place,
        targets: impl Iterator<Item = Place>,
    ) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        mover.transfer(self.task, false, bytes, once(source), targets)
    }
}

/// The same range of bytes in every block.
struct Window {
    start: usize,
    bytes: usize,
    /// How far apart the blocks of one sender lie in its stage.
    lane: usize,
}

impl Window {
    /// How much of a block of `bytes` the window covers.
    fn within(&self, bytes: usize) -> usize {
        bytes.saturating_sub(self.start).min(self.bytes)
    }
}
