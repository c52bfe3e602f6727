//! What a party's leader queues: launches, copies, and the barriers between parties.
//!
//! Whoever makes a [`Lead`] promises that the GPU has been entered, that every other leader queues the
//! same call, and that the leader, and all that the call names, last until the queue has run it.

use std::sync::{Arc, Weak};

use super::program::{ARRIVES, Dialect, Peers, WAITS, Writer, signals_after};
use crate::Result;
use crate::cuda::{Capture, FlagOps, Gpu, Pinned, Queue};
use crate::membership::topology::{GpuPath, Topology};
use crate::memory::capture_of;
use crate::memory::gpu::GpuMemory;
use crate::plan::Point;
use crate::sync::{Board, Seat};

// A party's flags. Only party 0 waits for the first, and only it sets the second. All wait for the third.
const ARRIVED: usize = 0;
const RELEASED: usize = 1;
const PRESENT: usize = 2;

/// The driver does a shorter copy from the host without a copy engine, unless it has several rows.
const SHORT_COPY_BYTES: usize = 8 << 10;

pub(super) struct Leader {
    party: usize,
    writer: Writer,
    flags: FlagOps,
    /// Which bit of the flags the next relayed barrier uses, and which the next mutual one.
    turn: u32,
    mutual_turn: u32,
    /// Counts windows, whose stages alternate.
    pub windows: u64,
    /// If there are other parties.
    control: Option<Arc<Control>>,
    /// That of its last call.
    capture: Weak<Capture>,
}

/// The board's control words, as a GPU sees them. The driver pins an address only once, so a rank's
/// engines share this.
struct Control {
    pinned: Pinned,
    board: Arc<Board>,
}

impl Control {
    fn shared(seat: &Seat, gpu: Gpu) -> Result<Arc<Self>> {
        seat.process().object(seat.label(u64::MAX, seat.rank()), || {
            Ok(Self { pinned: seat.board().pin_control(gpu)?, board: Arc::clone(seat.board()) })
        })
    }

    fn flag(&self, party: usize, replayed: bool, which: usize) -> u64 {
        self.pinned.address(self.board.relay_flag(party, replayed, which))
    }
}

impl Leader {
    pub fn new(
        seat: &Seat,
        gpu: Gpu,
        topology: &Topology,
        signals: Option<&GpuMemory>,
    ) -> Result<Self> {
        let control = (topology.parties > 1).then(|| Control::shared(seat, gpu)).transpose()?;
        let leaders = (0..topology.parties).filter_map(|party| topology.members(party).next());
        let peers = control.as_ref().zip(signals).map(|(control, signals)| Peers {
            fault: control.pinned.address(control.board.fault_word()),
            signals: signals.address(0) as u64,
            signals_stride: signals.stride as u64,
            leaders: leaders.fold(0, |mask, rank| mask | 1 << rank),
            rank: seat.rank() as u32,
            several_gpus: (!topology.one_gpu()).into(),
            replayed: topology.replayed.into(),
        });
        let crowd = if signals.is_some() { topology.crowd } else { 1 };
        let barriers = seat.process().settings.count_from;
        if let Some(signals) = signals {
            let (own, words) = (signals.address(seat.rank()) as u64, signals_after(barriers));
            // SAFETY: the words fit, and no kernel uses them before the ranks have agreed.
            unsafe { gpu.write_now(own, bytemuck::cast_slice(&words))? };
        }
        let writer = Writer::new(gpu, peers.unwrap_or_default(), crowd, barriers)?;
        let party = topology.party_of[seat.rank()];
        let (flags, capture) = Default::default();
        Ok(Self { party, writer, flags, turn: 0, mutual_turn: 0, windows: 0, control, capture })
    }

    /// Whether the call that it now queues is its first in a graph.
    pub fn opens_graph(&mut self, queue: &Queue) -> bool {
        let Some(capture) = capture_of(queue) else { return false };
        !std::mem::replace(&mut self.capture, Arc::downgrade(&capture)).ptr_eq(&self.capture)
    }
}

/// A leader in a call, whose maker's promises make these `unsafe` blocks sound.
pub(super) struct Lead<'a> {
    pub leader: &'a mut Leader,
    pub topology: &'a Topology,
    pub queue: &'a Queue,
    /// The call is the leader's first in a graph. Stages alternate only within one, so it must pass a
    /// barrier before it writes any.
    pub opens_graph: bool,
}

