//! Any collective as plain data, which a front end can keep for a request or a batch.

use super::{AnyReduction, RawArray};
use crate::{Collective, Root};

/// Which collective. Each is as the method of [`Group`](crate::Group) with that name. A broadcast is
/// of the output, and `AllReduce` and `Reduce` are in place if their input is their output. So is a
/// gather or a scatter whose shorter array is this rank's block of the longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)] // The names are those of the methods.
pub enum Form {
    Broadcast(Root),
    AllReduce,
    Reduce(usize),
    ReduceScatter,
    Scan,
    ExclusiveScan,
    AllGather,
    Gather(usize),
    Scatter(usize),
    AllToAll,
    AllGatherVarying,
    GatherVarying(usize),
    ScatterVarying(usize),
    AllToAllVarying,
}

/// A collective and its arrays.
#[derive(Clone, Copy)]
pub struct Description<'a> {
    /// With its root, if it has one.
    pub form: Form,
    /// What is read.
    pub input: RawArray<'a>,
    /// What is written.
    pub output: RawArray<'a>,
}

impl Description<'_> {
    /// The call. A form ignores a `reduction` or counts that it has no use for.
    #[inline(always)]
    pub fn collective<'a>(
        &'a mut self,
        reduction: AnyReduction<'a>,
        send_counts: &'a [usize],
        receive_counts: &'a [usize],
    ) -> Collective<'a> {
        let (input, output) = (&self.input, &mut self.output);
        match self.form {
            Form::Broadcast(root) => Collective::broadcast(output, root),
            Form::AllReduce => Collective::all_reduce_into(input, output, reduction),
            Form::Reduce(root) => Collective::reduce_into(input, output, reduction, root),
            Form::ReduceScatter => Collective::reduce_scatter(input, output, reduction),
            Form::Scan => Collective::scan(input, output, reduction),
            Form::ExclusiveScan => Collective::exclusive_scan(input, output, reduction),
            Form::AllGather => Collective::all_gather(input, output),
            Form::Gather(root) => Collective::gather(input, output, root),
            Form::Scatter(root) => Collective::scatter(input, output, root),
            Form::AllToAll => Collective::all_to_all(input, output),
            Form::AllGatherVarying => Collective::all_gather_varying(input, output, receive_counts),
            Form::GatherVarying(root) => {
                Collective::gather_varying(input, output, receive_counts, root)
            }
            Form::ScatterVarying(root) => {
                Collective::scatter_varying(input, send_counts, output, root)
            }
            Form::AllToAllVarying => {
                Collective::all_to_all_varying(input, send_counts, output, receive_counts)
            }
        }
    }
}
