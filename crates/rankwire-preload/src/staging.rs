//! Copies between a side's blocks and memory in which they lie end to end.

use std::ffi::c_int;

use rankwire::bindings::{GpuScratch, copy_on};
use rankwire::{Error, Gpu, Result};

use crate::mpi::{self, Handle};
use crate::side::{Footprint, Side};

/// The most that a stage keeps between calls.
pub const KEPT_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Stage {
    /// Aligned for any number.
    host: Vec<u128>,
    gpu: Option<(GpuScratch, usize)>,
}

impl Stage {
    /// Room for `bytes`, until the next call. A rank passes only one GPU.
    pub fn room(&mut self, bytes: usize, gpu: Option<Gpu>) -> Result<*mut u8> {
        let Some(gpu) = gpu else {
            let words = bytes.div_ceil(size_of::<u128>());
            if self.host.len() < words {
                self.host = vec![0; words];
            }
            return Ok(self.host.as_mut_ptr().cast());
        };
        let kept = self.gpu.take().filter(|kept| kept.1 >= bytes);
        let scratch =
            kept.map_or_else(|| GpuScratch::new(gpu, bytes).map(|new| (new, bytes)), Ok)?;
        Ok(self.gpu.insert(scratch).0.start())
    }

    pub fn trim(&mut self) {
        self.gpu.take_if(|kept| kept.1 > KEPT_BYTES);
        if size_of_val(&self.host[..]) > KEPT_BYTES {
            self.host = Vec::new();
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Pack,
    Unpack,
}

/// Copies all of `side`. If that is on a GPU, `packed` may be on the same one or on the host.
///
/// # Safety
/// `packed` must have room for the side, which must be valid and have this `footprint`. Unless it has
/// whole blocks, both must be on the host and shorter than 2 GiB.
#[inline(never)]
pub unsafe fn copy(
    direction: Direction,
    (side, footprint): (Side, Footprint),
    packed: *mut u8,
    comm: Handle,
) -> Result<()> {
    let datatype = side.datatype;
    let runs = (0..side.runs()).map(|index| side.run(index));
    let mut runs =
        runs.filter(|run| run.1 * datatype.size > 0).scan(packed, |next, (base, count)| {
            let place = std::mem::replace(next, next.wrapping_add(count * datatype.size));
            Some((base, count, place, count * datatype.size))
        });
    if !footprint.has_whole_blocks {
        let all_packed = runs.all(|(base, count, place, bytes)| {
            let (count, bytes, mut end) = (count as c_int, bytes as c_int, 0);
            // SAFETY: the caller vouches for both ends. MPI packs the bytes as they are.
            let status = unsafe {
                match direction {
                    Direction::Pack => {
                        mpi::Pack(base, count, datatype.handle, place, bytes, &mut end, comm)
                    }
                    Direction::Unpack => {
                        mpi::Unpack(place, bytes, &mut end, base, count, datatype.handle, comm)
                    }
                }
            };
            status == mpi::SUCCESS && end == bytes
        });
        let refused =
            || Error::Invalid { argument: "datatype", problem: "cannot be packed".into() };
        return all_packed.then_some(()).ok_or_else(refused);
    }
    let copies = runs.map(|(base, _, place, bytes)| {
        match (direction, base.wrapping_offset(datatype.start)) {
            (Direction::Pack, data) => (place, data, bytes),
            (Direction::Unpack, data) => (data, place, bytes),
        }
    });
    // SAFETY: the caller vouches for both ends, and a stage is apart from the program's memory.
    unsafe { copy_on(footprint.gpu, copies) }
}
