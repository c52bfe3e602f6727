//! Measures halo exchanges of `f64` on a periodic grid. bench/peers/halo.h matches this.

use anyhow::{Result, ensure};
use rankwire::{Buffer, DataMut, GpuSlice, Group, Halo, Memory};

use super::app::{App, Marks};
use super::cell::Cell;
use super::clock::Clock;
use super::operation::{Operation, Shape};
use super::{Interface, Mode};

/// Elements of this rank's array, each with the rank and the index that its value comes from.
type Labelled = Vec<(usize, (usize, usize))>;

struct Planned {
    halo: Halo,
    sent: Labelled,
    ghosts: Labelled,
}

/// The faces of a cube, one cell deep.
fn cartesian(world: &mut Group, dimensions: usize, edge: usize) -> Result<Planned> {
    let grid = world.grid(&vec![0; dimensions]).periodic().build()?;
    let (halo, mut sent, mut ghosts) =
        (grid.halo(&vec![edge; dimensions]).plan(world)?, Vec::new(), Vec::new());
    let stride = |dimension: usize| (edge + 2).pow((dimensions - 1 - dimension) as u32);
    for dimension in 0..dimensions {
        let [below, above] = [-1, 1]
            .map(|way| grid.neighbour((dimension, way)).ok().flatten().expect("it is periodic"));
        for cell in 0..edge.pow(dimensions as u32 - 1) {
            let others = (0..dimensions).rev().filter(|&other| other != dimension).zip(0..);
            let start: usize = others
                .map(|(other, place)| (cell / edge.pow(place) % edge + 1) * stride(other))
                .sum();
            let [low_ghost, first, last, high_ghost] =
                [0, 1, edge, edge + 1].map(|at| start + at * stride(dimension));
            sent.extend([first, last].map(|index| (index, (world.rank(), index))));
            ghosts.extend([(low_ghost, (below, last)), (high_ghost, (above, first))]);
        }
    }
    Ok(Planned { halo, sent, ghosts })
}

/// As many owned elements and ghosts as a cube has. The ghosts are scattered over the two ranks
/// next to this one in a ring.
fn indexed(world: &mut Group, edge: usize) -> Result<Planned> {
    let (rank, ranks, owned) = (world.rank(), world.size(), edge.pow(3));
    let source = |ghost: usize| {
        (
            (rank + if ghost < 3 * edge * edge { ranks - 1 } else { 1 }) % ranks,
            ghost * 2_654_435_761 % owned,
        )
    };
    let ghosts: Labelled =
        (0..6 * edge * edge).map(|ghost| (owned + ghost, source(ghost))).collect();
    let id = |(rank, index): (usize, usize)| (rank * owned + index) as u64;
    let ids = Vec::from_iter((0..owned).map(|index| id((rank, index))));
    let halo = world.indexed_halo(&ids, &Vec::from_iter(ghosts.iter().map(|ghost| id(ghost.1))))?;
    Ok(Planned {
        halo,
        sent: ghosts.iter().map(|&(_, (_, index))| (index, (rank, index))).collect(),
        ghosts,
    })
}

/// In the order of memory, which is how an application would touch them.
fn upload(
    world: &mut Group,
    app: &App,
    mut labelled: Labelled,
) -> Result<(Buffer<u32>, Buffer<f64>)> {
    labelled.sort_unstable();
    labelled.dedup();
    let (mut indices, mut labels) =
        (world.alloc(app.memory, labelled.len())?, world.alloc(app.memory, labelled.len())?);
    indices.write(&Vec::from_iter(labelled.iter().map(|element| element.0 as u32)), &app.stream)?;
    labels.write(
        &Vec::from_iter(
            labelled.iter().map(|&(_, (rank, index))| (rank << 40 | index << 8) as f64),
        ),
        &app.stream,
    )?;
    Ok((indices, labels))
}

/// The shape's count is the edge.
pub fn measure(
    world: &mut Group,
    app: &mut App,
    clock: &mut Clock,
    shape: Shape,
    (interface, mode): (Interface, Mode),
) -> Result<Cell> {
    let (edge, dimensions) =
        (shape.count, if shape.operation == Operation::Halo4d { 4 } else { 3 });
    ensure!(
        (edge + 2).checked_pow(dimensions).is_some_and(|cells| cells <= 1 << 29),
        "the limit is 4 GiB for an array"
    );
    let Planned { mut halo, sent, ghosts } = match shape.operation {
        Operation::HaloIndexed => indexed(world, edge)?,
        _ => cartesian(world, dimensions as usize, edge)?,
    };
    let (bytes, lists) =
        (ghosts.len() * size_of::<f64>(), [upload(world, app, sent)?, upload(world, app, ghosts)?]);
    let on_heap = (interface, app.memory) == (Interface::Own, Memory::Host);
    let mut buffer = world.alloc::<f64>(app.memory, if on_heap { 0 } else { halo.cells() })?;
    let mut vector = vec![-1.0; if on_heap { halo.cells() } else { 0 }];
    let address = if on_heap { vector.as_mut_ptr() } else { buffer.as_ptr() };
    let array: &mut dyn DataMut<Item = f64> = match (interface, app.memory) {
        (Interface::Buffer, _) => &mut buffer,
        (Interface::Own, Memory::Host) => &mut vector,
        (Interface::Own, Memory::Gpu) => {
            // SAFETY: the buffer is dropped only after the stream has been synchronised.
            &mut unsafe { GpuSlice::from_raw(world.gpu()?, address, halo.cells()) }?
        }
    };
    let mut step = |world: &mut Group,
                    app: &mut App,
                    number: usize,
                    marks: bool,
                    exchanges: bool|
     -> Result<()> {
        let [sent, ghosts] = lists.each_ref().map(|(indices, labels)| Marks {
            array: address as usize,
            indices: indices.as_ptr() as usize,
            labels: labels.as_ptr() as usize,
            count: indices.len(),
            wrong: 0,
            base: (number % 64) as f64,
        });
        let mark = |app: &mut App, list, checks| {
            // SAFETY: the lists name elements of the array, which the halo is not using.
            if marks { unsafe { app.mark(list, checks) } } else { Ok(()) }
        };
        mark(app, sent, false)?;
        if exchanges {
            halo.exchange(world, &mut *array, &app.stream)?;
        }
        mark(app, ghosts, true)
    };
    step(world, app, 1, true, true)?;
    let batches = clock.batches(world, app, |world, app, number| {
        step(world, app, number, mode == Mode::InUse, true)
    })?;
    step(world, app, 2, true, true)?;
    world.synchronize(&app.stream)?;
    app.verdict()?;
    let mut cell = Cell {
        element: "f64",
        edge: Some(edge),
        ..Cell::new(shape, bytes, interface, mode, batches)
    };
    if mode == Mode::InUse {
        cell.app_us = clock
            .median_us(world, app, |world, app, number| step(world, app, number, true, false))?;
        app.pardon()?;
    }
    cell.with_limit(world, app, clock, bytes)
}
