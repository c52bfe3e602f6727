//! Lets all ranks of a call agree on who runs it.
//!
//! A rank that can *tries* the call as it sees it. If all see the same call, that is its one round.
//! Otherwise rankwire refuses it before anything is written, and the ranks *compare* their calls by
//! MPI's rules. They then run it in a memory that suits all, or all pass it on, or all report a mismatch.

use std::ffi::c_int;
use std::hash::{BuildHasher, Hash};

use bytemuck::{Pod, Zeroable};
use rankwire::{Group, Result, Stream};
use rustc_hash::FxBuildHasher;

use crate::call::{Call, Operation};
use crate::communicator::{self, Member};
use crate::forms::Failure;
use crate::mpi::{self, Handle};
use crate::side::Side;
use crate::transfer::Transfer;
use crate::{mismatch, session, stats};

enum Route {
    Handled,
    PassedOn,
    Mismatched(String),
}

/// The call's status, or None if the real MPI is to run it.
///
/// # Safety
/// The program must have kept MPI's rules for the call that `describe` completes.
#[inline(always)]
pub unsafe fn dispatch<'a>(
    operation: Operation,
    comm: Handle,
    describe: impl Fn(Call<'a>) -> Option<Call<'a>>,
) -> Option<c_int> {
    // SAFETY: the caller vouches for the call, and MPI allows a communicator one collective at a time.
    let status = match unsafe { communicator::member_of(comm) } {
        Some(member) => {
            let blank = Call::new(operation, member.group.rank(), member.group.size());
            // SAFETY: as above.
            unsafe {
                match try_plain(describe(blank), comm, member) {
                    Some(true) => Some(mpi::SUCCESS),
                    // Describing it again keeps the first description in registers.
                    tried => {
                        describe(blank).and_then(|call| finish(call, comm, member, tried.is_some()))
                    }
                }
            }
        }
        None => None,
    };
    stats::count(operation, status.is_some());
    status
}

/// Whether the try succeeded. None if the call is not plain, and has not been tried.
///
/// # Safety
/// As for `dispatch`.
#[inline(always)]
unsafe fn try_plain(call: Option<Call>, comm: Handle, member: &mut Member) -> Option<bool> {
    let call = call?;
    if call.operation == Operation::Barrier {
        return Some(member.group.barrier(Stream::NONE).is_ok());
    }
    // SAFETY: the caller's promise is the same.
    Some(unsafe { Transfer::new(call, comm, member).run_plain(member) }?.is_ok())
}

/// # Safety
/// As for `dispatch`.
#[inline(never)]
unsafe fn finish(call: Call, comm: Handle, member: &mut Member, was_tried: bool) -> Option<c_int> {
    // SAFETY: the caller's promise is the same.
    let problem = match unsafe { settle(call, comm, member, was_tried) } {
        Ok(Route::Handled) => return Some(mpi::SUCCESS),
        Ok(Route::PassedOn) => return None,
        Ok(Route::Mismatched(problem)) => problem,
        Err(error) => {
            member.has_failed = true;
            format!("MPI_{:?} failed: {error}", call.operation)
        }
    };
    // SAFETY: MPI is running, as the communicator has a member.
    Some(unsafe { session::raise(comm, &problem) })
}

/// What each rank adds to a comparison. The balances add up to 0 if the calls match.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Ballot {
    /// Of all but the types.
    shape_balance: u64,
    type_balance: u64,
    objections: u64,
}

const IMPOSSIBLE: u64 = 1;
const ON_HOST: u64 = 2;
const UNTYPED: u64 = 4;

/// Sums of the results must not cancel, so every bit is stirred into all.
fn digest(value: impl Hash) -> u64 {
    let stir = |word: u64| (word ^ word >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    stir(stir(FxBuildHasher.hash_one(value)))
}

impl Ballot {
    fn new(call: &Call, transfer: Option<&Transfer>) -> Self {
        let mut ballot = Self::zeroed();
        let Call { rank, ranks, .. } = *call;
        // What all ranks must have alike counts once for each, and rank 0 takes that back.
        let share = if rank == 0 { 1 - ranks as i64 } else { 1 };
        ballot.shape_balance = digest(mismatch::heading(call)).wrapping_mul(share as u64);
        let mut add = |label: [usize; 2], side: Option<Side>, peer, weight: i64| {
            let Some(side) = side else { return };
            let (bytes, signature) = mismatch::contents(&side, peer);
            let term = |digest: u64| digest.wrapping_mul(weight as u64);
            ballot = ballot.plus(Self {
                shape_balance: term(digest((label, bytes))),
                type_balance: term(digest((label, signature))),
                objections: if signature.is_none() { UNTYPED } else { 0 },
            });
        };
        let peers = if call.varies() { 0..ranks } else { rank..rank + 1 };
        for peer in peers {
            add([rank, peer], call.send.filter(|_| call.links(rank, peer)), peer, 1);
            add([peer, rank], call.receive.filter(|_| call.links(peer, rank)), peer, -1);
        }
        if !call.varies() {
            add([ranks; 2], call.send.or(call.receive), rank, share);
        }
        let objections =
            transfer.map_or(0, |transfer| match (transfer.is_possible(), transfer.gpu) {
                (false, _) => IMPOSSIBLE,
                (true, None) => ON_HOST,
                (true, Some(_)) => 0,
            });
        Self { objections: ballot.objections | objections, ..ballot }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            shape_balance: self.shape_balance.wrapping_add(other.shape_balance),
            type_balance: self.type_balance.wrapping_add(other.type_balance),
            objections: self.objections | other.objections,
        }
    }

    fn tally(self, group: &mut Group) -> Result<Self> {
        let mut total = [self];
        group.all_reduce(&mut total, &Self::plus, Stream::NONE).map(|()| total[0])
    }
}

/// # Safety
/// As for `dispatch`.
unsafe fn settle(call: Call, comm: Handle, member: &mut Member, was_tried: bool) -> Result<Route> {
    let transfer =
        (call.operation != Operation::Barrier).then(|| Transfer::new(call, comm, member));
    if let Some(transfer) = &transfer
        && !was_tried
        && transfer.is_possible()
        && transfer.is_self_evident()
    {
        // SAFETY: it is both, and the caller vouches for the rest.
        match unsafe { transfer.run(member) } {
            Ok(()) => return Ok(Route::Handled),
            Err(Failure::Unfinished(error)) => return Err(*error),
            Err(_) => {}
        }
    }
    let (own, group) = (Ballot::new(&call, transfer.as_ref()), &mut member.group);
    // The first tally is refused if it meets another rank's try.
    let total = own.tally(group).or_else(|_| own.tally(group))?;
    if total.shape_balance != 0 || total.type_balance != 0 && total.objections & UNTYPED == 0 {
        return mismatch::explain(&call, group).map(Route::Mismatched);
    }
    let Some(mut transfer) = transfer.filter(|_| total.objections & IMPOSSIBLE == 0) else {
        return Ok(Route::PassedOn);
    };
    transfer.is_bytewise = true;
    transfer.gpu = transfer.gpu.filter(|_| total.objections & ON_HOST == 0);
    // SAFETY: the calls have been compared, and the caller vouches for the rest.
    match unsafe { transfer.run(member) } {
        Ok(()) => return Ok(Route::Handled),
        Err(Failure::Unfinished(error)) => return Err(*error),
        Err(Failure::Unprepared(error)) => drop(member.group.refuse(*error)),
        Err(Failure::Refused) => {}
    }
    // MPI may do what rankwire could not, such as get by with less GPU memory.
    member.group.barrier(Stream::NONE).map(|()| Route::PassedOn)
}
