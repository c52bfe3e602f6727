//! The functions that take the place of MPI's.
//!
//! Each is exported under its profiling name too, which is what Open MPI's Fortran bindings call.

use std::ffi::c_int;

use crate::call::{Argument, Call, Operation, each, listed, one};
use crate::communicator::while_freeing;
use crate::mpi::{Handle, real};
use crate::{route, session};

/// Exports `$name$suffix`, whose `$body` may call `real`. Its profiling twin does the same if `$twin`.
macro_rules! export {
    ($name:ident $suffix:literal ($($argument:ident: $type:ty),*), $twin:expr, $real:ident => $body:expr) => {
        const _: () = {
            real!($real = concat!("MPI_", stringify!($name), $suffix), ($($argument: $type),*));

            #[inline(never)]
            #[unsafe(export_name = concat!("MPI_", stringify!($name), $suffix))]
            unsafe extern "C-unwind" fn own($($argument: $type),*) -> c_int {
                // SAFETY: the program keeps MPI's rules for this function.
                unsafe { $body }
            }

            #[unsafe(export_name = concat!("PMPI_", stringify!($name), $suffix))]
            unsafe extern "C-unwind" fn twin($($argument: $type),*) -> c_int {
                // SAFETY: as above.
                unsafe { if $twin { own($($argument),*) } else { $real($($argument),*) } }
            }
        };
    };
}

export!(Init "" (count: usize, words: usize), true, real => session::start(real(count, words)));
export!(Init_thread "" (count: usize, words: usize, asked: c_int, granted: usize), true,
    real => session::start(real(count, words, asked, granted)));
export!(Finalize "" (), true, real => {
    session::end();
    real()
});
export!(Comm_free "" (comm: *mut Handle), true,
    real => while_freeing(comm.as_ref().map_or(0, |&comm| comm), || real(comm)));
export!(Comm_disconnect "" (comm: *mut Handle), true,
    real => while_freeing(comm.as_ref().map_or(0, |&comm| comm), || real(comm)));

/// `$describe` completes the `$call`. The communicator is the last argument.
macro_rules! collectives {
    ($suffix:literal, $call:ident; $($name:ident($($argument:ident: $type:ty),*) => $describe:expr;)+) => {$(
        export!($name $suffix ($($argument: $type,)* comm: Handle), session::has_fortran(), real => {
            route::dispatch(Operation::$name, comm, #[inline(always)] move |$call: Call| $describe)
                .unwrap_or_else(move || real($($argument,)* comm))
        });
    )+};
}

collectives! { "", call; Barrier() => Some(call); }

macro_rules! with_counts {
    ($suffix:literal, $n:ty) => {
        collectives! { $suffix, call;
            Bcast(data: *mut u8, count: $n, datatype: Handle, root: c_int) =>
                call.rooted(root)?.broadcast(Argument(data, one(count), datatype));
            Reduce(send: *mut u8, receive: *mut u8, count: $n, datatype: Handle, op: Handle, root: c_int) =>
                call.rooted(root)?.reduce(Argument(send, one(count), datatype), receive, op);
            Allreduce(send: *mut u8, receive: *mut u8, count: $n, datatype: Handle, op: Handle) =>
                call.reduce(Argument(send, one(count), datatype), receive, op);
            Reduce_scatter(send: *mut u8, receive: *mut u8, counts: *const $n, datatype: Handle, op: Handle) =>
                call.reduce(Argument(send, listed(counts, None), datatype), receive, op);
            Reduce_scatter_block(send: *mut u8, receive: *mut u8, count: $n, datatype: Handle, op: Handle) =>
                call.reduce(Argument(send, each(count), datatype), receive, op);
            Gather(own: *mut u8, own_count: $n, own_type: Handle, all: *mut u8, count: $n, datatype: Handle, root: c_int) =>
                call.rooted(root)?.gather(Argument(own, one(own_count), own_type), Argument(all, each(count), datatype));
            Gatherv(own: *mut u8, own_count: $n, own_type: Handle, all: *mut u8, counts: *const $n, starts: *const $n, datatype: Handle, root: c_int) =>
                call.rooted(root)?.gather(Argument(own, one(own_count), own_type), Argument(all, listed(counts, Some(starts)), datatype));
            Allgather(own: *mut u8, own_count: $n, own_type: Handle, all: *mut u8, count: $n, datatype: Handle) =>
                call.gather(Argument(own, one(own_count), own_type), Argument(all, each(count), datatype));
            Allgatherv(own: *mut u8, own_count: $n, own_type: Handle, all: *mut u8, counts: *const $n, starts: *const $n, datatype: Handle) =>
                call.gather(Argument(own, one(own_count), own_type), Argument(all, listed(counts, Some(starts)), datatype));
            Scatter(all: *mut u8, count: $n, datatype: Handle, own: *mut u8, own_count: $n, own_type: Handle, root: c_int) =>
                call.rooted(root)?.scatter(Argument(all, each(count), datatype), Argument(own, one(own_count), own_type));
            Scatterv(all: *mut u8, counts: *const $n, starts: *const $n, datatype: Handle, own: *mut u8, own_count: $n, own_type: Handle, root: c_int) =>
                call.rooted(root)?.scatter(Argument(all, listed(counts, Some(starts)), datatype), Argument(own, one(own_count), own_type));
            Alltoall(send: *mut u8, send_count: $n, send_type: Handle, receive: *mut u8, count: $n, datatype: Handle) =>
                call.all_to_all(Argument(send, each(send_count), send_type), Argument(receive, each(count), datatype));
            Alltoallv(send: *mut u8, send_counts: *const $n, send_starts: *const $n, send_type: Handle, receive: *mut u8, counts: *const $n, starts: *const $n, datatype: Handle) =>
                call.all_to_all(Argument(send, listed(send_counts, Some(send_starts)), send_type), Argument(receive, listed(counts, Some(starts)), datatype));
        }
    };
}

with_counts!("", c_int);
#[cfg(large_counts)]
with_counts!("_c", isize);
