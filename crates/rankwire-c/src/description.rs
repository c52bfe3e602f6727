//! Any collective as a struct.

#![allow(dead_code, reason = "the constants are for C")]

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use rankwire::bindings::{AnyReduction, Custom, Description, Form};
use rankwire::{Collective, Data, Error, Group, Reduction, Result, Root};

use crate::argument::{choice, invalid, optional_list};
use crate::array::{Hold, rankwire_array};

/// How the elements of different ranks are combined, always in rank order.
pub type rankwire_reduction = u32;
/// Integers wrap.
pub const RANKWIRE_SUM: rankwire_reduction = 0;
pub const RANKWIRE_PRODUCT: rankwire_reduction = 1;
/// NaN wins, and -0 is less than +0.
pub const RANKWIRE_MIN: rankwire_reduction = 2;
pub const RANKWIRE_MAX: rankwire_reduction = 3;
/// Integers cannot overflow, and round towards zero.
pub const RANKWIRE_AVERAGE: rankwire_reduction = 4;
/// This and the rest are for integers.
pub const RANKWIRE_BIT_AND: rankwire_reduction = 5;
pub const RANKWIRE_BIT_OR: rankwire_reduction = 6;
pub const RANKWIRE_BIT_XOR: rankwire_reduction = 7;
pub const RANKWIRE_LOGICAL_AND: rankwire_reduction = 8;
pub const RANKWIRE_LOGICAL_OR: rankwire_reduction = 9;
pub const RANKWIRE_LOGICAL_XOR: rankwire_reduction = 10;

/// A broadcast's root, on the one rank that knows itself to be that. Finding it costs a round.
pub const RANKWIRE_ROOT_HERE: usize = u64::MAX as usize / 2;
/// What the other ranks then pass.
pub const RANKWIRE_ROOT_ELSEWHERE: usize = RANKWIRE_ROOT_HERE - 1;

/// Which collective. Each is as the function with that name.
pub type rankwire_operation = u32;
pub const RANKWIRE_BROADCAST: rankwire_operation = 1;
pub const RANKWIRE_ALL_REDUCE: rankwire_operation = 2;
pub const RANKWIRE_REDUCE: rankwire_operation = 3;
pub const RANKWIRE_REDUCE_SCATTER: rankwire_operation = 4;
pub const RANKWIRE_SCAN: rankwire_operation = 5;
pub const RANKWIRE_EXCLUSIVE_SCAN: rankwire_operation = 6;
pub const RANKWIRE_ALL_GATHER: rankwire_operation = 7;
pub const RANKWIRE_GATHER: rankwire_operation = 8;
pub const RANKWIRE_SCATTER: rankwire_operation = 9;
pub const RANKWIRE_ALL_TO_ALL: rankwire_operation = 10;
pub const RANKWIRE_ALL_GATHER_VARYING: rankwire_operation = 11;
pub const RANKWIRE_GATHER_VARYING: rankwire_operation = 12;
pub const RANKWIRE_SCATTER_VARYING: rankwire_operation = 13;
pub const RANKWIRE_ALL_TO_ALL_VARYING: rankwire_operation = 14;

/// A reduction of the caller's own, for host memory. `total` has `count` elements from the lower
/// ranks, into which it merges those of the `next`. Anything but 0 as a result fails the group.
/// It must not throw, and for a request it may be called on another thread.
pub type rankwire_merge = Option<
    extern "C-unwind" fn(
        total: *mut c_void,
        next: *const c_void,
        count: usize,
        context: *mut c_void,
    ) -> c_int,
>;

/// A collective and its arguments. Leave at zero what it has no use for.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct rankwire_collective {
    pub(crate) operation: rankwire_operation,
    /// A broadcast has none. With none, `RANKWIRE_ALL_REDUCE` and `RANKWIRE_REDUCE` work in place.
    pub(crate) input: rankwire_array,
    pub(crate) output: rankwire_array,
    pub(crate) reduction: rankwire_reduction,
    pub(crate) root: usize,
    /// One for each rank, in a varying scatter or all-to-all.
    pub(crate) send_counts: *const usize,
    /// One for each rank, in a varying gather or all-to-all.
    pub(crate) receive_counts: *const usize,
    /// Takes the place of `reduction`. All ranks must pass the same function.
    pub(crate) merge: rankwire_merge,
    /// Passed to `merge`.
    pub(crate) context: *mut c_void,
}

