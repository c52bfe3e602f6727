//! Writes and launches programs for kernels/program.cu, whose constants and layouts these match.

use std::sync::LazyLock;

use crate::cuda::{Gpu, Kernel, Module, Queue};
use crate::element::Kind;

use crate::{Reduction, Result};

const THREADS: u32 = 256;
const REDUCE_TILE_BYTES: usize = 8 << 10;
const COPY_TILE_BYTES: usize = 16 << 10;
/// A kernel whose blocks wait is given at most this many tiles for each.
const PASSES: usize = 8;
const MOST_BLOCKS: usize = 2048;
const WORDS: usize = 248;
const WIDE: usize = 16;
/// The room that a party's `Signals` need.
pub(super) const SIGNALS_BYTES: u128 = 1024;

/// How the kernels of a group's parties find each other.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Peers {
    pub fault: u64,
    pub signals: u64,
    pub signals_stride: u64,
    pub leaders: u64,
    pub rank: u32,
    pub several_gpus: u32,
}

#[repr(C)]
struct Program {
    barriers: u64,
    peers: Peers,
    brief: usize,
    length: usize,
    words: [u64; WORDS],
}

pub(crate) struct Writer {
    kernel: Kernel,
    program: Program,
    barriers: u64,
    /// Where the last barrier ends, until something follows it.
    barrier_end: Option<usize>,
    /// How many blocks the program may have, given the barriers at which they all wait.
    block_limit: usize,
    /// The tiles since the last barrier, and the most between any two.
    tiles: usize,
    most_tiles: usize,
    /// The limits for a barrier that starts a program, which needs one block of every party to be
    /// running, and for a later one, which needs them all. Both allow for a second group at work.
    waiting_blocks: [usize; 2],
}

impl Writer {
    /// `crowd` parties share the GPU.
    pub(super) fn new(gpu: Gpu, peers: Peers, crowd: usize) -> Result<Self> {
        static PTX: &str = include_str!("../../kernels/program.ptx");
        static SM_90_PTX: LazyLock<String> =
            LazyLock::new(|| PTX.replace(".target sm_70", ".target sm_90").replace("//sm_90 ", ""));
        let is_sm_90 = gpu.major_version() >= 9;
        let kernel =
            Module::shared(gpu, if is_sm_90 { &SM_90_PTX } else { PTX })?.kernel("run_program")?;
        let resident = kernel.resident_blocks(THREADS)?;
        Ok(Self {
            kernel: if is_sm_90 && peers.leaders != 0 { kernel.launched_ahead() } else { kernel },
            program: Program { barriers: 0, peers, brief: 0, length: 0, words: [0; WORDS] },
            barriers: 0,
            barrier_end: None,
            block_limit: MOST_BLOCKS,
            tiles: 0,
            most_tiles: 0,
            waiting_blocks: [(resident - 1) / (2 * (crowd - 1).max(1)), resident / (2 * crowd)]
                .map(|blocks| blocks.clamp(1, MOST_BLOCKS)),
        })
    }

    /// Whether `bytes` of work is too much for the blocks that may wait. Such work is faster in
    /// launches of its own, which end at each barrier and so can be of any size.
    pub(super) fn is_long(&self, bytes: usize, direct: bool) -> bool {
        bytes > PASSES * self.waiting_blocks[usize::from(!direct)] * REDUCE_TILE_BYTES
    }

    /// Declares that every party does the call, of `bytes` of work, in one launch. If all their
    /// blocks fit on the GPU together, the stream's next kernel may then start to launch early.
    pub(super) fn is_one_launch(&mut self, bytes: usize) {
        if bytes <= self.waiting_blocks[1] * REDUCE_TILE_BYTES {
            (self.program.brief, self.block_limit) = (1, self.waiting_blocks[1]);
        }
    }

    /// Adds a copy, or a reduction of elements of some kind and size.
    ///
    /// # Safety
    /// The GPU must have been entered. The `addresses`, of which the first `sources` are read, must
    /// be valid for `bytes` until the queue has run the program.
    pub(super) unsafe fn transfer(
        &mut self,
        queue: &Queue,
        rule: Option<(Kind, Reduction, usize)>,
        bytes: usize,
        addresses: &[usize],
        sources: usize,
    ) -> Result<()> {
        let (kind, reduction, grain) = rule.unwrap_or((Kind::Plain, Reduction::Sum, 1));
        // If the addresses are all equally misaligned, a short head brings them into line.
        let head = addresses[0].wrapping_neg() % WIDE;
        let in_step = head.is_multiple_of(grain)
            && addresses.iter().all(|address| (address + head).is_multiple_of(WIDE));
        let head = if in_step { head.min(bytes) } else { 0 };
        let body_end = bytes - (bytes - head) % WIDE;
        for part in
            [head..body_end, 0..head, body_end..bytes].into_iter().filter(|part| !part.is_empty())
        {
            let low_bits =
                addresses.iter().fold(part.len(), |bits, address| bits | (address + part.start));
            let alignment =
                [WIDE, 4].into_iter().find(|&width| low_bits.is_multiple_of(width)).unwrap_or(1);
            let instruction = [
                sources,
                addresses.len() - sources,
                alignment,
                kind as usize,
                reduction as usize,
                0,
                0,
                0,
            ];
            // SAFETY: the caller vouches for all that is in the program.
            unsafe { self.make_room(queue, 2 + addresses.len())? };
            self.push(u64::from_le_bytes(instruction.map(|field| field as u8)));
            self.push(part.len() as u64);
            addresses.iter().for_each(|address| self.push((address + part.start) as u64));
            self.tiles += part.len().div_ceil(if rule.is_some() {
                REDUCE_TILE_BYTES
            } else {
                COPY_TILE_BYTES
            });
            self.most_tiles = self.most_tiles.max(self.tiles);
        }
        Ok(())
    }

    /// # Safety
    /// As for `transfer`. Every party must reach as many barriers.
    pub(super) unsafe fn barrier(&mut self, queue: &Queue) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.make_room(queue, 1)? };
        self.push(0);
        self.barrier_end = Some(self.program.length);
        self.barriers += 1;
        self.tiles = 0;
        Ok(())
    }

    fn push(&mut self, word: u64) {
        // At a barrier that ends the program, only one block waits.
        if let Some(end) = self.barrier_end.take() {
            self.block_limit = self.block_limit.min(self.waiting_blocks[usize::from(end > 1)]);
        }
        self.program.words[self.program.length] = word;
        self.program.length += 1;
    }

    /// # Safety
    /// As for `launch`.
    unsafe fn make_room(&mut self, queue: &Queue, words: usize) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        if self.program.length + words > WORDS { unsafe { self.launch(queue) } } else { Ok(()) }
    }

    /// Launches what has been written, if anything.
    ///
    /// # Safety
    /// The promises made for the program's instructions must hold for `queue`.
    pub(super) unsafe fn launch(&mut self, queue: &Queue) -> Result<()> {
        if self.program.length == 0 {
            return Ok(());
        }
        let blocks = self.most_tiles.clamp(1, self.block_limit);

        // SAFETY: `Program` matches the kernel's parameter, and the caller vouches for its contents.
        let launched =
            unsafe { self.kernel.launch_on(queue, blocks as u32, THREADS, &self.program) };
        self.program.barriers += std::mem::take(&mut self.barriers);
        (self.program.length, self.program.brief, self.tiles, self.most_tiles) = (0, 0, 0, 0);
        (self.barrier_end, self.block_limit) = (None, MOST_BLOCKS);
        launched
    }
}
