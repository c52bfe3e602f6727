//! Connects every process of a job to every other.
//!
//! Each process listens at an abstract address and calls those numbered below it. Both ends send a
//! greeting with the job's key; a connection that never sends the right one is never waited for.
//! No process is a hub, so any of them can leave without blinding the others.

use std::sync::Mutex;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use super::link::{Inbox, Label, Link};
use super::socket::Socket;
use super::{Job, Patience, supervisor};
use crate::settings::Settings;
use crate::{Departure, Error, Result};

/// Connections that have not greeted yet are dropped, oldest first, beyond this many spare ones.
const STRAYS: usize = 32;

/// The job's key follows it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Greeting {
    version: [u8; 16],
    process: u32,
    processes: u32,
    ranks: u32,
}

pub(super) struct Mesh {
    /// By process; none for this one.
    pub links: Vec<Option<Link>>,
    /// How many ranks each process brings.
    pub ranks: Vec<usize>,
    pub inbox: Inbox,
}

struct Rendezvous<'a> {
    job: &'a Job,
    first_ranks: Option<Vec<usize>>,
    greeting: Greeting,
    mesh: Mesh,
    /// Connections whose greeting is awaited, with the process that was called, if this one called.
    ungreeted: Vec<(Socket, Option<usize>)>,
}

pub(crate) fn version() -> [u8; 16] {
    std::array::from_fn(|index| *env!("CARGO_PKG_VERSION").as_bytes().get(index).unwrap_or(&0))
}

pub(crate) fn check_version(process: usize, theirs: [u8; 16]) -> Result<()> {
    let problem = || Error::Join(format!("process {process} uses another version of rankwire"));
    if theirs == version() { Ok(()) } else { Err(problem()) }
}

/// Returns once all are connected and process 0, unless it is this one, has sent [`Label::WORLD`].
/// In a cluster, the `first_ranks` of the processes are known.
pub(super) fn connect_all(
    job: &Job,
    ranks: usize,
    first_ranks: Option<Vec<usize>>,
    settings: &Settings,
) -> Result<Mesh> {
    let (process, processes) = (job.process as u32, job.processes as u32);
    let greeting = Greeting { version: version(), process, processes, ranks: ranks as u32 };
    let links = (0..job.processes).map(|_| None).collect();
    let mesh = Mesh { links, ranks: vec![ranks; job.processes], inbox: Inbox::default() };
    let mut rendezvous = Rendezvous { job, first_ranks, greeting, mesh, ungreeted: Vec::new() };
    if job.processes > 1 {
        rendezvous.run(settings)?;
    }
    Ok(rendezvous.mesh)
}

