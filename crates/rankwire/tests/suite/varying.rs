//! Collectives with varying counts, against the serial model.

use fastrand::Rng;
use rankwire::{Collective, Memory, Result};

use crate::collectives::run;
use crate::rank::{Rank, assert_same_bits, random};
use crate::{Scenario, named};

pub const ALL: &[Scenario] = named![varying_counts_match_the_model, migration_matches_the_model];

const LONGEST: usize = 40_000;

/// By sender and receiver. Many are 0, and sometimes one dwarfs the rest.
fn counts(rng: &mut Rng, ranks: usize) -> Vec<Vec<usize>> {
    let most = [1, 4, 300, LONGEST / ranks][rng.usize(..4)];
    let mut counts: Vec<Vec<_>> = (0..ranks)
        .map(|_| (0..ranks).map(|_| rng.usize(..most) * rng.usize(..3).min(1)).collect())
        .collect();
    if rng.u8(..4) == 0 {
        counts[rng.usize(..ranks)][0] = LONGEST - 1;
    }
    counts
}

/// Three-byte elements leave blocks at every alignment.
fn block(case: usize, from: usize, to: usize, count: usize) -> Vec<[u8; 3]> {
    (0..count)
        .map(|index| [(from * 16 + to) as u8, (index + case) as u8, (index / 251) as u8])
        .collect()
}

fn varying_counts_match_the_model(rank: &mut Rank) -> Result<()> {
    let (me, ranks, mut rng) = (rank.me, rank.size, random(2));
    let [mut inputs, mut outputs] = [rank.both_kinds(3 * LONGEST)?, rank.both_kinds(3 * LONGEST)?];
    for case in 0..60 {
        let (counts, root, kind) = (counts(&mut rng, ranks), rng.usize(..ranks), rng.usize(..2));
        let column = |to: usize| counts.iter().map(|row| row[to]).collect::<Vec<_>>();
        let row_blocks = |from: usize| {
            (0..ranks).flat_map(|to| block(case, from, to, counts[from][to])).collect::<Vec<_>>()
        };
        let column_blocks = |to: usize| {
            (0..ranks).flat_map(|from| block(case, from, to, counts[from][to])).collect::<Vec<_>>()
        };
        let (sent, mut expected) = match case % 4 {
            0 => (block(case, me, 0, counts[me][0]), column_blocks(0)),
            1 => (
                block(case, me, 0, counts[me][0]),
                if me == root { column_blocks(0) } else { Vec::new() },
            ),
            2 => (
                if me == root { row_blocks(root) } else { Vec::new() },
                block(case, root, me, counts[root][me]),
            ),
            _ => (row_blocks(me), column_blocks(me)),
        };
        let (input, output, spare) =
            (&mut inputs[kind], &mut outputs[kind], if case % 4 == 2 { 0 } else { 2 });
        input.write(&sent, &rank.stream)?;
        output.write(&vec![[255; 3]; expected.len() + 5], &rank.stream)?;
        let (gathered, received) = (column(0), column(me));
        input.with(0..sent.len(), |input| {
            output.with(0..expected.len() + spare, |output| {
                let collective = match case % 4 {
                    0 => Collective::all_gather_varying(input, output, &gathered),
                    1 => Collective::gather_varying(
                        input,
                        output,
                        if me == root { &gathered } else { &[] },
                        root,
                    ),
                    2 => Collective::scatter_varying(
                        input,
                        if me == root { &counts[root] } else { &[] },
                        output,
                        root,
                    ),
                    _ => Collective::all_to_all_varying(input, &counts[me], output, &received),
                };
                run(&mut rank.group, collective, &rank.stream)
            })
        })?;
        expected.extend([[255; 3]; 5]);
        assert_same_bits(
            &output.read(expected.len(), &rank.stream)?,
            &expected,
            (case, me, &counts),
        );
    }
    Ok(())
}

fn migration_matches_the_model(rank: &mut Rank) -> Result<()> {
    let (me, ranks, mut rng) = (rank.me, rank.size, random(3));
    let (mut inputs, mut buffer, mut vector) =
        (rank.both_kinds(2 * LONGEST)?, rank.buffer(&[])?, Vec::new());
    for case in 0..20 {
        let counts = counts(&mut rng, ranks);
        let sent: Vec<_> = (0..ranks).flat_map(|to| block(case, me, to, counts[me][to])).collect();
        let (input, into_vector) =
            (&mut inputs[case % 2], rank.memory == Memory::Host && rng.bool());
        input.write(&sent, &rank.stream)?;
        let learnt = input.with(0..sent.len(), |input| match into_vector {
            true => rank.group.migrate(input, &counts[me], &mut vector, &rank.stream),
            false => rank.group.migrate(input, &counts[me], &mut buffer, &rank.stream),
        })?;
        assert_eq!(learnt, counts.iter().map(|row| row[me]).collect::<Vec<_>>());
        let expected: Vec<_> =
            (0..ranks).flat_map(|from| block(case, from, me, counts[from][me])).collect();
        assert_same_bits(
            &if into_vector { vector.clone() } else { buffer.read(&rank.stream)? },
            &expected,
            (case, me),
        );
    }
    Ok(())
}
