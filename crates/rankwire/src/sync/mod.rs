//! How the ranks of a group wait for each other: rounds on a board in shared memory.

mod board;
mod idle;
mod primitive;
pub(crate) mod protocol;
mod seat;
mod sentry;
mod share;
mod shrink;
mod ticket;
mod turns;
mod wait;

pub(crate) use crate::membership::Wait;
pub(crate) use board::{Board, Fault, INLINE_BYTES, STAGE_BYTES};
pub(crate) use idle::call_back;
pub use idle::{set_progress, while_waiting};
pub use seat::MAX_BATCH;
pub(crate) use seat::{Seat, Token};
pub(crate) use sentry::Sentry;
pub(crate) use ticket::{Ticket, Work};
pub(crate) use turns::{Turn, Turns};
pub(crate) use wait::Waiter;
