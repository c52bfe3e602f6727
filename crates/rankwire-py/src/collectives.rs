//! The collectives on arrays. Each is listed once, for a method of `Group` and one of `Collective`.

use pyo3::prelude::*;
use rankwire::bindings::{AnyReduction, Description, Form};
use rankwire::{Reduction, Result, Root};

use crate::array::{Access, Array};
use crate::call::{Object, convert, invalid};
use crate::group::Group;
use crate::operands::{Arguments, Op, Operands};

/// Its arrays are looked at each time that it is run.
#[pyclass(frozen, module = "rankwire")]
pub struct Collective {
    form: fn(usize) -> Form,
    arguments: [Option<Py<PyAny>>; 8],
}

impl Collective {
    fn new(form: fn(usize) -> Form, arguments: Arguments) -> Self {
        let Arguments { data, input, output, op, root, counts, send_counts, receive_counts } =
            arguments;
        let arguments = [data, input, output, op, root, counts, send_counts, receive_counts];
        Self {
            form,
            arguments: arguments.map(|argument| argument.map(|argument| argument.clone().unbind())),
        }
    }

    #[inline(never)]
    pub fn operands(&self, py: Python<'_>) -> Result<Operands> {
        let [data, input, output, op, root, counts, send_counts, receive_counts] = self
            .arguments
            .each_ref()
            .map(|argument| argument.as_ref().map(|argument| argument.bind(py)));
        Operands::new(
            self.form,
            Arguments { data, input, output, op, root, counts, send_counts, receive_counts },
        )
    }
}

impl Group {
    #[inline(always)]
    fn run_now(
        &self,
        py: Python<'_>,
        form: fn(usize) -> Form,
        arguments: Arguments,
    ) -> PyResult<()> {
        let Some((mut short, reduction)) = arguments.as_short(form) else {
            return self.run_operands(py, &mut Operands::new(form, arguments));
        };
        self.run_short(py, &mut short, reduction)
    }

    #[inline(never)]
    fn run_short(
        &self,
        py: Python<'_>,
        short: &mut Description,
        reduction: Reduction,
    ) -> PyResult<()> {
        self.with(py, |group| {
            let collective = short.collective(AnyReduction::Builtin(reduction), &[], &[]);
            group.run(collective, rankwire::Stream::NONE)
        })
    }

    #[inline(never)]
    pub fn run_operands(&self, py: Python<'_>, operands: &mut Result<Operands>) -> PyResult<()> {
        let operands = self.or_refuse(py, operands.as_mut().map_err(|error| error.clone()))?;
        self.with(py, |group| {
            let (collective, stream) = operands.collective();
            Self::adopt_gpu(group, stream);
            group.run(collective, stream).inspect_err(|_| operands.op.pass_blame())
        })?;
        operands.write_back(py)
    }

    fn run_on_arrays(
        &self,
        py: Python<'_>,
        arrays: &[Array],
        call: impl FnOnce(
            &mut rankwire::Group,
            &mut [rankwire::bindings::RawArray],
            &[&rankwire::Stream],
        ) -> Result<()>,
    ) -> PyResult<()> {
        let (mut raw, streams): (Vec<_>, Vec<_>) =
            arrays.iter().map(|array| (array.raw, array.stream())).unzip();
        self.with(py, |group| {
            streams.iter().take(1).for_each(|stream| Self::adopt_gpu(group, stream));
            call(group, &mut raw, &streams)
        })?;
        arrays.iter().try_for_each(|array| array.write_back(py))
    }

    fn exact(&self, a: &Object<'_>, b: Option<&Object<'_>>, name: &'static str) -> PyResult<f64> {
        let (py, read) = (a.py(), |name, array| Array::new(name, array, Access::Read));
        let arrays = read(name, a).and_then(|a| Ok((a, b.map(|b| read("b", b)).transpose()?)));
        let (a, b) = self.or_refuse(py, arrays)?;
        let stream = self.or_refuse(py, Array::common_stream([&a].into_iter().chain(&b)))?;
        self.with(py, |group| group.exact_erased(&a.raw, b.as_ref().map(|b| &b.raw), stream))
    }
}

