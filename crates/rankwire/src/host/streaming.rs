//! Copies that write past the cache, and so need not read their target first.

use std::sync::LazyLock;

use super::hint::LINE_BYTES;

/// Whether an array of `bytes` is longer than the last-level cache, if that is known.
#[inline]
pub(crate) fn outgrows_the_cache(bytes: usize) -> bool {
    static CACHE_BYTES: LazyLock<usize> = LazyLock::new(|| {
        let size = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index3/size");
        let kibibytes = size.ok().and_then(|size| size.trim().strip_suffix('K')?.parse().ok());
        kibibytes.map_or(usize::MAX, |kibibytes: usize| kibibytes << 10)
    });
    bytes > 1 << 20 && bytes >= *CACHE_BYTES
}

/// A copy that writes past the cache if it `streams`.
///
/// # Safety
/// As for `copy_nonoverlapping`.
#[inline(always)]
pub(super) unsafe fn copy_if(streams: bool, target: *mut u8, source: *const u8, bytes: usize) {
    // SAFETY: the caller's promise is the same.
    unsafe {
        if streams { copy(target, source, bytes) } else { super::copy(target, source, bytes) }
    }
}

/// # Safety
/// As for `copy_nonoverlapping`.
unsafe fn copy(target: *mut u8, source: *const u8, bytes: usize) {
    let head = target.align_offset(LINE_BYTES).min(bytes);
    let lines = if cfg!(target_arch = "x86_64") { (bytes - head) / LINE_BYTES } else { 0 };
    let tail = head + lines * LINE_BYTES;
    // SAFETY: the three parts lie within the bytes, and the middle one is aligned. Every x86-64
    // processor has these instructions. The fence orders them as ordinary stores are.
    unsafe {
        target.copy_from_nonoverlapping(source, head);
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
            for at in (head..tail).step_by(16) {
                _mm_stream_si128(target.add(at).cast(), _mm_loadu_si128(source.add(at).cast()));
            }
            _mm_sfence();
        }
        target.add(tail).copy_from_nonoverlapping(source.add(tail), bytes - tail);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_range_is_copied_and_nothing_else() {
        let source = Vec::from_iter((1..=255u8).cycle().take(400));
        for (start, bytes) in (0..70).flat_map(|start| (0..300).map(move |bytes| (start, bytes))) {
            let (mut target, mut expected) = (vec![0; 400], vec![0; 400]);
            expected[start..start + bytes].copy_from_slice(&source[3..3 + bytes]);
            // SAFETY: both ranges lie within their vectors.
            unsafe { super::copy(target.as_mut_ptr().add(start), source.as_ptr().add(3), bytes) };
            assert_eq!(target, expected);
        }
    }
}
