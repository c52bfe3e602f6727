//! Letters, and the memory that they travel in.

use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};

use super::Address;
use crate::memory::host::check_room;
use crate::{Error, Result};

/// The most data that goes in a packet.
pub(crate) const PACKET_BYTES: usize = 1 << 20;
/// With a head and the longest note.
pub(super) const ROOM: usize = PACKET_BYTES + (8 << 10);
/// Up to this length, the allocator is faster than a list of spares, and copying than swapping.
pub(super) const SHORT_BYTES: usize = 16 << 10;
const MOST_SPARES: usize = 72;
/// A longer block starts halfway between two multiples of this. UCX's messages start just before
/// one and `malloc`'s memory just after, which makes UCX's copy the slow kind in `host::copy`.
const SLACK_BYTES: usize = 128;

/// The allocator would give these back to the kernel, and fault them in again.
static SPARES: Mutex<Vec<Box<[MaybeUninit<u8>]>>> = Mutex::new(Vec::new());

/// Bytes that start out undefined, at an address that stays.
pub(crate) struct Block(*mut [MaybeUninit<u8>]);

// SAFETY: it owns its bytes, and gives out only a raw pointer.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    #[inline]
    pub fn new(bytes: usize) -> Self {
        let with_slack = |bytes| Box::new_uninit_slice(bytes + SLACK_BYTES);
        Self(Box::into_raw(match bytes {
            _ if bytes <= SHORT_BYTES => Box::new_uninit_slice(bytes),
            _ if bytes > ROOM => with_slack(bytes),
            _ => SPARES.lock().unwrap().pop().unwrap_or_else(|| with_slack(ROOM)),
        }))
    }

    /// For a length that a peer has given.
    pub fn try_new(bytes: usize) -> Result<Self> {
        if bytes > ROOM {
            check_room(bytes as u128)?;
        }
        Ok(Self::new(bytes))
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        let (first, slack) = (self.0.cast::<u8>(), (SLACK_BYTES / 2).wrapping_sub(self.0.addr()));
        if self.0.len() > SHORT_BYTES { first.wrapping_add(slack % SLACK_BYTES) } else { first }
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: it came from a box, and this is its last use.
        let bytes = unsafe { Box::from_raw(self.0) };
        if bytes.len() == ROOM + SLACK_BYTES
            && let Ok(mut spares) = SPARES.try_lock()
            && spares.len() < MOST_SPARES
        {
            spares.push(bytes);
        }
    }
}

/// Keeps the letters of different calls, and of different parts of one, apart.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Lane {
    /// Counts the group's calls that cross hosts, from 1. It is 0 for messages.
    pub call: u64,
    pub part: u64,
}

impl Lane {
    /// For what announces a message. Its later chunks have a part of their own.
    pub const MESSAGES: Self = Self { call: 0, part: 0 };
    /// The part of a halo's letters. That of a check is 0.
    pub const HALO: u64 = 1;
    /// That of the notices that go ahead of those from a GPU.
    pub const NOTICE: u64 = 2;
    pub(super) const QUESTION: Self = Self { call: u64::MAX, part: 0 };
    pub(super) const FAULT: Self = Self { call: u64::MAX, part: 2 };
    pub(super) const ANSWER: Self = Self { call: u64::MAX, part: 1 };
}

/// What a packet starts with. A short *note* follows, and then the data, unless that is a bulk.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Head {
    pub to: Address,
    pub lane: Lane,
    pub from: u32,
    pub process: u32,
    pub bytes: usize,
    pub note_bytes: u32,
    /// The tag of the bulk, or 0.
    pub bulk: u16,
    /// The length in KiB of the packet's pieces, or 0 if it is whole. If not 0, a bulk has a tail.
    pub piece: u16,
}

impl Head {
    #[inline]
    fn data_at(&self) -> usize {
        (size_of::<Self>() + self.note_bytes as usize).next_multiple_of(16)
    }

    #[inline]
    pub fn packet_bytes(&self) -> usize {
        self.data_at() + if self.bulk == 0 { self.bytes } else { 0 }
    }

