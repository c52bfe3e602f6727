//! This process's part in one world: its links, and the thread that watches them.

use std::any::Any;
use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use sysinfo::{ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System};

use super::link::{Inbox, Link};
use super::{Activities, Generation, Job, Label, Patience, Wait, rendezvous, supervisor};
use crate::net::{Crossings, Wire};
use crate::settings::Settings;
use crate::sync::Turns;
use crate::{Departure, Error, Result};

/// A report says what this many of the awaited ranks are doing.
const EXPLAINED_RANKS: usize = 4;

/// Wants to know when other processes end.
pub(crate) trait Observer: Send + Sync {
    /// May be called more than once for the same world ranks.
    fn ranks_ended(&self, ranks: Range<usize>, how: Departure);
}

/// How a process reaches those on other hosts.
pub(crate) struct Abroad {
    pub wire: Arc<Wire>,
    /// See `Address::world`.
    pub world: u32,
    /// By process of the network: one more than its last world rank.
    pub ends: Vec<usize>,
    /// None unless every process answers while its ranks are busy.
    pub lost_after: Option<Duration>,
    /// This host shares its machine with others, and their ranks together outnumber its cores.
    pub crowded: bool,
}

impl Abroad {
    #[inline]
    pub fn process_of(&self, world_rank: usize) -> usize {
        self.ends.partition_point(|&end| end <= world_rank)
    }
}

pub(crate) struct Process {
    pub abroad: Option<Abroad>,
    pub settings: Settings,
    pub generation: Generation,
    pub activities: Arc<Activities>,
    pub turns: Turns,
    pub crossings: Crossings,
    job: Job,
    shared: Arc<Shared>,
    watcher: Option<JoinHandle<()>>,
    objects: Mutex<HashMap<Label, Weak<dyn Any + Send + Sync>>>,
}

/// What the watcher needs.
struct Shared {
    /// The world ranks of each process.
    ranks: Vec<Range<usize>>,
    stop: OwnedFd,
    state: Mutex<State>,
}

struct State {
    links: Vec<Option<Link>>,
    inbox: Inbox,
    observers: Vec<Weak<dyn Observer>>,
}

impl Process {
    /// Meets the other processes of its host, bringing `ranks` ranks. A cluster gives their world ranks.
    pub fn join(
        settings: Settings,
        job: Job,
        ranks: usize,
        cluster: Option<(Abroad, Vec<Range<usize>>)>,
    ) -> Result<Self> {
        crate::trace::attach()?;
        let (abroad, known) = cluster.unzip();
        let first_ranks =
            known.as_ref().map(|known| known.iter().map(|ranks| ranks.start).collect());
        let mut mesh = rendezvous::connect_all(&job, ranks, first_ranks, &settings)?;
        let mut end = 0;
        let ranks = mesh.ranks.iter().map(|count| {
            end += count;
            end - count..end
        });
        let ranks: Vec<_> = known.unwrap_or_else(|| ranks.collect());
        let near: Box<[_]> = ranks.iter().cloned().flatten().collect();
        crate::world::check_rank_count("count", near.len())?;
        // Process 0 sends this before the world, which joining has waited for.
        let memory = match mesh.inbox.take(Label::ACTIVITIES)? {
            Some(memory) => memory,
            None => Arc::new(Activities::create(near.len())?),
        };
        let activities = Arc::new(Activities::open(memory.as_fd(), near)?);
        let shared = Arc::new(Shared {
            ranks,
            stop: eventfd(0, EventfdFlags::CLOEXEC).map_err(Error::os("make an eventfd"))?,
            state: Mutex::new(State {
                links: mesh.links,
                inbox: mesh.inbox,
                observers: Vec::new(),
            }),
        });
        let watched = Arc::clone(&shared);
        let watcher = (job.processes > 1)
            .then(|| {
                std::thread::Builder::new()
                    .name("rankwire-watch".into())
                    .spawn(move || watched.watch())
            })
            .transpose()
            .map_err(Error::os("start the watcher thread"))?;
        let generation = Generation::current();
        let process = Self {
            abroad,
            settings,
            generation,
            activities,
            job,
            shared,
            watcher,
            turns: Turns::default(),
            crossings: Crossings::default(),
            objects: Mutex::default(),
        };
        if process.job.process == 0 {
            let others = Vec::from_iter(process.shared.ranks[1..].iter().map(|ranks| ranks.start));
            process.send(Label::ACTIVITIES, memory.as_fd(), &others)?;
        }
        Ok(process)
    }

    /// The world ranks on its host.
    pub fn near_ranks(&self) -> Box<[usize]> {
        self.shared.ranks.iter().cloned().flatten().collect()
    }

    /// The network, if this process's waits must keep it going.
    #[inline]
    pub fn undriven_wire(&self) -> Option<&Arc<Wire>> {
        self.abroad.as_ref().map(|abroad| &abroad.wire).filter(|wire| wire.is_undriven)
    }

    pub fn own_ranks(&self) -> Range<usize> {
        self.shared.ranks[self.job.process].clone()
    }

    pub fn process_of(&self, world_rank: usize) -> usize {
        self.shared.ranks.partition_point(|ranks| ranks.end <= world_rank)
    }

    pub fn observe(&self, observer: Weak<dyn Observer>) {
        let mut state = self.shared.state.lock().unwrap();
        state.observers.retain(|observer| observer.strong_count() > 0);
        state.observers.push(observer);
        self.shared.announce_ends(&state);
    }

