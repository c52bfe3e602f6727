//! Planning a halo from the global ids that ranks own and need.
//!
//! No rank knows who owns what, so each id has a *clerk*, chosen by its hash. Owners and needers tell
//! the clerk, who introduces them to each other.

use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHashMap;

use super::{Halo, Plan, is_needed};
use crate::call::{Call, Operation, Subject};
use crate::data::Sealed;
use crate::grid::foreign_group;
use crate::member::Member;
use crate::plan::exchange::{Link, Pattern, Sums};
use crate::plan::layout::{Axis, Layout};
use crate::{Collective, Error, Group, Result};

/// Indices, and places in a list of them, have 32 bits.
const MOST_ELEMENTS: usize = 1 << 29;

/// To a clerk: an element of the sender's arrays, which is a ghost if it `needs` the id.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    id: u64,
    index: u32,
    needs: u32,
}

/// From a clerk, to both ranks. Sorted, they are in the order of the links and of their elements.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
struct Introduction {
    needer: u16,
    owner: u16,
    ghost: u32,
    source: u32,
}

impl Group {
    /// Plans a halo for arrays that hold the elements with the ids in `owned`, and then a ghost for
    /// each id in `needed`. Collective.
    ///
    /// Each id that is needed must be owned once. An id can be needed several times, and by its own
    /// rank, as for periodic images.
    pub fn indexed_halo(&mut self, owned: &[u64], needed: &[u64]) -> Result<Halo> {
        let token = self.token;
        let mut member = self.member()?;
        let plan = member
            .as_mut()
            .map(|member| member.introduce(Call::new(Operation::PlanHalo), Ok([owned, needed])));
        let outside = || Plan { shape: vec![owned.len() + needed.len()], ..Plan::default() };
        Ok(Halo::new(token, member, plan.transpose()?.unwrap_or_else(outside)))
    }
}

impl Halo {
    /// Plans it again, as [`Group::indexed_halo`] does, but keeps the memory that it has. If that
    /// fails, it stays as it was. Graphs that have captured it go on with the old plan.
    ///
    /// The first exchange on a GPU after a halo has been planned or rebuilt waits for its stream.
    pub fn rebuild(&mut self, group: &mut Group, owned: &[u64], needed: &[u64]) -> Result<()> {
        let ids = match () {
            () if group.token != self.group => Err(foreign_group()),
            () if self.started.is_some() => {
                Err(Error::invalid("halo", "has been started and not finished"))
            }
            () => Ok([owned, needed]),
        };
        if let Some(member) = group.member()? {
            self.plan = member
                .introduce(Call::new(Operation::PlanHalo).about(Subject::Halo, self.number), ids)?;
            self.on_gpu.list_has_changed();
        }
        Ok(())
    }
}

/// The items in the order of the ranks that they are for, and how many each gets.
fn deal<T: Pod>(
    ranks: usize,
    items: impl Iterator<Item = (usize, T)> + Clone,
) -> (Vec<T>, Vec<usize>) {
    let mut counts = vec![0; ranks];
    items.clone().for_each(|(rank, _)| counts[rank] += 1);
    let mut next: Vec<_> = (0..ranks).map(|rank| counts[..rank].iter().sum::<usize>()).collect();
    let mut dealt = vec![T::zeroed(); counts.iter().sum()];
    for (rank, item) in items {
        dealt[next[rank]] = item;
        next[rank] += 1;
    }
    (dealt, counts)
}

impl Member {
    /// An all-to-all in which receivers learn the counts.
    fn hand_out<T: Pod>(
        &mut self,
        call: Call,
        dealt: Result<(Vec<T>, Vec<usize>)>,
    ) -> Result<(Vec<T>, Vec<usize>)> {
        let collective = dealt
            .as_ref()
            .map_err(Error::clone)
            .map(|(items, counts)| Collective::dealing::<T>(items.region(), counts));
        self.exchange_items(call, collective)
    }

    fn introduce(&mut self, call: Call, ids: Result<[&[u64]; 2]>) -> Result<Plan> {
        let (rank, ranks) = (self.seat.rank(), self.seat.size());
        let ids = ids.and_then(|[owned, needed]| match owned.len() + needed.len() {
            ..=MOST_ELEMENTS => Ok([owned, needed]),
            count => Err(Error::invalid(
                "owned",
                format_args!("and `needed` have {count} ids, and the limit is {MOST_ELEMENTS}"),
            )),
        });
        let entries = ids.clone().map(|[owned, needed]| {
            let clerk = |id: u64| {
                (((id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) * ranks as u64) >> 32) as usize
            };
            let entry = |(index, &id): (usize, &u64)| {
                (clerk(id), Entry { id, index: index as u32, needs: (index >= owned.len()).into() })
            };
            deal(ranks, owned.iter().chain(needed).enumerate().map(entry))
        });
        let (entries, counts) = self.hand_out(call, entries)?;
        let introductions = self.match_up(&entries, &counts).map(|introductions| {
            let addressees = |&both: &Introduction| {
                [Some(both.needer), (both.owner != both.needer).then_some(both.owner)]
                    .into_iter()
                    .flatten()
                    .map(move |rank| (rank.into(), both))
            };
            deal(ranks, introductions.iter().flat_map(addressees))
        });
        let (mut introductions, _) = self.hand_out(call, introductions)?;
        introductions.sort_unstable();
        let [owned, needed] = ids?.map(<[u64]>::len);
        self.lay_out_lists(call, &introductions, rank, owned, needed)
    }

