//! Collectives whose blocks differ in length.
//!
//! A first round carries each rank's counts, so that all can check every pair and build the same
//! table. Small host inputs ride along, and then that round is the only one.

use bytemuck::Pod;

use super::Collective;
use super::allocate::foreign_buffer;
use super::notice::{ANY, Notice};
use crate::across::Deal;
use crate::call::{Call, Operation};
use crate::data::{Region, Sealed};
use crate::element::Element;
use crate::host::{SMALL_BYTES, end_small_round};
use crate::member::Member;
use crate::plan::{Blocks, Plan};
use crate::sync::Seat;
use crate::task::Task;
use crate::{Buffer, Data, DataMut, Error, Group, Memory, Result, Stream};

/// An output that [`Group::migrate`] can resize: a `Vec` or a [`Buffer`].
pub trait Growable: DataMut {
    #[doc(hidden)]
    fn growing(&mut self) -> Growing<'_, Self::Item>;
}

pub enum Growing<'a, T> {
    Host(&'a mut dyn Resize),
    Buffer(&'a mut Buffer<T>),
}

pub trait Resize {
    fn set_len(&mut self, len: usize);
}

impl<T: Pod> Resize for Vec<T> {
    fn set_len(&mut self, len: usize) {
        self.resize(len, T::zeroed());
    }
}

impl<T: Pod> Growable for Vec<T> {
    fn growing(&mut self) -> Growing<'_, T> {
        Growing::Host(self)
    }
}

impl<T: Pod> Growable for Buffer<T> {
    fn growing(&mut self) -> Growing<'_, T> {
        Growing::Buffer(self)
    }
}

impl Group {
    /// An [`all_to_all_varying`](Self::all_to_all_varying) in which receivers learn the counts from
    /// the call, as when particles move between domains. Returns the count from each rank.
    ///
    /// `output` is resized to what arrives. If it is a buffer, it must be the same one on all ranks,
    /// and grows by half as much again as is needed.
    pub fn migrate<T: Pod>(
        &mut self,
        input: &(impl Data<Item = T> + ?Sized),
        send_counts: &[usize],
        output: &mut impl Growable<Item = T>,
        stream: &Stream,
    ) -> Result<Vec<usize>> {
        self.counted(|group| {
            let (token, calls) = (group.token, group.allocations);
            if let Some(member) = &mut group.member()? {
                return member.migrate(
                    (input.region(), input.element()),
                    send_counts,
                    output,
                    stream,
                );
            }
            if let Growing::Buffer(buffer) = output.growing()
                && buffer.storage.identity.group == token
            {
                buffer.storage.follow_leader(calls);
            }
            Ok(Vec::new())
        })
    }
}

impl<'a> Collective<'a> {
    /// For `exchange_items`: these many items go to each rank.
    pub(crate) fn dealing<T: 'static>(items: Region<'a>, counts: &'a [usize]) -> Self {
        Self::new(Operation::Migrate, Element::of::<T>(), items, Region::EMPTY)
            .counted(Some(counts), None)
    }

    /// For `exchange_items`: a gather or broadcast of the items.
    pub(crate) fn rooted_items<T: 'static>(
        operation: Operation,
        items: Region<'a>,
        root: usize,
    ) -> Self {
        Self::new(operation, Element::of::<T>(), items, Region::EMPTY).rooted(root)
    }

    /// For `exchange_items`: all the items go to every rank.
    pub(crate) fn telling<T: 'static>(items: Region<'a>) -> Self {
        Self::new(Operation::AllGatherVarying, Element::of::<T>(), items, Region::EMPTY)
    }

    /// The elements that rank `from`, whose call this is, has for `to`.
    #[inline(always)]
    fn sends(&self, (from, to): (usize, usize), pattern: &Plan) -> usize {
        let (counts, len) = (self.send_counts, self.input.len);
        if pattern.links(from, to) { counts.map_or(len, |counts| counts[to]) } else { 0 }
    }

    /// The elements that rank `to`, whose call this is, expects of `from`.
    #[inline(always)]
    fn expects(&self, (from, to): (usize, usize), pattern: &Plan) -> usize {
        let (counts, len) = (self.receive_counts, self.output.len);
        if pattern.links(from, to) { counts.map_or(len, |counts| counts[from]) } else { 0 }
    }
}

/// What the first round leaves for the rest of the call.
enum Announced {
    /// The table is filled. All inputs may lie in the payloads of this round.
    Near {
        carried: Option<u64>,
    },
    Far(Box<Deal>),
}

impl Member {
    #[inline(always)]
    pub(super) fn run_varying(&mut self, collective: &Collective, stream: &Stream) -> Result<()> {
        self.seat.enter(collective.uncounted_call())?;
        let announced = self.announce(collective, false, stream)?;
        self.complete(collective, announced, stream)
    }

