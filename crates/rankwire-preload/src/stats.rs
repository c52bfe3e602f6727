//! Counts who ran the program's collectives, for `RANKWIRE_STATS`.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rankwire::Reduction::Sum;
use rankwire::{Group, Result, Stream};

use crate::call::{OPERATIONS, Operation};
use crate::mpi;

/// The same on all ranks.
pub static IS_ON: AtomicBool = AtomicBool::new(false);
/// By operation: the calls that were handled, and those that were passed on.
static COUNTS: [[AtomicU64; 2]; OPERATIONS.len()] = [const { [const { AtomicU64::new(0) }; 2] }; _];

#[inline(always)]
pub fn count(operation: Operation, is_handled: bool) {
    if IS_ON.load(Relaxed) {
        COUNTS[operation as usize][usize::from(!is_handled)].fetch_add(1, Relaxed);
    }
}

/// Collective. Rank 0 prints the sums over all ranks.
pub fn report(world: &mut Group) -> Result<()> {
    if !IS_ON.load(Relaxed) {
        return Ok(());
    }
    let mut counts = COUNTS.each_ref().map(|pair| pair.each_ref().map(|count| count.load(Relaxed)));
    world.reduce(counts.as_flattened_mut(), Sum, 0, Stream::NONE)?;
    let [handled, passed] =
        [0, 1].map(|column| counts.iter().map(|pair| pair[column]).sum::<u64>());
    let mut text = format!("handled {handled} calls, passed on {passed}");
    text += &format!("\n  {:<24} {:>12} {:>12}", "operation", "handled", "passed on");
    for (operation, [handled, passed]) in
        OPERATIONS.iter().zip(counts).filter(|row| row.1 != [0; 2])
    {
        text += &format!("\n  {:<24} {handled:>12} {passed:>12}", format!("MPI_{operation:?}"));
    }
    if world.rank() == 0 {
        mpi::tell(text);
    }
    Ok(())
}