    /// The clerk's work.
    fn match_up(&self, entries: &[Entry], counts: &[usize]) -> Result<Vec<Introduction>> {
        let senders = counts
            .iter()
            .enumerate()
            .flat_map(|(rank, &count)| std::iter::repeat_n(rank as u16, count));
        let (entries, name) =
            (entries.iter().zip(senders), |rank: u16| self.seat.board().members[usize::from(rank)]);
        // Far fewer ids are needed than owned, so this table stays in the cache.
        let mut owners: FxHashMap<u64, Option<(u16, u32)>> = entries
            .clone()
            .filter(|(entry, _)| entry.needs != 0)
            .map(|(entry, _)| (entry.id, None))
            .collect();
        for (&Entry { id, index, .. }, rank) in
            entries.clone().filter(|(entry, _)| entry.needs == 0)
        {
            if let Some((other, _)) =
                owners.get_mut(&id).and_then(|owner| owner.replace((rank, index)))
            {
                return Err(Error::invalid(
                    "owned",
                    format_args!(
                        "has id {id} both on rank {} and on rank {}",
                        name(other),
                        name(rank)
                    ),
                ));
            }
        }
        let introduce = |(&Entry { id, index, .. }, needer): (&Entry, u16)| match owners[&id] {
            Some((owner, source)) => Ok(Introduction { needer, owner, ghost: index, source }),
            None => Err(Error::invalid(
                "needed",
                format_args!("has id {id} on rank {}, which no rank owns", name(needer)),
            )),
        };
        entries.filter(|(entry, _)| entry.needs != 0).map(introduce).collect()
    }

    /// A rank's list has the sources of its links, then their targets, then the terms and the rows
    /// of its sums.
    fn lay_out_lists(
        &mut self,
        call: Call,
        introductions: &[Introduction],
        rank: usize,
        owned: usize,
        needed: usize,
    ) -> Result<Plan> {
        let ranks = self.seat.size();
        let sent = introductions.iter().filter(|both| usize::from(both.owner) == rank);
        let mut list: Vec<_> = sent.clone().map(|both| both.source).collect();
        let mut by_source: Vec<_> = list.iter().copied().zip(0u32..).collect();
        by_source.sort_unstable();
        let rows = by_source.chunk_by(|one, other| one.0 == other.0);
        list.extend(
            introductions
                .iter()
                .filter(|both| usize::from(both.needer) == rank)
                .map(|both| both.ghost),
        );

        // Every rank tells all how many elements it sends to each, how many it owns and sums, and
        // where the ghosts from each start if they lie end to end, or else 0.
        let mut row = vec![0; ranks];
        sent.for_each(|both| row[usize::from(both.needer)] += 1);
        row.extend([owned, rows.clone().count()]);
        row.resize(2 * ranks + 2, 0);
        for link in introductions
            .chunk_by(|one, other| (one.needer, one.owner) == (other.needer, other.owner))
        {
            let (first, last) = (link[0], link[link.len() - 1]);
            if usize::from(first.needer) == rank
                && (last.ghost - first.ghost) as usize + 1 == link.len()
            {
                row[ranks + 2 + usize::from(first.owner)] = first.ghost as usize;
            }
        }
        let told = match by_source.len() {
            ..=MOST_ELEMENTS => Ok(Collective::telling::<usize>(row.region())),
            count => Err(Error::invalid(
                "needed",
                format_args!(
                    "asks one rank for {count} elements, and the limit is {MOST_ELEMENTS}"
                ),
            )),
        };
        let table: Vec<usize> = self.exchange_items(call, told)?.0;
        let table: Vec<_> = table.chunks(2 * ranks + 2).collect();

        let mut list_ends: Vec<usize> = table.iter().map(|row| row[..ranks].iter().sum()).collect();
        let (sent_totals, mut links) = (list_ends.clone(), Vec::new());
        for (from, row) in table.iter().enumerate() {
            let mut source = 0;
            for (to, &count) in row[..ranks].iter().enumerate().filter(|(_, count)| **count > 0) {
                let target = match table[to][ranks + 2 + from] {
                    0 => Layout::Indexed { list: list_ends[to] },
                    start => Layout::strided(start, [Axis { count, stride: 1 }].into_iter()),
                };
                links.push(Link {
                    from,
                    to,
                    count,
                    source: Layout::Indexed { list: source },
                    target,
                    forced: false,
                    second_way: false,
                });
                (source, list_ends[to]) = (source + count, list_ends[to] + count);
            }
        }
        let mut pattern =
            Pattern::new(ranks, links.into_iter(), |link| is_needed(link, &self.seat));
        let sums = |rank: usize| {
            let [terms, rows] =
                [0, sent_totals[rank]].map(|skip| Layout::Indexed { list: list_ends[rank] + skip });
            Sums { count: table[rank][ranks + 1], terms, rows }
        };
        pattern.sums = (0..ranks).map(sums).collect();

        let own_links = pattern.links.iter().filter(|placed| placed.link.from == rank);
        let staged_at: Vec<_> = own_links
            .flat_map(|placed| placed.sent_at as u32..(placed.sent_at + placed.link.count) as u32)
            .collect();
        list.extend(by_source.iter().map(|&(_, sent)| staged_at[sent as usize]));
        let mut first_term = 0;
        for terms in rows {
            list.extend([terms[0].0, first_term]);
            first_term += terms.len() as u32;
        }
        list.extend([0, first_term]);
        let longest_list = (0..ranks)
            .map(|rank| list_ends[rank] + sent_totals[rank] + 2 * table[rank][ranks + 1] + 2)
            .max()
            .unwrap_or(0);
        let first_ghosts = table.iter().map(|row| row[ranks]).collect();
        Ok(Plan {
            pattern,
            shape: vec![owned + needed],
            list,
            longest_list,
            first_ghosts,
            ghosts: needed,
        })
    }
}
