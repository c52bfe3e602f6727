//! Persistent channels and hubs. Their spans count an array's elements in C order.

use std::ops::Range;
use std::sync::Mutex;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PySlice;
use rankwire::bindings::{Erased, RawArray, called_from};
use rankwire::{Result, Span};

use crate::array::{Access, Array};
use crate::call::{Object, OrRaise, about, convert, exclusive, helper, invalid, released};
use crate::group::Group;

#[pyclass(frozen, module = "rankwire")]
pub struct Strided(Span);

#[pymethods]
impl Strided {
    #[new]
    fn new(start: usize, block: usize, count: usize, stride: usize) -> Self {
        Self(Span::strided(start, block, count, stride))
    }
}

/// An array that a channel is declared for, and where that is done.
pub struct Declared {
    pub array: Array,
    site: String,
}

impl Declared {
    pub fn new(data: &Object<'_>, access: Access) -> PyResult<Self> {
        let py = data.py();
        let site = helper(py, intern!(py, "call_site"), ())?.extract()?;
        Ok(Self { array: Array::new("data", data, access).or_raise(py)?, site })
    }

    /// With a slice or a `Strided`. None is the whole array.
    pub fn spanning(
        data: &Object<'_>,
        access: Access,
        span: Option<&Object<'_>>,
    ) -> PyResult<(Self, Span)> {
        let declared = Self::new(data, access)?;
        let read = |span: &Object| match span.cast::<PySlice>() {
            Err(_) => Ok(convert::<Bound<Strided>>("span", span)?.get().0.clone()),
            Ok(slice) => {
                let found = slice
                    .indices(declared.array.len() as isize)
                    .map_err(about(span.py(), "span"))?;
                let step =
                    usize::try_from(found.step).map_err(|_| invalid("span", "runs backwards"))?;
                Ok(Span::strided(found.start as usize, 1, found.slicelength, step))
            }
        };
        let span = span.map_or(Ok((..).into()), read).or_raise(data.py())?;
        Ok((declared, span))
    }

    pub fn declare<R>(&self, declare: impl FnOnce(&RawArray) -> R) -> R {
        called_from(&self.site, || declare(&self.array.raw))
    }
}

#[pyclass(frozen, module = "rankwire")]
pub struct Sender(pub Mutex<rankwire::Sender<Erased>>);

/// Each of these has the array that it has been started on, which is dropped second.
#[pyclass(frozen, module = "rankwire")]
pub struct Receiver(pub Mutex<(rankwire::Receiver<Erased>, Option<Array>)>, Mutex<Vec<Array>>);

#[pyclass(frozen, module = "rankwire")]
pub struct Hub(Mutex<(rankwire::Hub<Erased>, Option<Array>)>);

impl Receiver {
    pub fn new(receiver: rankwire::Receiver<Erased>) -> Self {
        Self(Mutex::new((receiver, None)), Mutex::default())
    }
}

fn ranges(pairs: impl IntoIterator<Item = (usize, usize)>) -> Vec<Range<usize>> {
    pairs.into_iter().map(|(start, end)| start..end).collect()
}

#[pymethods]
impl Group {
    #[pyo3(signature = (to, data, span=None, tag=0))]
    fn sender(
        &self,
        to: usize,
        data: &Object<'_>,
        span: Option<&Object<'_>>,
        tag: u32,
    ) -> PyResult<Sender> {
        let (on, span) = Declared::spanning(data, Access::Read, span)?;
        let sender = self.shared_on(data.py(), &on.array, |group| {
            on.declare(|raw| group.sender(to, tag, raw, span))
        });
        sender.map(|sender| Sender(sender.into()))
    }

    #[pyo3(signature = (source, data, span=None, tag=0))]
    fn receiver(
        &self,
        source: usize,
        data: &Object<'_>,
        span: Option<&Object<'_>>,
        tag: u32,
    ) -> PyResult<Receiver> {
        let (on, span) = Declared::spanning(data, Access::Write, span)?;
        let declare =
            |group: &rankwire::Group| on.declare(|raw| group.receiver(source, tag, raw, span));
        self.shared_on(data.py(), &on.array, declare).map(Receiver::new)
    }

    #[pyo3(signature = (senders, data, tag=0, reply_tag=1))]
    fn hub(
        &self,
        senders: Vec<(usize, usize, usize)>,
        data: &Object<'_>,
        tag: u32,
        reply_tag: u32,
    ) -> PyResult<Hub> {
        let on = Declared::new(data, Access::Write)?;
        let senders =
            Vec::from_iter(senders.into_iter().map(|(rank, start, end)| (rank, start..end)));
        let declare =
            |group: &rankwire::Group| on.declare(|raw| group.hub(&senders, [tag, reply_tag], raw));
        self.shared_on(data.py(), &on.array, declare).map(|hub| Hub(Mutex::new((hub, None))))
    }
}