    /// Sends a descriptor, which each of `world_ranks` must [`take`](Self::take). This waits only
    /// for their watchers, if the kernel holds too many.
    pub fn send(&self, label: Label, descriptor: BorrowedFd, world_ranks: &[usize]) -> Result<()> {
        let mut takers = vec![0; self.job.processes];
        world_ranks.iter().for_each(|&rank| takers[self.process_of(rank)] += 1);
        for (process, takers) in takers.into_iter().enumerate().filter(|(_, takers)| *takers > 0) {
            let mut state = self.shared.state.lock().unwrap();
            let Some(socket) = state.links[process].as_ref().map(|link| Arc::clone(&link.socket))
            else {
                let copy = descriptor.try_clone_to_owned().map_err(Error::os("share memory"))?;
                state.inbox.put(label, takers, Some(copy));
                continue;
            };
            drop(state);
            let mut patience = Patience::new(self.settings.timeout, self.settings.report_after);
            while !Link::try_send(&socket, label, takers, descriptor)? {
                let (rank, peer) = (label.owner as usize, self.shared.ranks[process].start);
                let waiting = || self.explain(Wait::on("to pass shared memory to", [peer]));
                patience.check(rank, waiting)?;
                std::thread::sleep((patience.waited() / 8).min(Duration::from_millis(100)));
            }
        }
        Ok(())
    }

    /// The descriptor that world rank `label.owner` has sent, if it has.
    pub fn take(&self, label: Label) -> Result<Option<Arc<OwnedFd>>> {
        let State { links, inbox, .. } = &mut *self.shared.state.lock().unwrap();
        if let Some(link) = &mut links[self.process_of(label.owner as usize)] {
            link.drain(inbox);
        }
        inbox.take(label)
    }

    /// The object that this process's ranks share under `label`. The first to ask makes it.
    pub fn object<T: Any + Send + Sync>(
        &self,
        label: Label,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let mut objects = self.objects.lock().unwrap();
        objects.retain(|_, object| object.strong_count() > 0);
        if let Some(object) = objects.get(&label).and_then(Weak::upgrade) {
            return Ok(object.downcast().expect("one label names one object"));
        }
        let object = Arc::new(make()?);
        objects.insert(label, Arc::downgrade(&object) as _);
        Ok(object)
    }

    /// The wait, and then what the ranks that it is for are doing.
    pub fn explain(&self, Wait { mut text, ranks, mut heard }: Wait) -> String {
        for &rank in ranks.iter().take(EXPLAINED_RANKS) {
            let doing = match self.activities.of(rank) {
                Some(doing) => Some(self.explain_near(rank, doing)),
                None => heard.take(),
            };
            text.extend(doing.map(|doing| format!(". Rank {rank} {doing}")));
        }
        text
    }

    fn explain_near(&self, world_rank: usize, doing: String) -> String {
        let state = self.shared.state.lock().unwrap();
        let link = state.links[self.process_of(world_rank)].as_ref();
        let Some(pid) = link.map_or(Some(std::process::id()), |link| link.socket.peer_process())
        else {
            return doing;
        };
        let (pids, nothing) =
            ([sysinfo::Pid::from_u32(pid)], ProcessRefreshKind::nothing().without_tasks());
        let status = System::new().ok().and_then(|mut system| {
            system.refresh_processes_specifics(ProcessesToUpdate::Some(&pids), false, nothing);
            Some(system.process(pids[0])?.status())
        });
        let is_stopped = matches!(status, Some(ProcessStatus::Stop | ProcessStatus::Tracing));
        format!("(process {pid}) {}", if is_stopped { "is stopped" } else { &doing })
    }

    /// Tells the launcher if this process is failing because of a rank in another.
    pub fn blame_for(&self, error: &Error) {
        if let Error::Gone { rank, .. } | Error::Failed { rank, .. } = *error
            && !self.own_ranks().contains(&rank)
            && self.abroad.is_none()
        {
            supervisor::blame(&self.job, self.process_of(rank));
        }
    }
}

impl Shared {
    /// Sees links close, and takes descriptors out of the kernel, which holds only so many.
    fn watch(&self) {
        loop {
            let sockets: Vec<_> = {
                let state = &mut *self.state.lock().unwrap();
                state.links.iter_mut().flatten().for_each(|link| link.drain(&mut state.inbox));
                self.announce_ends(state);
                let open = state.links.iter().flatten().filter(|link| link.ended.is_none());
                open.map(|link| Arc::clone(&link.socket)).collect()
            };
            let mut watched = vec![PollFd::new(&self.stop, PollFlags::IN)];
            watched.extend(sockets.iter().map(|socket| PollFd::new(socket, PollFlags::IN)));
            if poll(&mut watched, None).is_ok() && !watched[0].revents().is_empty() {
                return;
            }
        }
    }

    fn announce_ends(&self, state: &State) {
        let ends = state
            .links
            .iter()
            .enumerate()
            .filter_map(|(process, link)| Some((process, link.as_ref()?.ended?)));
        for (process, how) in state.inbox.obituary.into_iter().chain(ends) {
            for observer in state.observers.iter().filter_map(Weak::upgrade) {
                observer.ranks_ended(self.ranks[process].clone(), how);
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let Some(watcher) = self.watcher.take() else { return };
        if self.generation.is_inherited() {
            // The thread exists only in the parent.
            std::mem::forget(watcher);
        } else if rustix::io::write(&self.shared.stop, &1u64.to_ne_bytes()).is_ok() {
            let _ = watcher.join();
        }
    }
}
