//! Solves -Δu = f on the unit cube, with u = 0 on its faces, by conjugate gradients.
//!
//! Each rank owns a slab of planes, and reads the two planes next to it straight from its
//! neighbours' memory. The ranks are threads, or the processes of any launcher:
//!
//!     cargo run --release --example poisson -- --ranks 4 --size 128
//!     rankwire run -n 4 -- target/release/examples/poisson

mod slab;

use anyhow::ensure;
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use rankwire::Reduction::Max;
use rankwire::{Gpu, Group, Memory, Result, Stream};
use slab::Slab;

/// The residual is brought down by this many powers of ten.
const DIGITS: f64 = 10.0;

/// Solves a 3-D Poisson problem by conjugate gradients
#[derive(Parser)]
struct Options {
    /// How many ranks in all [default: 2, or one for each process of the launcher]
    #[arg(long)]
    ranks: Option<usize>,
    /// Grid points along each edge
    #[arg(long, default_value_t = 96, value_parser = clap::value_parser!(u16).range(1..))]
    size: u16,
    /// Use host memory even if there is a GPU
    #[arg(long)]
    host: bool,
    /// Use exact dot products and print each residual, which is then the same for any number of ranks
    #[arg(long)]
    exact: bool,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let (processes, size) = (rankwire::processes()?, usize::from(options.size));
    let ranks = options.ranks.unwrap_or(processes.max(2));
    ensure!(
        ranks.is_multiple_of(processes),
        "{ranks} ranks cannot be split evenly over {processes} processes"
    );
    ensure!(ranks <= size, "{ranks} ranks need a --size of at least {ranks}");
    let memory = if options.host || Gpu::all().is_err() { Memory::Host } else { Memory::Gpu };
    let errors =
        rankwire::threads(ranks / processes, |world| solve(world, memory, size, options.exact))?;

    // The stencil's truncation error is under 2.1 h², and the maximum principle divides it by 8.
    let bound = 0.27 / ((size + 1) as f64).powi(2);
    ensure!(errors[0] <= bound, "the error, {:e}, is over the bound of {bound:e}", errors[0]);
    Ok(())
}

/// The solution is the product of this along the three axes. Gives it and its second derivative.
fn profile(t: f64) -> (f64, f64) {
    (t * (1.0 - t) * t.exp(), -t * (t + 3.0) * t.exp())
}

/// Returns the largest error.
fn solve(world: &mut Group, memory: Memory, size: usize, exact: bool) -> Result<f64> {
    let mut slab = Slab::new(world, memory, size, exact)?;
    let (h, speaks) = (1.0 / (size + 1) as f64, world.rank() == 0);
    let axis: Vec<_> = (1..=size).map(|index| profile(index as f64 * h)).collect();
    let (solution, source): (Vec<f64>, Vec<f64>) = (slab.points())
        .map(|point| {
            let [x, y, z] = point.map(|index| axis[index]);
            (x.0 * y.0 * z.0, -h * h * (x.1 * y.0 * z.0 + x.0 * y.1 * z.0 + x.0 * y.0 * z.1))
        })
        .unzip();
    let zeros = vec![0.0; source.len()];
    let (mut u, mut image) = (slab.field(world, &zeros)?, slab.field(world, &zeros)?);
    let (mut residual, mut direction) = (slab.field(world, &source)?, slab.field(world, &source)?);

    let progress = if speaks && !exact { ProgressBar::new(1000) } else { ProgressBar::hidden() };
    progress
        .set_style(ProgressStyle::with_template("{bar:40} {msg}").expect("the template is valid"));
    let started = std::time::Instant::now();
    let initial = slab.dot(world, &residual, &residual)?;
    let (mut squared, mut iterations) = (initial, 0);
    while squared > initial * 0.01f64.powf(DIGITS) && iterations < 20 * size {
        slab.apply(world, &direction, &mut image)?;
        // This sum also tells each rank that its neighbours have finished reading `direction`.
        let step = squared / slab.dot(world, &direction, &image)?;
        slab.combine(step, &direction, 1.0, &mut u)?;
        slab.combine(-step, &image, 1.0, &mut residual)?;
        let previous = std::mem::replace(&mut squared, slab.dot(world, &residual, &residual)?);
        slab.combine(1.0, &residual, squared / previous, &mut direction)?;

        iterations += 1;
        let relative = (squared / initial).sqrt();
        progress.set_position((-relative.log10() / DIGITS * 1000.0) as u64);
        progress.set_message(format!("iteration {iterations}, residual {relative:.1e}"));
        if speaks && exact {
            println!("iteration {iterations} residual {relative:e}");
        }
    }
    progress.finish_and_clear();
    world.synchronize(&slab.stream)?;
    let seconds = started.elapsed().as_secs_f64();

    // Unlike `f64::max`, this keeps a NaN.
    let errors =
        u.read(&slab.stream)?.into_iter().zip(solution).map(|(found, known)| (found - known).abs());
    let mut error = [errors.max_by(f64::total_cmp).unwrap_or(0.0)];
    world.all_reduce(&mut error, Max, Stream::NONE)?;
    let path = if memory == Memory::Gpu {
        world.gpu_path()?.map(|path| format!(" ({path} path)"))
    } else {
        None
    };
    if speaks {
        let place =
            format!("{} ranks in {memory} memory{}", world.size(), path.unwrap_or_default());
        eprintln!("{size}³ points on {place}: {iterations} iterations in {seconds:.3} s");
        eprintln!("largest error against the analytic solution: {:.3e}", error[0]);
    }
    Ok(error[0])
}
