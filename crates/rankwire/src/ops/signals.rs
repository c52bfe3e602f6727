//! Rising values that one rank sets and another waits for: on the host, on a stream or in a kernel.
//!
//! They live in shared host memory, where all three can reach them. include/rankwire.cuh matches
//! the layouts here.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bytemuck::NoUninit;

use crate::call::{Call, Operation, Subject};
use crate::cuda::{Busy, FlagOps, Pinned, Queue};
use crate::mail::Mail;
use crate::member::Member;
use crate::memory::host::HostMemory;
use crate::memory::{Keepers, admit};
use crate::sync::{Board, Fault, Sentry, Wait};
use crate::{Error, Group, Result, Stream};

/// The most slots that [`Group::signals`] gives each pair of ranks.
pub const MAX_SIGNAL_SLOTS: usize = 1024;
/// The text of `rankwire.cuh`, for kernels that are compiled at run time.
pub const CUDA_HEADER: &str = include_str!("../../include/rankwire.cuh");

/// What a sentry stores to end every wait. Streams compare values as signed.
const RELEASED: u64 = i64::MAX as u64;

#[repr(C, align(64))]
struct Slot {
    value: AtomicU64,
    /// The most that a stream or kernel has waited for.
    awaited: AtomicU64,
}

/// By receiver, sender and slot.
struct Slots {
    memory: HostMemory,
    each: usize,
    board: Arc<Board>,
    rank: usize,
}

impl Slots {
    fn get(&self, to: usize, from: usize, slot: usize) -> &Slot {
        assert!(to.max(from) < self.board.size() && slot < self.each);
        // SAFETY: each rank's part holds this many slots, for which any bytes are valid.
        unsafe { &*self.memory.address(to).cast::<Slot>().add(from * self.each + slot) }
    }

    /// Whether `from` can signal no more.
    fn is_silent(&self, from: usize) -> bool {
        self.board.departure(from).is_some() && !self.board.gpu_is_busy(from)
    }

    fn end_hopeless_waits(&self) {
        for from in 0..self.board.size() {
            let mut slots = (0..self.each).map(|slot| self.get(self.rank, from, slot));
            if self.is_silent(from)
                && from != self.rank
                && slots.clone().any(|slot| slot.awaited.load(Relaxed) > slot.value.load(Acquire))
            {
                self.board.raise(Fault::Left, from);
            }
            if self.board.has_fault() {
                slots.by_ref().for_each(|slot| slot.value.store(RELEASED, Release));
            }
        }
    }
}

struct OnGpu {
    _sentry: Sentry,
    pinned: Pinned,
    _signalled: Arc<()>,
    /// A stream may be waiting for a signal that has yet to be queued.
    _busy: Busy,
}

/// For each pair of ranks, some *slots* that one sets to rising values and the other waits for.
/// What a rank wrote before a signal can be read after the wait for it. From [`Group::signals`].
pub struct Signals {
    mail: Arc<Mail>,
    slots: Arc<Slots>,
    on_gpu: Option<Arc<OnGpu>>,
    streams: Keepers<OnGpu>,
    flags: FlagOps,
}

/// A `rankwire::Signals` of `rankwire.cuh`, to pass to a kernel by value.
#[derive(Clone, Copy, Debug, NoUninit)]
#[repr(C)]
pub struct KernelSignals {
    start: u64,
    stride: u64,
    each: u32,
    rank: u32,
}

impl Group {
    /// Makes `slots` signals from every rank to every rank, all at 0. Collective, on a group that is
    /// on one host.
    pub fn signals(&mut self, slots: usize) -> Result<Signals> {
        let mail = Arc::clone(self.mail()?);
        let Member { seat, far, .. } = &mut *self.inside()?;
        if far.is_some() {
            return Err(Error::invalid(
                "group",
                "spans hosts, and signals are in shared memory: make them on `this_host()`",
            ));
        }
        seat.enter(Call::new(Operation::Signals).about(Subject::Value, slots as u64))?;
        if !(1..=MAX_SIGNAL_SLOTS).contains(&slots) {
            return Err(seat.refuse(Error::invalid(
                "slots",
                format_args!("is {slots}, but must be 1 to {MAX_SIGNAL_SLOTS}"),
            )));
        }
        let memory = HostMemory::new(seat, (seat.size() * slots * size_of::<Slot>()) as u128)?;
        let slots = Arc::new(Slots {
            memory,
            each: slots,
            board: Arc::clone(seat.board()),
            rank: seat.rank(),
        });
        Ok(Signals {
            mail,
            slots,
            on_gpu: None,
            streams: Keepers::default(),
            flags: FlagOps::default(),
        })
    }
}

impl Signals {
    fn check(&self, argument: &'static str, peer: usize, slot: usize, value: u64) -> Result<()> {
        self.mail.check().and(self.mail.find_peer(argument, peer))?;
        match self.slots.each {
            each if slot >= each => {
                Err(Error::invalid("slot", format_args!("is {slot}, but there are {each}")))
            }
            _ if value >= RELEASED => Err(Error::invalid(
                "value",
                format_args!("is {value}, but must be less than {RELEASED}"),
            )),
            _ => Ok(()),
        }
    }

