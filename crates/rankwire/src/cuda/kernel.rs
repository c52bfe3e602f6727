//! Loading and launching kernels.

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Mutex;

use bytemuck::NoUninit;
use cudarc::driver::sys;

use super::{Gpu, Queue, Stream, driver};
use crate::{Error, Result};

/// Compiled kernels on one GPU, which stay loaded until the process ends.
///
/// This is enough to run kernels on buffers without another CUDA binding.
#[derive(Clone, Copy, Debug)]
pub struct Module {
    gpu: Gpu,
    raw: usize,
}

impl Module {
    /// Has the driver compile `ptx` for `gpu`.
    pub fn load(gpu: Gpu, ptx: &str) -> Result<Self> {
        let ptx = CString::new(ptx).map_err(|error| Error::invalid("ptx", error))?;
        let (_entered, mut raw) = (gpu.enter()?, null_mut());
        // SAFETY: the text ends in a zero byte, and the driver writes only to `raw`.
        unsafe { driver!(cuModuleLoadData(&mut raw, ptx.as_ptr().cast()))? };
        Ok(Self { gpu, raw: raw as usize })
    }

    /// As `load`, once for each GPU and text.
    pub(crate) fn shared(gpu: Gpu, ptx: &'static str) -> Result<Self> {
        static LOADED: Mutex<Vec<(&str, Module)>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock().unwrap();
        if let Some(&(_, module)) =
            loaded.iter().find(|(text, module)| module.gpu == gpu && std::ptr::eq(*text, ptx))
        {
            return Ok(module);
        }
        let module = Self::load(gpu, ptx)?;
        loaded.push((ptx, module));
        Ok(module)
    }

    /// The `extern "C"` kernel of this name.
    pub fn kernel(self, name: &str) -> Result<Kernel> {
        let name = CString::new(name).map_err(|error| Error::invalid("name", error))?;
        let (_entered, mut raw) = (self.gpu.enter()?, null_mut());
        // SAFETY: modules are never unloaded, and the driver writes only to `raw`.
        unsafe {
            driver!(cuModuleGetFunction(&mut raw, self.raw as sys::CUmodule, name.as_ptr()))?
        };
        Ok(Kernel { gpu: self.gpu, raw: raw as usize, ahead: false })
    }
}

/// A kernel that takes one struct by value.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    gpu: Gpu,
    raw: usize,
    ahead: bool,
}

impl Kernel {
    /// Queues the kernel on `stream`, with `blocks` blocks of `threads` threads.
    ///
    /// # Safety
    /// `argument` must match the kernel's one parameter, and all that the kernel touches must be
    /// valid, and not in conflicting use, until it has run. In a graph, that is until its last replay.
    pub unsafe fn launch<A: NoUninit>(
        self,
        stream: &Stream,
        blocks: u32,
        threads: u32,
        argument: &A,
    ) -> Result<()> {
        let (_entered, queue) = (self.gpu.enter()?, stream.queue_on(self.gpu)?);
        // SAFETY: the caller's promise is the same.
        unsafe { self.launch_on(&queue, blocks, threads, argument) }
    }

    /// # Safety
    /// As for `launch`. The GPU must have been entered.
    pub(crate) unsafe fn launch_on<A>(
        self,
        queue: &Queue,
        blocks: u32,
        threads: u32,
        argument: &A,
    ) -> Result<()> {
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let launch = sys::CUlaunchConfig {
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: queue.raw,
            attrs: &mut overlap,
            numAttrs: self.ahead.into(),
        };
        let mut arguments = [std::ptr::from_ref(argument).cast_mut().cast()];
        // SAFETY: the caller vouches for the kernel, and the driver copies the argument.
        unsafe {
            driver!(cuLaunchKernelEx(
                &launch,
                self.raw as sys::CUfunction,
                arguments.as_mut_ptr(),
                null_mut()
            ))
        }
    }

    /// Lets its launches overlap the end of the kernel before. It must wait for that by itself.
    pub(crate) fn launched_ahead(self) -> Self {
        Self { ahead: true, ..self }
    }

    /// How many blocks of `threads` threads the GPU runs at once.
    pub(crate) fn resident_blocks(self, threads: u32) -> Result<usize> {
        let (_entered, mut each) = (self.gpu.enter()?, 0);
        // SAFETY: modules are never unloaded, and the driver writes only to `each`.
        unsafe {
            driver!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &mut each,
                self.raw as sys::CUfunction,
                threads as i32,
                0
            ))?
        };
        Ok(each as usize * self.gpu.multiprocessors())
    }
}
