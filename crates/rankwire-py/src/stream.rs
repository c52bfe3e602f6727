//! The frameworks' streams, and graphs that are captured on them.

use std::sync::Mutex;

use pyo3::intern;
use pyo3::prelude::*;
use rankwire::{Gpu, Result};

use crate::call::{Object, OrRaise, about, blame, exclusive, helper, invalid};
use crate::group::Group;

#[pyclass(frozen, module = "rankwire._native")]
pub struct Stream {
    pub stream: rankwire::Stream,
    /// Dropped second.
    _owner: Py<PyAny>,
}

#[pymethods]
impl Stream {
    #[new]
    fn new(py: Python<'_>, gpu: usize, handle: usize, owner: Py<PyAny>) -> PyResult<Self> {
        // SAFETY: only `_frameworks` makes these, from a stream that `owner` keeps.
        let stream =
            Gpu::get(gpu).and_then(|gpu| unsafe { rankwire::Stream::from_raw(gpu, handle as _) });
        Ok(Self { stream: stream.or_raise(py)?, _owner: owner })
    }
}

/// A framework's stream that the user has named, or none.
pub struct Named(Option<Py<Stream>>);

impl Named {
    pub fn new(stream: Option<&Object<'_>>) -> Result<Self> {
        let wrap = |stream: &Object| {
            let py = stream.py();
            let wrapped = helper(py, intern!(py, "wrap_stream"), (stream,));
            wrapped.and_then(|wrapped| Ok(wrapped.extract()?)).map_err(about(py, "stream"))
        };
        stream.map(wrap).transpose().map(Self)
    }

    pub fn get(&self) -> &rankwire::Stream {
        self.0.as_ref().map_or(rankwire::Stream::NONE, |stream| &stream.get().stream)
    }
}

#[pyclass(frozen, module = "rankwire")]
pub struct Graph {
    graph: Mutex<rankwire::Graph>,
    group: Py<Group>,
    stream: Named,
    /// Its closure holds the arrays that the graph uses.
    _step: Py<PyAny>,
}

#[pymethods]
impl Group {
    fn capture(slf: &Bound<'_, Self>, stream: &Object<'_>, step: Py<PyAny>) -> PyResult<Graph> {
        let (py, named, owner) = (slf.py(), Named::new(Some(stream)), stream.clone().unbind());
        let stream = slf.get().or_refuse(py, named)?;
        let graph = slf.get().lending(py, |group, lend| {
            Group::adopt_gpu(group, stream.get());
            group.capture(stream.get(), |group| {
                let run = |py: Python| helper(py, intern!(py, "run_on"), (&owner, &step)).map(drop);
                lend(group, &mut || {
                    Python::attach(run).map_err(|error| {
                        let failure = invalid("step", format_args!("raised {error}"));
                        blame(error);
                        failure
                    })
                })
            })
        })?;
        Ok(Graph { graph: Mutex::new(graph), group: slf.clone().unbind(), stream, _step: step })
    }
}

#[pymethods]
impl Graph {
    #[pyo3(signature = (stream=None))]
    fn launch(&self, py: Python<'_>, stream: Option<&Object<'_>>) -> PyResult<()> {
        let (group, ready) =
            (self.group.get(), || Ok((Named::new(stream)?, exclusive("graph", &self.graph)?)));
        let (named, mut graph) = group.or_refuse(py, ready())?;
        let stream = if stream.is_some() { &named } else { &self.stream };
        group.with(py, |group| graph.launch(group, stream.get()))
    }
}
