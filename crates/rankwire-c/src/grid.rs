//! Cartesian layouts of a group's ranks, and channels between their neighbours.

use std::ffi::{c_char, c_void};

use rankwire::{Grid, MAX_DIMENSIONS, Path, Result};

use crate::argument::{invalid, list, optional_list, write_list};
use crate::array::rankwire_array;
use crate::channel::{Site, rankwire_receiver, rankwire_sender, rankwire_span, span_of};
use crate::group::{RANKWIRE_NONE, answer, rankwire_group, together};
use crate::handle::{exclusive, kind, shared, vacancy};
use crate::hub::rankwire_range;
use crate::status::{guarded, rankwire_status};
use crate::stream::{memory_of, rankwire_memory};

/// The ranks of a group at the points of a Cartesian grid. Calls that communicate take that group
/// too. Lists of coordinates, steps and cells have an entry for each of its dimensions.
pub enum rankwire_grid {}
kind!(rankwire_grid, grid, Grid);

/// The most dimensions that a grid has.
pub const RANKWIRE_MAX_DIMENSIONS: usize = 6;
const _: () = assert!(RANKWIRE_MAX_DIMENSIONS == MAX_DIMENSIONS);

/// A grid as one rank sees it. Entries past its dimensions are 0.
#[repr(C)]
pub struct rankwire_grid_info {
    dimensions: usize,
    /// How many ranks lie along each dimension.
    extents: [usize; RANKWIRE_MAX_DIMENSIONS],
    /// This rank's.
    coordinates: [usize; RANKWIRE_MAX_DIMENSIONS],
    periodic: [bool; RANKWIRE_MAX_DIMENSIONS],
    /// Whether each dimension has several ranks, or has been forced to count so.
    partitioned: [bool; RANKWIRE_MAX_DIMENSIONS],
}

/// How the data of halos and channels gets from one rank to another.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum rankwire_path {
    /// It stays on the GPU that both use.
    RANKWIRE_PATH_SAME_GPU,
    /// It goes from one GPU to the other.
    RANKWIRE_PATH_PEER,
    /// It passes through the host's shared memory.
    RANKWIRE_PATH_SAME_HOST,
    /// It leaves the host, or is treated as if it did.
    RANKWIRE_PATH_NETWORK,
}

/// Gives the rank for a point of a grid. It must be one-to-one, and must not throw.
pub type rankwire_map =
    Option<extern "C-unwind" fn(coordinates: *const usize, context: *mut c_void) -> usize>;

pub(crate) fn padded<T: Copy + Default>(values: &[T]) -> [T; RANKWIRE_MAX_DIMENSIONS] {
    std::array::from_fn(|dimension| values.get(dimension).copied().unwrap_or_default())
}

/// # Safety
/// `start` must be null, or have an entry for each dimension for as long as the result is used.
pub(crate) unsafe fn along<'a, T>(
    grid: &Grid,
    argument: &'static str,
    start: *const T,
) -> Result<&'a [T]> {
    // SAFETY: the caller's promise is the same.
    unsafe { list(argument, start, grid.extents().len()) }
}

/// Refuses a number of dimensions before so many entries are read.
fn few(argument: &'static str, dimensions: usize) -> Result<usize> {
    let many =
        || invalid(argument, format_args!("is {dimensions}, and the limit is {MAX_DIMENSIONS}"));
    (dimensions <= MAX_DIMENSIONS).then_some(dimensions).ok_or_else(many)
}

/// Makes a grid with so many ranks along each dimension. Collective. Extents of 0 are balanced. With
/// NULL for `periodic`, no dimension wraps around. With NULL for `map`, neighbours are kept on one
/// host, whose ranks are in order with the last dimension fastest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_grid_create(
    group: *mut rankwire_group,
    dimensions: usize,
    extents: *const usize,
    periodic: *const bool,
    map: rankwire_map,
    context: *mut c_void,
    grid: Option<&mut *mut rankwire_grid>,
) -> rankwire_status {
    let grid = vacancy("grid", grid);
    together(
        group,
        // SAFETY: C vouches for the lists.
        |_| unsafe {
            let extents = list("extents", extents, few("dimensions", dimensions)?)?;
            Ok((grid?, extents, optional_list("periodic", periodic, dimensions)?))
        },
        |group, (grid, extents, periodic)| {
            let mut builder = group.grid(extents);
            if let Some(periodic) = periodic {
                builder = builder.periodic_in(periodic);
            }
            if let Some(map) = map {
                builder = builder.map(move |coordinates| map(coordinates.as_ptr(), context));
            }
            builder.build().map(|built| grid.fill(built))
        },
    )
}

/// Its shape, and this rank's place in it.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_grid_describe(
    grid: *const rankwire_grid,
    info: Option<&mut rankwire_grid_info>,
) -> rankwire_status {
    answer("info", info, || {
        let grid = shared("grid", grid)?;
        Ok(rankwire_grid_info {
            dimensions: grid.extents().len(),
            extents: padded(grid.extents()),
            coordinates: padded(grid.coordinates()),
            periodic: padded(grid.periodic()),
            partitioned: std::array::from_fn(|dimension| grid.is_partitioned(dimension)),
        })
    })
}

/// The coordinates of any rank of the group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_grid_coordinates_of(
    grid: *const rankwire_grid,
    rank: usize,
    coordinates: *mut usize,
) -> rankwire_status {
    guarded(|| {
        let missing = || invalid("rank", format_args!("is {rank}, which is not on the grid"));
        let found = shared("grid", grid)?.coordinates_of(rank).ok_or_else(missing)?;
        // SAFETY: C has room for each dimension.
        unsafe { write_list("coordinates", coordinates, &found) }
    })
}

