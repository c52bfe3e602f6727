//! Channels from GPU to GPU: straight writes, stream order and events.

use rankwire::{Result, Span, Stream};

use crate::messages::message;
use crate::rank::{Malloc, Rank, assert_fails};
use crate::streams::{Slow, slow_kernel};
use crate::{Scenario, named};

pub const ALL: &[Scenario] = named![
    buffers_and_registered_memory_are_written_straight,
    channels_run_in_stream_order,
    events_order_other_streams,
    a_dropped_receiver_waits_for_a_write_under_way,
];

fn is_linked(rank: &Rank) -> bool {
    rank.size == 1 || std::env::var("RANKWIRE_GPU_LINK").unwrap() != "host"
}

fn buffers_and_registered_memory_are_written_straight(rank: &mut Rank) -> Result<()> {
    let (input, mut buffer, (previous, next)) =
        (rank.buffer(&message(rank.me, 0, 600))?, rank.buffer(&[0u32; 600])?, rank.ring());
    let (memory, linked) = (Malloc::new(rank.group.gpu()?, 8000, false), is_linked(rank));
    let (Rank { group, stream, .. }, mut own) = (rank, memory.slice::<u32>(100..700)?);
    let (mut sender, mut receiver) =
        (group.sender(next, 0, &input, ..)?, group.receiver(previous, 0, &buffer, ..)?);
    macro_rules! assert_carried {
        ($target:expr, $straight:expr, $read:expr) => {
            receiver.start($target, stream)?;
            group.barrier(Stream::NONE)?;
            sender.start(&input, stream).and_then(|()| receiver.wait($target, stream))?;
            assert_eq!(
                (sender.went_straight(), $read),
                ($straight && linked, message(previous, 0, 600))
            );
        };
    }
    assert_carried!(&mut buffer, true, buffer.read(stream)?);
    group.grow(&mut buffer, 3 << 20, 1.0)?;
    receiver.resize(&buffer, Span::strided(5, 1, 600, 5000))?;
    assert_carried!(
        &mut buffer,
        true,
        Vec::from_iter(buffer.read(stream)?.into_iter().skip(5).step_by(5000).take(600))
    );
    receiver.resize(&own, ..)?;
    assert_carried!(&mut own, false, own.read(stream)?);
    own.write(&[0; 600], stream)?;
    // SAFETY: the memory is freed after the channels and the quiesce below.
    unsafe { receiver.register(&own)? };
    assert_carried!(&mut own, true, own.read(stream)?);
    drop((sender, receiver));
    group.quiesce()
}

/// A slow producer, the send, the next producer at once, and a slow consumer.
fn channels_run_in_stream_order(rank: &mut Rank) -> Result<()> {
    const STEPS: usize = 24;
    let (kernel, count, (previous, next)) = (slow_kernel(rank)?, 100_000, rank.ring());
    let (input, mut output, log) = (
        rank.buffer(&vec![0u32; count])?,
        rank.buffer(&vec![0u32; count])?,
        rank.buffer(&[0u32; STEPS])?,
    );
    let Rank { group, stream, me, size, .. } = rank;
    let (mut sender, mut receiver) =
        (group.sender(next, 0, &input, ..)?, group.receiver(previous, 0, &output, ..)?);
    for step in 0..STEPS {
        let pause = |turn| if (step + turn) % (*size + 1) == *me { 300 } else { 0 };
        Slow {
            target: input.as_ptr() as usize,
            count,
            add: (step * 100 + *me) as u32,
            microseconds: pause(0),
            source: 0,
        }
        .launch(kernel, stream)?;
        // In turn, receives start in time and too late.
        if step % 3 < 2 {
            receiver
                .start(&mut output, stream)
                .and_then(|()| group.barrier(Stream::NONE))
                .and_then(|()| sender.start(&input, stream))?;
        } else {
            sender
                .start(&input, stream)
                .and_then(|()| group.barrier(Stream::NONE))
                .and_then(|()| receiver.start(&mut output, stream))?;
        }
        receiver.wait(&mut output, stream).and_then(|()| sender.wait())?;
        let (source, target) = (
            output.as_ptr() as usize + (count - 1) * step / (STEPS - 1) * 4,
            log.as_ptr() as usize + step * 4,
        );
        Slow { source, target, count: 1, add: 0, microseconds: pause(1) }.launch(kernel, stream)?;
    }
    assert_eq!(
        log.read(stream)?,
        Vec::from_iter((0..STEPS).map(|step| (step * 100 + previous) as u32))
    );
    Ok(())
}

fn events_order_other_streams(rank: &mut Rank) -> Result<()> {
    let (kernel, (previous, next)) = (slow_kernel(rank)?, rank.ring());
    let (input, mut output, copy) =
        (rank.buffer(&[0u32; 64])?, rank.buffer(&[0u32; 64])?, rank.buffer(&[0u32; 64])?);
    let Rank { group, stream, me, memory, .. } = rank;
    let (producer, consumer) = (group.stream(*memory)?, group.stream(*memory)?);
    let (mut sender, mut receiver) =
        (group.sender(next, 0, &input, ..)?, group.receiver(previous, 0, &output, ..)?);
    Slow {
        target: input.as_ptr() as usize,
        count: 64,
        add: *me as u32 + 1,
        microseconds: 20_000,
        source: 0,
    }
    .launch(kernel, &producer)?;
    receiver.start(&mut output, stream)?;
    sender.start_after(&producer.record()?, &input, stream)?;
    consumer.wait_for(&receiver.wait_with_event(&mut output, stream)?)?;
    Slow {
        source: output.as_ptr() as usize,
        target: copy.as_ptr() as usize,
        count: 64,
        ..Slow::default()
    }
    .launch(kernel, &consumer)?;
    group.synchronize(&consumer)?;
    assert_eq!(copy.read(&consumer)?, [previous as u32 + 1; 64]);
    assert_fails(Stream::NONE.record(), &["no GPU stream"]);
    Ok(())
}

fn a_dropped_receiver_waits_for_a_write_under_way(rank: &mut Rank) -> Result<()> {
    let (kernel, linked, (previous, next)) = (slow_kernel(rank)?, is_linked(rank), rank.ring());
    let (input, mut output, late) =
        (rank.buffer(&[6u32; 64])?, rank.buffer(&[0u32; 64])?, rank.group.stream(rank.memory)?);
    let Rank { group, stream, .. } = rank;
    let (mut sender, mut receiver) =
        (group.sender(next, 0, &input, ..)?, group.receiver(previous, 0, &output, ..)?);
    receiver.start(&mut output, stream)?;
    group.barrier(Stream::NONE)?;
    Slow { microseconds: 20_000, ..Slow::default() }.launch(kernel, &late)?;
    sender.start(&input, &late)?;
    group.barrier(Stream::NONE)?;
    drop(receiver);
    assert_eq!(output.read(stream)?, [if linked { 6 } else { 0 }; 64]);

    // An old offer does not hold up a drop.
    let (mut receiver, mut other) =
        (group.receiver(previous, 0, &output, ..)?, group.alloc::<u32>(output.memory(), 64)?);
    receiver.start(&mut output, stream).and_then(|()| group.barrier(Stream::NONE))?;
    sender.start(&input, stream).and_then(|()| receiver.wait(&mut output, stream))?;
    receiver.start(&mut other, stream)?;
    drop(receiver);
    group.quiesce()
}