    /// Whether the end of its bulk is sent apart.
    pub fn bulk_has_tail(&self) -> bool {
        self.piece != 0
    }

    /// The most that one message has of the packet.
    #[inline]
    pub fn packet_piece(&self) -> usize {
        if self.piece == 0 { ROOM } else { SHORT_BYTES.max(usize::from(self.piece) << 10) }
    }
}

/// A letter that is being written.
pub(crate) struct Draft {
    pub(super) head: Head,
    pub(super) packet: Block,
    /// For data that is too long for the packet.
    pub(super) bulk: Option<Block>,
}

impl Draft {
    /// With room for `bytes` of data.
    #[inline]
    pub fn new(note: &[u8], bytes: usize) -> Self {
        let head = Head { bytes, note_bytes: note.len() as u32, ..Head::zeroed() };
        assert!(head.data_at() + PACKET_BYTES <= ROOM, "notes are short");
        let bulk = (head.packet_bytes() > ROOM).then(|| Block::new(bytes));
        let packet = Block::new(if bulk.is_some() { head.data_at() } else { head.packet_bytes() });
        // SAFETY: the packet has room for the head, the note and the padding after it.
        unsafe {
            packet.start().add(head.data_at() - 16).write_bytes(0, 16);
            packet.start().add(size_of::<Head>()).copy_from(note.as_ptr(), note.len());
        }
        Self { head, packet, bulk }
    }

    /// Where the data is to be written.
    #[inline]
    pub fn data(&self) -> *mut u8 {
        let inline = self.packet.start().wrapping_add(self.head.data_at());
        self.bulk.as_ref().map_or(inline, Block::start)
    }
}

/// The heads of letters that were dropped with their bulks unfetched, whose senders are waiting.
pub(super) type Orphans = Arc<Mutex<Vec<Head>>>;

/// A letter that has arrived.
pub(crate) struct Letter {
    pub(super) head: Head,
    pub(super) packet: Block,
    /// Set while there is a bulk to fetch.
    pub(super) orphans: Option<Orphans>,
    /// A bulk that has been fetched for the letter to keep.
    pub(super) fetched: Option<Arc<Block>>,
}

impl Letter {
    #[inline]
    pub fn note(&self) -> &[u8] {
        let note = self.packet.start().wrapping_add(size_of::<Head>());
        // SAFETY: the transport has checked that the note lies within the packet.
        unsafe { std::slice::from_raw_parts(note, self.head.note_bytes as usize) }
    }

    /// Of its data.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.head.bytes
    }

    /// None while it is a bulk that has not been fetched.
    #[inline]
    pub fn data(&self) -> Option<&[u8]> {
        let start = match &self.fetched {
            None if self.head.bulk != 0 => return None,
            None => self.packet.start().wrapping_add(self.head.data_at()),
            Some(block) => block.start(),
        };
        // SAFETY: the network has written this many bytes there.
        Some(unsafe { std::slice::from_raw_parts(start, self.head.bytes) })
    }

    /// Guards against a peer that runs another program.
    #[inline]
    pub fn check_bytes(&self, expected: usize) -> Result<()> {
        if self.head.bytes == expected { Ok(()) } else { Err(garbled()) }
    }
}

#[cold]
pub(crate) fn garbled() -> Error {
    Error::Network("a message from another host makes no sense".into())
}

impl Drop for Letter {
    #[inline]
    fn drop(&mut self) {
        if let Some(orphans) = self.orphans.take() {
            orphans.lock().unwrap().push(self.head);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Block, ROOM, SHORT_BYTES, SLACK_BYTES};

    #[test]
    fn a_block_has_its_room_after_its_start() {
        for bytes in [0, SHORT_BYTES, SHORT_BYTES + 1, ROOM, ROOM + 1, ROOM + SLACK_BYTES, ROOM] {
            let block = Block::new(bytes);
            assert!(block.start().addr() - block.0.addr() + bytes <= block.0.len(), "{bytes}");
            assert!(bytes <= SHORT_BYTES || block.start().addr() % 128 == 64, "{bytes}");
        }
    }
}
