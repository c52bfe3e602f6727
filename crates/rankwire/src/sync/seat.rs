//! One rank's place at a board, and the *round*: each rank posts a number, its call and a payload,
//! then waits for the others' posts. Barrier, mismatch check and small messages are this one step.
//!
//! A board is for the ranks of a group that are on one host, and numbers them by their places there.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::protocol::Stages;
use super::{Board, INLINE_BYTES, STAGE_BYTES, Ticket, Wait, Waiter, Work};
use crate::call::{Call, Operation};
use crate::error::Report;
use crate::membership::{Generation, Label, Process};
use crate::net::Line;
use crate::plan::Roster;
use crate::settings::Switches;
use crate::trace::{self, Span};
use crate::{Error, MAX_WORLD_RANKS, Result};

/// Looks at a peer's slot before the wait loop, which reads the clock, takes over.
const QUICK_LOOKS: u32 = 200;

/// The most collectives in one batch, and the most arrays that a rank can pass at once.
pub const MAX_BATCH: usize = 64;

/// Tells one rank's hold on one group from every other in the process.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Token(u64);

impl Token {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

pub(crate) struct Seat {
    board: Arc<Board>,
    rank: usize,
    /// The last round that this rank posted.
    round: u64,
    stages: Stages,
    /// The call that it is in.
    call: Call,
    /// That call's, while a trace is recorded.
    span: Option<Span>,
    poison: Option<Box<Error>>,
    generation: Generation,
    /// It has not yet seen the others' posts for its last round.
    ahead: bool,
    /// Rounds that it posted ahead and that were refused, until they are collected.
    refusals: Vec<(u64, Error)>,
    pub crowded: bool,
    /// Calls that differ count as refused, and leave the group usable.
    pub survives_mismatches: bool,
    pub timeout: Option<Duration>,
    pub switches: Switches,
    /// The same on all ranks of the group, and on no other group of the world.
    pub group: u64,
    pub token: Token,
    /// The whole group, and this rank's number in it.
    pub roster: Arc<Roster>,
    pub group_rank: usize,
    /// To its ranks on other hosts, if it has any.
    pub line: Option<Arc<Line>>,
    process: Arc<Process>,
}

impl Seat {
    pub fn new(
        process: Arc<Process>,
        memory: Arc<OwnedFd>,
        group: u64,
        roster: Arc<Roster>,
        group_rank: usize,
    ) -> Result<Self> {
        let members = roster.around(group_rank).iter().map(|&rank| roster.world_rank(rank));
        let rank = roster.place_near(group_rank, group_rank).expect("it is on its own host");
        let board = Arc::new(Board::open(memory, members.collect(), rank)?);
        process.observe(Arc::downgrade(&board) as _);
        let mut seat = Self {
            line: None,
            roster,
            group_rank,
            board,
            rank,
            round: process.settings.count_from,
            stages: Stages::default(),
            span: None,
            call: Call::new(Operation::Join),
            poison: None,
            ahead: false,
            refusals: Vec::new(),
            generation: process.generation,
            crowded: true,
            survives_mismatches: false,
            timeout: process.settings.timeout,
            switches: process.settings.switches,
            group,
            token: Token::new(),
            process,
        };
        seat.line = Line::open(&seat);
        Ok(seat)
    }

    /// This rank's seat in the `group` of these `ranks` of its own, with the same settings.
    pub fn in_part(&self, memory: Arc<OwnedFd>, group: u64, ranks: &[usize]) -> Result<Self> {
        let rank = ranks.iter().position(|&rank| rank == self.group_rank).expect("it is one");
        let (process, roster) = (Arc::clone(&self.process), Arc::new(self.roster.part(ranks)));
        let mut seat = Self::new(process, memory, group, roster, rank)?;
        (seat.crowded, seat.timeout, seat.switches) = (self.crowded, self.timeout, self.switches);
        Ok(seat)
    }

