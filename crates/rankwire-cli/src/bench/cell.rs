//! Measures one collective at one size, with the application's own work and the limit beside it.

use anyhow::Result;
use rankwire::{Buffer, GpuSlice, Group, Memory};

use super::app::{App, Pattern};
use super::calls::{self, Prepared};
use super::clock::{Batch, Clock, median};
use super::operation::{Operation, Shape};
use super::{Interface, Mode, Options};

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
        app: &mut App,
        clock: &mut Clock,
        bytes: usize,
    ) -> Result<Self> {
        let ends = [world.alloc::<u8>(app.memory, bytes)?, world.alloc(app.memory, bytes)?];
        // SAFETY: the buffers are this long, and the clock synchronises the stream before it returns.
        let copy_us = clock.median_us(world, app, |_, app, _| unsafe {
            app.copy(ends[0].as_ptr() as usize, ends[1].as_ptr() as usize, bytes)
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
        batches: Vec<Batch>,
    ) -> Self {
        let (Shape { operation, ranks, .. }, us) =
            (shape, median(batches.iter().map(|batch| batch.us)));
        let gb_per_s = bytes as f64 / us / 1e3;
        Self {
            operation,
            bytes,
            edge: None,
            ranks,
            interface,
            mode,
            element: "f32",
            us,
            gb_per_s,
            app_us: 0.0,
            limit_us: 0.0,
            batches,
        }
    }
}

/// What the owners write and expect, in one step. Rank `r` writes `r + 1` more than the step's base.
struct Patterns {
    fills: Vec<Pattern>,
    /// With the number of inputs that are summed.
    checks: Vec<(Pattern, f32)>,
}

impl Patterns {
    /// With a `ripple`, every element differs from its neighbours, which is too slow to time.
    fn new(shape: Shape, addresses: &[[usize; 2]], ripple: f32) -> Self {
        let (mut fills, mut checks) = (Vec::new(), Vec::new());
        for (array, &[input, output]) in addresses.iter().enumerate() {
            let count = shape.count * shape.input_blocks();
            let pattern = Pattern {
                data: input,
                count,
                wrong: 0,
                value: shape.rank as f32 + 1.0,
                ripple,
                phase: 0,
            };
            fills.extend(shape.sends(array).then_some(pattern));
            for block in (0..shape.output_blocks()).filter(|_| shape.receives(array)) {
                let terms = (shape.sources(block).len() * shape.summed_arrays()) as f32;
                let value = (shape.sources(block).map(|rank| rank + 1).sum::<usize>()
                    * shape.summed_arrays()) as f32;
                let phase = if shape.input_blocks() > 1 { shape.rank * shape.count } else { 0 };
                let data = output + block * shape.count * size_of::<f32>();
                checks.push((
                    Pattern {
                        data,
                        count: shape.count,
                        wrong: 0,
                        value,
                        ripple: ripple * terms,
                        phase,
                    },
                    terms,
                ));
            }
        }
        Self { fills, checks }
    }

    #[inline]
    fn around(
        &self,
        app: &mut App,
        step: usize,
        call: impl FnOnce(&App) -> rankwire::Result<()>,
    ) -> Result<()> {
        let base = (step % 64) as f32;
        for &pattern in &self.fills {
            // SAFETY: the patterns lie within the call's arrays, which it is not using now.
            unsafe { app.fill(Pattern { value: pattern.value + base, ..pattern })? };
        }
        call(app)?;
        for &(pattern, terms) in &self.checks {
            // SAFETY: as above.
            unsafe { app.check(Pattern { value: pattern.value + base * terms, ..pattern })? };
        }
        Ok(())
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
    use Operation::{AllGatherValue, AllToAllValues, BroadcastValue};
    let mut backing = Vec::new();
    let Prepared { mut call, addresses } = match (interface, app.memory) {
        _ if matches!(shape.operation, AllGatherValue | AllToAllValues | BroadcastValue) => {
            calls::prepare_values(shape)
        }
        (Interface::Buffer, memory) => {
            calls::prepare::<Buffer<f32>>(world, memory, shape, &mut backing)?
        }
        (Interface::Own, Memory::Host) => {
            calls::prepare::<Vec<f32>>(world, Memory::Host, shape, &mut backing)?
        }
        (Interface::Own, Memory::Gpu) => {
            calls::prepare::<GpuSlice<f32>>(world, Memory::Gpu, shape, &mut backing)?
        }
    };
    if synchronize {
        call = Box::new(move |world, root, stream| {
            call(world, root, stream).and_then(|()| world.synchronize(stream))
        });
    }
    let turn = |root| (root, Patterns::new(Shape { root, ..shape }, &addresses, 0.0));
    let turns: Vec<_> =
        if fixed_root { vec![turn(0)] } else { (0..shape.ranks).map(turn).collect() };
    let (mut turns, rippled) = (turns.iter().cycle(), Patterns::new(shape, &addresses, 1.0));
    let mut next_turn = || turns.next().expect("it cycles");
    rippled.around(app, 1, |app| call(world, shape.root, &app.stream))?;
    let batches = clock.batches(world, app, |world, app, step| match (mode, next_turn()) {
        (Mode::InUse, (root, flat)) => {
            flat.around(app, step, |app| call(world, *root, &app.stream))
        }
        (Mode::BackToBack, (root, _)) => Ok(call(world, *root, &app.stream)?),
    })?;
    rippled.around(app, 2, |app| call(world, shape.root, &app.stream))?;
    world.synchronize(&app.stream)?;
    app.verdict()?;

    let mut cell = Cell::new(shape, shape.count * size_of::<f32>(), interface, mode, batches);
    if mode == Mode::InUse {
        cell.app_us = clock
            .median_us(world, app, |_, app, step| next_turn().1.around(app, step, |_| Ok(())))?;
        app.pardon()?;
    }
    drop((call, backing));
    cell.with_limit(world, app, clock, shape.incoming_bytes())
}
