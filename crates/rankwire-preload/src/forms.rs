//! Which of rankwire's collectives each of MPI's is.

use rankwire::bindings::{AnyReduction, Description, Element, Form, RawArray};
use rankwire::{Error, Gpu, Stream};

use crate::call::Operation::{self, *};
use crate::communicator::Member;

/// How far a transfer that failed had come.
pub enum Failure {
    /// The other ranks know nothing of it.
    Unprepared(Box<Error>),
    /// It failed on all ranks, and nothing has been written unless the group has stopped.
    Refused,
    /// The others may have their results.
    Unfinished(Box<Error>),
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        Self::Unprepared(error.into())
    }
}

/// A call whose sides are each one array. Varying counts are the member's.
pub struct Arrays<'a> {
    /// An address, and a number of elements.
    pub input: (*mut u8, usize),
    pub output: (*mut u8, usize),
    pub element: &'a Element,
    pub gpu: Option<Gpu>,
    pub reduction: AnyReduction<'a>,
    pub root: usize,
}

impl Arrays<'_> {
    /// # Safety
    /// The arrays must be as `RawArray::new` needs them.
    #[inline(always)]
    pub unsafe fn run(&self, operation: Operation, member: &mut Member) -> Result<(), Failure> {
        // Each form has a function of its own, in which rankwire's checks fold as they do for Rust.
        macro_rules! forms {
            ($root:ident; $($operation:pat => $form:expr,)+) => {
                match operation {
                    Barrier => unreachable!("it has no arrays"),
                    $($operation => {
                        #[inline(never)]
                        unsafe fn run(arrays: &Arrays, member: &mut Member) -> Result<(), Failure> {
                            #[allow(unused_variables)]
                            let $root = arrays.root;
                            // SAFETY: the caller's promise is the same.
                            unsafe { arrays.run_as($form, member) }
                        }
                        // SAFETY: as above.
                        unsafe { run(self, member) }
                    })+
                }
            };
        }
        forms! { root;
            Bcast => Form::Broadcast(root.into()),
            Reduce => Form::Reduce(root),
            Allreduce => Form::AllReduce,
            Reduce_scatter | Reduce_scatter_block => Form::ReduceScatter,
            Gather => Form::Gather(root),
            Gatherv => Form::GatherVarying(root),
            Allgather => Form::AllGather,
            Allgatherv => Form::AllGatherVarying,
            Scatter => Form::Scatter(root),
            Scatterv => Form::ScatterVarying(root),
            Alltoall => Form::AllToAll,
            Alltoallv => Form::AllToAllVarying,
        }
    }

    /// # Safety
    /// As for `run`.
    #[inline(always)]
    unsafe fn run_as(&self, form: Form, member: &mut Member) -> Result<(), Failure> {
        let Self { input, output, element, gpu, reduction, .. } = *self;
        // SAFETY: the caller's promise is the same.
        let (input, output) = unsafe {
            (
                RawArray::new(input.0, input.1, *element, gpu)?,
                RawArray::new(output.0, output.1, *element, gpu)?,
            )
        };
        let (mut description, [sends, receives]) =
            (Description { form, input, output }, &member.counts);
        let collective = description.collective(reduction, sends, receives);
        member.group.run(collective, Stream::NONE).map_err(|_| Failure::Refused)
    }
}
