//! Reductions that are chosen at run time.

use std::cell::Cell;
use std::iter::repeat_n;
use std::panic::{AssertUnwindSafe, catch_unwind};

use smallvec::SmallVec;

use crate::element::{Element, Erased};
use crate::host::{Lanes, Reducer};
use crate::{Reduce, Reduction};

/// The most that a custom function is given at once.
const CHUNK_BYTES: usize = 16 << 10;

type Merge<'a> = dyn Fn(&mut [u8], &mut [u8]) -> bool + 'a;

/// A reduction of the user's own, on the host, that works on many elements at a time.
pub struct Custom<'a> {
    merge: &'a Merge<'a>,
    /// Of the elements in the call that it has been passed to.
    size: Cell<usize>,
}

impl<'a> Custom<'a> {
    /// `merge` is given the total of the lower ranks, which it updates, and a copy of as many
    /// elements of the next. Both are aligned and padded to 16 bytes. If it returns false, the group fails.
    pub fn new(merge: &'a Merge<'a>) -> Self {
        Self { merge, size: Cell::new(1) }
    }

    /// # Safety
    /// As for `Reducer::apply`.
    unsafe fn fold(&self, lanes: &Lanes) -> bool {
        let step = CHUNK_BYTES - CHUNK_BYTES % self.size.get();
        let words = step.min(lanes.bytes).div_ceil(size_of::<u128>());
        let [mut total, mut next] =
            [(); 2].map(|()| SmallVec::<u128, 4>::from_iter(repeat_n(0, words)));
        (0..lanes.bytes).step_by(step).all(|at| {
            let bytes = step.min(lanes.bytes - at);
            let [total, next] = [&mut total, &mut next]
                .map(|words| &mut bytemuck::cast_slice_mut::<_, u8>(words)[..bytes]);
            // SAFETY: each lane holds these bytes, and all sources are read before a target is written.
            unsafe {
                total.as_mut_ptr().copy_from(lanes.sources[0].add(at), bytes);
                let merged = lanes.sources[1..].iter().all(|source| {
                    next.as_mut_ptr().copy_from(source.add(at), bytes);
                    (self.merge)(total, next)
                });
                for target in lanes.targets.iter().filter(|_| merged) {
                    target.add(at).copy_from(total.as_ptr(), bytes);
                }
                merged
            }
        })
    }
}

/// How erased elements are combined.
#[derive(Clone, Copy)]
pub enum AnyReduction<'a> {
    /// One of the library's.
    Builtin(Reduction),
    /// The user's. Each call needs its own.
    Custom(&'a Custom<'a>),
}

impl<'a> Reduce<'a, Erased> for AnyReduction<'a> {
    #[inline(always)]
    fn erase(self, element: Element) -> Reducer<'a> {
        match self {
            Self::Builtin(reduction) => Reduce::<Erased>::erase(reduction, element),
            Self::Custom(custom) => {
                custom.size.set(element.size);
                // SAFETY: `Reducer::apply` passes `custom` back, and its caller vouches for the lanes.
                Reducer::custom(custom, |custom, lanes| unsafe {
                    let fold = AssertUnwindSafe(|| (*custom.cast::<Custom>()).fold(lanes));
                    catch_unwind(fold).unwrap_or(false)
                })
            }
        }
    }
}
