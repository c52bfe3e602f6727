//! Molecular dynamics with migration, an indexed halo and a separate long-range rank.
//!
//! The last rank gets all positions through channels, and sends long-range forces back. The others
//! each move the particles in a slab. The result must have the bits of a run on one rank.
//!
//!     cargo run --release --example particles -- --ranks 4 --particles 8000

#[path = "../common/mod.rs"]
mod common;
mod domain;
mod physics;

use std::time::Instant;

use clap::Parser;
use domain::{Domain, Particle, REACH};
use physics::{BOX, CUTOFF, MODES, Physics, Vector, Vectors};
use rankwire::{Error, Group, Hub, Memory, Result, Stream};

const STEPS_BETWEEN_MIGRATIONS: usize = 20;

/// Moves charged soft spheres in a periodic box
#[derive(Parser)]
struct Options {
    #[command(flatten)]
    ranks: common::Ranks,
    /// How many particles
    #[arg(long, default_value_t = 8000, value_parser = clap::value_parser!(u32).range(..=200_000))]
    particles: u32,
    /// How many times they migrate, with 20 steps after each
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..))]
    migrations: u16,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let agrees = options.ranks.run(|world, memory| {
        let ((found, step_us), mut alone) = (simulate(world, memory, &options)?, world.alone()?);
        let place = common::place(world, memory)?;
        if world.rank() > 0 {
            return Ok(true);
        }
        eprintln!(
            "{} particles on {place}: steps of {step_us:.1} µs between migrations",
            found.len()
        );
        Ok(found.len() == options.particles as usize
            && found == simulate(&mut alone, memory, &options)?.0)
    })?;
    anyhow::ensure!(agrees, "the particles differ from those of a run on one rank");
    Ok(())
}

/// The rank that has all positions, and works out the long-range forces.
struct LongRange {
    hub: Hub<Vector>,
    domains: usize,
    positions: Vectors,
    forces: Vectors,
    modes: Vectors,
}

impl LongRange {
    fn new(
        world: &Group,
        mut alone: Group,
        domains: usize,
        particles: usize,
        memory: Memory,
    ) -> Result<Self> {
        let (positions, forces) =
            (alone.alloc(memory, particles)?, alone.alloc(memory, particles)?);
        let hub = world.hub(
            &Vec::from_iter((0..domains).map(|rank| (rank, 0..0))),
            [0, 1],
            &positions,
        )?;
        Ok(Self { hub, domains, positions, forces, modes: alone.alloc(memory, MODES)? })
    }

    fn repartition(&mut self, world: &Group) -> Result<()> {
        let (mut ranges, mut count, mut end) = (Vec::new(), [0usize], 0);
        for rank in 0..self.domains {
            world.receive(&mut count, rank, 0, Stream::NONE)?;
            ranges.push(end..end + count[0]);
            end += count[0];
        }
        self.hub.resize(&ranges, &self.positions)
    }

    fn step(&mut self, physics: &Physics) -> Result<()> {
        self.hub.start(&mut self.positions, &physics.stream)?;
        self.hub.wait(&mut self.positions, &physics.stream)?;
        physics.long_range(&self.positions, &mut self.modes, &mut self.forces)?;
        self.hub.reply_to_all(&self.forces, &physics.stream)
    }
}

fn random_particle(id: u32) -> Particle {
    let mut random = fastrand::Rng::with_seed(id.into());
    let [x, y, z] = [(); 3].map(|()| random.i64(0..BOX));
    let [u, v, w] = [(); 3].map(|()| random.i64(-300_000..300_000));
    [[x, y, z, id.into()], [u, v, w, 0]]
}

/// Gives all particles, in the order of their ids, and the time of a step. One rank has both roles.
fn simulate(world: &mut Group, memory: Memory, options: &Options) -> Result<(Vec<Particle>, f64)> {
    let (rank, last, domains) = (world.rank(), world.size() - 1, 1.max(world.size() - 1));
    if (BOX / domains as i64) as f64 <= REACH * CUTOFF {
        return Err(Error::Invalid {
            argument: "--ranks",
            problem: "makes slabs that are thinner than a particle's reach".into(),
        });
    }
    let (physics, slabs, alone) = (
        Physics::new(world, memory)?,
        world.split((rank < domains).then_some(0), 0)?,
        world.alone()?,
    );
    let mut domain =
        slabs.is_member().then(|| Domain::new(world, slabs, last, &physics)).transpose()?;
    let mut long_range = (rank == last)
        .then(|| LongRange::new(world, alone, domains, options.particles as usize, memory))
        .transpose()?;

    let (mut particles, mut seconds) = (
        Vec::from_iter((0..if rank == 0 { options.particles } else { 0 }).map(random_particle)),
        0.0,
    );
    for _ in 0..options.migrations {
        domain.iter_mut().try_for_each(|domain| {
            domain.repartition(world, std::mem::take(&mut particles), &physics.stream)
        })?;
        long_range.iter_mut().try_for_each(|long_range| long_range.repartition(world))?;
        world.barrier(Stream::NONE)?;
        let started = Instant::now();
        for _ in 0..STEPS_BETWEEN_MIGRATIONS {
            domain.iter_mut().try_for_each(|domain| domain.start_forces(&physics))?;
            long_range.iter_mut().try_for_each(|long_range| long_range.step(&physics))?;
            domain.iter_mut().try_for_each(|domain| domain.advance(&physics))?;
        }
        world.synchronize(&physics.stream)?;
        seconds += started.elapsed().as_secs_f64();
        if let Some(domain) = &mut domain {
            domain.group.synchronize(&physics.stream)?;
            particles = domain.particles(&physics.stream)?;
        }
    }
    let mut all = world.all_gather_value(&particles)?.concat();
    all.sort_by_key(|[position, _]| position[3]);
    Ok((all, seconds * 1e6 / (usize::from(options.migrations) * STEPS_BETWEEN_MIGRATIONS) as f64))
}
