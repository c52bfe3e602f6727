//! Where a message's elements lie in an array, and the transfers between such layouts.

use arrayvec::ArrayVec;

/// The most dimensions that a grid has.
pub const MAX_DIMENSIONS: usize = 6;

/// A layout with gaps holds less than this many bytes, so that a GPU can count them in 32 bits.
pub(crate) const SCATTERED_BYTES: usize = 1 << 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Axis {
    pub count: usize,
    pub stride: usize,
}

/// All in elements.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Layout {
    /// Runs of `run` elements, repeated along `axes`, innermost first. With no axes, one run.
    Strided { start: usize, run: usize, axes: ArrayVec<Axis, MAX_DIMENSIONS> },
    /// The elements whose indices start at this place in their rank's list.
    Indexed { list: usize },
}

impl Layout {
    /// From the start of the array on, without gaps.
    pub const DENSE: &'static Self =
        &Self::Strided { start: 0, run: usize::MAX, axes: ArrayVec::new_const() };

    /// The box with these axes, innermost first, in as few of them as will do.
    pub fn strided(start: usize, box_axes: impl Iterator<Item = Axis>) -> Self {
        let (mut run, mut axes) = (1, ArrayVec::<Axis, MAX_DIMENSIONS>::new());
        for axis in box_axes.filter(|axis| axis.count != 1) {
            match axes.last_mut() {
                None if axis.stride == run => run *= axis.count,
                Some(last) if axis.stride == last.count * last.stride => last.count *= axis.count,
                _ => axes.push(axis),
            }
        }
        Self::Strided { start, run, axes }
    }

    /// Its first element, if it has no gaps.
    #[inline]
    pub fn dense_start(&self) -> Option<usize> {
        match self {
            Self::Strided { start, axes, .. } if axes.is_empty() => Some(*start),
            _ => None,
        }
    }
}

/// The numbers that an element is made of, for adding. kernels/layout.cu has the same order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lane {
    U32 = 1,
    U64,
    F32,
    F64,
}

impl Lane {
    pub(crate) fn bytes(self) -> usize {
        if matches!(self, Self::U32 | Self::F32) { 4 } else { 8 }
    }
}

/// One end of a transfer.
#[derive(Clone, Copy)]
pub(crate) struct Side<'a> {
    /// Of the array's first element.
    pub address: usize,
    pub layout: &'a Layout,
    /// The address of the rank's list of `u32` indices.
    pub list: usize,
}

impl Side<'_> {
    #[inline]
    pub fn dense(address: usize) -> Self {
        Self { address, layout: Layout::DENSE, list: 0 }
    }

    /// The address of its first element of `size` bytes, if it has no gaps.
    #[inline]
    pub fn dense_address(&self, size: usize) -> Option<usize> {
        self.layout.dense_start().map(|start| self.address + start * size)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Action {
    Copy,
    /// Adds to each copied element the one that lies at its new place in the array at `address`.
    /// A lane whose shift is zero keeps its bits.
    Shift {
        lane: Lane,
        address: usize,
    },
    /// Both sides are indexed. The target's list has a pair for each element and one to end with:
    /// its index, and where its terms start in the source's list. They are added to it in order.
    Sum(Lane),
}

/// Moves `count` elements of `size` bytes. Neither is 0, and the sides share no element.
#[derive(Clone, Copy)]
pub(crate) struct Transfer<'a> {
    pub source: Side<'a>,
    pub target: Side<'a>,
    pub count: usize,
    pub size: usize,
    pub action: Action,
}
