//! The collectives that have a [`rankwire_collective`], run at once.

use std::ptr::{null, null_mut};

use rankwire::Result;

use crate::argument::given;
use crate::array::rankwire_array;
use crate::description::*;
use crate::group::{rankwire_group, together};
use crate::handle::exclusive;
use crate::status::{guarded, rankwire_status};
use crate::stream::{open_stream, rankwire_stream};

#[inline(always)]
fn between(
    operation: rankwire_operation,
    input: rankwire_array,
    output: rankwire_array,
) -> rankwire_collective {
    rankwire_collective {
        operation,
        input,
        output,
        reduction: RANKWIRE_SUM,
        root: 0,
        send_counts: null(),
        receive_counts: null(),
        merge: None,
        context: null_mut(),
    }
}

#[inline(always)]
fn in_place(operation: rankwire_operation, data: rankwire_array) -> rankwire_collective {
    between(operation, rankwire_array::ABSENT, data)
}

/// Each function has its own copy, within its own `guarded`, which folds
/// down to what its operation needs. They pass on only counts that C has vouched for.
#[inline(always)]
fn run(
    group: *mut rankwire_group,
    collective: rankwire_collective,
    stream: *const rankwire_stream,
) -> Result<()> {
    let (group, mut holds) = (&mut *exclusive("group", group)?, [None, None]);
    let stream = open_stream(stream).map_err(|error| group.refuse(error))?;
    // SAFETY: C vouches for the counts, and the holds last for the call.
    match unsafe { collective.read(group, &mut holds) } {
        Ok(mut arguments) => {
            let own = collective.own_reduction(&arguments);
            group.run(arguments.collective(own.as_deref()), &stream)
        }
        Err(error) => Err(group.refuse(*error)),
    }
}

/// Runs any collective. This is the way to pass a reduction of your own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_run(
    group: *mut rankwire_group,
    collective: Option<&rankwire_collective>,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| match given("collective", collective) {
        Ok(collective) => run(group, *collective, stream),
        Err(error) => Err(exclusive("group", group)?.refuse(error)),
    })
}

/// With no GPU stream, returns once all ranks have called it. With one, holds back the stream's
/// later work until all ranks' streams have done their earlier work.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_barrier(
    group: *mut rankwire_group,
    stream: *const rankwire_stream,
) -> rankwire_status {
    together(group, |_| open_stream(stream), |group, stream| group.barrier(&stream))
}

/// Copies the root's `data` to every other rank's.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_broadcast(
    group: *mut rankwire_group,
    data: rankwire_array,
    root: usize,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let call = in_place(RANKWIRE_BROADCAST, data);
        run(group, rankwire_collective { root, ..call }, stream)
    })
}

/// Replaces each element of `data` by its reduction over all ranks.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_all_reduce(
    group: *mut rankwire_group,
    data: rankwire_array,
    reduction: rankwire_reduction,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let call = in_place(RANKWIRE_ALL_REDUCE, data);
        run(group, rankwire_collective { reduction, ..call }, stream)
    })
}

/// As `rankwire_all_reduce`, from `input` to an `output` of the same length.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_all_reduce_into(
    group: *mut rankwire_group,
    input: rankwire_array,
    output: rankwire_array,
    reduction: rankwire_reduction,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let call = between(RANKWIRE_ALL_REDUCE, input, output);
        run(group, rankwire_collective { reduction, ..call }, stream)
    })
}

/// As `rankwire_all_reduce`, but only the root's `data` changes.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_reduce(
    group: *mut rankwire_group,
    data: rankwire_array,
    reduction: rankwire_reduction,
    root: usize,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let call = in_place(RANKWIRE_REDUCE, data);
        run(group, rankwire_collective { reduction, root, ..call }, stream)
    })
}

/// As `rankwire_all_reduce_into`, but only the root's `output` is written. An array that a rank has
/// no use for, here or in any other collective, may be empty.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_reduce_into(
    group: *mut rankwire_group,
    input: rankwire_array,
    output: rankwire_array,
    reduction: rankwire_reduction,
    root: usize,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let call = between(RANKWIRE_REDUCE, input, output);
        run(group, rankwire_collective { reduction, root, ..call }, stream)
    })
}

