//! A call's fingerprint: what all ranks must agree on, packed into three words.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::element::{Element, Kind};
use crate::{Memory, Reduction};

macro_rules! operations {
    ($($operation:ident $name:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Operation {
            $($operation,)+
        }

        pub(crate) const OPERATION_NAMES: &[&str] = &[$($name,)+];
    };
}

operations! {
    Join "join",
    Alloc "alloc",
    AllocEqual "alloc_equal",
    Grow "grow",
    GrowEqual "grow_equal",
    GpuPath "gpu_path",
    Barrier "barrier",
    Broadcast "broadcast",
    AllReduce "all_reduce",
    Reduce "reduce",
    ReduceScatter "reduce_scatter",
    Scan "scan",
    ExclusiveScan "exclusive_scan",
    AllGather "all_gather",
    Gather "gather",
    Scatter "scatter",
    AllToAll "all_to_all",
    AllGatherVarying "all_gather_varying",
    GatherVarying "gather_varying",
    ScatterVarying "scatter_varying",
    AllToAllVarying "all_to_all_varying",
    Migrate "migrate",
    AllGatherValue "all_gather_value",
    AllToAllValues "all_to_all_values",
    BroadcastValue "broadcast_value",
    FindRoot "search for a broadcast's root",
    BroadcastArrays "broadcast_arrays",
    AllReduceArrays "all_reduce_arrays",
    ExactSum "exact_sum",
    ExactDot "exact_dot",
    Batch "batch",
    Rehearse "plan",
    Split "split",
    Leaders "leaders",
    Quiesce "quiesce",
    Send "send",
    Receive "receive",
    Signals "signals",
    SetP2p "set_p2p",
    SetWithinHost "set_within_host",
    Grid "grid",
    Paths "paths",
    PlanHalo "halo",
    Exchange "exchange",
    StartExchange "start of an exchange",
    FinishExchange "finish of an exchange",
    AddBack "add_back",
    Field "field",
    ShiftedField "shifted field",
    Capture "capture",
    Launch "launch",
    Synchronize "synchronize",
    Shrink "shrink",
    Wait "wait",
    Unknown "a call with bad arguments",
    UnknownAllocation "an allocation with bad arguments",
}

/// What a call's number refers to.
#[derive(Clone, Copy)]
pub(crate) enum Subject {
    Root,
    Buffer,
    Halo,
    Graph,
    Value,
}

const SUBJECT_NAMES: [&str; 5] = ["root", "buffer", "halo", "graph", "value"];

/// Every field but the operation and the subject's number is stored plus one, so that 0 means "does not apply".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub(crate) struct Call {
    action: u64,
    element: u64,
    count: u64,
}

// Where the fields lie in `action`. The operation has the lowest byte.
const REDUCTION: u32 = 8;
const MEMORY: u32 = 16;
const REFUSED: u64 = 1 << 24;
const CAPTURED: u64 = 1 << 25;
const CUSTOM: u64 = 1 << 26;
const HAS_PARTS: u64 = 1 << 27;
const NOUN: u32 = 28;
const SUBJECT: u32 = 32;
// `element` holds a kind, a name's hash, a size, and this.
const ARRAYS: u32 = 56;

impl Call {
    #[inline]
    pub fn new(operation: Operation) -> Self {
        Self { action: operation as u64, element: 0, count: 0 }
    }

    #[inline]
    fn with(self, bits: u64) -> Self {
        Self { action: self.action | bits, ..self }
    }

    #[inline]
    pub fn of(self, element: Element) -> Self {
        let Element { kind, size, name_hash, .. } = element;
        Self {
            element: u64::from(size as u32) << 24 | u64::from(name_hash) << 8 | (kind as u64 + 1),
            ..self
        }
    }

    #[inline]
    pub fn count(self, count: usize) -> Self {
        Self { count: (count as u64).saturating_add(1), ..self }
    }

    /// None is a reduction of the user's own.
    #[inline]
    pub fn reduction(self, reduction: Option<Reduction>) -> Self {
        self.with(reduction.map_or(CUSTOM, |reduction| (reduction as u64 + 1) << REDUCTION))
    }

    /// How many arrays each rank passes, at most 255.
    pub fn arrays(self, arrays: usize) -> Self {
        Self { element: self.element | (arrays as u64) << ARRAYS, ..self }
    }

    /// Stands for several calls, which go in `parts` of the round.
    pub fn batch(operation: Operation, calls: impl ExactSizeIterator<Item = Self>) -> Self {
        let count = calls.len() as u64;
        let mix = |hash: u64, word: u64| {
            let product = u128::from(hash ^ word) * 0x9e37_79b9_7f4a_7c15;
            product as u64 ^ (product >> 64) as u64
        };
        let digest =
            calls.flat_map(|call| [call.action, call.element, call.count]).fold(!count, mix);
        Self { action: operation as u64 | HAS_PARTS, element: digest, count }
    }

