//! One rank's block of the grid, and the solver's three steps on it, on the host or the GPU.

use std::ops::Range;

use bytemuck::NoUninit;
use rankwire::Reduction::Sum;
use rankwire::{Buffer, Group, Halo, Kernel, Memory, Result, Stream};

use crate::common;

/// The block's points, with a layer of ghosts around them.
pub type Field = Buffer<f64>;

pub struct Block {
    pub stream: Stream,
    memory: Memory,
    ranges: Vec<Range<usize>>,
    halo: Halo,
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
    shape: [usize; 3],
}

impl Block {
    pub fn new(world: &mut Group, memory: Memory, size: usize, exact: bool) -> Result<Self> {
        let grid = world.grid(&[0; 3]).build()?;
        let ranges = grid.block(&[size; 3])?;
        // Ghosts past the cube's faces are left at zero, which is the boundary condition.
        let halo = grid.halo(&Vec::from_iter(ranges.iter().map(Range::len))).plan(world)?;
        let kernels = common::kernels(
            world,
            memory,
            include_str!("kernels.ptx"),
            ["apply", "combine", "dot"],
        )?;
        Ok(Self {
            stream: world.stream(memory)?,
            memory,
            ranges,
            halo,
            exact,
            kernels,
            sum: world.alloc_equal(memory, 1)?,
        })
    }

    fn shape(&self) -> [usize; 3] {
        self.halo.shape().try_into().expect("the grid has three dimensions")
    }

    /// The coordinates of each element of a field. A ghost has none.
    pub fn points(&self) -> impl Iterator<Item = Option<[usize; 3]>> {
        let [_, rows, columns] = self.shape();
        (0..self.halo.cells()).map(move |index| {
            let at = [index / columns / rows, index / columns % rows, index % columns];
            let [x, y, z] =
                [0, 1, 2].map(|axis| self.ranges[axis].clone().nth(at[axis].checked_sub(1)?));
            Some([x?, y?, z?])
        })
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
        unsafe { common::launch(kernel, &self.stream, x.len(), &step) }
    }

    /// `y` = the seven-point stencil of `x`. The ghosts of `y` stay as they are.
    pub fn apply(&mut self, world: &mut Group, x: &mut Field, y: &mut Field) -> Result<()> {
        self.halo.exchange(world, &mut *x, &self.stream)?;
        let shape @ [layers, rows, columns] = self.shape();
        if let Some([apply, ..]) = self.kernels {
            return self.launch(apply, x, y, Step { shape, ..Step::default() });
        }
        let (x, y, plane) = (x.as_slice()?, y.as_mut_slice()?, rows * columns);
        for start in (1..layers - 1)
            .flat_map(|layer| (1..rows - 1).map(move |row| layer * plane + row * columns + 1))
        {
            let starts = [
                start,
                start - 1,
                start + 1,
                start - columns,
                start + columns,
                start - plane,
                start + plane,
            ];
            let [here, west, east, south, north, down, up] =
                starts.map(|start| &x[start..][..columns - 2]);
            for (i, out) in y[start..][..columns - 2].iter_mut().enumerate() {
                *out = 6.0 * here[i] - west[i] - east[i] - south[i] - north[i] - down[i] - up[i];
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

    /// Over all ranks. The ghosts of `y` must be zero.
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
