//! Drives a [`Network`]: the transfers under way, and the one receive that takes every packet.

use std::any::Any;
use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Release;
use std::thread::ThreadId;

use rustc_hash::FxHashMap;

use super::packet::{Block, Head, Orphans, ROOM, SHORT_BYTES};
use super::{Draft, Letter, Network, Threading, Traffic, Transfer, garbled};
use crate::{Error, Result};

/// MPI counts in 32 bits.
const MOST_BYTES: usize = 1 << 30;
/// Only a bulk's tail is sent synchronously, as that slows a long message.
const TAIL_BYTES: usize = 64;
const LAST_TAG: u16 = 32_767;
/// Each test may enter the kernel, so a look at many transfers is spread over several calls.
const TESTS_AT_ONCE: usize = 4;

thread_local! {
    static LEAVES_TRANSFERS: Cell<bool> = const { Cell::new(false) };
}

/// Marks this thread as a helper, for which one of the application's drives the network.
pub(crate) fn leave_transfers_to_others() {
    LEAVES_TRANSFERS.set(true);
}

/// Memory that a transfer uses.
pub(super) struct Span {
    pub address: usize,
    pub bytes: usize,
    /// What owns it, unless it is lent.
    pub keeper: Option<Box<dyn Any + Send>>,
}

impl Span {
    pub fn owning(block: Block, bytes: usize) -> Self {
        Self { address: block.start() as usize, bytes, keeper: Some(Box::new(block)) }
    }
}

struct Job {
    process: usize,
    tag: u16,
    sends: bool,
    has_tail: bool,
    /// What is left.
    span: Span,
    started: Option<Transfer>,
    /// Set once it is over, successfully or not.
    over: Option<Arc<AtomicBool>>,
}

impl Job {
    /// The length of its next transfer.
    fn next_bytes(&self) -> usize {
        let left = self.span.bytes;
        let tail = if self.has_tail && left > TAIL_BYTES { TAIL_BYTES } else { 0 };
        (left - tail).min(MOST_BYTES)
    }
}

pub(super) struct Transport {
    /// None once it has been closed.
    network: Option<Box<dyn Network>>,
    pub process: usize,
    threading: Threading,
    /// As in a head.
    piece: u16,
    main_thread: ThreadId,
    /// The main thread is doing nothing but drive the network for the others.
    pub is_attended: bool,
    waiting: VecDeque<Job>,
    started: VecDeque<Job>,
    incoming: Block,
    receiving: Option<Transfer>,
    /// How much of a packet that was cut has come.
    received: usize,
    orphans: Orphans,
    free_tags: Vec<u16>,
    last_tag: u16,
    pub traffic: Traffic,
    /// The packets that it has sent, less those that it has received, modulo 2⁶⁴.
    pub unreceived: u64,
    /// Why transfers with a process have failed.
    pub broken: FxHashMap<usize, Error>,
    /// Why nothing more will arrive.
    pub failure: Option<Error>,
}

impl Transport {
    pub fn new(network: Box<dyn Network>) -> Self {
        let (waiting, started, orphans, free_tags, broken) = Default::default();
        Self {
            process: network.process(),
            threading: network.threading(),
            piece: network
                .eager_bytes()
                .map_or(0, |bytes| (bytes.clamp(SHORT_BYTES, ROOM) >> 10) as u16),
            network: Some(network),
            main_thread: std::thread::current().id(),
            is_attended: false,
            waiting,
            started,
            incoming: Block::new(ROOM),
            receiving: None,
            received: 0,
            orphans,
            free_tags,
            last_tag: 0,
            traffic: Traffic::default(),
            unreceived: 0,
            broken,
            failure: None,
        }
    }

    /// Whether this thread calls the network. An error if it may not, and no other will for it.
    #[inline]
    pub fn drives(&self) -> Result<bool> {
        match self.threading {
            Threading::Multiple => Ok(true),
            _ if LEAVES_TRANSFERS.get() => Ok(false),
            _ if self.is_attended => Ok(std::thread::current().id() == self.main_thread),
            Threading::Funneled if std::thread::current().id() != self.main_thread => {
                Err(Error::Network(
                    "at MPI_THREAD_FUNNELED and below, only the main thread can reach other hosts"
                        .into(),
                ))
            }
            _ => Ok(true),
        }
    }

