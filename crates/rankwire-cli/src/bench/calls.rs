//! Makes the call that each operation stands for, on each kind of array.

use rankwire::Reduction::Sum;
use rankwire::{Buffer, Collective, DataMut, GpuSlice, Group, Memory, Result, Stream};

use super::operation::{Operation::*, Shape};

/// It is given the root.
pub type Call = Box<dyn FnMut(&mut Group, usize, &Stream) -> Result<()>>;

/// A call that owns its arrays.
pub struct Prepared {
    pub call: Call,
    /// The address of each input and its output.
    pub addresses: Vec<[usize; 2]>,
}

pub trait Array: DataMut<Item = f32> + Send + Sized + 'static {
    /// Also gives its address. What must outlive it goes in `backing`.
    fn new(
        world: &mut Group,
        memory: Memory,
        len: usize,
        backing: &mut Vec<Buffer<f32>>,
    ) -> Result<(Self, usize)>;

    fn migrate_from(
        &mut self,
        _input: &Self,
        _: &mut Group,
        _counts: &[usize],
        _: &Stream,
    ) -> Result<Vec<usize>> {
        unreachable!("the caller's own GPU memory cannot be resized")
    }
}

impl Array for Vec<f32> {
    fn new(
        _: &mut Group,
        _: Memory,
        len: usize,
        _: &mut Vec<Buffer<f32>>,
    ) -> Result<(Self, usize)> {
        let mut array = vec![-1.0; len];
        let address = array.as_mut_ptr() as usize;
        Ok((array, address))
    }

    fn migrate_from(
        &mut self,
        input: &Self,
        world: &mut Group,
        counts: &[usize],
        stream: &Stream,
    ) -> Result<Vec<usize>> {
        world.migrate(input, counts, self, stream)
    }
}

impl Array for Buffer<f32> {
    fn new(
        world: &mut Group,
        memory: Memory,
        len: usize,
        _: &mut Vec<Self>,
    ) -> Result<(Self, usize)> {
        let buffer = world.alloc(memory, len)?;
        let address = buffer.as_ptr() as usize;
        Ok((buffer, address))
    }

    fn migrate_from(
        &mut self,
        input: &Self,
        world: &mut Group,
        counts: &[usize],
        stream: &Stream,
    ) -> Result<Vec<usize>> {
        world.migrate(input, counts, self, stream)
    }
}

impl Array for GpuSlice<f32> {
    /// Behind a raw pointer, a buffer is treated like any other allocation.
    fn new(
        world: &mut Group,
        memory: Memory,
        len: usize,
        backing: &mut Vec<Buffer<f32>>,
    ) -> Result<(Self, usize)> {
        let (buffer, address) = <Buffer<f32> as Array>::new(world, memory, len, &mut Vec::new())?;
        backing.push(buffer);
        // SAFETY: the backing is dropped with the call, once the stream has been synchronised.
        Ok((unsafe { Self::from_raw(world.gpu()?, address as *mut f32, len) }?, address))
    }
}

pub fn prepare<A: Array>(
    world: &mut Group,
    memory: Memory,
    shape: Shape,
    backing: &mut Vec<Buffer<f32>>,
) -> Result<Prepared> {
    let (mut inputs, mut outputs, mut addresses) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..shape.arrays() {
        let (output, output_address) =
            A::new(world, memory, shape.count * shape.output_blocks(), backing)?;
        let input_len = if shape.in_place() { 0 } else { shape.count * shape.input_blocks() };
        let (input, input_address) = A::new(world, memory, input_len, backing)?;
        addresses
            .push([if shape.in_place() { output_address } else { input_address }, output_address]);
        inputs.push(input);
        outputs.push(output);
    }
    let call: Call = match shape.operation {
        Barrier => Box::new(|world, _, stream| world.barrier(stream)),
        AllReduceArrays => Box::new(move |world, _, stream| {
            world.all_reduce_arrays(&mut outputs, Sum, &[stream; 2])
        }),
        BroadcastArrays => Box::new(move |world, root, stream| {
            world.broadcast_arrays(&mut outputs, (root, 0), &[stream; 2])
        }),
        AllReduceBatch => Box::new(move |world, _, stream| {
            let mut pairs = inputs
                .iter()
                .zip(&mut outputs)
                .map(|(input, output)| Collective::all_reduce_into(input, output, Sum));
            world.batch(&mut std::array::from_fn::<_, 4, _>(|_| pairs.next().unwrap()), stream)
        }),
        _ => single(world, shape, inputs.remove(0), outputs.remove(0))?,
    };
    Ok(Prepared { call, addresses })
}

