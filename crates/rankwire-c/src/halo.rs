//! Cartesian and indexed halos.

use rankwire::bindings::RawArray;
use rankwire::{Fields, Group, Halo, Order, Result, Stream};

use crate::argument::{choice, list, optional_list};
use crate::array::rankwire_array;
use crate::composite::Few;
use crate::grid::{RANKWIRE_MAX_DIMENSIONS, along, padded, rankwire_grid};
use crate::group::{answer, rankwire_group, together, together_as};
use crate::handle::{exclusive, kind, shared, vacancy};
use crate::status::{guarded, rankwire_status};
use crate::stream::{open_stream, rankwire_stream};

/// Which elements of a rank's arrays are ghosts, and whose elements they are copies of. One serves
/// any type and either kind of memory. Its calls are collective, on the group that planned it.
pub enum rankwire_halo {}
kind!(rankwire_halo, halo, Halo);

/// Which dimension of an array is contiguous in memory.
pub type rankwire_order = u32;
/// The last, as in C.
pub const RANKWIRE_ROW_MAJOR: rankwire_order = 0;
/// The first, as in Fortran.
pub const RANKWIRE_COLUMN_MAJOR: rankwire_order = 1;

/// How a Cartesian halo differs from the default, which is all zeros.
#[repr(C)]
pub struct rankwire_halo_options {
    /// How many ghosts there are on each side, in each dimension. NULL for 1.
    widths: *const usize,
    /// Whether the edges and corners are filled as well as the faces.
    corners: bool,
    order: rankwire_order,
}

/// The arrays that a halo is for, ghosts included.
#[repr(C)]
pub struct rankwire_halo_info {
    /// How many elements they have.
    cells: usize,
    /// Their extents, and then zeros. An indexed halo has one dimension.
    shape: [usize; RANKWIRE_MAX_DIMENSIONS],
}

/// One array of an exchange.
#[repr(C)]
pub struct rankwire_field {
    data: rankwire_array,
    /// Left at zero, or for an indexed halo what is added to each ghost, as at a periodic boundary.
    shifts: rankwire_array,
}

/// Plans the halo around this rank's `block` of so many cells in each dimension. Collective. An
/// array holds the block with its ghosts on both sides. Ghosts past an edge are left alone. `options`
/// may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_halo_create(
    grid: *const rankwire_grid,
    group: *mut rankwire_group,
    block: *const usize,
    options: Option<&rankwire_halo_options>,
    halo: Option<&mut *mut rankwire_halo>,
) -> rankwire_status {
    let halo = vacancy("halo", halo);
    let usual = rankwire_halo_options {
        widths: std::ptr::null(),
        corners: false,
        order: RANKWIRE_ROW_MAJOR,
    };
    let &rankwire_halo_options { widths, corners, order } = options.unwrap_or(&usual);
    let orders =
        [(RANKWIRE_ROW_MAJOR, Order::RowMajor), (RANKWIRE_COLUMN_MAJOR, Order::ColumnMajor)];
    together(
        group,
        |_| {
            let grid = shared("grid", grid)?;
            // SAFETY: C vouches for the lists.
            let (block, widths) = unsafe {
                let widths = optional_list("widths", widths, grid.extents().len())?;
                (along(&grid, "block", block)?, widths)
            };
            Ok((halo?, grid, block, widths, choice("order", order, &orders)?.1))
        },
        |group, (halo, grid, block, widths, order)| {
            let mut builder = grid.halo(block).order(order);
            if let Some(widths) = widths {
                builder = builder.widths(widths);
            }
            if corners { builder.corners() } else { builder }
                .plan(group)
                .map(|made| halo.fill(made))
        },
    )
}

/// Plans a halo for arrays that hold the elements with the ids in `owned`, and then a ghost for each
/// id in `needed`. Collective. Each id that is needed must be owned once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_halo_create_indexed(
    group: *mut rankwire_group,
    owned: *const u64,
    owned_count: usize,
    needed: *const u64,
    needed_count: usize,
    halo: Option<&mut *mut rankwire_halo>,
) -> rankwire_status {
    let halo = vacancy("halo", halo);
    together(
        group,
        // SAFETY: C vouches for the lists.
        |_| unsafe {
            Ok((halo?, list("owned", owned, owned_count)?, list("needed", needed, needed_count)?))
        },
        |group, (halo, owned, needed)| {
            group.indexed_halo(owned, needed).map(|made| halo.fill(made))
        },
    )
}

/// Plans it again as an indexed halo, and keeps its memory. If that fails, it stays as it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_halo_rebuild(
    halo: *mut rankwire_halo,
    group: *mut rankwire_group,
    owned: *const u64,
    owned_count: usize,
    needed: *const u64,
    needed_count: usize,
) -> rankwire_status {
    together(
        group,
        // SAFETY: C vouches for the lists.
        |_| unsafe {
            let ids = (list("owned", owned, owned_count)?, list("needed", needed, needed_count)?);
            Ok((exclusive("halo", halo)?, ids))
        },
        |group, (mut halo, (owned, needed))| halo.rebuild(group, owned, needed),
    )
}