impl Rendezvous<'_> {
    fn run(&mut self, settings: &Settings) -> Result<()> {
        // A program can form one world after another. In a cluster, each has a key of its own.
        static KEYS: Mutex<Vec<String>> = Mutex::new(Vec::new());
        let (job, mut keys) = (self.job, KEYS.lock().unwrap());
        let world = keys.iter().filter(|&key| *key == job.key).count();
        keys.extend(self.first_ranks.is_none().then(|| job.key.clone()));
        drop(keys);
        let address = |process: usize| job.address(format_args!("{world}/{process}"));
        let listener = Socket::listen(&address(job.process))?;
        // A cluster's processes are all here, so one that stays away has failed.
        let timeout =
            settings.timeout.or(settings.lost_after.filter(|_| self.first_ranks.is_some()));
        let mut patience = Patience::new(timeout, settings.report_after);
        loop {
            for process in self.missing().into_iter().filter(|&process| process < job.process) {
                if self.ungreeted.iter().all(|(_, called)| *called != Some(process))
                    && let Some(socket) = Socket::connect(&address(process))?
                {
                    self.greet(&socket);
                    self.ungreeted.push((socket, Some(process)));
                }
            }
            while self.ungreeted.len() <= job.processes + STRAYS
                && let Some(socket) = listener.accept()?
            {
                self.ungreeted.push((socket, None));
            }
            self.read_greetings()?;
            self.check_alive()?;
            let missing = self.missing();
            if missing.is_empty() && (job.process == 0 || self.mesh.inbox.has(Label::WORLD)) {
                return Ok(());
            }
            let rank = self.first_rank(job.process);
            let waiting = || {
                let awaited = if missing.is_empty() { &[0][..] } else { &missing };
                let ranks = awaited.iter().map(|&process| self.first_rank(process));
                format!("in join() for {}", Patience::name_ranks(ranks))
            };
            patience.check(rank, waiting)?;
            // Nothing announces a new listener, so look again after a growing pause.
            let pause = patience.waited() / 8;
            self.sleep(
                &listener,
                pause.clamp(Duration::from_micros(500), Duration::from_millis(100)),
            );
        }
    }

    fn missing(&self) -> Vec<usize> {
        let others = (0..self.job.processes).filter(|&process| process != self.job.process);
        others.filter(|&process| self.mesh.links[process].is_none()).collect()
    }

    /// Takes a process that has not greeted to bring as many ranks as this one.
    fn first_rank(&self, process: usize) -> usize {
        let counted = || self.mesh.ranks[..process].iter().sum();
        self.first_ranks.as_ref().map_or_else(counted, |first_ranks| first_ranks[process])
    }

    fn greet(&self, socket: &Socket) {
        let message = [bytemuck::bytes_of(&self.greeting), self.job.key.as_bytes()].concat();
        // If the peer has ended, reading from the socket will say so.
        let _ = net::send(socket, &message, SendFlags::NOSIGNAL);
    }

    fn read_greetings(&mut self) -> Result<()> {
        let mut message = vec![0; size_of::<Greeting>() + self.job.key.len() + 1];
        for (socket, called) in std::mem::take(&mut self.ungreeted) {
            let received = match net::recv(&socket, &mut message[..], RecvFlags::empty()) {
                Err(Errno::AGAIN | Errno::INTR) => {
                    self.ungreeted.push((socket, called));
                    continue;
                }
                Err(_) => 0,
                Ok((bytes, _)) => bytes,
            };
            let parts = message[..received].split_at_checked(size_of::<Greeting>());
            if let Some((greeting, _)) = parts.filter(|(_, key)| *key == self.job.key.as_bytes()) {
                if called.is_none() {
                    self.greet(&socket);
                }
                self.admit(socket, bytemuck::pod_read_unaligned(greeting))?;
            }
        }
        if self.ungreeted.len() > self.job.processes + STRAYS
            && let Some(oldest) = self.ungreeted.iter().position(|(_, called)| called.is_none())
        {
            self.ungreeted.remove(oldest);
        }
        Ok(())
    }

    fn admit(&mut self, socket: Socket, greeting: Greeting) -> Result<()> {
        let process = greeting.process as usize;
        check_version(process, greeting.version)?;
        let problem = if greeting.processes != self.greeting.processes {
            let (theirs, ours) = (greeting.processes, self.greeting.processes);
            format!("process {process} expects {theirs} processes, and this one expects {ours}")
        } else if !self.missing().contains(&process) {
            format!("two processes claim to be process {process}")
        } else {
            self.mesh.links[process] = Some(Link::new(socket));
            self.mesh.ranks[process] = greeting.ranks as usize;
            return Ok(());
        };
        Err(Error::Join(problem))
    }

    fn check_alive(&mut self) -> Result<()> {
        let mut ended = Vec::new();
        for (process, link) in self.mesh.links.iter_mut().enumerate() {
            if let Some(link) = link {
                link.drain(&mut self.mesh.inbox);
                ended.extend(link.ended.map(|how| (process, how)));
            } else if process != self.job.process && supervisor::has_ended(self.job, process)? {
                ended.push((process, Departure::NeverJoined));
            }
        }
        ended.extend(self.mesh.inbox.obituary);
        // One that left in good order was probably giving up on another.
        let Some((process, how)) = ended.into_iter().min_by_key(|(_, how)| *how == Departure::Left)
        else {
            return Ok(());
        };
        // One that was called may have admitted this process already.
        let called = self.ungreeted.iter().filter_map(|(socket, called)| called.and(Some(socket)));
        let linked = self.mesh.links.iter().flatten().map(|link| &*link.socket);
        for socket in linked.chain(called).filter(|_| how != Departure::Left) {
            Link::send_obituary(socket, process, how);
        }
        supervisor::blame(self.job, process);
        Err(Error::Gone { rank: self.first_rank(process), how })
    }

    fn sleep(&self, listener: &Socket, longest: Duration) {
        let linked = self.mesh.links.iter().flatten().map(|link| &*link.socket);
        let sockets =
            self.ungreeted.iter().map(|(socket, _)| socket).chain(linked).chain([listener]);
        let mut watched: Vec<_> =
            sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
        // Being woken early, by a signal too, is harmless.
        let _ = poll(&mut watched, Timespec::try_from(longest).ok().as_ref());
    }
}
