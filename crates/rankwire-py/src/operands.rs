//! The arguments of one collective, as the library takes them.

use std::sync::{Arc, Mutex};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyInt, PyString};
use rankwire::bindings::{AnyReduction, Custom, Description, Form, RawArray};
use rankwire::{Collective, Data, Reduction, Result, Root};

use crate::array::{Access, Array, as_short};
use crate::call::{Object, about, blame, choose, convert, helper, invalid};

const REDUCTIONS: &[(&str, Reduction)] = &[
    ("sum", Reduction::Sum),
    ("max", Reduction::Max),
    ("min", Reduction::Min),
    ("product", Reduction::Product),
    ("average", Reduction::Average),
    ("bit_and", Reduction::BitAnd),
    ("bit_or", Reduction::BitOr),
    ("bit_xor", Reduction::BitXor),
    ("logical_and", Reduction::LogicalAnd),
    ("logical_or", Reduction::LogicalOr),
    ("logical_xor", Reduction::LogicalXor),
];

type Merge = Box<dyn Fn(&mut [u8], &mut [u8]) -> bool + Send>;

/// A function of the user's.
pub struct Function {
    /// Borrows `_merge`, and is dropped first.
    custom: Custom<'static>,
    _merge: Merge,
    raised: Arc<Mutex<Option<PyErr>>>,
}

// SAFETY: the closure that it refers to is `Send`, and moves with it.
unsafe impl Send for Function {}

pub enum Op {
    Builtin(Reduction),
    Function(Box<Function>),
}

impl Op {
    /// For the elements of `array`, which stands for `object`. None is a sum.
    pub fn new(op: Option<&Object<'_>>, array: &Array, object: &Object<'_>) -> Result<Self> {
        let reduction = match op.map(|op| (op, op.cast::<PyString>())) {
            None => Reduction::Sum,
            Some((op, Ok(name))) => {
                choose("op", name.to_str().map_err(about(op.py(), "op"))?, REDUCTIONS)?
            }
            Some((op, Err(_))) => return Self::function(op, object).map_err(about(op.py(), "op")),
        };
        Ok(Self::Builtin(match reduction {
            _ if !array.element.is_bool => reduction,
            Reduction::Sum => Reduction::LogicalOr,
            Reduction::Average => {
                return Err(invalid("op", "is average, which does not apply to bool"));
            }
            _ => reduction,
        }))
    }

    #[cold]
    fn function(function: &Object<'_>, array: &Object<'_>) -> PyResult<Self> {
        let py = function.py();
        let (on_bytes, raised) =
            (helper(py, intern!(py, "on_bytes"), (function, array))?.unbind(), Arc::default());
        let kept: Arc<Mutex<_>> = Arc::clone(&raised);
        let merge: Merge = Box::new(move |total, next| {
            let call = |py: Python| {
                let merged =
                    on_bytes.call1(py, (PyBytes::new(py, total), PyBytes::new(py, next)))?;
                total.copy_from_slice(merged.extract(py)?);
                PyResult::Ok(())
            };
            Python::attach(call).map_err(|error| *kept.lock().unwrap() = Some(error)).is_ok()
        });
        // SAFETY: the closure stays in its box, which outlives the `Custom`.
        let custom = Custom::new(unsafe { &*std::ptr::from_ref(&*merge) });
        Ok(Self::Function(Box::new(Function { custom, _merge: merge, raised })))
    }

    #[inline(always)]
    pub fn get(&self) -> AnyReduction<'_> {
        match self {
            Self::Builtin(reduction) => AnyReduction::Builtin(*reduction),
            Self::Function(function) => AnyReduction::Custom(&function.custom),
        }
    }

    /// After a call that has failed: raises what the function raised, if it did.
    #[cold]
    pub fn pass_blame(&self) {
        if let Self::Function(function) = self {
            function.raised.lock().unwrap().take().into_iter().for_each(blame);
        }
    }
}

