//! What a front end in another language needs, so that it repeats none of the library's checks.
//!
//! Such callers name element types at run time. A [`RawArray`] or a `Buffer<Erased>` carries its
//! [`Element`], and goes wherever typed data does. The library then checks what Rust's compiler
//! otherwise would: that types agree, and that inputs and outputs do not overlap.

mod array;
mod description;
mod reduction;
mod staging;

use std::cell::RefCell;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

pub use array::{HostArray, RawArray};
pub use description::{Description, Form};
pub use reduction::{AnyReduction, Custom};
pub use staging::{GpuScratch, copy_on};

use crate::call::{Call, Operation};
use crate::data::Sealed;
pub use crate::element::{Element, Erased, Kind};
pub use crate::membership::{Interruption, set_interrupt};
use crate::membership::{Job, Process};
use crate::settings::Settings;
pub use crate::sync::set_progress;
use crate::world::{check_rank_count, greet, seats_of};
use crate::{Buffer, Data, Error, Gpu, Group, Memory, Result, Stream};

impl Group {
    /// As [`alloc`](Self::alloc), or as [`alloc_equal`](Self::alloc_equal) if `len` is `equal` on all.
    pub fn alloc_erased(
        &mut self,
        element: Element,
        memory: Memory,
        len: usize,
        equal: bool,
    ) -> Result<Buffer<Erased>> {
        self.allocate(
            if equal { Operation::AllocEqual } else { Operation::Alloc },
            element,
            memory,
            len,
        )
    }

    /// As [`exact_sum`](Self::exact_sum), or with `b` as [`exact_dot`](Self::exact_dot). A result
    /// for `f32` is rounded to that, and then widened.
    pub fn exact_erased(
        &mut self,
        a: &RawArray,
        b: Option<&RawArray>,
        stream: &Stream,
    ) -> Result<f64> {
        let operation = if b.is_some() { Operation::ExactDot } else { Operation::ExactSum };
        let (element, regions) = (a.element(), (a.region(), b.map(Sealed::region)));
        match (b.map_or(Ok(()), |b| b.element().check("b", element)), element.kind) {
            (Ok(()), Kind::F32) => {
                self.exact::<f32>(operation, regions.0, regions.1, stream).map(f64::from)
            }
            (Ok(()), Kind::F64) => self.exact(operation, regions.0, regions.1, stream),
            (checked, _) => {
                let problem =
                    format!("has elements of {element}, and exact sums are of f32 or f64");
                Err(self.refuse(checked.err().unwrap_or(Error::invalid("a", problem))))
            }
        }
    }

    /// Takes the place of a collective whose arguments a front end cannot pass on, so that the other
    /// ranks get [`Error::Refused`] and do not wait. Gives `error` back, or a worse one.
    #[cold]
    pub fn refuse(&mut self, error: Error) -> Error {
        self.refuse_as(Operation::Unknown, error)
    }

    /// As [`refuse`](Self::refuse), in the place of `alloc`, `grow` or `migrate`.
    #[cold]
    pub fn refuse_allocation(&mut self, error: Error) -> Error {
        self.counted(|group| group.refuse_as(Operation::UnknownAllocation, error))
    }

    /// From now on, collectives that differ between ranks fail on all with [`Error::Refused`], before
    /// any output is written, and the group stays usable. A front end can then try a call, and settle
    /// a difference that its own rules allow. All ranks must ask for this. It does not cover allocation.
    pub fn survive_mismatches(&mut self) -> Result<()> {
        self.inside().map(|mut member| member.seat.survives_mismatches = true)
    }

    /// As [`refuse`](Self::refuse), in the place of a halo's exchange. Between hosts this stops the
    /// group, as other hosts hear only from their neighbours.
    #[cold]
    pub fn refuse_exchange(&mut self, error: Error) -> Error {
        if let Ok(Some(mut member)) = self.member()
            && member.far.is_some()
        {
            return member.break_off(error);
        }
        self.refuse(error)
    }

    fn refuse_as(&mut self, operation: Operation, error: Error) -> Error {
        match self.member() {
            Ok(Some(mut member)) => match member.seat.enter(Call::new(operation)) {
                Ok(()) => member.refuse(error),
                Err(worse) => worse,
            },
            _ => error,
        }
    }
}

impl Buffer<Erased> {
    /// Orders `stream` after the library's uses of a GPU buffer, and keeps its memory until the work
    /// that is on `stream` when it is dropped has run. For a framework's own kernels.
    pub fn note_use(&self, stream: &Stream) -> Result<()> {
        let Some(gpu) = self.region().gpu() else { return Ok(()) };
        let _entered = gpu.enter()?;
        self.region().use_on(&stream.queue_on(gpu)?, None)
    }
}

/// The same in processes that are on one host. `process` is this one's number in its job.
pub fn host_identity(process: usize) -> Result<[u64; 4]> {
    crate::cluster::identify_host(&Settings::from_environment()?, process)
}

/// The GPU whose own memory holds `address`, if any. This does not start CUDA.
#[inline(always)]
pub fn gpu_holding(address: *const u8) -> Option<Gpu> {
    Gpu::holding(address as u64).ok()?
}

/// Whether a front end's own on-or-off setting is on. It is read as the library's are.
pub fn is_switched_on(name: &'static str) -> Result<bool> {
    use crate::settings::{environment, read, switch};
    Ok(read(&environment, name, switch)? == Some(true))
}

/// As [`join`](crate::join), for `processes` of one host that know their numbers and share a `key`
/// that no other job has. A `timeout` applies if `RANKWIRE_TIMEOUT` is not set.
pub fn join_as(
    key: &str,
    process: usize,
    processes: usize,
    timeout: Option<Duration>,
) -> Result<Group> {
    check_rank_count("processes", processes)?;
    if process >= processes {
        return Err(Error::no_such_rank("process", process, processes));
    }
    let mut settings = Settings::from_environment()?;
    settings.timeout = settings.timeout.or(timeout);
    let job = Job { key: key.into(), process, processes };
    greet(seats_of(Process::join(settings, job, 1, None)?, None)?.remove(0))
}

thread_local!(static SITE: RefCell<Option<Arc<str>>> = const { RefCell::new(None) });

/// Has the channels and hubs that `body` declares or resizes name `site`, as in "solver.c:12", in
/// their errors.
pub fn called_from<R>(site: &str, body: impl FnOnce() -> R) -> R {
    let (outer, result) = (SITE.replace(Some(site.into())), body());
    SITE.set(outer);
    result
}

#[track_caller]
pub(crate) fn call_site() -> Arc<str> {
    let location = Location::caller();
    SITE.with_borrow(Clone::clone).unwrap_or_else(|| location.to_string().into())
}
