//! Forming the world, on one host or over MPI.

use std::ffi::{c_int, c_void};
use std::thread::ThreadId;

use rankwire::{Cluster, Group, Result};

use crate::argument::{given, invalid};
use crate::group::rankwire_group;
use crate::handle::{Kind, Name, exclusive, lend, vacancy};
use crate::status::{call_back, guarded, rankwire_status};

/// The processes that MPI joins, on any number of hosts. Only the thread that made it can use it.
///
/// Freeing it is collective. Do that after freeing its groups, and before `MPI_Finalize`.
pub enum rankwire_cluster {}

pub(crate) struct Homebound {
    cluster: Cluster,
    thread: ThreadId,
}

// SAFETY: the cluster is used and dropped only after `get` has checked the thread.
unsafe impl Send for Homebound {}

impl Homebound {
    fn new(cluster: Cluster) -> Self {
        Self { cluster, thread: std::thread::current().id() }
    }

    fn get(&self) -> Result<&Cluster> {
        let at_home = std::thread::current().id() == self.thread;
        at_home.then_some(&self.cluster).ok_or_else(|| invalid("cluster", "is another thread's"))
    }
}

impl Kind for rankwire_cluster {
    type Object = Homebound;
    const NAME: Name = Name::cluster;

    fn may_free(cluster: &Homebound) -> Result<()> {
        cluster.get().map(drop)
    }
}

/// A function of the caller's that works on a group. It returns 0, or the status of the call that
/// failed, or any other number for a failure of its own. It must not throw.
pub type rankwire_body =
    Option<extern "C-unwind" fn(group: *mut rankwire_group, context: *mut c_void) -> c_int>;

/// Runs `body` on the rank that it is given.
fn rank_of(
    body: rankwire_body,
    context: *mut c_void,
) -> Result<impl Fn(&mut Group) -> Result<()> + Sync> {
    let (body, context) = (given("body", body)?, context as usize);
    Ok(move |world: &mut Group| {
        let rank = world.rank();
        lend(world, |world| call_back(rank, || body(world, context as _)))
    })
}

/// A function of the caller's. It must not throw.
pub type rankwire_function = Option<extern "C-unwind" fn(context: *mut c_void)>;

/// Runs `body`. Whenever a call in it waits on this thread, `callback` is called over and over, so that
/// a host runtime's scheduler keeps turning. It may use other groups than the one that waits.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_while_waiting(
    callback: rankwire_function,
    body: rankwire_function,
    context: *mut c_void,
) -> rankwire_status {
    guarded(|| {
        let (callback, body) = (given("callback", callback)?, given("body", body)?);
        rankwire::while_waiting(|| callback(context), || body(context));
        Ok(())
    })
}

/// Makes this process one rank of its job, and returns once all have joined.
///
/// The job is the processes that `rankwire run`, `mpirun`, `srun` or `torchrun` started on this
/// host. A program started by itself is a world of one. For more hosts, use a cluster.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_join(world: Option<&mut *mut rankwire_group>) -> rankwire_status {
    guarded(|| {
        vacancy("world", world).and_then(|world| rankwire::join().map(|made| world.fill(made)))
    })
}

/// Runs `body` on `count` threads, each a rank, and returns when all have. Their worlds end with them.
///
/// Under a launcher, the threads of all processes form one world, which MPI joins if it spans hosts.
/// If ranks fail, this gives the failure that caused the others.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_threads(
    count: usize,
    body: rankwire_body,
    context: *mut c_void,
) -> rankwire_status {
    guarded(|| rankwire_mpi::threads(count, rank_of(body, context)?).map(drop))
}

/// The cluster of `MPI_COMM_WORLD`. Collective. MPI is loaded at run time. If the program has not
/// started it, this does, and freeing the last cluster finalises it.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_mpi_init(
    cluster: Option<&mut *mut rankwire_cluster>,
) -> rankwire_status {
    guarded(|| {
        let cluster = vacancy("cluster", cluster)?;
        rankwire_mpi::init().map(|made| cluster.fill(Homebound::new(made)))
    })
}

/// The cluster of an `MPI_Comm` of Open MPI or of MPICH and its relatives, passed as
/// `(uintptr_t)comm`. Collective on that. It is duplicated, and may be freed on return.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_mpi_adopt(
    communicator: usize,
    cluster: Option<&mut *mut rankwire_cluster>,
) -> rankwire_status {
    guarded(|| {
        let cluster = vacancy("cluster", cluster)?;
        // SAFETY: C vouches for the communicator.
        unsafe { rankwire_mpi::adopt(communicator) }.map(|made| cluster.fill(Homebound::new(made)))
    })
}

/// As `rankwire_join`. Each process has the rank that it has in the communicator.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_cluster_join(
    cluster: *mut rankwire_cluster,
    world: Option<&mut *mut rankwire_group>,
) -> rankwire_status {
    guarded(|| {
        let world = vacancy("world", world)?;
        exclusive("cluster", cluster)?.get()?.join().map(|joined| world.fill(joined))
    })
}

/// As `rankwire_threads`, in each process of the cluster.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_cluster_threads(
    cluster: *mut rankwire_cluster,
    count: usize,
    body: rankwire_body,
    context: *mut c_void,
) -> rankwire_status {
    guarded(|| {
        exclusive("cluster", cluster)?.get()?.threads(count, rank_of(body, context)?).map(drop)
    })
}