/// Reduces `input`, which holds an output-sized block for each rank, and gives rank r block r.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_reduce_scatter(
    group: *mut rankwire_group,
    input: rankwire_array,
    output: rankwire_array,
    reduction: rankwire_reduction,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let call = between(RANKWIRE_REDUCE_SCATTER, input, output);
        run(group, rankwire_collective { reduction, ..call }, stream)
    })
}

/// Gives rank r the reduction of the inputs of ranks 0 to r.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_scan(
    group: *mut rankwire_group,
    input: rankwire_array,
    output: rankwire_array,
    reduction: rankwire_reduction,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let call = between(RANKWIRE_SCAN, input, output);
        run(group, rankwire_collective { reduction, ..call }, stream)
    })
}

/// Gives each rank the reduction of the inputs of those before it. Rank 0's output is unchanged.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_exclusive_scan(
    group: *mut rankwire_group,
    input: rankwire_array,
    output: rankwire_array,
    reduction: rankwire_reduction,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let call = between(RANKWIRE_EXCLUSIVE_SCAN, input, output);
        run(group, rankwire_collective { reduction, ..call }, stream)
    })
}

/// Lays all ranks' inputs end to end in every `output`.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_all_gather(
    group: *mut rankwire_group,
    input: rankwire_array,
    output: rankwire_array,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| run(group, between(RANKWIRE_ALL_GATHER, input, output), stream))
}

/// Lays all ranks' inputs end to end in the root's `output`.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_gather(
    group: *mut rankwire_group,
    input: rankwire_array,
    output: rankwire_array,
    root: usize,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let call = between(RANKWIRE_GATHER, input, output);
        run(group, rankwire_collective { root, ..call }, stream)
    })
}

/// Gives rank r the output-sized block number r of the root's `input`.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_scatter(
    group: *mut rankwire_group,
    input: rankwire_array,
    output: rankwire_array,
    root: usize,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let call = between(RANKWIRE_SCATTER, input, output);
        run(group, rankwire_collective { root, ..call }, stream)
    })
}

/// Block b of rank a's `input` becomes block a of rank b's `output`.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_all_to_all(
    group: *mut rankwire_group,
    input: rankwire_array,
    output: rankwire_array,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| run(group, between(RANKWIRE_ALL_TO_ALL, input, output), stream))
}

/// As `rankwire_all_gather`, where rank r's input has `counts[r]` elements. `output` may be longer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_all_gather_varying(
    group: *mut rankwire_group,
    input: rankwire_array,
    output: rankwire_array,
    counts: *const usize,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let call = between(RANKWIRE_ALL_GATHER_VARYING, input, output);
        run(group, rankwire_collective { receive_counts: counts, ..call }, stream)
    })
}

/// As `rankwire_gather`, where rank r's input has `counts[r]` elements. `output` may be longer.
/// Only the root needs the counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_gather_varying(
    group: *mut rankwire_group,
    input: rankwire_array,
    output: rankwire_array,
    counts: *const usize,
    root: usize,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let call = between(RANKWIRE_GATHER_VARYING, input, output);
        run(group, rankwire_collective { receive_counts: counts, root, ..call }, stream)
    })
}

/// As `rankwire_scatter`, where rank r's output has `counts[r]` elements. `input` may be longer.
/// Only the root needs the counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_scatter_varying(
    group: *mut rankwire_group,
    input: rankwire_array,
    counts: *const usize,
    output: rankwire_array,
    root: usize,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let call = between(RANKWIRE_SCATTER_VARYING, input, output);
        run(group, rankwire_collective { send_counts: counts, root, ..call }, stream)
    })
}

/// As `rankwire_all_to_all`, with blocks of these lengths, end to end. The arrays may be longer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_all_to_all_varying(
    group: *mut rankwire_group,
    input: rankwire_array,
    send_counts: *const usize,
    output: rankwire_array,
    receive_counts: *const usize,
    stream: *const rankwire_stream,
) -> rankwire_status {
    guarded(|| {
        let call = between(RANKWIRE_ALL_TO_ALL_VARYING, input, output);
        run(group, rankwire_collective { send_counts, receive_counts, ..call }, stream)
    })
}
