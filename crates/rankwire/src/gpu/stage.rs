//! Memory that a group's GPUs pass data through: a few equal areas for each rank.

use crate::Result;
use crate::cuda::{Gpu, Pinned};
use crate::membership::topology::Topology;
use crate::memory::gpu::GpuMemory;
use crate::memory::host::HostMemory;
use crate::sync::Seat;

pub(super) struct Stage {
    memory: Backing,
    /// The length of an area.
    pub bytes: usize,
}

enum Backing {
    Gpu(GpuMemory),
    Host(Pinned, HostMemory),
}

impl Stage {
    /// Collective: it fails on all ranks or none.
    pub fn new(
        seat: &mut Seat,
        gpu: Gpu,
        topology: &Topology,
        on_host: bool,
        areas: usize,
        bytes: usize,
    ) -> Result<Self> {
        let total = areas as u128 * bytes as u128;
        if !on_host {
            return Ok(Self {
                memory: Backing::Gpu(GpuMemory::new(seat, gpu, topology, total)?),
                bytes,
            });
        }
        let memory = HostMemory::new(seat, total)?;
        let pinned = seat.agree(memory.pin(gpu))?;
        Ok(Self { memory: Backing::Host(pinned, memory), bytes })
    }

    pub fn is_on_host(&self) -> bool {
        matches!(self.memory, Backing::Host(..))
    }

    pub fn address(&self, rank: usize, area: usize) -> usize {
        let first = match &self.memory {
            Backing::Gpu(memory) => memory.address(rank) as usize,
            Backing::Host(pinned, memory) => pinned.address(memory.address(rank)) as usize,
        };
        first + area * self.bytes
    }
}
