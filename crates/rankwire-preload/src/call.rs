//! What a collective's arguments mean on one rank. Those that MPI ignores there are never read.
//!
//! Each function gives None for arguments that MPI refuses. The call then goes straight to MPI, which
//! reports them in its own way.

use std::ffi::c_int;

use crate::mpi::{Handle, IN_PLACE};
use crate::reduction::Op;
use crate::side::{Blocks, List, Side};

macro_rules! operations {
    ($($operation:ident),+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Hash)]
        #[expect(non_camel_case_types, reason = "they are printed as MPI's names")]
        pub enum Operation {
            $($operation),+
        }

        pub const OPERATIONS: &[Operation] = &[$(Operation::$operation),+];
    };
}

operations!(
    Barrier,
    Bcast,
    Reduce,
    Allreduce,
    Reduce_scatter,
    Reduce_scatter_block,
    Gather,
    Gatherv,
    Allgather,
    Allgatherv,
    Scatter,
    Scatterv,
    Alltoall,
    Alltoallv
);

use Operation::*;

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub operation: Operation,
    pub rank: usize,
    pub ranks: usize,
    pub root: Option<usize>,
    pub op: Option<Op>,
    pub send: Option<Side<'a>>,
    pub receive: Option<Side<'a>>,
    /// One side is a part of the other.
    pub in_place: bool,
}

/// A buffer argument: its address, its blocks unless MPI would refuse them, and its type.
pub struct Argument<F>(pub *mut u8, pub F, pub Handle);

/// Reads the blocks of an argument, for a number of ranks.
pub trait Counts<'a>: FnOnce(usize) -> Option<Blocks<'a>> + Copy {}
impl<'a, F: FnOnce(usize) -> Option<Blocks<'a>> + Copy> Counts<'a> for F {}

/// `int`, or `MPI_Count` and `MPI_Aint` in the forms for large counts.
pub trait Number: Copy + TryInto<usize> + 'static {
    fn list(numbers: &[Self]) -> List<'_>;
}

impl Number for c_int {
    fn list(numbers: &[Self]) -> List<'_> {
        List::Narrow(numbers)
    }
}

impl Number for isize {
    fn list(numbers: &[Self]) -> List<'_> {
        List::Wide(numbers)
    }
}

#[inline(always)]
pub fn one<'a>(count: impl Number) -> impl Counts<'a> {
    move |_| count.try_into().ok().map(Blocks::One)
}

#[inline(always)]
pub fn each<'a>(count: impl Number) -> impl Counts<'a> {
    move |_| count.try_into().ok().map(Blocks::Each)
}

/// # Safety
/// If the result is called, each list must be null or have an entry for each rank, throughout `'a`.
#[inline(always)]
pub unsafe fn listed<'a, N: Number>(
    counts: *const N,
    displacements: Option<*const N>,
) -> impl Counts<'a> {
    move |ranks| {
        let read = |list: *const N| {
            // SAFETY: the caller vouches for the lists.
            (!list.is_null()).then(|| unsafe { std::slice::from_raw_parts(list, ranks) })
        };
        let counts =
            read(counts).filter(|counts| counts.iter().all(|&count| count.try_into().is_ok()))?;
        let displacements = displacements.map_or(Some(None), |list| read(list).map(Some))?;
        Some(Blocks::Listed(N::list(counts), displacements.map(N::list)))
    }
}

/// Every unsafe method needs MPI to be running, and the handles that count on this rank to be null or live.
impl<'a> Call<'a> {
    #[inline(always)]
    pub fn new(operation: Operation, rank: usize, ranks: usize) -> Self {
        Self {
            operation,
            rank,
            ranks,
            root: None,
            op: None,
            send: None,
            receive: None,
            in_place: false,
        }
    }

    #[inline(always)]
    pub fn rooted(self, root: c_int) -> Option<Self> {
        Some(Self { root: Some(root.try_into().ok().filter(|&root| root < self.ranks)?), ..self })
    }

    /// Whether this rank does what only a root does. All do if there is none.
    #[inline(always)]
    fn leads(&self) -> bool {
        self.root.is_none_or(|root| root == self.rank)
    }

