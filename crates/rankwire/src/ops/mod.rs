//! The operations on a group. Each checks its arguments, picks a plan and has it executed.

mod allocate;
mod arrays;
mod backlog;
mod check;
mod collective;
mod notice;
mod request;
mod run;
mod split;
mod values;
mod varying;

pub(crate) use backlog::Backlog;
pub use collective::{Collective, Root};
pub use request::Request;
pub use varying::Growable;
