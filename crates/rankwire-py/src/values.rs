//! Collectives on Python objects, which travel as pickles.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes};
use rankwire::{Result, Root};
use serde_bytes::ByteBuf;

use crate::call::{Object, about, convert, helper};
use crate::group::Group;

fn pickle(argument: &'static str, value: &Object<'_>) -> Result<ByteBuf> {
    let pickled = helper(value.py(), intern!(value.py(), "pickled"), (value,));
    let bytes = pickled.and_then(|pickled| Ok(ByteBuf::from(pickled.extract::<&[u8]>()?)));
    bytes.map_err(about(value.py(), argument))
}

fn unpickle<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Object<'py>> {
    helper(py, intern!(py, "unpickled"), (PyBytes::new(py, bytes),))
}

#[pymethods]
impl Group {
    fn all_gather_value<'py>(
        &self,
        py: Python<'py>,
        value: &Object<'py>,
    ) -> PyResult<Vec<Object<'py>>> {
        let own = self.or_refuse(py, pickle("value", value))?;
        self.with(py, |group| group.all_gather_value(&own))?
            .iter()
            .map(|bytes| unpickle(py, bytes))
            .collect()
    }

    fn all_to_all_values<'py>(
        &self,
        py: Python<'py>,
        values: &Object<'py>,
    ) -> PyResult<Vec<Object<'py>>> {
        let pickled = convert::<Vec<Object>>("values", values)
            .and_then(|values| values.iter().map(|value| pickle("values", value)).collect());
        let own: Vec<_> = self.or_refuse(py, pickled)?;
        self.with(py, |group| group.all_to_all_values(&own))?
            .iter()
            .map(|bytes| unpickle(py, bytes))
            .collect()
    }

    fn broadcast_value<'py>(
        &self,
        py: Python<'py>,
        value: Object<'py>,
        root: &Object<'py>,
    ) -> PyResult<Object<'py>> {
        let arguments = || {
            let root = match root.cast::<PyBool>() {
                Ok(claim) => Root::Me(claim.is_true()),
                Err(_) => Root::Rank(convert("root", root)?),
            };
            let sends = root == Root::Me(true) || root == Root::Rank(self.rank);
            Ok((root, sends, if sends { pickle("value", &value)? } else { ByteBuf::new() }))
        };
        let (root, sends, mut bytes) = self.or_refuse(py, arguments())?;
        self.with(py, |group| group.broadcast_value(&mut bytes, root))?;
        if sends || self.rank == self.size { Ok(value) } else { unpickle(py, &bytes) }
    }
}
