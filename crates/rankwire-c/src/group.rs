//! Groups: what they say of themselves, their settings, and making others from them.

use std::time::Duration;

use rankwire::{Gpu, Group, Result};

use crate::argument::{choice, given, invalid, list, write_list};
use crate::handle::{exclusive, kind, vacancy};
use crate::status::{guarded, rankwire_status};

/// An ordered set of ranks that call collectives together, as one of them sees it. Any thread can
/// use it, but only one at a time.
pub enum rankwire_group {}
kind!(rankwire_group, group, Group);

/// No rank or colour, or for a probe any rank.
pub const RANKWIRE_NONE: usize = u64::MAX as usize;

/// Some of a group's ranks.
pub type rankwire_scope = u32;
/// Those on this rank's host.
pub const RANKWIRE_THIS_HOST: rankwire_scope = 0;
/// Those that use this rank's GPU.
pub const RANKWIRE_THIS_GPU: rankwire_scope = 1;
/// This rank alone.
pub const RANKWIRE_ALONE: rankwire_scope = 2;
/// The first rank on each GPU, as from `rankwire_leaders`.
pub const RANKWIRE_GPU_LEADERS: rankwire_scope = 3;

pub(crate) fn unless_none(number: usize) -> Option<usize> {
    (number != RANKWIRE_NONE).then_some(number)
}

/// A collective. If this rank's arguments cannot be `read`, the others are told, and do not wait.
#[inline(always)]
pub(crate) fn together<A>(
    group: *mut rankwire_group,
    read: impl FnOnce(&Group) -> Result<A>,
    call: impl FnOnce(&mut Group, A) -> Result<()>,
) -> rankwire_status {
    together_as(Group::refuse, group, read, call)
}

/// As `together`, for calls that have their own way to `refuse`.
#[inline(always)]
pub(crate) fn together_as<A>(
    refuse: fn(&mut Group, rankwire::Error) -> rankwire::Error,
    group: *mut rankwire_group,
    read: impl FnOnce(&Group) -> Result<A>,
    call: impl FnOnce(&mut Group, A) -> Result<()>,
) -> rankwire_status {
    guarded(
        #[inline(always)]
        || {
            let group = &mut *exclusive("group", group)?;
            match read(group) {
                Ok(arguments) => call(group, arguments),
                Err(error) => Err(refuse(group, error)),
            }
        },
    )
}

/// Writes what `ask` gives to an argument.
pub(crate) fn answer<T>(
    argument: &'static str,
    target: Option<&mut T>,
    ask: impl FnOnce() -> Result<T>,
) -> rankwire_status {
    guarded(|| given(argument, target).and_then(|target| ask().map(|value| *target = value)))
}

fn divide(
    group: *mut rankwire_group,
    part: Option<&mut *mut rankwire_group>,
    call: impl FnOnce(&mut Group) -> Result<Group>,
) -> rankwire_status {
    let part = vacancy("part", part);
    together(group, |_| part, |group, part| call(group).map(|made| part.fill(made)))
}

/// This rank's place in the group, from 0. Outside the group it is the size.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_rank(
    group: *mut rankwire_group,
    rank: Option<&mut usize>,
) -> rankwire_status {
    answer("rank", rank, || Ok(exclusive("group", group)?.rank()))
}

/// How many members the group has.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_size(
    group: *mut rankwire_group,
    size: Option<&mut usize>,
) -> rankwire_status {
    answer("size", size, || Ok(exclusive("group", group)?.size()))
}

/// Each member's rank in the world, which is how errors name it. Outside the group, nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_world_ranks(
    group: *mut rankwire_group,
    ranks: *mut usize,
) -> rankwire_status {
    // SAFETY: C has room for a number for each member.
    guarded(|| unsafe { write_list("ranks", ranks, &exclusive("group", group)?.world_ranks()) })
}

/// Makes this rank's waits fail after so many seconds, or with `INFINITY` never. A timeout poisons
/// the group. Groups split from this one inherit it.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_set_timeout(
    group: *mut rankwire_group,
    seconds: f64,
) -> rankwire_status {
    guarded(|| match seconds > 0.0 {
        true => exclusive("group", group)?.set_timeout(Duration::try_from_secs_f64(seconds).ok()),
        false => Err(invalid("seconds", format_args!("is {seconds}, but must be more than 0"))),
    })
}

