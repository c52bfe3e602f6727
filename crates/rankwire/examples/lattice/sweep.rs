//! One Jacobi sweep over part of a rank's block, on the host or the GPU.

use bytemuck::NoUninit;
use rankwire::{Buffer, Complex, Kernel, Result, Stream};

use crate::common;

/// The block's sites, with a layer of ghosts around them.
pub type Field = Buffer<Complex<f64>>;

/// What a site takes from each of its eight neighbours: this forwards, its conjugate backwards.
const HOP: Complex<f64> = Complex::new(0.1, 0.05);

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    /// The sites that need no ghost.
    Interior,
    Rim,
}

/// The parameter of the kernel in kernels.cu.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct Arguments {
    fields: [usize; 3],
    shape: [usize; 4],
    _padding: usize,
    hop: Complex<f64>,
    rim: [usize; 2],
}

pub struct Sweeper<'a> {
    pub kernel: Option<[Kernel; 1]>,
    pub shape: [usize; 4],
    pub source: Field,
    pub stream: &'a Stream,
}

impl Sweeper<'_> {
    /// `to = source + hops(from)`
    pub fn sweep(&self, from: &Field, to: &mut Field, part: Part) -> Result<()> {
        if let Some([kernel]) = self.kernel {
            let fields = [&self.source, from, to].map(|field| field.as_ptr() as usize);
            let arguments = Arguments {
                fields,
                shape: self.shape,
                _padding: 0,
                hop: HOP,
                rim: [(part == Part::Rim).into(), 0],
            };
            // SAFETY: the kernel takes these. The fields have this shape, are used only on this
            // stream, and outlive the solver's last synchronisation.
            return unsafe { common::launch(kernel, self.stream, from.len(), &arguments) };
        }
        let (source, from, to, [a, b, c, d]) =
            (self.source.as_slice()?, from.as_slice()?, to.as_mut_slice()?, self.shape);
        let mut update = |site: usize| {
            to[site] = [1, d, c * d, b * c * d].into_iter().fold(source[site], |total, stride| {
                let (sum, difference) = (
                    from[site + stride] + from[site - stride],
                    from[site + stride] - from[site - stride],
                );
                total
                    + Complex::new(
                        HOP.re * sum.re - HOP.im * difference.im,
                        HOP.re * sum.im + HOP.im * difference.re,
                    )
            })
        };
        for row in 0..a * b * c {
            let depth = [(row / c / b, a), (row / c % b, b), (row % c, c)]
                .map(|(at, extent)| at.min(extent - 1 - at));
            match (depth.into_iter().min(), part) {
                (Some(0), _) | (Some(1), Part::Interior) => {}
                (Some(1), Part::Rim) => (1..d - 1).for_each(|at| update(row * d + at)),
                (_, Part::Rim) => [1, d - 2].into_iter().for_each(|at| update(row * d + at)),
                (_, Part::Interior) => (2..d - 2).for_each(|at| update(row * d + at)),
            }
        }
        Ok(())
    }
}
