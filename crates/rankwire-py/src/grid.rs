//! Grids of ranks.

use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::{PySlice, PyTuple};
use rankwire::bindings::AnyReduction;
use rankwire::{Path, Result};

use crate::array::{Access, Array};
use crate::buffer::memory_named;
use crate::call::{Object, OrRaise, convert, invalid};
use crate::channels::{Declared, Receiver, Sender};
use crate::group::Group;
use crate::operands::Op;

#[pyclass(frozen, module = "rankwire")]
pub struct Grid {
    grid: Mutex<rankwire::Grid>,
    #[pyo3(get)]
    pub group: Py<Group>,
}

#[pyclass(frozen, module = "rankwire")]
pub struct Paths(rankwire::Paths);

#[pyclass(frozen, module = "rankwire")]
pub struct Random(Mutex<rankwire::Random>);

/// One value for all the dimensions, or a value for each.
pub fn per_dimension<'py, T: Clone + FromPyObjectOwned<'py>>(
    argument: &'static str,
    values: &Object<'py>,
    dimensions: usize,
) -> Result<Vec<T>> {
    convert(argument, values)
        .map(|value| vec![value; dimensions])
        .or_else(|_| convert(argument, values))
}

#[pymethods]
impl Group {
    #[pyo3(signature = (extents, periodic=None, map=None))]
    fn grid(
        slf: &Bound<'_, Self>,
        extents: &Object<'_>,
        periodic: Option<&Object<'_>>,
        map: Option<Py<PyAny>>,
    ) -> PyResult<Grid> {
        let (py, this) = (slf.py(), slf.get());
        let arguments = convert::<Vec<usize>>("extents", extents).and_then(|extents| {
            let periodic =
                periodic.map(|periodic| per_dimension("periodic", periodic, extents.len()));
            Ok((periodic.unwrap_or(Ok(vec![false; extents.len()]))?, extents))
        });
        let (periodic, extents) = this.or_refuse(py, arguments)?;
        let grid = this.with(py, |group| {
            let builder = group.grid(&extents).periodic_in(&periodic);
            let Some(map) = &map else { return builder.build() };
            let rank_at = |at: &[usize]| {
                let rank =
                    Python::attach(|py| map.call1(py, (PyTuple::new(py, at)?,))?.extract(py));
                // No rank has this number, so the library refuses the grid.
                rank.map_err(crate::call::blame).unwrap_or(usize::MAX)
            };
            builder.map(rank_at).build()
        })?;
        Ok(Grid { grid: grid.into(), group: slf.clone().unbind() })
    }
}

impl Grid {
    /// A copy, as a call must not hold the lock while it waits.
    pub fn get(&self) -> rankwire::Grid {
        self.grid.lock().unwrap().clone()
    }

    fn read<R>(&self, read: impl FnOnce(&rankwire::Grid) -> R) -> R {
        read(&self.grid.lock().unwrap())
    }
}

