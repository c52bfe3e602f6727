//! What lasts from `MPI_Init` to `MPI_Finalize`: rankwire's world, and the ways back into MPI.

use std::ffi::{CString, c_int};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, OnceLock, RwLock};
use std::time::Duration;

use rankwire::Reduction::BitOr;
use rankwire::bindings::{host_identity, is_switched_on, join_as, set_progress};
use rankwire::{Cluster, Group, Result};

use crate::mpi::{self, Handle};
use crate::{communicator, reduction, stats};

struct Session {
    /// Communicators' groups are parts of it. It runs none of their calls.
    world: Group,
    /// If the job spans hosts.
    _cluster: Option<Cluster>,
}

// SAFETY: MPI has `MPI_Finalize` called on the thread that called `MPI_Init`, and only those two touch
// the cluster.
unsafe impl Send for Session {}
// SAFETY: other threads only make parts of the world, which is meant to be done by several at once.
unsafe impl Sync for Session {}

static SESSION: RwLock<Option<Session>> = RwLock::new(None);
/// A communicator on which nothing is ever sent.
static SILENT: OnceLock<Handle> = OnceLock::new();
static HAS_FORTRAN: AtomicBool = AtomicBool::new(false);

/// Whether some rank has loaded MPI's Fortran bindings. Its calls may match another's from C.
pub fn has_fortran() -> bool {
    HAS_FORTRAN.load(Relaxed)
}

/// Follows MPI's own start, whose `status` it gives back.
///
/// # Safety
/// MPI must be running if that is a success.
pub unsafe fn start(status: c_int) -> c_int {
    if status == mpi::SUCCESS && SILENT.get().is_none() {
        // SAFETY: MPI is running, and all its processes are here.
        let session = unsafe { join() }.unwrap_or_else(|error| mpi::quit(error));
        *SESSION.write().unwrap() = Some(session);
        set_progress(probe);
    }
    status
}

/// # Safety
/// MPI must be running. Collective on its world.
unsafe fn join() -> Result<Session> {
    let (mut rank, mut size, mut silent) = (0, 0, 0);
    // SAFETY: the caller vouches for MPI, which writes only to the locals.
    unsafe {
        mpi::Comm_rank(*mpi::WORLD, &mut rank);
        mpi::Comm_size(*mpi::WORLD, &mut size);
        mpi::Comm_dup(*mpi::WORLD, &mut silent);
    }
    SILENT.get_or_init(|| silent);
    let (host, wants_stats) = (host_identity(rank as usize)?, is_switched_on("RANKWIRE_STATS")?);
    let has_fortran = rankwire_mpi::profiling::address("pmpi_init_").is_some();
    let secret = || if rank == 0 { RandomState::new().hash_one(host) } else { 0 };
    // SAFETY: as above.
    let ([ones, zeros], [wants_stats, has_fortran, high, low]) = unsafe {
        (
            any_bits(silent, [host, host.map(|word| !word)]),
            any_bits(silent, [wants_stats.into(), has_fortran.into(), secret(), secret()]),
        )
    };
    stats::IS_ON.store(wants_stats != 0, Relaxed);
    HAS_FORTRAN.store(has_fortran != 0, Relaxed);
    if ones.iter().zip(zeros).all(|(ones, zeros)| ones & zeros == 0) {
        let world = join_as(&format!("{high:016x}{low:016x}"), rank as usize, size as usize, None)?;
        return Ok(Session { world, _cluster: None });
    }
    // SAFETY: it is a communicator of this process's MPI.
    let cluster = unsafe { rankwire_mpi::adopt(silent as usize)? };
    Ok(Session { world: cluster.join()?, _cluster: Some(cluster) })
}

/// Comes before MPI's own end. Collectives that its callbacks make then go to MPI.
///
/// # Safety
/// As for `MPI_Finalize`.
pub unsafe fn end() {
    let Some(mut session) = SESSION.write().unwrap().take() else { return };
    // SAFETY: the program's other MPI calls are over.
    unsafe { communicator::leave_all() };
    if let Err(error) = stats::report(&mut session.world) {
        mpi::tell(format_args!("the calls could not be counted: {error}"));
    }
    drop(session);
    // SAFETY: MPI is still running, and nothing waits any more.
    SILENT.get().map(|&(mut silent)| unsafe { mpi::Comm_free(&mut silent) });
}

/// None unless the preload has seen MPI start, and not yet end.
pub fn with_world<R>(body: impl FnOnce(&Group) -> R) -> Option<R> {
    SESSION.read().unwrap().as_ref().map(|session| body(&session.world))
}

/// Keeps the program's pending messages moving while a call waits.
fn probe(waited: Duration) {
    // A probe can enter the kernel, or give the core away, and most waits are over sooner.
    const GRACE: Duration = Duration::from_micros(20);
    if let Some(&silent) = SILENT.get().filter(|_| waited > GRACE) {
        // SAFETY: rankwire waits only within the program's own calls of MPI, or on a thread of its own
        // if MPI allows any. No MPI's status is longer.
        unsafe { mpi::Iprobe(0, 0, silent, &mut 0, [0u64; 8].as_mut_ptr().cast()) };
    }
}

/// The bitwise or of all ranks' values, through the real MPI.
///
/// # Safety
/// MPI must be running, and `comm` be an intra-communicator. Collective on that.
pub unsafe fn any_bits<T: bytemuck::Pod>(comm: Handle, mut value: T) -> T {
    let (bytes, or) = (bytemuck::bytes_of_mut(&mut value), reduction::handle_of(BitOr));
    // SAFETY: the caller vouches for MPI, and any bytes are a `T`.
    let status = unsafe {
        mpi::Allreduce(
            mpi::IN_PLACE,
            bytes.as_mut_ptr(),
            bytes.len() as c_int,
            *mpi::BYTE,
            or,
            comm,
        )
    };
    if status != mpi::SUCCESS {
        mpi::quit(format_args!(
            "MPI failed with code {status} while a communicator was being set up"
        ));
    }
    value
}

/// Calls the communicator's error handler, and gives the code for the program.
///
/// # Safety
/// MPI must be running, and `comm` be live.
#[cold]
pub unsafe fn raise(comm: Handle, problem: &str) -> c_int {
    // An MPI has only so many codes, so all errors share one, whose text is that of the last.
    static CODE: LazyLock<c_int> = LazyLock::new(|| {
        let mut code = mpi::ERR_OTHER;
        // SAFETY: MPI is running.
        unsafe { mpi::Add_error_code(mpi::ERR_OTHER, &mut code) };
        code
    });
    // Not every MPI's fatal handler prints the text.
    mpi::tell(problem);
    let text = format!("rankwire: {problem}");
    let text = CString::new(&text[..text.floor_char_boundary(mpi::MAX_ERROR_STRING - 2)])
        .unwrap_or_default();
    // SAFETY: the caller vouches for the handle, and MPI copies the text.
    unsafe {
        mpi::Add_error_string(*CODE, text.as_ptr());
        mpi::Comm_call_errhandler(comm, *CODE);
    }
    *CODE
}
