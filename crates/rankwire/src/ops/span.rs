//! The part of an array that a channel carries.

use std::ops::{Range, RangeFrom, RangeFull, RangeTo};

use crate::data::Region;
use crate::plan::layout::{Axis, Layout, SCATTERED_BYTES};

/// The elements of an array that a channel carries: a range such as `..` or `4..9`, or equally
/// spaced blocks. The two ends of a channel need only have as many elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span(Shape);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Shape {
    Range { start: usize, end: Option<usize> },
    Blocks { start: usize, block: usize, count: usize, stride: usize },
}

/// A span that fits its array.
pub(super) struct Fitted {
    pub layout: Layout,
    pub count: usize,
    /// One past its last element.
    pub end: usize,
}

impl Span {
    /// `count` blocks of `block` elements. The first is at `start`, and each is `stride` elements
    /// after the one before.
    pub fn strided(start: usize, block: usize, count: usize, stride: usize) -> Self {
        Self(Shape::Blocks { start, block, count, stride })
    }

    /// The error says what is wrong with it.
    pub(super) fn fit(&self, array: &Region, size: usize) -> Result<Fitted, String> {
        let (start, block, count, stride) = match self.0 {
            Shape::Range { start, end } => {
                let end = end.unwrap_or(array.len.max(start));
                let len = end
                    .checked_sub(start)
                    .ok_or_else(|| format!("is {start}..{end}, which runs backwards"))?;
                (start, len, 1, len)
            }
            Shape::Blocks { block: 0, .. } | Shape::Blocks { count: 0, .. } => (0, 0, 1, 0),
            Shape::Blocks { start, block, count, stride } => (start, block, count, stride),
        };
        if count > 1 && stride < block {
            return Err(format!(
                "has blocks of {block} elements that overlap, as the stride is {stride}"
            ));
        }
        let end = start as u128 + (count as u128 - 1) * stride as u128 + block as u128;
        if end > array.len as u128 {
            return Err(format!("needs {end} elements, but `data` has {}", array.len));
        }
        let layout = Layout::strided(
            start,
            [Axis { count: block, stride: 1 }, Axis { count, stride }].into_iter(),
        );
        if array.gpu().is_some()
            && layout.dense_start().is_none()
            && block * count * size >= SCATTERED_BYTES
        {
            return Err(format!(
                "has gaps and {} bytes, and on a GPU the limit for that is 4 GiB",
                block * count * size
            ));
        }
        Ok(Fitted { layout, count: block * count, end: end as usize })
    }
}

impl From<Range<usize>> for Span {
    fn from(Range { start, end }: Range<usize>) -> Self {
        Self(Shape::Range { start, end: Some(end) })
    }
}

impl From<RangeTo<usize>> for Span {
    fn from(range: RangeTo<usize>) -> Self {
        (0..range.end).into()
    }
}

impl From<RangeFrom<usize>> for Span {
    fn from(range: RangeFrom<usize>) -> Self {
        Self(Shape::Range { start: range.start, end: None })
    }
}

impl From<RangeFull> for Span {
    fn from(_: RangeFull) -> Self {
        (0..).into()
    }
}
