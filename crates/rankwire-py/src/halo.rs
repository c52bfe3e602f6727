//! Halos. The axes of an array that come after the halo's own are the components of each cell.

use std::sync::Mutex;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use rankwire::{Fields, Order, Result};

use crate::array::{Access, Array};
use crate::call::{Object, OrRaise, about, choose, convert, exclusive, helper, invalid};
use crate::grid::{Grid, per_dimension};
use crate::group::Group;

#[pyclass(frozen, module = "rankwire")]
pub struct Halo {
    /// With the fields that it has been started on, which are dropped second.
    state: Mutex<(rankwire::Halo, Option<Vec<Field>>)>,
    group: Py<Group>,
    /// None for an indexed halo.
    order: Option<Order>,
}

/// With its shifts, if it has any.
type Field = (Array, Option<Array>);
type Half =
    fn(&mut rankwire::Halo, &mut rankwire::Group, Fields<'_>, &rankwire::Stream) -> Result<()>;

fn ids(argument: &'static str, ids: &Object<'_>) -> Result<Vec<u64>> {
    use numpy::PyArrayMethods;
    let py = ids.py();
    let read = |ids: Object| Ok(ids.cast::<numpy::PyArray1<u64>>()?.to_vec()?);
    helper(py, intern!(py, "as_ids"), (ids,)).and_then(read).map_err(about(py, argument))
}

#[pymethods]
impl Grid {
    #[pyo3(signature = (block, width=None, *, corners=false, order="C"))]
    fn halo(
        &self,
        block: &Object<'_>,
        width: Option<&Object<'_>>,
        corners: bool,
        order: &str,
    ) -> PyResult<Halo> {
        let (py, grid) = (block.py(), self.get());
        let arguments = || {
            let dimensions = grid.extents().len();
            let widths = width.map_or(Ok(vec![1; dimensions]), |width| {
                per_dimension("width", width, dimensions)
            })?;
            let order =
                choose("order", order, &[("C", Order::RowMajor), ("F", Order::ColumnMajor)])?;
            Ok((convert::<Vec<usize>>("block", block)?, widths, order))
        };
        let (block, widths, order) = self.group.get().or_refuse(py, arguments())?;
        let builder = grid.halo(&block).widths(&widths).order(order);
        let builder = if corners { builder.corners() } else { builder };
        let halo = self.group.get().with(py, |group| builder.plan(group))?;
        Ok(Halo {
            state: Mutex::new((halo, None)),
            group: self.group.clone_ref(py),
            order: Some(order),
        })
    }
}

#[pymethods]
impl Group {
    fn indexed_halo(
        slf: &Bound<'_, Self>,
        owned: &Object<'_>,
        needed: &Object<'_>,
    ) -> PyResult<Halo> {
        let (py, lists) = (slf.py(), || Ok((ids("owned", owned)?, ids("needed", needed)?)));
        let (owned, needed) = slf.get().or_refuse(py, lists())?;
        let halo = slf.get().with(py, |group| group.indexed_halo(&owned, &needed))?;
        Ok(Halo { state: Mutex::new((halo, None)), group: slf.clone().unbind(), order: None })
    }
}

impl Halo {
    fn or_refuse<T>(&self, py: Python<'_>, fields: Result<T>) -> PyResult<T> {
        fields.or_else(|error| self.group.get().with(py, |group| Err(group.refuse_exchange(error))))
    }

    fn array(
        &self,
        argument: &'static str,
        object: &Object<'_>,
        access: Access,
        cells: &[usize],
    ) -> Result<Array> {
        let (py, mut cells) = (object.py(), cells.to_vec());
        let array = if self.order == Some(Order::ColumnMajor) {
            cells.reverse();
            let turned = helper(py, intern!(py, "turned"), (object, cells.len()))
                .map_err(about(py, argument))?;
            Array::new(argument, &turned, access)?
        } else {
            Array::new(argument, object, access)?
        };
        if self.order.is_none() || array.shape.len() == 1 {
            return array.by_axes(1);
        }
        if !array.shape.starts_with(&cells) {
            let shape = object.getattr("shape").map_err(about(py, argument))?;
            if self.order == Some(Order::ColumnMajor) {
                cells.reverse();
            }
            return Err(invalid(
                argument,
                format_args!("has an array of shape {shape}, but the halo is for {cells:?}"),
            ));
        }
        array.by_axes(cells.len())
    }

    /// Each is an array, or a pair of an array and its shifts.
    fn fields(
        &self,
        objects: &Bound<'_, PyTuple>,
        access: Access,
        cells: &[usize],
    ) -> Result<Vec<Field>> {
        let field = |object: Object| {
            if !object.is_instance_of::<PyTuple>() && !object.is_instance_of::<PyList>() {
                return Ok((self.array("fields", &object, access, cells)?, None));
            }
            let [array, shifts]: [Object; 2] = convert("fields", &object)?;
            Ok((
                self.array("fields", &array, access, cells)?,
                Some(Array::new("shifts", &shifts, Access::Read)?.by_axes(1)?),
            ))
        };
        objects.iter().map(field).collect()
    }

    fn run(
        &self,
        py: Python<'_>,
        halo: &mut rankwire::Halo,
        fields: &[Field],
        half: Half,
    ) -> PyResult<()> {
        let arrays = fields.iter().flat_map(|(array, shifts)| [array].into_iter().chain(shifts));
        let stream = self.or_refuse(py, Array::common_stream(arrays))?;
        let mut raw = Vec::from_iter(
            fields
                .iter()
                .map(|(array, shifts)| (array.raw, shifts.as_ref().map(|shifts| shifts.raw))),
        );
        let listed = raw.iter_mut().fold(Fields::new(), |listed, (array, shifts)| match shifts {
            Some(shifts) => listed.with_shifted(array, shifts),
            None => listed.with(array),
        });
        self.group.get().with(py, |group| {
            Group::adopt_gpu(group, stream);
            half(halo, group, listed, stream)
        })
    }

    fn lock(
        &self,
        py: Python<'_>,
    ) -> PyResult<std::sync::MutexGuard<'_, (rankwire::Halo, Option<Vec<Field>>)>> {
        exclusive("halo", &self.state).or_raise(py)
    }
}

