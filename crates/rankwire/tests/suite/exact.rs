//! Exact sums, against integer arithmetic and the standard library's correctly rounded parser.

use std::fmt::Debug;
use std::str::FromStr;

use fastrand::Rng;
use num_bigint::BigInt;
use rankwire::{Real, Result};

use crate::rank::{Array, Rank, assert_same_bits, random};
use crate::{Scenario, named};

pub const ALL: &[Scenario] = named![exact_sums_match_the_model, special_values_follow_ieee];

trait Term: Real + Debug + FromStr<Err: Debug> {
    /// The range of exponents.
    const REACH: i32;
    fn round(value: f64) -> Self;
}

impl Term for f32 {
    const REACH: i32 = 149;
    fn round(value: f64) -> Self {
        (value as f32).clamp(f32::MIN, f32::MAX)
    }
}

impl Term for f64 {
    const REACH: i32 = 1074;
    fn round(value: f64) -> Self {
        value.clamp(f64::MIN, f64::MAX)
    }
}

/// In units of 2^-1074.
fn integer(value: f64) -> BigInt {
    let (field, fraction) = (value.to_bits() >> 52 & 0x7ff, value.to_bits() & ((1 << 52) - 1));
    let magnitude = if field == 0 {
        BigInt::from(fraction)
    } else {
        BigInt::from(fraction | 1 << 52) << (field - 1)
    };
    if value < 0.0 { -magnitude } else { magnitude }
}

fn model<T: Term>(a: &[T], b: &[T]) -> T {
    let total: BigInt = a.iter().zip(b).map(|(&a, &b)| integer(a.into()) * integer(b.into())).sum();
    format!("{}e-2148", total * BigInt::from(5).pow(2148)).parse().unwrap()
}

fn terms<T: Term>(rng: &mut Rng, len: usize) -> Vec<T> {
    let centre = [0, 0, rng.i32(-T::REACH..T::REACH), -T::REACH, T::REACH - 55][rng.usize(..5)];
    let (spread, drift) = ([0, 10, 60, T::REACH][rng.usize(..4)], rng.i32(0..2));
    let mut term = |index: usize| {
        let exponent = centre + rng.i32(-spread..=spread) + drift * (index / 700) as i32;
        let value = if rng.u8(..8) == 0 { rng.i8(..).into() } else { rng.f64() - 0.5 };
        T::round(
            (value * 2f64.powi((exponent / 2).min(1000))).clamp(f64::MIN, f64::MAX)
                * 2f64.powi((exponent - exponent / 2).min(1000)),
        )
    };
    (0..len).map(&mut term).collect()
}

/// Deals the terms out at random cuts, and gives their sum and their dot product.
fn sum_and_dot<T: Term>(
    rank: &mut Rank,
    rng: &mut Rng,
    [left, right]: [&mut Array<T>; 2],
    a: &[T],
    b: &[T],
) -> Result<[T; 2]> {
    let mut cuts: Vec<_> =
        (1..rank.size).map(|_| rng.usize(..=a.len())).chain([0, a.len()]).collect();
    cuts.sort();
    let (own, stream) = (cuts[rank.me]..cuts[rank.me + 1], &rank.stream);
    left.write(a, stream).and(right.write(b, stream))?;
    left.with(own.clone(), |a| {
        right.with(own, |b| {
            Ok([rank.group.exact_sum(a, stream)?, rank.group.exact_dot(a, b, stream)?])
        })
    })
}

fn exact_sums_match_the_model(rank: &mut Rank) -> Result<()> {
    fn check<T: Term>(rank: &mut Rank) -> Result<()> {
        let (mut arrays, mut rng) = (rank.both_kinds::<T>(14_000)?, random(8 + rank.size as u64));
        for case in 0..40 {
            let len = 1 + rng.usize(..[3, 70, 70, 7000][case % 4]);
            let (mut a, mut b) = (terms::<T>(&mut rng, len), terms::<T>(&mut rng, len));
            if rng.bool() {
                // All but a few terms cancel, so that a lost bit anywhere shows.
                a.extend(a.clone().into_iter().skip(2).rev().map(|term| T::round(-term.into())));
                b.extend(b.clone().into_iter().skip(2).rev());
            }
            let found = sum_and_dot(rank, &mut rng, arrays.each_mut(), &a, &b)?;
            let expected = [model(&a, &vec![T::round(1.0); a.len()]), model(&a, &b)];
            // The model's zeros have no sign.
            assert_eq!(found.map(Into::into), expected.map(Into::<f64>::into), "case {case}");
        }
        Ok(())
    }
    check::<f32>(rank).and_then(|()| check::<f64>(rank))
}

fn special_values_follow_ieee(rank: &mut Rank) -> Result<()> {
    let (mut arrays, mut rng) = (rank.both_kinds::<f64>(4)?, random(9));
    let (infinity, nan, tiny, half_ulp) =
        (f64::INFINITY, f64::from_bits(0x7ff8 << 48), f64::from_bits(1), f64::EPSILON / 2.0);
    let cases: [(&[f64], &[f64], [f64; 2]); 12] = [
        (&[], &[], [0.0, 0.0]),
        (&[-0.0, -0.0], &[1.0, -1.0], [-0.0, 0.0]),
        (&[0.0, -0.0], &[-1.0, 1.0], [0.0, -0.0]),
        (&[1.0, -1.0], &[2.0, 2.0], [0.0, 0.0]),
        (&[infinity, -f64::MAX], &[0.0, 1.0], [infinity, nan]),
        (&[infinity, -infinity], &[-1.0, 1.0], [nan, -infinity]),
        (&[f64::from_bits(!0), 1.0], &[1.0, 1.0], [nan, nan]),
        (&[f64::MAX, f64::MAX, -f64::MAX], &[f64::MAX, 1.0, f64::MAX], [f64::MAX, f64::MAX]),
        (&[f64::MAX, 2f64.powi(970)], &[-1.0, -1.0], [infinity, -infinity]),
        (&[1.0, half_ulp, tiny], &[1.0, 1.0, 0.0], [1.0 + f64::EPSILON, 1.0]),
        (&[tiny, tiny], &[0.5, tiny], [2.0 * tiny, tiny]),
        (&[tiny], &[-0.5], [tiny, -0.0]),
    ];
    for (a, b, expected) in cases {
        assert_same_bits(&sum_and_dot(rank, &mut rng, arrays.each_mut(), a, b)?, &expected, (a, b));
    }
    Ok(())
}