    /// An identity that no other group of the world has. It ends in the drawer's world rank.
    pub fn draw_group(world_rank: usize) -> u64 {
        static GROUPS: AtomicU64 = AtomicU64::new(1);
        GROUPS.fetch_add(1, Relaxed) * MAX_WORLD_RANKS as u64 + world_rank as u64
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.board.size()
    }

    pub fn world_rank(&self) -> usize {
        self.board.members[self.rank]
    }

    #[inline]
    pub fn round(&self) -> u64 {
        self.round
    }

    pub fn call(&self) -> Call {
        self.call
    }

    #[inline]
    pub fn board(&self) -> &Arc<Board> {
        &self.board
    }

    pub fn process(&self) -> &Arc<Process> {
        &self.process
    }

    /// A name for something that `owner` shares in `round`.
    pub fn label(&self, round: u64, owner: usize) -> Label {
        Label { group: self.group, round, owner: self.board.members[owner] as u64 }
    }

    /// Starts a call. Nothing on the board may be written unless this succeeds.
    #[inline(always)]
    pub fn enter(&mut self, call: Call) -> Result<()> {
        self.begin_span(call);
        if self.ahead {
            self.catch_up()?;
        }
        self.call = call;
        self.check()
    }

    #[inline(always)]
    pub fn begin_span(&mut self, call: Call) {
        if trace::is_on() {
            self.switch_span(Some(call));
        }
    }

    #[inline(always)]
    pub fn end_span(&mut self) {
        if trace::is_on() {
            self.switch_span(None);
        }
    }

    #[cold]
    fn switch_span(&mut self, next: Option<Call>) {
        self.span = None;
        self.span = next.and_then(|call| Span::begin(self.world_rank(), call, None));
    }

    /// Marks the call that has been entered as going into a graph.
    pub fn mark_captured(&mut self) {
        self.call = self.call.captured(true);
    }

    /// For the GPU work that the next round may queue.
    pub fn next_ticket(&self) -> Ticket {
        Ticket {
            board: Arc::clone(&self.board),
            rank: self.rank,
            work: Work::Rounds,
            number: self.round + 1,
        }
    }

    pub fn waiter(&self) -> Waiter<'_> {
        Waiter::new(&self.board, self.rank, &self.process, self.crowded, self.timeout)
    }

    /// Fails if the group is poisoned.
    #[inline(always)]
    pub fn check(&mut self) -> Result<()> {
        if self.poison.is_some() || self.generation.is_inherited() || self.board.has_fault() {
            return Err(self.why_unusable());
        }
        Ok(())
    }

    #[cold]
    fn why_unusable(&mut self) -> Error {
        if self.generation.is_inherited() {
            return Error::Forked;
        }
        let error = self.poison.as_deref().cloned().or_else(|| self.board.fault());
        self.poisoned(error.expect("the group is poisoned or has a fault"))
    }

    pub fn is_poisoned(&self) -> bool {
        self.poison.is_some()
    }

    /// Records that this rank has given up (rule 4).
    #[cold]
    pub fn poisoned(&mut self, error: Error) -> Error {
        if self.poison.is_none() {
            self.process.blame_for(&error);
            self.board.give_up(self.rank, &error);
            self.poison = Some(Box::new(error.clone()));
        }
        error
    }

    /// Stops the group because this rank cannot finish what the others have started.
    #[cold]
    pub fn fail(&mut self, error: Error) -> Error {
        if self.poison.is_none() {
            self.board.stop(self.rank, &error);
        }
        self.why_unusable()
    }

    /// Where `rank` keeps a payload of `bytes` for `round`.
    #[inline]
    pub fn payload(&self, rank: usize, round: u64, bytes: usize) -> *mut u8 {
        debug_assert!(bytes <= STAGE_BYTES);
        if bytes <= INLINE_BYTES {
            self.board.post(rank, round).inline.get().cast()
        } else {
            self.stage(rank, round)
        }
    }

    #[inline]
    fn stage(&self, rank: usize, round: u64) -> *mut u8 {
        self.board.stage(self.stages.place(rank, round))
    }

