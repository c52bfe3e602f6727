//! A buffer without its element type, and whether its contents can be trusted.

use std::ptr::{null, null_mut};
use std::sync::{Arc, OnceLock};

use super::gpu::GpuMemory;
use super::host::HostMemory;
use super::{Ledger, Tracker};

use crate::membership::Generation;
use crate::plan::Roster;
use crate::sync::Token;
use crate::{Error, Memory, Result};

pub(crate) enum Backing {
    Host(HostMemory),
    Gpu(GpuMemory),
    /// The rank is outside the group. Its leader has the memory once it has made `after_calls` calls.
    Guest {
        after_calls: u64,
    },
}

/// Where a buffer is, as one process sees it.
#[derive(Clone)]
pub(crate) struct Addresses {
    pub own: *mut u8,
    pub peers: Vec<*mut u8>,
    pub gpu_table: *const u8,
    /// In elements.
    pub capacity: usize,
}

// SAFETY: the addresses are the same on every thread, and `Buffer` guards the memory behind them.
unsafe impl Send for Addresses {}
// SAFETY: as above.
unsafe impl Sync for Addresses {}

/// Which buffer this is, and whose.
pub(crate) struct Identity {
    /// The token of the one `Group` value that allocated it.
    pub group: Token,
    /// Counts the group's allocating calls.
    pub number: u64,
    pub rank: usize,
    pub ranks: usize,
    /// None outside the group.
    pub roster: Option<Arc<Roster>>,
    pub ledger: Option<Arc<Ledger>>,
}

pub struct Storage {
    pub(crate) identity: Identity,
    pub(crate) memory: Memory,
    backing: Backing,
    addresses: OnceLock<Addresses>,
    generation: Generation,
    spoiled: OnceLock<Error>,
    pub(crate) tracker: Arc<Tracker>,
}

impl Storage {
    pub(crate) fn new(
        identity: Identity,
        memory: Memory,
        backing: Backing,
        capacity: usize,
    ) -> Self {
        let (addresses, spoiled, tracker) = Default::default();
        let mut storage = Self {
            identity,
            memory,
            backing,
            addresses,
            generation: Generation::current(),
            spoiled,
            tracker,
        };
        storage.moved(capacity);
        storage
    }

    #[inline]
    pub(crate) fn backing(&self) -> &Backing {
        &self.backing
    }

    /// Call [`moved`](Self::moved) after changing it.
    pub(crate) fn backing_mut(&mut self) -> &mut Backing {
        &mut self.backing
    }

    /// Brings the addresses up to date.
    pub(crate) fn moved(&mut self, capacity: usize) {
        let Identity { number, rank, roster, ledger, .. } = &self.identity;
        self.addresses = OnceLock::new();
        let Some(roster) = roster else { return };
        let (peers, gpu_table): (Vec<_>, _) = match &self.backing {
            Backing::Host(memory) => {
                (roster.by_rank(*rank, null_mut(), |place| memory.address(place)), null())
            }
            Backing::Gpu(memory) => {
                (roster.by_rank(*rank, null_mut(), |place| memory.address(place)), memory.table())
            }
            Backing::Guest { .. } => return,
        };
        let addresses = self.addresses.get_or_init(|| Addresses {
            own: peers[*rank],
            peers,
            gpu_table,
            capacity,
        });
        if let Some(ledger) = ledger {
            ledger.record(*number, addresses.clone());
        }
    }

    /// On a guest, waits for the leader.
    #[inline]
    pub(crate) fn addresses(&self) -> &Addresses {
        self.addresses.get_or_init(|| {
            let Identity { number, ranks, ledger, .. } = &self.identity;
            let leaders = match (&self.backing, ledger) {
                (&Backing::Guest { after_calls }, Some(ledger)) => {
                    ledger.look_up(*number, after_calls)
                }
                _ => None,
            };
            leaders.unwrap_or(Addresses {
                own: null_mut(),
                peers: vec![null_mut(); *ranks],
                gpu_table: null(),
                capacity: 0,
            })
        })
    }

    /// The start of this rank's own elements, of which a guest has none.
    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.addresses.get().map_or(std::ptr::dangling_mut(), |addresses| addresses.own)
    }

    /// Fails unless this process can use the contents.
    #[inline(always)]
    pub(crate) fn check(&self) -> Result<()> {
        match self.spoiled.get() {
            _ if self.generation.is_inherited() => Err(Error::Forked),
            Some(cause) => Err(Error::Spoiled(Box::new(cause.clone()))),
            None => Ok(()),
        }
    }

    /// Records that peers may go on writing it, or have written garbage.
    pub(crate) fn spoil(&self, cause: Error) {
        let _ = self.spoiled.set(cause);
    }

    /// On a guest, forgets the addresses: the leader may move the memory in its call number `calls`.
    pub(crate) fn follow_leader(&mut self, calls: u64) {
        if let Backing::Guest { after_calls } = &mut self.backing {
            *after_calls = calls;
            self.addresses = OnceLock::new();
        }
    }

    /// Once its stream has drained: fails if a fault may have cut short what was writing it.
    pub(crate) fn check_written(&self) -> Result<()> {
        if let Some(fault) = self.tracker.interruption() {
            self.spoil(fault);
        }
        self.check()
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        let backing = std::mem::replace(&mut self.backing, Backing::Guest { after_calls: 0 });
        if let (Some(ledger), Backing::Host(_) | Backing::Gpu(_)) =
            (&self.identity.ledger, &backing)
            && !self.generation.is_inherited()
        {
            ledger.erase(self.identity.number);
        }
        if let Backing::Gpu(memory) = backing {
            self.tracker.finally(move |_| drop(memory));
        }
    }
}