    fn migrate<T: Pod>(
        &mut self,
        (input, element): (Region, Element),
        send_counts: &[usize],
        output: &mut impl Growable<Item = T>,
        stream: &Stream,
    ) -> Result<Vec<usize>> {
        // Not empty, so that its kind of memory is checked.
        let future_output = Region { len: 1, ..output.region() };
        let collective = Collective::new(Operation::Migrate, element, input, future_output)
            .counted(Some(send_counts), None);
        let buffer = future_output.storage().map(|storage| &storage.identity);
        let call = collective.uncounted_call();
        let call = buffer.map_or(call, |buffer| call.buffer(buffer.number));
        self.seat.enter(call)?;
        if buffer.is_some_and(|buffer| buffer.group != self.seat.token) {
            return Err(self.refuse(foreign_buffer("output")));
        }
        let checked = match input.storage().zip(future_output.storage()) {
            _ if element.size == 0 => Err(Error::invalid("input", "has elements of no size")),
            // Growing may move it.
            Some((one, other)) if std::ptr::eq(one, other) => {
                Err(Error::invalid("output", "is the buffer that holds `input`"))
            }
            _ => output.element().check("output", element),
        };
        checked.map_err(|error| self.refuse(error))?;
        let announced = self.announce(&collective, true, stream)?;
        let counts = self.counts(&announced, element.size);
        let len = counts.iter().sum();
        match output.growing() {
            Growing::Host(vector) => Resize::set_len(vector, len),
            Growing::Buffer(buffer) => {
                // Across hosts, a rank knows only its own count.
                if self.far.is_some()
                    || (0..self.seat.size()).any(|to| {
                        self.arriving(to).sum::<usize>() > buffer.capacity() * element.size
                    })
                {
                    self.grow(buffer, Operation::Grow, len, 1.5)?;
                    self.seat.enter(call)?;
                }
                buffer.len = len;
            }
        }
        self.complete(
            &Collective::new(Operation::Migrate, element, input, output.region_mut()),
            announced,
            stream,
        )?;
        Ok(counts)
    }

    /// Moves host elements whose counts receivers learn from the call, which is compared as `call`.
    /// Returns them with the count from each rank.
    pub(crate) fn exchange_items<T: Pod>(
        &mut self,
        call: Call,
        collective: Result<Collective>,
    ) -> Result<(Vec<T>, Vec<usize>)> {
        self.seat.enter(call)?;
        let collective = collective.map_err(|error| self.refuse(error))?;
        let announced = self.announce(&collective, true, Stream::NONE)?;
        let counts = self.counts(&announced, size_of::<T>());
        let mut items = vec![T::zeroed(); counts.iter().sum()];
        self.complete(
            &Collective { output: items.region_mut(), ..collective },
            announced,
            Stream::NONE,
        )?;
        Ok((items, counts))
    }

    /// The elements that each rank sends to this one.
    fn counts(&self, announced: &Announced, size: usize) -> Vec<usize> {
        let mut counts = match announced {
            Announced::Near { .. } => self.arriving(self.seat.rank()).collect(),
            Announced::Far(deal) => deal.arriving(self.size()),
        };
        counts.iter_mut().for_each(|count| *count /= size);
        counts
    }

    /// Poisons the group, whose ranks all know that these two disagree on a count.
    #[cold]
    pub(crate) fn counts_differ(
        &mut self,
        ranks: [usize; 2],
        [sent, expected]: [usize; 2],
    ) -> Error {
        let (call, [from, to]) = (self.seat.call(), ranks.map(|rank| self.world_rank(rank)));
        let calls = [
            format!("{call} sending {sent} to rank {to}"),
            format!("{call} expecting {expected} from rank {from}"),
        ];
        self.seat.differ([from, to], calls)
    }

    /// The bytes that each rank sends to `to`.
    fn arriving(&self, to: usize) -> impl Iterator<Item = usize> {
        self.table.iter().copied().skip(to).step_by(self.seat.size())
    }

    /// The first round.
    #[inline(always)]
    fn announce(
        &mut self,
        collective: &Collective,
        learns: bool,
        stream: &Stream,
    ) -> Result<Announced> {
        let (rank, ranks, round) = (self.rank(), self.size(), self.seat.round() + 1);
        let (pattern, size) = (collective.pattern(ranks), collective.element.size);
        let on_host = collective.memory() == Memory::Host;
        collective.check(rank, &pattern).map_err(|error| self.refuse(error))?;
        let sent = check_counts(collective, &pattern, rank).map_err(|error| self.refuse(error))?;
        if on_host {
            stream.wait().map_err(|error| self.refuse(error))?;
        }
        if self.far.is_some() {
            return self.announce_far(&Collective { ..*collective }, learns);
        }
        let sends = |to| collective.sends((rank, to), &pattern);
        let expects = |from| if learns { ANY } else { collective.expects((from, rank), &pattern) };
        let bytes = if pattern.is_read_by_others(rank) { sent * size } else { 0 };
        let carried = Some(bytes).filter(|&bytes| on_host && bytes <= SMALL_BYTES);
        let input = collective.input.start;
        // SAFETY: the input has been checked to hold `bytes`.
        let own = unsafe { Notice::post(&mut self.seat, sends, expects, input, carried) };
        self.seat.meet()?;

        if self.table.len() != ranks * ranks {
            self.table.resize(ranks * ranks, 0);
        } else if pattern.root().is_some() {
            self.table.fill(0);
        }
        // Once a peer has read this rank's notice, reading it here would be a cache miss.
        let (notice, mut carried) = (|peer| Notice::of(&self.seat, peer), carried.is_some());
        for from in pattern.senders.clone() {
            carried &= from == rank || notice(from).input().is_some();
            for to in pattern.receivers() {
                let sent = if from == rank { sends(to) } else { notice(from).count(to) };
                let expected =
                    if to == rank { expects(from) } else { notice(to).count(ranks + from) };
                if sent != expected && expected != ANY {
                    return Err(self.counts_differ([from, to], [sent, expected]));
                }
                self.table[from * ranks + to] = sent * size;
            }
        }
        if !carried && ranks == 2 && own.is_inline() && notice(1 - rank).is_inline() {
            self.seat.keep_stages();
        }
        Ok(Announced::Near { carried: carried.then_some(round) })
    }

