//! Runs schedules on symbols instead of bytes, and looks for races between their transfers.

use std::collections::HashMap;

use proptest::prelude::*;

use super::*;
use crate::Result;

/// Rank, area, which of the two stages, offset.
type Cell = (usize, Area, usize, usize);
/// The `(rank, offset)` of each input byte that went into a byte, in the order of combination.
type Origin = Vec<(usize, usize)>;

struct Transfer {
    bytes: usize,
    sources: Vec<Cell>,
    targets: Vec<Cell>,
}

/// One party's transfers, in lists that barriers separate.
struct Recorder {
    phases: Vec<Vec<Transfer>>,
    window: usize,
}

impl Mover for Recorder {
    fn next_window(&mut self) {
        self.window += 1;
    }

    fn transfer(
        &mut self,
        _: usize,
        _: bool,
        bytes: usize,
        sources: impl Iterator<Item = Place>,
        targets: impl Iterator<Item = Place>,
    ) -> Result<()> {
        let half = |area| if area == Area::Stage { self.window % 2 } else { 0 };
        let cell = |Place { rank, area, offset }| (rank, area, half(area), offset);
        let (sources, targets) = (sources.map(cell).collect(), targets.map(cell).collect());
        self.phases.last_mut().unwrap().push(Transfer { bytes, sources, targets });
        Ok(())
    }

    fn barrier(&mut self, _: Point) -> Result<()> {
        self.phases.push(Vec::new());
        Ok(())
    }
}

fn record(
    plan: &Plan,
    party_of: &[usize],
    staging: Staging,
    (workers, kept): (Option<usize>, Kept),
) -> Vec<Recorder> {
    let parties = 0..=*party_of.iter().max().unwrap();
    let record = |party| {
        let mut recorder = Recorder { phases: vec![Vec::new()], window: 0 };
        let longest = plan.longest_block();
        let schedule = |task| {
            Schedule { task, plan, longest, party, party_of, staging, workers, grain: 3, kept }
                .settled()
        };
        run(1, schedule, &mut recorder).unwrap();
        recorder
    };
    parties.map(record).collect()
}

/// The outputs, by rank and offset. With `in_place`, an output is its rank's input.
fn simulate(
    plan: &Plan,
    party_of: &[usize],
    staging: Staging,
    manner: (Option<usize>, Kept),
    in_place: bool,
) -> HashMap<(usize, usize), Origin> {
    let parties = record(plan, party_of, staging, manner);
    assert!(parties.iter().all(|party| party.phases.len() == parties[0].phases.len()));
    let mut memory: HashMap<Cell, Origin> = HashMap::new();
    for phase in 0..parties[0].phases.len() {
        let mut users: HashMap<Cell, ((usize, usize), bool)> = HashMap::new();
        for (party, recorder) in parties.iter().enumerate() {
            for (index, transfer) in recorder.phases[phase].iter().enumerate() {
                let mut touch = |(rank, area, half, start): Cell, byte: usize, writes: bool| {
                    if let Staging::Through(stage) = staging {
                        assert!(if area == Area::Stage {
                            start + byte < stage
                        } else {
                            party_of[rank] == party
                        });
                    }
                    let area = if in_place && area == Area::Input { Area::Output } else { area };
                    let cell = (rank, area, half, start + byte);
                    let (user, written) = users.entry(cell).or_insert(((party, index), writes));
                    *written |= writes;
                    assert!(*user == (party, index) || !*written, "a race on {cell:?}");
                    cell
                };
                for byte in 0..transfer.bytes {
                    let mut origin = Origin::new();
                    for &source in &transfer.sources {
                        let cell = touch(source, byte, false);
                        let input = (source.1 == Area::Input).then(|| vec![(cell.0, cell.3)]);
                        origin.extend(
                            memory
                                .get(&cell)
                                .cloned()
                                .or(input)
                                .expect("a stage is read before it is written"),
                        );
                    }
                    for &target in &transfer.targets {
                        memory.insert(touch(target, byte, true), origin.clone());
                    }
                }
            }
        }
    }
    let outputs = memory.into_iter().filter(|(cell, _)| cell.1 == Area::Output);
    outputs.map(|(cell, origin)| ((cell.0, cell.3), origin)).collect()
}

/// The plan's moves, carried out one by one.
fn meaning(plan: &Plan) -> HashMap<(usize, usize), Origin> {
    let mut outputs = HashMap::new();
    for to in plan.receivers() {
        for Move { from, source, target, bytes } in plan.moves_into(to) {
            for byte in 0..bytes {
                outputs.insert(
                    (to, target + byte),
                    from.clone().map(|rank| (rank, source + byte)).collect(),
                );
            }
        }
    }
    outputs
}

fn every_plan(ranks: usize, root: usize) -> [Plan<'static>; 10] {
    [
        Plan::broadcast(ranks, root),
        Plan::all_reduce(ranks),
        Plan::reduce(ranks, root),
        Plan::reduce_scatter(ranks),
        Plan::scan(ranks, true),
        Plan::scan(ranks, false),
        Plan::all_gather(ranks),
        Plan::gather(ranks, root),
        Plan::scatter(ranks, root),
        Plan::all_to_all(ranks),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_schedule_carries_out_its_plan_without_races(
        party_of in prop::collection::vec(0..5usize, 1..8),
        (which, root) in (0..10usize, 0..8usize),
        elements in 0..20usize,
        table in prop::option::of(prop::collection::vec(0..30usize, 49)),
        stage in prop::option::of(21..80usize),
        workers in prop::option::of(1..6usize),
        kept in prop::sample::select(&[Kept::AtWork, Kept::AtPublish, Kept::Ahead, Kept::AtEnd, Kept::Staged]),
    ) {
        let ranks = party_of.len();
        let plan = every_plan(ranks, root % ranks)[which].clone();
        let table = table.filter(|_| which >= 6).map(|table| {
            let pick = |index: usize| table[if plan.addressed { index } else { index / ranks }];
            (0..ranks * ranks).map(pick).collect::<Vec<_>>()
        });
        let plan = plan.with(table.as_deref().map_or(Blocks::Equal(3 * elements), Blocks::Table));
        let parties = party_of.iter().max().unwrap() + 1;
        let may_divide = plan.is_divisible() || plan.is_common() && stage.is_none();
        let workers = workers.filter(|_| may_divide).map(|workers| workers.min(parties));
        let staging = stage.map_or(Staging::Direct, Staging::Through);
        let in_place = which < 3 && (workers.is_some() || stage.is_some());
        let outputs = simulate(&plan, &party_of, staging, (workers, kept), in_place);
        prop_assert_eq!(outputs, meaning(&plan));
    }
}

#[test]
fn a_thousand_ranks_share_a_large_all_reduce_evenly() {
    let (ranks, bytes) = (1000, 3 << 33);
    let plan = Plan::all_reduce(ranks).with(Blocks::Equal(bytes));
    let mut covered = 0;
    for party in
        record(&plan, &Vec::from_iter(0..ranks), Staging::Direct, (Some(ranks), Kept::AtWork))
    {
        let [transfer] = &party.phases[1][..] else { panic!("one transfer each") };
        assert!(transfer.bytes <= bytes / ranks + 3);
        assert!(transfer.sources.iter().copied().eq((0..ranks).map(|rank| (
            rank,
            Area::Input,
            0,
            covered
        ))));
        covered += transfer.bytes;
    }
    assert_eq!(covered, bytes);
}