    /// Ends this rank's use of the last round's stages. All ranks must call it, and none may have
    /// read its own stage (rule 6).
    #[inline]
    pub fn swap_stages(&mut self) {
        if self.size() == 2 {
            self.stages.swap(self.round);
        }
    }

    /// Has the next round use the last one's stages. All ranks must call it, and none may have
    /// touched those (rule 6).
    #[inline]
    pub fn keep_stages(&mut self) {
        self.stages.keep();
    }

    /// A round in which all ranks must be in the same call.
    #[inline(always)]
    pub fn meet(&mut self) -> Result<()> {
        self.post(self.call)?;
        self.compare_calls()
    }

    #[inline(always)]
    fn compare_calls(&mut self) -> Result<()> {
        for peer in self.peers() {
            if self.call_of(peer) != self.call {
                return Err(self.disagreement());
            }
        }
        Ok(())
    }

    /// The first half of [`meet`](Self::meet), which does not wait. Returns the round.
    pub fn post_ahead(&mut self) -> u64 {
        self.publish(self.call);
        self.board.wake_sleepers();
        self.ahead = true;
        self.round
    }

    /// The second half. Other calls may have come in between.
    pub fn collect(&mut self, round: u64) -> Result<()> {
        if self.ahead {
            self.catch_up()?
        } else {
            self.check()?
        }
        let refused = self.refusals.iter().position(|refusal| refusal.0 == round);
        refused.map_or(Ok(()), |index| Err(self.refusals.swap_remove(index).1))
    }

    fn catch_up(&mut self) -> Result<()> {
        self.ahead = false;
        match self.check().and_then(|()| self.see_posts()).and_then(|()| self.compare_calls()) {
            Err(refusal @ Error::Refused { .. }) => self.refusals.push((self.round, refusal)),
            outcome => return outcome,
        }
        Ok(())
    }

    /// A later round of a call that the ranks have agreed on.
    pub fn step(&mut self) -> Result<()> {
        self.post(self.call)
    }

    /// Takes the place of [`meet`](Self::meet) on a rank that cannot go through with the call, so
    /// that the others learn why. The group stays usable.
    #[cold]
    pub fn refuse(&mut self, error: Error) -> Error {
        let text = Report::new(self.world_rank(), &error.as_refusal_by(self.world_rank())).encode();
        // SAFETY: by rule 3 this rank owns its next stage, which is longer than the text.
        unsafe { self.stage(self.rank, self.round + 1).copy_from(text.as_ptr(), text.len()) };
        match self.post(self.call.refused()).err().unwrap_or_else(|| self.disagreement()) {
            Error::Refused { .. } => error,
            worse => worse,
        }
    }

