//! Writes transfers for kernels/collective.cu, whose constants and layouts these match.

use arrayvec::ArrayVec;

use super::program::{Dialect, Writer};
use crate::cuda::Queue;
use crate::element::{Element, Kind};
use crate::membership::topology::MAX_GPU_RANKS;
use crate::{Reduction, Result};

pub(super) const REDUCE_TILE_BYTES: usize = 8 << 10;
const COPY_TILE_BYTES: usize = 16 << 10;
pub(super) const WIDE: usize = 16;

impl Writer {
    /// Adds a transfer from the first `sources` of the addresses to the rest. With no `rule`, it copies.
    ///
    /// # Safety
    /// As for `write`.
    pub(super) unsafe fn combine(
        &mut self,
        queue: &Queue,
        rule: Option<(Element, Reduction)>,
        addresses: &[usize],
        sources: usize,
        bytes: usize,
    ) -> Result<()> {
        let (kind, reduction, grain, tile) = match rule {
            Some((element, reduction)) => {
                (element.kind, reduction, element.size, REDUCE_TILE_BYTES)
            }
            None => (Kind::Plain, Reduction::Sum, 1, COPY_TILE_BYTES),
        };
        // If the addresses are all equally misaligned, a short head brings them into line.
        let head = addresses[0].wrapping_neg() % WIDE;
        let in_step = head.is_multiple_of(grain)
            && addresses.iter().all(|address| (address + head).is_multiple_of(WIDE));
        let head = if in_step { head.min(bytes) } else { 0 };
        let body_end = bytes - (bytes - head) % WIDE;
        for part in
            [head..body_end, 0..head, body_end..bytes].into_iter().filter(|part| !part.is_empty())
        {
            let low_bits =
                addresses.iter().fold(part.len(), |bits, address| bits | (address + part.start));
            let alignment =
                [WIDE, 4].into_iter().find(|&width| low_bits.is_multiple_of(width)).unwrap_or(1);
            let fields = [
                sources,
                addresses.len() - sources,
                alignment,
                kind as usize,
                reduction as usize,
                0,
                0,
                0,
            ];
            let mut words = ArrayVec::<_, { 2 * MAX_GPU_RANKS + 2 }>::new();
            words.extend([u64::from_le_bytes(fields.map(|field| field as u8)), part.len() as u64]);
            words.extend(addresses.iter().map(|address| (address + part.start) as u64));
            // SAFETY: the caller's promise is the same.
            unsafe { self.write(queue, part.len().div_ceil(tile), &words)? };
        }
        Ok(())
    }

    /// As `combine`, in a launch of its own, on a writer that is otherwise used for layouts.
    ///
    /// # Safety
    /// As for `write`.
    pub unsafe fn combine_now(
        &mut self,
        queue: &Queue,
        rule: Option<(Element, Reduction)>,
        sources: &[usize],
        target: usize,
        bytes: usize,
    ) -> Result<()> {
        self.dialect = Dialect::Collective;
        // SAFETY: the caller's promise is the same.
        let launched = unsafe {
            self.combine(queue, rule, &[sources, &[target]].concat(), sources.len(), bytes)
                .and_then(|()| self.launch(queue))
        };
        self.dialect = Dialect::Layout;
        launched
    }
}
