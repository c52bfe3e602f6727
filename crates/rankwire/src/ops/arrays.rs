//! Collectives in which each rank has several arrays, perhaps on different GPUs.
//!
//! Each array counts as a rank of the plan, so a reduction has one fixed order and rounds once, and
//! a root's own arrays are filled while the other ranks read.

use bytemuck::Pod;
use smallvec::SmallVec;

use super::{Collective, Root};
use crate::call::Operation;
use crate::data::Region;
use crate::element::Element;
use crate::gpu::{Fan, Role};
use crate::member::Member;
use crate::plan::Blocks;
use crate::settings::GpuLink;
use crate::task::Task;
use crate::{DataMut, Error, Group, MAX_BATCH, Memory, Reduce, Result, Stream};

impl Group {
    /// Copies array `root.1` of rank `root.0` into every other array of every rank.
    ///
    /// All ranks pass as many arrays, all of one length, on the host or on any GPUs. With a stream
    /// for each array, this returns at once. With none, the results are ready on return.
    pub fn broadcast_arrays<T: Pod>(
        &mut self,
        arrays: &mut [impl DataMut<Item = T>],
        root: (usize, usize),
        streams: &[&Stream],
    ) -> Result<()> {
        let Some(member) = &mut self.member()? else { return Ok(()) };
        let first = without_arrays(Operation::BroadcastArrays, arrays);
        member.run_arrays(first, &mut regions(arrays), Some(root), streams)
    }

    /// Replaces each element of every array by its reduction over all arrays of all ranks, in the
    /// order of ranks and then of arrays. Otherwise as [`broadcast_arrays`](Self::broadcast_arrays).
    pub fn all_reduce_arrays<'a, T: Pod>(
        &mut self,
        arrays: &'a mut [impl DataMut<Item = T>],
        reduction: impl Reduce<'a, T>,
        streams: &[&Stream],
    ) -> Result<()> {
        let Some(member) = &mut self.member()? else { return Ok(()) };
        let first = without_arrays(Operation::AllReduceArrays, arrays).reducing(reduction);
        member.run_arrays(first, &mut regions(arrays), None, streams)
    }
}

#[inline(always)]
fn without_arrays<'a, T: Pod>(
    operation: Operation,
    arrays: &[impl DataMut<Item = T>],
) -> Collective<'a> {
    let first = arrays.first().map_or(Element::of::<T>(), |array| array.element());
    let unchecked = arrays.iter().map(|array| array.element()).find(|&other| other != first);
    Collective { unchecked, ..Collective::new(operation, first, Region::EMPTY, Region::EMPTY) }
}

fn regions(arrays: &mut [impl DataMut]) -> SmallVec<Region<'_>, 4> {
    arrays.iter_mut().map(|array| array.region_mut()).collect()
}

impl Member {
    /// Inlined, as `run_quickly` is.
    #[inline(always)]
    fn run_arrays<'a>(
        &mut self,
        mut collective: Collective<'a>,
        arrays: &mut [Region<'a>],
        root: Option<(usize, usize)>,
        streams: &[&Stream],
    ) -> Result<()> {
        let (rank, ranks, each) = (self.rank(), self.size(), arrays.len());
        let first = arrays.first().copied().unwrap_or(Region::EMPTY);
        (collective.input, collective.output) = (first, first);
        collective.root =
            root.map(|(rank, array)| Root::Rank(rank.saturating_mul(each).saturating_add(array)));
        self.seat.enter(collective.call(ranks * each).arrays(each.min(255)))?;
        let pattern = collective.pattern(ranks * each);
        check_arrays(collective.element, collective.unchecked, arrays, root, ranks, streams)
            .map_err(|error| self.refuse(error))?;
        collective.check(rank * each, &pattern).map_err(|error| self.refuse(error))?;
        let plan = pattern.with(Blocks::Equal(first.len * collective.element.size));
        let Collective { element, reducer, .. } = collective;
        if first.memory() == Memory::Gpu {
            let task = Task { plan, inputs: &[], outputs: &[], element, reducer };
            return self.run_arrays_on_gpus(task, arrays, root, streams);
        }
        for stream in streams {
            stream.wait().map_err(|error| self.refuse(error))?;
        }
        let task =
            || Task { plan: plan.clone(), inputs: arrays, outputs: arrays, element, reducer };
        match task().small_bytes().filter(|_| self.far.is_none()) {
            Some(total) => self.host.run_small(&mut self.seat, &[task()], total),
            None => self.execute(&[task()], Memory::Host, Stream::NONE),
        }
    }

    /// Runs `task` on these arrays, or on their mirrors.
    #[inline(never)]
    fn run_arrays_on_gpus(
        &mut self,
        task: Task,
        arrays: &mut [Region],
        root: Option<(usize, usize)>,
        streams: &[&Stream],
    ) -> Result<()> {
        let source = root.filter(|root| root.0 == self.rank()).map(|root| root.1);
        let role =
            if root.is_none() { Role::Reduce } else { source.map_or(Role::Receive, Role::Send) };
        let mirror_all = self.seat.process().settings.gpu_link != GpuLink::Auto;
        let fan = self.gpu.get().and_then(|home| {
            Fan::gather(home, arrays, task.plan.longest_block(), streams, role, mirror_all)
        });
        let fan = fan.map_err(|error| self.refuse(error))?;
        let task = Task { inputs: arrays, outputs: arrays, ..task };
        Stream::lending(&fan.main, |stream| self.execute(&[task], Memory::Gpu, stream))?;
        fan.scatter().map_err(|error| self.seat.fail(error))?;
        if streams.is_empty() || streams.iter().any(|stream| stream.gpu().is_none()) {
            self.drain(&fan.main)
        } else {
            Ok(())
        }
    }
}

#[inline(always)]
fn check_arrays(
    element: Element,
    unchecked: Option<Element>,
    arrays: &[Region],
    root: Option<(usize, usize)>,
    ranks: usize,
    streams: &[&Stream],
) -> Result<()> {
    let each = arrays.len();
    let wrong = |problem: String| Err(Error::invalid("arrays", problem));
    if !(1..=MAX_BATCH).contains(&each) {
        return wrong(format!("has {each} arrays, but needs 1 to {MAX_BATCH}"));
    }
    unchecked.map_or(Ok(()), |other| other.check("arrays", element))?;
    for (index, array) in arrays.iter().enumerate() {
        array.check()?;
        if array.len != arrays[0].len || array.memory() != arrays[0].memory() {
            return wrong(format!("differ in length or kind of memory, at 0 and {index}"));
        }
        if let Some(other) =
            arrays[..index].iter().position(|other| other.overlaps(element, array, element))
        {
            return wrong(format!("overlap, at {other} and {index}"));
        }
    }
    match root {
        Some((rank, _)) if rank >= ranks => Err(Error::no_such_rank("root", rank, ranks)),
        Some((_, array)) if array >= each => {
            Err(Error::invalid("root", format_args!("names array {array}, but there are {each}")))
        }
        _ if ![0, each].contains(&streams.len()) => Err(Error::invalid(
            "streams",
            format_args!("has {} entries for {each} arrays", streams.len()),
        )),
        _ => Ok(()),
    }
}