    /// As `announce`, between hosts, for a collective that has been checked.
    #[inline(never)]
    fn announce_far(&mut self, collective: &Collective, learns: bool) -> Result<Announced> {
        let (rank, pattern) = (self.rank(), collective.pattern(self.size()));
        let sends = |to| collective.sends((rank, to), &pattern);
        let expects = (!learns).then_some(|from| collective.expects((from, rank), &pattern));
        let (input, size) = ((&collective.input, collective.memory()), collective.element.size);
        // SAFETY: the input has been checked against the counts, and is borrowed for the call.
        let deal = unsafe { self.announce_across((&pattern, size), input, sends, expects)? };
        Ok(Announced::Far(Box::new(deal)))
    }

    /// Moves the data, into an output that is long enough for the table.
    #[inline(always)]
    fn complete(
        &mut self,
        collective: &Collective,
        announced: Announced,
        stream: &Stream,
    ) -> Result<()> {
        if !matches!(announced, Announced::Near { carried } if carried == Some(self.seat.round())) {
            return self.fetch(&Collective { ..*collective }, announced, stream);
        }
        let plan = collective.pattern(self.seat.size()).with(Blocks::Table(&self.table));
        let (inputs, outputs) = (&[collective.input], &[collective.output]);
        let task = Task { inputs, outputs, ..collective.task_of(plan) };
        let input_of = |seat: &Seat, sender| Notice::of(seat, sender).input().unwrap_or_default();
        // SAFETY: each sender's input follows its counts, and no round has passed since.
        unsafe { self.host.deliver(&mut self.seat, &task, input_of)? };
        end_small_round(
            &mut self.seat,
            (collective.input.len * collective.element.size).min(SMALL_BYTES),
        );
        Ok(())
    }

    /// As `complete`, if the first round has not left the inputs at hand.
    #[inline(never)]
    fn fetch(
        &mut self,
        collective: &Collective,
        announced: Announced,
        stream: &Stream,
    ) -> Result<()> {
        let (pattern, memory) = (collective.pattern(self.size()), collective.memory());
        if let Announced::Far(deal) = announced {
            return self.complete_across(&deal, &collective.task_of(pattern), memory, stream);
        }
        let table = std::mem::take(&mut self.table);
        let task = collective.task_of(pattern.with(Blocks::Table(&table)));
        let outcome = self.execute(&[task], memory, stream);
        self.table = table;
        outcome
    }
}

/// Checks that the counts fit this rank's input and output. Returns how many elements it sends.
#[inline(always)]
fn check_counts(collective: &Collective, pattern: &Plan, rank: usize) -> Result<usize> {
    let both = collective.send_counts.is_some() && collective.receive_counts.is_some()
        || collective.operation == Operation::Migrate;
    let named = |name| if both { name } else { "counts" };
    let Collective { input, output, send_counts, receive_counts, .. } = *collective;
    if let Some(counts) = receive_counts.filter(|_| pattern.receives(rank)) {
        add_up((named("receive_counts"), counts), ("output", output.len), pattern.ranks)?;
    }
    match send_counts {
        _ if !pattern.sends(rank) => Ok(0),
        Some(counts) => add_up((named("send_counts"), counts), ("input", input.len), pattern.ranks),
        None => Ok(input.len),
    }
}

/// Fails unless there is a count for each rank, and their `holder` is long enough.
#[inline(always)]
fn add_up(
    (name, counts): (&'static str, &[usize]),
    (holder, len): (&str, usize),
    ranks: usize,
) -> Result<usize> {
    #[cold]
    fn problem(counts: &[usize], holder: &str, len: usize, ranks: usize) -> String {
        if counts.len() != ranks {
            return format!("has {} entries, but the group has {ranks} ranks", counts.len());
        }
        let total: u128 = counts.iter().map(|&count| count as u128).sum();
        format!("adds up to {total}, but `{holder}` has {len} elements")
    }
    match counts.iter().try_fold(len, |left, &count| left.checked_sub(count)) {
        Some(left) if counts.len() == ranks => Ok(len - left),
        _ => Err(Error::invalid(name, problem(counts, holder, len, ranks))),
    }
}
