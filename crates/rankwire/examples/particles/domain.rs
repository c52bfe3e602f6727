//! A rank that moves the particles in one slab of the box.

use rankwire::{Buffer, Fields, Group, Halo, Receiver, Result, Sender, Stream};

use crate::physics::{BOX, CUTOFF, Physics, Vector, Vectors, apart, squared};

/// Pairs within this many cutoffs are listed, so that the list holds for some steps.
pub const REACH: f64 = 1.2;

/// A position and a velocity.
pub type Particle = [Vector; 2];

pub struct Domain {
    /// Of the ranks that have slabs.
    pub group: Group,
    long_range_rank: usize,
    /// This rank's own particles, and then ghosts of those just above its slab.
    positions: Vectors,
    forces: Vectors,
    velocities: Vectors,
    far_forces: Vectors,
    shifts: Vectors,
    pairs: Buffer<[u32; 2]>,
    halo: Halo,
    to_long_range: Sender<Vector>,
    from_long_range: Receiver<Vector>,
}

impl Domain {
    pub fn new(
        world: &Group,
        mut group: Group,
        long_range_rank: usize,
        physics: &Physics,
    ) -> Result<Self> {
        let mut vectors = || group.alloc(physics.memory, 0);
        let (positions, forces, velocities, far_forces, shifts) =
            (vectors()?, vectors()?, vectors()?, vectors()?, vectors()?);
        Ok(Self {
            to_long_range: world.sender(long_range_rank, 0, &positions, ..)?,
            from_long_range: world.receiver(long_range_rank, 1, &far_forces, ..)?,
            pairs: group.alloc(physics.memory, 0)?,
            halo: group.indexed_halo(&[], &[])?,
            group,
            long_range_rank,
            positions,
            forces,
            velocities,
            far_forces,
            shifts,
        })
    }

    pub fn particles(&self, stream: &Stream) -> Result<Vec<Particle>> {
        Ok(self
            .positions
            .read(stream)?
            .into_iter()
            .zip(self.velocities.read(stream)?)
            .map(Particle::from)
            .collect())
    }

    /// Sends each of `particles` to the rank whose slab it is in, and plans the next steps.
    pub fn repartition(
        &mut self,
        world: &Group,
        mut particles: Vec<Particle>,
        stream: &Stream,
    ) -> Result<()> {
        let (group, mut own) = (&mut self.group, Vec::new());
        let (rank, ranks) = (group.rank(), group.size());
        particles.iter_mut().for_each(|[position, _]| position[0] = position[0].rem_euclid(BOX));
        particles.sort_by_key(|[position, _]| position[0]);
        let mut counts = vec![0; ranks];
        particles
            .iter()
            .for_each(|[position, _]| counts[(position[0] * ranks as i64 / BOX) as usize] += 1);
        group.migrate(&particles, &counts, &mut own, Stream::NONE)?;
        own.sort_by_key(|[position, _]: &Particle| position[0]);

        // The rank below needs the particles at the bottom of this slab.
        let (ids, top) = (
            Vec::from_iter(own.iter().map(|[position, _]| position[3] as u64)),
            BOX * rank as i64 / ranks as i64 + (REACH * CUTOFF) as i64 + 1,
        );
        let (below, above) = ((rank + ranks - 1) % ranks, (rank + 1) % ranks);
        group.send(
            &ids[..own.partition_point(|[position, _]| position[0] <= top)],
            below,
            0,
            Stream::NONE,
        )?;
        let mut needed = vec![0; group.probe(above, 0)?.len];
        group.receive(&mut needed, above, 0, Stream::NONE)?;
        self.halo.rebuild(group, &ids, &needed)?;

        let (owned, cells) = (own.len(), self.halo.cells());
        let lengths = [cells, cells, owned, owned, needed.len()];
        let arrays = [
            &mut self.positions,
            &mut self.forces,
            &mut self.velocities,
            &mut self.far_forces,
            &mut self.shifts,
        ];
        arrays.into_iter().zip(lengths).try_for_each(|(array, len)| group.grow(array, len, 1.5))?;
        let (positions, velocities): (Vec<_>, Vec<_>) = own.into_iter().map(<(_, _)>::from).unzip();
        self.positions.view_mut(..owned)?.write(&positions, stream)?;
        self.velocities.write(&velocities, stream)?;
        self.shifts
            .write(&vec![[if above == 0 { BOX } else { 0 }, 0, 0, 0]; needed.len()], stream)?;

        self.halo.exchange(
            group,
            Fields::new().with_shifted(&mut self.positions, &self.shifts),
            stream,
        )?;
        let pairs = list_pairs(&self.positions.read(stream)?, owned);
        group.grow(&mut self.pairs, pairs.len(), 1.5)?;
        self.pairs.write(&pairs, stream)?;
        self.to_long_range.resize(&self.positions, ..owned)?;
        self.from_long_range.resize(&self.far_forces, ..)?;
        world.send(&[owned], self.long_range_rank, 0, Stream::NONE)
    }

    /// The first half of a step, during which the long-range rank works too.
    pub fn start_forces(&mut self, physics: &Physics) -> Result<()> {
        let stream = &physics.stream;
        self.from_long_range.start(&mut self.far_forces, stream)?;
        self.to_long_range.start(&self.positions, stream)?;
        self.halo.exchange(
            &mut self.group,
            Fields::new().with_shifted(&mut self.positions, &self.shifts),
            stream,
        )?;
        physics.short_range(&self.positions, &self.pairs, &mut self.forces)?;
        self.halo.add_back(&mut self.group, &mut self.forces, stream)
    }

    pub fn advance(&mut self, physics: &Physics) -> Result<()> {
        self.from_long_range.wait(&mut self.far_forces, &physics.stream)?;
        self.to_long_range.wait()?;
        physics.advance(&mut self.positions, &mut self.velocities, [&self.forces, &self.far_forces])
    }
}

/// Each pair that is within reach, once. The positions are in the order of x.
fn list_pairs(positions: &[Vector], owned: usize) -> Vec<[u32; 2]> {
    let partners = |one: usize| {
        let apart = move |other: &usize| apart(positions[*other], positions[one]);
        let near = (one + 1..positions.len()).take_while(move |other| apart(other)[0] < REACH);
        near.filter(move |other| squared(apart(other)) < REACH * REACH)
            .map(move |other| [one as u32, other as u32])
    };
    (0..owned).flat_map(partners).collect()
}
