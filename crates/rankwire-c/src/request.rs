//! Non-blocking and planned collectives.

use rankwire::{Collective, Group, Request, Result};

use crate::argument::given;
use crate::array::Hold;
use crate::description::{Arguments, OwnReduction, rankwire_collective};
use crate::group::{answer, rankwire_group, together};
use crate::handle::{exclusive, kind, vacancy};
use crate::status::{guarded, rankwire_status};
use crate::stream::{OpenStream, open_stream, rankwire_stream};

/// A collective that can be started, waited for, and started again.
///
/// Its buffers cannot be grown or freed until it is freed, nor its stream until it has been waited
/// for. Freeing it while it is in flight waits for it.
pub enum rankwire_request {}
kind!(rankwire_request, request, Pending);

pub(crate) struct Pending {
    request: Request<Kept>,
    stream: Option<OpenStream>,
}

impl Pending {
    fn wait(&mut self) -> Result<()> {
        let outcome = self.request.wait().map(drop);
        self.stream = None;
        outcome
    }
}

impl Drop for Pending {
    /// C may free its own memory next.
    fn drop(&mut self) {
        let _ = self.wait();
    }
}

/// A collective with all that it needs to outlive the call that described it.
struct Kept {
    arguments: Arguments,
    own: Option<Box<OwnReduction>>,
    _counts: [Vec<usize>; 2],
    _holds: [Hold; 2],
}

// SAFETY: only a `Custom` is not, as it may refer to any closure. This one's is `Send` and `Sync`.
unsafe impl Send for Kept {}

impl Kept {
    /// # Safety
    /// Each list of counts must be null, or have one for each rank.
    #[inline(always)]
    unsafe fn new(collective: Option<&rankwire_collective>, group: &Group) -> Result<Self> {
        let (collective, mut holds) = (given("collective", collective)?, [None, None]);
        // SAFETY: the counts are replaced at once, and the result has the holds.
        let mut arguments =
            unsafe { collective.read(group, &mut holds) }.map_err(|error| *error)?;
        let counts = arguments.counts.map(<[usize]>::to_vec);
        // SAFETY: the copies are on the heap, and stay as they are for as long as the arguments.
        arguments.counts =
            counts.each_ref().map(|counts| unsafe { &*std::ptr::from_ref(&**counts) });
        let own = collective.own_reduction(&arguments);
        Ok(Self { arguments, own, _counts: counts, _holds: holds })
    }

    fn collective(&mut self) -> Collective<'_> {
        self.arguments.collective(self.own.as_deref())
    }
}

/// Starts a collective, without waiting for any other rank. It counts as called here, and goes on
/// even if this thread is busy. On a GPU it follows the work now on `stream`, and overlaps later work.
/// The struct and the counts are copied. Leave the arrays alone until the wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_start(
    group: *mut rankwire_group,
    collective: Option<&rankwire_collective>,
    stream: *const rankwire_stream,
    request: Option<&mut *mut rankwire_request>,
) -> rankwire_status {
    let request = vacancy("request", request);
    together(
        group,
        // SAFETY: C vouches for the counts.
        |group| Ok((request?, unsafe { Kept::new(collective, group) }?, open_stream(stream)?)),
        |group, (vacancy, open, stream)| {
            let request = group.start(open, Kept::collective, &stream);
            vacancy.fill(Pending { request, stream: Some(stream) });
            Ok(())
        },
    )
}

/// Checks a collective on all ranks and sets up what it needs, without running it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_plan(
    group: *mut rankwire_group,
    collective: Option<&rankwire_collective>,
    request: Option<&mut *mut rankwire_request>,
) -> rankwire_status {
    let request = vacancy("request", request);
    together(
        group,
        // SAFETY: C vouches for the counts.
        |group| Ok((request?, unsafe { Kept::new(collective, group) }?)),
        |group, (vacancy, open)| {
            let request = group.plan(open, Kept::collective);
            let mut pending = Pending { request, stream: None };
            pending.wait().map(|()| vacancy.fill(pending))
        },
    )
}

/// Starts it again, as `rankwire_start` does, after waiting for its last run.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_request_start(
    request: *mut rankwire_request,
    group: *mut rankwire_group,
    stream: *const rankwire_stream,
) -> rankwire_status {
    together(
        group,
        |_| Ok((exclusive("request", request)?, open_stream(stream)?)),
        |group, (mut pending, stream)| {
            pending.request.start(group, &stream);
            pending.stream = Some(stream);
            Ok(())
        },
    )
}

/// Runs it on this thread, as `rankwire_run` does, after waiting for its last run.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_request_run(
    request: *mut rankwire_request,
    group: *mut rankwire_group,
    stream: *const rankwire_stream,
) -> rankwire_status {
    together(
        group,
        |_| Ok((exclusive("request", request)?, open_stream(stream)?)),
        |group, (mut pending, stream)| {
            pending.wait()?;
            pending.request.run(group, &stream).map(drop)
        },
    )
}

/// Whether it is over, on the GPU too. Only the wait says whether it succeeded.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_request_test(
    request: *mut rankwire_request,
    done: Option<&mut bool>,
) -> rankwire_status {
    answer("done", done, || Ok(exclusive("request", request)?.request.test()))
}

/// Waits for the other ranks. On a GPU stream, the result is there for the work that is queued on
/// it from now on. The request stays, to be started again or freed.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_request_wait(request: *mut rankwire_request) -> rankwire_status {
    guarded(|| exclusive("request", request)?.wait())
}
