//! The values in an input or a result, and how the host writes and checks them.

use std::ops::{BitOr, BitXor};

use bytemuck::{NoUninit, Pod};
use multiversion::multiversion;

use super::element::Element;

/// Element `i` stands for `value + ripple * ((phase + i) % period)`, an integer that its type holds
/// exactly. This matches pattern.h.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct Pattern {
    pub data: usize,
    pub count: usize,
    pub wrong: usize,
    pub value: f32,
    pub ripple: f32,
    pub phase: usize,
    pub period: u32,
    pub element: Element,
}

/// The bits of an element.
trait Word: Pod + Eq + BitOr<Output = Self> + BitXor<Output = Self> {}

impl Word for u16 {}
impl Word for u32 {}
impl Word for u64 {}

impl Pattern {
    /// Writes the elements, or if it `CHECKS` says whether any is wrong.
    ///
    /// # Safety
    /// They must be in host memory, and not be in other use.
    #[inline]
    pub unsafe fn visit<const CHECKS: bool>(&self) -> bool {
        // SAFETY: the caller vouches for the elements, and each word is as wide as its element.
        unsafe {
            match self.element {
                Element::F32 => self.visit_as(CHECKS, f32::to_bits),
                Element::F64 => self.visit_as(CHECKS, |value| f64::from(value).to_bits()),
                Element::Bf16 => self.visit_as(CHECKS, |value| (value.to_bits() >> 16) as u16),
                Element::I32 => self.visit_as(CHECKS, |value| value as u32),
            }
        }
    }

    /// # Safety
    /// As for `visit`. `W` must be as wide as an element.
    #[inline(always)]
    unsafe fn visit_as<W: Word>(&self, checks: bool, encode: fn(f32) -> W) -> bool {
        // SAFETY: the caller vouches for the elements.
        let data = unsafe { std::slice::from_raw_parts_mut(self.data as *mut W, self.count) };
        if self.ripple != 0.0 {
            return self.visit_rippled(data, checks, encode);
        }
        if !checks {
            fill(data, encode(self.value));
        }
        checks && differs(data, encode(self.value))
    }

    #[cold]
    fn visit_rippled<W: Word>(&self, data: &mut [W], checks: bool, encode: fn(f32) -> W) -> bool {
        let period = (0..self.period).map(|step| encode(self.value + self.ripple * step as f32));
        let words = period.cycle().skip(self.phase % self.period as usize);
        let mut pairs = data.iter_mut().zip(words);
        if checks {
            return pairs.any(|(element, word)| *element != word);
        }
        pairs.for_each(|(element, word)| *element = word);
        false
    }
}

#[multiversion(targets = "simd")]
fn fill<W: Word>(data: &mut [W], word: W) {
    data.fill(word);
}

#[multiversion(targets = "simd")]
fn differs<W: Word>(data: &[W], word: W) -> bool {
    data.iter().fold(W::zeroed(), |bits, &element| bits | (element ^ word)) != W::zeroed()
}
