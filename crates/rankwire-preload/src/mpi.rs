//! The real MPI: its constants, and the functions that the preload itself calls.
//!
//! It is not linked, but found in the process at first use. So a shell that inherits `LD_PRELOAD`
//! loads no MPI, and a program may open its own late.

use std::ffi::{c_char, c_int, c_void};
use std::io::Write;
use std::sync::{LazyLock, Once};

use rankwire_mpi::profiling;

#[cfg(mpich)]
pub type Handle = c_int;
#[cfg(not(mpich))]
pub type Handle = isize;

const fn pick(open_mpi: c_int, mpich: c_int) -> c_int {
    if cfg!(mpich) { mpich } else { open_mpi }
}

pub const SUCCESS: c_int = 0;
pub const ERR_OTHER: c_int = pick(16, 15);
pub const MAX_ERROR_STRING: usize = pick(256, 512) as usize;
pub const IN_PLACE: *mut u8 = pick(1, -1) as isize as _;
pub const COMBINER_NAMED: c_int = pick(0, 1);
pub const COMBINER_DUP: c_int = pick(1, 2);
pub const COMBINER_CONTIGUOUS: c_int = pick(2, 3);
pub const COMBINER_STRUCT: c_int = pick(11, 12);
pub const COMBINER_RESIZED: c_int = pick(17, 18);

/// A predefined handle, from Open MPI's name for it and MPICH's number.
pub fn predefined(open_mpi: &str, mpich: c_int) -> Handle {
    if cfg!(mpich) {
        return mpich as _;
    }
    let name = format!("ompi_mpi_{open_mpi}");
    profiling::address(&name).unwrap_or_else(|| quit(format_args!("this MPI lacks {name}"))) as _
}

pub static WORLD: LazyLock<Handle> = LazyLock::new(|| predefined("comm_world", 0x4400_0000));
pub static COMM_NULL: LazyLock<Handle> = LazyLock::new(|| predefined("comm_null", 0x0400_0000));
pub static TYPE_NULL: LazyLock<Handle> = LazyLock::new(|| predefined("datatype_null", 0x0c00_0000));
pub static BYTE: LazyLock<Handle> = LazyLock::new(|| predefined("byte", 0x4c00_010d));

/// In one write, so that the lines of different ranks do not mix.
pub fn tell(text: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("rankwire: {text}\n").as_bytes());
}

/// For what goes wrong before there is a communicator to report it on. The launcher ends the job.
pub fn quit(problem: impl std::fmt::Display) -> ! {
    tell(problem);
    std::process::exit(1)
}

fn check_family() {
    let name = rankwire_mpi::library().unwrap_or_else(|error| quit(error));
    let remedy = "Build it again with this MPI's mpicc first on the PATH";
    match option_env!("RANKWIRE_BUILT_FOR") {
        None => quit(format_args!(
            "the preload was built with no mpicc of Open MPI or MPICH, and this program uses {name}. {remedy}"
        )),
        Some(family) if profiling::address("ompi_mpi_comm_world").is_some() == cfg!(mpich) => {
            quit(format_args!(
                "the preload was built for {family}, but this program uses {name}. {remedy}"
            ))
        }
        Some(_) => {}
    }
}

/// # Safety
/// `T` must be the function's type.
#[cold]
pub unsafe fn find<T: Copy>(name: &str) -> T {
    static CHECKED: Once = Once::new();
    CHECKED.call_once(check_family);
    // SAFETY: the caller's promise is the same.
    unsafe { profiling::function(name) }.unwrap_or_else(|error| quit(error))
}

/// Defines a function that calls the real one of this `$symbol`. Error handlers may throw through it.
macro_rules! real {
    ($name:ident = $symbol:expr, ($($argument:ident: $type:ty),*)) => {
        #[allow(non_snake_case, clippy::too_many_arguments)]
        pub unsafe fn $name($($argument: $type),*) -> std::ffi::c_int {
            type Function = unsafe extern "C-unwind" fn($($type),*) -> std::ffi::c_int;
            static REAL: std::sync::LazyLock<Function> =
                // SAFETY: this is the type that MPI declares.
                std::sync::LazyLock::new(|| unsafe { $crate::mpi::find($symbol) });
            // SAFETY: the caller keeps MPI's rules for the function.
            unsafe { REAL($($argument),*) }
        }
    };
}
pub(crate) use real;

macro_rules! functions {
    ($($name:ident $arguments:tt;)+) => {
        $(real!($name = concat!("MPI_", stringify!($name)), $arguments);)+
    };
}

/// Copying an attribute to a duplicate. It is given the handle, the key, and four pointers.
pub type CopyAttribute = extern "C" fn(Handle, c_int, usize, usize, usize, &mut c_int) -> c_int;
pub type DeleteAttribute = extern "C" fn(Handle, c_int, usize, usize) -> c_int;

