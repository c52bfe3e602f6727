//! Arrays whose element type is a value.

use crate::data::{Home, Region, Sealed, extent, gpu_holding};
use crate::element::{Element, Erased};
use crate::ops::{Growing, Resize};
use crate::{Buffer, Data, DataMut, Error, Gpu, Growable, Result, Stream};

/// Contiguous elements anywhere: on the host, on a GPU or in a buffer.
#[derive(Clone, Copy)]
pub struct RawArray<'a> {
    region: Region<'a>,
    element: Element,
}

// SAFETY: it is an address, whose maker has vouched for it on any thread, and buffers are `Sync`.
unsafe impl Send for RawArray<'_> {}
// SAFETY: as above.
unsafe impl Sync for RawArray<'_> {}

impl<'a> RawArray<'a> {
    /// For an argument that a rank has no use for.
    #[inline]
    pub fn empty(element: Element) -> Self {
        Self { region: Region::EMPTY, element }
    }

    /// `len` elements at `start`, which the caller knows to be on `gpu`, or else on the host.
    ///
    /// # Safety
    /// They must be there, and writable if they are used as an output, until the calls on them have
    /// returned. Nothing else may write them meanwhile, or read an output. On a GPU, the contract is
    /// that of [`GpuSlice::from_raw`](crate::GpuSlice::from_raw).
    #[inline(always)]
    pub unsafe fn new(
        start: *mut u8,
        len: usize,
        element: Element,
        gpu: Option<Gpu>,
    ) -> Result<Self> {
        let bytes = extent(start, len, (element.size, element.scalar.layout().1))?;
        let start = if bytes == 0 { std::ptr::dangling_mut::<u128>().cast() } else { start };
        Ok(Self { region: Region { start, len, home: gpu.map_or(Home::Host, Home::Gpu) }, element })
    }

    /// As [`new`](Self::new), and asks the driver where they are. That does not start CUDA. An array
    /// of no elements counts as being on the host, unless `start` is in GPU memory.
    ///
    /// # Safety
    /// As for `new`.
    #[inline]
    pub unsafe fn find(start: *mut u8, len: usize, element: Element) -> Result<Self> {
        let bytes = extent(start, len, (element.size, 1))?;
        // SAFETY: the caller's promise is the same.
        unsafe { Self::new(start, len, element, gpu_holding(start, len, bytes.max(1))?) }
    }

    /// As [`new`](Self::new), within this rank's part of `buffer`. Peers can then reach them.
    ///
    /// # Safety
    /// As for `new`.
    #[inline]
    pub unsafe fn within(
        buffer: &'a Buffer<Erased>,
        start: *mut u8,
        len: usize,
        element: Element,
    ) -> Result<Self> {
        let (whole, bytes) =
            (buffer.region(), extent(start, len, (element.size, element.scalar.layout().1))?);
        let offset = (start as usize).checked_sub(whole.start as usize);
        if offset.is_none_or(|offset| offset + bytes > whole.len * buffer.element.size) {
            return Err(Error::invalid(
                "start",
                format!("and the {len} elements from there are not in the buffer"),
            ));
        }
        Ok(Self { region: Region { start, len, ..whole }, element })
    }

    /// `len` of this rank's elements of `buffer`, from number `start` on.
    ///
    /// # Safety
    /// Nothing else may write them until the calls on them have returned, or read an output.
    #[inline(always)]
    pub unsafe fn view(buffer: &'a Buffer<Erased>, start: usize, len: usize) -> Result<Self> {
        let start = buffer.view(start..start.saturating_add(len))?.region().start;
        Ok(Self { region: Region { start, len, ..buffer.region() }, element: buffer.element })
    }

    /// The address of the first element.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.region.start
    }

    /// How many bytes the elements take.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.region.len * self.element.size
    }

    /// The GPU that it is on, if any.
    #[inline]
    pub fn gpu(&self) -> Option<Gpu> {
        self.region.gpu()
    }

    /// Whether it shares a byte with `other`.
    #[inline]
    pub fn overlaps(&self, other: &RawArray) -> bool {
        self.region.overlaps(self.element, &other.region, other.element)
    }

    /// Copies `source`, which is as long and apart from it, after the work on `stream`. Done on return.
    pub fn copy_from(&mut self, source: &RawArray, stream: &Stream) -> Result<()> {
        source.element.check("source", self.element)?;
        let (own, other) = (self.region, source.region);
        let problem = match () {
            () if other.len != own.len => format!("has {} elements, not {}", other.len, own.len),
            () if self.overlaps(source) => "overlaps the target".into(),
            () if own.gpu().and(other.gpu()).is_some() => "and the target are both on a GPU".into(),
            () => {
                own.check().and(other.check())?;
                let on_gpu = if own.gpu().is_some() { own } else { other };
                // SAFETY: both are this long, and at most one is on a GPU.
                return unsafe { on_gpu.copy(own.start, other.start, self.bytes(), stream) };
            }
        };
        Err(Error::invalid("source", problem))
    }
}

impl Sealed for RawArray<'_> {
    #[inline(always)]
    fn region(&self) -> Region<'_> {
        self.region
    }
}

impl Data for RawArray<'_> {
    type Item = Erased;

    #[inline(always)]
    fn element(&self) -> Element {
        self.element
    }
}

impl DataMut for RawArray<'_> {}

/// A `Vec` of erased elements, for [`Group::migrate`](crate::Group::migrate) to fill.
pub struct HostArray {
    /// Aligned for any number.
    words: Vec<u128>,
    len: usize,
    element: Element,
}

impl HostArray {
    /// With no elements yet.
    pub fn new(element: Element) -> Self {
        Self { words: Vec::new(), len: 0, element }
    }

    /// The elements.
    pub fn as_bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len * self.element.size]
    }
}

impl Resize for HostArray {
    fn set_len(&mut self, len: usize) {
        self.words.resize((len * self.element.size).div_ceil(size_of::<u128>()), 0);
        self.len = len;
    }
}

impl Sealed for HostArray {
    fn region(&self) -> Region<'_> {
        Region { len: self.len, ..self.words.region() }
    }

    fn region_mut(&mut self) -> Region<'_> {
        Region { len: self.len, ..self.words.region_mut() }
    }
}

impl Data for HostArray {
    type Item = Erased;

    fn element(&self) -> Element {
        self.element
    }
}

impl DataMut for HostArray {}

impl Growable for HostArray {
    fn growing(&mut self) -> Growing<'_, Erased> {
        Growing::Host(self)
    }
}
