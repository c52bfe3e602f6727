//! Groups made from groups.

use rankwire::Reduction::Sum;
use rankwire::{Collective, Group, Memory, Result, Stream};

use crate::buffers::peek;
use crate::order::{HOSTS, share_a_host};
use crate::rank::{Rank, assert_fails, random};
use crate::{Scenario, named};

pub const ALL: &[Scenario] = named![
    splits_match_the_model,
    ready_made_groups_have_the_right_members,
    outsiders_need_not_branch,
    members_make_a_part_by_themselves,
    groups_run_on_different_threads
];

/// The group's members, as world ranks.
fn members(rank: &Rank, group: &mut Group) -> Result<Vec<usize>> {
    let (mut own, mut all) =
        (group.alloc(rank.memory, 1)?, group.alloc(rank.memory, group.size())?);
    own.write(&vec![rank.me; own.len()], &rank.stream)?;
    group.all_gather(&own, &mut all, &rank.stream)?;
    all.read(&rank.stream)
}

fn splits_match_the_model(rank: &mut Rank) -> Result<()> {
    let mut rng = random(4);
    let mut groups = Vec::new();
    for _ in 0..4 {
        let votes: Vec<_> = (0..rank.size)
            .map(|_| ([None, Some(0), Some(0), Some(usize::MAX)][rng.usize(..4)], rng.i64(-2..2)))
            .collect();
        let (colour, key) = votes[rank.me];
        let mut expected: Vec<_> =
            (0..rank.size).filter(|&other| colour.is_some() && votes[other].0 == colour).collect();
        expected.sort_by_key(|&other| (votes[other].1, other));
        groups.push((rank.group.split(colour, key)?, expected));
    }
    // Overlapping groups, each with its own number of calls.
    for (group, expected) in &mut groups {
        assert_eq!(group.rank(), expected.iter().position(|&other| other == rank.me).unwrap_or(0));
        assert_eq!(group.is_member(), !expected.is_empty());
        for _ in 0..=expected.len() % 3 {
            assert_eq!(members(rank, group)?, *expected);
        }
    }
    Ok(())
}

fn ready_made_groups_have_the_right_members(rank: &mut Rank) -> Result<()> {
    let (mut host, mut alone) = (rank.group.this_host()?, rank.group.alone()?);
    assert_eq!(
        members(rank, &mut host)?,
        Vec::from_iter((0..rank.size).filter(|&other| share_a_host(rank.me, other)))
    );
    assert_eq!(members(rank, &mut alone)?, [rank.me]);
    if rank.memory == Memory::Gpu {
        let gpus = rank
            .group
            .all_gather_value(&(rank.group.gpu()?.uuid(), HOSTS.get(rank.me).copied()))?;
        let on = |gpu| (0..gpus.len()).filter(|&other| gpus[other] == gpu).collect::<Vec<_>>();
        let (mut same, mut leaders) = (rank.group.this_gpu()?, rank.group.gpu_leaders()?);
        assert_eq!(members(rank, &mut same)?, on(gpus[rank.me]));
        let firsts: Vec<_> = (0..rank.size).filter(|&other| on(gpus[other])[0] == other).collect();
        assert_eq!(
            members(rank, &mut leaders)?,
            if firsts.contains(&rank.me) { firsts } else { Vec::new() }
        );
    }
    Ok(())
}

fn outsiders_need_not_branch(rank: &mut Rank) -> Result<()> {
    let (leader, count) = (rank.me / 2 * 2, rank.size.div_ceil(2));
    let processes = rank.group.all_gather_value(&std::process::id())?;
    let mut leaders = rank.group.leaders(rank.me / 2)?;
    assert_eq!((leaders.size(), leaders.is_member()), (count, leader == rank.me));

    let mut ones = rank.buffer(&[1usize; 4])?;
    leaders.all_reduce(&mut ones, Sum, &rank.stream)?;
    let (ones, outcome) =
        leaders.start(ones, |ones| Collective::all_reduce(ones, Sum), &rank.stream).into_inner();
    outcome?;
    assert_eq!(ones.read(&rank.stream)?, [if leaders.is_member() { count * count } else { 1 }; 4]);

    let (mut shared, spare) =
        (leaders.alloc::<usize>(rank.memory, 2)?, leaders.alloc::<u8>(rank.memory, 1)?);
    drop(spare);
    shared.write(&vec![rank.me + 100; shared.len()], &rank.stream)?;
    for len in [2, 5000] {
        leaders.grow(&mut shared, len, 1.0)?;
        // Asking is what makes a guest wait for its leader.
        let (address, capacity) = (shared.as_ptr(), shared.capacity());
        rank.group.barrier(Stream::NONE)?;
        if processes[leader] == processes[rank.me] {
            assert_eq!((capacity, peek(rank, address, 2)?), (len, vec![leader + 100; 2]));
        } else {
            assert!(address.is_null() && capacity == 0);
        }
        rank.group.barrier(Stream::NONE)?;
    }
    let kept = leaders.is_member().then_some(shared);
    rank.group.barrier(Stream::NONE)?;
    kept.map_or(Ok(()), |kept| {
        kept.view(..1)?.read(&rank.stream).map(|first| assert_eq!(first, [rank.me + 100]))
    })
}

fn groups_run_on_different_threads(rank: &mut Rank) -> Result<()> {
    let work = |mut part: Rank, start: usize| {
        let (input, mut output) = (part.buffer(&[start; 5000])?, part.buffer(&[0; 5000])?);
        for _ in 0..if part.memory == Memory::Gpu { 10 } else { 300 } {
            part.group.all_reduce_into(&input, &mut output, Sum, &part.stream)?;
            assert!(output.read(&part.stream)? == [start * part.size; 5000]);
        }
        Ok(())
    };
    let (first, second) = (rank.fork()?, rank.fork()?);
    std::thread::scope(|scope| {
        let other = scope.spawn(|| work(first, 3));
        work(second, 5).and(other.join().unwrap())
    })
}

fn members_make_a_part_by_themselves(rank: &mut Rank) -> Result<()> {
    let mut rng = random(5);
    for tag in 0..4 {
        let mut ranks = Vec::from_iter(0..rank.size);
        rng.shuffle(&mut ranks);
        ranks.truncate(rng.usize(1..=rank.size));
        if ranks.contains(&rank.me) {
            assert_eq!(members(rank, &mut rank.group.part(&ranks, tag)?)?, ranks);
        } else {
            assert_fails(rank.group.part(&ranks, tag), &["`ranks` lacks this rank"]);
        }
    }
    assert_fails(rank.group.part(&[rank.me; 2], 0), &["twice"]);
    assert_fails(rank.group.part(&[rank.me, rank.size], 0), &["`ranks` is", "the group has"]);
    if rank.size > 2 {
        let mut ranks = Vec::from_iter(0..rank.size);
        ranks.swap(1, 1 + usize::from(rank.me == 2));
        assert_fails(rank.group.part(&ranks, 0), &["is not the list that the first of them has"]);
    }
    rank.group.barrier(Stream::NONE)
}
