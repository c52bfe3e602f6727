//! Tagged sends and receives.

use std::sync::Mutex;

use pyo3::prelude::*;
use rankwire::Arrival;

use crate::array::{Access, Array};
use crate::call::{Object, OrRaise, exclusive, released};
use crate::group::Group;

#[pyclass(frozen, module = "rankwire")]
pub struct Sending(Mutex<Option<rankwire::Sending>>);

/// With the array, which is looked at only in `wait`.
#[pyclass(frozen, module = "rankwire")]
pub struct Receiving(Mutex<Option<rankwire::Receiving>>, Py<PyAny>);

#[pymethods]
impl Group {
    #[pyo3(signature = (data, to, tag=0))]
    fn send(&self, py: Python<'_>, data: &Object<'_>, to: usize, tag: u32) -> PyResult<()> {
        let data = Array::new("data", data, Access::Read).or_raise(py)?;
        self.shared_on(py, &data, |group| group.send(&data.raw, to, tag, data.stream()))
    }

    #[pyo3(signature = (data, to, tag=0))]
    fn start_send(
        &self,
        py: Python<'_>,
        data: &Object<'_>,
        to: usize,
        tag: u32,
    ) -> PyResult<Sending> {
        let data = Array::new("data", data, Access::Read).or_raise(py)?;
        let sending =
            self.shared_on(py, &data, |group| group.start_send(&data.raw, to, tag, data.stream()))?;
        Ok(Sending(Mutex::new(Some(sending))))
    }

    #[pyo3(signature = (data, source, tag=0))]
    fn receive(&self, py: Python<'_>, data: &Object<'_>, source: usize, tag: u32) -> PyResult<()> {
        let data = Array::new("data", data, Access::Write).or_raise(py)?;
        self.shared_on(py, &data, |group| {
            group.receive(&mut { data.raw }, source, tag, data.stream())
        })?;
        data.write_back(py)
    }

    #[pyo3(signature = (data, source, tag=0))]
    fn start_receive(
        &self,
        py: Python<'_>,
        data: &Object<'_>,
        source: usize,
        tag: u32,
    ) -> PyResult<Receiving> {
        let array = Array::new("data", data, Access::Write).or_raise(py)?;
        let receiving = self.shared_on(py, &array, |group| group.start_receive(source, tag))?;
        Ok(Receiving(Mutex::new(Some(receiving)), data.clone().unbind()))
    }

    #[pyo3(signature = (input, to, output, source, tag=0))]
    fn send_receive(
        &self,
        input: &Object<'_>,
        to: usize,
        output: &Object<'_>,
        source: usize,
        tag: u32,
    ) -> PyResult<()> {
        let py = input.py();
        let input = Array::new("input", input, Access::Read).or_raise(py)?;
        let output = Array::new("output", output, Access::Write).or_raise(py)?;
        self.shared(py, |group| {
            let stream = Array::common_stream([&input, &output])?;
            Self::adopt_gpu(group, stream);
            group.send_receive((&input.raw, to), (&mut { output.raw }, source), tag, stream)
        })?;
        output.write_back(py)
    }

    #[pyo3(signature = (source=None, tag=0))]
    fn probe(&self, py: Python<'_>, source: Option<usize>, tag: u32) -> PyResult<(usize, usize)> {
        self.shared(py, |group| group.probe(source, tag)).map(|Arrival { from, len }| (from, len))
    }

    #[pyo3(signature = (source=None, tag=0))]
    fn try_probe(
        &self,
        py: Python<'_>,
        source: Option<usize>,
        tag: u32,
    ) -> PyResult<Option<(usize, usize)>> {
        Ok(self
            .shared(py, |group| group.try_probe(source, tag))?
            .map(|Arrival { from, len }| (from, len)))
    }
}

impl Group {
    /// As `shared`, for a call on `array`.
    #[inline(always)]
    pub fn shared_on<R>(
        &self,
        py: Python<'_>,
        array: &Array,
        call: impl FnOnce(&rankwire::Group) -> rankwire::Result<R>,
    ) -> PyResult<R> {
        self.shared(py, |group| {
            Self::adopt_gpu(group, array.stream());
            call(group)
        })
    }
}

#[pymethods]
impl Sending {
    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        released(py, || {
            exclusive("sending", &self.0)?.as_ref().map_or(Ok(true), rankwire::Sending::test)
        })
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || {
            exclusive("sending", &self.0)?.take().map_or(Ok(()), rankwire::Sending::wait)
        })
    }
}

#[pymethods]
impl Receiving {
    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        released(py, || {
            exclusive("receiving", &self.0)?.as_ref().map_or(Ok(true), rankwire::Receiving::test)
        })
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let mut receiving = exclusive("receiving", &self.0).or_raise(py)?;
        if receiving.is_none() {
            return Ok(());
        }
        let data = Array::new("data", self.1.bind(py), Access::Write).or_raise(py)?;
        released(py, || {
            receiving.take().expect("it is there").wait(&mut { data.raw }, data.stream())
        })?;
        data.write_back(py)
    }
}
