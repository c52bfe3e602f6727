//! Collectives with equal counts, against the serial model.

use bytemuck::{Pod, Zeroable};
use fastrand::Rng;
use rankwire::Reduction::{self, Sum};
use rankwire::{
    Collective, Complex, DataMut, Group, Located, Memory, Result, Root, Stream, bf16, f16,
};

use crate::model::{Model, draw, reduce_all, reduce_by};
use crate::order::Tree;
use crate::rank::{Array, Rank, assert_same_bits, random};
use crate::{Scenario, named};

pub const ALL: &[Scenario] = named![
    every_type_matches_the_model,
    long_messages_arrive_whole,
    structs_are_broadcast_from_a_claimed_root,
    a_slow_receiver_misses_nothing
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operation {
    AllReduce,
    AllReduceInto,
    Reduce,
    ReduceInto,
    ReduceScatter,
    Scan,
    ExclusiveScan,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    AllToAll,
}

use Operation::*;

const OPERATIONS: [Operation; 12] = [
    AllReduce,
    AllReduceInto,
    Reduce,
    ReduceInto,
    ReduceScatter,
    Scan,
    ExclusiveScan,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    AllToAll,
];
/// Untouched elements are checked on both sides of every output.
const MARGIN: usize = 20;

#[derive(Debug)]
struct Case {
    operation: Operation,
    reduction: Reduction,
    count: usize,
    root: usize,
    /// By rank: whether it passes buffers, and where its input and output start.
    places: Vec<(bool, usize, usize)>,
    seed: u64,
}

impl Case {
    fn draw(
        rng: &mut Rng,
        ranks: usize,
        operation: Operation,
        reduction: Reduction,
        count: usize,
    ) -> Self {
        let (kinds, alignment, common) = (rng.u8(..5), rng.u8(..3), rng.usize(..MARGIN));
        let mut place = |_| {
            let in_buffers = if kinds == 0 { rng.bool() } else { kinds > 2 };
            let [input, output] =
                [(); 2].map(|()| [0, common, rng.usize(..MARGIN)][usize::from(alignment)]);
            (in_buffers, input, output)
        };
        Self {
            operation,
            reduction,
            count,
            places: (0..ranks).map(&mut place).collect(),
            root: rng.usize(..ranks),
            seed: rng.u64(..),
        }
    }

    /// The output of `me`, if it has one.
    fn expected<T: Model>(&self, inputs: &[Vec<T>], me: usize) -> Option<Vec<T>> {
        let whole: Vec<_> = inputs.iter().map(Vec::as_slice).collect();
        let mine = || {
            whole.iter().map(|input| &input[me * self.count..][..self.count]).collect::<Vec<_>>()
        };
        let reduced = |arrays: &[&[T]]| reduce_all(arrays, self.reduction);
        let scanned = |inclusive| {
            reduce_by(&Tree::of_prefix(whole.len(), me, inclusive), &whole, self.reduction)
        };
        match self.operation {
            AllReduce | AllReduceInto => Some(reduced(&whole)),
            Reduce | ReduceInto => (me == self.root).then(|| reduced(&whole)),
            ReduceScatter => Some(reduced(&mine())),
            Scan => Some(scanned(true)),
            ExclusiveScan => (me > 0).then(|| scanned(false)),
            Broadcast => Some(inputs[self.root].clone()),
            AllGather => Some(whole.concat()),
            Gather => (me == self.root).then(|| whole.concat()),
            Scatter => Some(mine()[self.root].to_vec()),
            AllToAll => Some(mine().concat()),
        }
    }

    fn collective<'a, T: Model>(
        &self,
        input: &'a dyn DataMut<Item = T>,
        output: &'a mut dyn DataMut<Item = T>,
    ) -> Collective<'a> {
        let Self { reduction, root, .. } = *self;
        match self.operation {
            AllReduce => Collective::all_reduce(output, reduction),
            AllReduceInto => Collective::all_reduce_into(input, output, reduction),
            Reduce => Collective::reduce(output, reduction, root),
            ReduceInto => Collective::reduce_into(input, output, reduction, root),
            ReduceScatter => Collective::reduce_scatter(input, output, reduction),
            Scan => Collective::scan(input, output, reduction),
            ExclusiveScan => Collective::exclusive_scan(input, output, reduction),
            Broadcast => Collective::broadcast(output, root),
            AllGather => Collective::all_gather(input, output),
            Gather => Collective::gather(input, output, root),
            Scatter => Collective::scatter(input, output, root),
            AllToAll => Collective::all_to_all(input, output),
        }
    }

    fn check<T: Model>(&self, rank: &mut Rank, [inputs, outputs]: &mut Arrays<T>) -> Result<()> {
        let blocks = |many: bool| self.count * if many { rank.size } else { 1 };
        let input_len = blocks(matches!(self.operation, ReduceScatter | Scatter | AllToAll));
        let output_len = blocks(matches!(self.operation, AllGather | Gather | AllToAll));
        let mut rng = Rng::with_seed(self.seed);
        let values: Vec<Vec<T>> = (0..rank.size).map(|_| draw(&mut rng, input_len)).collect();
        let (in_buffers, input_at, output_at) = self.places[rank.me];
        let (input, output) =
            (&mut inputs[usize::from(in_buffers)], &mut outputs[usize::from(in_buffers)]);
        let (input_part, output_part) =
            (input_at..input_at + input_len, output_at..output_at + output_len);

        let input_image = [draw(&mut rng, input_at), values[rank.me].clone()].concat();
        let mut output_image = draw(&mut rng, output_part.end + MARGIN);
        if matches!(self.operation, AllReduce | Reduce | Broadcast) {
            output_image[output_part.clone()].copy_from_slice(&values[rank.me]);
        }
        input.write(&input_image, &rank.stream)?;
        output.write(&output_image, &rank.stream)?;
        input.with(input_part, |input| {
            output.with(output_part.clone(), |output| {
                run(&mut rank.group, self.collective(input, output), &rank.stream)
            })
        })?;
        if let Some(expected) = self.expected(&values, rank.me) {
            output_image[output_part].copy_from_slice(&expected);
        }
        let label = (std::any::type_name::<T>(), rank.me, self);
        assert_same_bits(&output.read(output_image.len(), &rank.stream)?, &output_image, label);
        assert_same_bits(&input.read(input_image.len(), &rank.stream)?, &input_image, label);
        Ok(())
    }
}

