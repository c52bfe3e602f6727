//! Non-blocking and planned collectives.

use std::sync::Mutex;
use std::time::Duration;

use pyo3::prelude::*;

use crate::call::{OrRaise, exclusive, released};
use crate::collectives::Collective;
use crate::group::Group;
use crate::operands::Operands;
use crate::stream::Stream;

#[pyclass(frozen, module = "rankwire")]
pub struct Request {
    collective: Py<Collective>,
    group: Py<Group>,
    /// Until it has been waited for, with the stream that it was started on.
    flight: Mutex<Option<Flight>>,
}

type Flight = (rankwire::Request<Operands>, Option<Py<Stream>>);

impl Request {
    fn new(group: &Bound<'_, Group>, collective: Py<Collective>) -> Self {
        Self { collective, group: group.clone().unbind(), flight: Mutex::default() }
    }

    fn operands(&self, py: Python<'_>) -> PyResult<(Operands, Option<Py<Stream>>)> {
        let operands = self.group.get().or_refuse(py, self.collective.get().operands(py))?;
        let stream = operands.arrays().find_map(|array| Some(array.stream.as_ref()?.clone_ref(py)));
        Ok((operands, stream))
    }
}

fn or_none(stream: &Option<Py<Stream>>) -> &rankwire::Stream {
    stream.as_ref().map_or(rankwire::Stream::NONE, |stream| &stream.get().stream)
}

#[pymethods]
impl Group {
    fn start(slf: &Bound<'_, Self>, collective: Py<Collective>) -> PyResult<Request> {
        let request = Request::new(slf, collective);
        request.start(slf.py()).map(|()| request)
    }

    fn plan(slf: &Bound<'_, Self>, collective: Py<Collective>) -> PyResult<Request> {
        let request = Request::new(slf, collective);
        let (operands, stream) = request.operands(slf.py())?;
        let _kept = slf.get().with(slf.py(), |group| {
            Self::adopt_gpu(group, or_none(&stream));
            let (operands, checked) =
                group.plan(operands, |operands| operands.collective().0).into_inner();
            checked.map(|()| operands)
        })?;
        Ok(request)
    }
}

#[pymethods]
impl Request {
    fn start(&self, py: Python<'_>) -> PyResult<()> {
        self.wait(py)?;
        let (mut flight, (operands, stream)) =
            (exclusive("request", &self.flight).or_raise(py)?, self.operands(py)?);
        let request = self.group.get().with(py, |group| {
            Group::adopt_gpu(group, or_none(&stream));
            Ok(group.start(operands, |operands| operands.collective().0, or_none(&stream)))
        })?;
        *flight = Some((request, stream));
        Ok(())
    }

    fn run(&self, py: Python<'_>) -> PyResult<()> {
        self.wait(py)?;
        self.group.get().run_operands(py, &mut self.collective.get().operands(py))
    }

    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        released(py, || {
            Ok(exclusive("request", &self.flight)?.as_mut().is_none_or(|flight| flight.0.test()))
        })
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let mut flight = exclusive("request", &self.flight).or_raise(py)?;
        let finished = released(py, || {
            let Some((request, _)) = &mut *flight else { return Ok(None) };
            let outcome = request.wait().map(drop);
            // An interrupted wait leaves it in flight.
            if outcome.is_err() && !request.test() {
                return outcome.map(|()| None);
            }
            let (operands, _) = flight.take().expect("it is there").0.into_inner();
            outcome.inspect_err(|_| operands.op.pass_blame()).map(|()| Some(operands))
        })?;
        finished.map_or(Ok(()), |operands| operands.write_back(py))
    }
}

impl Drop for Request {
    /// A framework would give the arrays' memory out again while the GPU still works on it.
    fn drop(&mut self) {
        if let Ok(flight) = self.flight.get_mut()
            && let Some((mut request, _stream @ Some(_))) = flight.take()
        {
            std::thread::spawn(move || {
                while !request.test() {
                    std::thread::sleep(Duration::from_millis(1));
                }
            });
        }
    }
}
