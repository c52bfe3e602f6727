//! Forming worlds whose hosts a network joins.

use std::cell::Cell;
use std::marker::PhantomData;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::membership::{
    Abroad, Generation, Job, MAX_RANKS, MAX_WORLD_RANKS, Process, check_version, version,
};
use crate::net::{Network, Wire};
use crate::plan::Roster;
use crate::settings::Settings;
use crate::sync::Seat;
use crate::world::{check_rank_count, greet, run_threads, seats_of};
use crate::{Error, Group, Result};

/// The processes that a [`Network`] joins, on any number of hosts. `rankwire-mpi` makes one.
///
/// Dropping it is collective: it delivers what has been sent, waits for the other processes to drop
/// theirs, and closes the network. After a panic, or once a process is known to have died, it does
/// not wait. Groups that outlive it can no longer reach other hosts.
pub struct Cluster {
    wire: Arc<Wire>,
    worlds: Cell<u32>,
    /// That of its last world.
    lost_after: Cell<Option<Duration>>,
    generation: Generation,
    /// Some networks must be closed by the thread that opened them.
    stays: PhantomData<*const ()>,
}

/// What each process tells all others when they form a world.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    /// The same where processes can reach each other's abstract sockets.
    host: [u64; 4],
    /// That of a host's first process is the key of its job.
    secret: [u64; 2],
    version: [u8; 16],
    ranks: u32,
    is_undriven: u32,
}

/// The kernel's boot, the network namespace and the user, and the pretend host if there are any.
pub(crate) fn identify_host(settings: &Settings, process: usize) -> Result<[u64; 4]> {
    let pretend = settings.hosts.iter().cycle().nth(process).copied().unwrap_or(0);
    let action = "find out which host this is";
    let boot =
        std::fs::read_to_string("/proc/sys/kernel/random/boot_id").map_err(Error::os(action))?;
    let boot =
        u128::from_str_radix(&boot.trim().replace('-', ""), 16).map_err(Error::os(action))?;
    let namespace = std::fs::metadata("/proc/self/ns/net").map_err(Error::os(action))?.ino();
    let user = u64::from(rustix::process::geteuid().as_raw());
    Ok([boot as u64, (boot >> 64) as u64, namespace << 32 | user, pretend as u64])
}

impl Cluster {
    /// Takes over `network`, on the thread that may call it.
    pub fn new(network: impl Network + 'static) -> Self {
        Self {
            wire: Arc::new(Wire::new(Box::new(network))),
            worlds: Cell::new(0),
            lost_after: Cell::new(None),
            generation: Generation::current(),
            stays: PhantomData,
        }
    }

    /// How many processes it has.
    pub fn processes(&self) -> usize {
        self.wire.processes
    }

    /// As [`join`](crate::join). Each process's rank is its number in the network.
    pub fn join(&self) -> Result<Group> {
        greet(self.take_seats(1)?.remove(0))
    }

    /// As [`threads`](crate::threads).
    pub fn threads<R: Send>(
        &self,
        count: usize,
        body: impl Fn(&mut Group) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        run_threads(self.take_seats(count)?, body)
    }

    fn gather<T: Pod>(&self, own: T) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.wire.processes];
        let (own, bytes) = (bytemuck::bytes_of(&own), bytemuck::cast_slice_mut(&mut all));
        self.wire.with_network(|network| network.all_gather(own, bytes)).map(|()| all)
    }

    /// Succeeds in all processes or in none.
    fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        let failed = self.gather(u8::from(outcome.is_err()))?;
        let Some(first) = failed.iter().position(|&failed| failed != 0) else { return outcome };
        let mut text = [0u8; 256];
        let reason = outcome.as_ref().err().map(Error::to_string).unwrap_or_default();
        text.iter_mut().zip(reason.bytes()).for_each(|(to, byte)| *to = byte);
        let text = self.gather(text)?[first];
        let reason = String::from_utf8_lossy(&text).trim_end_matches('\0').to_owned();
        outcome.and(Err(Error::Join(format!("process {first} failed: {reason}"))))
    }

    fn card(&self, count: usize) -> Result<(Card, Settings)> {
        check_rank_count("count", count)?;
        let settings = Settings::from_environment()?;
        settings.check_gdr(|| self.wire.with_network(|network| Ok(network.takes_gpu_memory())))?;
        let card = Card {
            host: identify_host(&settings, self.wire.process)?,
            secret: bytemuck::cast(Job::draw_secret()?),
            version: version(),
            ranks: count as u32,
            is_undriven: self.wire.is_undriven.into(),
        };
        Ok((card, settings))
    }

    fn take_seats(&self, count: usize) -> Result<Vec<Seat>> {
        // Gathering answers no questions, and others may have some about the last world.
        if self.worlds.get() > 0 {
            self.wire.meet_all(self.lost_after.get())?;
        }
        let (own, settings) = self.agree(self.card(count))?;
        self.worlds.update(|worlds| worlds + 1);
        let (cards, world) = (self.gather(own)?, self.worlds.get());
        let mut hosts = rustc_hash::FxHashMap::default();
        let (mut ends, mut host_of) = (Vec::new(), Vec::new());
        for (process, card) in cards.iter().enumerate() {
            check_version(process, card.version)?;
            let (host, ranks) = hosts.entry(card.host).or_insert((process, 0));
            *ranks += card.ranks as usize;
            host_of.extend(std::iter::repeat_n(*host, card.ranks as usize));
            ends.push(host_of.len());
            if *ranks > MAX_RANKS || host_of.len() > MAX_WORLD_RANKS {
                return Err(Error::Join(format!(
                    "it has too many ranks: the limits are {MAX_RANKS} on a host and {MAX_WORLD_RANKS} in all"
                )));
            }
        }
        let near: Vec<_> =
            (0..cards.len()).filter(|&process| cards[process].host == own.host).collect();
        let job = Job {
            key: format!("{:032x}", bytemuck::cast::<_, u128>(cards[near[0]].secret)),
            process: near.partition_point(|&process| process < self.wire.process),
            processes: near.len(),
        };
        let ranks = near
            .iter()
            .map(|&process| ends[process] - cards[process].ranks as usize..ends[process])
            .collect();
        let all_answer = cards.iter().all(|card| card.is_undriven == 0);
        let lost_after = settings.lost_after.filter(|_| all_answer);
        let on_machine = cards
            .iter()
            .filter(|card| card.host[..2] == own.host[..2])
            .map(|card| i64::from(card.ranks));
        // SAFETY: this only reads a number.
        let crowded =
            on_machine.sum::<i64>() > unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
        self.lost_after.set(lost_after);
        let abroad = Abroad { wire: Arc::clone(&self.wire), world, ends, lost_after, crowded };
        let roster = Arc::new(Roster::new(host_of.into_iter().enumerate()));
        let driven = if self.wire.processes > 1 { self.wire.drive() } else { Ok(()) };
        self.agree(driven)?;
        let process = Process::join(settings, job, count, Some((abroad, ranks)));
        // Every desk is open before anyone sends to it.
        self.agree(process.and_then(|process| seats_of(process, Some(roster))))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if self.generation.is_inherited() {
            return std::mem::forget(Arc::clone(&self.wire));
        }
        self.wire.close(self.lost_after.get());
    }
}