#[inline(never)]
pub fn run(group: &mut Group, collective: Collective, stream: &Stream) -> Result<()> {
    group.run(collective, stream)
}

/// Any operation with any reduction.
pub fn check_any<T: Model>(
    rank: &mut Rank,
    rng: &mut Rng,
    count: usize,
    arrays: &mut Arrays<T>,
) -> Result<()> {
    let (operation, reduction) =
        (rng.choice(OPERATIONS).unwrap(), *rng.choice(T::REDUCTIONS).unwrap());
    Case::draw(rng, rank.size, operation, reduction, count).check(rank, arrays)
}

/// Inputs and outputs, each of both kinds.
pub type Arrays<T> = [[Array<T>; 2]; 2];

pub fn arrays<T: Pod>(rank: &mut Rank, count: usize) -> Result<Arrays<T>> {
    let len = count * rank.size + 2 * MARGIN;
    Ok([rank.both_kinds(len)?, rank.both_kinds(len)?])
}

fn every_type_matches_the_model(rank: &mut Rank) -> Result<()> {
    fn check<T: Model>(rank: &mut Rank, rng: &mut Rng) -> Result<()> {
        let longest = (200_000 / rank.size).max(20_000) / size_of::<T>();
        let mut arrays = arrays::<T>(rank, longest)?;
        // Every reduction on whole vectors and a tail, then every operation.
        let reductions = T::REDUCTIONS
            .iter()
            .map(|&reduction| (OPERATIONS[rng.usize(..2)], reduction, 150 + rng.usize(..900)));
        let mut cases: Vec<_> = reductions.collect();
        for operation in OPERATIONS {
            let count =
                [rng.usize(..3), rng.usize(..40), rng.usize(..longest / 8), rng.usize(..longest)]
                    [rng.usize(..4)];
            cases.push((operation, T::REDUCTIONS[rng.usize(..T::REDUCTIONS.len())], count));
        }
        cases.into_iter().try_for_each(|(operation, reduction, count)| {
            Case::draw(rng, rank.size, operation, reduction, count).check(rank, &mut arrays)
        })
    }
    let mut rng = random(rank.size as u64);
    macro_rules! check {
        ($($type:ty),+) => { $(check::<$type>(rank, &mut rng)?;)+ };
    }
    check!(
        i8,
        u8,
        i16,
        u16,
        i32,
        u32,
        i64,
        u64,
        usize,
        f16,
        bf16,
        f32,
        f64,
        Complex<f32>,
        Complex<f64>
    );
    check!(Located<i32>, Located<i64>, Located<f32>, Located<f64>);
    rank.group.synchronize(&rank.stream)
}

