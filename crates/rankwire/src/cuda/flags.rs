//! Stream memory operations.

use cudarc::driver::sys;

use super::{Queue, driver};
use crate::Result;

/// Setting and awaiting flags in stream order, with no kernel. A flag is a 64-bit word.
#[derive(Default)]
pub(crate) struct FlagOps(Vec<sys::CUstreamBatchMemOpParams>);

// SAFETY: the operations are plain numbers.
unsafe impl Send for FlagOps {}

impl FlagOps {
    /// Sets the low half of the word to `bits`, once the stream's earlier writes can be seen.
    pub fn set(&mut self, flag: u64, bits: u32) {
        let mut operation = Self::blank();
        operation.writeValue.operation =
            sys::CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WRITE_VALUE_32;
        operation.writeValue.address = flag;
        operation.writeValue.__bindgen_anon_1.value = bits;
        self.0.push(operation);
    }

    /// Waits until the word has any of `bits`, or any bit of its high half.
    pub fn wait(&mut self, flag: u64, bits: u32) {
        let any = u64::MAX << 32 | u64::from(bits);
        self.wait_for(flag, any, sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_AND);
    }

    /// As `set`, for the whole word.
    pub fn store(&mut self, word: u64, value: u64) {
        let mut operation = Self::blank();
        operation.writeValue.operation =
            sys::CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WRITE_VALUE_64;
        operation.writeValue.address = word;
        operation.writeValue.__bindgen_anon_1.value64 = value;
        self.0.push(operation);
    }

    /// Both the word and `value` must be below 2⁶³.
    pub fn wait_at_least(&mut self, word: u64, value: u64) {
        self.wait_for(word, value, sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ);
    }

    fn wait_for(&mut self, word: u64, value: u64, test: sys::CUstreamWaitValue_flags) {
        let mut operation = Self::blank();
        operation.waitValue.operation = sys::CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WAIT_VALUE_64;
        operation.waitValue.address = word;
        operation.waitValue.__bindgen_anon_1.value64 = value;
        operation.waitValue.flags = test as u32;
        self.0.push(operation);
    }

    fn blank() -> sys::CUstreamBatchMemOpParams {
        sys::CUstreamBatchMemOpParams { pad: [0; 6] }
    }

    /// Queues the operations collected so far.
    ///
    /// # Safety
    /// The flags must stay mapped until the operations have run.
    pub unsafe fn submit(&mut self, queue: &Queue) -> Result<()> {
        // The driver takes fewer than 256 at once.
        let submitted = self.0.chunks_mut(255).try_for_each(|batch| {
            // SAFETY: the caller vouches for the flags, and the driver copies the batch.
            unsafe {
                driver!(cuStreamBatchMemOp_v2(queue.raw, batch.len() as u32, batch.as_mut_ptr(), 0))
            }
        });
        self.0.clear();
        submitted
    }
}