/// A collective's Python arguments. Each is None if it has none such.
#[derive(Clone, Copy, Default)]
pub struct Arguments<'a, 'py> {
    /// In the place of `input` and `output`.
    pub data: Option<&'a Object<'py>>,
    pub input: Option<&'a Object<'py>>,
    pub output: Option<&'a Object<'py>>,
    pub op: Option<&'a Object<'py>>,
    pub root: Option<&'a Object<'py>>,
    pub counts: Option<&'a Object<'py>>,
    pub send_counts: Option<&'a Object<'py>>,
    pub receive_counts: Option<&'a Object<'py>>,
}

impl<'a> Arguments<'a, '_> {
    /// The call, if it is a plain one on short arrays. `Operands` takes all others, and bad ones.
    #[inline(always)]
    pub fn as_short(&self, form: fn(usize) -> Form) -> Option<(Description<'a>, Reduction)> {
        if self.counts.or(self.send_counts).is_some() {
            return None;
        }
        let output = as_short(self.data.or(self.output)?, Access::Write)?;
        let input = self.input.map_or(Some(output), |input| as_short(input, Access::Read))?;
        let root =
            self.root.map_or(Some(0), |root| root.cast_exact::<PyInt>().ok()?.extract().ok())?;
        let name =
            self.op.map_or(Some("sum"), |op| op.cast_exact::<PyString>().ok()?.to_str().ok())?;
        let &(_, reduction) = REDUCTIONS.iter().find(|known| known.0 == name)?;
        Some((Description { form: form(root), input, output }, reduction))
    }
}

pub struct Operands {
    description: Description<'static>,
    input: Option<Array>,
    output: Option<Array>,
    pub op: Op,
    counts: [Vec<usize>; 2],
}

impl Operands {
    /// `form` is given the root.
    pub fn new(form: fn(usize) -> Form, arguments: Arguments) -> Result<Self> {
        let Arguments { data, input: given, output: result, op, root, .. } = arguments;
        let form = match (root, form(0)) {
            (Some(root), Form::Broadcast(_)) if root.is_instance_of::<PyBool>() => {
                Form::Broadcast(Root::Me(convert("root", root)?))
            }
            (Some(root), _) => form(convert("root", root)?),
            (None, form) => form,
        };
        let mut input =
            given.map_or(Ok(None), |input| Array::optional("input", input, Access::Read))?;
        let mut output = match (data, result) {
            (Some(data), _) => Some(Array::new("data", data, Access::Write)?),
            (None, Some(output)) => Array::optional("output", output, Access::Write)?,
            (None, None) => None,
        };
        let mut counts = [Vec::new(), Vec::new()];
        if let Some(listed) = arguments.counts.or(arguments.send_counts) {
            let read = |name, counts: &Object| {
                if counts.is_none() { Ok(Vec::new()) } else { convert(name, counts) }
            };
            counts = match arguments.receive_counts {
                Some(received) => [read("send_counts", listed)?, read("receive_counts", received)?],
                None => read("counts", listed).map(|counts| [counts.clone(), counts])?,
            };
            input = input.map(|input| input.by_axes(1)).transpose()?;
            output = output.map(|output| output.by_axes(1)).transpose()?;
        }
        let (Some(first), Some(object)) = (input.as_ref().or(output.as_ref()), data.or(given))
        else {
            return Err(invalid("input", "and `output` are both None"));
        };
        let raw = |array: &Option<Array>| {
            array.as_ref().map_or(RawArray::empty(first.raw.element()), |array| array.raw)
        };
        let description = Description {
            form,
            input: raw(if data.is_some() { &output } else { &input }),
            output: raw(&output),
        };
        let op = Op::new(op, first, object)?;
        Array::common_stream(input.iter().chain(&output))?;
        Ok(Self { description, input, output, op, counts })
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.input.iter().chain(&self.output)
    }

    /// The call, and the stream for it.
    pub fn collective(&mut self) -> (Collective<'_>, &rankwire::Stream) {
        let on_gpu = self.input.iter().chain(&self.output).find(|array| array.stream.is_some());
        let collective =
            self.description.collective(self.op.get(), &self.counts[0], &self.counts[1]);
        (collective, on_gpu.map_or(rankwire::Stream::NONE, Array::stream))
    }

    #[inline(always)]
    pub fn write_back(&self, py: Python<'_>) -> PyResult<()> {
        self.output.as_ref().map_or(Ok(()), |output| output.write_back(py))
    }
}
