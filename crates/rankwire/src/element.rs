//! Element types and reductions, and the form they take once types are erased.

use std::any::{TypeId, type_name};
use std::fmt;

use bytemuck::Pod;
use half::{bf16, f16};
use num_complex::Complex;

use crate::{Error, Result};

/// A type that the built-in [`Reduction`]s apply to: the integers of 8 to 64 bits, `isize`,
/// `usize`, [`f16`](struct@f16), [`bf16`], `f32`, `f64`, [`Complex`] and [`Located`].
pub trait Number: Pod + sealed::Sealed {}

/// Stands for an element type that is known only at run time. Each array then says which it has.
#[derive(Clone, Copy, Debug, Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Erased;

impl sealed::Sealed for Erased {}
impl Number for Erased {}

#[inline(always)]
pub(crate) fn is_erased<T: 'static>() -> bool {
    TypeId::of::<T>() == TypeId::of::<Erased>()
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! numbers {
    ($($kind:ident $name:literal: $($type:ty),+;)+) => {
        /// Which number an element is, if any.
        // kernels/combine.cuh lists these in the same order.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum Kind {
            /// Bytes that can only be copied.
            Plain,
            $(#[doc = concat!("`", $name, "`")] $kind,)+
        }

        impl Kind {
            /// Every kind, by its number.
            pub const ALL: &[Self] = &[Self::Plain, $(Self::$kind,)+];

            /// Its size and alignment. Those of `Plain` are 1.
            #[inline]
            pub(crate) const fn layout(self) -> (usize, usize) {
                match self {
                    Self::Plain => (1, 1),
                    $(Self::$kind => [$((size_of::<$type>(), align_of::<$type>())),+][0],)+
                }
            }

            #[inline]
            pub(crate) fn of<T: 'static>() -> Self {
                $($(if TypeId::of::<T>() == TypeId::of::<$type>() {
                    return Self::$kind;
                })+)+
                Self::Plain
            }

            /// As Rust spells it.
            pub fn name(self) -> &'static str {
                match self {
                    Self::Plain => "plain",
                    $(Self::$kind => $name,)+
                }
            }
        }

        $($(
            impl sealed::Sealed for $type {}
            impl Number for $type {}
        )+)+
    };
}

numbers! {
    I8 "i8": i8;
    U8 "u8": u8;
    I16 "i16": i16;
    U16 "u16": u16;
    I32 "i32": i32;
    U32 "u32": u32;
    I64 "i64": i64, isize;
    U64 "u64": u64, usize;
    F16 "f16": f16;
    Bf16 "bf16": bf16;
    F32 "f32": f32;
    F64 "f64": f64;
    ComplexF32 "Complex<f32>": Complex<f32>;
    ComplexF64 "Complex<f64>": Complex<f64>;
    LocatedI32 "Located<i32>": Located<i32>;
    LocatedI64 "Located<i64>": Located<i64>;
    LocatedF32 "Located<f32>": Located<f32>;
    LocatedF64 "Located<f64>": Located<f64>;
}

/// A value and where it was found, for [`Reduction::Min`] and [`Reduction::Max`].
///
/// NaN wins, and between equal values the lower location does.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Located<T: Locatable> {
    /// What is compared.
    pub value: T,
    /// A rank, an index or any other number of the caller's.
    pub location: T::Location,
}

/// The values of a [`Located`]: `i32` and `f32` with a `u32`, `i64` and `f64` with a `u64`.
pub trait Locatable: Number + PartialOrd {
    /// An integer as wide as the value.
    type Location: Pod + Ord + fmt::Debug;
}

macro_rules! locatable {
    ($($value:ty: $location:ty),+) => {$(
        impl Locatable for $value {
            type Location = $location;
        }
        // SAFETY: both fields are integers or floats of one size, so there is no padding.
        unsafe impl bytemuck::Zeroable for Located<$value> {}
        // SAFETY: as above.
        unsafe impl Pod for Located<$value> {}
    )+};
}

locatable!(i32: u32, i64: u64, f32: u32, f64: u64);

/// An element type as ranks compare it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element {
    pub(crate) kind: Kind,
    pub(crate) size: usize,
    /// Tells apart plain types of one size.
    pub(crate) name_hash: u16,
    /// What it is made of, if that is known.
    pub(crate) scalar: Kind,
}

