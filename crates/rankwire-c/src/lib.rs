//! rankwire for C and C++. `include/rankwire.h` is generated from this crate, in the order of its
//! modules, so the comments on exported items are written for C.
//!
//! Each function turns its arguments into Rust's and calls the library, which does all the checking
//! that Rust's callers get too. One that is `unsafe` relies on C for pointers to arrays and strings.

#![expect(non_camel_case_types, reason = "the types have the names that C sees")]

mod argument;
mod handle;

mod solver;
mod status;

mod world;

mod group;

mod stream;

mod element;

mod array;

mod buffer;

mod description;

mod collective;

mod composite;

mod request;

mod message;

mod channel;

mod hub;

mod one_sided;

mod grid;

mod halo;

mod graph;
