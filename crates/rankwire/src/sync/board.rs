//! A group's shared memory: a header, a desk for each rank, two stages for each rank, and a
//! pigeonhole for each pair. The file goes on from there with the segments that hold messages.
//!
//! The rules, which [`Seat`](super::Seat) keeps:
//!
//! 1. Rounds are numbered from 1, in 64 bits. Round `k` uses slot and stage `k % 2` of each rank.
//! 2. A rank fills its slot and stage, then stores `k` in the slot with release order. Others read
//!    them only after loading at least `k` with acquire order.
//! 3. A rank starts to fill for round `k` only after it has seen every rank in round `k - 1`. All
//!    have then finished with round `k - 2`, so no closing barrier is needed.
//! 4. A rank that gives up never starts another round, and leaves its *reason* for those that do.
//! 5. A mismatch or a departure makes ranks give up between calls. Whatever else does is first
//!    raised as the group's *fault*, which is never cleared and ends every wait, on the host and on
//!    the GPU.
//! 6. Two ranks that have read only each other's stage in a round may both *swap*, and ranks that
//!    have touched no stage in it may all *keep* theirs: see `Stages`.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use super::Work;
use super::protocol::{Bell, Note, Presence, Slot};
use crate::call::Call;
use crate::cuda::{Gpu, Pinned};
use crate::error::Report;
use crate::membership::Observer;
use crate::memory::shared::{self, Mapping};
use crate::{Departure, Error, Result};

/// The payload that fits in the cache line that announces it.
pub(crate) const INLINE_BYTES: usize = 32;
/// The size of one stage. Two of them and the data in use fit in a core's L2 cache.
pub(crate) const STAGE_BYTES: usize = 128 << 10;

/// Processors fetch cache lines in pairs.
#[repr(C, align(128))]
struct Apart<T>(T);

#[repr(C)]
struct Header {
    fault: Apart<AtomicU64>,
    bell: Apart<Bell>,
    /// The length of all segments together.
    segment_bytes: Apart<AtomicU64>,
    /// See `turns`.
    turn: Apart<AtomicU64>,
    /// The identity of the group that it has been shrunk to, or 0.
    successor: AtomicU64,
}

#[repr(C, align(128))]
pub(super) struct Post {
    pub slot: Slot<Call>,
    pub inline: UnsafeCell<[u8; INLINE_BYTES]>,
}

#[repr(C)]
struct Desk {
    posts: [Post; 2],
    /// Words that GPU streams wait on. Streams write only the low half, so what a fault writes to
    /// the high half stays, and ends every wait.
    relay_flags: [[Apart<[AtomicU32; 2]>; 3]; 2],
    status: Apart<Status>,
    card: Card,
    /// The fault that the rank raised, and why it gave up.
    fault: Note<{ Report::BYTES }>,
    reason: Note<{ Report::BYTES }>,
}

#[repr(C)]
struct Status {
    presence: Presence,
    /// By kind of work: the number of the last that the rank queued, and that it saw finish.
    gpu_queued: [AtomicU64; 2],
    gpu_finished: [AtomicU64; 2],
}

/// What a rank says of its GPU, once it has used it for a message.
#[repr(C)]
pub(crate) struct Card {
    /// How many of the identities have been written.
    pub len: AtomicU64,
    /// Its own, then those of the other GPUs that it can address.
    pub uuids: [[AtomicU64; 2]; 32],
}

/// What one rank keeps about the messages from one other.
#[repr(C)]
pub(crate) struct Pigeonhole {
    /// Where the sender's first envelope is, or 0.
    pub first: AtomicU64,
    /// How many receives have been started and not finished.
    pub expected: AtomicU64,
}

/// What stops a whole group.
#[derive(Clone, Copy)]
pub(crate) enum Fault {
    Died = 1,
    Abandoned,
    /// A stream or kernel waits for a signal from a rank that has left.
    Left,
    /// It is on the culprit's desk.
    Noted,
}

pub(crate) struct Board {
    mapping: Mapping,
    pub file: Arc<OwnedFd>,
    /// The world rank of each rank.
    pub members: Box<[usize]>,
    stages_at: usize,
}

impl Board {
    fn control_bytes(size: usize) -> usize {
        (size_of::<Header>() + size * size_of::<Desk>())
            .next_multiple_of(rustix::param::page_size())
    }

    fn bytes(size: usize) -> usize {
        Self::control_bytes(size) + size * (2 * STAGE_BYTES + Self::row_bytes(size))
    }