    pub fn network(&mut self) -> Result<&mut dyn Network> {
        match &mut self.network {
            Some(network) => Ok(&mut **network),
            None => Err(closed()),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.started.is_empty()
    }

    /// Sends a letter whose data is the draft's, or else `lent`. `over` is about that.
    #[inline]
    pub fn send(
        &mut self,
        process: usize,
        Draft { mut head, packet, bulk }: Draft,
        lent: Option<(Span, Arc<AtomicBool>)>,
    ) -> Result<()> {
        let drives = self.drives()?;
        self.network()?;
        let (lent, over) = lent.unzip();
        let bulk = lent.or(bulk.map(|block| Span::owning(block, head.bytes)));
        if let Some(span) = &bulk {
            (head.bulk, head.bytes) = (self.take_tag()?, span.bytes);
        }
        // A bulk's tail needs a look, and only a lender with no keeper is sure to stay and look.
        if bulk.as_ref().is_none_or(|span| span.keeper.is_none()) {
            head.piece = self.piece;
        }
        head.process = self.process as u32;
        self.unreceived = self.unreceived.wrapping_add(1);
        self.traffic.messages += 1 + u64::from(bulk.is_some());
        self.traffic.bytes +=
            (head.packet_bytes() + bulk.as_ref().map_or(0, |span| span.bytes)) as u64;
        // SAFETY: a draft's packet starts with room for its head.
        unsafe { packet.start().cast::<Head>().write_unaligned(head) };
        let job = |tag, span, over| {
            let has_tail = tag != 0 && head.bulk_has_tail();
            Job { process, tag, sends: true, has_tail, span, started: None, over }
        };
        let (total, piece) = (head.packet_bytes(), head.packet_piece());
        if piece < total {
            let packet = Arc::new(packet);
            for at in (0..total).step_by(piece) {
                let bytes = piece.min(total - at);
                let (address, keeper) =
                    (packet.start() as usize + at, Some(Box::new(Arc::clone(&packet)) as _));
                self.waiting.push_back(job(0, Span { address, bytes, keeper }, None));
            }
        } else {
            self.waiting.push_back(job(0, Span::owning(packet, head.packet_bytes()), None));
        }
        self.waiting.extend(bulk.map(|span| job(head.bulk, span, over)));
        if drives {
            // A test at once pushes out what the network holds back, and frees memory that is still warm.
            (0..total.div_ceil(piece * TESTS_AT_ONCE)).for_each(|_| self.advance_jobs());
        }
        Ok(())
    }

    /// A bulk's send is over only once it has been matched, so its tag can then be used again.
    fn take_tag(&mut self) -> Result<u16> {
        self.free_tags.pop().map(Ok).unwrap_or_else(|| match self.last_tag {
            LAST_TAG => Err(Error::Network(format!(
                "{LAST_TAG} long messages of this process are under way, which is the limit"
            ))),
            last => {
                self.last_tag += 1;
                Ok(last + 1)
            }
        })
    }

    /// Starts to receive the bulk that `head` announces.
    pub fn fetch(&mut self, head: &Head, span: Span, over: Option<Arc<AtomicBool>>) {
        let (process, tag, has_tail) = (head.process as usize, head.bulk, head.bulk_has_tail());
        let job = Job { process, tag, sends: false, has_tail, span, started: None, over };
        self.waiting.push_back(job);
    }

    fn start_waiting(&mut self) {
        while let Some(mut job) = self.waiting.pop_front() {
            let Job { process, tag, span: Span { address, bytes: left, .. }, .. } = job;
            let (data, bytes) = (address as *mut u8, job.next_bytes());
            // A later message must not take the place of one that has failed.
            let intact = self.broken.get(&process).cloned().map_or(Ok(()), Err);
            // SAFETY: the job keeps its memory, or else its loan waits for it.
            let started = intact.and(self.network()).and_then(|network| unsafe {
                match job.sends {
                    true if bytes < left => network.send_ahead(process, tag, data, bytes),
                    true => network.send(process, tag, data, bytes),
                    false => network.receive(process, tag, data, bytes),
                }
            });
            match started {
                Ok(transfer) => {
                    job.started = Some(transfer);
                    self.started.push_back(job);
                }
                Err(error) => self.end(job, Err(error)),
            }
        }
    }

    fn end(&mut self, job: Job, outcome: Result<()>) {
        match outcome {
            Ok(()) if job.sends && job.tag != 0 => self.free_tags.push(job.tag),
            Ok(()) => {}
            Err(error) => drop(self.broken.entry(job.process).or_insert(error)),
        }
        job.over.inspect(|over| over.store(true, Release));
    }

    /// Moves the transfers on. This thread must be one that [drives](Self::drives).
    #[inline]
    pub fn advance(&mut self) {
        if !self.is_idle() {
            self.advance_jobs();
        }
    }

    fn advance_jobs(&mut self) {
        self.start_waiting();
        for _ in 0..self.started.len().min(TESTS_AT_ONCE) {
            let mut job = self.started.pop_front().expect("there are this many");
            // SAFETY: a job is here only while its transfer is not over.
            let tested = self
                .network()
                .and_then(|network| unsafe { network.test(job.started.expect("it has been")) });
            let moved = job.next_bytes();
            match tested {
                Ok(false) => self.started.push_back(job),
                Ok(true) if job.span.bytes > moved => {
                    job.span.address += moved;
                    job.span.bytes -= moved;
                    self.waiting.push_back(job);
                }
                outcome => self.end(job, outcome.map(drop)),
            }
        }
    }

    /// Receives the bulks of dropped letters into nothing, which releases their senders.
    pub fn fetch_orphans(&mut self) {
        let orphans = std::mem::take(&mut *self.orphans.lock().unwrap());
        for head in orphans {
            match Block::try_new(head.bytes) {
                Ok(block) => self.fetch(&head, Span::owning(block, head.bytes), None),
                Err(error) => self.failure = Some(error),
            }
        }
    }

    /// The next letter, if one has come. This thread must be one that [drives](Self::drives).
    #[inline]
    pub fn next_letter(&mut self) -> Option<Letter> {
        if self.failure.is_some() {
            return None;
        }
        self.try_next_letter().unwrap_or_else(|error| {
            self.failure = Some(error);
            None
        })
    }

    #[inline]
    fn try_next_letter(&mut self) -> Result<Option<Letter>> {
        let (start, receiving) = (self.incoming.start(), self.receiving.take());
        let network = self.network()?;
        // SAFETY: the block has this room, and is left alone until the receive is over.
        let head = unsafe {
            let receiving = match receiving {
                None => network.receive_any(start, ROOM)?,
                started => started,
            };
            let Some(receiving) = receiving else { return Ok(None) };
            if !network.test(receiving)? {
                self.receiving = Some(receiving);
                return Ok(None);
            }
            start.cast::<Head>().read_unaligned()
        };
        if head.bytes > isize::MAX as usize || head.process as usize >= self.network()?.processes()
        {
            return Err(garbled());
        }
        let at = std::mem::take(&mut self.received) + head.packet_piece();
        if at < head.packet_bytes().min(ROOM) {
            // SAFETY: as above. The piece is the next message that its sender has with this tag.
            let next = unsafe {
                self.network()?.receive(head.process as usize, 0, start.add(at), ROOM - at)?
            };
            (self.receiving, self.received) = (Some(next), at);
            return self.try_next_letter();
        }
        let packet = match head.packet_bytes() {
            bytes @ ..=SHORT_BYTES => {
                let packet = Block::new(bytes);
                // SAFETY: both hold this many bytes.
                unsafe { packet.start().copy_from_nonoverlapping(start, bytes) };
                packet
            }
            ..=ROOM => std::mem::replace(&mut self.incoming, Block::new(ROOM)),
            _ => return Err(garbled()),
        };
        self.unreceived = self.unreceived.wrapping_sub(1);
        let orphans = (head.bulk != 0).then(|| Arc::clone(&self.orphans));
        Ok(Some(Letter { head, packet, orphans, fetched: None }))
    }

    /// Gives up the network. Unless that is `orderly`, it may still be using memory, which stays.
    pub fn close(&mut self, orderly: bool) {
        let Some(mut network) = self.network.take() else { return };
        self.failure = Some(closed());
        // SAFETY: the receive is not over.
        let mut cancel = |receive| unsafe { network.cancel(receive) }.is_ok();
        if orderly && self.receiving.is_none_or(&mut cancel) {
            return network.close();
        }
        let incoming = std::mem::replace(&mut self.incoming, Block::new(0));
        std::mem::forget((incoming, std::mem::take(&mut self.started)));
    }
}

pub(super) fn closed() -> Error {
    Error::Network("the cluster that joined the hosts has been dropped".into())
}
