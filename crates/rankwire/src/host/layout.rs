//! Transfers between strided and indexed layouts. They give the same bits as kernels/layout.cu.

use std::ops::Range;

use crate::plan::layout::{Action, Lane, Layout, Side, Transfer};

/// Transfers with short runs take turns of this many elements.
const TURN: usize = 256;
const LINE_BYTES: usize = 64;

/// # Safety
/// All that the transfers name must be valid host memory, and they must be independent.
pub(crate) unsafe fn run_all(transfers: &[Transfer]) {
    // Opposite faces of a block lie in the same cache lines, so they are swept together.
    let is_sparse = |transfer: &Transfer| {
        [transfer.source, transfer.target].iter().any(|side| {
            matches!(side.layout, Layout::Strided { run, axes, .. } if !axes.is_empty() && run * transfer.size < LINE_BYTES)
        })
    };
    let mut longest = 0;
    for transfer in transfers {
        if is_sparse(transfer) {
            longest = longest.max(transfer.count);
        } else {
            // SAFETY: the caller's promise is the same.
            unsafe { run(transfer, 0..transfer.count) };
        }
    }
    for start in (0..longest).step_by(TURN) {
        for transfer in
            transfers.iter().filter(|transfer| start < transfer.count && is_sparse(transfer))
        {
            // SAFETY: as above.
            unsafe { run(transfer, start..transfer.count.min(start + TURN)) };
        }
    }
}

/// Does the part of a transfer that is these `elements`.
///
/// # Safety
/// All that the transfer names must be valid host memory.
#[inline]
pub(crate) unsafe fn run(transfer: &Transfer, elements: Range<usize>) {
    let Transfer { source, target, size, action, .. } = *transfer;
    // SAFETY: the caller's promise is the same.
    unsafe {
        match (action, source.dense_address(size), target.dense_address(size)) {
            (Action::Copy, Some(from), Some(to)) => {
                let offset = elements.start * size;
                super::copy((to + offset) as _, (from + offset) as _, elements.len() * size)
            }
            (Action::Copy, ..) => copy_scattered(transfer, elements),
            (Action::Shift { lane, .. } | Action::Sum(lane), ..) => match lane {
                Lane::U32 => add::<u32>(transfer, elements),
                Lane::U64 => add::<u64>(transfer, elements),
                Lane::F32 => add::<f32>(transfer, elements),
                Lane::F64 => add::<f64>(transfer, elements),
            },
        }
    }
}

/// Evaluates `$body` with `$bytes` a constant, if it is one of the usual lengths.
macro_rules! specialised {
    ($bytes:ident, $body:expr) => {
        specialised!($bytes, $body, 4 8 12 16 24 32)
    };
    ($bytes:ident, $body:expr, $($usual:literal)+) => {
        match $bytes {
            $($usual => {
                let $bytes = $usual;
                $body
            })+
            _ => $body,
        }
    };
}

/// # Safety
/// As for `run`.
unsafe fn copy_scattered(transfer: &Transfer, elements: Range<usize>) {
    let Transfer { source, target, size, .. } = *transfer;
    let copy = |to: usize, from: usize, bytes| {
        // SAFETY: the caller vouches for the elements, and the sides share none.
        unsafe { (to as *mut u8).copy_from_nonoverlapping(from as *const u8, bytes) }
    };
    if [source, target].iter().any(|side| matches!(side.layout, Layout::Indexed { .. })) {
        // SAFETY: the caller vouches for the lists.
        let (from, to) = unsafe { (indices(source), indices(target)) };
        return specialised!(
            size,
            for at in elements {
                copy(target.address + to(at) * size, source.address + from(at) * size, size);
            }
        );
    }
    let mut at = elements.start;
    while at < elements.end {
        let (from, to) = (Row::at(source.layout, at), Row::at(target.layout, at));
        let len = from.left.min(to.left).min(elements.end - at);
        let ((from_repeats, from_step), (to_repeats, to_step)) = (from.repeat(len), to.repeat(len));
        let (repeats, bytes) =
            (from_repeats.min(to_repeats).min((elements.end - at) / len), len * size);
        let (from, to) = (source.address + from.index * size, target.address + to.index * size);
        specialised!(
            bytes,
            for repeat in 0..repeats {
                copy(to + repeat * to_step * size, from + repeat * from_step * size, bytes);
            }
        );
        at += repeats * len;
    }
}