impl Lead<'_> {
    pub fn party(&self) -> usize {
        self.leader.party
    }

    pub fn speak(&mut self, dialect: Dialect) -> &mut Writer {
        self.leader.writer.dialect = dialect;
        &mut self.leader.writer
    }

    /// For the next transfer, once the flag operations before it have been queued.
    pub fn writer(&mut self) -> Result<&mut Writer> {
        // SAFETY: see the type.
        unsafe { self.leader.flags.submit(self.queue)? };
        Ok(&mut self.leader.writer)
    }

    pub fn launch(&mut self) -> Result<()> {
        // SAFETY: see the type.
        unsafe { self.leader.writer.launch(self.queue) }
    }

    /// Queues all that is still held back.
    pub fn flush(&mut self) -> Result<()> {
        self.launch()?;
        self.writer().map(drop)
    }

    /// A copy by a copy engine. It must not depend on a transfer that has not been launched.
    pub fn copy(&mut self, target: usize, source: usize, bytes: usize) -> Result<()> {
        self.writer()?;
        let (target, source, half) = (target as u64, source as u64, bytes / 2);
        // SAFETY: see the type. The rows lie within the bytes.
        unsafe {
            if self.topology.path != GpuPath::Relay || !(2..SHORT_COPY_BYTES).contains(&bytes) {
                return self.queue.copy(target, source, bytes);
            }
            self.queue.copy_rows((target, half), (source, half), half, 2)?;
            if bytes % 2 == 1 {
                let last_two = bytes as u64 - 2;
                self.queue.copy_rows((target + last_two, 1), (source + last_two, 1), 1, 2)?;
            }
            Ok(())
        }
    }

    /// One or both halves of a barrier on the fused path.
    pub fn meet_in_kernel(&mut self, halves: u64) -> Result<()> {
        // SAFETY: see the type.
        unsafe { self.leader.writer.barrier(self.queue, halves) }
    }

    /// If only `one_worker`, party 0, works between the first barrier and the last, the others need
    /// only hand over at the first and be released at the last.
    pub fn barrier(&mut self, point: Point, one_worker: bool) -> Result<()> {
        match self.topology.path {
            GpuPath::Events if point == Point::Midway => self.launch()?,
            GpuPath::Events => {}
            GpuPath::Fused => self.meet_in_kernel(ARRIVES | WAITS)?,
            GpuPath::Relay | GpuPath::ThroughHost => {
                self.launch()?;
                if !one_worker && !self.topology.replayed {
                    self.await_each_other();
                    return Ok(());
                }
                if !one_worker || point == Point::BeforeWork {
                    self.relay(ARRIVED);
                }
                if !one_worker || point == Point::AfterWork {
                    self.relay(RELEASED);
                }
            }
        }
        Ok(())
    }

    /// A barrier between streams that the last to arrive passes at once. Parties that take turns on a
    /// GPU then need one change of context fewer than if party 0 had to release them.
    ///
    /// A party can be one barrier ahead of another, so its flag keeps the bit of the one before.
    fn await_each_other(&mut self) {
        let Leader { party, flags, mutual_turn: turn, control, .. } = &mut *self.leader;
        let control = control.as_ref().expect("there are several parties");
        let next = (*turn + 1) % 3;
        flags.set(control.flag(*party, false, PRESENT), 0b111 ^ 1 << next);
        for other in (0..self.topology.parties).filter(|other| other != party) {
            flags.wait(control.flag(other, false, PRESENT), 1 << *turn);
        }
        *turn = next;
    }

    /// Half of a barrier between streams: the other parties signal party 0, or it signals them.
    ///
    /// A flag is not set again before its waiter has answered, so two bits in turn are enough. A
    /// graph cannot take turns, so its waiters clear their flags, which are apart from the others.
    fn relay(&mut self, which: usize) {
        let Leader { party, flags, turn, control, .. } = &mut *self.leader;
        let (control, replayed) =
            (control.as_ref().expect("there are several parties"), self.topology.replayed);
        let others = if *party == 0 { 1..self.topology.parties } else { *party..*party + 1 };
        for flag in others.map(|other| control.flag(other, replayed, which)) {
            if (*party == 0) == (which == RELEASED) {
                flags.set(flag, 1 << *turn);
            } else {
                flags.wait(flag, 1 << *turn);
                if replayed {
                    flags.set(flag, 0);
                }
            }
        }
        *turn ^= u32::from(which == RELEASED && !replayed);
    }
}
