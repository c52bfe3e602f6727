//! What an MPI datatype holds, and where.

use std::ffi::c_int;
use std::sync::LazyLock;

use rankwire::bindings::{Element, Kind};

use crate::mpi::{self, Handle};
use crate::registry::{Registry, never_copy};
use crate::signature::Signature;

pub const BYTE: Element = Element::number(Kind::Plain);

/// The groups into which MPI sorts basic types, by the reductions that they have.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Signed,
    Unsigned,
    /// Those of Fortran, and `MPI_AINT` and its like. They have no logical reductions.
    ForeignInteger,
    Float,
    Complex,
    Bool,
    Byte,
    /// Characters, and Fortran's truth values, whose bits depend on the compiler.
    Symbol,
    /// A value and its location.
    Pair,
    Other,
}

impl Class {
    fn of(name: &str) -> Self {
        let name = name.strip_prefix("MPI_").unwrap_or_default();
        match name.split(|letter: char| letter.is_ascii_digit()).next().unwrap_or_default() {
            "SIGNED_CHAR" | "SHORT" | "INT" | "LONG" | "LONG_LONG" | "LONG_LONG_INT" => {
                Self::Signed
            }
            "INTEGER" | "AINT" | "OFFSET" | "COUNT" => Self::ForeignInteger,
            "FLOAT" | "DOUBLE" | "LONG_DOUBLE" | "REAL" | "DOUBLE_PRECISION" => Self::Float,
            "C_BOOL" | "CXX_BOOL" => Self::Bool,
            "BYTE" => Self::Byte,
            "CHAR" | "WCHAR" | "CHARACTER" | "LOGICAL" => Self::Symbol,
            "FLOAT_INT" | "DOUBLE_INT" | "LONG_INT" | "LONG_DOUBLE_INT" => Self::Pair,
            "" if ["2INT", "2INTEGER", "2REAL", "2DOUBLE_PRECISION"].contains(&name) => Self::Pair,
            stem if stem == "UINT" || stem.starts_with("UNSIGNED") => Self::Unsigned,
            stem if stem.ends_with("COMPLEX") => Self::Complex,
            _ => Self::Other,
        }
    }

    /// rankwire's number of this class and size, or else `Plain`.
    fn kind(self, size: usize) -> Kind {
        use Kind::*;
        let kinds: &[_] = match self {
            Self::Signed | Self::ForeignInteger => &[I8, I16, I32, I64],
            Self::Unsigned | Self::Bool | Self::Byte | Self::Symbol => &[U8, U16, U32, U64],
            Self::Float => &[F32, F64],
            Self::Complex => &[ComplexF32, ComplexF64],
            Self::Pair | Self::Other => &[],
        };
        kinds.iter().copied().find(|&kind| Element::number(kind).size() == size).unwrap_or(Plain)
    }
}

#[derive(Clone, Copy)]
pub struct Datatype {
    pub handle: Handle,
    pub size: usize,
    pub extent: isize,
    /// Where an element's first byte is.
    pub start: isize,
    /// An element's bytes lie in order, with no gaps.
    pub is_dense: bool,
    /// It tells floats from integers, and sizes apart. Programs mix up signs, which does no harm.
    pub signature: Signature,
    /// It has bytes that match any type, as those of `MPI_PACKED` do.
    pub is_untyped: bool,
    /// What it is a repetition of, and how many of those it holds.
    pub unit: Element,
    pub units: usize,
    /// All of it as one element, which a user's reduction needs.
    pub whole: Element,
    /// `Other` unless it is predefined.
    pub class: Class,
    /// The number that all of it consists of, or else `Plain`.
    pub kind: Kind,
    /// The same as an element, if it is predefined.
    pub number: Element,
    /// A pair as an element of `MPI_MINLOC`, and of `MPI_MAXLOC`. rankwire sees two custom reductions,
    /// so it takes these to tell them apart.
    pub located: [Element; 2],
}

static DATATYPES: Registry<Datatype> = Registry::new();

extern "C" fn forget(handle: Handle, _: c_int, _: usize, _: usize) -> c_int {
    // SAFETY: a program does not free a type while a blocking call uses it.
    unsafe { DATATYPES.remove(handle) };
    mpi::SUCCESS
}

impl Datatype {
    /// None for the null handle.
    ///
    /// # Safety
    /// MPI must be running, and `handle` be null or a datatype that outlasts the use of the result.
    #[inline(always)]
    pub unsafe fn of<'a>(handle: Handle) -> Option<&'a Self> {
        // SAFETY: the caller vouches for the handle, whose entry is only read until it is freed.
        unsafe { DATATYPES.get(handle, move || Self::watch(handle)).map(|entry| &*entry) }
    }