    /// How many calls this one stands for, if it is a batch.
    pub fn parts(self) -> Option<usize> {
        (self.action & HAS_PARTS != 0).then_some(self.count as usize)
    }

    #[inline]
    pub fn memory(self, memory: Memory) -> Self {
        self.with((memory as u64 + 1) << MEMORY)
    }

    #[inline]
    pub fn about(self, subject: Subject, number: u64) -> Self {
        self.with((subject as u64 + 1) << NOUN | number << SUBJECT)
    }

    #[inline]
    pub fn root(self, root: usize) -> Self {
        self.about(Subject::Root, root as u64)
    }

    pub fn buffer(self, number: u64) -> Self {
        self.about(Subject::Buffer, number)
    }

    #[inline]
    pub fn captured(self, captured: bool) -> Self {
        self.with(if captured { CAPTURED } else { 0 })
    }

    #[inline]
    pub fn is_captured(self) -> bool {
        self.action & CAPTURED != 0
    }

    /// The count, which it must have.
    pub fn elements(self) -> usize {
        self.count as usize - 1
    }

    /// Of a message.
    pub fn bytes(self) -> usize {
        self.elements() * (self.element >> 24) as u32 as usize
    }

    /// Marks a call that its rank cannot go through with.
    pub fn refused(self) -> Self {
        self.with(REFUSED)
    }

    pub fn is_refused(self) -> bool {
        self.action & REFUSED != 0
    }

    /// Its place among the `OPERATION_NAMES`, unless it is garbled.
    pub fn operation(self) -> usize {
        usize::from(self.action as u8)
    }

    fn is_among(self, operations: &[Operation]) -> bool {
        operations.iter().any(|&operation| operation as usize == self.operation())
    }

    /// A binding's refusal stands for any operation, but ranks must go on counting allocations alike.
    pub fn same_operation(self, other: Self) -> bool {
        use Operation::*;
        let allocating = [Alloc, AllocEqual, Grow, GrowEqual, Migrate, UnknownAllocation];
        self.operation() == other.operation()
            || [self, other].iter().any(|call| call.is_among(&[Unknown, UnknownAllocation]))
                && self.is_among(&allocating) == other.is_among(&allocating)
    }

    /// Whether the calls differ in a way that no check between hosts finds: halos meet only neighbours.
    pub fn excludes(self, other: Self) -> bool {
        let exchanges = [Operation::Exchange, Operation::StartExchange, Operation::AddBack];
        self != other && (self.is_among(&exchanges) || other.is_among(&exchanges))
    }

    /// Two differing calls, or the first that differ among the `parts` of two batches.
    pub fn describe(calls: [Self; 2], parts: [&[Self]; 2]) -> [String; 2] {
        match parts[0].iter().zip(parts[1]).position(|(one, other)| one != other) {
            Some(index) => [0, 1]
                .map(|side| format!("{} as call {index} of {}", parts[side][index], calls[side])),
            None => calls.map(|call| call.to_string()),
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn pick<T>(choices: &[T], word: u64) -> Option<&T> {
            choices.get(usize::from(word as u8).checked_sub(1)?)
        }
        let mut parts = Vec::new();
        if let Some(&kind) = pick(Kind::ALL, self.element).filter(|_| self.parts().is_none()) {
            let size = (self.element >> 24) as u32 as usize;
            if self.element >> ARRAYS != 0 {
                parts.push(format!("{} arrays", self.element >> ARRAYS));
            }
            let name_hash = (self.element >> 8) as u16;
            let element = Element { kind, size, name_hash, scalar: kind };
            parts.push(match self.count.checked_sub(1) {
                Some(count) => format!("{count} x {element}"),
                None => element.to_string(),
            });
        }
        if let Some(reduction) = pick(Reduction::ALL, self.action >> REDUCTION) {
            parts.push(format!("{reduction:?}"));
        }
        if self.action & CUSTOM != 0 {
            parts.push("a custom reduction".into());
        }
        if let Some(count) = self.parts() {
            parts.push(format!("{count} calls"));
        }
        if let Some(noun) = pick(&SUBJECT_NAMES, self.action >> NOUN & 15) {
            parts.push(format!("{noun} {}", self.action >> SUBJECT));
        }
        if let Some(memory) = pick(&[Memory::Host, Memory::Gpu], self.action >> MEMORY) {
            parts.push(format!("on {memory}"));
        }
        if self.is_captured() {
            parts.push("captured".into());
        }
        let name = OPERATION_NAMES.get(self.operation()).unwrap_or(&"unknown");
        write!(f, "{name}({})", parts.join(", "))
    }
}
