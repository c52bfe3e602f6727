//! Adds terms to an accumulator at close to the speed of a plain sum.
//!
//! Adding `1.5 * 2^52` units to a term rounds it to whole units, and leaves their number in the
//! low bits of the result, where integer additions sum it exactly. What was rounded off goes to the
//! next *level*, whose unit is `2^51` times smaller. If nothing is left after the last level, the
//! levels' sums are the block's. The first unit is that of the block before; a block that
//! it does not suit is tried again with its own unit, then with more levels, then term by term.

use multiversion::multiversion;

use super::Real;
use super::accumulator::Accumulator;

const LEVEL_BITS: i32 = 51;
/// This many terms of up to `2^51` units fit in an `i64`.
const BLOCK: usize = 2048;
const MANY_LEVELS: usize = 5;
/// Within these bounds on the first unit's exponent, no step overflows or underflows.
const UNITS: std::ops::RangeInclusive<i32> = -700..=900;

/// Adds the elements of `a`, or their products with those of `b`.
pub(super) fn accumulate<T: Real>(total: &mut Accumulator, a: &[T], b: Option<&[T]>) {
    // Enough levels for the terms' bits and for a range of about 2^24 between them.
    match (b, size_of::<T>()) {
        (None, 4) => in_blocks::<T, false, 1>(total, a, a),
        (None, _) => in_blocks::<T, false, 2>(total, a, a),
        (Some(b), 4) => in_blocks::<T, true, 2>(total, a, b),
        (Some(b), _) => in_blocks::<T, true, 3>(total, a, b),
    }
}

fn in_blocks<T: Real, const DOT: bool, const LEVELS: usize>(
    total: &mut Accumulator,
    a: &[T],
    b: &[T],
) {
    let factors = |(&a, &b): (&T, &T)| (a.into(), if DOT { b.into() } else { 1.0 });
    total.note_zeros(a.iter().zip(b).map(factors));
    let mut unit = 0;
    for (index, (a, b)) in a.chunks(BLOCK).zip(b.chunks(BLOCK)).enumerate() {
        let done = try_levels::<T, DOT, LEVELS>(total, a, b, unit) || {
            let guess = std::mem::replace(&mut unit, unit_for::<T, DOT>(a, b));
            unit != guess && try_levels::<T, DOT, LEVELS>(total, a, b, unit)
                || try_levels::<T, DOT, MANY_LEVELS>(total, a, b, unit)
        };
        if !done {
            a.iter().zip(b).map(factors).for_each(|(a, b)| total.add_product(a, b));
        }
        if index % (1 << 16) == 0 {
            total.carry();
        }
    }
    total.carry();
}

#[multiversion(targets(
    "x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx512vbmi2",
    "x86_64+avx2+fma"
))]
fn unit_for<T: Real, const DOT: bool>(a: &[T], b: &[T]) -> i32 {
    let mut largest = 0;
    for (&a, &b) in a.iter().zip(b) {
        let term = term::<DOT>(a.into(), b.into());
        largest = i32::max(largest, (term.abs().to_bits() >> 52) as i32);
    }
    // Two spare bits let later blocks be somewhat larger.
    (largest - 1022 - LEVEL_BITS + 2).clamp(*UNITS.start(), *UNITS.end())
}

/// Adds the block if that can be done exactly with a first unit of `2^unit`.
#[multiversion(targets(
    "x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx512vbmi2",
    "x86_64+avx2+fma"
))]
fn try_levels<T: Real, const DOT: bool, const LEVELS: usize>(
    total: &mut Accumulator,
    a: &[T],
    b: &[T],
    unit: i32,
) -> bool {
    let exponents: [i32; LEVELS] = std::array::from_fn(|level| unit - level as i32 * LEVEL_BITS);
    let shifters =
        exponents.map(|exponent| f64::from_bits(((exponent + 1075) as u64) << 52 | 1 << 51));
    // Only the product of two doubles is inexact. Its error is a second term, one level down.
    let two_terms = DOT && size_of::<T>() == 8;
    let (mut sums, mut error_sums) = ([0u64; LEVELS], [0u64; LEVELS]);
    let (mut changed, mut left_over) = (0, 0);
    for (&a, &b) in a.iter().zip(b) {
        let (a, b): (f64, f64) = (a.into(), b.into());
        let term = term::<DOT>(a, b);
        changed |= (term + shifters[0]).to_bits() ^ shifters[0].to_bits();
        left_over |= split(term, 0..LEVELS - usize::from(two_terms), &shifters, &mut sums);
        if two_terms {
            left_over |= split(a.mul_add(b, -term), 1..LEVELS, &shifters, &mut error_sums);
            left_over |= u64::from((term == 0.0) & (a != 0.0) & (b != 0.0));
        }
    }

    // A term of too many units changes the shifter's exponent or sign.
    let exact = changed >> 52 == 0 && left_over << 1 == 0;
    if exact {
        let mut add = |sums: [u64; LEVELS], levels: std::ops::Range<usize>| {
            for level in levels {
                let units = sums[level]
                    .wrapping_sub(shifters[level].to_bits().wrapping_mul(a.len() as u64));
                total.add(units as i64, exponents[level]);
            }
        };
        add(sums, 0..LEVELS - usize::from(two_terms));
        add(error_sums, 1..if two_terms { LEVELS } else { 0 });
    }
    exact
}

#[inline(always)]
fn term<const DOT: bool>(a: f64, b: f64) -> f64 {
    if DOT { a * b } else { a }
}

/// Adds the term's units at each level to `sums`, and gives the bits of what is left.
#[inline(always)]
fn split<const N: usize>(
    mut term: f64,
    levels: std::ops::Range<usize>,
    shifters: &[f64; N],
    sums: &mut [u64; N],
) -> u64 {
    for level in levels {
        let shifted = term + shifters[level];
        sums[level] = sums[level].wrapping_add(shifted.to_bits());
        term -= shifted - shifters[level];
    }
    term.to_bits()
}