    /// Of one rank's pigeonholes.
    fn row_bytes(size: usize) -> usize {
        (size * size_of::<Pigeonhole>()).next_multiple_of(size_of::<Apart<u8>>())
    }

    pub fn create(size: usize) -> Result<OwnedFd> {
        let file = shared::create(Self::bytes(size))?;
        shared::take_pages(file.as_fd(), 0, Self::control_bytes(size)).map(|()| file)
    }

    /// Each rank takes its own pages, so that they are on its NUMA node.
    pub fn open(file: Arc<OwnedFd>, members: Box<[usize]>, rank: usize) -> Result<Self> {
        let (size, stages_at) = (members.len(), Self::control_bytes(members.len()));
        let mapping = Mapping::new(file.as_fd(), Self::bytes(size))?;
        let board = Self { mapping, file, stages_at, members };
        for (at, bytes) in
            [(board.stage_at(rank), 2 * STAGE_BYTES), (board.row_at(rank), Self::row_bytes(size))]
        {
            shared::take_pages(board.file.as_fd(), at as u64, bytes)?;
        }
        Ok(board)
    }

    /// Where a rank's two stages start.
    #[inline]
    fn stage_at(&self, rank: usize) -> usize {
        self.stages_at + rank * 2 * STAGE_BYTES
    }

    #[inline]
    fn row_at(&self, rank: usize) -> usize {
        self.stage_at(self.size()) + rank * Self::row_bytes(self.size())
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the mapping starts with a header, for which any bytes are valid.
        unsafe { &*self.mapping.start().cast() }
    }

    #[inline]
    fn desks(&self) -> &[Desk] {
        // SAFETY: the desks follow the header. Any bytes are valid, and all fields are cells.
        unsafe {
            std::slice::from_raw_parts(
                self.mapping.start().add(size_of::<Header>()).cast(),
                self.size(),
            )
        }
    }

    #[inline]
    pub(super) fn post(&self, rank: usize, round: u64) -> &Post {
        &self.desks()[rank].posts[Slot::<Call>::turn(round)]
    }

    #[inline]
    pub(super) fn stage(&self, (rank, turn): (usize, usize)) -> *mut u8 {
        self.mapping.start().wrapping_add(self.stage_at(rank) + turn * STAGE_BYTES)
    }

    #[inline]
    pub fn pigeonhole(&self, to: usize, from: usize) -> &Pigeonhole {
        let size = self.size();
        assert!(to < size && from < size);
        // SAFETY: it lies within the mapping. Any bytes are valid, and all fields are cells.
        unsafe { &*self.mapping.start().add(self.row_at(to)).cast::<Pigeonhole>().add(from) }
    }

    pub fn card(&self, rank: usize) -> &Card {
        &self.desks()[rank].card
    }

    /// An offset in the file that no rank has had. It and `bytes` are multiples of `alignment`.
    pub fn claim_segment(&self, bytes: usize, alignment: usize) -> u64 {
        Self::bytes(self.size()).next_multiple_of(alignment) as u64
            + self.header().segment_bytes.0.fetch_add(bytes as u64, Relaxed)
    }

    /// Lets `gpu` address the header and the desks.
    pub fn pin_control(&self, gpu: Gpu) -> Result<Pinned> {
        self.mapping.pin(gpu, self.stages_at)
    }

    /// A word that is not 0 once there is a fault.
    pub fn fault_word(&self) -> *const u8 {
        self.header().fault.0.as_ptr().cast()
    }

    pub fn relay_flag(&self, party: usize, replayed: bool, which: usize) -> *const u8 {
        self.desks()[party].relay_flags[usize::from(replayed)][which].0.as_ptr().cast()
    }

    #[inline]
    pub fn has_fault(&self) -> bool {
        self.header().fault.0.load(Acquire) != 0
    }

    pub fn fault(&self) -> Option<Error> {
        let word = self.header().fault.0.load(Acquire);
        let (kind, culprit) = (word as u32, (word >> 32) as usize);
        let kinds = [Fault::Died, Fault::Abandoned, Fault::Left, Fault::Noted];
        let how = match kinds.into_iter().find(|&fault| fault as u32 == kind)? {
            Fault::Died => Departure::Died,
            Fault::Abandoned => Departure::Abandoned,
            Fault::Left => Departure::Left,
            Fault::Noted => return self.read(culprit, &self.desks()[culprit].fault),
        };
        Some(Error::Gone { rank: self.members[culprit], how })
    }

