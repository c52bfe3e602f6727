//! What a rank has for each group that it is in: a seat, and an executor for each kind of memory.

use std::sync::{Arc, OnceLock};

use crate::cuda::Queue;
use crate::gpu::Engine;
use crate::host::Executor;
use crate::sync::Seat;
use crate::task::Task;
use crate::{Error, Gpu, Memory, Result, Stream};

/// The GPU of one rank, shared by all its groups. It is settled at first use.
pub(crate) struct GpuChoice {
    chosen: OnceLock<Gpu>,
    world_rank: usize,
    world_size: usize,
    allowed: Vec<usize>,
}

impl GpuChoice {
    pub fn new(world: &Seat) -> Self {
        let allowed = world.process().settings.gpus.clone();
        Self {
            chosen: OnceLock::new(),
            world_rank: world.rank(),
            world_size: world.size(),
            allowed,
        }
    }

    pub fn get(&self) -> Result<Gpu> {
        if let Some(&gpu) = self.chosen.get() {
            return Ok(gpu);
        }
        let gpu = match Gpu::current()? {
            Some(current) => current,
            None => {
                let listed = self.allowed.iter().map(|&ordinal| Gpu::get(ordinal));
                let gpus = if self.allowed.is_empty() {
                    Gpu::all()?
                } else {
                    listed.collect::<Result<_>>()?
                };
                // In blocks, so that neighbouring ranks share a GPU.
                gpus[self.world_rank * gpus.len().min(self.world_size) / self.world_size]
            }
        };
        Ok(*self.chosen.get_or_init(|| gpu))
    }

    pub fn set(&self, gpu: Gpu) -> Result<()> {
        match *self.chosen.get_or_init(|| gpu) {
            chosen if chosen == gpu => Ok(()),
            chosen => Err(Error::invalid(
                "gpu",
                format_args!("is {gpu:?}, but this rank already uses {chosen:?}"),
            )),
        }
    }
}

pub(crate) struct Member {
    pub seat: Seat,
    pub host: Executor,
    pub engine: Option<Engine>,
    pub gpu: Arc<GpuChoice>,
    /// Where non-blocking calls are queued.
    pub side: Option<Arc<Queue>>,
    /// The block lengths of the last call with varying counts.
    pub table: Vec<usize>,
}

impl Member {
    pub fn new(seat: Seat, gpu: Arc<GpuChoice>) -> Self {
        Self {
            host: Executor::new(seat.size()),
            seat,
            engine: None,
            gpu,
            side: None,
            table: Vec::new(),
        }
    }

    /// Collective the first time, within a call that has been entered.
    pub fn engine(&mut self) -> Result<(&mut Engine, &mut Seat)> {
        let engine = match &mut self.engine {
            Some(engine) => engine,
            none => none.insert(Engine::new(&mut self.seat, self.gpu.get())?),
        };
        Ok((engine, &mut self.seat))
    }

    /// Meets the others in the call that has been entered, and runs or queues its tasks.
    pub fn execute(&mut self, tasks: &[Task], memory: Memory, stream: &Stream) -> Result<()> {
        match memory {
            Memory::Host => {
                stream.wait().map_err(|error| self.seat.refuse(error))?;
                self.host.run(&mut self.seat, tasks)
            }
            Memory::Gpu => self.execute_on_gpu(tasks, stream),
        }
    }

    fn execute_on_gpu(&mut self, tasks: &[Task], stream: &Stream) -> Result<()> {
        let queue = self
            .gpu
            .get()
            .and_then(|gpu| stream.queue_on(gpu))
            .map_err(|error| self.seat.refuse(error))?;
        let (engine, seat) = self.engine()?;
        engine.run(seat, tasks, &queue)?;
        if stream.0.is_none() { self.drain(&queue) } else { Ok(()) }
    }

    pub fn synchronize(&mut self, stream: &Stream) -> Result<()> {
        if self.seat.process().generation.is_inherited() {
            return Err(Error::Forked);
        }
        match self.engine.as_ref().map(|engine| engine.gpu).or(stream.gpu()) {
            Some(gpu) => self.drain(&stream.queue_on(gpu)?),
            None => self.seat.check(),
        }
    }

    /// Waits for `queue` and for all of this rank's operations. Succeeds only if they were right.
    pub fn drain(&mut self, queue: &Arc<Queue>) -> Result<()> {
        let _entered = queue.gpu.enter()?;
        queue.refuse_capture()?;
        let seat = &mut self.seat;
        let ordered = self.engine.as_mut().map_or(Ok(()), |engine| engine.last_use.move_to(queue));
        let waiting = || format!("for its GPU, after {}", seat.call());
        match ordered.and_then(|()| seat.wait_until(false, || queue.is_idle(), waiting)) {
            Ok(()) if seat.board().has_fault() => {}
            Ok(()) => seat.board().note_gpu_finished(seat.rank(), seat.round() + 1),
            Err(error) => return Err(seat.fail(error)),
        }
        seat.check()
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if let Some(engine) = self.engine.take() {
            engine.retire(&self.seat);
        }
    }
}
