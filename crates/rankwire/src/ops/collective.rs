//! The collectives. Each is defined once, as a value that can be run now, later or in a batch.

use bytemuck::Pod;

use crate::call::Operation;
use crate::data::Region;
use crate::element::{Element, is_erased};
use crate::host::Reducer;
use crate::{Data, DataMut, Group, Reduce, Result, Stream};

/// A collective and its arguments, for [`Group::batch`], [`Group::start`] and [`Group::plan`].
///
/// [`Group`] has a method of the same name that runs each at once. Arguments that a rank has no use
/// for, such as the output of a `gather` away from the root, are ignored and may be empty.
pub struct Collective<'a> {
    pub(super) operation: Operation,
    pub(super) element: Element,
    /// The output's, if types are erased: then no compiler has compared them, or kept arrays apart.
    pub(super) unchecked: Option<Element>,
    pub(super) input: Region<'a>,
    pub(super) output: Region<'a>,
    pub(super) reducer: Option<Reducer<'a>>,
    pub(super) root: Option<Root>,
    pub(super) send_counts: Option<&'a [usize]>,
    pub(super) receive_counts: Option<&'a [usize]>,
}

/// Which rank a broadcast comes from. A `usize` converts into this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Root {
    /// This rank of the group.
    Rank(usize),
    /// The one rank that passes `true`. Finding it costs one more round.
    Me(bool),
}

impl From<usize> for Root {
    #[inline]
    fn from(rank: usize) -> Self {
        Self::Rank(rank)
    }
}

