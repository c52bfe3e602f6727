//! The stages through which memory that peers cannot address is passed: two for each rank.

use crate::Result;
use crate::cuda::{Gpu, Pinned};
use crate::membership::topology::{GpuPath, Topology};
use crate::memory::gpu::GpuMemory;
use crate::memory::host::HostMemory;
use crate::sync::Seat;

/// Up to this length, one barrier and a copy are faster than the two barriers of a direct call.
pub(super) const SMALL_BYTES: usize = 256 << 10;

pub(super) struct Stage {
    memory: Backing,
    /// The length of each of a rank's two.
    pub bytes: usize,
}

enum Backing {
    Gpu(GpuMemory),
    // The pinning is undone before the memory is unmapped.
    Host(Pinned, HostMemory),
}

impl Stage {
    /// Collective: it fails on all ranks or none.
    pub fn new(seat: &mut Seat, gpu: Gpu, topology: &Topology, small: bool) -> Result<Self> {
        let on_host = topology.path == GpuPath::ThroughHost;
        // Each window costs two launches, which a GPU's own memory needs more bytes to hide.
        // A small call takes one window, however its blocks are rounded.
        let bytes = if small {
            2 * SMALL_BYTES
        } else if on_host {
            16 << 20
        } else {
            64 << 20
        };
        if !on_host {
            let memory = GpuMemory::new(seat, gpu, topology, 2 * bytes as u128)?;
            return Ok(Self { memory: Backing::Gpu(memory), bytes });
        }
        let memory = HostMemory::new(seat, 2 * bytes as u128)?;
        let (start, whole) = memory.whole(seat.size());
        // SAFETY: the memory is kept for longer.
        let pinned = seat.agree(unsafe { Pinned::new(gpu, start, whole) })?;
        Ok(Self { memory: Backing::Host(pinned, memory), bytes })
    }

    pub fn address(&self, rank: usize, window: u64) -> usize {
        let first = match &self.memory {
            Backing::Gpu(memory) => memory.address(rank) as usize,
            Backing::Host(pinned, memory) => pinned.address(memory.address(rank)) as usize,
        };
        first + (window % 2) as usize * self.bytes
    }
}
