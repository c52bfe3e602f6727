//! Runs the blocking collectives of an unchanged MPI program through [rankwire]. `docs/preload.md` is
//! the manual.
//!
//! | Module | Job |
//! |---|---|
//! | `entry`, `call` | the exported functions, and what their arguments mean on this rank |
//! | `route`, `mismatch` | ranks agree on who runs a call, or find out how their calls differ |
//! | `transfer`, `side`, `staging`, `forms` | from MPI's blocks and memory to rankwire's arrays |
//! | `datatype`, `signature`, `reduction` | what MPI's types and operations stand for |
//! | `session`, `communicator`, `registry`, `stats` | what is kept from `MPI_Init` to `MPI_Finalize` |
//! | `mpi` | the real MPI |

mod call;
mod communicator;
mod datatype;
mod entry;
mod forms;
mod mismatch;
mod mpi;
mod reduction;
mod registry;
mod route;
mod session;
mod side;
mod signature;
mod staging;
mod stats;
mod transfer;
