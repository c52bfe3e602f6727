//! Measures one collective at one size, with the application's own work and the limit beside it.

use std::iter::Cycle;
use std::slice;

use anyhow::Result;
use rankwire::Group;

use super::app::App;
use super::calls::{self, Call, Prepared};
use super::clock::{Batch, Clock, median};
use super::mode::{Mode, Part, Steps, Timing};
use super::operation::{Operation, Shape};
use super::pattern::Pattern;
use super::store::Store;
use super::{Interface, Options};

#[derive(serde::Serialize)]
pub struct Cell {
    pub operation: Operation,
    pub bytes: usize,
    /// Of a halo's block.
    pub edge: Option<usize>,
    pub ranks: usize,
    pub interface: Interface,
    pub mode: Mode,
    pub element: &'static str,
    pub offset: usize,
    pub skew: usize,
    /// Includes `app_us`.
    pub us: f64,
    pub gb_per_s: f64,
    pub app_us: f64,
    /// A signal or a plain copy of the bytes that must move. For an exact sum, the plain sum.
    pub limit_us: f64,
    pub batches: Vec<Batch>,
}

impl Cell {
    /// The longer of a signal and a plain copy of `bytes`.
    pub fn with_limit(
        mut self,
        world: &mut Group,
        app: &App,
        clock: &mut Clock,
        bytes: usize,
    ) -> Result<Self> {
        let ends = [world.alloc::<u8>(app.memory, bytes)?, world.alloc(app.memory, bytes)?];
        // SAFETY: the buffers are this long, and the clock synchronises the stream before it returns.
        let copy_us = clock.median_us(world, app, |_, _| unsafe {
            Ok(app.copy(ends[0].as_ptr() as usize, ends[1].as_ptr() as usize, bytes)?)
        })?;
        let trip_us = median(self.batches.iter().map(|batch| batch.trip_ns[0])) / 1e3;
        self.limit_us = copy_us.max(trip_us);
        Ok(self)
    }

    pub fn new(
        shape: Shape,
        bytes: usize,
        interface: Interface,
        mode: Mode,
        Timing { batches, app_us }: Timing,
    ) -> Self {
        let (Shape { operation, ranks, element, offset, skew, .. }, us) =
            (shape, median(batches.iter().map(|batch| batch.us)));
        let gb_per_s = bytes as f64 / us / 1e3;
        Self {
            operation,
            bytes,
            edge: None,
            ranks,
            interface,
            mode,
            element: element.name(),
            offset,
            skew,
            us,
            gb_per_s,
            app_us,
            limit_us: 0.0,
            batches,
        }
    }
}

/// What the owners write and expect, in one step. Rank `r` writes `r + 1` more than the step's base.
struct Patterns {
    root: usize,
    step_mask: usize,
    fills: Vec<Pattern>,
    /// With the number of inputs that are summed.
    checks: Vec<(Pattern, f32)>,
}

impl Patterns {
    /// With a `ripple`, every element differs from its neighbours, which is too slow to time.
    fn new(shape: Shape, addresses: &[[usize; 2]], ripple: f32) -> Self {
        let (mut fills, mut checks, element) = (Vec::new(), Vec::new(), shape.element);
        for (array, &[input, mut output]) in addresses.iter().enumerate() {
            let written = Pattern {
                data: input,
                count: shape.input_len(),
                wrong: 0,
                value: shape.rank as f32 + 1.0,
                ripple,
                phase: 0,
                period: element.ripple_period(),
                element,
            };
            fills.extend((shape.sends(array) && written.count > 0).then_some(written));
            for (block, count) in shape.output_counts().into_iter().enumerate() {
                let terms = (shape.sources(block).len() * shape.summed_arrays()) as f32;
                let value = (shape.sources(block).map(|rank| rank + 1).sum::<usize>()
                    * shape.summed_arrays()) as f32;
                let (ripple, phase) = (ripple * terms, shape.start_in_input());
                let expected = Pattern { data: output, count, value, ripple, phase, ..written };
                checks.extend((shape.receives(array) && count > 0).then_some((expected, terms)));
                output += count * element.size();
            }
        }
        Self { root: shape.root, step_mask: element.step_mask(), fills, checks }
    }

    #[inline]
    fn around(
        &self,
        app: &App,
        step: usize,
        call: impl FnOnce() -> rankwire::Result<()>,
    ) -> rankwire::Result<()> {
        let base = (step & self.step_mask) as u8 as f32;
        for &pattern in &self.fills {
            // SAFETY: the patterns lie within the call's arrays, which it is not using now.
            unsafe { app.visit::<false>(Pattern { value: pattern.value + base, ..pattern })? };
        }
        call()?;
        for &(pattern, terms) in &self.checks {
            // SAFETY: as above.
            unsafe {
                app.visit::<true>(Pattern { value: pattern.value + base * terms, ..pattern })?
            };
        }
        Ok(())
    }
}

/// A call whose roots take turns.
struct Turns<'a> {
    call: Call,
    flat: Cycle<slice::Iter<'a, Patterns>>,
    rippled: Patterns,
}

impl Steps for Turns<'_> {
    #[inline(always)]
    fn step(
        &mut self,
        world: &mut Group,
        app: &App,
        number: usize,
        part: Part,
    ) -> rankwire::Result<()> {
        let patterns = match part {
            Part::Thorough => &self.rippled,
            _ => self.flat.next().expect("it cycles"),
        };
        let mut call = || (self.call)(world, patterns.root, &app.stream);
        match part {
            Part::Call => call(),
            Part::Owners => patterns.around(app, number, || Ok(())),
            Part::Both | Part::Thorough => patterns.around(app, number, call),
        }
    }
}

pub fn measure(
    world: &mut Group,
    app: &mut App,
    clock: &mut Clock,
    shape: Shape,
    (interface, mode): (Interface, Mode),
    &Options { fixed_root, synchronize, .. }: &Options,
) -> Result<Cell> {
    let mut store = Store::new(app.memory, interface, shape);
    let beside = (mode == Mode::Overlapped).then(|| app.compute());
    // SAFETY: the store is dropped after the call, and timing ends by synchronising the stream.
    let Prepared { mut call, addresses } = unsafe { calls::prepare(world, &mut store, beside) }?;
    if synchronize {
        call = Box::new(move |world, root, stream| {
            call(world, root, stream).and_then(|()| world.synchronize(stream))
        });
    }
    let roots = if fixed_root { 0..1 } else { 0..shape.ranks };
    let flat =
        Vec::from_iter(roots.map(|root| Patterns::new(Shape { root, ..shape }, &addresses, 0.0)));
    let mut turns =
        Turns { call, flat: flat.iter().cycle(), rippled: Patterns::new(shape, &addresses, 1.0) };
    let timing = mode.time(world, app, clock, &mut turns)?;
    drop((turns, store));
    Cell::new(shape, shape.count * shape.element.size(), interface, mode, timing).with_limit(
        world,
        app,
        clock,
        shape.incoming_bytes(),
    )
}