/// The size and shape of this rank's arrays.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_halo_describe(
    halo: *mut rankwire_halo,
    info: Option<&mut rankwire_halo_info>,
) -> rankwire_status {
    answer("info", info, || {
        let halo = exclusive("halo", halo)?;
        Ok(rankwire_halo_info { cells: halo.cells(), shape: padded(halo.shape()) })
    })
}

#[inline(always)]
fn on_field(
    (halo, group): (*mut rankwire_halo, *mut rankwire_group),
    field: &rankwire_array,
    stream: *const rankwire_stream,
    call: impl FnOnce(&mut Halo, &mut Group, &mut RawArray, &Stream) -> Result<()>,
) -> rankwire_status {
    guarded(|| {
        let (group, mut hold) = (&mut *exclusive("group", group)?, None);
        let mut halo = exclusive("halo", halo).map_err(|error| group.refuse_exchange(error))?;
        let stream = open_stream(stream).map_err(|error| group.refuse_exchange(error))?;
        // SAFETY: the hold lasts for the call.
        match unsafe { field.read("field", || group.gpu().map(Some), &mut hold) } {
            Ok(mut field) => call(&mut halo, group, &mut field, &stream),
            Err(error) => Err(group.refuse_exchange(*error)),
        }
    })
}

/// # Safety
/// `fields` must be null or have `count` entries.
unsafe fn on_fields(
    refuse: fn(&mut Group, rankwire::Error) -> rankwire::Error,
    (halo, group): (*mut rankwire_halo, *mut rankwire_group),
    (fields, count): (*const rankwire_field, usize),
    stream: *const rankwire_stream,
    call: impl FnOnce(&mut Halo, &mut Group, Fields, &Stream) -> Result<()>,
) -> rankwire_status {
    let mut open = Few::new();
    together_as(
        refuse,
        group,
        |group| {
            // SAFETY: the caller vouches for the list.
            for rankwire_field { data, shifts } in unsafe { list("fields", fields, count) }? {
                let shifts = (!shifts.is_absent()).then(|| shifts.open("shifts", group));
                open.push((data.open("data", group)?, shifts.transpose()?));
            }
            Ok((exclusive("halo", halo)?, &mut open, open_stream(stream)?))
        },
        |group, (mut halo, open, stream)| {
            let fields = open.iter_mut().fold(Fields::new(), |all, (data, shifts)| match shifts {
                Some(shifts) => all.with_shifted(&mut **data, &**shifts),
                None => all.with(&mut **data),
            });
            call(&mut halo, group, fields, &stream)
        },
    )
}

/// Fills the ghosts of `field`.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_halo_exchange(
    halo: *mut rankwire_halo,
    group: *mut rankwire_group,
    field: rankwire_array,
    stream: *const rankwire_stream,
) -> rankwire_status {
    on_field((halo, group), &field, stream, |halo, group, field, stream| {
        halo.exchange(group, field, stream)
    })
}

/// Fills the ghosts of up to 32 fields, of any types, in one kind of memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_halo_exchange_fields(
    halo: *mut rankwire_halo,
    group: *mut rankwire_group,
    fields: *const rankwire_field,
    count: usize,
    stream: *const rankwire_stream,
) -> rankwire_status {
    let call = |halo: &mut Halo, group: &mut _, all: Fields, on: &_| halo.exchange(group, all, on);
    // SAFETY: C vouches for the list.
    unsafe { on_fields(Group::refuse_exchange, (halo, group), (fields, count), stream, call) }
}

/// The first half of an exchange, which sends. Until the second, the ghosts belong to the halo. All
/// other elements are free, and other calls can be made.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_halo_start(
    halo: *mut rankwire_halo,
    group: *mut rankwire_group,
    fields: *const rankwire_field,
    count: usize,
    stream: *const rankwire_stream,
) -> rankwire_status {
    let call = |halo: &mut Halo, group: &mut _, all: Fields, on: &_| halo.start(group, all, on);
    // SAFETY: C vouches for the list.
    unsafe { on_fields(Group::refuse_exchange, (halo, group), (fields, count), stream, call) }
}

/// The second half, with the same fields and stream. After a bad handle, it can be called again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rankwire_halo_finish(
    halo: *mut rankwire_halo,
    group: *mut rankwire_group,
    fields: *const rankwire_field,
    count: usize,
    stream: *const rankwire_stream,
) -> rankwire_status {
    let call = |halo: &mut Halo, group: &mut _, all: Fields, on: &_| halo.finish(group, all, on);
    // The other ranks may finish with no round, in which they could be told.
    // SAFETY: C vouches for the list.
    unsafe { on_fields(|_, error| error, (halo, group), (fields, count), stream, call) }
}

/// For an indexed halo: adds each ghost to the element that it is a copy of, in a fixed order.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_halo_add_back(
    halo: *mut rankwire_halo,
    group: *mut rankwire_group,
    field: rankwire_array,
    stream: *const rankwire_stream,
) -> rankwire_status {
    on_field((halo, group), &field, stream, |halo, group, field, stream| {
        halo.add_back(group, field, stream)
    })
}
