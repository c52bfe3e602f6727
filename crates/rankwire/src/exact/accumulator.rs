//! A fixed-point number wide enough for any sum of products of doubles, and its rounding.

/// The weight of the lowest bit: that of the product of the two smallest doubles.
const LOWEST: i32 = -2 * 1074;
/// Each limb stands for 32 bits, and has 31 more to take additions before it must carry.
const LIMBS: usize = 136;

// After the limbs come counts of the terms that are no numbers, and of those that fix a zero's sign.
const NAN: usize = LIMBS;
const PLUS_INFINITY: usize = LIMBS + 1;
const MINUS_INFINITY: usize = LIMBS + 2;
const MINUS_ZERO: usize = LIMBS + 3;
const NOT_MINUS_ZERO: usize = LIMBS + 4;
pub(super) const WORDS: usize = LIMBS + 5;

/// Accumulators are added by adding their words. kernels/exact.cu has the same layout.
pub(super) struct Accumulator(pub [i64; WORDS]);

/// A finite double's magnitude as `(mantissa, exponent)`.
fn decompose(value: f64) -> (u64, i32) {
    let (field, fraction) =
        ((value.to_bits() >> 52 & 0x7ff) as i32, value.to_bits() & ((1 << 52) - 1));
    if field == 0 { (fraction, -1074) } else { (fraction | 1 << 52, field - 1075) }
}

impl Accumulator {
    pub fn new() -> Self {
        Self([0; WORDS])
    }

    /// Adds `value * 2^exponent`.
    pub fn add(&mut self, value: i64, exponent: i32) {
        let position = (exponent - LOWEST) as usize;
        let shifted = i128::from(value) << (position % 32);
        let limbs = &mut self.0[position / 32..][..3];
        limbs[0] += i64::from(shifted as u32);
        limbs[1] += i64::from((shifted >> 32) as u32);
        limbs[2] += (shifted >> 64) as i64;
    }

    /// Adds `a * b`, whatever they are.
    pub fn add_product(&mut self, a: f64, b: f64) {
        if !(a.is_finite() && b.is_finite()) {
            let product = a * b;
            self.0[if product.is_nan() {
                NAN
            } else if product > 0.0 {
                PLUS_INFINITY
            } else {
                MINUS_INFINITY
            }] += 1;
            return;
        }
        let sign = if a.is_sign_negative() == b.is_sign_negative() { 1 } else { -1 };
        let ((a, a_exponent), (b, b_exponent)) = (decompose(a), decompose(b));
        let product = u128::from(a) * u128::from(b);
        self.add(sign * (product as i64 & ((1 << 53) - 1)), a_exponent + b_exponent);
        self.add(sign * (product >> 53) as i64, a_exponent + b_exponent + 53);
    }

    /// A sum is -0 only if all its terms are. This stops at the first that is not.
    pub fn note_zeros(&mut self, mut factors: impl ExactSizeIterator<Item = (f64, f64)>) {
        if factors.len() > 0 {
            let all = factors.all(|(a, b)| {
                (a == 0.0 || b == 0.0) && a.is_sign_negative() != b.is_sign_negative()
            });
            self.0[if all { MINUS_ZERO } else { NOT_MINUS_ZERO }] += 1;
        }
    }

    /// Brings every limb but the last into 32 bits, which makes room for 2^31 more additions.
    pub fn carry(&mut self) {
        for limb in 0..LIMBS - 1 {
            self.0[limb + 1] += self.0[limb] >> 32;
            self.0[limb] &= 0xffff_ffff;
        }
    }

    /// The bits of the nearest value, ties to even, in the IEEE format with these field widths.
    pub fn round(mut self, exponent_bits: u32, fraction_bits: u32) -> u64 {
        let sign_bit = 1 << (exponent_bits + fraction_bits);
        let infinity = sign_bit - (1 << fraction_bits);
        match [NAN, PLUS_INFINITY, MINUS_INFINITY].map(|count| self.0[count] > 0) {
            [false, false, false] => {}
            [false, true, false] => return infinity,
            [false, false, true] => return sign_bit | infinity,
            _ => return infinity | 1 << (fraction_bits - 1),
        }
        self.carry();
        let sign = if self.0[LIMBS - 1] < 0 { sign_bit } else { 0 };
        if sign != 0 {
            self.0[..LIMBS].iter_mut().for_each(|limb| *limb = -*limb);
            self.carry();
        }
        let Some(top) = self.0[..LIMBS].iter().rposition(|&limb| limb != 0) else {
            return if self.0[MINUS_ZERO] > 0 && self.0[NOT_MINUS_ZERO] == 0 {
                sign_bit
            } else {
                0
            };
        };
        // Positions count bits from the lowest. `last` is that of the result's last place.
        let highest = top as u32 * 32 + self.0[top].ilog2();
        let smallest = (2 - (1 << (exponent_bits - 1)) - fraction_bits as i32 - LOWEST) as u32;
        let last = smallest.max(highest.saturating_sub(fraction_bits));
        let (limb, shift) = ((last as usize - 1) / 32, (last - 1) % 32);
        let window = self.0[limb..LIMBS]
            .iter()
            .take(3)
            .rev()
            .fold(0, |bits, &limb| bits << 32 | limb as u128);
        let (mantissa, half) = ((window >> shift >> 1) as u64, window >> shift & 1 == 1);
        let more = window & ((1 << shift) - 1) != 0 || self.0[..limb].iter().any(|&limb| limb != 0);
        let mantissa = mantissa + u64::from(half && (more || mantissa % 2 == 1));
        // The mantissa's leading bit, and any carry out of it, add to the exponent field.
        sign | infinity.min((u64::from(last - smallest) << fraction_bits) + mantissa)
    }
}
