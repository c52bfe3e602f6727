//! The reductions on the host. They must give the same bits as kernels/combine.cuh.

use std::marker::PhantomData;
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg};
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use multiversion::multiversion;

use crate::element::{Element, Kind};
use crate::{Locatable, Located, Number, Reduction};

/// The addresses and length of one reduction. A target is either one of the sources or apart from
/// all of them.
pub(crate) struct Lanes<'a> {
    pub sources: &'a [*const u8],
    pub targets: &'a [*mut u8],
    pub bytes: usize,
}

/// Takes a user's closure, if there is one. False if that panicked.
pub(crate) type Combine = unsafe fn(*const (), &Lanes) -> bool;

/// How elements of type `T` are combined: a [`Reduction`], or on host memory a reference to a
/// `Fn(T, T) -> T`. That is applied in rank order, so it need be neither commutative nor
/// associative. All ranks must pass the same function: only that it is a custom one is checked.
pub trait Reduce<'a, T> {
    #[doc(hidden)]
    fn erase(self, element: Element) -> Reducer<'a>;
}

#[derive(Clone, Copy)]
pub struct Reducer<'a> {
    pub(crate) builtin: Option<Reduction>,
    /// None if the reduction does not apply to the type.
    combine: Option<Combine>,
    closure: *const (),
    borrow: PhantomData<&'a ()>,
}

impl<'a, T: Number> Reduce<'a, T> for Reduction {
    #[inline(always)]
    fn erase(self, element: Element) -> Reducer<'a> {
        let combine = builtin(element.kind, self);
        Reducer { builtin: Some(self), combine, closure: std::ptr::null(), borrow: PhantomData }
    }
}

impl<'a, T: Pod, F: Fn(T, T) -> T> Reduce<'a, T> for &'a F {
    fn erase(self, _: Element) -> Reducer<'a> {
        // SAFETY: `Reducer::apply` passes the closure back, and its caller vouches for the lanes.
        let combine: Combine = |closure, lanes| unsafe {
            let merge = &*closure.cast::<F>();
            catch_unwind(AssertUnwindSafe(|| {
                fold_blocks::<T, T, 1>(lanes, 0, merge, &|total| total)
            }))
            .is_ok()
        };
        Reducer::custom(self, combine)
    }
}

impl<'a> Reducer<'a> {
    /// `combine` is given the address of `closure`.
    pub(crate) fn custom<F>(closure: &'a F, combine: Combine) -> Self {
        let closure = std::ptr::from_ref(closure).cast();
        Self { builtin: None, combine: Some(combine), closure, borrow: PhantomData }
    }

    #[inline]
    pub(crate) fn applies(&self) -> bool {
        self.combine.is_some()
    }

    /// For another thread. It must be built in.
    pub(crate) fn without_closure(self) -> Reducer<'static> {
        assert!(self.builtin.is_some());
        Reducer {
            builtin: self.builtin,
            combine: self.combine,
            closure: std::ptr::null(),
            borrow: PhantomData,
        }
    }

    /// False if the user's closure panicked.
    ///
    /// # Safety
    /// The lanes must be valid, hold whole elements of the reducer's type, and have a source.
    #[inline]
    pub(crate) unsafe fn apply(&self, lanes: &Lanes) -> bool {
        // SAFETY: the closure is still borrowed, and the caller vouches for the lanes.
        self.combine.is_some_and(|combine| unsafe { combine(self.closure, lanes) })
    }
}

/// Gives a closure its signature.
#[inline(always)]
fn merging<Total>(merge: impl Fn(Total, Total) -> Total) -> impl Fn(Total, Total) -> Total {
    merge
}

/// A `Combine` that accumulates items of type `$item` as `$total`.
macro_rules! rule {
    ($item:ty => $total:ty, $merge:expr, $finish:expr) => {
        // SAFETY: the caller of a `Combine` vouches for the lanes.
        Some(|_, lanes| unsafe {
            let (merge, finish) = (merging::<$total>($merge), move |total| $finish(total, lanes.sources.len()));
            // A few items are done before a vectorised version has been picked and set up.
            if lanes.bytes <= 4 * size_of::<$item>() {
                fold_blocks::<$item, $total, 1>(lanes, 0, &merge, &finish);
            } else {
                fold::<$item, $total>(lanes, merge, finish);
            }
            true
        })
    };
    ($item:ty, $merge:expr) => {
        rule!($item => $item, $merge, |total, _| total)
    };
}