impl Element {
    /// That of a Rust type.
    #[inline]
    pub fn of<T: 'static>() -> Self {
        let kind = Kind::of::<T>();
        let name_hash = if kind == Kind::Plain { hash_name(type_name::<T>()) } else { 0 };
        Self { kind, size: size_of::<T>(), name_hash, scalar: kind }
    }

    /// One number, or for `Plain` one byte.
    #[inline]
    pub const fn number(kind: Kind) -> Self {
        Self { kind, size: kind.layout().0, name_hash: 0, scalar: kind }
    }

    /// So many numbers side by side, as Rust's `[f64; 3]`. Halos can add these.
    pub fn vector(kind: Kind, lanes: usize) -> Result<Self> {
        if lanes == 1 {
            return Ok(Self::number(kind));
        }
        let name = format!("[{}; {lanes}]", kind.name());
        Ok(Self { scalar: kind, ..Self::plain(kind.layout().0.saturating_mul(lanes), &name)? })
    }

    /// A struct of `size` bytes. It matches the Rust type of that `name`.
    pub fn plain(size: usize, name: &str) -> Result<Self> {
        if !(1..=u32::MAX as usize).contains(&size) {
            let problem = format_args!("has {size} bytes, but needs 1 to {}", u32::MAX);
            return Err(Error::invalid("element", problem));
        }
        Ok(Self { kind: Kind::Plain, size, name_hash: hash_name(name), scalar: Kind::Plain })
    }

    /// In bytes.
    #[inline]
    pub fn size(self) -> usize {
        self.size
    }

    /// Fails unless an `argument` of this type has the one that its call is `expected` to have.
    #[inline(always)]
    pub(crate) fn check(self, argument: &'static str, expected: Self) -> Result<()> {
        /// An array is made only when it is needed. Two arguments would be copied beforehand.
        #[cold]
        fn differs(argument: &'static str, [found, expected]: [Element; 2]) -> Error {
            Error::invalid(argument, format_args!("has elements of {found}, not {expected}"))
        }
        if self == expected { Ok(()) } else { Err(differs(argument, [self, expected])) }
    }
}

/// Leaves out module paths, so that two programs of one job can each define the type.
#[inline]
fn hash_name(name: &str) -> u16 {
    let (mut hash, mut before_word) = (0u16, 0u16);
    for byte in name.bytes() {
        hash = match byte {
            b':' => before_word,
            _ => hash.wrapping_mul(251).wrapping_add(byte.into()),
        };
        if !byte.is_ascii_alphanumeric() && byte != b'_' {
            before_word = hash;
        }
    }
    hash
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::Plain if self.scalar != Kind::Plain => {
                write!(f, "[{}; {}]", self.scalar.name(), self.size / self.scalar.layout().0)
            }
            Kind::Plain => write!(f, "{}-byte type #{:04x}", self.size, self.name_hash),
            number => f.write_str(number.name()),
        }
    }
}

/// How the elements of different ranks are combined, always in rank order.
// kernels/combine.cuh lists these in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The least. NaN wins, and -0 is less than +0.
    Min,
    /// The greatest. NaN wins, and +0 is greater than -0.
    Max,
    /// The sum divided by the number of ranks. Integers cannot overflow, and round towards zero.
    Average,
    /// Bitwise and, of integers.
    BitAnd,
    /// Bitwise or, of integers.
    BitOr,
    /// Bitwise exclusive or, of integers.
    BitXor,
    /// 1 if every integer is non-zero, or else 0.
    LogicalAnd,
    /// 1 if any integer is non-zero, or else 0.
    LogicalOr,
    /// 1 if an odd number of the integers are non-zero, or else 0.
    LogicalXor,
}

impl Reduction {
    /// Every reduction.
    pub const ALL: &[Self] = &[
        Self::Sum,
        Self::Product,
        Self::Min,
        Self::Max,
        Self::Average,
        Self::BitAnd,
        Self::BitOr,
        Self::BitXor,
        Self::LogicalAnd,
        Self::LogicalOr,
        Self::LogicalXor,
    ];
}

#[cfg(test)]
mod tests {
    use super::hash_name;

    #[test]
    fn names_are_compared_without_their_modules() {
        assert_eq!(hash_name("a::Atom<b::c::Real>"), hash_name("md_2::Atom<x::Real>"));
        assert_ne!(hash_name("a::Atom<f32>"), hash_name("a::Atom<i32>"));
        assert_ne!(hash_name("a::Atom"), hash_name("a::Bond"));
    }
}
