//! MPI's reduction operations, and which of them rankwire has with the same meaning.

use std::ffi::c_int;
use std::sync::LazyLock;

use rankwire::Reduction::{self, *};
use rankwire::bindings::{Element, Kind};

use crate::datatype::{Class, Datatype};
use crate::mpi::{self, Handle};

/// With MPICH's numbers. rankwire's located numbers have other layouts and rules than MPI's pairs.
const PREDEFINED: [(&str, c_int, Option<Reduction>); 15] = [
    ("sum", 0x5800_0003, Some(Sum)),
    ("max", 0x5800_0001, Some(Max)),
    ("min", 0x5800_0002, Some(Min)),
    ("prod", 0x5800_0004, Some(Product)),
    ("land", 0x5800_0005, Some(LogicalAnd)),
    ("band", 0x5800_0006, Some(BitAnd)),
    ("lor", 0x5800_0007, Some(LogicalOr)),
    ("bor", 0x5800_0008, Some(BitOr)),
    ("lxor", 0x5800_0009, Some(LogicalXor)),
    ("bxor", 0x5800_000a, Some(BitXor)),
    ("minloc", 0x5800_000b, None),
    ("maxloc", 0x5800_000c, None),
    ("replace", 0x5800_000d, None),
    ("no_op", 0x5800_000e, None),
    ("null", 0x1800_0000, None),
];

/// The place of `MPI_MINLOC`, which `MPI_MAXLOC` follows.
const MINLOC: usize = 10;

static HANDLES: LazyLock<[Handle; PREDEFINED.len()]> = LazyLock::new(|| {
    PREDEFINED.map(|(name, number, _)| mpi::predefined(&format!("op_{name}"), number))
});

pub fn handle_of(reduction: Reduction) -> Handle {
    HANDLES[PREDEFINED.iter().position(|op| op.2 == Some(reduction)).expect("MPI has it")]
}

#[derive(Clone, Copy)]
pub struct Op {
    pub handle: Handle,
    /// Its place among the predefined ones, which is the same on all ranks. None if it is the user's.
    pub number: Option<usize>,
}

impl Op {
    /// None for the null handle.
    #[inline(always)]
    pub fn of(handle: Handle) -> Option<Self> {
        let number = HANDLES.iter().position(|&predefined| predefined == handle);
        (handle != 0 && number != Some(PREDEFINED.len() - 1)).then_some(Self { handle, number })
    }

    /// rankwire's reduction, if the standard defines this one on the type and rankwire has both.
    #[inline(always)]
    pub fn builtin(self, datatype: &Datatype) -> Option<Reduction> {
        use Class::*;
        let (reduction, class) = (PREDEFINED[self.number?].2?, datatype.class);
        let applies = matches!(class, Signed | Unsigned)
            || match reduction {
                Sum => matches!(class, ForeignInteger | Float | Complex),
                Product | Min | Max => matches!(class, ForeignInteger | Float),
                BitAnd | BitOr | BitXor => matches!(class, ForeignInteger | Byte),
                _ => class == Bool,
            };
        (applies && datatype.kind != Kind::Plain).then_some(reduction)
    }

    /// rankwire's element, if this locates an extreme among pairs of that type.
    #[inline(always)]
    pub fn located(self, datatype: &Datatype) -> Option<&Element> {
        datatype
            .located
            .get(self.number?.wrapping_sub(MINLOC))
            .filter(|_| datatype.class == Class::Pair)
    }

    /// Sets `total` to its reduction with `next`, which comes from higher ranks.
    ///
    /// # Safety
    /// The operation must be live, and the operands be laid out as `datatype` is from offset 0. A type's
    /// padding must end at a multiple of 16 bytes, up to which there must be room.
    pub unsafe fn merge(self, datatype: &Datatype, total: &mut [u8], next: &mut [u8]) -> bool {
        let count = (next.len() / datatype.size) as c_int;
        // SAFETY: both operands hold `count` elements, by the caller's promise.
        let status = unsafe {
            mpi::Reduce_local(
                total.as_ptr(),
                next.as_mut_ptr(),
                count,
                datatype.handle,
                self.handle,
            )
        };
        // MPI leaves the result in the right operand.
        total.copy_from_slice(next);
        status == mpi::SUCCESS
    }

    pub fn name(self) -> String {
        let predefined = |number: usize| format!("MPI_{}", PREDEFINED[number].0.to_uppercase());
        self.number.map_or("a user's operation".into(), predefined)
    }
}
