//! A collective whose arguments have been checked, as executors take it.

use bytemuck::{Pod, Zeroable};

use crate::data::Region;
use crate::element::Element;
use crate::host::Reducer;
use crate::plan::{Area, Place, Plan};
use crate::sync::Seat;

/// A rank that passes several arrays counts as that many consecutive ranks of the plan.
pub(crate) struct Task<'a> {
    pub plan: Plan<'a>,
    pub inputs: &'a [Region<'a>],
    pub outputs: &'a [Region<'a>],
    pub element: Element,
    pub reducer: Option<Reducer<'a>>,
}

impl Task<'_> {
    /// If all ranks passed the same buffers, they all get the same answer.
    pub fn is_within_one_buffer(&self) -> bool {
        let buffer = |region: &Region| region.storage().map(std::ptr::from_ref);
        buffer(&self.inputs[0]) == buffer(&self.outputs[0])
    }

    /// The most that a sender's input holds.
    #[inline(always)]
    pub fn input_bytes(&self) -> usize {
        self.plan.longest_block() * self.plan.input_blocks()
    }

    /// Reductions are cut between elements, and copies anywhere.
    pub fn grain(&self) -> usize {
        if self.reducer.is_some() { self.element.size.max(1) } else { 1 }
    }
}

/// What a rank says of one input or output.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Whereabouts {
    address: usize,
    /// The number of the group's buffer that holds it, or 0.
    buffer: u64,
    offset: usize,
}

/// Where every rank's inputs and outputs are, for the tasks of one call.
#[derive(Default)]
pub(crate) struct Operands {
    /// By task, array, input or output, and rank.
    addresses: Vec<usize>,
    ranks: usize,
    arrays: usize,
}

/// In the order of `Operands::addresses`.
fn regions<'a>(tasks: &'a [Task]) -> impl Iterator<Item = &'a Region<'a>> + Clone {
    tasks
        .iter()
        .flat_map(|task| task.inputs.iter().zip(task.outputs))
        .flat_map(|(input, output)| [input, output])
}

fn whereabouts(seat: &Seat, rank: usize, round: u64) -> *mut Whereabouts {
    // The limit on batches and arrays keeps these within a stage.
    seat.payload(rank, round, crate::sync::STAGE_BYTES).cast()
}

impl Operands {
    /// Tells the next round where this rank's are.
    pub fn offer(seat: &mut Seat, tasks: &[Task]) {
        for (index, region) in regions(tasks).enumerate() {
            let address = region.start as usize;
            let storage = region.storage().filter(|storage| storage.identity.group == seat.token);
            let (buffer, offset) = storage.map_or((0, 0), |storage| {
                (storage.identity.number, address - storage.start() as usize)
            });
            // SAFETY: by the board's rule 3 this rank owns its next stage.
            unsafe {
                whereabouts(seat, seat.rank(), seat.round() + 1).add(index).write(Whereabouts {
                    address,
                    buffer,
                    offset,
                })
            };
        }
    }

    /// Reads the round's offers. If `through_buffers` is allowed and all ranks passed the same
    /// buffers, this says so and holds this rank's addresses for them. Otherwise it holds each
    /// rank's own addresses, which are good only within its process.
    pub fn resolve(&mut self, seat: &Seat, tasks: &[Task], through_buffers: bool) -> bool {
        let ranks = seat.size();
        // SAFETY: all ranks made the same call, so offered as many, which stay by the board's rule 3.
        let offered =
            |rank, index| unsafe { whereabouts(seat, rank, seat.round()).add(index).read() };
        let in_one_buffer = |index| {
            let buffer = offered(0, index).buffer;
            buffer != 0 && (0..ranks).all(|rank| offered(rank, index).buffer == buffer)
        };
        let direct = through_buffers && (0..regions(tasks).count()).all(in_one_buffer);
        (self.ranks, self.arrays) = (ranks, tasks[0].inputs.len());
        self.addresses.clear();
        for (index, region) in regions(tasks).enumerate() {
            self.addresses.extend((0..ranks).map(
                |rank| match region.storage().filter(|_| direct) {
                    Some(storage) => {
                        storage.addresses().peers[rank] as usize + offered(rank, index).offset
                    }
                    None => offered(rank, index).address,
                },
            ));
        }
        direct
    }

    /// The share of a stage of `bytes` that each array of each task gets.
    pub fn stage_share(tasks: &[Task], bytes: usize) -> usize {
        bytes / (tasks.len() * tasks[0].inputs.len()).next_power_of_two()
    }

    /// `stage` gives the start of a rank's stage, which is cut into shares of `share` bytes.
    #[inline]
    pub fn address(
        &self,
        task: usize,
        place: Place,
        share: usize,
        stage: impl FnOnce(usize) -> usize,
    ) -> usize {
        let (rank, array) = if self.arrays == 1 {
            (place.rank, task)
        } else {
            (place.rank / self.arrays, task * self.arrays + place.rank % self.arrays)
        };
        place.offset
            + match place.area {
                Area::Input => self.addresses[2 * array * self.ranks + rank],
                Area::Output => self.addresses[(2 * array + 1) * self.ranks + rank],
                Area::Stage => stage(rank) + array * share,
            }
    }

    /// Repeats each rank's entry for each of its arrays.
    pub fn by_array<'a>(&self, by_rank: &'a [usize]) -> std::borrow::Cow<'a, [usize]> {
        match self.arrays {
            1 => by_rank.into(),
            arrays => {
                by_rank.iter().flat_map(|&entry| std::iter::repeat_n(entry, arrays)).collect()
            }
        }
    }
}