macro_rules! collectives {
    ($($name:ident($($argument:ident),+ $(; $op:ident)?) = $form:expr;)+) => {
        #[pymethods]
        impl Group {$(
            #[pyo3(signature = ($($argument),+ $(, $op=None)?))]
            fn $name<'py>(&self, py: Python<'py>, $($argument: &Object<'py>),+ $(, $op: Option<&Object<'py>>)?) -> PyResult<()> {
                let arguments = Arguments { $($argument: Some($argument),)+ $($op,)? ..Arguments::default() };
                self.run_now(py, $form, arguments)
            }
        )+}

        #[pymethods]
        impl Collective {$(
            #[staticmethod]
            #[pyo3(signature = ($($argument),+ $(, $op=None)?))]
            fn $name<'py>($($argument: &Object<'py>),+ $(, $op: Option<&Object<'py>>)?) -> Self {
                Self::new($form, Arguments { $($argument: Some($argument),)+ $($op,)? ..Arguments::default() })
            }
        )+}
    };
}

collectives! {
    broadcast(data, root) = |root| Form::Broadcast(Root::Rank(root));
    all_reduce(data; op) = |_| Form::AllReduce;
    all_reduce_into(input, output; op) = |_| Form::AllReduce;
    reduce(data, root; op) = Form::Reduce;
    reduce_into(input, output, root; op) = Form::Reduce;
    reduce_scatter(input, output; op) = |_| Form::ReduceScatter;
    scan(input, output; op) = |_| Form::Scan;
    exclusive_scan(input, output; op) = |_| Form::ExclusiveScan;
    all_gather(input, output) = |_| Form::AllGather;
    gather(input, output, root) = Form::Gather;
    scatter(input, output, root) = Form::Scatter;
    all_to_all(input, output) = |_| Form::AllToAll;
    all_gather_varying(input, output, counts) = |_| Form::AllGatherVarying;
    gather_varying(input, output, counts, root) = Form::GatherVarying;
    scatter_varying(input, counts, output, root) = Form::ScatterVarying;
    all_to_all_varying(input, send_counts, output, receive_counts) = |_| Form::AllToAllVarying;
}

#[pymethods]
impl Group {
    fn run(&self, py: Python<'_>, collective: &Collective) -> PyResult<()> {
        self.run_operands(py, &mut collective.operands(py))
    }

    fn batch(&self, py: Python<'_>, collectives: &Object<'_>) -> PyResult<()> {
        let operands = || {
            let collectives: Vec<Bound<Collective>> = convert("collectives", collectives)?;
            let all: Vec<_> =
                collectives.iter().map(|one| one.get().operands(py)).collect::<Result<_>>()?;
            Array::common_stream(all.iter().flat_map(Operands::arrays)).map(drop).map(|()| all)
        };
        let mut operands = self.or_refuse(py, operands())?;
        self.with(py, |group| {
            let (mut collectives, streams): (Vec<_>, Vec<_>) =
                operands.iter_mut().map(Operands::collective).unzip();
            let stream = streams.first().copied().unwrap_or(rankwire::Stream::NONE);
            Self::adopt_gpu(group, stream);
            let outcome = group.batch(&mut collectives, stream);
            outcome.inspect_err(|_| operands.iter().for_each(|one| one.op.pass_blame()))
        })?;
        operands.iter().try_for_each(|one| one.write_back(py))
    }

    fn broadcast_arrays(
        &self,
        py: Python<'_>,
        arrays: &Object<'_>,
        root: &Object<'_>,
    ) -> PyResult<()> {
        let arguments =
            || Ok((Array::list("arrays", arrays, Access::Write)?, convert("root", root)?));
        let (arrays, root) = self.or_refuse(py, arguments())?;
        self.run_on_arrays(py, &arrays, |group, arrays, streams| {
            group.broadcast_arrays(arrays, root, streams)
        })
    }

    #[pyo3(signature = (arrays, op=None))]
    fn all_reduce_arrays(
        &self,
        py: Python<'_>,
        arrays: &Object<'_>,
        op: Option<&Object<'_>>,
    ) -> PyResult<()> {
        let arguments = || {
            let list = Array::list("arrays", arrays, Access::Write)?;
            let first = arrays.get_item(0).map_err(|_| invalid("arrays", "is empty"))?;
            Ok((Op::new(op, &list[0], &first)?, list))
        };
        let (op, arrays) = self.or_refuse(py, arguments())?;
        self.run_on_arrays(py, &arrays, |group, arrays, streams| {
            group.all_reduce_arrays(arrays, op.get(), streams).inspect_err(|_| op.pass_blame())
        })
    }

    fn exact_sum(&self, terms: &Object<'_>) -> PyResult<f64> {
        self.exact(terms, None, "terms")
    }

    fn exact_dot(&self, a: &Object<'_>, b: &Object<'_>) -> PyResult<f64> {
        self.exact(a, Some(b), "a")
    }
}
