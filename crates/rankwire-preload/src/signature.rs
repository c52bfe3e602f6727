//! Type signatures: sequences of basic types, as hashes that do not depend on how they were grouped.

const PRIME: u64 = (1 << 61) - 1;
const BASE: u64 = 0x1234_5678_9abc_def1;

/// The sequence's letters as the digits of a number, and `BASE` to the power of its length.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct Signature {
    pub digits: u64,
    scale: u64,
}

fn multiply_add(a: u64, b: u64, c: u64) -> u64 {
    let whole = u128::from(a) * u128::from(b) + u128::from(c);
    ((whole as u64 & PRIME) + (whole >> 61) as u64) % PRIME
}

impl Signature {
    pub const EMPTY: Self = Self { digits: 0, scale: 1 };

    pub fn letter(is_float: bool, size: usize) -> Self {
        Self { digits: 2 * size as u64 + u64::from(is_float), scale: BASE }
    }

    pub fn then(self, next: Self) -> Self {
        Self {
            digits: multiply_add(self.digits, next.scale, next.digits),
            scale: multiply_add(self.scale, next.scale, 0),
        }
    }

    pub fn times(self, count: usize) -> Self {
        match count {
            0 => Self::EMPTY,
            1 => self,
            _ => self.then(self).times(count / 2).then(self.times(count % 2)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Signature;

    #[test]
    fn order_counts_and_grouping_does_not() {
        let (int, float) = (Signature::letter(false, 4), Signature::letter(true, 4));
        let pair = int.then(float);
        assert_eq!(pair.times(21), pair.times(3).times(7));
        assert_eq!(pair.times(21), int.then(float.then(int).times(20)).then(float));
        assert_ne!(pair, float.then(int));
        assert_ne!(pair.times(21), pair.times(20));
        assert_ne!(int.times(2), Signature::letter(false, 8));
    }
}
