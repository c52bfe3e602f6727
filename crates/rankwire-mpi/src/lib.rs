//! Joins the hosts of a [rankwire] job with MPI.
//!
//! ```no_run
//! use rankwire::{Reduction::Sum, Stream};
//!
//! let cluster = rankwire_mpi::init()?;
//! let mut world = cluster.join()?;
//! world.all_reduce(&mut [1.0], Sum, Stream::NONE)?;
//! # Ok::<(), rankwire::Error>(())
//! ```
//!
//! MPI is loaded at run time, so one program runs under Open MPI, under MPICH and its relatives, and
//! on one host with no MPI at all. It is the library that the process has already, or the one that
//! `RANKWIRE_MPI_LIBRARY` names, or else the launcher's kind from the usual library paths.

mod library;
mod network;

use library::Library;
use network::Mpi;
use rankwire::{Cluster, Error, Group, Result};

/// The cluster of `MPI_COMM_WORLD`. Collective.
///
/// If the application has not started MPI, this does, and dropping the last cluster finalises it.
pub fn init() -> Result<Cluster> {
    let library = Library::get()?;
    // SAFETY: the world is a communicator whenever MPI runs.
    let cluster = Cluster::new(unsafe { Mpi::on(library, library.world, true)? });
    match (cluster.processes(), rankwire::processes()?) {
        (1, launched @ 2..) => Err(Error::Join(format!(
            "the launcher started {launched} processes, but {} sees only this one. Use that MPI's own \
             launcher, or set RANKWIRE_MPI_LIBRARY to the launcher's libmpi.so",
            library.name
        ))),
        _ => Ok(cluster),
    }
}

/// The cluster of a communicator of the application's. Collective on that.
///
/// It is duplicated, so the application's own messages never meet rankwire's, and it may be freed on
/// return. Drop the cluster before MPI is finalised.
///
/// # Safety
/// `communicator` must be a C `MPI_Comm`, cast to `usize`, of the shared MPI library that this
/// process has loaded.
pub unsafe fn adopt(communicator: usize) -> Result<Cluster> {
    // SAFETY: the caller's promise is the same.
    unsafe { Mpi::on(Library::get()?, communicator, false) }.map(Cluster::new)
}

/// The name of the MPI that a cluster would use. This loads it, and does not start it.
pub fn library() -> Result<&'static str> {
    Library::get().map(|library| library.name.as_str())
}

/// For a library that stands between a program and its MPI.
pub mod profiling {
    pub use crate::library::function;

    /// The address of a function or an object, as the whole process sees it.
    pub fn address(name: &str) -> Option<usize> {
        crate::library::symbol::<*const u8>(name).map(|address| address as usize)
    }
}

/// As [`rankwire::threads`], on any number of hosts. A job on one host does not load MPI.
pub fn threads<R: Send>(
    count: usize,
    body: impl Fn(&mut Group) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    if rankwire::spans_hosts()? {
        init()?.threads(count, body)
    } else {
        rankwire::threads(count, body)
    }
}
