//! The plain copy of host bytes.

use std::sync::LazyLock;

/// glibc copies anything longer with `rep movsb`.
const PIECE_BYTES: usize = 2048;

/// Whether the processor is of AMD's family 25, which has Zen 3 and 4.
static NEEDS_PIECES: LazyLock<bool> = LazyLock::new(|| {
    cfg_select! {
        target_arch = "x86_64" => {
            let version = std::arch::x86_64::__cpuid(1).eax;
            (version >> 8 & 0xf) + (version >> 20 & 0xff) == 25
        }
        _ => false,
    }
});

/// As `copy_nonoverlapping`, with no call for a word or two.
///
/// # Safety
/// As for that.
#[inline(always)]
pub(crate) unsafe fn copy(target: *mut u8, source: *const u8, bytes: usize) {
    // SAFETY: the caller vouches for `bytes`, and the two words lie within them.
    unsafe {
        if (8..=16).contains(&bytes) {
            target.copy_from_nonoverlapping(source, 8);
            target.add(bytes - 8).copy_from_nonoverlapping(source.add(bytes - 8), 8);
        } else if bytes <= PIECE_BYTES {
            target.copy_from_nonoverlapping(source, bytes);
        } else {
            copy_long(target, source, bytes);
        }
    }
}

/// On AMD's Zen 3, `rep movsb` is 20 times slower if its target lies just past its source within a
/// page. A long array from `malloc` lies just so to a stage. On Zen 5 and Skylake, pieces are slower.
///
/// # Safety
/// As for `copy`.
#[inline(never)]
unsafe fn copy_long(target: *mut u8, source: *const u8, bytes: usize) {
    let lead = target.addr().wrapping_sub(source.addr()) % 4096;
    let piece = if (1..32).contains(&lead) && *NEEDS_PIECES { PIECE_BYTES } else { bytes };
    for at in (0..bytes).step_by(piece) {
        // SAFETY: the piece lies within the bytes.
        unsafe { target.add(at).copy_from_nonoverlapping(source.add(at), piece.min(bytes - at)) };
    }
}

#[cfg(test)]
mod tests {
    use super::{PIECE_BYTES, copy};

    #[test]
    fn any_length_is_copied_at_any_lead_and_nothing_else() {
        let lengths = (0..20).chain([PIECE_BYTES, PIECE_BYTES + 1, 2 * PIECE_BYTES, 5000]);
        for (bytes, lead) in lengths.flat_map(|bytes| (0..40).map(move |lead| (bytes, lead))) {
            let mut memory = Vec::from_iter((1..=251u8).cycle().take(16 << 10));
            let (mut expected, target) = (memory.clone(), (8 << 10) + lead);
            expected.copy_within(..bytes, target);
            let start = memory.as_mut_ptr();
            // SAFETY: both ranges lie within the vector, and apart.
            unsafe { copy(start.add(target), start, bytes) };
            assert!(memory == expected, "{bytes} bytes, {lead} ahead");
        }
    }
}
