//! Deals the allowed cores out to processes or threads.

use anyhow::Result;
use rustix::thread::{CpuSet, sched_getaffinity};

/// A set for each of `count` takers, or none if they outnumber the cores: then the scheduler does
/// better than any fixed assignment.
pub fn deal(count: usize) -> Result<Option<Vec<CpuSet>>> {
    let allowed = sched_getaffinity(None)?;
    let mut cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    // Linux numbers a core's hardware threads far apart. Keep them, and each socket, together.
    cores.sort_by_cached_key(|&core| {
        ["physical_package_id", "core_id"].map(|level| topology(core, level))
    });
    let share = |index: usize| {
        let mut set = CpuSet::new();
        cores[index * cores.len() / count..(index + 1) * cores.len() / count]
            .iter()
            .for_each(|&core| set.set(core));
        set
    };
    Ok((count <= cores.len()).then(|| (0..count).map(share).collect()))
}

fn topology(core: usize, level: &str) -> Option<u32> {
    std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{core}/topology/{level}"))
        .ok()?
        .trim()
        .parse()
        .ok()
}