/// Several windows of every stage.
fn long_messages_arrive_whole(rank: &mut Rank) -> Result<()> {
    let (bytes, mut rng) = (if rank.memory == Memory::Gpu { 70 << 20 } else { 3 << 20 }, random(1));
    let (me, size, count) = (rank.me as u64, rank.size as u64, bytes / 8 / rank.size + 7);
    let (len, stream) = (count * rank.size, &rank.group.stream(rank.memory)?);
    let value = |rank: u64, index: usize| (rank + 1) * 1_000_003 + index as u64 * 7;
    let values: Vec<_> = (0..len).map(|index| value(me, index)).collect();
    for (input, output) in
        rank.both_kinds::<u64>(len)?.iter_mut().zip(&mut rank.both_kinds::<u64>(len)?)
    {
        input.write(&values, stream)?;
        input.with(0..len, |input| {
            output.with(0..len, |output| rank.group.all_to_all(input, output, stream))
        })?;
        let sent = |index| value((index / count) as u64, rank.me * count + index % count);
        assert!(output.read(len, stream)?.into_iter().eq((0..len).map(sent)));

        input.with(1..count, |input| {
            output.with(0..len - rank.size, |output| rank.group.all_gather(input, output, stream))
        })?;
        let blocks = (0..size).flat_map(|rank| (1..count).map(move |index| value(rank, index)));
        assert!(output.read(len - rank.size, stream)?.into_iter().eq(blocks));

        let root = rng.u64(..size);
        output.write(&values, stream)?;
        output.with(0..len, |output| rank.group.broadcast(output, root as usize, stream))?;
        assert!(output.read(len, stream)?.into_iter().eq((0..len).map(|index| value(root, index))));

        input.with(0..len, |input| rank.group.all_reduce(input, Sum, stream))?;
        assert!(
            input
                .read(len, stream)?
                .into_iter()
                .eq((0..len).map(|index| (0..size).map(|rank| value(rank, index)).sum()))
        );
    }
    Ok(())
}

fn structs_are_broadcast_from_a_claimed_root(rank: &mut Rank) -> Result<()> {
    #[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
    #[repr(C)]
    struct Atom {
        position: [f32; 3],
        species: u32,
        tag: [u8; 4],
    }
    let atoms = |rank: usize| {
        (0..1001)
            .map(|species| Atom { position: [rank as f32; 3], species, tag: *b"atom" })
            .collect::<Vec<_>>()
    };
    let mut buffer = rank.buffer(&atoms(rank.me))?;
    rank.group.broadcast(&mut buffer, Root::Me(rank.me == rank.size - 1), Stream::NONE)?;
    assert_eq!(buffer.read(&rank.stream)?, atoms(rank.size - 1));
    Ok(())
}

fn a_slow_receiver_misses_nothing(rank: &mut Rank) -> Result<()> {
    let steps = if rank.memory == Memory::Gpu { 300 } else { 10_000 };
    let values: Vec<usize> = (0..steps * 5).collect();
    let mut array = rank.own(values.len())?;
    array
        .write(&if rank.me == 0 { values.clone() } else { vec![0; values.len()] }, &rank.stream)?;
    for step in 0..steps {
        if rank.me == rank.size - 1 && step % 200 == 0 {
            std::thread::sleep(std::time::Duration::from_millis(3));
        }
        array.with(step * 5..step * 5 + 5, |part| rank.group.broadcast(part, 0, &rank.stream))?;
    }
    assert_same_bits(&array.read(values.len(), &rank.stream)?, &values, rank.me);
    Ok(())
}
