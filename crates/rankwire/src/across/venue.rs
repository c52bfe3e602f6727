//! Where the data of a call across hosts is: in host memory, or on a GPU in the order of a stream.

use std::sync::Arc;

use crate::cuda::{Busy, Queue, Scratch};
use crate::data::{Home, Region};
use crate::host;
use crate::member::Member;
use crate::net::{Block, Crossing, Ferry};
use crate::task::Task;
use crate::{Memory, Result, Stream};

pub(crate) enum Venue {
    Host,
    /// The GPU has been entered.
    Gpu(Arc<Queue>, Arc<Ferry>),
}

/// Memory for the length of a call, whose contents start out undefined.
pub(super) enum Temporary {
    Host(Block),
    Gpu(Scratch),
}

impl Temporary {
    pub fn address(&self) -> usize {
        match self {
            Self::Host(block) => block.start() as usize,
            Self::Gpu(scratch) => scratch.address() as usize,
        }
    }
}

impl Venue {
    pub(super) fn temporary(&self, bytes: usize) -> Result<Temporary> {
        match self {
            Self::Host => Ok(Temporary::Host(Block::new(bytes))),
            Self::Gpu(queue, _) => Scratch::new(queue, bytes.max(1)).map(Temporary::Gpu),
        }
    }

    /// For a task, which takes its lengths from its plan.
    pub(super) fn region(&self, address: usize) -> Region<'static> {
        let home = if let Self::Gpu(queue, _) = self { Home::Gpu(queue.gpu) } else { Home::Host };
        Region { start: address as *mut u8, len: 1, home }
    }

    /// # Safety
    /// Both ranges must be apart, and valid until the copy has run. On a GPU, one may be pinned.
    pub(crate) unsafe fn copy(&self, target: usize, source: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            match self {
                _ if bytes == 0 => {}
                Self::Host => host::copy(target as *mut u8, source as *const u8, bytes),
                Self::Gpu(queue, _) => queue.copy(target as u64, source as u64, bytes)?,
            }
        }
        Ok(())
    }
}

/// Begins each of `count` pieces of work before it ends the one before, so that they overlap.
#[inline]
pub(crate) fn pipeline<C, T>(
    context: &mut C,
    count: usize,
    mut begin: impl FnMut(&mut C, usize) -> Result<T>,
    mut end: impl FnMut(&mut C, T) -> Result<()>,
) -> Result<()> {
    let mut earlier = None;
    for index in 0..count {
        let begun = begin(context, index)?;
        earlier.replace(begun).map(|earlier| end(context, earlier)).transpose()?;
    }
    earlier.map_or(Ok(()), |last| end(context, last))
}

impl Member {
    /// Meets all ranks in the call that has been entered, and has `cross` move its data. The
    /// `regions` are read and written in turn.
    pub fn at_venue<'a>(
        &mut self,
        regions: impl Iterator<Item = &'a Region<'a>>,
        memory: Memory,
        stream: &Stream,
        cross: impl FnOnce(&mut Self, &Venue) -> Result<()>,
    ) -> Result<()> {
        if memory == Memory::Host {
            self.meet()?;
            return cross(self, &Venue::Host).map_err(|error| self.break_off(error));
        }
        let entered = self.gpu.get().and_then(|gpu| Ok((gpu.enter()?, stream.queue_on(gpu)?)));
        let (_busy, (_entered, queue)) =
            (Busy::new(), entered.map_err(|error| self.refuse(error))?);
        let crossing = Crossing::new(&self.far().line);
        let prepared = self.engine_for(&queue).map(drop).and_then(|()| {
            let ferry = self.mail.ferry_for(&queue, regions, ["input", "output"]);
            self.seat.agree(ferry)
        });
        let venue = Venue::Gpu(Arc::clone(&queue), self.conclude(prepared)?);
        cross(self, &venue).map_err(|error| self.break_off(error))?;
        // As within a host, no thread returns until all its process's work is queued.
        if self.engine_for(&queue)?.0.topology.threaded {
            self.seat.step()?;
        }
        drop(crossing);
        if stream.gpu().is_none() { self.drain(&queue) } else { Ok(()) }
    }

    /// Runs a task among the ranks of this host.
    pub(super) fn run_near(&mut self, task: Task, venue: &Venue) -> Result<()> {
        match venue {
            Venue::Host => self.host.run(&mut self.seat, &[task]),
            Venue::Gpu(queue, _) => {
                let (engine, seat) = self.engine_for(queue)?;
                engine.run(seat, &[task], queue)
            }
        }
    }
}
