//! Measures an exact sum or dot product beside the plain, rounded one.

use std::ops::{Add, Mul, Neg};

use anyhow::{Result, ensure};
use multiversion::multiversion;
use rankwire::Reduction::Sum;
use rankwire::{Buffer, Group, Real};

use super::Interface;
use super::app::{App, Arrays};
use super::cell::Cell;
use super::clock::Clock;
use super::mode::{Mode, Timing};
use super::operation::{Operation, Shape};

pub trait Term:
    Real + From<f32> + Add<Output = Self> + Mul<Output = Self> + Neg<Output = Self>
{
}

impl Term for f32 {}
impl Term for f64 {}

/// `count` terms that cancel exactly, but for a last one of 1. They use all their bits, and their
/// sizes spread over several powers of ten. With a `mirror` of 1 they make a factor that keeps that.
fn terms<T: Term>(count: usize, seed: u64, mirror: f32) -> Vec<T> {
    let mut state = seed;
    let mut uniform = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        T::from((state >> 40) as f32 / (1 << 23) as f32 - 1.0)
    };
    let mut terms: Vec<T> = (0..(count - 1) / 2)
        .map(|_| {
            (uniform() + uniform() * T::from(1e-7)) * (uniform() * T::from(0.9) + T::from(1.0))
        })
        .collect();
    terms.extend(terms.clone().into_iter().rev().map(|term| term * T::from(mirror)));
    terms.resize(count - 1, T::from(0.0));
    terms.push(T::from(1.0));
    terms
}

#[multiversion(targets = "simd")]
fn plain<T: Term>(a: &[T], b: Option<&[T]>) -> T {
    let mut lanes = [T::from(0.0); 64];
    let ((blocks, rest), (b_blocks, b_rest)) =
        (a.as_chunks::<64>(), b.unwrap_or(a).as_chunks::<64>());
    let term = |a: T, factor: T| if b.is_some() { a * factor } else { a };
    for (a, b) in blocks.iter().zip(b_blocks) {
        for lane in 0..64 {
            lanes[lane] = lanes[lane] + term(a[lane], b[lane]);
        }
    }
    rest.iter().zip(b_rest).map(|(&a, &b)| term(a, b)).chain(lanes).fold(T::from(0.0), T::add)
}

/// There are as many terms as `shape` has `f32` elements, whatever their type.
pub fn measure<T: Term>(
    world: &mut Group,
    app: &App,
    clock: &mut Clock,
    shape: Shape,
) -> Result<Cell> {
    let (element, dot) = (std::any::type_name::<T>(), shape.operation == Operation::ExactDot);
    let mut filled = |seed, mirror| -> Result<Buffer<T>> {
        let mut buffer = world.alloc(app.memory, shape.count)?;
        buffer.write(&terms(shape.count, seed, mirror), &app.stream)?;
        Ok(buffer)
    };
    let (a, b) = (filled(shape.rank as u64, -1.0)?, filled(!0, 1.0)?);
    let batches = clock.batches(world, app, |world, _| {
        let sum = if dot {
            world.exact_dot(&a, &b, &app.stream)?
        } else {
            world.exact_sum(&a, &app.stream)?
        };
        ensure!(sum.into() == shape.ranks as f64, "a result was wrong");
        Ok(())
    })?;

    let mut sum = world.alloc::<T>(app.memory, 1)?;
    let kernel =
        app.module.map(|module| module.kernel(&format!("plain_sum_{element}"))).transpose()?;
    let limit_us = clock.median_us(world, app, |world, _| {
        if let Some(kernel) = kernel {
            let factors = if dot { b.as_ptr() as usize } else { 0 };
            let arrays = Arrays {
                a: a.as_ptr() as usize,
                b: factors,
                result: sum.as_ptr() as usize,
                count: shape.count,
            };
            // SAFETY: the buffers are this long, and the stream is synchronised below.
            unsafe { app.launch(kernel, shape.count, &arrays)? };
        } else {
            sum.as_mut_slice()?[0] = plain(a.as_slice()?, dot.then_some(b.as_slice()?));
        }
        world.all_reduce(&mut sum, Sum, &app.stream)?;
        Ok(world.synchronize(&app.stream)?)
    })?;
    Ok(Cell {
        element,
        limit_us,
        ..Cell::new(
            shape,
            shape.count * size_of::<T>(),
            Interface::Buffer,
            Mode::BackToBack,
            Timing { batches, app_us: 0.0 },
        )
    })
}
