//! Lets the threads that are outside a leaders' group find their leader's buffers.
//!
//! Leader and guests make the same allocating calls in the same order, so each can count them. A
//! guest's call returns at once. It waits only when it first asks for an address, and only until
//! its leader has finished the same call.

use std::collections::HashMap;
use std::sync::{Condvar, Mutex};

use super::storage::Addresses;

#[derive(Default)]
pub(crate) struct Ledger {
    entries: Mutex<Entries>,
    changed: Condvar,
}

#[derive(Default)]
struct Entries {
    /// How many allocating calls the leader has finished.
    calls: u64,
    by_number: HashMap<u64, Addresses>,
}

impl Ledger {
    pub fn record(&self, number: u64, addresses: Addresses) {
        self.entries.lock().unwrap().by_number.insert(number, addresses);
    }

    pub fn erase(&self, number: u64) {
        self.entries.lock().unwrap().by_number.remove(&number);
    }

    /// Says that the leader has finished `calls` calls, successfully or not.
    pub fn advance(&self, calls: u64) {
        self.entries.lock().unwrap().calls = calls;
        self.changed.notify_all();
    }

    /// Nothing if the leader failed to allocate the buffer, or has dropped it.
    pub fn look_up(&self, number: u64, after_calls: u64) -> Option<Addresses> {
        let entries = self
            .changed
            .wait_while(self.entries.lock().unwrap(), |entries| entries.calls < after_calls);
        entries.unwrap().by_number.get(&number).cloned()
    }
}
