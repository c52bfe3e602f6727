//! A group, as users hold it. Its operations are in `ops`.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use crate::call::{Call, Operation};
use crate::exact::GpuAdder;
use crate::mail::Mail;
use crate::member::{GpuChoice, Member};
use crate::memory::Ledger;
use crate::ops::Backlog;
use crate::sync::{Seat, Token};
use crate::{Gpu, GpuPath, Memory, Result, Stream, Traffic};

/// An ordered set of ranks that call collectives together, as one of them sees it.
///
/// All members must make the same calls in the same order, and a call returns only once all have
/// made it. Dropping a group leaves it, without waiting.
///
/// A rank can also hold a group that it is [outside](Self::is_member). Its collectives there return
/// at once and change nothing.
pub struct Group {
    pub(crate) token: Token,
    rank: usize,
    size: usize,
    /// None outside the group, and while the backlog has it.
    pub(crate) member: Option<Box<Member>>,
    /// Made by the first non-blocking call.
    pub(crate) backlog: Option<Arc<Backlog>>,
    /// None outside the group. Messages do not wait for the backlog.
    pub(crate) mail: Option<Arc<Mail>>,
    pub(crate) gpu: Arc<GpuChoice>,
    /// Made by the first exact sum on a GPU.
    pub(crate) adder: Option<GpuAdder>,
    /// Counts the calls that allocate or grow.
    pub(crate) allocations: u64,
    /// Shared by a leader and the threads of its process that it stands for.
    pub(crate) ledger: Option<Arc<Ledger>>,
}

/// A group's member, for the length of one call.
pub(crate) struct Calling<'a>(&'a mut Member);

impl Deref for Calling<'_> {
    type Target = Member;

    #[inline(always)]
    fn deref(&self) -> &Member {
        self.0
    }
}

impl DerefMut for Calling<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Member {
        self.0
    }
}

impl Drop for Calling<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.seat.end_span();
    }
}

impl Group {
    pub(crate) fn new(seat: Seat, gpu: Arc<GpuChoice>) -> Self {
        let mut group = Self::outside(seat.roster.size(), Arc::clone(&gpu));
        (group.token, group.rank) = (seat.token, seat.group_rank);
        let member = group.member.insert(Box::new(Member::new(seat, gpu)));
        group.mail = Some(Arc::clone(&member.mail));
        group
    }

    pub(crate) fn outside(size: usize, gpu: Arc<GpuChoice>) -> Self {
        Self {
            token: Token::new(),
            rank: size,
            size,
            member: None,
            backlog: None,
            mail: None,
            gpu,
            adder: None,
            allocations: 0,
            ledger: None,
        }
    }

    /// None outside the group. Finishes the non-blocking calls first, to keep calls in order.
    #[inline]
    pub(crate) fn member(&mut self) -> Result<Option<Calling<'_>>> {
        if self.member.is_none()
            && let Some(backlog) = &self.backlog
        {
            self.member = Some(backlog.reclaim()?);
        }
        Ok(self.member.as_deref_mut().map(Calling))
    }

    /// As `member`, for calls that cannot be made from outside.
    pub(crate) fn inside(&mut self) -> Result<Calling<'_>> {
        self.mail()?;
        Ok(self.member()?.expect("it has mail"))
    }

    /// This rank's place in the group, from 0. Outside the group it is [`size`](Self::size).
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many members the group has.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The members' ranks in the world, which is how errors name them. Empty outside the group.
    pub fn world_ranks(&self) -> Vec<usize> {
        self.mail.iter().flat_map(|mail| mail.roster.world_ranks()).collect()
    }

    /// Whether this rank is in the group.
    pub fn is_member(&self) -> bool {
        self.rank < self.size
    }

    /// Makes this rank's waits fail after `timeout`, in place of `RANKWIRE_TIMEOUT`. A timeout
    /// poisons the group for all ranks. Groups split from this one inherit it.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) -> Result<()> {
        if let Some(member) = &mut self.member()? {
            member.seat.timeout = timeout;
            member.mail.follow(&member.seat);
        }
        Ok(())
    }

    /// What this rank's process has sent to other hosts so far, in all its groups.
    pub fn traffic(&self) -> Traffic {
        self.mail.as_ref().map_or_else(Traffic::default, |mail| mail.traffic())
    }

    /// This rank's GPU, which is settled at first use: the thread's current GPU if it has one, or
    /// else the rank's share of the visible ones.
    pub fn gpu(&self) -> Result<Gpu> {
        self.gpu.get()
    }

    /// Chooses this rank's GPU, for all its groups. Call it before any other use of a GPU.
    pub fn set_gpu(&self, gpu: Gpu) -> Result<()> {
        self.gpu.set(gpu)
    }

    /// A stream for work on `memory`: a new one on this rank's GPU, or none for the host.
    pub fn stream(&self, memory: Memory) -> Result<Stream> {
        match memory {
            Memory::Host => Ok(Stream(None)),
            Memory::Gpu => Stream::new(self.gpu()?),
        }
    }

    /// How the group's GPU operations run on this host. Collective. None outside the group.
    pub fn gpu_path(&mut self) -> Result<Option<GpuPath>> {
        let Some(member) = &mut self.member()? else { return Ok(None) };
        member.seat.enter(Call::new(Operation::GpuPath))?;
        let path =
            member.engine().and_then(|(engine, seat)| seat.meet().map(|()| engine.topology.path));
        member.conclude(path).map(Some)
    }

    /// Waits for `stream` and for all that this rank has started on the group. Success is what says
    /// that the results of GPU operations are good. Not collective.
    pub fn synchronize(&mut self, stream: &Stream) -> Result<()> {
        let Some(member) = &mut self.member()? else { return stream.wait() };
        member.seat.begin_span(Call::new(Operation::Synchronize));
        member.synchronize(stream)
    }

    /// Returns when everything that any member has started on the group is complete.
    pub fn quiesce(&mut self) -> Result<()> {
        let Some(member) = &mut self.member()? else { return Ok(()) };
        member.synchronize(Stream::NONE)?;
        member.seat.enter(Call::new(Operation::Quiesce))?;
        member.meet()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(backlog) = &self.backlog {
            backlog.close();
        }
        if let Some(ledger) = self.ledger.as_ref().filter(|_| self.is_member()) {
            ledger.advance(u64::MAX);
        }
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Group")
            .field("rank", &self.rank)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}