#[inline(always)]
fn builtin(kind: Kind, reduction: Reduction) -> Option<Combine> {
    let complex = matches!(reduction, Reduction::Sum | Reduction::Average);
    match kind {
        Kind::Plain => None,
        Kind::I8 => ordered::<i8, i32>(reduction).or(wrapping::<u8>(reduction)),
        Kind::U8 => ordered::<u8, u32>(reduction).or(wrapping::<u8>(reduction)),
        Kind::I16 => ordered::<i16, i32>(reduction).or(wrapping::<u16>(reduction)),
        Kind::U16 => ordered::<u16, u32>(reduction).or(wrapping::<u16>(reduction)),
        Kind::I32 => ordered::<i32, i64>(reduction).or(wrapping::<u32>(reduction)),
        Kind::U32 => ordered::<u32, u64>(reduction).or(wrapping::<u32>(reduction)),
        Kind::I64 => ordered::<i64, i128>(reduction).or(wrapping::<u64>(reduction)),
        Kind::U64 => ordered::<u64, u128>(reduction).or(wrapping::<u64>(reduction)),
        Kind::F16 => float::<f16, f32>(reduction),
        Kind::Bf16 => float::<bf16, f32>(reduction),
        Kind::F32 => float::<f32, f32>(reduction),
        Kind::F64 => float::<f64, f64>(reduction),
        Kind::ComplexF32 => float::<f32, f32>(reduction).filter(|_| complex),
        Kind::ComplexF64 => float::<f64, f64>(reduction).filter(|_| complex),
        Kind::LocatedI32 => extreme::<i32>(reduction),
        Kind::LocatedI64 => extreme::<i64>(reduction),
        Kind::LocatedF32 => extreme::<f32>(reduction),
        Kind::LocatedF64 => extreme::<f64>(reduction),
    }
}

/// The integer reductions that depend on the sign.
#[inline(always)]
fn ordered<
    T: Ord + Widens<Wide>,
    Wide: Copy + Add<Output = Wide> + Div<Output = Wide> + From<u16>,
>(
    reduction: Reduction,
) -> Option<Combine> {
    match reduction {
        Reduction::Min => rule!(T, T::min),
        Reduction::Max => rule!(T, T::max),
        Reduction::Average => {
            rule!(T => Wide, Wide::add, |sum, ranks| sum / Wide::from(ranks as u16))
        }
        _ => None,
    }
}

/// The integer reductions that do not.
#[inline(always)]
fn wrapping<T>(reduction: Reduction) -> Option<Combine>
where
    T: Copy + Eq + From<bool> + BitAnd<Output = T> + BitOr<Output = T> + BitXor<Output = T>,
    std::num::Wrapping<T>:
        Add<Output = std::num::Wrapping<T>> + Mul<Output = std::num::Wrapping<T>>,
{
    use std::num::Wrapping;
    fn truth<T: Eq + From<bool>>(value: T, _: usize) -> T {
        T::from(value != T::from(false))
    }
    match reduction {
        Reduction::Sum => rule!(T, |a, b| (Wrapping(a) + Wrapping(b)).0),
        Reduction::Product => rule!(T, |a, b| (Wrapping(a) * Wrapping(b)).0),
        Reduction::BitAnd => rule!(T, T::bitand),
        Reduction::BitOr => rule!(T, T::bitor),
        Reduction::BitXor => rule!(T, T::bitxor),
        Reduction::LogicalAnd => rule!(T => T, |a, b| truth(a, 0) & truth(b, 0), truth),
        Reduction::LogicalOr => rule!(T => T, T::bitor, truth),
        Reduction::LogicalXor => rule!(T => T, |a, b| truth(a, 0) ^ truth(b, 0), truth),
        _ => None,
    }
}

#[inline(always)]
fn float<T: Widens<R>, R: Real>(reduction: Reduction) -> Option<Combine> {
    match reduction {
        Reduction::Sum => rule!(T => R, R::add, R::canonical),
        Reduction::Product => rule!(T => R, R::mul, R::canonical),
        Reduction::Min => rule!(T => R, R::least, R::canonical),
        Reduction::Max => rule!(T => R, |a, b| -R::least(-a, -b), R::canonical),
        Reduction::Average => {
            rule!(T => R, R::add, |sum: R, ranks| (sum / R::from(ranks as u16)).canonical(0))
        }
        _ => None,
    }
}

fn extreme<T: Locatable + Canonical>(reduction: Reduction) -> Option<Combine> {
    fn pick<T: Locatable>(
        a: Located<T>,
        b: Located<T>,
        better: impl Fn(&T, &T) -> bool,
    ) -> Located<T> {
        let is_nan = |value: T| value.partial_cmp(&value).is_none();
        let beats = |x: T, y: T| better(&x, &y) || is_nan(x) && !is_nan(y);
        if beats(b.value, a.value) || !beats(a.value, b.value) && b.location < a.location {
            b
        } else {
            a
        }
    }
    fn finish<T: Locatable + Canonical>(total: Located<T>, _: usize) -> Located<T> {
        Located { value: total.value.canonical(0), ..total }
    }
    match reduction {
        Reduction::Min => rule!(Located<T> => Located<T>, |a, b| pick(a, b, T::lt), finish),
        Reduction::Max => rule!(Located<T> => Located<T>, |a, b| pick(a, b, T::gt), finish),
        _ => None,
    }
}

trait Canonical: Sized {
    /// Replaces any NaN by the positive quiet one with no payload.
    fn canonical(self, _ranks: usize) -> Self {
        self
    }
}

impl Canonical for i32 {}
impl Canonical for i64 {}

