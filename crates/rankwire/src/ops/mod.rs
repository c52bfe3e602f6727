//! The operations on a group. Each checks its arguments, picks a plan and has it executed.

mod allocate;
mod arrays;
mod backlog;
mod channel;
mod check;
mod collective;
mod graph;
mod hub;
mod messages;
mod notice;
mod one_sided;
mod part;
mod request;
mod run;
mod signals;
mod span;
mod split;
mod switches;
mod values;
mod varying;

pub(crate) use backlog::Backlog;
pub(crate) use channel::Peer;
pub use channel::{Receiver, Sender};
pub use collective::{Collective, Root};
pub use graph::Graph;
pub use hub::Hub;
pub use messages::{Arrival, Receiving, Sending};
pub use request::Request;
pub use signals::{CUDA_HEADER, KernelSignals, MAX_SIGNAL_SLOTS, Signals};
pub use span::Span;
pub use varying::Growable;
pub(crate) use varying::{Growing, Resize};
