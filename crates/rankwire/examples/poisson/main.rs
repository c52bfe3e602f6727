//! Solves -Δu = f on the unit cube, with u = 0 on its faces, by conjugate gradients.
//!
//! Each rank owns a block, and gets the faces of its neighbours' through a halo. The ranks are
//! threads, or the processes of any launcher:
//!
//!     cargo run --release --example poisson -- --ranks 4 --size 128
//!     rankwire run -n 4 -- target/release/examples/poisson

mod block;
#[path = "../common/mod.rs"]
mod common;

use anyhow::ensure;
use block::Block;
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use rankwire::Reduction::Max;
use rankwire::{Group, Memory, Result, Stream};

/// The residual is brought down by this many powers of ten.
const DIGITS: f64 = 10.0;

/// Solves a 3-D Poisson problem by conjugate gradients
#[derive(Parser)]
struct Options {
    #[command(flatten)]
    ranks: common::Ranks,
    /// Grid points along each edge
    #[arg(long, default_value_t = 96, value_parser = clap::value_parser!(u16).range(1..))]
    size: u16,
    /// Use exact dot products and print each residual, which is then the same for any number of ranks
    #[arg(long)]
    exact: bool,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let size = usize::from(options.size);
    let error = options.ranks.run(|world, memory| solve(world, memory, size, options.exact))?;

    // The stencil's truncation error is under 2.1 h², and the maximum principle divides it by 8.
    let bound = 0.27 / ((size + 1) as f64).powi(2);
    ensure!(error <= bound, "the error, {error:e}, is over the bound of {bound:e}");
    Ok(())
}

/// The solution is the product of this along the three axes. Gives it and its second derivative.
fn profile(t: f64) -> (f64, f64) {
    (t * (1.0 - t) * t.exp(), -t * (t + 3.0) * t.exp())
}

/// Returns the largest error.
fn solve(world: &mut Group, memory: Memory, size: usize, exact: bool) -> Result<f64> {
    let mut block = Block::new(world, memory, size, exact)?;
    let (h, speaks) = (1.0 / (size + 1) as f64, world.rank() == 0);
    let axis: Vec<_> = (1..=size).map(|index| profile(index as f64 * h)).collect();
    let (solution, source): (Vec<f64>, Vec<f64>) = (block.points())
        .map(|point| {
            let Some(point) = point else { return (0.0, 0.0) };
            let [x, y, z] = point.map(|index| axis[index]);
            (x.0 * y.0 * z.0, -h * h * (x.1 * y.0 * z.0 + x.0 * y.1 * z.0 + x.0 * y.0 * z.1))
        })
        .unzip();
    let zeros = vec![0.0; source.len()];
    let (mut u, mut image) = (block.field(world, &zeros)?, block.field(world, &zeros)?);
    let (mut residual, mut direction) =
        (block.field(world, &source)?, block.field(world, &source)?);

    let progress = if speaks && !exact { ProgressBar::new(1000) } else { ProgressBar::hidden() };
    progress
        .set_style(ProgressStyle::with_template("{bar:40} {msg}").expect("the template is valid"));
    let started = std::time::Instant::now();
    let initial = block.dot(world, &residual, &residual)?;
    let (mut squared, mut iterations) = (initial, 0);
    while squared > initial * 0.01f64.powf(DIGITS) && iterations < 20 * size {
        block.apply(world, &mut direction, &mut image)?;

        let step = squared / block.dot(world, &direction, &image)?;
        block.combine(step, &direction, 1.0, &mut u)?;
        block.combine(-step, &image, 1.0, &mut residual)?;
        let previous = std::mem::replace(&mut squared, block.dot(world, &residual, &residual)?);
        block.combine(1.0, &residual, squared / previous, &mut direction)?;

        iterations += 1;
        let relative = (squared / initial).sqrt();
        progress.set_position((-relative.log10() / DIGITS * 1000.0) as u64);
        progress.set_message(format!("iteration {iterations}, residual {relative:.1e}"));
        if speaks && exact {
            println!("iteration {iterations} residual {relative:e}");
        }
    }
    progress.finish_and_clear();
    world.synchronize(&block.stream)?;
    let seconds = started.elapsed().as_secs_f64();

    // Unlike `f64::max`, this keeps a NaN.
    let pairs = u.read(&block.stream)?.into_iter().zip(solution).zip(block.points());
    let errors = pairs.filter_map(|((found, known), point)| point.map(|_| (found - known).abs()));
    let mut error = [errors.max_by(f64::total_cmp).unwrap_or(0.0)];
    world.all_reduce(&mut error, Max, Stream::NONE)?;
    let (place, each) = (common::place(world, memory)?, seconds * 1e6 / iterations.max(1) as f64);
    if speaks {
        eprintln!("{size}³ points on {place}: {iterations} iterations of {each:.1} µs");
        eprintln!("largest error against the analytic solution: {:.3e}", error[0]);
    }
    Ok(error[0])
}
