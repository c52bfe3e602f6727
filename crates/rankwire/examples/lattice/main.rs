//! Solves `u - hops(u) = source` on a periodic 4-D lattice by Jacobi sweeps.
//!
//! Each sweep updates the interior of a rank's block while its halo travels. On a GPU, a round of
//! sweeps is captured once and replayed. The result must have the bits of a run on one rank.
//!
//!     cargo run --release --example lattice -- --ranks 4 --size 16

#[path = "../common/mod.rs"]
mod common;
mod sweep;

use std::time::Instant;

use clap::Parser;
use rankwire::Reduction::{Max, Sum};
use rankwire::{Complex, Group, Memory, Result, Stream};
use sweep::{Part, Sweeper};

const SWEEPS_IN_A_ROUND: usize = 40;
const TOLERANCE: f64 = 1e-12;

/// Solves a 4-D stencil problem, overlapping halo exchange with computation
#[derive(Parser)]
struct Options {
    #[command(flatten)]
    ranks: common::Ranks,
    /// Sites along each edge
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u8).range(1..=200))]
    size: u8,
}

struct Solution {
    /// This rank's sites, by their number in the whole lattice.
    sites: Vec<(usize, Complex<f64>)>,
    sweeps: usize,
    sweep_us: f64,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let size = options.size.into();
    let wrong = options.ranks.run(|world, memory| {
        let (Solution { sites, sweeps, sweep_us }, mut alone) =
            (solve(world, memory, size)?, world.alone()?);
        let (place, mut reference) =
            (common::place(world, memory)?, vec![Complex::default(); size.pow(4)]);
        if world.rank() == 0 {
            eprintln!("{size}⁴ sites on {place}: {sweeps} sweeps of {sweep_us:.1} µs");
            solve(&mut alone, memory, size)?
                .sites
                .into_iter()
                .for_each(|(site, value)| reference[site] = value);
        }
        world.broadcast(&mut reference, 0, Stream::NONE)?;
        let mut wrong = [sites.iter().filter(|&&(site, value)| reference[site] != value).count()];
        world.all_reduce(&mut wrong, Sum, Stream::NONE).map(|()| wrong[0])
    })?;
    anyhow::ensure!(wrong == 0, "{wrong} sites differ from those of a run on one rank");
    Ok(())
}

fn solve(world: &mut Group, memory: Memory, size: usize) -> Result<Solution> {
    let (grid, stream) = (world.grid(&[0; 4]).periodic().build()?, &world.stream(memory)?);
    let ranges = grid.block(&[size; 4])?;
    let mut halo =
        grid.halo(&Vec::from_iter(ranges.iter().map(|range| range.len()))).plan(world)?;
    let (cells, shape): (_, [usize; 4]) =
        (halo.cells(), halo.shape().try_into().expect("the grid has four dimensions"));
    // A ghost has no number.
    let number = |index: usize| {
        let at = |axis: usize| index / shape[axis + 1..].iter().product::<usize>() % shape[axis];
        (0..4).try_fold(0, |number, axis| {
            Some(number * size + ranges[axis].clone().nth(at(axis).checked_sub(1)?)?)
        })
    };
    let numbers: Vec<_> = (0..cells).map(number).collect();
    let noise = |site: usize| {
        Complex::new((site * 37 % 101) as f64 / 101.0, (site * 59 % 89) as f64 / 89.0)
    };

    let (mut source, mut u, mut next) =
        (world.alloc(memory, cells)?, world.alloc(memory, cells)?, world.alloc(memory, cells)?);
    source.write(
        &Vec::from_iter(numbers.iter().map(|site| site.map(noise).unwrap_or_default())),
        stream,
    )?;
    let kernel = common::kernels(world, memory, include_str!("kernels.ptx"), ["sweep"])?;
    let sweeper = Sweeper { kernel, shape, source, stream };
    let mut round = |world: &mut Group, u: &mut _, next: &mut _| {
        for _ in 0..SWEEPS_IN_A_ROUND {
            halo.start(world, &mut *u, stream)?;
            sweeper.sweep(u, next, Part::Interior)?;
            halo.finish(world, &mut *u, stream)?;
            sweeper.sweep(u, next, Part::Rim)?;
            std::mem::swap(u, next);
        }
        Ok(())
    };
    let mut graph = kernel
        .map(|_| world.capture(stream, |world| round(world, &mut u, &mut next)))
        .transpose()?;

    let (mut sweeps, mut seconds) = (0, 0.0);
    loop {
        world.barrier(Stream::NONE)?;
        let started = Instant::now();
        match &mut graph {
            Some(graph) => graph.launch(world, stream)?,
            None => round(world, &mut u, &mut next)?,
        }
        world.synchronize(stream)?;
        (sweeps, seconds) = (sweeps + SWEEPS_IN_A_ROUND, seconds + started.elapsed().as_secs_f64());
        let (latest, previous) = (u.read(stream)?, next.read(stream)?);
        let own = || (0..cells).filter_map(|index| Some((index, numbers[index]?)));
        // The change that a sweep makes is the residual of the field before it.
        let mut residual =
            [own().map(|(index, _)| (latest[index] - previous[index]).norm()).fold(0.0, f64::max)];
        grid.all_reduce(world, &mut residual, Max, Stream::NONE)?;
        if residual[0] < TOLERANCE {
            let sites = own().map(|(index, site)| (site, latest[index])).collect();
            return Ok(Solution { sites, sweeps, sweep_us: seconds * 1e6 / sweeps as f64 });
        }
    }
}
