//! Checked, fast communication between the threads, processes and GPUs of a simulation.
//!
//! ```
//! use rankwire::{Reduction::Sum, Stream};
//!
//! let totals = rankwire::threads(4, |world| {
//!     let mut energy = [world.rank() as f64];
//!     world.all_reduce(&mut energy, Sum, Stream::NONE)?;
//!     Ok(energy[0])
//! })?;
//! assert_eq!(totals, [6.0; 4]);
//! # Ok::<(), rankwire::Error>(())
//! ```
//!
//! A *rank* is a thread ([`threads`]) or a process ([`join`]). Ranks call collectives on a
//! [`Group`], with their own memory or with [`Buffer`]s that all of them can address. Neighbours
//! exchange data through a [`Halo`] on a [`Grid`], or through [channels](Group::sender). A
//! [`Cluster`] forms worlds that span hosts.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64", target_endian = "little")))]
compile_error!("rankwire needs 64-bit little-endian Linux");

mod across;
mod agree;
pub mod bindings;
mod buffer;
mod call;
mod cluster;
mod cuda;
mod data;
mod element;
mod error;
mod exact;
mod gpu;
mod grid;
mod group;
mod halo;
mod host;
mod mail;
mod member;
mod membership;
mod memory;
mod net;
mod ops;
mod plan;
mod settings;
mod sync;
mod task;
mod trace;
mod world;

pub use buffer::{Buffer, View, ViewMut};
pub use cluster::Cluster;
pub use cuda::{Event, Gpu, Kernel, Module, Stream};
pub use data::{Data, DataMut, GpuSlice};
pub use element::{Locatable, Located, Number, Reduction};
pub use error::{Departure, Error, Result};
pub use exact::Real;
pub use grid::{Displacement, Grid, GridBuilder, Path, Paths, Random};
pub use group::Group;
pub use half::{bf16, f16};
pub use halo::{Additive, Fields, Halo, HaloBuilder, MAX_FIELDS, Order, Scalar};
pub use host::Reduce;
pub use mail::{MAX_BACKLOG_BYTES, MAX_BACKLOG_MESSAGES};
pub use membership::topology::{GpuPath, MAX_GPU_RANKS};
pub use membership::{MAX_RANKS, MAX_WORLD_RANKS, Supervisor};
pub use memory::Memory;
pub use memory::host::available_host_memory;
pub use net::{Network, Threading, Traffic, Transfer};
pub use num_complex::Complex;
pub use ops::{
    Arrival, CUDA_HEADER, Collective, Graph, Growable, Hub, KernelSignals, MAX_SIGNAL_SLOTS,
    Receiver, Receiving, Request, Root, Sender, Sending, Signals, Span,
};
pub use plan::layout::MAX_DIMENSIONS;
pub use sync::{MAX_BATCH, while_waiting};
pub use trace::{MAX_TRACE_EVENTS, Timeline, Trace, TraceEvent};
pub use world::{join, processes, spans_hosts, threads};

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;
