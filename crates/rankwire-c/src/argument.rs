//! Pointers and numbers from C, as Rust's values.

use std::borrow::Cow;
use std::ffi::{CStr, c_char};
use std::fmt::Display;

use rankwire::{Error, Result};

#[cold]
pub(crate) fn invalid(argument: &'static str, problem: impl Display) -> Error {
    Error::Invalid { argument, problem: problem.to_string() }
}

/// A pointer or a function that may not be null.
#[inline(always)]
pub(crate) fn given<T>(argument: &'static str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| invalid(argument, "is null"))
}

/// The one of `choices` that a constant stands for.
#[inline(always)]
pub(crate) fn choice<T: Copy>(argument: &'static str, number: u32, choices: &[T]) -> Result<T> {
    #[cold]
    fn unknown(argument: &'static str, number: u32) -> Error {
        invalid(argument, format_args!("is {number}, which is none of its constants"))
    }
    choices.get(number as usize).copied().ok_or_else(|| unknown(argument, number))
}

fn check_list<T>(argument: &'static str, start: *const T, len: usize) -> Result<()> {
    match () {
        () if start.is_null() => Err(invalid(argument, "is null")),
        () if !start.is_aligned() => Err(invalid(argument, "is not aligned")),
        () if len.saturating_mul(size_of::<T>()) > isize::MAX as usize => {
            Err(invalid(argument, format_args!("cannot have {len} entries")))
        }
        () => Ok(()),
    }
}

/// # Safety
/// Unless `start` is null, `len` values must be there for as long as the result is used.
#[inline]
pub(crate) unsafe fn list<'a, T>(
    argument: &'static str,
    start: *const T,
    len: usize,
) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    // SAFETY: the pointer has been checked, and the caller vouches for the rest.
    check_list(argument, start, len).map(|()| unsafe { std::slice::from_raw_parts(start, len) })
}

/// As `list`, where null stands for none.
///
/// # Safety
/// As for `list`.
#[inline]
pub(crate) unsafe fn optional_list<'a, T>(
    argument: &'static str,
    start: *const T,
    len: usize,
) -> Result<Option<&'a [T]>> {
    // SAFETY: the caller's promise is the same.
    (!start.is_null()).then(|| unsafe { list(argument, start, len) }).transpose()
}

/// # Safety
/// Unless `target` is null, it must have room for the values.
pub(crate) unsafe fn write_list<T: Copy>(
    argument: &'static str,
    target: *mut T,
    values: &[T],
) -> Result<()> {
    check_list(argument, target, values.len())?;
    // SAFETY: the pointer has been checked, and the caller vouches for the room.
    unsafe { target.copy_from(values.as_ptr(), values.len()) };
    Ok(())
}

/// # Safety
/// `start` must be null or a string.
pub(crate) unsafe fn text<'a>(start: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: the caller vouches for it.
    (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }.to_string_lossy())
}
