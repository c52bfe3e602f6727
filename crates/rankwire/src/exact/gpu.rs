//! Has kernels/exact.cu add terms in GPU memory to an accumulator on the host.

use std::os::fd::AsFd;

use super::accumulator::{Accumulator, WORDS};
use crate::Result;
use crate::cuda::{Gpu, Kernel, Module, Pinned, Queue, Scratch};
use crate::memory::shared::{self, Mapping};

const THREADS: u32 = 256;
const TERMS_PER_THREAD: usize = 8;
/// So few that the kernel's limbs need not carry.
const TERMS_PER_LAUNCH: usize = 1 << 28;
/// The words of an accumulator, and a count of finished blocks.
const BYTES: usize = (WORDS + 1) * size_of::<i64>();

#[repr(C)]
struct Terms {
    a: u64,
    b: u64,
    count: usize,
    partial: u64,
    result: u64,
}

pub(crate) struct GpuAdder {
    pub(super) gpu: Gpu,
    /// By whether the terms are doubles, and whether they are products.
    kernels: [[Kernel; 2]; 2],
    resident_blocks: usize,
    /// All zeros between launches.
    partial: Scratch,
    pinned: Pinned,
    result: Mapping,
}

impl GpuAdder {
    pub(super) fn new(gpu: Gpu) -> Result<Self> {
        static PTX: &str = include_str!("../../kernels/exact.ptx");
        let module = Module::shared(gpu, PTX)?;
        let kernels = [
            [module.kernel("sum_f32")?, module.kernel("dot_f32")?],
            [module.kernel("sum_f64")?, module.kernel("dot_f64")?],
        ];
        let (_entered, queue) = (gpu.enter()?, Queue::new(gpu)?);
        let partial = Scratch::new(&queue, BYTES)?;
        queue.synchronize()?;
        let page = BYTES.next_multiple_of(rustix::param::page_size());
        let result = Mapping::new(shared::create(page)?.as_fd(), page)?;
        // SAFETY: it has just been allocated with this length.
        unsafe { gpu.zero_now(partial.address(), BYTES)? };
        let pinned = result.pin(gpu, page)?;
        Ok(Self {
            gpu,
            resident_blocks: kernels[1][1].resident_blocks(THREADS)?,
            kernels,
            partial,
            pinned,
            result,
        })
    }

    /// Adds `count` elements of `size` bytes at `a`, or their products with those at `b`.
    ///
    /// # Safety
    /// The GPU must have been entered, and the elements must be valid until this returns.
    pub(super) unsafe fn accumulate(
        &mut self,
        total: &mut Accumulator,
        queue: &Queue,
        size: usize,
        count: usize,
        a: u64,
        b: Option<u64>,
    ) -> Result<()> {
        let kernel = self.kernels[usize::from(size == 8)][usize::from(b.is_some())];
        for first in (0..count).step_by(TERMS_PER_LAUNCH) {
            let (count, offset) = (TERMS_PER_LAUNCH.min(count - first), (first * size) as u64);
            let (partial, result) =
                (self.partial.address(), self.pinned.address(self.result.start()));
            let terms = Terms { a: a + offset, b: b.unwrap_or(a) + offset, count, partial, result };
            let blocks =
                count.div_ceil(THREADS as usize * TERMS_PER_THREAD).min(self.resident_blocks);
            // SAFETY: `Terms` matches the kernel's parameter, and the kernel is waited for here.
            let words = unsafe {
                kernel.launch_on(queue, blocks as u32, THREADS, &terms)?;
                queue.synchronize()?;
                self.result.start().cast::<[i64; WORDS]>().read()
            };
            total.0.iter_mut().zip(words).for_each(|(total, word)| *total += word);
            total.carry();
        }
        Ok(())
    }
}