functions! {
    Add_error_code(class: c_int, code: &mut c_int);
    Add_error_string(code: c_int, text: *const c_char);
    Allreduce(send: *mut u8, receive: *mut u8, count: c_int, datatype: Handle, op: Handle, comm: Handle);
    Comm_call_errhandler(comm: Handle, code: c_int);
    Comm_create_keyval(copy: CopyAttribute, delete: DeleteAttribute, key: &mut c_int, state: usize);
    Comm_dup(comm: Handle, copy: &mut Handle);
    Comm_free(comm: &mut Handle);
    Comm_group(comm: Handle, group: &mut Handle);
    Comm_rank(comm: Handle, rank: &mut c_int);
    Comm_set_attr(comm: Handle, key: c_int, value: usize);
    Comm_size(comm: Handle, size: &mut c_int);
    Comm_test_inter(comm: Handle, flag: &mut c_int);
    Group_free(group: &mut Handle);
    Group_translate_ranks(from: Handle, count: c_int, ranks: *const c_int, to: Handle, translated: *mut c_int);
    Iprobe(source: c_int, tag: c_int, comm: Handle, flag: &mut c_int, status: *mut c_void);
    Pack(data: *mut u8, count: c_int, datatype: Handle, packed: *mut u8, bytes: c_int, position: &mut c_int, comm: Handle);
    Reduce_local(left: *const u8, right: *mut u8, count: c_int, datatype: Handle, op: Handle);
    Type_create_keyval(copy: CopyAttribute, delete: DeleteAttribute, key: &mut c_int, state: usize);
    Type_free(datatype: &mut Handle);
    Type_get_extent_x(datatype: Handle, start: &mut isize, extent: &mut isize);
    Type_get_name(datatype: Handle, name: *mut u8, len: &mut c_int);
    Type_get_true_extent_x(datatype: Handle, start: &mut isize, extent: &mut isize);
    Type_set_attr(datatype: Handle, key: c_int, value: usize);
    Type_size_x(datatype: Handle, size: &mut usize);
    Unpack(packed: *mut u8, bytes: c_int, position: &mut c_int, data: *mut u8, count: c_int, datatype: Handle, comm: Handle);
}

/// How a datatype was made.
pub struct Recipe {
    pub combiner: c_int,
    /// The arguments that are numbers. For a struct: the count, the lengths, the displacements.
    pub numbers: Vec<isize>,
    /// Those that are derived must be freed.
    pub parts: Vec<Handle>,
}

/// # Safety
/// MPI must be running, and `datatype` be one.
pub unsafe fn recipe(datatype: Handle) -> Recipe {
    // MPI refuses the older forms for a type that was made with large counts.
    #[cfg(large_counts)]
    functions! {
        Type_get_envelope_c(datatype: Handle, ints: &mut usize, addresses: &mut usize, large: &mut usize, parts: &mut usize, combiner: &mut c_int);
        Type_get_contents_c(datatype: Handle, a: usize, b: usize, c: usize, d: usize, ints: *mut c_int, addresses: *mut isize, large: *mut isize, parts: *mut Handle);
    }
    #[cfg(not(large_counts))]
    functions! {
        Type_get_envelope(datatype: Handle, ints: &mut c_int, addresses: &mut c_int, parts: &mut c_int, combiner: &mut c_int);
        Type_get_contents(datatype: Handle, a: c_int, b: c_int, c: c_int, ints: *mut c_int, addresses: *mut isize, parts: *mut Handle);
    }
    let (mut combiner, mut ints, mut numbers, mut parts) = (0, Vec::new(), Vec::new(), Vec::new());
    let mut reserve = |lens: [usize; 3]| {
        (ints, numbers, parts) = (vec![0; lens[0]], vec![0; lens[1]], vec![0; lens[2]]);
        (ints.as_mut_ptr(), numbers.as_mut_ptr(), parts.as_mut_ptr())
    };
    // SAFETY: the caller vouches for the type, and the lists are as long as MPI asks for.
    unsafe {
        #[cfg(large_counts)]
        {
            let [mut a, mut b, mut c, mut d] = [0; 4];
            Type_get_envelope_c(datatype, &mut a, &mut b, &mut c, &mut d, &mut combiner);
            if d > 0 {
                let (ints, numbers, parts) = reserve([a, b + c, d]);
                Type_get_contents_c(datatype, a, b, c, d, ints, numbers, numbers.add(b), parts);
            }
        }
        #[cfg(not(large_counts))]
        {
            let [mut a, mut b, mut c] = [0; 3];
            Type_get_envelope(datatype, &mut a, &mut b, &mut c, &mut combiner);
            if c > 0 {
                let (ints, numbers, parts) = reserve([a, b, c].map(|len| len as usize));
                Type_get_contents(datatype, a, b, c, ints, numbers, parts);
            }
        }
    }
    let numbers = ints.into_iter().map(|int| int as isize).chain(numbers).collect();
    Recipe { combiner, numbers, parts }
}
