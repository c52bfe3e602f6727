//! What iterative solvers need of a grid: sums that can be kept local, and random numbers.

use rankwire::Random;

use crate::array::rankwire_array;
use crate::description::{rankwire_reduction, reduction_of};
use crate::grid::rankwire_grid;
use crate::group::{answer, rankwire_group, together};
use crate::handle::{exclusive, kind, shared, vacancy};
use crate::status::{guarded, rankwire_status};
use crate::stream::{open_stream, rankwire_stream};

/// A reproducible stream of random numbers.
pub enum rankwire_random {}
kind!(rankwire_random, random, Random);

/// A copy of the grid whose `rankwire_grid_all_reduce` keeps sums and averages to each rank, as a
/// domain-decomposed preconditioner needs. Other reductions stay global.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_grid_with_local_sums(
    grid: *const rankwire_grid,
    copy: Option<&mut *mut rankwire_grid>,
) -> rankwire_status {
    guarded(|| {
        let copy = vacancy("copy", copy)?;
        shared("grid", grid).map(|grid| copy.fill(grid.with_local_sums(Clone::clone)))
    })
}

/// As `rankwire_all_reduce`, unless the grid keeps sums local and it is one: then `data` stays as it is.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_grid_all_reduce(
    grid: *const rankwire_grid,
    group: *mut rankwire_group,
    data: rankwire_array,
    reduction: rankwire_reduction,
    stream: *const rankwire_stream,
) -> rankwire_status {
    together(
        group,
        |group| {
            let (grid, data) = (shared("grid", grid)?, data.open("data", group)?);
            Ok((grid, data, reduction_of(reduction)?, open_stream(stream)?))
        },
        |group, (grid, mut data, reduction, stream)| {
            grid.all_reduce(group, &mut *data, reduction, &stream)
        },
    )
}

/// This rank's own stream. It depends only on `seed`, the grid's extents and the rank's coordinates.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_grid_random(
    grid: *const rankwire_grid,
    seed: u64,
    random: Option<&mut *mut rankwire_random>,
) -> rankwire_status {
    guarded(|| {
        let random = vacancy("random", random)?;
        shared("grid", grid).map(|grid| random.fill(grid.random(seed)))
    })
}

/// The next 64 random bits.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_random_bits(
    random: *mut rankwire_random,
    bits: Option<&mut u64>,
) -> rankwire_status {
    answer("bits", bits, || Ok(exclusive("random", random)?.bits()))
}

/// The next number from 0 up to but not including 1.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_random_uniform(
    random: *mut rankwire_random,
    number: Option<&mut f64>,
) -> rankwire_status {
    answer("number", number, || Ok(exclusive("random", random)?.uniform()))
}