/// What lies ahead of an element in a strided layout.
struct Row {
    index: usize,
    /// The elements to the end of its run.
    left: usize,
    /// If it starts a run: how many runs follow at one stride, and that stride.
    runs: Option<(usize, usize)>,
}

impl Row {
    #[inline]
    fn at(layout: &Layout, element: usize) -> Self {
        let Layout::Strided { start, run, axes } = layout else { unreachable!("it is strided") };
        let Some(innermost) = axes.first() else {
            return Self { index: start + element, left: usize::MAX, runs: None };
        };
        let (mut rest, within) = (element / run, element % run);
        let runs =
            (within == 0).then_some((innermost.count - rest % innermost.count, innermost.stride));
        let mut index = start + within;
        for axis in axes {
            index += rest % axis.count * axis.stride;
            rest /= axis.count;
        }
        Self { index, left: run - within, runs }
    }

    /// How many pieces of `len` elements follow at one step, and that step.
    #[inline]
    fn repeat(&self, len: usize) -> (usize, usize) {
        self.runs.filter(|_| len == self.left).unwrap_or((self.left / len, len))
    }
}

/// From a number in the message to an index in the array, for an indexed or dense side.
///
/// # Safety
/// The side's list must be valid for the numbers that are looked up.
#[inline(always)]
unsafe fn indices(side: Side) -> impl Fn(usize) -> usize {
    let (list, start) = match *side.layout {
        Layout::Indexed { list } => (Some((side.list as *const u32).wrapping_add(list)), 0),
        Layout::Strided { start, .. } => (None, start),
    };
    // SAFETY: the caller vouches for the list.
    move |at| list.map_or(start + at, |list| unsafe { list.add(at).read() } as usize)
}

trait Addend: Copy + PartialEq + Default {
    fn plus(self, other: Self) -> Self;
}

macro_rules! addends {
    ($($integer:ty, $float:ty: $nan:literal;)+) => {$(
        impl Addend for $integer {
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
        }

        impl Addend for $float {
            fn plus(self, other: Self) -> Self {
                let sum = self + other;
                if sum.is_nan() { Self::from_bits($nan) } else { sum }
            }
        }
    )+};
}

addends!(u32, f32: 0x7fc0_0000; u64, f64: 0x7ff8_0000_0000_0000;);

/// A shift or a sum.
///
/// # Safety
/// As for `run`.
unsafe fn add<T: Addend>(transfer: &Transfer, elements: Range<usize>) {
    let Transfer { source, target, size, action, .. } = *transfer;
    let lanes = 0..size / size_of::<T>();
    let lane_of = |address: usize, index: usize, lane| {
        (address.wrapping_add(index * size) as *mut T).wrapping_add(lane)
    };
    // SAFETY: the caller vouches for the lists, and for the elements that they name.
    unsafe {
        let (from, to) = (indices(source), indices(target));
        for at in elements {
            if let Action::Shift { address, .. } = action {
                let (from, to) = (from(at), to(at));
                for lane in lanes.clone() {
                    let value = lane_of(source.address, from, lane).read_unaligned();
                    let shift = lane_of(address, to, lane).read_unaligned();
                    let shifted = if shift == T::default() { value } else { value.plus(shift) };
                    lane_of(target.address, to, lane).write_unaligned(shifted);
                }
                continue;
            }
            let (index, terms) = (to(2 * at), to(2 * at + 1)..to(2 * at + 3));
            for lane in lanes.clone() {
                let home = lane_of(target.address, index, lane);
                let terms = terms
                    .clone()
                    .map(|term| lane_of(source.address, from(term), lane).read_unaligned());
                home.write_unaligned(terms.fold(home.read_unaligned(), T::plus));
            }
        }
    }
}