trait Real:
    Copy
    + Canonical
    + From<u16>
    + Add<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    fn least(a: Self, b: Self) -> Self;
}

macro_rules! real {
    ($($type:ty: $nan:literal),+) => {$(
        impl Canonical for $type {
            #[inline(always)]
            fn canonical(self, _: usize) -> Self {
                Self::from_bits(if self.is_nan() { $nan } else { self.to_bits() })
            }
        }

        impl Real for $type {
            /// Or-ing the bits of two values that are not ordered keeps a NaN, and prefers -0 to +0.
            #[inline(always)]
            fn least(a: Self, b: Self) -> Self {
                if a < b { a } else if b < a { b } else { Self::from_bits(a.to_bits() | b.to_bits()) }
            }
        }
    )+};
}

real!(f32: 0x7fc0_0000, f64: 0x7ff8_0000_0000_0000);

/// Converts items to and from the type that they are accumulated in, a block at a time.
trait Widens<Total>: Copy {
    fn widen<const N: usize>(items: [Self; N]) -> [Total; N];
    fn narrow<const N: usize>(totals: [Total; N]) -> [Self; N];
}

impl<T: Copy> Widens<T> for T {
    #[inline(always)]
    fn widen<const N: usize>(items: [T; N]) -> [T; N] {
        items
    }

    #[inline(always)]
    fn narrow<const N: usize>(totals: [T; N]) -> [T; N] {
        totals
    }
}

macro_rules! widens {
    ($($item:ty => $total:ty: $widen:expr, $narrow:expr;)+) => {$(
        impl Widens<$total> for $item {
            #[inline(always)]
            fn widen<const N: usize>(items: [Self; N]) -> [$total; N] {
                let mut totals = [Default::default(); N];
                $widen(&items, &mut totals);
                totals
            }

            #[inline(always)]
            fn narrow<const N: usize>(totals: [$total; N]) -> [Self; N] {
                let mut items = [Default::default(); N];
                $narrow(&mut items, &totals);
                items
            }
        }
    )+};
    ($($item:ty => $total:ty),+) => {
        widens!($($item => $total:
            |items, totals| convert(items, totals, <$total>::from),
            |items, totals| convert(totals, items, |total| total as $item);)+);
    };
}

widens!(i8 => i32, u8 => u32, i16 => i32, u16 => u32, i32 => i64, u32 => u64, i64 => i128, u64 => u128);
widens! {
    f16 => f32: <[f16]>::convert_to_f32_slice, <[f16]>::convert_from_f32_slice;
    // The crate's own conversions branch on NaN, which keeps them from being vectorised. The only
    // NaN that is narrowed is the canonical one.
    bf16 => f32:
        |items, totals| convert(items, totals, |item: bf16| f32::from_bits(u32::from(item.to_bits()) << 16)),
        |items, totals| convert(totals, items, |total: f32| {
            let bits = total.to_bits();
            bf16::from_bits(((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16)
        });
}

#[inline(always)]
fn convert<A: Copy, B, const N: usize>(from: &[A; N], to: &mut [B; N], convert: impl Fn(A) -> B) {
    for lane in 0..N {
        to[lane] = convert(from[lane]);
    }
}

/// # Safety
/// As for `Reducer::apply`.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx512vbmi2", "x86_64+avx2"))]
unsafe fn fold<T: Widens<Total>, Total: Copy>(
    lanes: &Lanes,
    merge: impl Fn(Total, Total) -> Total,
    finish: impl Fn(Total) -> Total,
) {
    // SAFETY: the caller vouches for the lanes.
    unsafe {
        let done = fold_blocks::<T, Total, 64>(lanes, 0, &merge, &finish);
        let done = fold_blocks::<T, Total, 8>(lanes, done, &merge, &finish);
        fold_blocks::<T, Total, 1>(lanes, done, &merge, &finish);
    }
}

/// Reduces whole blocks of `N` items from byte `at` on, and says where it stopped.
///
/// # Safety
/// As for `Reducer::apply`.
#[inline(always)]
unsafe fn fold_blocks<T: Widens<Total>, Total: Copy, const N: usize>(
    &Lanes { sources, targets, bytes }: &Lanes,
    mut at: usize,
    merge: &impl Fn(Total, Total) -> Total,
    finish: &impl Fn(Total) -> Total,
) -> usize {
    while at + size_of::<[T; N]>() <= bytes {
        let load = |source: *const u8| {
            // SAFETY: the block is within every lane, and any bytes are items.
            T::widen(unsafe { source.add(at).cast::<[T; N]>().read_unaligned() })
        };
        let mut totals = load(sources[0]);
        for &source in &sources[1..] {
            let next = load(source);
            for lane in 0..N {
                totals[lane] = merge(totals[lane], next[lane]);
            }
        }
        for total in &mut totals {
            *total = finish(*total);
        }
        let items = T::narrow(totals);
        for target in targets {
            // SAFETY: the block is within every lane, and all sources have been read.
            unsafe { target.add(at).cast::<[T; N]>().write_unaligned(items) };
        }
        at += size_of::<[T; N]>();
    }
    at
}