#[pymethods]
impl Sender {
    #[pyo3(signature = (data, span=None))]
    fn resize(&self, py: Python<'_>, data: &Object<'_>, span: Option<&Object<'_>>) -> PyResult<()> {
        let (on, span) = Declared::spanning(data, Access::Read, span)?;
        released(py, || on.declare(|raw| exclusive("sender", &self.0)?.resize(raw, span)))
    }

    fn start(&self, py: Python<'_>, data: &Object<'_>) -> PyResult<()> {
        let data = Array::new("data", data, Access::Read).or_raise(py)?;
        released(py, || exclusive("sender", &self.0)?.start(&data.raw, data.stream()))
    }

    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        released(py, || exclusive("sender", &self.0)?.test())
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || exclusive("sender", &self.0)?.wait())
    }

    #[getter]
    fn went_straight(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(exclusive("sender", &self.0).or_raise(py)?.went_straight())
    }
}

/// Has `start` start receives into `data`, and keeps that.
fn start_on<T>(
    state: &Mutex<(T, Option<Array>)>,
    data: &Object<'_>,
    start: impl FnOnce(&mut T, &mut RawArray, &rankwire::Stream) -> Result<()>,
) -> PyResult<()> {
    let py = data.py();
    let data = Array::new("data", data, Access::WriteSome).or_raise(py)?;
    let (end, started) = &mut *exclusive("receiver", state).or_raise(py)?;
    released(py, || start(end, &mut { data.raw }, data.stream()))?;
    *started = Some(data);
    Ok(())
}

/// Has `finish` deliver messages. It also says whether those were the last.
fn finish_on<T, R>(
    py: Python<'_>,
    state: &Mutex<(T, Option<Array>)>,
    finish: impl FnOnce(&mut T, &mut RawArray, &rankwire::Stream) -> Result<(R, bool)>,
) -> PyResult<R> {
    let (end, started) = &mut *exclusive("receiver", state).or_raise(py)?;
    let data =
        started.as_mut().ok_or_else(|| invalid("receiver", "has not been started")).or_raise(py)?;
    data.follow_stream(py)?;
    let (result, is_over) = released(py, || finish(end, &mut { data.raw }, data.stream()))?;
    data.write_back(py)?;
    started.take_if(|_| is_over);
    Ok(result)
}

#[pymethods]
impl Receiver {
    #[pyo3(signature = (data, span=None))]
    fn resize(&self, py: Python<'_>, data: &Object<'_>, span: Option<&Object<'_>>) -> PyResult<()> {
        let (on, span) = Declared::spanning(data, Access::Write, span)?;
        released(py, || on.declare(|raw| exclusive("receiver", &self.0)?.0.resize(raw, span)))
    }

    fn register(&self, py: Python<'_>, data: &Object<'_>) -> PyResult<()> {
        let data = Array::new("data", data, Access::Write).or_raise(py)?;
        // SAFETY: the array is kept for as long as this end. The rest is the caller's promise.
        released(py, || unsafe { exclusive("receiver", &self.0)?.0.register(&data.raw) })?;
        self.1.lock().unwrap().push(data);
        Ok(())
    }

    fn start(&self, data: &Object<'_>) -> PyResult<()> {
        start_on(&self.0, data, |receiver, data, stream| receiver.start(data, stream))
    }

    fn test(&self, py: Python<'_>) -> PyResult<bool> {
        released(py, || exclusive("receiver", &self.0)?.0.test())
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        finish_on(py, &self.0, |receiver, data, stream| Ok((receiver.wait(data, stream)?, true)))
    }
}

#[pymethods]
impl Hub {
    fn resize(
        &self,
        py: Python<'_>,
        bounds: Vec<(usize, usize)>,
        data: &Object<'_>,
    ) -> PyResult<()> {
        let on = Declared::new(data, Access::Write)?;
        released(py, || on.declare(|raw| exclusive("hub", &self.0)?.0.resize(&ranges(bounds), raw)))
    }

    fn start(&self, data: &Object<'_>) -> PyResult<()> {
        start_on(&self.0, data, |hub, data, stream| hub.start(data, stream))
    }

    fn next(&self, py: Python<'_>) -> PyResult<Option<(usize, usize, usize)>> {
        finish_on(py, &self.0, |hub, data, stream| {
            let arrived =
                hub.next(data, stream)?.map(|(rank, range)| (rank, range.start, range.end));
            Ok((arrived, arrived.is_none()))
        })
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        finish_on(py, &self.0, |hub, data, stream| Ok((hub.wait(data, stream)?, true)))
    }

    #[pyo3(signature = (data, to=None))]
    fn reply(&self, py: Python<'_>, data: &Object<'_>, to: Option<usize>) -> PyResult<()> {
        let data = Array::new("data", data, Access::Read).or_raise(py)?;
        released(py, || {
            let (hub, _) = &mut *exclusive("hub", &self.0)?;
            match to {
                Some(to) => hub.reply(to, &data.raw, data.stream()),
                None => hub.reply_to_all(&data.raw, data.stream()),
            }
        })
    }
}