    /// The GPU's address of a slot, for work that goes on `queue`.
    fn use_on(&mut self, queue: &Arc<Queue>, [to, from, slot]: [usize; 3]) -> Result<u64> {
        let (gpu, slots) = (self.mail.gpu.get()?, &self.slots);
        if queue.gpu != gpu {
            return Err(Error::invalid(
                "stream",
                format_args!("is on {:?}, but this rank uses {gpu:?}", queue.gpu),
            ));
        }
        let on_gpu = match &mut self.on_gpu {
            Some(on_gpu) => on_gpu,
            none => {
                let (pinned, watched) = (slots.memory.pin(gpu)?, Arc::clone(slots));
                let _sentry = Sentry::start(move || watched.end_hopeless_waits())?;
                none.insert(Arc::new(OnGpu {
                    _sentry,
                    pinned,
                    _signalled: Arc::clone(&self.mail.gpu.signalled),
                    _busy: Busy::new(),
                }))
            }
        };
        self.mail.use_on(queue)?;
        self.streams.use_on(queue, on_gpu)?;
        Ok(on_gpu.pinned.address(std::ptr::from_ref(slots.get(to, from, slot)).cast()))
    }

    fn queue(
        &mut self,
        queue: &Arc<Queue>,
        slot: [usize; 3],
        add: impl FnOnce(&mut FlagOps, u64),
    ) -> Result<()> {
        let _entered = queue.gpu.enter()?;
        // A replay would repeat the value.
        queue.refuse_capture()?;
        let address = self.use_on(queue, slot)?;
        add(&mut self.flags, address);
        // SAFETY: the queue keeps the slots.
        unsafe { self.flags.submit(queue) }
    }

    /// Sets this rank's `slot` at rank `to` to `value`, which must not be less than the last. With
    /// a GPU stream, that happens after its earlier work; with none, now.
    pub fn signal(&mut self, to: usize, slot: usize, value: u64, stream: &Stream) -> Result<()> {
        self.check("to", to, slot, value)?;
        if let Some(queue) = &stream.0 {
            return self.queue(queue, [to, self.mail.rank, slot], |flags, address| {
                flags.store(address, value)
            });
        }
        self.slots.get(to, self.mail.rank, slot).value.store(value, Release);
        Ok(())
    }

    /// Waits until rank `from` has set its `slot` here to at least `value`. With a GPU stream, only
    /// the stream's later work waits; with none, this thread does.
    ///
    /// Unlike other calls, this can make a stream wait for a rank that has not called yet. If that
    /// is a thread of the same process, it must not block on the GPU first, as `cudaFree` does.
    pub fn wait(&mut self, from: usize, slot: usize, value: u64, stream: &Stream) -> Result<()> {
        self.check("from", from, slot, value)?;
        let (slots, rank) = (Arc::clone(&self.slots), self.mail.rank);
        if let Some(queue) = &stream.0 {
            self.queue(queue, [rank, from, slot], |flags, address| {
                flags.wait_at_least(address, value)
            })?;
            slots.get(rank, from, slot).awaited.fetch_max(value, Relaxed);
            return Ok(());
        }
        let ready = || {
            let silent = slots.is_silent(from);
            let arrived = slots.get(rank, from, slot).value.load(Acquire) >= value;
            if silent && !arrived {
                self.mail.check_present(from).map(|()| false)
            } else {
                Ok(arrived)
            }
        };
        let waiting = || {
            Wait::on(
                format_args!("for {value} in signal slot {slot} from"),
                [slots.board.members[from]],
            )
        };
        self.mail.wait(ready, waiting).and_then(|()| self.mail.check())
    }

    /// What rank `from` has set its `slot` here to so far.
    pub fn value(&self, from: usize, slot: usize) -> Result<u64> {
        self.check("from", from, slot, 0)?;
        let value = self.slots.get(self.mail.rank, from, slot).value.load(Acquire);
        self.mail.check().map(|()| value)
    }

    /// The handle for a kernel that is about to be launched on `stream`. Ask again for each launch:
    /// that keeps the signals alive, and tells the peers that this rank has work under way.
    pub fn for_kernel(&mut self, stream: &Stream) -> Result<KernelSignals> {
        self.mail.check()?;
        let (gpu, slots) = (self.mail.gpu.get()?, Arc::clone(&self.slots));
        let (_entered, queue) = (gpu.enter()?, stream.queue_on(gpu)?);
        admit(&queue, &slots.board, slots.rank, std::iter::empty())?;
        let (start, stride) = (self.use_on(&queue, [0; 3])?, slots.memory.stride as u64);
        Ok(KernelSignals { start, stride, each: slots.each as u32, rank: slots.rank as u32 })
    }
}
