//! What one rank sends, or what it receives: blocks of a datatype, at places in its memory.

use std::ffi::c_int;

use rankwire::Gpu;
use rankwire::bindings::gpu_holding;

use crate::datatype::Datatype;
use crate::mpi::{self, Handle};

/// The caller's counts or displacements, one for each rank.
#[derive(Clone, Copy)]
pub enum List<'a> {
    Narrow(&'a [c_int]),
    Wide(&'a [isize]),
}

impl List<'_> {
    fn sum(self, ranks: usize) -> usize {
        (0..ranks).map(|rank| self.at(rank) as usize).sum()
    }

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
        // SAFETY: the caller's promise is the same.
        let (datatype, is_null) = match unsafe { Datatype::of(datatype) } {
            Some(datatype) => (datatype, false),
            None => (Datatype::bytes(), true),
        };
        let side = Self { base, datatype, blocks, ranks };
        // Some MPIs take either for no elements.
        if (is_null || base == mpi::IN_PLACE) && !side.is_empty() { None } else { Some(side) }
    }

    #[inline(always)]
    fn is_empty(self) -> bool {
        self.elements_before(self.ranks) == 0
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
            Blocks::Listed(counts, _) => counts.sum(rank),
            _ => rank * self.count(0),
        }
    }

    /// How many runs of consecutive elements it has.
    #[inline(always)]
    pub fn runs(&self) -> usize {
        if let Blocks::Listed(_, Some(_)) = self.blocks { self.ranks } else { 1 }
    }

    /// A run's base address and its elements.
    #[inline(always)]
    pub fn run(&self, index: usize) -> (*mut u8, usize) {
        match self.blocks {
            Blocks::One(count) => (self.base, count),
            Blocks::Listed(_, Some(displacements)) => {
                (self.element(displacements.at(index)), self.count(index))
            }
            _ => (self.base, self.elements_before(self.ranks)),
        }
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

    /// `other` is that of the rank's other side, which may spare a question to the driver.
    #[inline(always)]
    pub fn of(side: Option<Side>, other: Self) -> Self {
        let Some(side) = side else { return Self::NOTHING };
        let (datatype, mut own) = (side.datatype, Self { start: side.base, ..Self::NOTHING });
        let (mut longest, mut end) = (0, None);
        for index in 0..side.runs() {
            let (base, count) = side.run(index);
            let bytes = count * datatype.size;
            if bytes > 0 {
                match end.replace(base.wrapping_add(bytes)) {
                    None => own.start = base.wrapping_offset(datatype.start),
                    Some(end) => own.is_whole &= base == end,
                }
                (own.count, longest) = (own.count + count, count.max(longest));
            }
        }
        own.bytes = own.count * datatype.size;
        if longest > 0 && !datatype.is_gapless(longest) {
            (own.is_whole, own.has_whole_blocks) = (false, false);
        }
        Self {
            gpu: if own.start == other.start { other.gpu } else { gpu_holding(own.start) },
            ..own
        }
    }
}