    /// Stops the group because of `culprit`. The first fault is the one that all ranks report.
    pub fn raise(&self, fault: Fault, culprit: usize) {
        let word = (culprit as u64) << 32 | fault as u64;
        let _ = self.header().fault.0.compare_exchange(0, word, SeqCst, SeqCst);
        for flag in self.desks().iter().flat_map(|desk| desk.relay_flags.as_flattened()) {
            flag.0[1].store(1, Release);
        }
        self.wake_sleepers();
    }

    /// Stops the group with an error of `rank`, which must be of this process.
    pub fn stop(&self, rank: usize, error: &Error) {
        self.desks()[rank].fault.write(&Report::new(self.members[rank], error).encode());
        self.raise(Fault::Noted, rank);
    }

    /// Says why `rank` will post no more rounds.
    pub(super) fn give_up(&self, rank: usize, reason: &Error) {
        self.desks()[rank].reason.write(&Report::new(self.members[rank], reason).encode());
        self.wake_sleepers();
    }

    pub fn reason(&self, rank: usize) -> Option<Error> {
        self.read(rank, &self.desks()[rank].reason)
    }

    #[inline]
    fn read(&self, rank: usize, note: &Note<{ Report::BYTES }>) -> Option<Error> {
        note.read(|bytes| Report::decode(self.members[rank], bytes))
    }

    #[inline]
    pub(super) fn presence(&self, rank: usize) -> &Presence {
        &self.desks()[rank].status.0.presence
    }

    pub fn depart(&self, rank: usize, panicked: bool) {
        self.presence(rank).depart(panicked);
        self.wake_sleepers();
    }

    #[inline]
    pub fn departure(&self, rank: usize) -> Option<Departure> {
        let how = |panicked| if panicked { Departure::Panicked } else { Departure::Left };
        self.presence(rank).departure().map(how)
    }

    pub(super) fn turn(&self) -> &AtomicU64 {
        &self.header().turn.0
    }

    pub(super) fn announce_successor(&self, group: u64) {
        self.header().successor.store(group, Release);
        self.wake_sleepers();
    }

    pub(super) fn successor(&self) -> Option<u64> {
        Some(self.header().successor.load(Acquire)).filter(|&group| group != 0)
    }

    pub(super) fn note_gpu_queued(&self, rank: usize, work: Work, number: u64) {
        self.desks()[rank].status.0.gpu_queued[work as usize].store(number, Release);
    }

    pub fn note_gpu_finished(&self, rank: usize, work: Work, number: u64) {
        self.desks()[rank].status.0.gpu_finished[work as usize].fetch_max(number, Release);
    }

    pub(super) fn gpu_finished(&self, rank: usize, work: Work) -> u64 {
        self.desks()[rank].status.0.gpu_finished[work as usize].load(Acquire)
    }

    /// Whether the rank has queued work that it has not seen finish.
    pub fn gpu_is_busy(&self, rank: usize) -> bool {
        let queued = |work| self.desks()[rank].status.0.gpu_queued[work as usize].load(Acquire);
        [Work::Rounds, Work::Messages]
            .into_iter()
            .any(|work| queued(work) > self.gpu_finished(rank, work))
    }

    /// Call this after a store that a sleeper may be waiting for.
    #[inline]
    pub fn wake_sleepers(&self) {
        self.header().bell.0.ring();
    }

    /// As `wake_sleepers`, for what they do not count on being told of.
    #[inline]
    pub fn nudge_sleepers(&self) {
        self.header().bell.0.nudge();
    }

    /// Sleeps for at most `longest`, unless there is `news`. May return early.
    pub(super) fn sleep<T>(
        &self,
        longest: Duration,
        news: impl FnOnce() -> Option<T>,
    ) -> Option<T> {
        self.header().bell.0.sleep(longest, news)
    }
}

impl Observer for Board {
    fn ranks_ended(&self, ranks: Range<usize>, how: Departure) {
        for rank in (0..self.size()).filter(|&rank| ranks.contains(&self.members[rank])) {
            self.presence(rank).note_end_of_process();
            match (how, self.gpu_is_busy(rank)) {
                (Departure::Left, false) => self.depart(rank, false),
                (Departure::Left, true) => self.raise(Fault::Abandoned, rank),
                (_, false) if self.departure(rank).is_some() => {}
                _ => self.raise(Fault::Died, rank),
            }
        }
    }
}