#[pymethods]
impl Halo {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.lock(py)?.0.shape())
    }

    #[pyo3(signature = (*fields))]
    fn exchange(&self, py: Python<'_>, fields: &Bound<'_, PyTuple>) -> PyResult<()> {
        let (halo, _) = &mut *self.lock(py)?;
        let fields = self.or_refuse(py, self.fields(fields, Access::Write, halo.shape()))?;
        self.run(py, halo, &fields, |halo, group, fields, stream| {
            halo.exchange(group, fields, stream)
        })?;
        fields.iter().try_for_each(|field| field.0.write_back(py))
    }

    #[pyo3(signature = (*fields))]
    fn start(&self, py: Python<'_>, fields: &Bound<'_, PyTuple>) -> PyResult<()> {
        let (halo, started) = &mut *self.lock(py)?;
        let fields = self.or_refuse(py, self.fields(fields, Access::WriteSome, halo.shape()))?;
        self.run(py, halo, &fields, |halo, group, fields, stream| {
            halo.start(group, fields, stream)
        })?;
        *started = Some(fields);
        Ok(())
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        let (halo, started) = &mut *self.lock(py)?;
        let fields =
            started.take().ok_or_else(|| invalid("halo", "has not been started")).or_raise(py)?;
        self.run(py, halo, &fields, |halo, group, fields, stream| {
            halo.finish(group, fields, stream)
        })?;
        fields.iter().try_for_each(|field| field.0.write_back(py))
    }

    fn add_back(&self, py: Python<'_>, field: &Object<'_>) -> PyResult<()> {
        let (halo, _) = &mut *self.lock(py)?;
        let field = self.or_refuse(py, self.array("field", field, Access::Write, halo.shape()))?;
        self.group.get().with(py, |group| {
            Group::adopt_gpu(group, field.stream());
            halo.add_back(group, &mut { field.raw }, field.stream())
        })?;
        field.write_back(py)
    }

    fn rebuild(&self, py: Python<'_>, owned: &Object<'_>, needed: &Object<'_>) -> PyResult<()> {
        let ((halo, _), lists) =
            (&mut *self.lock(py)?, || Ok((ids("owned", owned)?, ids("needed", needed)?)));
        let (owned, needed) = self.group.get().or_refuse(py, lists())?;
        self.group.get().with(py, |group| halo.rebuild(group, &owned, &needed))
    }
}
