//! The ways in which calls are timed, for collectives and halos alike.

use anyhow::Result;
use rankwire::{Graph, Group, Stream};

use super::app::App;
use super::clock::{Batch, Clock};
use super::operation::Operation::{self, *};

/// bench/peers/harness.h has as many.
const CALLS_IN_GRAPH: usize = 8;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// Owners write the input before each call, and read and check the result after it
    InUse,
    /// Nothing; results are checked before and after the timing
    BackToBack,
    /// On a GPU: back to back, in replays of a graph of 8 calls. Not for started, planned or migrate
    Graph,
    /// On a GPU: a compute kernel runs beside each call. For halos, and all-reduces of one array
    Overlapped,
}

/// How much of a step is done.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Call,
    /// The writing of the input and the checking of the result.
    Owners,
    Both,
    /// Both, with checks that may be too slow to time.
    Thorough,
}

pub trait Steps {
    fn step(
        &mut self,
        world: &mut Group,
        app: &App,
        number: usize,
        part: Part,
    ) -> rankwire::Result<()>;
}

pub struct Timing {
    pub batches: Vec<Batch>,
    /// The application's share of each.
    pub app_us: f64,
}

impl Mode {
    pub fn needs_gpu(self) -> bool {
        matches!(self, Self::Graph | Self::Overlapped)
    }

    pub fn suits(self, operation: Operation) -> bool {
        let is_started = matches!(operation, AllReduceStarted | AllReducePlanned);
        match self {
            Self::InUse | Self::BackToBack => true,
            // A replay could not tell the host a migration's counts.
            Self::Graph => !is_started && operation != Migrate,
            Self::Overlapped => {
                is_started
                    || matches!(operation, AllReduce | AllReduceInPlace)
                    || operation.usual_edges().is_some()
            }
        }
    }

    /// When overlapped, the call in `steps` must launch the compute kernel.
    pub fn time(
        self,
        world: &mut Group,
        app: &mut App,
        clock: &mut Clock,
        steps: &mut impl Steps,
    ) -> Result<Timing> {
        steps.step(world, app, 1, Part::Thorough)?;
        let batches = match self {
            Self::InUse => clock.batches(world, app, |world, number| {
                Ok(steps.step(world, app, number, Part::Both)?)
            }),
            Self::BackToBack | Self::Overlapped => clock.batches(world, app, |world, number| {
                Ok(steps.step(world, app, number, Part::Call)?)
            }),
            Self::Graph => time_replays(world, app, clock, steps),
        }?;
        steps.step(world, app, 2, Part::Thorough)?;
        world.synchronize(&app.stream)?;
        app.verdict()?;
        let app_us = match self {
            Self::InUse => clock.median_us(world, app, |world, number| {
                Ok(steps.step(world, app, number, Part::Owners)?)
            })?,
            Self::Overlapped => {
                clock.median_us(world, app, |_, _| Ok(app.compute().launch(&app.stream)?))?
            }
            Self::BackToBack | Self::Graph => 0.0,
        };
        // With no calls between them, the owners' checks have failed.
        app.pardon()?;
        Ok(Timing { batches, app_us })
    }
}

/// Replays are checked with a graph that has the owners' kernels too.
fn time_replays(
    world: &mut Group,
    app: &App,
    clock: &mut Clock,
    steps: &mut dyn Steps,
) -> Result<Vec<Batch>> {
    let mut capture = |world: &mut Group, part| -> Result<Graph> {
        let mut all = |world: &mut Group| {
            (0..CALLS_IN_GRAPH).try_for_each(|number| steps.step(world, app, number, part))
        };
        // What calls set up on first use is then there, and no kernel waits during the capture.
        all(world)?;
        world.synchronize(&app.stream)?;
        world.barrier(Stream::NONE)?;
        Ok(world.capture(&app.stream, all)?)
    };
    let (mut checked, mut timed) = (capture(world, Part::Both)?, capture(world, Part::Call)?);
    (0..2).try_for_each(|_| checked.launch(world, &app.stream))?;
    let replays = clock.batches(world, app, |world, _| Ok(timed.launch(world, &app.stream)?))?;
    Ok(replays.into_iter().map(|batch| batch.divided_by(CALLS_IN_GRAPH)).collect())
}