#[inline(always)]
pub(crate) fn reduction_of(reduction: rankwire_reduction) -> Result<Reduction> {
    choice("reduction", reduction, Reduction::ALL)
}

type Merge = dyn Fn(&mut [u8], &mut [u8]) -> bool + Send + Sync;

pub(crate) struct OwnReduction {
    custom: Custom<'static>,
    _merge: Arc<Merge>,
}

/// A collective as Rust's values.
pub(crate) struct Arguments {
    description: Description<'static>,
    reduction: Reduction,
    pub counts: [&'static [usize]; 2],
}

impl rankwire_collective {
    #[inline(always)]
    fn form(self) -> Result<Form, Box<Error>> {
        let root = self.root;
        Ok(match self.operation {
            RANKWIRE_BROADCAST => Form::Broadcast(match root {
                RANKWIRE_ROOT_HERE | RANKWIRE_ROOT_ELSEWHERE => {
                    Root::Me(root == RANKWIRE_ROOT_HERE)
                }
                _ => Root::Rank(root),
            }),
            RANKWIRE_ALL_REDUCE => Form::AllReduce,
            RANKWIRE_REDUCE => Form::Reduce(root),
            RANKWIRE_REDUCE_SCATTER => Form::ReduceScatter,
            RANKWIRE_SCAN => Form::Scan,
            RANKWIRE_EXCLUSIVE_SCAN => Form::ExclusiveScan,
            RANKWIRE_ALL_GATHER => Form::AllGather,
            RANKWIRE_GATHER => Form::Gather(root),
            RANKWIRE_SCATTER => Form::Scatter(root),
            RANKWIRE_ALL_TO_ALL => Form::AllToAll,
            RANKWIRE_ALL_GATHER_VARYING => Form::AllGatherVarying,
            RANKWIRE_GATHER_VARYING => Form::GatherVarying(root),
            RANKWIRE_SCATTER_VARYING => Form::ScatterVarying(root),
            RANKWIRE_ALL_TO_ALL_VARYING => Form::AllToAllVarying,
            other => {
                let problem = format_args!("is {other}, which is none of its constants");
                return Err(invalid("operation", problem).into());
            }
        })
    }

    /// # Safety
    /// Each list of counts must be null, or have one for each rank. The result may be used only while
    /// those and the `holds` are kept.
    #[inline(always)]
    pub(crate) unsafe fn read(
        self,
        group: &Group,
        holds: &mut [Hold; 2],
    ) -> Result<Arguments, Box<Error>> {
        let (form, gpu) = (self.form()?, || group.gpu().map(Some));
        let in_place = self.input.is_absent()
            && matches!(form, Form::Broadcast(_) | Form::AllReduce | Form::Reduce(_));
        // SAFETY: the caller's promises are the same.
        unsafe {
            let name = if in_place { "data" } else { "output" };
            let output = self.output.read(name, gpu, &mut holds[1])?;
            let input =
                if in_place { output } else { self.input.read("input", gpu, &mut holds[0])? };
            Ok(Arguments {
                description: Description { form, input, output },
                reduction: reduction_of(self.reduction)?,
                counts: [
                    optional_list("send_counts", self.send_counts, group.size())?.unwrap_or(&[]),
                    optional_list("receive_counts", self.receive_counts, group.size())?
                        .unwrap_or(&[]),
                ],
            })
        }
    }

    #[inline(always)]
    pub(crate) fn own_reduction(self, arguments: &Arguments) -> Option<Box<OwnReduction>> {
        let (merge, context) = (self.merge?, self.context as usize);
        let size = arguments.description.output.element().size();
        let merge: Arc<Merge> = Arc::new(move |total, next| {
            let count = next.len() / size;
            merge(total.as_mut_ptr().cast(), next.as_ptr().cast(), count, context as _) == 0
        });
        // SAFETY: the closure is on the heap, and is dropped after what refers to it.
        let custom = Custom::new(unsafe { &*Arc::as_ptr(&merge) });
        Some(Box::new(OwnReduction { custom, _merge: merge }))
    }
}

impl Arguments {
    #[inline(always)]
    pub(crate) fn collective<'a>(&'a mut self, own: Option<&'a OwnReduction>) -> Collective<'a> {
        let builtin = AnyReduction::Builtin(self.reduction);
        let reduction = own.map_or(builtin, |own| AnyReduction::Custom(&own.custom));
        self.description.collective(reduction, self.counts[0], self.counts[1])
    }
}
