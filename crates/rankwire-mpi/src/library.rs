//! The MPI library, in either of the two binary interfaces that MPIs share: Open MPI's, whose handles
//! are addresses, and MPICH's, whose handles are 32-bit numbers. Both are passed in a word.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_LAZY, RTLD_NOW};
use rankwire::{Error, Result};

/// MPI may write only its low half.
pub type Handle = usize;

const SETTING: &str = "RANKWIRE_MPI_LIBRARY";
/// Every MPI defines it, and tools do not.
const LANDMARK: &str = "PMPI_Initialized";
const OPEN_MPI: &str = "libmpi.so.40";
/// MPICH's own name, which Intel MPI and MVAPICH share, then Debian's and Cray's.
const MPICH: [&str; 3] = ["libmpi.so.12", "libmpich.so.12", "libmpi_cray.so.12"];

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)+) => {
        #[expect(non_snake_case)]
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> c_int,)+
        }

        impl Functions {
            fn find() -> Result<Self> {
                // SAFETY: the table has the types that MPI declares.
                Ok(Self { $($name: unsafe { function(stringify!($name))? },)+ })
            }
        }
    };
}

functions! {
    MPI_Abort(Handle, c_int);
    MPI_Allgather(*const u8, c_int, Handle, *mut u8, c_int, Handle, Handle);
    MPI_Cancel(*mut Handle);
    MPI_Comm_dup(Handle, *mut Handle);
    MPI_Comm_free(*mut Handle);
    MPI_Comm_rank(Handle, *mut c_int);
    MPI_Comm_set_errhandler(Handle, Handle);
    MPI_Comm_size(Handle, *mut c_int);
    MPI_Comm_test_inter(Handle, *mut c_int);
    MPI_Error_string(c_int, *mut c_char, *mut c_int);
    MPI_Finalize();
    MPI_Finalized(*mut c_int);
    MPI_Get_library_version(*mut c_char, *mut c_int);
    MPI_Improbe(c_int, c_int, Handle, *mut c_int, *mut Handle, usize);
    MPI_Imrecv(*mut u8, c_int, Handle, *mut Handle, *mut Handle);
    MPI_Init_thread(*mut c_int, *mut c_void, c_int, *mut c_int);
    MPI_Initialized(*mut c_int);
    MPI_Irecv(*mut u8, c_int, Handle, c_int, c_int, Handle, *mut Handle);
    MPI_Is_thread_main(*mut c_int);
    MPI_Isend(*const u8, c_int, Handle, c_int, c_int, Handle, *mut Handle);
    MPI_Issend(*const u8, c_int, Handle, c_int, c_int, Handle, *mut Handle);
    MPI_Query_thread(*mut c_int);
    MPI_Test(*mut Handle, *mut c_int, usize);
    MPI_Wait(*mut Handle, usize);
}

/// Calls MPI and turns its status into a `Result`. It needs an `unsafe` block.
macro_rules! mpi {
    ($library:expr, $function:ident($($argument:expr),*)) => {
        $library.check(stringify!($function), ($library.functions.$function)($($argument),*))
    };
}
pub(crate) use mpi;

pub struct Library {
    pub functions: Functions,
    /// As in "Open MPI v5.0.8".
    pub name: String,
    pub is_open_mpi: bool,
    pub world: Handle,
    pub no_communicator: Handle,
    pub byte: Handle,
    pub errors_return: Handle,
    pub any_source: c_int,
    pub ignore_status: usize,
    /// The bits of a word that a handle has.
    pub handle_mask: usize,
}

/// As the whole process sees it: a program that links Open MPI has its own copies of the handles.
pub fn symbol<T: Copy>(name: &str) -> Option<T> {
    // SAFETY: callers name the type that MPI declares, and the library is never unloaded.
    unsafe { unix::Library::this().get::<T>(name) }.ok().map(|symbol| *symbol)
}

fn unusable(problem: impl std::fmt::Display) -> Error {
    Error::Network(format!("this MPI library cannot be used: {problem}"))
}

fn open(name: &str) -> Result<(), String> {
    // SAFETY: an MPI library does nothing when it is loaded. Its plug-ins need its symbols.
    let opened = unsafe { unix::Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL) };
    opened
        .map(std::mem::forget)
        .map_err(|error| std::error::Error::source(&error).unwrap_or(&error).to_string())
}

/// The profiling twin of an MPI function, from the MPI library itself. No preloaded library sees its
/// calls, not even one that defines both names.
///
/// # Safety
/// `T` must be the function's type.
pub unsafe fn function<T: Copy>(name: &str) -> Result<T> {
    static HOME: LazyLock<Result<unix::Library>> = LazyLock::new(|| load().map(|()| home()));
    let home = HOME.as_ref().map_err(Error::clone)?;
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    let found = unsafe { home.get::<T>(format!("P{name}")) };
    found.map(|symbol| *symbol).map_err(|_| unusable(format_args!("it lacks P{name}")))
}

/// The library at `path`, if the process has it already.
fn reopen(path: &OsStr, flags: c_int) -> Option<unix::Library> {
    // SAFETY: nothing is loaded, so no code runs.
    unsafe { unix::Library::open(Some(path), RTLD_LAZY | libc::RTLD_NOLOAD | flags) }.ok()
}

