//! A process that kills the ranks' process groups when the launcher ends, however it ends.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process_group};

pub struct Keeper(Child);

impl Keeper {
    pub fn start() -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        // Its own group keeps it clear of signals that are meant for the launcher's.
        command.arg("keeper").stdin(Stdio::piped()).stdout(Stdio::null()).process_group(0);
        command.spawn().map(Self).context("could not start the keeper process")
    }

    pub fn add(&mut self, group: Pid) -> Result<()> {
        Ok(writeln!(self.0.stdin.as_ref().expect("it is piped"), "{group}")?)
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // Waiting closes its input.
        let _ = self.0.wait();
    }
}

/// The keeper's `main`: reads process groups until its input closes.
pub fn keep() -> Result<ExitCode> {
    let groups = std::io::read_to_string(std::io::stdin())?;
    // Group 1 would mean every process.
    for group in groups
        .lines()
        .filter_map(|line| line.parse().ok().filter(|&group| group > 1))
        .filter_map(Pid::from_raw)
    {
        let _ = kill_process_group(group, Signal::KILL);
    }
    Ok(ExitCode::SUCCESS)
}