macro_rules! input {
    () => { &'a (impl Data<Item = T> + ?Sized) };
}

macro_rules! output {
    () => { &'a mut (impl DataMut<Item = T> + ?Sized) };
}

impl<'a> Collective<'a> {
    #[inline(always)]
    pub(super) fn new(
        operation: Operation,
        element: Element,
        input: Region<'a>,
        output: Region<'a>,
    ) -> Self {
        Self {
            operation,
            element,
            unchecked: None,
            input,
            output,
            reducer: None,
            root: None,
            send_counts: None,
            receive_counts: None,
        }
    }

    #[inline(always)]
    fn between<T: Pod>(operation: Operation, input: input!(), output: output!()) -> Self {
        let unchecked = is_erased::<T>().then(|| output.element());
        let collective = Self::new(operation, input.element(), input.region(), output.region_mut());
        Self { unchecked, ..collective }
    }

    #[inline(always)]
    fn in_place<T: Pod>(operation: Operation, data: output!()) -> Self {
        let (element, region) = (data.element(), data.region_mut());
        let unchecked = is_erased::<T>().then_some(element);
        Self { unchecked, ..Self::new(operation, element, region, region) }
    }

    #[inline(always)]
    pub(super) fn reducing<T>(self, reduction: impl Reduce<'a, T>) -> Self {
        Self { reducer: Some(reduction.erase(self.element)), ..self }
    }

    #[inline(always)]
    pub(super) fn rooted(self, root: impl Into<Root>) -> Self {
        Self { root: Some(root.into()), ..self }
    }

    pub(super) fn counted(
        self,
        send_counts: Option<&'a [usize]>,
        receive_counts: Option<&'a [usize]>,
    ) -> Self {
        Self { send_counts, receive_counts, ..self }
    }
}

macro_rules! collectives {
    ($($(#[$doc:meta])+ fn $name:ident($($argument:ident: $type:ty),+) $body:block)+) => {
        impl<'a> Collective<'a> {$(
            $(#[$doc])+
            #[inline(always)]
            pub fn $name<T: Pod>($($argument: $type),+) -> Self $body
        )+}

        impl Group {$(
            $(#[$doc])+
            pub fn $name<'a, T: Pod>(&mut self, $($argument: $type,)+ stream: &Stream) -> Result<()> {
                self.run(Collective::$name($($argument),+), stream)
            }
        )+}
    };
}

collectives! {
    /// Copies the root's `data` to every other rank's.
    fn broadcast(data: output!(), root: impl Into<Root>) {
        Self::in_place(Operation::Broadcast, data).rooted(root)
    }

    /// Replaces each element of `data` by its reduction over all ranks.
    fn all_reduce(data: output!(), reduction: impl Reduce<'a, T>) {
        Self::in_place(Operation::AllReduce, data).reducing(reduction)
    }

    /// As `all_reduce`, from `input` to an `output` of the same length.
    fn all_reduce_into(input: input!(), output: output!(), reduction: impl Reduce<'a, T>) {
        Self::between(Operation::AllReduce, input, output).reducing(reduction)
    }

    /// As `all_reduce`, but only the root's `data` changes.
    fn reduce(data: output!(), reduction: impl Reduce<'a, T>, root: usize) {
        Self::in_place(Operation::Reduce, data).reducing(reduction).rooted(root)
    }

    /// As `all_reduce_into`, but only the root's `output` is written.
    fn reduce_into(input: input!(), output: output!(), reduction: impl Reduce<'a, T>, root: usize) {
        Self::between(Operation::Reduce, input, output).reducing(reduction).rooted(root)
    }

    /// Reduces `input`, which holds an output-sized block for each rank, and gives rank `r` block `r`.
    fn reduce_scatter(input: input!(), output: output!(), reduction: impl Reduce<'a, T>) {
        Self::between(Operation::ReduceScatter, input, output).reducing(reduction)
    }

    /// Gives rank `r` the reduction of the inputs of ranks `0..=r`.
    fn scan(input: input!(), output: output!(), reduction: impl Reduce<'a, T>) {
        Self::between(Operation::Scan, input, output).reducing(reduction)
    }

    /// Gives rank `r` the reduction of the inputs of ranks `0..r`. Rank 0's output is unchanged.
    fn exclusive_scan(input: input!(), output: output!(), reduction: impl Reduce<'a, T>) {
        Self::between(Operation::ExclusiveScan, input, output).reducing(reduction)
    }

    /// Lays all ranks' inputs end to end in every `output`.
    fn all_gather(input: input!(), output: output!()) {
        Self::between(Operation::AllGather, input, output)
    }

    /// Lays all ranks' inputs end to end in the root's `output`.
    fn gather(input: input!(), output: output!(), root: usize) {
        Self::between(Operation::Gather, input, output).rooted(root)
    }

    /// Gives rank `r` the `r`th output-sized block of the root's `input`.
    fn scatter(input: input!(), output: output!(), root: usize) {
        Self::between(Operation::Scatter, input, output).rooted(root)
    }

    /// Block `b` of rank `a`'s `input` becomes block `a` of rank `b`'s `output`.
    fn all_to_all(input: input!(), output: output!()) {
        Self::between(Operation::AllToAll, input, output)
    }

    /// As `all_gather`, where rank `r`'s input has `counts[r]` elements. `output` may be longer.
    fn all_gather_varying(input: input!(), output: output!(), counts: &'a [usize]) {
        Self::between(Operation::AllGatherVarying, input, output).counted(None, Some(counts))
    }

    /// As `gather`, where rank `r`'s input has `counts[r]` elements. `output` may be longer.
    fn gather_varying(input: input!(), output: output!(), counts: &'a [usize], root: usize) {
        Self::between(Operation::GatherVarying, input, output).counted(None, Some(counts)).rooted(root)
    }

    /// As `scatter`, where rank `r`'s output has `counts[r]` elements. `input` may be longer.
    fn scatter_varying(input: input!(), counts: &'a [usize], output: output!(), root: usize) {
        Self::between(Operation::ScatterVarying, input, output).counted(Some(counts), None).rooted(root)
    }

    /// As `all_to_all`, with blocks of these lengths, end to end. `input` and `output` may be longer.
    fn all_to_all_varying(input: input!(), send_counts: &'a [usize], output: output!(), receive_counts: &'a [usize]) {
        Self::between(Operation::AllToAllVarying, input, output).counted(Some(send_counts), Some(receive_counts))
    }
}
