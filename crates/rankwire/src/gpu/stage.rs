//! The stages through which memory that peers cannot address is passed: two for each rank.

use crate::Result;
use crate::cuda::{Gpu, Pinned};
use crate::membership::topology::{GpuPath, Topology};
use crate::memory::gpu::GpuMemory;
use crate::memory::host::HostMemory;
use crate::sync::Seat;

pub(super) enum Stage {
    Gpu(GpuMemory),
    // The pinning is undone before the memory is unmapped.
    Host(Pinned, HostMemory),
}

impl Stage {
    pub const BYTES: usize = 32 << 20;

    /// Collective: it fails on all ranks or none.
    pub fn new(seat: &mut Seat, gpu: Gpu, topology: &Topology) -> Result<Self> {
        let both = 2 * Self::BYTES as u128;
        if topology.path != GpuPath::ThroughHost && std::env::var_os("KNOB7").is_none() {
            return GpuMemory::new(seat, gpu, topology, both).map(Self::Gpu);
        }
        let memory = HostMemory::new(seat, both)?;
        let (start, bytes) = memory.whole(seat.size());
        // SAFETY: the memory is kept for longer.
        let pinned = seat.agree(unsafe { Pinned::new(gpu, start, bytes) })?;
        Ok(Self::Host(pinned, memory))
    }

    pub fn address(&self, rank: usize, window: u64) -> usize {
        let first = match self {
            Self::Gpu(memory) => memory.address(rank) as usize,
            Self::Host(pinned, memory) => pinned.address(memory.address(rank)) as usize,
        };
        first + (window % 2) as usize * Self::BYTES
    }
}
