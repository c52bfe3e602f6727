//! The application's own work around a call: writing the input, and reading and checking the result.

use std::cell::Cell;

use bytemuck::NoUninit;
use rankwire::{Buffer, Group, Kernel, Memory, Module, Result, Stream};

use super::pattern::Pattern;

const MOST_BLOCKS: u32 = 4096;
const THREADS: u32 = 256;

/// This matches app.cu.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct Arrays {
    pub a: usize,
    pub b: usize,
    pub result: usize,
    pub count: usize,
}

/// Some elements of a halo's array, each of which stands for its label plus the base. This matches
/// pattern.h.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct Marks {
    pub array: usize,
    pub indices: usize,
    pub labels: usize,
    pub count: usize,
    pub wrong: usize,
    pub base: f64,
}

/// A kernel of fixed work that fills the GPU, in several waves of blocks.
#[derive(Clone, Copy)]
pub struct Compute(Kernel);

impl Compute {
    pub fn launch(self, stream: &Stream) -> Result<()> {
        // SAFETY: the kernel takes a pointer, through which it never writes.
        unsafe { self.0.launch(stream, MOST_BLOCKS, THREADS, &0usize) }
    }

    /// Makes a `call` on `side`, while `stream` computes.
    pub fn beside(
        self,
        [stream, side]: [&Stream; 2],
        call: impl FnOnce(&Stream) -> Result<()>,
    ) -> Result<()> {
        side.wait_for(&stream.record()?)?;
        call(side)?;
        self.launch(stream)?;
        stream.wait_for(&side.record()?)
    }
}

#[derive(Clone, Copy)]
struct Kernels {
    fill: Kernel,
    check: Kernel,
    mark: Kernel,
    copy: Kernel,
    compute: Kernel,
}

pub struct App {
    pub memory: Memory,
    pub stream: Stream,
    pub module: Option<Module>,
    kernels: Option<Kernels>,
    wrong_on_gpu: Buffer<u32>,
    wrong_on_host: Cell<bool>,
}

impl App {
    pub fn new(world: &mut Group, memory: Memory) -> Result<Self> {
        let wrong_on_gpu = world.alloc(memory, 1)?;
        let module = (memory == Memory::Gpu)
            .then(|| Module::load(world.gpu()?, include_str!("app.ptx")))
            .transpose()?;
        let kernels = module.map(|module| -> Result<_> {
            Ok(Kernels {
                fill: module.kernel("fill")?,
                check: module.kernel("check")?,
                mark: module.kernel("mark")?,
                copy: module.kernel("copy")?,
                compute: module.kernel("compute")?,
            })
        });
        if memory == Memory::Gpu {
            world.gpu()?.make_current()?;
        }
        Ok(Self {
            memory,
            stream: world.stream(memory)?,
            module,
            kernels: kernels.transpose()?,
            wrong_on_gpu,
            wrong_on_host: Cell::new(false),
        })
    }

    /// # Safety
    /// The kernel must take `argument`, whose addresses must be valid until the stream has passed it.
    pub unsafe fn launch(
        &self,
        kernel: Kernel,
        elements: usize,
        argument: &impl NoUninit,
    ) -> Result<()> {
        let blocks = elements.div_ceil(2048).clamp(1, MOST_BLOCKS as usize) as u32;
        // SAFETY: the caller's promise is the same.
        unsafe { kernel.launch(&self.stream, blocks, THREADS, argument) }
    }

    pub fn compute(&self) -> Compute {
        Compute(self.kernels.expect("only a GPU's calls are overlapped").compute)
    }

    /// Writes the pattern's elements, or `CHECKS` them.
    ///
    /// # Safety
    /// They must be in the app's kind of memory, and not be in other use.
    #[inline]
    pub unsafe fn visit<const CHECKS: bool>(&self, pattern: Pattern) -> Result<()> {
        // SAFETY: the caller vouches for the elements.
        unsafe {
            if let Some(Kernels { fill, check, .. }) = self.kernels {
                let pattern = Pattern { wrong: self.wrong_on_gpu.as_ptr() as usize, ..pattern };
                return self.launch(if CHECKS { check } else { fill }, pattern.count, &pattern);
            }
            if pattern.visit::<CHECKS>() {
                self.wrong_on_host.set(true);
            }
        }
        Ok(())
    }

    /// Writes the marks, or `checks` them.
    ///
    /// # Safety
    /// As for `visit`, for the lists and for the elements that they name.
    pub unsafe fn mark(&self, marks: Marks, checks: bool) -> Result<()> {
        let wrong = if checks { self.wrong_on_gpu.as_ptr() as usize } else { 0 };
        // SAFETY: the caller vouches for the lists and the elements.
        unsafe {
            if let Some(Kernels { mark, .. }) = self.kernels {
                return self.launch(mark, 8 * marks.count, &Marks { wrong, ..marks });
            }
            let indices = std::slice::from_raw_parts(marks.indices as *const u32, marks.count);
            let labels = std::slice::from_raw_parts(marks.labels as *const f64, marks.count);
            let marked = indices.iter().zip(labels).map(|(&index, label)| {
                ((marks.array as *mut f64).add(index as usize), label + marks.base)
            });
            if !checks {
                marked.for_each(|(element, value)| *element = value);
                return Ok(());
            }
            // Comparing bits makes this as fast as the peers' loop.
            let differences = marked.map(|(element, value)| (*element).to_bits() ^ value.to_bits());
            if differences.fold(0, |all, bits| all | bits) != 0 {
                self.wrong_on_host.set(true);
            }
        }
        Ok(())
    }

    /// Copies `bytes`, rounded down to 16. With none, this is an empty kernel.
    ///
    /// # Safety
    /// As for `visit`, for both ranges, which must be apart and aligned to 16 bytes.
    pub unsafe fn copy(&self, target: usize, source: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            match self.kernels {
                Some(Kernels { copy, .. }) => self.launch(
                    copy,
                    bytes / 2,
                    &Arrays { a: source, b: 0, result: target, count: bytes / 16 },
                )?,
                None => std::hint::black_box(target as *mut u8)
                    .copy_from_nonoverlapping(source as *const u8, bytes / 16 * 16),
            }
        }
        Ok(())
    }

    /// Fails if any check has.
    pub fn verdict(&self) -> anyhow::Result<()> {
        anyhow::ensure!(
            !self.wrong_on_host.get() && self.wrong_on_gpu.read(&self.stream)? == [0],
            "a result was wrong"
        );
        Ok(())
    }

    /// Forgets failed checks.
    pub fn pardon(&mut self) -> Result<()> {
        self.wrong_on_host.set(false);
        self.wrong_on_gpu.write(&[0], &self.stream)
    }
}
