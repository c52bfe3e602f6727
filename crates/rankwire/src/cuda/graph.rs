//! Capturing a stream's work, and launching it again.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;

use super::{Queue, driver};
use crate::Result;

/// A stream that is being captured. Dropping this abandons the capture.
pub(crate) struct Capture<'a>(&'a Arc<Queue>);

impl<'a> Capture<'a> {
    pub fn begin(queue: &'a Arc<Queue>) -> Result<Self> {
        let _entered = queue.gpu.enter()?;
        // In the other modes, calls that are captured could not set up what they need.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream exists.
        unsafe { driver!(cuStreamBeginCapture_v2(queue.raw, mode))? };
        Ok(Self(queue))
    }

    pub fn end(self) -> Result<Executable> {
        let queue = std::mem::ManuallyDrop::new(self).0;
        let (_entered, mut graph, mut raw) = (queue.gpu.enter()?, null_mut(), null_mut());
        // SAFETY: the driver writes only to the locals, and an executable does not need its graph.
        unsafe {
            driver!(cuStreamEndCapture(queue.raw, &mut graph))?;
            let made = driver!(cuGraphInstantiateWithFlags(&mut raw, graph, 0));
            driver!(cuGraphDestroy(graph)).and(made)?;
            let executable = Executable { home: Arc::clone(queue), raw };
            // Or the first launch would allocate, while other ranks' kernels wait for it.
            driver!(cuGraphUpload(raw, queue.raw))?;
            Ok(executable)
        }
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        let _ = Self(self.0).end();
    }
}

pub(crate) struct Executable {
    /// The stream that it was captured and uploaded on.
    pub home: Arc<Queue>,
    raw: sys::CUgraphExec,
}

// SAFETY: the driver lets any one thread at a time use it, and it is not `Sync`.
unsafe impl Send for Executable {}

impl Executable {
    /// # Safety
    /// The GPU must have been entered, and all that the work uses must be valid until it has run.
    pub unsafe fn launch(&self, queue: &Queue) -> Result<()> {
        // SAFETY: both exist, and the caller vouches for the work.
        unsafe { driver!(cuGraphLaunch(self.raw, queue.raw)) }
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: this is its last use. The driver lets launches finish.
        let _ = self
            .home
            .gpu
            .enter()
            .and_then(|_entered| unsafe { driver!(cuGraphExecDestroy(self.raw)) });
    }
}
