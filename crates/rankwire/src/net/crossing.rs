//! Tells when a stream must not be made to wait for another host.
//!
//! Streams share hardware queues, where a wait holds up all that follows it, and no counter orders
//! the calls of two groups between hosts. A call's wait is queued only after its peers have made the
//! call. If no other call is half queued then, all that ends up behind the wait was called later, so
//! waits form no circle. Otherwise the host is *tangled*, and the calling thread waits instead.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use super::Line;

/// A process's GPU calls across hosts that have not been queued yet, by group and world rank.
#[derive(Default)]
pub(crate) struct Crossings(Mutex<Vec<(u64, usize)>>);

/// One of them.
pub(crate) struct Crossing(Arc<Line>);

impl Crossing {
    pub fn new(line: &Arc<Line>) -> Self {
        let crossing = Self(Arc::clone(line));
        crossing.update(|calls, own| calls.push(own));
        crossing
    }

    fn update(&self, change: impl FnOnce(&mut Vec<(u64, usize)>, (u64, usize))) {
        let (process, own) = (&self.0.process, (self.0.group(), self.0.world_rank()));
        let calls = &mut *process.crossings.0.lock().unwrap();
        let before = u64::from(are_tangled(calls));
        change(calls, own);
        let change = u64::from(are_tangled(calls)).wrapping_sub(before);
        if change != 0 {
            process.activities.tangled_processes().fetch_add(change, SeqCst);
        }
    }

    pub(super) fn host_is_tangled(line: &Line) -> bool {
        line.process.activities.tangled_processes().load(SeqCst) != 0
    }
}

/// The ranks of one group keep in step, unless one is in two calls.
fn are_tangled(calls: &[(u64, usize)]) -> bool {
    let clash = |(index, call): (usize, &(u64, usize))| {
        call.0 != calls[0].0 || calls[..index].contains(call)
    };
    calls.iter().enumerate().any(clash)
}

impl Drop for Crossing {
    fn drop(&mut self) {
        self.update(|calls, own| {
            calls.swap_remove(calls.iter().position(|&call| call == own).expect("it is listed"));
        });
    }
}
