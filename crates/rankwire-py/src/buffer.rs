//! Buffers, and the windows through which the frameworks' arrays see them.
//!
//! Each window and each call holds a reference to the library's buffer. Growing needs the only one.

use std::sync::{Arc, Mutex, RwLock};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rankwire::bindings::{Erased, HostArray};
use rankwire::{Data, Gpu, Memory, Result};

use crate::array::{Access, Array, Element};
use crate::call::{Object, OrRaise, about, choose, convert, exclusive, helper, invalid, released};
use crate::group::Group;
use crate::stream::Stream;

type Shared = Arc<rankwire::Buffer<Erased>>;

/// The buffer of each window, with its addresses.
static WINDOWS: RwLock<Vec<(std::ops::Range<usize>, Shared)>> = RwLock::new(Vec::new());

/// The buffer that an array at `address` is a view of.
#[inline]
pub fn holding(address: usize) -> Option<Shared> {
    let windows = WINDOWS.read().unwrap();
    windows.iter().find(|window| window.0.contains(&address)).map(|window| Arc::clone(&window.1))
}

pub fn memory_named(name: &str) -> Result<Memory> {
    choose(
        "memory",
        name,
        &[
            ("host", Memory::Host),
            ("gpu", Memory::Gpu),
            ("cpu", Memory::Host),
            ("cuda", Memory::Gpu),
        ],
    )
}

#[pyclass(frozen, module = "rankwire")]
pub struct Buffer {
    buffer: Mutex<Shared>,
    pub element: Element,
    /// The shape of each of the library's elements: all axes but the first.
    pub row: Vec<usize>,
    gpu: Option<Gpu>,
    #[pyo3(get)]
    dtype: Py<PyAny>,
    /// The framework whose current stream calls use: the one that it was last shown to.
    framework: Mutex<String>,
}

impl Buffer {
    pub fn share(&self) -> Result<Shared> {
        exclusive("buffer", &self.buffer).map(|buffer| Arc::clone(&buffer))
    }

    pub fn current_stream(&self, py: Python<'_>) -> Result<Option<Py<Stream>>> {
        let Some(gpu) = self.gpu else { return Ok(None) };
        let framework = self.framework.lock().unwrap().clone();
        let stream = helper(py, intern!(py, "current_stream"), (framework, gpu.ordinal()));
        stream.and_then(|stream| Ok(Some(stream.extract()?))).map_err(about(py, "buffer"))
    }

    /// Makes a collective call that may move the memory.
    fn resize<R>(
        &self,
        py: Python<'_>,
        group: &Group,
        call: impl FnOnce(&mut rankwire::Group, &mut rankwire::Buffer<Erased>) -> Result<R>,
    ) -> PyResult<R> {
        let mut shared = group.or_refuse_allocation(py, exclusive("buffer", &self.buffer))?;
        let problem =
            "cannot change its length while arrays or calls use its memory: delete them first";
        let buffer = group.or_refuse_allocation(
            py,
            Arc::get_mut(&mut shared).ok_or_else(|| invalid("buffer", problem)),
        )?;
        group.with(py, |group| call(group, buffer))
    }

    fn show<'py>(slf: &Bound<'py, Self>, framework: &str) -> PyResult<Object<'py>> {
        let (py, this) = (slf.py(), slf.get());
        let buffer = this.share().or_raise(py)?;
        if this.gpu.is_none() {
            buffer.as_slice().or_raise(py)?;
        }
        let address = if buffer.is_empty() { 0 } else { buffer.as_ptr() as usize };
        let addresses = address..address + buffer.len() * buffer.element().size();
        WINDOWS.write().unwrap().push((addresses, Arc::clone(&buffer)));
        let window = Window { buffer, address, gpu: this.gpu.map(Gpu::ordinal) };
        let array =
            helper(py, intern!(py, "show"), (window, this.shape(py)?, &this.dtype, framework))?;
        *this.framework.lock().unwrap() = framework.into();
        Ok(array)
    }
}

#[pymethods]
impl Buffer {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, [&[self.__len__(py)?], &self.row[..]].concat())
    }

    fn __len__(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.share().or_raise(py)?.len())
    }

    #[getter]
    fn memory(&self) -> &'static str {
        if self.gpu.is_some() { "gpu" } else { "host" }
    }

    #[getter]
    fn capacity(&self, py: Python<'_>) -> PyResult<usize> {
        released(py, || Ok(self.share()?.capacity()))
    }

    #[getter]
    fn peers(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        released(py, || Ok(self.share()?.peers().iter().map(|&address| address as usize).collect()))
    }

    #[getter]
    fn peer_table(&self, py: Python<'_>) -> PyResult<usize> {
        released(py, || Ok(self.share()?.peer_table() as usize))
    }

    fn is_on_this_host(&self, py: Python<'_>, rank: usize) -> PyResult<bool> {
        Ok(self.share().or_raise(py)?.is_on_this_host(rank))
    }

    fn numpy<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        Self::show(slf, "numpy")
    }

    fn cupy<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        Self::show(slf, "cupy")
    }

    fn torch<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        Self::show(slf, "torch")
    }

    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        slf: &Bound<'py, Self>,
        dtype: Option<Object<'py>>,
        copy: Option<bool>,
    ) -> PyResult<Object<'py>> {
        helper(slf.py(), intern!(slf.py(), "convert"), (Self::numpy(slf)?, dtype, copy))
    }

    #[pyo3(signature = (data, to, start=0))]
    fn put(&self, py: Python<'_>, data: &Object<'_>, to: usize, start: usize) -> PyResult<()> {
        let (data, stream) = self.beside(data, Access::Read).or_raise(py)?;
        let stream = stream.as_ref().map_or(data.stream(), |stream| &stream.get().stream);
        // SAFETY: the library checks the range. Ordering it with the target's use is the caller's part.
        released(py, || unsafe { self.share()?.put(&data.raw, to, start, stream) })
    }

    #[pyo3(signature = (data, source, start=0))]
    fn get(&self, py: Python<'_>, data: &Object<'_>, source: usize, start: usize) -> PyResult<()> {
        let (data, stream) = self.beside(data, Access::Write).or_raise(py)?;
        let stream = stream.as_ref().map_or(data.stream(), |stream| &stream.get().stream);
        // SAFETY: as in `put`.
        released(py, || unsafe { self.share()?.get(&mut { data.raw }, source, start, stream) })?;
        data.write_back(py)
    }
}

