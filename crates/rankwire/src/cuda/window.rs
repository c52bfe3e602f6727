//! One rank's view of GPU memory that another has offered it.

use std::sync::Arc;

use cudarc::driver::sys;

use super::{Gpu, Mapped, Physical, Reservation, driver};
use crate::{Error, Result};

/// Names an allocation from `cudaMalloc` to other processes.
pub(crate) type IpcHandle = [u64; 8];

pub(crate) struct Window {
    pub start: u64,
    _mappings: Vec<Mapped>,
    /// Set if `start` is an opened IPC handle.
    opened_on: Option<Gpu>,
}

impl Window {
    /// Maps pieces of physical memory, of these lengths, end to end.
    pub fn map(gpu: Gpu, pieces: &[(Physical, usize)]) -> Result<Self> {
        let reservation =
            Arc::new(Reservation::new(gpu, pieces.iter().map(|piece| piece.1).sum())?);
        let mut end = 0;
        let map = |(physical, bytes): &(Physical, usize)| {
            end += bytes;
            Mapped::new(&reservation, end - bytes, *bytes, physical)
        };
        let _mappings = pieces.iter().map(map).collect::<Result<_>>()?;
        Ok(Self { start: reservation.start(), _mappings, opened_on: None })
    }

    /// Memory of this process.
    pub fn at(start: u64) -> Self {
        Self { start, _mappings: Vec::new(), opened_on: None }
    }

    /// The handle of the allocation that holds `address`, and where that starts.
    pub fn share(gpu: Gpu, address: u64) -> Result<(IpcHandle, u64)> {
        let (_entered, mut handle) = (gpu.enter()?, sys::CUipcMemHandle { reserved: [0; 64] });
        let (mut start, mut bytes) = (0, 0);
        // SAFETY: the driver writes only to the locals. The address is only looked up.
        let shared = unsafe {
            driver!(cuMemGetAddressRange_v2(&mut start, &mut bytes, address))
                .and_then(|()| driver!(cuIpcGetMemHandle(&mut handle, start)))
        };
        let refuse = |error| {
            Error::invalid(
                "data",
                format_args!("cannot be shared, as only memory from cudaMalloc can: {error}"),
            )
        };
        shared.map(|()| (bytemuck::cast(handle.reserved), start)).map_err(refuse)
    }

    /// Opens a handle from another process.
    pub fn open(gpu: Gpu, handle: IpcHandle) -> Result<Self> {
        let (_entered, mut start) = (gpu.enter()?, 0);
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(handle) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the driver checks the handle, and writes only to `start`.
        unsafe { driver!(cuIpcOpenMemHandle_v2(&mut start, handle, flags))? };
        Ok(Self { start, _mappings: Vec::new(), opened_on: Some(gpu) })
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if let Some(gpu) = self.opened_on {
            // SAFETY: its owners keep it until the work that uses it has finished.
            let _ = gpu
                .enter()
                .and_then(|_entered| unsafe { driver!(cuIpcCloseMemHandle(self.start)) });
        }
    }
}
