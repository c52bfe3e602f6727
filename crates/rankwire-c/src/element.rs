//! Element types, as numbers.

#![allow(dead_code, reason = "the constants are for C")]

use std::ffi::c_char;
use std::sync::OnceLock;

use rankwire::Result;
use rankwire::bindings::{Element, Kind};

use crate::argument::{choice, given, invalid, text};
use crate::group::answer;
use crate::status::rankwire_status;

/// The type of an array's elements: a constant, or one that this process has made.
pub type rankwire_type = u32;
/// A byte that can only be copied.
pub const RANKWIRE_BYTE: rankwire_type = 0;
pub const RANKWIRE_I8: rankwire_type = 1;
pub const RANKWIRE_U8: rankwire_type = 2;
pub const RANKWIRE_I16: rankwire_type = 3;
pub const RANKWIRE_U16: rankwire_type = 4;
pub const RANKWIRE_I32: rankwire_type = 5;
pub const RANKWIRE_U32: rankwire_type = 6;
pub const RANKWIRE_I64: rankwire_type = 7;
pub const RANKWIRE_U64: rankwire_type = 8;
pub const RANKWIRE_F16: rankwire_type = 9;
pub const RANKWIRE_BF16: rankwire_type = 10;
pub const RANKWIRE_F32: rankwire_type = 11;
pub const RANKWIRE_F64: rankwire_type = 12;
pub const RANKWIRE_COMPLEX_F32: rankwire_type = 13;
pub const RANKWIRE_COMPLEX_F64: rankwire_type = 14;
/// A value and then its location, an unsigned integer as wide. Min and max keep both.
pub const RANKWIRE_LOCATED_I32: rankwire_type = 15;
pub const RANKWIRE_LOCATED_I64: rankwire_type = 16;
pub const RANKWIRE_LOCATED_F32: rankwire_type = 17;
pub const RANKWIRE_LOCATED_F64: rankwire_type = 18;

/// By their constants, which are the library's numbers for them.
const NUMBERS: [Element; Kind::ALL.len()] = {
    let (mut numbers, mut kind) = ([Element::number(Kind::Plain); Kind::ALL.len()], 0);
    while kind < numbers.len() {
        numbers[kind] = Element::number(Kind::ALL[kind]);
        kind += 1;
    }
    numbers
};

const FIRST_MADE: usize = 256;
static MADE: [OnceLock<Element>; 4096] = [const { OnceLock::new() }; _];

#[inline(always)]
pub(crate) fn element_of(number: rankwire_type) -> Result<Element> {
    fn made(number: rankwire_type) -> Result<Element> {
        let made = MADE.get((number as usize).wrapping_sub(FIRST_MADE)).and_then(OnceLock::get);
        made.copied().ok_or_else(|| invalid("type", format_args!("is {number}, which is no type")))
    }
    NUMBERS.get(number as usize).map_or_else(|| made(number), |&element| Ok(element))
}

fn number_for(element: Element) -> Result<rankwire_type> {
    let made = || MADE.iter().position(|made| *made.get_or_init(|| element) == element);
    let known = NUMBERS.iter().position(|&number| number == element);
    let full = || invalid("type", format_args!("cannot be made: there are {} others", MADE.len()));
    Ok(known.or_else(|| Some(FIRST_MADE + made()?)).ok_or_else(full)? as rankwire_type)
}

/// The type of so many numbers side by side, as in `double[3]`. Halos can shift and add these.
/// Types are not freed, and asking again gives the same one.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_vector_type(
    number: rankwire_type,
    lanes: usize,
    type_: Option<&mut rankwire_type>,
) -> rankwire_status {
    answer("type", type_, || {
        number_for(Element::vector(choice("number", number, Kind::ALL)?, lanes)?)
    })
}

/// The type of a struct of `size` bytes. Ranks agree on it if they give the same size and `name`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_struct_type(
    size: usize,
    name: *const c_char,
    type_: Option<&mut rankwire_type>,
) -> rankwire_status {
    answer("type", type_, || {
        // SAFETY: C vouches for the string.
        number_for(Element::plain(size, &given("name", unsafe { text(name) })?)?)
    })
}
