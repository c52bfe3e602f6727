//! Gives each intra-communicator a rankwire group, at its first collective.
//!
//! Making a group takes far longer than duplicating a communicator. So the group of one that is freed
//! waits, *idle*, for the next communicator of the same ranks.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex};

use rankwire::{Gpu, Group};

use crate::mpi::{self, Handle};
use crate::registry::{Registry, never_copy};
use crate::session;
use crate::staging::Stage;

/// Each takes a file descriptor, which the program may need. Further communicators are left to MPI.
const MAX_GROUPS: usize = 128;
const MAX_IDLE: usize = 16;

/// This rank's part in a group.
pub struct Member {
    pub group: Group,
    /// For what is sent and what is received.
    pub stages: [Stage; 2],
    pub counts: [Vec<usize>; 2],
    pub has_failed: bool,
    has_used_gpu: bool,
    /// The same on all its ranks, and on no other group. Not 0.
    identity: u64,
    world_ranks: Vec<usize>,
    _counted: Arc<()>,
}

/// None for a communicator that is left to MPI.
static MEMBERS: Registry<Option<Member>> = Registry::new();
thread_local!(static FREEING: Cell<Handle> = const { Cell::new(0) });
/// The oldest comes first.
static IDLE: Mutex<Vec<Member>> = Mutex::new(Vec::new());
/// Every member has a clone.
static COUNTED: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

impl Member {
    /// Whether rankwire can work on this GPU. It uses one for each rank: the first that it is given.
    pub fn takes(&mut self, gpu: Gpu) -> bool {
        self.has_used_gpu = true;
        self.group.set_gpu(gpu).is_ok()
    }
}

/// Collective the first time. None on all ranks if the communicator is left to MPI.
///
/// # Safety
/// `comm` must be null or live, and nothing else may use its member until the result is dropped.
#[inline(always)]
pub unsafe fn member_of<'a>(comm: Handle) -> Option<&'a mut Member> {
    // SAFETY: the caller's promises are the same.
    unsafe { (*MEMBERS.get(comm, move || watch(comm))?).as_mut() }
}

extern "C" fn release(comm: Handle, _: c_int, _: usize, _: usize) -> c_int {
    // SAFETY: a program does not free a communicator during a blocking call on it.
    if let Some(Some(member)) = unsafe { MEMBERS.remove(comm) }
        && !member.has_failed
    {
        let mut idle = IDLE.lock().unwrap();
        idle.push(member);
        if idle.len() > MAX_IDLE {
            idle.remove(0);
        }
    }
    mpi::SUCCESS
}

/// Has MPI `free` the communicator. Collectives that the program's attribute callbacks make on it
/// meanwhile are left to MPI, as an entry that was made then would outlast the handle.
pub fn while_freeing(comm: Handle, free: impl FnOnce() -> c_int) -> c_int {
    release(comm, 0, 0, 0);
    let (outer, status) = (FREEING.replace(comm), free());
    FREEING.set(outer);
    status
}

/// Leaves all groups, so that a rank which still waits in one gets an error.
///
/// # Safety
/// No collective may be under way in this process.
pub unsafe fn leave_all() {
    // SAFETY: by the caller's promise, no member is in use.
    let live = MEMBERS.handles().into_iter().filter_map(|comm| unsafe { MEMBERS.remove(comm) }?);
    // Programs reset their GPU before `MPI_Finalize`, after which its resources must not be freed.
    live.chain(IDLE.lock().unwrap().drain(..))
        .filter(|member| member.has_used_gpu)
        .for_each(std::mem::forget);
}

/// # Safety
/// `comm` must be null or live.
unsafe fn watch(comm: Handle) -> Option<Option<Member>> {
    static KEY: LazyLock<c_int> = LazyLock::new(|| {
        let mut key = 0;
        // SAFETY: MPI is running, and the callbacks have its types.
        unsafe { mpi::Comm_create_keyval(never_copy, release, &mut key, 0) };
        key
    });
    session::with_world(|world| {
        // SAFETY: MPI runs while there is a world, and the caller vouches for the handle.
        unsafe {
            let is_live = ![0, *mpi::COMM_NULL, FREEING.get()].contains(&comm)
                && mpi::Comm_set_attr(comm, *KEY, 0) == mpi::SUCCESS;
            is_live.then(|| found(world, comm, world_ranks(comm)?))
        }
    })?
}

/// None for an intercommunicator, or one that has processes of another job.
///
/// # Safety
/// MPI must be running, and `comm` be live.
unsafe fn world_ranks(comm: Handle) -> Option<Vec<usize>> {
    let (mut is_inter, mut size, mut own, mut world) = (0, 0, 0, 0);
    // SAFETY: the caller vouches for the handle, and both lists have `size` entries.
    unsafe {
        mpi::Comm_test_inter(comm, &mut is_inter);
        mpi::Comm_size(comm, &mut size);
        let (ranks, mut translated) = (Vec::from_iter(0..size), vec![0; size as usize]);
        mpi::Comm_group(comm, &mut own);
        mpi::Comm_group(*mpi::WORLD, &mut world);
        mpi::Group_translate_ranks(own, size, ranks.as_ptr(), world, translated.as_mut_ptr());
        mpi::Group_free(&mut own);
        mpi::Group_free(&mut world);
        translated.into_iter().map(|rank| rank.try_into().ok().filter(|_| is_inter == 0)).collect()
    }
}

/// Collective on `comm`. It succeeds on all its ranks or on none.
///
/// # Safety
/// As for `world_ranks`.
unsafe fn found(world: &Group, comm: Handle, world_ranks: Vec<usize>) -> Option<Member> {
    static DRAWN: AtomicU64 = AtomicU64::new(1);
    let idle = {
        let mut idle = IDLE.lock().unwrap();
        let alike = (0..idle.len()).filter(|&index| idle[index].world_ranks == world_ranks);
        alike.min_by_key(|&index| idle[index].identity).map(|index| idle.remove(index))
    };
    let offered = idle.as_ref().map_or(0, |member| member.identity);
    let draw = || DRAWN.fetch_add(1, Relaxed) * world.size() as u64 + world.rank() as u64;
    let drawn = if world_ranks[0] == world.rank() { draw() } else { 0 };
    let is_full = Arc::strong_count(&COUNTED) > MAX_GROUPS;
    // SAFETY: the caller vouches for the handle, and all its ranks are in a collective on it.
    let [ones, zeros, identity, is_full] =
        unsafe { session::any_bits(comm, [offered, !offered, drawn, is_full.into()]) };
    if offered != 0 && ones & zeros == 0 {
        return idle;
    }
    if is_full != 0 {
        return None;
    }
    let mut group = world.part(&world_ranks, identity as u32).ok()?;
    group.survive_mismatches().ok()?;
    Some(Member {
        group,
        stages: Default::default(),
        counts: [(); 2].map(|()| vec![0; world_ranks.len()]),
        has_failed: false,
        has_used_gpu: false,
        identity,
        world_ranks,
        _counted: Arc::clone(&COUNTED),
    })
}
