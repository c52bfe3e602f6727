//! A thread that frees streams from waits which cannot watch for a fault themselves.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::membership::Generation;
use crate::{Error, Result};

const TICK: Duration = Duration::from_millis(100);

pub(crate) struct Sentry {
    /// Dropping the sender stops the thread.
    running: Option<(Sender<()>, JoinHandle<()>)>,
    generation: Generation,
}

impl Sentry {
    /// Calls `look` now and then, until this is dropped.
    pub fn start(mut look: impl FnMut() + Send + 'static) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let thread = std::thread::Builder::new().name("rankwire-sentry".into()).spawn(move || {
            while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                look();
            }
        });
        let thread = thread.map_err(Error::os("start the sentry thread"))?;
        Ok(Self { running: Some((stop, thread)), generation: Generation::current() })
    }
}

impl Drop for Sentry {
    fn drop(&mut self) {
        let Some((stop, thread)) = self.running.take() else { return };
        if self.generation.is_inherited() {
            // The thread exists only in the parent.
            return std::mem::forget((stop, thread));
        }
        drop(stop);
        let _ = thread.join();
    }
}
