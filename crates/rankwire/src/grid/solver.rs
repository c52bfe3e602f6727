//! What iterative solvers need of a grid: sums that can be kept local, and random numbers.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use super::{Grid, layout};
use crate::{DataMut, Group, Number, Reduction, Result, Stream};

/// A reproducible stream of random numbers, from [`Grid::random`]. It is ChaCha with 8 rounds.
#[derive(Clone, Debug)]
pub struct Random(ChaCha8Rng);

impl Random {
    /// 64 random bits.
    pub fn bits(&mut self) -> u64 {
        self.0.next_u64()
    }

    /// A number from 0 up to but not including 1.
    pub fn uniform(&mut self) -> f64 {
        (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }
}

impl Grid {
    /// This rank's own stream of random numbers. It depends only on `seed`, the grid's extents and
    /// the rank's coordinates.
    pub fn random(&self, seed: u64) -> Random {
        let mut key = [0; 32];
        key[..8].copy_from_slice(&seed.to_le_bytes());
        let mut generator = ChaCha8Rng::from_seed(key);
        generator.set_stream(layout::point(&self.extents, &self.own) as u64);
        Random(generator)
    }

    /// Runs `body` on a grid whose [`all_reduce`](Self::all_reduce) keeps sums and averages to each
    /// rank, as a domain-decomposed preconditioner needs. Other reductions stay global.
    pub fn with_local_sums<R>(&self, body: impl FnOnce(&Self) -> R) -> R {
        body(&Self { local_sums: true, ..self.clone() })
    }

    /// Whether this is within [`with_local_sums`](Self::with_local_sums).
    pub fn sums_are_local(&self) -> bool {
        self.local_sums
    }

    /// As [`Group::all_reduce`], unless [sums are local](Self::with_local_sums) and it is one: then
    /// `data` stays as it is. In GPU memory the result stays there, and the host does not wait.
    pub fn all_reduce<T: Number>(
        &self,
        group: &mut Group,
        data: &mut (impl DataMut<Item = T> + ?Sized),
        reduction: Reduction,
        stream: &Stream,
    ) -> Result<()> {
        self.check_group(group)?;
        if !(self.local_sums && matches!(reduction, Reduction::Sum | Reduction::Average)) {
            return group.all_reduce(data, reduction, stream);
        }
        // A call on host memory always follows the stream.
        if data.region().gpu().is_none() { stream.wait() } else { Ok(()) }
    }
}