/// The rank at these coordinates, or `RANKWIRE_NONE` if they are not on the grid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_grid_rank_at(
    grid: *const rankwire_grid,
    coordinates: *const usize,
    rank: Option<&mut usize>,
) -> rankwire_status {
    answer("rank", rank, || {
        let grid = shared("grid", grid)?;
        // SAFETY: C vouches for the list.
        let coordinates = unsafe { along(&grid, "coordinates", coordinates) }?;
        Ok(grid.rank_at(coordinates).unwrap_or(RANKWIRE_NONE))
    })
}

/// The rank that is these `steps` from this one, or `RANKWIRE_NONE` past an edge.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_grid_neighbour(
    grid: *const rankwire_grid,
    steps: *const isize,
    rank: Option<&mut usize>,
) -> rankwire_status {
    answer("rank", rank, || {
        let grid = shared("grid", grid)?;
        // SAFETY: C vouches for the list.
        Ok(grid.neighbour(unsafe { along(&grid, "steps", steps) }?)?.unwrap_or(RANKWIRE_NONE))
    })
}

/// This rank's cells in each dimension, when a domain with so many is cut as evenly as it can be.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_grid_block(
    grid: *const rankwire_grid,
    cells: *const usize,
    block: *mut rankwire_range,
) -> rankwire_status {
    // SAFETY: C vouches for both lists.
    guarded(|| unsafe {
        let grid = shared("grid", grid)?;
        let ranges = grid.block(along(&grid, "cells", cells)?)?;
        write_list("block", block, &Vec::from_iter(ranges.into_iter().map(Into::into)))
    })
}

/// Makes a dimension of extent 1 count as partitioned in the halos that are planned from now on, or
/// with `RANKWIRE_NONE` undoes that in all. All ranks must do the same.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_grid_force_partitioned(
    grid: *mut rankwire_grid,
    dimension: usize,
) -> rankwire_status {
    guarded(|| match dimension {
        RANKWIRE_NONE => exclusive("grid", grid).map(|mut grid| grid.reset_partitioned()),
        _ => exclusive("grid", grid)?.force_partitioned(dimension),
    })
}

/// The slice of the grid through this rank that has only the `count` dimensions to `keep`, in that
/// order, and the group of its ranks. Collective.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_grid_sub(
    grid: *const rankwire_grid,
    group: *mut rankwire_group,
    keep: *const usize,
    count: usize,
    part: Option<&mut *mut rankwire_group>,
    slice: Option<&mut *mut rankwire_grid>,
) -> rankwire_status {
    let (part, slice) = (vacancy("part", part), vacancy("slice", slice));
    together(
        group,
        |_| {
            // SAFETY: C vouches for the list.
            let keep = unsafe { list("keep", keep, few("count", count)?) }?;
            Ok((shared("grid", grid)?, keep, part?, slice?))
        },
        |group, (grid, keep, part, slice)| {
            let made = grid.sub(group, keep)?;
            part.fill(made.0);
            slice.fill(made.1);
            Ok(())
        },
    )
}

/// The path that data in `memory` takes from this rank to each rank of the group. Collective.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_grid_paths(
    grid: *const rankwire_grid,
    group: *mut rankwire_group,
    memory: rankwire_memory,
    paths: *mut rankwire_path,
) -> rankwire_status {
    let translate = |(path, _)| match path {
        Path::SameGpu => rankwire_path::RANKWIRE_PATH_SAME_GPU,
        Path::Peer { .. } => rankwire_path::RANKWIRE_PATH_PEER,
        Path::SameHost => rankwire_path::RANKWIRE_PATH_SAME_HOST,
        _ => rankwire_path::RANKWIRE_PATH_NETWORK,
    };
    together(
        group,
        |_| Ok((shared("grid", grid)?, memory_of(memory)?)),
        |group, (grid, memory)| {
            let found = grid.paths(group, memory)?.to_all().into_iter().map(translate);
            // SAFETY: C has room for each rank.
            unsafe { write_list("paths", paths, &Vec::from_iter(found)) }
        },
    )
}

/// As `rankwire_sender_create`, to the neighbour that is these `steps` away. Past an edge, it does
/// nothing. Channels in different directions never mix, even if they join the same two ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_grid_sender(
    grid: *const rankwire_grid,
    group: *mut rankwire_group,
    steps: *const isize,
    tag: u32,
    data: rankwire_array,
    span: Option<&rankwire_span>,
    site: *const c_char,
    sender: Option<&mut *mut rankwire_sender>,
) -> rankwire_status {
    // SAFETY: C vouches for the string.
    unsafe { Site::new(site) }.declare(group, data, ("sender", sender), |group, data| {
        let grid = shared("grid", grid)?;
        // SAFETY: and for the list.
        grid.sender(group, unsafe { along(&grid, "steps", steps) }?, tag, data, span_of(span))
    })
}

/// As `rankwire_receiver_create`, from the neighbour that is these `steps` away, which sends the
/// opposite way. Past an edge, it does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_grid_receiver(
    grid: *const rankwire_grid,
    group: *mut rankwire_group,
    steps: *const isize,
    tag: u32,
    data: rankwire_array,
    span: Option<&rankwire_span>,
    site: *const c_char,
    receiver: Option<&mut *mut rankwire_receiver>,
) -> rankwire_status {
    // SAFETY: C vouches for the string.
    unsafe { Site::new(site) }.declare(group, data, ("receiver", receiver), |group, data| {
        let grid = shared("grid", grid)?;
        // SAFETY: and for the list.
        grid.receiver(group, unsafe { along(&grid, "steps", steps) }?, tag, data, span_of(span))
    })
}