impl Buffer {
    /// The local side of a put or get, and the buffer's stream if that has none.
    fn beside(&self, data: &Object<'_>, access: Access) -> Result<(Array, Option<Py<Stream>>)> {
        let array = Array::new("data", data, access)?.by_axes(1)?;
        let stream = if array.stream.is_some() { None } else { self.current_stream(data.py())? };
        Ok((array, stream))
    }
}

#[pyclass(frozen, module = "rankwire._native")]
pub struct Window {
    buffer: Shared,
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    gpu: Option<usize>,
}

#[pymethods]
impl Window {
    fn note_use(&self, py: Python<'_>, stream: &Stream) -> PyResult<()> {
        released(py, || self.buffer.note_use(&stream.stream))
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let mut windows = WINDOWS.write().unwrap();
        let own = windows.iter().position(|window| Arc::ptr_eq(&window.1, &self.buffer));
        windows.swap_remove(own.expect("each window is listed"));
    }
}

#[pymethods]
impl Group {
    #[pyo3(signature = (shape, dtype=None, memory="host", *, equal=false))]
    fn alloc(
        &self,
        py: Python<'_>,
        shape: &Object<'_>,
        dtype: Option<&Object<'_>>,
        memory: &str,
        equal: bool,
    ) -> PyResult<Buffer> {
        let arguments = || {
            let shape: Vec<usize> = convert("shape", shape)
                .or_else(|_| convert("shape", shape).map(|len| vec![len]))?;
            let (&len, row) = shape.split_first().ok_or_else(|| invalid("shape", "has no axes"))?;
            let found =
                helper(py, intern!(py, "find_type"), (dtype,)).and_then(|found| found.extract());
            let (dtype, element): (_, Bound<Element>) = found.map_err(about(py, "dtype"))?;
            let rows = element
                .get()
                .times(row.iter().fold(1, |lanes, &axis| axis.saturating_mul(lanes)))?;
            Ok((len, row.to_vec(), dtype, *element.get(), rows, memory_named(memory)?))
        };
        let (len, row, dtype, element, rows, memory) =
            self.or_refuse_allocation(py, arguments())?;
        let (buffer, gpu) = self.with(py, |group| {
            let buffer = group.alloc_erased(rows, memory, len, equal)?;
            Ok((buffer, (memory == Memory::Gpu).then(|| group.gpu()).transpose()?))
        })?;
        Ok(Buffer {
            buffer: Mutex::new(Arc::new(buffer)),
            element,
            row,
            gpu,
            dtype,
            framework: Mutex::default(),
        })
    }

    #[pyo3(signature = (buffer, length, factor=1.5, *, equal=false))]
    fn grow(
        &self,
        py: Python<'_>,
        buffer: &Buffer,
        length: &Object<'_>,
        factor: f64,
        equal: bool,
    ) -> PyResult<()> {
        let len = self.or_refuse_allocation(py, convert("length", length))?;
        let grow = if equal { rankwire::Group::grow_equal } else { rankwire::Group::grow };
        buffer.resize(py, self, |group, buffer| grow(group, buffer, len, factor))
    }

    #[pyo3(signature = (input, send_counts, output=None))]
    fn migrate<'py>(
        &self,
        input: &Object<'py>,
        send_counts: &Object<'py>,
        output: Option<Bound<'py, Buffer>>,
    ) -> PyResult<(Object<'py>, Vec<usize>)> {
        let py = input.py();
        let arguments = || {
            let array = Array::new("input", input, Access::Read)?.by_axes(1)?;
            if output.is_none() && array.stream.is_some() {
                return Err(invalid("output", "must be a buffer, as `input` is on a GPU"));
            }
            Ok((array, convert::<Vec<usize>>("send_counts", send_counts)?))
        };
        let (array, counts) = self.or_refuse_allocation(py, arguments())?;
        if let Some(output) = output {
            let counts = output.get().resize(py, self, |group, buffer| {
                group.migrate(&array.raw, &counts, buffer, array.stream())
            })?;
            return Ok((output.into_any(), counts));
        }
        let mut arrived = HostArray::new(array.raw.element());
        let counts = self
            .with(py, |group| group.migrate(&array.raw, &counts, &mut arrived, array.stream()))?;
        let bytes = arrived.as_bytes_mut();
        // SAFETY: `Arrived` owns the bytes, which stay where they are, and the array keeps it.
        let bytes = unsafe {
            let view = numpy::ndarray::ArrayView1::from_shape_ptr(bytes.len(), bytes.as_mut_ptr());
            numpy::PyArray1::borrow_from_array(
                &view,
                Bound::new(py, Arrived { _bytes: arrived })?.into_any(),
            )
        };
        Ok((helper(py, intern!(py, "rows_like"), (bytes, input))?, counts))
    }
}

#[pyclass(frozen, module = "rankwire._native")]
struct Arrived {
    _bytes: HostArray,
}
