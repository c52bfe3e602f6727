//! The application's own work around a call: writing the input, and reading and checking the result.

use anyhow::{Result, ensure};
use bytemuck::NoUninit;
use multiversion::multiversion;
use rankwire::{Buffer, Group, Kernel, Memory, Module, Stream};

/// Element `i` stands for `value + ripple * ((phase + i) % 251)`. This matches app.cu.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct Pattern {
    pub data: usize,
    pub count: usize,
    pub wrong: usize,
    pub value: f32,
    pub ripple: f32,
    pub phase: usize,
}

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
/// app.cu.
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

pub struct App {
    pub memory: Memory,
    pub stream: Stream,
    pub module: Option<Module>,
    /// `fill`, `check`, `mark` and `copy`.
    kernels: Option<[Kernel; 4]>,
    wrong_on_gpu: Buffer<u32>,
    wrong_on_host: bool,
}

impl App {
    pub fn new(world: &mut Group, memory: Memory) -> Result<Self> {
        let wrong_on_gpu = world.alloc(memory, 1)?;
        let module = (memory == Memory::Gpu)
            .then(|| Module::load(world.gpu()?, include_str!("app.ptx")))
            .transpose()?;
        let kernels = module.map(|module| {
            Ok::<_, rankwire::Error>([
                module.kernel("fill")?,
                module.kernel("check")?,
                module.kernel("mark")?,
                module.kernel("copy")?,
            ])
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
            wrong_on_host: false,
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
        // SAFETY: the caller's promise is the same.
        Ok(unsafe {
            kernel.launch(
                &self.stream,
                elements.div_ceil(2048).clamp(1, 4096) as u32,
                256,
                argument,
            )
        }?)
    }

    /// # Safety
    /// The pattern's elements must be in the app's kind of memory, and not be in other use.
    #[inline]
    pub unsafe fn fill(&mut self, pattern: Pattern) -> Result<()> {
        // SAFETY: the caller vouches for the elements.
        unsafe {
            match self.kernels {
                Some([fill, ..]) => self.launch(fill, pattern.count, &pattern)?,
                None => fill(
                    std::slice::from_raw_parts_mut(pattern.data as *mut f32, pattern.count),
                    pattern,
                ),
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for `fill`.
    #[inline]
    pub unsafe fn check(&mut self, pattern: Pattern) -> Result<()> {
        // SAFETY: the caller vouches for the elements.
        unsafe {
            match self.kernels {
                Some([_, check, ..]) => self.launch(
                    check,
                    pattern.count,
                    &Pattern { wrong: self.wrong_on_gpu.as_ptr() as usize, ..pattern },
                )?,
                None => {
                    self.wrong_on_host |= differs(
                        std::slice::from_raw_parts(pattern.data as *const f32, pattern.count),
                        pattern,
                    )
                }
            }
        }
        Ok(())
    }

    /// Writes the marks, or `checks` them.
    ///
    /// # Safety
    /// As for `fill`, for the lists and for the elements that they name.
    pub unsafe fn mark(&mut self, marks: Marks, checks: bool) -> Result<()> {
        let wrong = if checks { self.wrong_on_gpu.as_ptr() as usize } else { 0 };
        // SAFETY: the caller vouches for the lists and the elements.
        unsafe {
            if let Some([_, _, mark, _]) = self.kernels {
                return self.launch(mark, 8 * marks.count, &Marks { wrong, ..marks });
            }
            let indices = std::slice::from_raw_parts(marks.indices as *const u32, marks.count);
            let labels = std::slice::from_raw_parts(marks.labels as *const f64, marks.count);
            let marked = indices.iter().zip(labels).map(|(&index, label)| {
                ((marks.array as *mut f64).add(index as usize), label + marks.base)
            });
            if checks {
                self.wrong_on_host |=
                    marked.fold(false, |wrong, (element, value)| wrong | (*element != value));
            } else {
                marked.for_each(|(element, value)| *element = value);
            }
        }
        Ok(())
    }

    /// Copies `bytes`, rounded down to 16. With none, this is an empty kernel.
    ///
    /// # Safety
    /// As for `fill`, for both ranges, which must be apart and aligned to 16 bytes.
    pub unsafe fn copy(&mut self, target: usize, source: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            match self.kernels {
                Some([.., copy]) => self.launch(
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
    pub fn verdict(&self) -> Result<()> {
        ensure!(
            !self.wrong_on_host && self.wrong_on_gpu.read(&self.stream)? == [0],
            "a result was wrong"
        );
        Ok(())
    }

    /// Forgets failed checks.
    pub fn pardon(&mut self) -> Result<()> {
        self.wrong_on_host = false;
        Ok(self.wrong_on_gpu.write(&[0], &self.stream)?)
    }
}

fn rippled(pattern: Pattern) -> impl Iterator<Item = f32> {
    (pattern.phase..).map(move |index| pattern.value + pattern.ripple * (index % 251) as f32)
}

#[multiversion(targets = "simd")]
fn fill(data: &mut [f32], pattern: Pattern) {
    if pattern.ripple == 0.0 {
        data.fill(pattern.value);
    } else {
        data.iter_mut().zip(rippled(pattern)).for_each(|(element, value)| *element = value);
    }
}

#[multiversion(targets = "simd")]
fn differs(data: &[f32], pattern: Pattern) -> bool {
    if pattern.ripple == 0.0 {
        data.iter().fold(0, |bits, element| bits | (element.to_bits() ^ pattern.value.to_bits()))
            != 0
    } else {
        data.iter().zip(rippled(pattern)).any(|(&element, value)| element != value)
    }
}
