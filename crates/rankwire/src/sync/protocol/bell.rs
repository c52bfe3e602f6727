//! Lets waiters sleep, at the price of one fence for whoever has news.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use super::primitive::{AtomicU32, fence, sleep_on, wake_all};

#[derive(Default)]
#[repr(C)]
pub(crate) struct Bell {
    rings: AtomicU32,
    sleepers: AtomicU32,
}

impl Bell {
    /// Call this after a store that a sleeper may be waiting for.
    #[inline]
    pub fn ring(&self) {
        // Pairs with the fence in `sleep`: either the sleeper sees the store, or this sees it.
        fence(SeqCst);
        self.nudge();
    }

    /// Costs no fence, and so may miss a waiter that is just falling asleep.
    #[inline]
    pub fn nudge(&self) {
        if self.sleepers.load(Relaxed) != 0 {
            self.rings.fetch_add(1, Release);
            wake_all(&self.rings);
        }
    }

    /// Sleeps for at most `longest`, unless there is `news`. May return early.
    pub fn sleep<T>(&self, longest: Duration, news: impl FnOnce() -> Option<T>) -> Option<T> {
        self.sleepers.fetch_add(1, Relaxed);
        fence(SeqCst);
        let rings = self.rings.load(Acquire);
        let news = news();
        if news.is_none() {
            sleep_on(&self.rings, rings, longest);
        }
        self.sleepers.fetch_sub(1, Relaxed);
        news
    }
}
