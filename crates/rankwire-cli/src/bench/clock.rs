//! Times a step on all ranks at once.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::{Context, Result};
use rankwire::Reduction::Max;
use rankwire::{Buffer, Group, Memory, Stream};

use super::app::App;

const BATCH_SECONDS: f64 = 0.008;

#[derive(Clone, Copy, serde::Serialize)]
pub struct Batch {
    /// Per step, on the slowest rank.
    pub us: f64,
    /// A cache line's trip from rank 0 to rank 1, just before and just after the batch.
    pub trip_ns: [f64; 2],
    /// The packets and the bytes for each step, both ways, if a link is watched.
    pub link: [f64; 2],
}

impl Batch {
    /// For each of the `calls` in a step.
    pub fn divided_by(self, calls: usize) -> Self {
        let share = |whole: f64| whole / calls as f64;
        Self { us: share(self.us), link: self.link.map(share), ..self }
    }
}

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub struct Clock {
    batches: usize,
    ball: Buffer<u64>,
    strokes: u64,
    /// A network interface of rank 0's.
    link: Option<String>,
}

impl Clock {
    pub fn new(world: &mut Group, batches: usize, link: Option<String>) -> Result<Self> {
        let link = link.filter(|_| world.rank() == 0);
        Ok(Self { batches, ball: world.alloc(Memory::Host, 1)?, strokes: 0, link })
    }

    /// The packets and the bytes that have crossed the link so far.
    fn link_counts(&self) -> Result<[f64; 2]> {
        let Some(link) = &self.link else { return Ok([0.0; 2]) };
        let read = |counter| -> Result<f64> {
            let text =
                std::fs::read_to_string(format!("/sys/class/net/{link}/statistics/{counter}"));
            Ok(text
                .with_context(|| format!("--link {link:?} names no network interface"))?
                .trim()
                .parse()?)
        };
        Ok([read("rx_packets")? + read("tx_packets")?, read("rx_bytes")? + read("tx_bytes")?])
    }

    /// `step` is given the number of the step.
    pub fn batches(
        &mut self,
        world: &mut Group,
        app: &App,
        mut step: impl FnMut(&mut Group, usize) -> Result<()>,
    ) -> Result<Vec<Batch>> {
        let mut seconds_each = |world: &mut Group, steps: usize| -> Result<f64> {
            world.barrier(Stream::NONE)?;
            let start = Instant::now();
            (0..steps).try_for_each(|number| step(world, number))?;
            world.synchronize(&app.stream)?;
            let mut seconds = [start.elapsed().as_secs_f64() / steps as f64];
            world.all_reduce(&mut seconds, Max, Stream::NONE)?;
            Ok(seconds[0])
        };
        // Two trial runs warm up, and find how many steps fill a batch.
        let mut steps = 2;
        for _ in 0..2 {
            steps = ((BATCH_SECONDS / seconds_each(world, steps)?) as usize).clamp(2, 200_000);
        }
        let mut before = self.trip_ns(world)?;
        let count = self.batches;
        let batch = |_| {
            let (earlier, us) = (self.link_counts()?, seconds_each(world, steps)? * 1e6);
            let (later, after) = (self.link_counts()?, self.trip_ns(world)?);
            let link = [0, 1].map(|counter| (later[counter] - earlier[counter]) / steps as f64);
            Ok(Batch { us, trip_ns: [std::mem::replace(&mut before, after), after], link })
        };
        (0..count).map(batch).collect()
    }

    pub fn median_us(
        &mut self,
        world: &mut Group,
        app: &App,
        step: impl FnMut(&mut Group, usize) -> Result<()>,
    ) -> Result<f64> {
        Ok(median(self.batches(world, app, step)?.iter().map(|batch| batch.us)))
    }

    /// Ranks 0 and 1 take turns to add one to a word, if they share a host.
    fn trip_ns(&mut self, world: &mut Group) -> Result<f64> {
        const STROKES: u64 = 1000;
        world.barrier(Stream::NONE)?;
        let (start, rank) = (Instant::now(), world.rank() as u64);
        if rank < 2 && (0..2).all(|player| self.ball.is_on_this_host(player)) {
            // SAFETY: the word is aligned, lives as long as the buffer, and is only used atomically.
            let ball = unsafe { AtomicU64::from_ptr(self.ball.peers()[0]) };
            for stroke in (self.strokes + rank..self.strokes + STROKES).step_by(2) {
                let mut looks = 0;
                while ball.load(Ordering::Acquire) != stroke {
                    looks += 1;
                    if looks > 10_000 {
                        // The other rank is not running, and may have died.
                        world.synchronize(Stream::NONE)?;
                        std::thread::yield_now();
                    }
                }
                ball.store(stroke + 1, Ordering::Release);
            }
        }
        self.strokes += STROKES;
        Ok(start.elapsed().as_secs_f64() * 1e9 / STROKES as f64)
    }
}
