//! A `Network` whose bytes a Python object, the *carrier*, moves.
//!
//! The library calls a network with its locks held, so transfers must not need the GIL. They are
//! queued here, and the carrier's own threads take them and say when they are over.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, mpsc};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rankwire::{Error, Network, Result, Threading, Transfer};

struct Order {
    number: u64,
    sends: bool,
    /// None for any process.
    peer: Option<usize>,
    tag: u16,
    address: usize,
    bytes: usize,
}

/// By number: the transfers that are over, each with its error if it had one.
type Finished = Arc<Mutex<HashMap<u64, Option<String>>>>;

#[pyclass(frozen, module = "rankwire._native")]
pub struct Transfers {
    /// Until the network has it.
    sender: Mutex<Option<mpsc::Sender<Order>>>,
    orders: Mutex<mpsc::Receiver<Order>>,
    finished: Finished,
}

type Taken = (u64, bool, Option<usize>, u16, usize, usize);

#[pymethods]
impl Transfers {
    #[new]
    fn new() -> Self {
        let (sender, orders) = mpsc::channel();
        Self {
            sender: Mutex::new(Some(sender)),
            orders: Mutex::new(orders),
            finished: Arc::default(),
        }
    }

    fn take(&self, py: Python<'_>) -> Option<Taken> {
        let Order { number, sends, peer, tag, address, bytes } =
            py.detach(|| self.orders.lock().unwrap().recv().ok())?;
        Some((number, sends, peer, tag, address, bytes))
    }

    fn finish(&self, number: u64, error: Option<String>) {
        self.finished.lock().unwrap().insert(number, error);
    }
}

pub struct Foreign {
    carrier: Py<PyAny>,
    /// None once it has been closed.
    orders: Option<mpsc::Sender<Order>>,
    finished: Finished,
    started: u64,
    process: usize,
    processes: usize,
}

fn failed(error: impl ToString) -> Error {
    Error::Network(error.to_string())
}

impl Foreign {
    pub fn new(
        carrier: Py<PyAny>,
        transfers: &Transfers,
        process: usize,
        processes: usize,
    ) -> Self {
        let (orders, finished) =
            (transfers.sender.lock().unwrap().take(), Arc::clone(&transfers.finished));
        Self { carrier, orders, finished, started: 0, process, processes }
    }

    fn start(
        &mut self,
        sends: bool,
        peer: Option<usize>,
        tag: u16,
        address: usize,
        bytes: usize,
    ) -> Result<Transfer> {
        self.started += 1;
        let order = Order { number: self.started, sends, peer, tag, address, bytes };
        let orders = self.orders.as_ref().ok_or_else(|| failed("it has been closed"))?;
        orders.send(order).map(|()| Transfer(self.started)).map_err(failed)
    }

    /// The carrier ends the receive that is under way, if there is one.
    fn shut(&mut self, is_receiving: bool) -> Result<()> {
        if self.orders.take().is_none() {
            return Ok(());
        }
        Python::attach(|py| {
            self.carrier.call_method1(py, "close", (is_receiving,)).map(drop).map_err(failed)
        })
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        if self.orders.take().is_some() {
            Python::try_attach(|py| drop(self.carrier.call_method0(py, "abandon")));
        }
    }
}

// SAFETY: the carrier touches only a transfer's own memory, and says that it is over afterwards.
unsafe impl Network for Foreign {
    fn process(&self) -> usize {
        self.process
    }

    fn processes(&self) -> usize {
        self.processes
    }

    fn threading(&self) -> Threading {
        Threading::Multiple
    }

    fn takes_gpu_memory(&self) -> bool {
        false
    }

    /// The carrier needs the GIL, which a framework may hold while it waits for a stream.
    fn streams_may_wait(&self) -> bool {
        false
    }

    fn eager_bytes(&self) -> Option<usize> {
        None
    }

    fn all_gather(&mut self, own: &[u8], all: &mut [u8]) -> Result<()> {
        let gather = |py: Python| {
            let gathered = self.carrier.call_method1(py, "all_gather", (PyBytes::new(py, own),))?;
            all.copy_from_slice(gathered.extract(py)?);
            PyResult::Ok(())
        };
        Python::attach(gather).map_err(failed)
    }

    unsafe fn send(
        &mut self,
        to: usize,
        tag: u16,
        data: *const u8,
        bytes: usize,
    ) -> Result<Transfer> {
        self.start(true, Some(to), tag, data as usize, bytes)
    }

    unsafe fn receive(
        &mut self,
        from: usize,
        tag: u16,
        data: *mut u8,
        bytes: usize,
    ) -> Result<Transfer> {
        self.start(false, Some(from), tag, data as usize, bytes)
    }

    unsafe fn receive_any(&mut self, data: *mut u8, bytes: usize) -> Result<Option<Transfer>> {
        self.start(false, None, 0, data as usize, bytes).map(Some)
    }

    unsafe fn test(&mut self, Transfer(number): Transfer) -> Result<bool> {
        match self.finished.lock().unwrap().remove(&number) {
            Some(Some(error)) => Err(failed(error)),
            over => Ok(over.is_some()),
        }
    }

    /// Only the last receive of all is ever cancelled, as the cluster closes.
    unsafe fn cancel(&mut self, _: Transfer) -> Result<()> {
        self.shut(true)
    }

    fn close(&mut self) {
        // Nothing is left to tell of an error.
        let _ = self.shut(false);
    }

    fn abort(&mut self) -> ! {
        std::process::abort()
    }
}
