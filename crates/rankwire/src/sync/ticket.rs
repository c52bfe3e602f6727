//! Whether the GPU work that a rank has queued is known to have finished.

use std::sync::Arc;

use super::Board;
use crate::Error;

/// A rank numbers each kind of work by itself.
#[derive(Clone, Copy)]
pub(crate) enum Work {
    Rounds,
    Messages,
}

/// Stands for one GPU operation of one rank.
#[derive(Clone)]
pub(crate) struct Ticket {
    pub board: Arc<Board>,
    pub rank: usize,
    pub work: Work,
    pub number: u64,
}

impl Ticket {
    pub fn note_queued(&self) {
        self.board.note_gpu_queued(self.rank, self.work, self.number);
    }

    /// The fault that may have cut it short.
    pub fn interruption(&self) -> Option<Error> {
        self.board.fault().filter(|_| self.board.gpu_finished(self.rank, self.work) < self.number)
    }
}
