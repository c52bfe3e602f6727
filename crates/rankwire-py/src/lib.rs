//! `rankwire._native`. Its signatures and their documentation are in `python/rankwire/_native.pyi`.

mod array;
mod buffer;
mod call;
mod channels;
mod collectives;
mod grid;
mod group;
mod halo;
mod messages;
mod network;
mod operands;
mod request;
mod signals;
mod stream;
mod values;
mod world;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        array::Element,
        buffer::{Buffer, Window},
        channels::{Hub, Receiver, Sender, Strided},
        collectives::Collective,
        grid::{Grid, Paths, Random},
        group::Group,
        halo::Halo,
        messages::{Receiving, Sending},
        network::Transfers,
        request::Request,
        signals::Signals,
        stream::{Graph, Stream},
        world::{
            Cluster, close_groups, host_identity, join, join_as, spans_hosts, threads,
            while_waiting,
        },
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        rankwire::bindings::set_interrupt(crate::call::is_interrupted);
        module.add("CUDA_HEADER", rankwire::CUDA_HEADER)?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