/// What defines the `LANDMARK`: a shared library, or else the program.
fn home() -> unix::Library {
    // SAFETY: zeros are a valid `Dl_info`, and its name is a string if it is not null.
    let path = symbol(LANDMARK).and_then(|address| unsafe {
        let mut info = std::mem::zeroed::<libc::Dl_info>();
        libc::dladdr(address, &mut info);
        (!info.dli_fname.is_null()).then(|| CStr::from_ptr(info.dli_fname))
    });
    path.and_then(|path| reopen(OsStr::from_bytes(path.to_bytes()), 0))
        .unwrap_or_else(unix::Library::this)
}

/// Whether the process has an MPI. One that only a plug-in sees, such as mpi4py's, is shown to all.
fn is_loaded() -> bool {
    let is_seen = || symbol::<*const c_void>(LANDMARK).is_some();
    is_seen() || {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
        let paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
        paths
            .filter(|path| path.rsplit('/').next().is_some_and(|name| name.starts_with("libmpi")))
            .any(|path| {
                reopen(path.as_ref(), RTLD_GLOBAL).map(std::mem::forget).is_some() && is_seen()
            })
    }
}

fn load() -> Result<()> {
    if is_loaded() {
        return Ok(());
    }
    if let Some(value) = std::env::var(SETTING).ok().filter(|value| !value.trim().is_empty()) {
        return open(value.trim()).map_err(|problem| Error::Setting {
            name: SETTING,
            value,
            problem,
        });
    }
    let names = match ["OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS"]
        .map(|name| std::env::var_os(name).is_some())
    {
        [true, _] => vec![OPEN_MPI],
        [_, true] => MPICH.to_vec(),
        _ => [&MPICH[..], &[OPEN_MPI]].concat(),
    };
    names.iter().find_map(|name| open(name).ok()).ok_or_else(|| {
        Error::Network(format!(
            "no MPI library was found as {}. Add its folder to LD_LIBRARY_PATH, or set {SETTING} to its path",
            names.join(" or ")
        ))
    })
}

impl Library {
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: LazyLock<Result<Library>> = LazyLock::new(Library::new);
        LIBRARY.as_ref().map_err(Error::clone)
    }

    fn new() -> Result<Self> {
        let functions = Functions::find()?;
        // SAFETY: this may be called at any time, and writes a string.
        let version = text(|text, len| unsafe { (functions.MPI_Get_library_version)(text, len) });
        let name = version
            .split([',', '\n'])
            .next()
            .unwrap_or_default()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        let open_mpi = [
            "ompi_mpi_comm_world",
            "ompi_mpi_comm_null",
            "ompi_mpi_byte",
            "ompi_mpi_errors_return",
        ]
        .map(crate::profiling::address);
        let ([world, no_communicator, byte, errors_return], any_source, ignore_status, handle_mask) =
            match open_mpi {
                _ if has_standard_interface() => {
                    return Err(unusable("it is a libmpi_abi. Use the libmpi beside it"));
                }
                [Some(world), Some(null), Some(byte), Some(errors)] => {
                    ([world, null, byte, errors], -1, 0, usize::MAX)
                }
                _ if ["MPICH", "Intel", "MVAPICH"]
                    .iter()
                    .any(|family| version.contains(family)) =>
                {
                    ([0x4400_0000, 0x0400_0000, 0x4c00_010d, 0x5400_0001], -2, 1, u32::MAX as usize)
                }
                _ => {
                    return Err(unusable(format_args!(
                        "{name} is neither Open MPI nor a relative of MPICH"
                    )));
                }
            };
        Ok(Self {
            functions,
            name,
            is_open_mpi: open_mpi[0].is_some(),
            world,
            no_communicator,
            byte,
            errors_return,
            any_source,
            ignore_status,
            handle_mask,
        })
    }

    #[inline]
    pub fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: this writes a string.
        let message =
            text(|text, len| unsafe { (self.functions.MPI_Error_string)(status, text, len) });
        Err(Error::Network(format!("{call}: {message}")))
    }

    /// It must have been started.
    pub fn is_cuda_aware(&self) -> bool {
        // SAFETY: both kinds of MPI declare it so.
        symbol::<unsafe extern "C" fn() -> c_int>("MPIX_Query_cuda_support")
            .is_some_and(|query| unsafe { query() } == 1)
    }
}

/// MPI 5 has a third interface, with other handles.
fn has_standard_interface() -> bool {
    let (mut major, mut minor) = (-1, -1);
    let query =
        symbol::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("MPI_Abi_get_version");
    // SAFETY: this may be called at any time, and writes only to the locals.
    query.is_some_and(|query| unsafe { query(&mut major, &mut minor) } == 0 && major > 0)
}

/// No MPI's strings are longer than MPICH's version.
fn text(write: impl FnOnce(*mut c_char, *mut c_int) -> c_int) -> String {
    let mut bytes = [0u8; 8193];
    write(bytes.as_mut_ptr().cast(), &mut 0);
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into()
}
