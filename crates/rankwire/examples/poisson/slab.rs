//! One rank's planes of the grid, and the solver's three steps on them, on the host or the GPU.

use std::ops::Range;

use bytemuck::NoUninit;
use rankwire::Reduction::Sum;
use rankwire::{Buffer, Error, Group, Kernel, Memory, Module, Result, Stream};

pub type Field = Buffer<f64>;

pub struct Slab {
    pub stream: Stream,
    memory: Memory,
    size: usize,
    rank: usize,
    ranks: usize,
    exact: bool,
    /// `apply`, `combine` and `dot`.
    kernels: Option<[Kernel; 3]>,
    sum: Buffer<f64>,
}

/// The parameter of every kernel in kernels.cu.
#[derive(Clone, Copy, Default, NoUninit)]
#[repr(C)]
struct Step {
    x: usize,
    y: usize,
    len: usize,
    a: f64,
    b: f64,
    sum: usize,
    /// Every rank's `x`.
    peers: usize,
    size: usize,
    rank: usize,
    ranks: usize,
    /// Where the last plane of the rank below starts.
    below: usize,
}

impl Slab {
    pub fn new(world: &mut Group, memory: Memory, size: usize, exact: bool) -> Result<Self> {
        let kernels = if memory == Memory::Gpu {
            let module = Module::load(world.gpu()?, include_str!("kernels.ptx"))?;
            Some([module.kernel("apply")?, module.kernel("combine")?, module.kernel("dot")?])
        } else {
            None
        };
        let (stream, sum) = (world.stream(memory)?, world.alloc_equal(memory, 1)?);
        if sum.peers().contains(&std::ptr::null_mut()) {
            return Err(Error::NoGpu(
                "the GPUs cannot address each other's memory; try --host".into(),
            ));
        }
        Ok(Self {
            stream,
            memory,
            size,
            rank: world.rank(),
            ranks: world.size(),
            exact,
            kernels,
            sum,
        })
    }

    fn planes(&self, rank: usize) -> Range<usize> {
        rank * self.size / self.ranks..(rank + 1) * self.size / self.ranks
    }

    /// The coordinates of this rank's points, in the order of a field.
    pub fn points(&self) -> impl Iterator<Item = [usize; 3]> {
        let size = self.size;
        self.planes(self.rank)
            .flat_map(move |z| (0..size * size).map(move |index| [index % size, index / size, z]))
    }

    pub fn field(&self, world: &mut Group, values: &[f64]) -> Result<Field> {
        let mut field = world.alloc(self.memory, values.len())?;
        field.write(values, &self.stream)?;
        Ok(field)
    }

    fn launch(&self, kernel: Kernel, x: &Field, y: &Field, step: Step) -> Result<()> {
        let step = Step { x: x.as_ptr() as usize, y: y.as_ptr() as usize, len: x.len(), ..step };
        // SAFETY: the kernels take a `Step`. All fields have one length, are used only on this
        // stream, and outlive the solver's last synchronisation.
        unsafe { kernel.launch(&self.stream, x.len().div_ceil(256).min(2048) as u32, 256, &step) }
    }

    /// `y` = the seven-point stencil of `x`. Nobody may change `x` before the next collective.
    pub fn apply(&self, world: &mut Group, x: &Field, y: &mut Field) -> Result<()> {
        world.barrier(&self.stream)?;
        let Self { size, rank, ranks, .. } = *self;
        let plane = size * size;
        let below = rank.checked_sub(1).map_or(0, |below| (self.planes(below).len() - 1) * plane);
        if let Some([apply, ..]) = self.kernels {
            return self.launch(
                apply,
                x,
                y,
                Step {
                    peers: x.peer_table() as usize,
                    size,
                    rank,
                    ranks,
                    below,
                    ..Step::default()
                },
            );
        }
        // SAFETY: that rank has a plane there, which it has written before the barrier and does not
        // write again before the next collective.
        let peers_plane = |rank: usize, start| unsafe {
            std::slice::from_raw_parts(x.peers()[rank].add(start), plane)
        };
        let zeros = vec![0.0; plane];
        let mut planes = vec![if rank > 0 { peers_plane(rank - 1, below) } else { &zeros }];
        planes.extend(x.as_slice()?.chunks(plane));
        planes.push(if rank + 1 < ranks { peers_plane(rank + 1, 0) } else { &zeros });
        for (out, around) in y.as_mut_slice()?.chunks_mut(plane).zip(planes.windows(3)) {
            for (row, out) in out.chunks_mut(size).enumerate() {
                let line = |plane: usize, row: usize| {
                    if row < size { &around[plane][row * size..][..size] } else { &zeros[..size] }
                };
                let [here, south, north] =
                    [row, row.wrapping_sub(1), row + 1].map(|row| line(1, row));
                let (down, up) = (line(0, row), line(2, row));
                for (i, out) in out.iter_mut().enumerate() {
                    let [west, east] =
                        [i.wrapping_sub(1), i + 1].map(|i| here.get(i).unwrap_or(&0.0));
                    *out = 6.0 * here[i] - west - east - south[i] - north[i] - down[i] - up[i];
                }
            }
        }
        Ok(())
    }

    /// `y = a x + b y`
    pub fn combine(&self, a: f64, x: &Field, b: f64, y: &mut Field) -> Result<()> {
        if let Some([_, combine, _]) = self.kernels {
            return self.launch(combine, x, y, Step { a, b, ..Step::default() });
        }
        y.as_mut_slice()?.iter_mut().zip(x.as_slice()?).for_each(|(y, x)| *y = a * x + b * *y);
        Ok(())
    }

    /// Over all ranks.
    pub fn dot(&mut self, world: &mut Group, x: &Field, y: &Field) -> Result<f64> {
        if self.exact {
            return world.exact_dot(x, y, &self.stream);
        }
        if let Some([.., dot]) = self.kernels {
            self.sum.write(&[0.0], &self.stream)?;
            self.launch(dot, x, y, Step { sum: self.sum.as_ptr() as usize, ..Step::default() })?;
        } else {
            self.sum.as_mut_slice()?[0] =
                x.as_slice()?.iter().zip(y.as_slice()?).map(|(x, y)| x * y).sum();
        }
        world.all_reduce(&mut self.sum, Sum, &self.stream)?;
        Ok(self.sum.read(&self.stream)?[0])
    }
}