    #[inline(always)]
    fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.rank;
        (0..self.size() - 1).map(move |other| other + usize::from(other >= rank))
    }

    #[inline]
    fn call_of(&self, rank: usize) -> Call {
        // SAFETY: called after a completed round, whose slots stay as they are by rule 3.
        unsafe { self.board.post(rank, self.round).slot.value() }
    }

    #[inline]
    fn has_posted(&self, rank: usize) -> bool {
        self.board.post(rank, self.round).slot.has(self.round)
    }

    #[inline(always)]
    fn post(&mut self, call: Call) -> Result<()> {
        self.publish(call);
        self.see_posts()
    }

    #[inline(always)]
    fn publish(&mut self, call: Call) {
        self.round += 1;
        // SAFETY: this is rule 3, which `see_posts` and `catch_up` keep.
        unsafe { self.board.post(self.rank, self.round).slot.post(self.round, call) };
    }

    #[inline(always)]
    fn see_posts(&mut self) -> Result<()> {
        let mut looks = if self.crowded { 0 } else { QUICK_LOOKS };
        for peer in self.peers() {
            while !self.has_posted(peer) {
                if looks == 0 {
                    self.await_posts()?;
                    break;
                }
                looks -= 1;
                std::hint::spin_loop();
            }
        }
        // Sleepers wait for all posts, so only a rank that has seen them all needs to ring.
        self.board.wake_sleepers();
        Ok(())
    }

    #[cold]
    fn await_posts(&mut self) -> Result<()> {
        let late = || self.peers().filter(|&peer| !self.has_posted(peer));
        let all_posted = || {
            late().try_fold(true, |all, peer| {
                let gone = |how| Error::Gone { rank: self.board.members[peer], how };
                let why = || self.board.reason(peer).or(self.board.departure(peer).map(gone));
                Ok(all & self.board.post(peer, self.round).slot.expect(self.round, why)?)
            })
        };
        let waiting = || {
            Wait::on(
                format_args!("in {} for", self.call),
                late().map(|peer| self.board.members[peer]),
            )
        };
        self.waiter().until(true, all_posted, waiting).map_err(|error| self.poisoned(error))
    }

    /// Explains a round in which the calls differ or are refused. All ranks reach the same verdict.
    #[cold]
    fn disagreement(&mut self) -> Error {
        let calls: Vec<_> = (0..self.size()).map(|rank| self.call_of(rank)).collect();
        let refuser = calls.iter().position(|call| call.is_refused());
        let differs = |call: &Call| match refuser {
            // The arguments of a refused call may be what is wrong with it.
            Some(_) => !call.same_operation(calls[0]),
            None => *call != calls[0],
        };
        if let Some(other) = calls.iter().position(differs) {
            return self.mismatch([0, other], self.describe([0, other]));
        }
        let refuser = refuser.expect("the calls differ or one is refused");
        // SAFETY: `refuse` left a report in this round's stage, which is longer and stays by rule 3.
        let text =
            unsafe { std::slice::from_raw_parts(self.stage(refuser, self.round), Report::BYTES) };
        Report::decode(self.board.members[refuser], text)
    }

    /// Where `rank` lists the calls that a batch stands for: at the end of its stage, which the
    /// first round of a call does not fill. Others look only to explain a mismatch.
    fn parts(&self, rank: usize, round: u64) -> *mut Call {
        self.stage(rank, round).wrapping_add(STAGE_BYTES - MAX_BATCH * size_of::<Call>()).cast()
    }

    /// As `enter`, for several calls at once.
    pub fn enter_batch(
        &mut self,
        operation: Operation,
        calls: impl ExactSizeIterator<Item = Call> + Clone,
    ) -> Result<()> {
        self.enter(Call::batch(operation, calls.clone()))?;
        for (index, call) in calls.take(MAX_BATCH).enumerate() {
            // SAFETY: by rule 3 this rank owns its next stage, which has room for `MAX_BATCH` calls.
            unsafe { self.parts(self.rank, self.round + 1).add(index).write(call) };
        }
        Ok(())
    }

    fn describe(&self, ranks: [usize; 2]) -> [String; 2] {
        let parts = |rank| {
            let len = self.call_of(rank).parts().unwrap_or(0).min(MAX_BATCH);
            // SAFETY: the rank listed this many parts for this round, and they stay by rule 3.
            unsafe { std::slice::from_raw_parts(self.parts(rank, self.round), len) }
        };
        Call::describe(ranks.map(|rank| self.call_of(rank)), ranks.map(parts))
    }

    /// Poisons the group on a disagreement that all its ranks have seen in this round.
    #[cold]
    pub fn mismatch(&mut self, ranks: [usize; 2], calls: [String; 2]) -> Error {
        self.differ(ranks.map(|rank| self.board.members[rank]), calls)
    }

    /// As `mismatch`, with world ranks.
    #[cold]
    pub fn differ(&mut self, ranks: [usize; 2], calls: [String; 2]) -> Error {
        let error = Error::Mismatch { ranks, calls };
        if self.survives_mismatches { error.as_refusal_by(ranks[1]) } else { self.poisoned(error) }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            self.board.depart(self.rank, std::thread::panicking());
        }
    }
}
