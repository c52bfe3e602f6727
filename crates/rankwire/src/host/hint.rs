//! Asks the processor for cache lines ahead of their use.

pub(super) const LINE_BYTES: usize = 64;

#[inline(always)]
pub(super) fn will_read(_address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: this is only a hint, which every x86-64 processor takes.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address as _)
    };
}

/// Takes the lines back from the cores that have read them.
#[inline(always)]
pub(crate) fn will_write(address: usize, bytes: usize) {
    for _line in (address..address + bytes).step_by(LINE_BYTES) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: as above. The intrinsic would need a target feature to give this instruction.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags))
        };
    }
}