fn single<A: Array>(world: &mut Group, shape: Shape, input: A, mut output: A) -> Result<Call> {
    fn sum<A: Array>((input, output): &mut (A, A)) -> Collective<'_> {
        Collective::all_reduce_into(input, output, Sum)
    }
    let (counts, next) = (vec![shape.count; shape.ranks], (shape.rank + 1) % shape.ranks);
    macro_rules! call {
        ($method:ident($($argument:expr),+ $(; $root:ident)?)) => {
            Box::new(move |world, _root, stream| {
                $(let $root = _root;)?
                world.$method($($argument,)+ $($root,)? stream)
            })
        };
    }
    Ok(match shape.operation {
        Broadcast => call!(broadcast(&mut output; root)),
        AllReduce => call!(all_reduce_into(&input, &mut output, Sum)),
        AllReduceInPlace => call!(all_reduce(&mut output, Sum)),
        Reduce => call!(reduce_into(&input, &mut output, Sum; root)),
        ReduceScatter => call!(reduce_scatter(&input, &mut output, Sum)),
        Scan | ExclusiveScan => {
            let mut reversed = world.split(0, -(shape.rank as i64))?;
            Box::new(move |world, root, stream| {
                let group =
                    if (Shape { root, ..shape }).runs_downwards() { &mut reversed } else { world };
                match shape.operation {
                    Scan => group.scan(&input, &mut output, Sum, stream),
                    _ => group.exclusive_scan(&input, &mut output, Sum, stream),
                }
            })
        }
        AllGather => call!(all_gather(&input, &mut output)),
        Gather => call!(gather(&input, &mut output; root)),
        Scatter => call!(scatter(&input, &mut output; root)),
        AllToAll => call!(all_to_all(&input, &mut output)),
        AllGatherVarying => call!(all_gather_varying(&input, &mut output, &counts)),
        GatherVarying => call!(gather_varying(&input, &mut output, &counts; root)),
        ScatterVarying => call!(scatter_varying(&input, &counts, &mut output; root)),
        AllToAllVarying => call!(all_to_all_varying(&input, &counts, &mut output, &counts)),
        Migrate => Box::new(move |world, _, stream| {
            output.migrate_from(&input, world, &counts, stream).map(drop)
        }),
        SendReceive => call!(send_receive((&input, next), (&mut output, shape.previous()), 0)),
        Channel => {
            let (mut sender, mut receiver) = (
                world.sender(next, 0, &input, ..)?,
                world.receiver(shape.previous(), 0, &output, ..)?,
            );
            Box::new(move |_, _, stream| {
                receiver.start(&mut output, stream)?;
                sender.start(&input, stream)?;
                receiver.wait(&mut output, stream)?;
                sender.wait()
            })
        }
        AllReduceStarted => {
            let mut data = Some((input, output));
            Box::new(move |world, _, stream| {
                let (returned, outcome) =
                    world.start(data.take().unwrap(), sum, stream).into_inner();
                data = Some(returned);
                outcome
            })
        }
        AllReducePlanned => {
            let mut planned = world.plan((input, output), sum);
            Box::new(move |world, _, stream| {
                planned.start(world, stream);
                planned.wait().map(drop)
            })
        }
        other => unreachable!("{other:?} is not a call on one pair of arrays"),
    })
}

/// Each block is a `Vec<f32>`. Copying the received ones to the output is part of the time.
pub fn prepare_values(shape: Shape) -> Prepared {
    let mut input = vec![0f32; shape.count * shape.input_blocks()];
    let mut output = vec![0f32; shape.count * shape.output_blocks()];
    let addresses = vec![[input.as_mut_ptr() as usize, output.as_mut_ptr() as usize]];
    let call = move |world: &mut Group, root: usize, _: &Stream| {
        let mut blocks: Vec<_> = input.chunks(shape.count).map(<[f32]>::to_vec).collect();
        match shape.operation {
            AllGatherValue => blocks = world.all_gather_value(&blocks[0])?,
            AllToAllValues => blocks = world.all_to_all_values(&blocks)?,
            _ => world.broadcast_value(&mut blocks[0], root)?,
        }
        output.chunks_mut(shape.count).zip(&blocks).for_each(|(to, from)| to.copy_from_slice(from));
        Ok(())
    };
    Prepared { call: Box::new(call), addresses }
}