    /// `MPI_BYTE`, to stand in for the null type.
    #[cold]
    pub fn bytes() -> &'static Self {
        static BYTES: LazyLock<Datatype> =
            LazyLock::new(|| Datatype::untyped(*mpi::BYTE, 1, [1, 0, 1]));
        &BYTES
    }

    /// What can be said without a look inside. `span` is from an element's first byte to its last.
    fn untyped(handle: Handle, size: usize, [extent, start, span]: [isize; 3]) -> Self {
        Self {
            handle,
            size,
            extent,
            start,
            is_dense: size == 0 || span == size as isize,
            signature: Signature::EMPTY,
            is_untyped: size > 0,
            unit: BYTE,
            units: size,
            whole: Self::unit_for(Signature::EMPTY, size),
            class: Class::Other,
            kind: Kind::Plain,
            number: BYTE,
            located: [BYTE; 2],
        }
    }

    /// # Safety
    /// As for `of`.
    unsafe fn watch(handle: Handle) -> Option<Self> {
        static KEY: LazyLock<c_int> = LazyLock::new(|| {
            let mut key = 0;
            // SAFETY: MPI is running, and the callbacks have its types.
            unsafe { mpi::Type_create_keyval(never_copy, forget, &mut key, 0) };
            key
        });
        if [0, *mpi::TYPE_NULL].contains(&handle) {
            return None;
        }
        // SAFETY: the caller vouches for the handle.
        unsafe {
            let (datatype, is_derived) = Self::decode(handle);
            if is_derived {
                mpi::Type_set_attr(handle, *KEY, 0);
            }
            Some(datatype)
        }
    }

    /// Also says whether it is derived.
    ///
    /// # Safety
    /// MPI must be running, and `handle` be a datatype.
    unsafe fn decode(handle: Handle) -> (Self, bool) {
        let (mut size, [mut extent, mut start, mut span]) = (0, [0; 3]);
        // SAFETY: the caller vouches for the handle. MPI gives its parts as handles of their own.
        let (recipe, parts) = unsafe {
            mpi::Type_size_x(handle, &mut size);
            mpi::Type_get_extent_x(handle, &mut 0, &mut extent);
            mpi::Type_get_true_extent_x(handle, &mut start, &mut span);
            let recipe = mpi::recipe(handle);
            let parts = Vec::from_iter(recipe.parts.iter().map(|&(mut part)| {
                let (datatype, is_derived) = Self::decode(part);
                if is_derived {
                    mpi::Type_free(&mut part);
                }
                datatype
            }));
            (recipe, parts)
        };
        let untyped = Self::untyped(handle, size, [extent, start, span]);
        let datatype = match recipe.combiner {
            mpi::COMBINER_NAMED => untyped.basic(),
            _ if size == 0 || parts.is_empty() => untyped,
            mpi::COMBINER_STRUCT => {
                let (counts, offsets) = recipe.numbers[1..].split_at(parts.len());
                let members = parts.iter().zip(counts).zip(offsets);
                untyped
                    .made_of(members.map(|((part, &count), &at)| (part, count as usize, Some(at))))
            }
            combiner => {
                let keeps_order =
                    [mpi::COMBINER_DUP, mpi::COMBINER_CONTIGUOUS, mpi::COMBINER_RESIZED];
                let at = keeps_order.contains(&combiner).then_some(0);
                untyped.made_of([(&parts[0], size / parts[0].size, at)].into_iter())
            }
        };
        (datatype, !parts.is_empty())
    }

    /// Names are the same in every MPI, and handles are not.
    fn basic(self) -> Self {
        let name = self.name();
        let class = Class::of(&name);
        if class == Class::Pair {
            let located = |end| Element::plain(self.size, &format!("{end} {name}")).unwrap_or(BYTE);
            return Self { class, located: ["least", "greatest"].map(located), ..self };
        }
        let kind = class.kind(self.size);
        let typed = Self { class, kind, number: Element::number(kind), ..self };
        if matches!(class, Class::Byte | Class::Other) || self.size == 0 {
            return typed;
        }
        let is_float = matches!(class, Class::Float | Class::Complex);
        let units = if class == Class::Complex { 2 } else { 1 };
        let size = self.size / units;
        let letter = Signature::letter(is_float, size);
        typed.typed(letter.times(units), Self::unit_for(letter, size))
    }

    /// Each part comes with how many there are, and where they start if they lie end to end.
    fn made_of<'a>(self, parts: impl Iterator<Item = (&'a Self, usize, Option<isize>)>) -> Self {
        let parts = Vec::from_iter(parts.filter(|(part, count, _)| part.size * count > 0));
        let (mut end, first) = (self.start, parts[0].0);
        let is_dense = parts.iter().all(|&(part, count, at)| {
            let follows = at.is_some_and(|at| at.wrapping_add(part.start) == end);
            end = end.wrapping_add((part.size * count) as isize);
            follows && part.is_gapless(count)
        });
        let is_one_kind = parts.iter().all(|part| part.0.kind == first.kind);
        let whole =
            Self { is_dense, kind: if is_one_kind { first.kind } else { Kind::Plain }, ..self };
        if parts.iter().any(|part| part.0.is_untyped) {
            return whole;
        }
        let signatures = parts.iter().map(|(part, count, _)| part.signature.times(*count));
        let signature = signatures.fold(Signature::EMPTY, Signature::then);
        let repeats = parts.iter().all(|part| part.0.unit == first.unit);
        whole.typed(
            signature,
            if repeats { first.unit } else { Self::unit_for(signature, self.size) },
        )
    }

    fn unit_for(signature: Signature, size: usize) -> Element {
        Element::plain(size, &signature.digits.to_string()).unwrap_or(BYTE)
    }

    fn typed(self, signature: Signature, unit: Element) -> Self {
        let (units, whole) = (self.size / unit.size(), Self::unit_for(signature, self.size));
        Self { signature, is_untyped: false, unit, units, whole, ..self }
    }

    /// Whether `count` elements are one run of bytes, in order.
    #[inline(always)]
    pub fn is_gapless(&self, count: usize) -> bool {
        self.is_dense && (self.extent == self.size as isize || count <= 1)
    }

    /// Empty for a derived type that the program has not named.
    pub fn name(&self) -> String {
        let (mut name, mut len) = ([0; 256], 0);
        // SAFETY: the handle lives as long as this does, and no MPI's names are this long.
        unsafe { mpi::Type_get_name(self.handle, name.as_mut_ptr(), &mut len) };
        String::from_utf8_lossy(&name[..len as usize]).into()
    }
}