#[pymethods]
impl Grid {
    #[getter]
    fn extents<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.read(|grid| grid.extents().to_vec()))
    }

    #[getter]
    fn periodic<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.read(|grid| grid.periodic().to_vec()))
    }

    #[getter]
    fn coordinates<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.read(|grid| grid.coordinates().to_vec()))
    }

    fn coordinates_of<'py>(
        &self,
        py: Python<'py>,
        rank: usize,
    ) -> PyResult<Option<Bound<'py, PyTuple>>> {
        self.read(|grid| grid.coordinates_of(rank)).map(|at| PyTuple::new(py, at)).transpose()
    }

    fn rank_at(&self, coordinates: Vec<usize>) -> Option<usize> {
        self.read(|grid| grid.rank_at(&coordinates))
    }

    fn neighbour(&self, py: Python<'_>, displacement: Vec<isize>) -> PyResult<Option<usize>> {
        self.read(|grid| grid.neighbour(&displacement[..])).or_raise(py)
    }

    fn block<'py>(&self, py: Python<'py>, cells: Vec<usize>) -> PyResult<Bound<'py, PyTuple>> {
        let ranges = self.read(|grid| grid.block(&cells)).or_raise(py)?;
        PyTuple::new(
            py,
            ranges
                .iter()
                .map(|range| PySlice::new(py, range.start as isize, range.end as isize, 1)),
        )
    }

    fn is_partitioned(&self, dimension: usize) -> bool {
        self.read(|grid| grid.is_partitioned(dimension))
    }

    fn force_partitioned(&self, py: Python<'_>, dimension: usize) -> PyResult<()> {
        let forced = self.grid.lock().unwrap().force_partitioned(dimension);
        forced.or_raise(py)
    }

    fn reset_partitioned(&self) {
        self.grid.lock().unwrap().reset_partitioned();
    }

    fn sub(&self, py: Python<'_>, keep: &Object<'_>) -> PyResult<Self> {
        let parent = self.group.get();
        let keep: Vec<usize> = parent.or_refuse(py, convert("keep", keep))?;
        let (group, grid) = parent.with(py, |group| self.get().sub(group, &keep))?;
        Ok(Self { grid: grid.into(), group: Py::new(py, parent.child(group))? })
    }

    #[pyo3(signature = (memory="host"))]
    fn paths(&self, py: Python<'_>, memory: &str) -> PyResult<Paths> {
        let memory = self.group.get().or_refuse(py, memory_named(memory))?;
        self.group.get().with(py, |group| self.get().paths(group, memory)).map(Paths)
    }

    fn random(&self, seed: u64) -> Random {
        Random(self.read(|grid| grid.random(seed)).into())
    }

    fn with_local_sums(&self, py: Python<'_>) -> Self {
        let grid = self.read(|grid| grid.with_local_sums(Clone::clone));
        Self { grid: grid.into(), group: self.group.clone_ref(py) }
    }

    #[getter]
    fn sums_are_local(&self) -> bool {
        self.read(rankwire::Grid::sums_are_local)
    }

    #[pyo3(signature = (data, op=None))]
    fn all_reduce(
        &self,
        py: Python<'_>,
        data: &Object<'_>,
        op: Option<&Object<'_>>,
    ) -> PyResult<()> {
        let arguments = Array::new("data", data, Access::Write).and_then(|array| {
            match Op::new(op, &array, data)?.get() {
                AnyReduction::Builtin(reduction) => Ok((array, reduction)),
                AnyReduction::Custom(_) => {
                    Err(invalid("op", "is a function, which only a group takes"))
                }
            }
        });
        let (data, reduction) = self.group.get().or_refuse(py, arguments)?;
        self.group.get().with(py, |group| {
            Group::adopt_gpu(group, data.stream());
            self.get().all_reduce(group, &mut { data.raw }, reduction, data.stream())
        })?;
        data.write_back(py)
    }

    #[pyo3(signature = (toward, data, span=None, tag=0))]
    fn sender(
        &self,
        toward: Vec<isize>,
        data: &Object<'_>,
        span: Option<&Object<'_>>,
        tag: u32,
    ) -> PyResult<Sender> {
        let (on, span) = Declared::spanning(data, Access::Read, span)?;
        let declare =
            |group: &_| on.declare(|raw| self.get().sender(group, &toward[..], tag, raw, span));
        self.group
            .get()
            .shared_on(data.py(), &on.array, declare)
            .map(|sender| Sender(sender.into()))
    }

    #[pyo3(signature = (source, data, span=None, tag=0))]
    fn receiver(
        &self,
        source: Vec<isize>,
        data: &Object<'_>,
        span: Option<&Object<'_>>,
        tag: u32,
    ) -> PyResult<Receiver> {
        let (on, span) = Declared::spanning(data, Access::Write, span)?;
        let declare =
            |group: &_| on.declare(|raw| self.get().receiver(group, &source[..], tag, raw, span));
        self.group.get().shared_on(data.py(), &on.array, declare).map(Receiver::new)
    }
}

/// Its name, and for peer access the link's performance rank.
fn describe(path: Path) -> (&'static str, Option<usize>) {
    match path {
        Path::SameGpu => ("same gpu", None),
        Path::Peer { performance_rank } => ("peer", Some(performance_rank)),
        Path::SameHost => ("same host", None),
        _ => ("network", None),
    }
}

#[pymethods]
impl Paths {
    fn toward(
        &self,
        py: Python<'_>,
        displacement: Vec<isize>,
    ) -> PyResult<Option<(&'static str, Option<usize>)>> {
        Ok(self.0.toward(&displacement[..]).or_raise(py)?.map(describe))
    }

    #[getter]
    fn any_peer_access(&self) -> bool {
        self.0.any_peer_access()
    }
}

#[pymethods]
impl Random {
    fn bits(&self) -> u64 {
        self.0.lock().unwrap().bits()
    }

    fn uniform(&self) -> f64 {
        self.0.lock().unwrap().uniform()
    }
}
