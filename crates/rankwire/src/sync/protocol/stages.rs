//! Which stage a rank fills in a round. `board` has the rules.
//!
//! A core that has read a stage holds its cache lines, and the owner has to take them back to fill
//! it again. Between two ranks a stage has one reader, so the reader can fill it next instead.

use super::Slot;

/// One rank's record. All ranks' are alike between rounds.
#[derive(Default)]
pub(crate) struct Stages {
    /// 1 after an odd number of swaps and keeps, when rounds use the other turn's stages.
    shifted: u64,
    /// By turn: 1 if the two ranks have each other's stage.
    crossed: [usize; 2],
}

impl Stages {
    /// The desk and the turn of the stage that `rank` has for `round`.
    #[inline]
    pub fn place(&self, rank: usize, round: u64) -> (usize, usize) {
        let turn = Slot::<()>::turn(round ^ self.shifted);
        (rank ^ self.crossed[turn], turn)
    }

    /// Gives each of two ranks, for the next round, the stage that the other filled for `round`.
    /// Both must do this, once they have read that stage, and neither may have read its own.
    #[inline]
    pub fn swap(&mut self, round: u64) {
        self.crossed[self.place(0, round).1] ^= 1;
        self.keep();
    }

    /// Gives each rank, for the next round, the stage that it had for the last. All must do this, and
    /// none may have touched a stage in that round.
    #[inline]
    pub fn keep(&mut self) {
        self.shifted ^= 1;
    }
}
