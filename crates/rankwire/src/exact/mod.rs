//! Correctly rounded sums, which are therefore the same however the terms are spread over ranks.
//!
//! Each rank adds its terms, without error, to a wide fixed-point accumulator. The accumulators are
//! summed as integers, and the total is rounded once.

mod accumulator;
mod gpu;
mod host;

use accumulator::Accumulator;
pub(crate) use gpu::GpuAdder;

use crate::call::{Call, Operation};
use crate::data::Region;
use crate::element::Element;
use crate::member::Member;
use crate::{Collective, Data, Error, Group, Number, Reduction, Result, Stream};

/// `f32` or `f64`.
pub trait Real: Number + Into<f64> {}

impl Real for f32 {}
impl Real for f64 {}

impl Group {
    /// The sum of all ranks' elements, correctly rounded, and so the same bits for any number of
    /// ranks and any split. Infinities, NaN and the sign of zero follow IEEE 754.
    ///
    /// Ranks may pass different lengths and kinds of memory. This waits for `stream`. Outside the
    /// group it gives the sum of the rank's own elements.
    pub fn exact_sum<T: Real>(
        &mut self,
        terms: &(impl Data<Item = T> + ?Sized),
        stream: &Stream,
    ) -> Result<T> {
        self.exact(Operation::ExactSum, terms.region(), None, stream)
    }

    /// As [`exact_sum`](Self::exact_sum), of the exact products of `a` and `b`.
    pub fn exact_dot<T: Real>(
        &mut self,
        a: &(impl Data<Item = T> + ?Sized),
        b: &(impl Data<Item = T> + ?Sized),
        stream: &Stream,
    ) -> Result<T> {
        self.exact(Operation::ExactDot, a.region(), Some(b.region()), stream)
    }

    pub(crate) fn exact<T: Real>(
        &mut self,
        operation: Operation,
        a: Region,
        b: Option<Region>,
        stream: &Stream,
    ) -> Result<T> {
        let mut total = Accumulator::new();
        let added = accumulate::<T>(&mut total, &mut self.adder, a, b, stream);
        match &mut self.member()? {
            Some(member) => member.sum_accumulators(
                Call::new(operation).of(Element::of::<T>()),
                added.map(|()| &mut total),
            )?,
            None => added?,
        }
        let bits = if size_of::<T>() == 4 { total.round(8, 23) } else { total.round(11, 52) };
        Ok(bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<T>()]))
    }
}

impl Member {
    fn sum_accumulators(&mut self, call: Call, own: Result<&mut Accumulator>) -> Result<()> {
        self.seat.enter(call)?;
        let own = own.map_err(|error| self.refuse(error))?;
        self.within_call(&Collective::all_reduce(&mut own.0, Reduction::Sum))
    }
}

fn accumulate<T: Real>(
    total: &mut Accumulator,
    adder: &mut Option<GpuAdder>,
    a: Region,
    b: Option<Region>,
    stream: &Stream,
) -> Result<()> {
    if let Some(b) = b.filter(|b| b.len != a.len) {
        return Err(Error::invalid(
            "b",
            format_args!("has {} elements, but `a` has {}", b.len, a.len),
        ));
    }
    if a.len == 0 {
        return Ok(());
    }
    if b.is_some_and(|b| b.gpu() != a.gpu()) {
        return Err(Error::invalid("b", "is not in the same memory as `a`"));
    }
    let regions = || [Some(a), b].into_iter().flatten();
    regions().try_for_each(|region| region.check())?;
    let Some(gpu) = a.gpu() else {
        stream.wait()?;
        // SAFETY: the regions are borrowed host memory, which holds this many `T`.
        let slice = |region: Region| unsafe {
            std::slice::from_raw_parts(region.start.cast::<T>(), region.len)
        };
        host::accumulate(total, slice(a), b.map(slice));
        return Ok(());
    };
    let (_entered, queue) = (gpu.enter()?, stream.queue_on(gpu)?);
    queue.refuse_capture()?;
    let storages = || regions().filter_map(|region| region.storage());
    storages().try_for_each(|storage| storage.tracker.use_on(&queue))?;
    let adder = match adder.take().filter(|adder| adder.gpu == gpu) {
        Some(kept) => adder.insert(kept),
        None => adder.insert(GpuAdder::new(gpu)?),
    };
    // SAFETY: the GPU has been entered, and the regions are borrowed until this returns.
    unsafe {
        adder.accumulate(
            total,
            &queue,
            size_of::<T>(),
            a.len,
            a.start as u64,
            b.map(|b| b.start as u64),
        )?
    };
    storages().try_for_each(|storage| storage.check_written())
}
