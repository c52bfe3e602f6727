//! The operations that can be timed, and what each should produce. bench/peers/shape.h matches this.

use std::ops::Range;

use super::element::Element;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Operation {
    Barrier,
    Broadcast,
    AllReduce,
    AllReduceInPlace,
    Reduce,
    ReduceScatter,
    Scan,
    ExclusiveScan,
    AllGather,
    Gather,
    Scatter,
    AllToAll,
    AllGatherVarying,
    GatherVarying,
    ScatterVarying,
    AllToAllVarying,
    Migrate,
    AllReduceStarted,
    AllReducePlanned,
    AllReduceBatch,
    AllReduceArrays,
    BroadcastArrays,
    AllGatherValue,
    AllToAllValues,
    BroadcastValue,
    ExactSum,
    ExactDot,
    SendReceive,
    Channel,
    #[value(name = "halo-3d")]
    #[serde(rename = "halo-3d")]
    Halo3d,
    #[value(name = "halo-4d")]
    #[serde(rename = "halo-4d")]
    Halo4d,
    HaloIndexed,
}

use Operation::*;

impl Operation {
    /// The edges that are timed unless others are given. None if it is no halo.
    pub fn usual_edges(self) -> Option<&'static [usize]> {
        match self {
            Halo3d | HaloIndexed => Some(&[32, 64, 128, 256]),
            Halo4d => Some(&[8, 16, 24, 32]),
            _ => None,
        }
    }

    /// Whether it is timed on each type of element. The others only copy, or have their own types.
    pub fn reduces(self) -> bool {
        matches!(
            self,
            AllReduce
                | AllReduceInPlace
                | Reduce
                | ReduceScatter
                | Scan
                | ExclusiveScan
                | AllReduceStarted
                | AllReducePlanned
                | AllReduceBatch
                | AllReduceArrays
        )
    }

    /// Whether its blocks can differ in length.
    pub fn varies(self) -> bool {
        matches!(
            self,
            AllGatherVarying | GatherVarying | ScatterVarying | AllToAllVarying | Migrate
        )
    }

    pub fn is_exact(self) -> bool {
        matches!(self, ExactSum | ExactDot)
    }

    pub fn is_on_values(self) -> bool {
        matches!(self, AllGatherValue | AllToAllValues | BroadcastValue)
    }
}

/// One rank's part in an operation.
#[derive(Clone, Copy)]
pub struct Shape {
    pub operation: Operation,
    pub rank: usize,
    pub ranks: usize,
    pub root: usize,
    pub element: Element,
    /// The elements in the longest block.
    pub count: usize,
    /// How many elements into its allocation an array starts.
    pub offset: usize,
    /// How many times shorter each rank's blocks are than those of the rank before.
    pub skew: usize,
}

impl Shape {
    pub fn in_place(self) -> bool {
        matches!(self.operation, Broadcast | AllReduceInPlace | AllReduceArrays | BroadcastArrays)
    }

    /// How many inputs and outputs a call takes.
    pub fn arrays(self) -> usize {
        match self.operation {
            Barrier => 0,
            AllReduceBatch => 4,
            AllReduceArrays | BroadcastArrays => 2,
            _ => 1,
        }
    }

    fn is_from_root(self) -> bool {
        matches!(
            self.operation,
            Broadcast | BroadcastArrays | BroadcastValue | Scatter | ScatterVarying
        )
    }

    /// In the ring that messages go round.
    pub fn previous(self) -> usize {
        (self.rank + self.ranks - 1) % self.ranks
    }

    /// A scan has no root to take turns, so it changes direction.
    pub fn runs_downwards(self) -> bool {
        self.root % 2 == 1
    }

    pub fn sends(self, array: usize) -> bool {
        !self.is_from_root() || (self.rank, array) == (self.root, 0)
    }

    pub fn receives(self, array: usize) -> bool {
        match self.operation {
            Broadcast | BroadcastArrays | BroadcastValue => !self.sends(array),
            Reduce | Gather | GatherVarying => self.rank == self.root,
            ExclusiveScan => !self.sources(0).is_empty(),
            _ => true,
        }
    }

    fn input_blocks(self) -> usize {
        let addressed = matches!(
            self.operation,
            ReduceScatter
                | Scatter
                | ScatterVarying
                | AllToAll
                | AllToAllVarying
                | AllToAllValues
                | Migrate
        );
        if addressed { self.ranks } else { 1 }
    }

    fn output_blocks(self) -> usize {
        let gathers = matches!(
            self.operation,
            AllGather | Gather | AllGatherVarying | GatherVarying | AllGatherValue
        );
        if gathers
            || matches!(self.operation, AllToAll | AllToAllVarying | AllToAllValues | Migrate)
        {
            self.ranks
        } else {
            1
        }
    }

    /// The length of the block that each rank gives to a gather, or else of those that it gets.
    pub fn shares(self) -> Vec<usize> {
        std::iter::successors(Some(self.count), |count| Some(count / self.skew))
            .take(self.ranks)
            .collect()
    }

    pub fn input_len(self) -> usize {
        let shares = self.shares();
        if self.input_blocks() > 1 { shares.iter().sum() } else { shares[self.rank] }
    }

    /// Where this rank's block starts in the inputs that it comes from.
    pub fn start_in_input(self) -> usize {
        if self.input_blocks() > 1 { self.shares()[..self.rank].iter().sum() } else { 0 }
    }

    /// The length of each block of the output.
    pub fn output_counts(self) -> Vec<usize> {
        let shares = self.shares();
        let owner = |block| if self.input_blocks() > 1 { self.rank } else { block };
        (0..self.output_blocks()).map(|block| shares[owner(block)]).collect()
    }

    pub fn output_len(self) -> usize {
        self.output_counts().iter().sum()
    }

    /// The ranks whose inputs make up a block of the output.
    pub fn sources(self, block: usize) -> Range<usize> {
        match self.operation {
            _ if self.is_from_root() => self.root..self.root + 1,
            _ if self.output_blocks() > 1 => block..block + 1,
            SendReceive | Channel => self.previous()..self.previous() + 1,
            Scan if self.runs_downwards() => self.rank..self.ranks,
            ExclusiveScan if self.runs_downwards() => self.rank + 1..self.ranks,
            Scan => 0..self.rank + 1,
            ExclusiveScan => 0..self.rank,
            _ => 0..self.ranks,
        }
    }

    /// How many arrays of each source go into a sum.
    pub fn summed_arrays(self) -> usize {
        if self.operation == AllReduceArrays { self.arrays() } else { 1 }
    }

    /// The bytes that must move: those of the output blocks that depend on another rank.
    pub fn incoming_bytes(self) -> usize {
        let is_foreign = |block| self.sources(block).any(|source| source != self.rank);
        let blocks = self.output_counts().into_iter().enumerate();
        let foreign: usize =
            blocks.filter_map(|(block, count)| is_foreign(block).then_some(count)).sum();
        foreign
            * (0..self.arrays()).filter(|&array| self.receives(array)).count()
            * self.element.size()
    }
}