    #[inline(always)]
    unsafe fn side(
        &self,
        Argument(base, counts, datatype): Argument<impl Counts<'a>>,
    ) -> Option<Side<'a>> {
        // SAFETY: the caller vouches for the handle.
        unsafe { Side::new(base, counts(self.ranks)?, datatype, self.ranks) }
    }

    #[inline(always)]
    pub unsafe fn broadcast(self, data: Argument<impl Counts<'a>>) -> Option<Self> {
        // SAFETY: the caller vouches for the handle.
        let side = Some(unsafe { self.side(data)? });
        Some(if self.leads() {
            Self { send: side, ..self }
        } else {
            Self { receive: side, ..self }
        })
    }

    /// With `Each` or `Listed` counts, it is a reduce-scatter.
    #[inline(always)]
    pub unsafe fn reduce(
        self,
        Argument(send, counts, datatype): Argument<impl Counts<'a>>,
        receive: *mut u8,
        op: Handle,
    ) -> Option<Self> {
        let in_place = send == IN_PLACE && self.leads();
        // SAFETY: the caller vouches for the handle.
        let mut send = unsafe {
            self.side(Argument(if in_place { receive } else { send }, counts, datatype))?
        };
        let count = send.count(self.rank);
        if matches!(send.blocks, Blocks::Listed(..))
            && (0..self.ranks).all(|rank| send.count(rank) == count)
        {
            send.blocks = Blocks::Each(count);
        }
        if self.leads() && receive == IN_PLACE && count > 0 {
            return None;
        }
        let receive =
            self.leads().then_some(Side { base: receive, blocks: Blocks::One(count), ..send });
        Some(Self { op: Some(Op::of(op)?), send: Some(send), receive, in_place, ..self })
    }

    /// `own` is this rank's block, and `all` has every rank's on a rank that leads.
    #[inline(always)]
    pub unsafe fn gather(
        self,
        own: Argument<impl Counts<'a>>,
        all: Argument<impl Counts<'a>>,
    ) -> Option<Self> {
        // SAFETY: the caller vouches for the handles.
        unsafe {
            let all = if self.leads() { Some(self.side(all)?) } else { None };
            let kept = all.filter(|_| own.0 == IN_PLACE).map(|all| all.block(self.rank));
            let own = if kept.is_some() { kept } else { Some(self.side(own)?) };
            Some(Self { send: own, receive: all, in_place: kept.is_some(), ..self })
        }
    }

    #[inline(always)]
    pub unsafe fn scatter(
        self,
        all: Argument<impl Counts<'a>>,
        own: Argument<impl Counts<'a>>,
    ) -> Option<Self> {
        // SAFETY: the caller's promise is the same.
        let gather = unsafe { self.gather(own, all)? };
        Some(Self { send: gather.receive, receive: gather.send, ..gather })
    }

    #[inline(always)]
    pub unsafe fn all_to_all(
        self,
        send: Argument<impl Counts<'a>>,
        receive: Argument<impl Counts<'a>>,
    ) -> Option<Self> {
        let in_place = send.0 == IN_PLACE;
        // SAFETY: the caller vouches for the handles.
        unsafe {
            let receive = self.side(receive)?;
            let send = if in_place { receive } else { self.side(send)? };
            Some(Self { send: Some(send), receive: Some(receive), in_place, ..self })
        }
    }

    /// A reduce-scatter whose blocks differ in length, which rankwire does not have.
    #[inline(always)]
    pub fn is_uneven_reduction(&self) -> bool {
        self.operation == Reduce_scatter
            && matches!(self.send, Some(Side { blocks: Blocks::Listed(..), .. }))
    }

    /// Whether blocks may differ in length. All ranks say the same.
    pub fn varies(&self) -> bool {
        matches!(self.operation, Reduce_scatter | Gatherv | Allgatherv | Scatterv | Alltoallv)
    }

    /// Whether a block goes from one of these ranks to the other.
    pub fn links(&self, from: usize, to: usize) -> bool {
        match self.operation {
            Barrier => false,
            Bcast => self.root == Some(from) && from != to,
            Scatter | Scatterv => self.root == Some(from),
            _ => self.root.is_none_or(|root| root == to),
        }
    }
}
