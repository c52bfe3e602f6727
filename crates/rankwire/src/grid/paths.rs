//! How data gets from a rank to its neighbours.

use std::sync::Arc;

use super::{Displacement, Grid, foreign_group, layout};
use crate::call::{Call, Operation};
use crate::membership::topology::{GpuPath, Topology};
use crate::settings::Switches;
use crate::{Gpu, Group, Memory, Result};

/// How the data of halos and channels gets from one rank to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Path {
    /// It stays on the GPU that both use.
    SameGpu,
    /// It goes from one GPU to the other.
    Peer {
        /// The driver's rank for the link. Lower is faster.
        performance_rank: usize,
    },
    /// It passes through the host's shared memory.
    SameHost,
    /// It is treated as leaving the host.
    Network,
}

/// The paths from one rank of a grid, as they were when [`Grid::paths`] was called.
pub struct Paths {
    grid: Grid,
    on_gpu: Option<(Gpu, Arc<Topology>)>,
    switches: Switches,
}

impl Grid {
    /// Finds the paths that data in `memory` takes. Collective.
    pub fn paths(&self, group: &mut Group, memory: Memory) -> Result<Paths> {
        let checked = self.check_group(group);
        let member = group.member()?.ok_or_else(foreign_group)?;
        member.seat.enter(Call::new(Operation::Paths).memory(memory))?;
        member.seat.agree(checked)?;
        let engine = (memory == Memory::Gpu).then(|| member.engine()).transpose()?;
        let on_gpu = engine.map(|(engine, _)| (engine.gpu, Arc::clone(&engine.topology)));
        Ok(Paths { grid: self.clone(), on_gpu, switches: member.seat.switches })
    }
}

impl Paths {
    /// The path to the neighbour that lies that way, if there is one.
    pub fn toward(&self, displacement: impl Displacement) -> Result<Option<Path>> {
        Ok(self.from(&self.grid.own, &displacement.steps(self.grid.extents.len())?))
    }

    /// Whether any rank of the grid has peer access to a rank next to it.
    pub fn any_peer_access(&self) -> bool {
        let (grid, dimensions) = (&self.grid, self.grid.extents.len());
        // What is on in any direction is on forwards.
        let forwards =
            (0..dimensions).filter_map(|dimension| (dimension, 1).steps(dimensions).ok());
        let mut ways = forwards
            .flat_map(|steps| (0..grid.ranks.len()).map(move |point| (point, steps.clone())));
        ways.any(|(point, steps)| {
            matches!(
                self.from(&layout::coordinates(&grid.extents, point), &steps),
                Some(Path::Peer { .. })
            )
        })
    }

    fn from(&self, coordinates: &[usize], steps: &[isize]) -> Option<Path> {
        let (from, to) =
            (self.grid.rank_at(coordinates)?, self.grid.neighbour_of(coordinates, steps)?);
        let Some((gpu, topology)) = &self.on_gpu else { return Some(Path::SameHost) };
        let has_peer_access = topology.path != GpuPath::ThroughHost
            && self.switches.has_peer_access(self.grid.is_second_way(steps));
        Some(match () {
            () if from != to && !self.switches.within_host => Path::Network,
            () if topology.gpu_of[from] == topology.gpu_of[to] => Path::SameGpu,
            () if has_peer_access => {
                Path::Peer { performance_rank: gpu.link_rank(topology.uuids[to]) }
            }
            () => Path::SameHost,
        })
    }
}
