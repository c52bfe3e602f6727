//! The types of element that reductions are timed on.

use rankwire::bindings::{self, Kind};

/// pattern.h lists these in the same order.
#[derive(Clone, Copy, PartialEq, bytemuck::NoUninit, clap::ValueEnum)]
#[repr(u32)]
pub enum Element {
    F32,
    F64,
    Bf16,
    I32,
}

/// bf16 holds the integers up to 256, which the sums of more ranks would pass.
pub const MAX_BF16_RANKS: usize = 8;

impl Element {
    fn kind(self) -> Kind {
        match self {
            Self::F32 => Kind::F32,
            Self::F64 => Kind::F64,
            Self::Bf16 => Kind::Bf16,
            Self::I32 => Kind::I32,
        }
    }

    pub fn erased(self) -> bindings::Element {
        bindings::Element::number(self.kind())
    }

    pub fn name(self) -> &'static str {
        self.kind().name()
    }

    pub fn size(self) -> usize {
        self.erased().size()
    }

    /// After how many elements a ripple repeats.
    pub fn ripple_period(self) -> u32 {
        if self == Self::Bf16 { 7 } else { 251 }
    }

    /// The bits of a step's number that are added to its inputs.
    pub fn step_mask(self) -> usize {
        if self == Self::Bf16 { 3 } else { 63 }
    }
}