/// This rank's GPU, as `cudaSetDevice` takes it. It is settled at first use: the thread's current
/// GPU if it has one, or else the rank's share of the visible ones.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_get_gpu(
    group: *mut rankwire_group,
    ordinal: Option<&mut i32>,
) -> rankwire_status {
    answer("ordinal", ordinal, || Ok(exclusive("group", group)?.gpu()?.ordinal() as i32))
}

/// Chooses this rank's GPU, for all its groups. Call it before any other use of a GPU.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_set_gpu(group: *mut rankwire_group, ordinal: i32) -> rankwire_status {
    let negative = |_| invalid("ordinal", format_args!("is {ordinal}, which is negative"));
    guarded(|| exclusive("group", group)?.set_gpu(Gpu::get(ordinal.try_into().map_err(negative)?)?))
}

/// Changes how halos and messages use peer access, as `RANKWIRE_P2P` does. Collective.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_set_p2p(group: *mut rankwire_group, value: i32) -> rankwire_status {
    guarded(|| exclusive("group", group)?.set_p2p(value))
}

/// With false, the GPU data of halos and messages always passes through host memory. Collective.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_set_within_host(
    group: *mut rankwire_group,
    on: bool,
) -> rankwire_status {
    guarded(|| exclusive("group", group)?.set_within_host(on))
}

/// Ranks with the same `colour` form a group, ordered by `key` and then by their rank here.
/// Collective. With `RANKWIRE_NONE`, a rank gets an empty group that it is outside.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_split(
    group: *mut rankwire_group,
    colour: usize,
    key: i64,
    part: Option<&mut *mut rankwire_group>,
) -> rankwire_status {
    divide(group, part, |group| group.split(unless_none(colour), key))
}

/// The group of the ranks in a `scope`. Collective.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_split_scope(
    group: *mut rankwire_group,
    scope: rankwire_scope,
    part: Option<&mut *mut rankwire_group>,
) -> rankwire_status {
    let mut ways: [fn(&mut Group) -> Result<Group>; 4] = [Group::alone; 4];
    ways[RANKWIRE_THIS_HOST as usize] = Group::this_host;
    ways[RANKWIRE_THIS_GPU as usize] = Group::this_gpu;
    ways[RANKWIRE_ALONE as usize] = Group::alone;
    ways[RANKWIRE_GPU_LEADERS as usize] = Group::gpu_leaders;
    divide(group, part, |group| {
        choice("scope", scope, &ways).map_err(|error| group.refuse(error))?(group)
    })
}

/// The group of the first rank of each `colour`. Collective. The other ranks get it from outside:
/// their collectives on it return at once and change nothing.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_leaders(
    group: *mut rankwire_group,
    colour: usize,
    part: Option<&mut *mut rankwire_group>,
) -> rankwire_status {
    divide(group, part, |group| group.leaders(colour))
}

/// The group of these `count` ranks, in this order. Only they call it, with the same list.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_part(
    group: *mut rankwire_group,
    ranks: *const usize,
    count: usize,
    part: Option<&mut *mut rankwire_group>,
) -> rankwire_status {
    guarded(|| {
        // SAFETY: C vouches for the list.
        let (part, ranks) = (vacancy("part", part)?, unsafe { list("ranks", ranks, count) }?);
        exclusive("group", group)?.part(ranks, 0).map(|made| part.fill(made))
    })
}

/// After a failure: the group of the ranks that call this, in their old order. It waits until each
/// of the others has died or freed the old group, which stops for good and must be on one host.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_shrink(
    group: *mut rankwire_group,
    survivors: Option<&mut *mut rankwire_group>,
) -> rankwire_status {
    guarded(|| {
        let survivors = vacancy("survivors", survivors)?;
        exclusive("group", group)?.shrink().map(|made| survivors.fill(made))
    })
}

/// Returns when everything that any member has started on the group is complete. Collective.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_quiesce(group: *mut rankwire_group) -> rankwire_status {
    guarded(|| exclusive("group", group)?.quiesce())
}
