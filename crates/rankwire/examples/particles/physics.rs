//! The steps of the model, on the host or the GPU: soft spheres, and a few long waves of charge.
//!
//! Everything is summed in integers, so no result depends on an order or on the ranks.

use bytemuck::NoUninit;
use rankwire::{Buffer, Group, Kernel, Memory, Result, Stream};

use crate::common;

/// Three coordinates. In a position, the last lane is the particle's id.
pub type Vector = [i64; 4];
pub type Vectors = Buffer<Vector>;

/// The edge of the periodic box.
pub const BOX: i64 = 1 << 32;
pub const CUTOFF: f64 = BOX as f64 / 16.0;
pub const MODES: usize = 6;
const REPULSION: f64 = 2e4;
const ATTRACTION: f64 = 20.0;
const FIXED_POINT: f64 = (1 << 30) as f64;

/// The parameter of every kernel in kernels.cu.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct Step {
    /// Positions, velocities, forces and one more.
    arrays: [usize; 4],
    pairs: usize,
    count: usize,
}

/// In cutoffs. Ghosts are shifted along x, so only y and z need wrapping.
pub fn apart(one: Vector, other: Vector) -> [f64; 3] {
    let wrapped = |axis: usize| i64::from((one[axis] - other[axis]) as i32);
    [one[0] - other[0], wrapped(1), wrapped(2)].map(|length| length as f64 / CUTOFF)
}

pub fn squared([x, y, z]: [f64; 3]) -> f64 {
    x * x + y * y + z * z
}

fn charge(position: Vector) -> f64 {
    (position[3] % 2 * 2 - 1) as f64
}

/// The sine and cosine of a mode at a position.
fn wave(position: Vector, mode: usize) -> (f64, f64) {
    let turns = (position[mode % 3] * (mode as i64 / 3 + 1)) as u32;
    (f64::from(turns) * (std::f64::consts::TAU / BOX as f64)).sin_cos()
}

pub struct Physics {
    pub stream: Stream,
    pub memory: Memory,
    kernels: Option<[Kernel; 5]>,
}

impl Physics {
    pub fn new(group: &Group, memory: Memory) -> Result<Self> {
        let names = ["advance", "clear", "repel", "spread", "interpolate"];
        Ok(Self {
            stream: group.stream(memory)?,
            memory,
            kernels: common::kernels(group, memory, include_str!("kernels.ptx"), names)?,
        })
    }

    fn launch(
        &self,
        kernel: Kernel,
        count: usize,
        arrays: [&Vectors; 4],
        pairs: usize,
    ) -> Result<()> {
        let step = Step { arrays: arrays.map(|array| array.as_ptr() as usize), pairs, count };
        // SAFETY: the kernels take a `Step`, and the callers' arrays are long enough. Those are used
        // only on this stream, and are dropped or grown only after it has been waited for.
        unsafe { common::launch(kernel, &self.stream, count, &step) }
    }

    /// Moves the particles that have velocities.
    pub fn advance(
        &self,
        positions: &mut Vectors,
        velocities: &mut Vectors,
        forces: [&Vectors; 2],
    ) -> Result<()> {
        if let Some([advance, ..]) = self.kernels {
            return self.launch(
                advance,
                velocities.len(),
                [positions, velocities, forces[0], forces[1]],
                0,
            );
        }
        let (positions, near, far) =
            (positions.as_mut_slice()?, forces[0].as_slice()?, forces[1].as_slice()?);
        for (i, velocity) in velocities.as_mut_slice()?.iter_mut().enumerate() {
            for axis in 0..3 {
                velocity[axis] += near[i][axis] + far[i][axis];
                positions[i][axis] += velocity[axis];
            }
        }
        Ok(())
    }

    fn clear(&self, vectors: &mut Vectors) -> Result<()> {
        match self.kernels {
            Some([_, clear, ..]) => self.launch(clear, vectors.len(), [vectors; 4], 0),
            None => vectors.as_mut_slice().map(|vectors| vectors.fill([0; 4])),
        }
    }

    /// The forces within the `pairs`, on both of their particles.
    pub fn short_range(
        &self,
        positions: &Vectors,
        pairs: &Buffer<[u32; 2]>,
        forces: &mut Vectors,
    ) -> Result<()> {
        self.clear(forces)?;
        if let Some([_, _, repel, ..]) = self.kernels {
            return self.launch(
                repel,
                pairs.len(),
                [positions, positions, forces, forces],
                pairs.as_ptr() as usize,
            );
        }
        let (positions, forces) = (positions.as_slice()?, forces.as_mut_slice()?);
        for [one, other] in pairs.as_slice()?.iter().map(|pair| pair.map(|index| index as usize)) {
            let apart = apart(positions[one], positions[other]);
            let overlap = (1.0 - squared(apart)).max(0.0);
            for (axis, force) in
                apart.map(|length| (REPULSION * overlap * length) as i64).into_iter().enumerate()
            {
                forces[one][axis] += force;
                forces[other][axis] -= force;
            }
        }
        Ok(())
    }

    /// The forces of the waves that all particles make together.
    pub fn long_range(
        &self,
        positions: &Vectors,
        modes: &mut Vectors,
        forces: &mut Vectors,
    ) -> Result<()> {
        self.clear(modes)?;
        if let Some([.., spread, interpolate]) = self.kernels {
            self.launch(spread, positions.len(), [positions, positions, modes, modes], 0)?;
            return self.launch(
                interpolate,
                positions.len(),
                [positions, positions, forces, modes],
                0,
            );
        }
        let (positions, modes) = (positions.as_slice()?, modes.as_mut_slice()?);
        for (&position, mode) in
            positions.iter().flat_map(|position| (0..MODES).map(move |mode| (position, mode)))
        {
            let (weight, (sin, cos)) = (FIXED_POINT * charge(position), wave(position, mode));
            modes[mode][0] += (weight * cos) as i64;
            modes[mode][1] += (weight * sin) as i64;
        }
        for (&position, force) in positions.iter().zip(forces.as_mut_slice()?) {
            *force = [0; 4];
            for (mode, amplitude) in modes.iter().enumerate() {
                let (sin, cos) = wave(position, mode);
                let field = amplitude[0] as f64 * sin - amplitude[1] as f64 * cos;
                force[mode % 3] += (ATTRACTION / FIXED_POINT * charge(position) * field
                    / (mode / 3 + 1) as f64) as i64;
            }
        }
        Ok(())
    }
}
