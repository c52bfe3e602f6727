//! Signals between ranks.

use std::sync::Mutex;

use pyo3::prelude::*;
use rankwire::Result;

use crate::call::{Object, OrRaise, convert, exclusive, released};
use crate::group::Group;
use crate::stream::Named;

#[pyclass(frozen, module = "rankwire")]
pub struct Signals(Mutex<rankwire::Signals>);

#[pymethods]
impl Group {
    fn signals(&self, py: Python<'_>, slots: &Object<'_>) -> PyResult<Signals> {
        let slots = self.or_refuse(py, convert("slots", slots))?;
        self.with(py, |group| group.signals(slots)).map(|signals| Signals(signals.into()))
    }
}

impl Signals {
    fn on<R>(
        &self,
        py: Python<'_>,
        stream: Option<&Object<'_>>,
        call: impl FnOnce(&mut rankwire::Signals, &rankwire::Stream) -> Result<R>,
    ) -> PyResult<R> {
        let stream = Named::new(stream).or_raise(py)?;
        released(py, || call(&mut *exclusive("signals", &self.0)?, stream.get()))
    }
}

#[pymethods]
impl Signals {
    #[pyo3(signature = (to, slot, value, stream=None))]
    fn signal(
        &self,
        py: Python<'_>,
        to: usize,
        slot: usize,
        value: u64,
        stream: Option<&Object<'_>>,
    ) -> PyResult<()> {
        self.on(py, stream, |signals, stream| signals.signal(to, slot, value, stream))
    }

    #[pyo3(signature = (source, slot, value, stream=None))]
    fn wait(
        &self,
        py: Python<'_>,
        source: usize,
        slot: usize,
        value: u64,
        stream: Option<&Object<'_>>,
    ) -> PyResult<()> {
        self.on(py, stream, |signals, stream| signals.wait(source, slot, value, stream))
    }

    fn value(&self, py: Python<'_>, source: usize, slot: usize) -> PyResult<u64> {
        self.on(py, None, |signals, _| signals.value(source, slot))
    }

    fn for_kernel<'py>(&self, py: Python<'py>, stream: &Object<'py>) -> PyResult<Object<'py>> {
        let handle = self.on(py, Some(stream), rankwire::Signals::for_kernel)?;
        let bytes = pyo3::types::PyBytes::new(py, bytemuck::bytes_of(&handle));
        crate::call::helper(py, pyo3::intern!(py, "as_struct"), (bytes,))
    }
}
