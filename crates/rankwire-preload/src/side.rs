//! What one rank sends, or what it receives: blocks of a datatype, at places in its memory.

use std::ffi::c_int;

use rankwire::Gpu;
use rankwire::bindings::RawArray;

use crate::datatype::{BYTE, Datatype};
use crate::mpi::{self, Handle};

/// The caller's counts or displacements, one for each rank.
#[derive(Clone, Copy)]
pub enum List<'a> {
    Narrow(&'a [c_int]),
    Wide(&'a [isize]),
}

impl List<'_> {
    #[inline(always)]
    pub fn at(self, rank: usize) -> isize {
        match self {
            Self::Narrow(list) => list[rank] as isize,
            Self::Wide(list) => list[rank],
        }
    }
}

#[derive(Clone, Copy)]
pub enum Blocks<'a> {
    /// One of this many elements, whoever the peer is.
    One(usize),
    /// As many for each rank, end to end.
    Each(usize),
    /// Counts that are not negative, and displacements unless the blocks lie end to end.
    Listed(List<'a>, Option<List<'a>>),
}

#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub base: *mut u8,
    pub datatype: &'a Datatype,
    pub blocks: Blocks<'a>,
    pub ranks: usize,
}

/// Where a side's data is.
#[derive(Clone, Copy)]
pub struct Footprint {
    /// The first byte of the first block that has any.
    pub start: *mut u8,
    pub count: usize,
    pub bytes: usize,
    /// All of it is one run of bytes, in order.
    pub is_whole: bool,
    /// Each block is.
    pub has_whole_blocks: bool,
    pub gpu: Option<Gpu>,
}

impl<'a> Side<'a> {
    /// None if MPI would refuse the arguments.
    ///
    /// # Safety
    /// As for `Datatype::of`.
    #[inline(always)]
    pub unsafe fn new(
        base: *mut u8,
        blocks: Blocks<'a>,
        datatype: Handle,
        ranks: usize,
    ) -> Option<Self> {
        let side = |datatype| {
            // SAFETY: the caller's promise is the same.
            Some(Self { base, datatype: unsafe { Datatype::of(datatype) }?, blocks, ranks })
        };
        match side(datatype) {
            Some(side) => (base != mpi::IN_PLACE || side.is_empty()).then_some(side),
            // Some MPIs take the null type for no elements.
            None => side(*mpi::BYTE).filter(Self::is_empty),
        }
    }

    fn is_empty(&self) -> bool {
        self.runs().next().is_none()
    }

    /// The elements for `peer`, or from it.
    #[inline(always)]
    pub fn count(&self, peer: usize) -> usize {
        match self.blocks {
            Blocks::One(count) | Blocks::Each(count) => count,
            Blocks::Listed(counts, _) => counts.at(peer) as usize,
        }
    }

    #[inline(always)]
    fn element(&self, index: isize) -> *mut u8 {
        self.base.wrapping_offset(index.wrapping_mul(self.datatype.extent))
    }

    /// The block of `rank`, as a side of its own.
    #[inline(always)]
    pub fn block(&self, rank: usize) -> Self {
        let index = match self.blocks {
            Blocks::Listed(_, Some(displacements)) => displacements.at(rank),
            _ => self.elements_before(rank) as isize,
        };
        Self { base: self.element(index), blocks: Blocks::One(self.count(rank)), ..*self }
    }

    #[inline(always)]
    pub fn elements_before(&self, rank: usize) -> usize {
        match self.blocks {
            Blocks::Listed(..) => (0..rank).map(|peer| self.count(peer)).sum(),
            _ => rank * self.count(0),
        }
    }

    /// The runs of consecutive elements that hold any data, in order: a base address and a count.
    #[inline(always)]
    pub fn runs(&self) -> impl Iterator<Item = (*mut u8, usize)> {
        let runs = if let Blocks::Listed(_, Some(_)) = self.blocks { self.ranks } else { 1 };
        let run = |rank| match self.blocks {
            Blocks::One(count) => (self.base, count),
            Blocks::Listed(_, Some(displacements)) => {
                (self.element(displacements.at(rank)), self.count(rank))
            }
            _ => (self.base, self.elements_before(self.ranks)),
        };
        (0..runs).map(run).filter(|run| run.1 > 0 && self.datatype.size > 0)
    }

    /// `other` is that of the rank's other side, which may spare a question to the driver.
    #[inline(always)]
    pub fn footprint(&self, other: &Footprint) -> Footprint {
        let Datatype { size, start: offset, .. } = *self.datatype;
        let mut own = Footprint { start: self.base, ..Footprint::NOTHING };
        for (base, count) in self.runs() {
            let start = base.wrapping_offset(offset);
            own.start = if own.count == 0 { start } else { own.start };
            own.has_whole_blocks &= self.datatype.is_gapless(count);
            own.is_whole &= own.has_whole_blocks && start == own.start.wrapping_add(own.bytes);
            (own.count, own.bytes) = (own.count + count, own.bytes + count * size);
        }
        // SAFETY: an array of no elements is only looked up.
        let find = || unsafe { RawArray::find(own.start, 0, BYTE) }.ok()?.gpu();
        Footprint { gpu: if own.start == other.start { other.gpu } else { find() }, ..own }
    }
}

impl Footprint {
    /// That of a side which a rank does not have.
    pub const NOTHING: Self = Self {
        start: std::ptr::null_mut(),
        count: 0,
        bytes: 0,
        is_whole: true,
        has_whole_blocks: true,
        gpu: None,
    };
}
