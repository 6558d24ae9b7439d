//! GPU memory that is a slice to cudarc and a buffer to Ferrolane.

use std::{
    any::Any,
    fmt,
    mem::ManuallyDrop,
    sync::{Arc, OnceLock},
};

use cudarc::driver::{
    CudaEvent, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceRepr,
    DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
    sys::{self, CUdeviceptr},
};
use ferrolane::{Buffer, Context, Element, MemoryType, Result, Slice};

use crate::device_error;

/// An array in GPU memory. cudarc's copies and launches take it as they take a [`CudaSlice`], and
/// Ferrolane's operations take it as they take a [`Buffer`].
///
/// It may be dropped at any time. The memory is freed once cudarc's work on it has finished, and no
/// operation, region or peer can reach it. Elements that are read and written at once have
/// unspecified values.
pub struct CudaBuffer<T> {
    /// It owns no memory, so it must never be dropped or lent as `&mut`.
    alias: ManuallyDrop<CudaSlice<T>>,
    buffer: Buffer,
    last_use: Arc<OnceLock<CudaEvent>>,
}

/// What the [`Buffer`] keeps. Ferrolane drops it where blocking does no harm.
struct Owner {
    last_use: Arc<OnceLock<CudaEvent>>,
    _memory: Box<dyn Any + Send + Sync>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        // cudarc's own wait would return an earlier call's error instead of waiting.
        let Some(event) = self.last_use.get() else { return };
        // SAFETY: the event keeps its context alive. If a call fails, the context runs no more work.
        unsafe {
            if sys::cuCtxPushCurrent_v2(event.context().cu_ctx()).result().is_ok() {
                sys::cuEventSynchronize(event.cu_event());
                sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut());
            }
        }
    }
}

impl<T: DeviceRepr + Element + 'static> CudaBuffer<T> {
    /// Allocates `len` zeroes on the stream's GPU, in memory that peers can map.
    pub fn zeros(context: &Context, stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        let gpu = stream.context();
        gpu.bind_to_thread().map_err(device_error)?;
        let bytes = len.saturating_mul(size_of::<T>());
        let memory = context.alloc_on(MemoryType::Cuda, bytes, gpu.ordinal() as u32)?;
        let address = memory.as_ptr() as CUdeviceptr;
        // SAFETY: it is a new allocation of this size, whose zeroes have arrived.
        unsafe { Self::new(context, stream, (address, len), Box::new(memory)) }
    }

    /// Like [`zeros`](Self::zeros), but it is a copy of `source`, made on that one's stream. It returns
    /// when the copy has finished.
    pub fn copy_of(context: &Context, source: &impl DevicePtr<T>) -> Result<Self> {
        let stream = source.stream();
        let mut copy = Self::zeros(context, stream, source.len())?;
        let copied = stream.memcpy_dtod(source, &mut copy).and_then(|()| stream.synchronize());
        copied.map(|()| copy).map_err(device_error)
    }

    /// Takes a slice over with no copy, once the work on it has finished.
    ///
    /// cudarc allocates from the GPU's default pool, which no peer can map. So this suits the local
    /// side of puts and gets. Expose and send the other kinds.
    pub fn adopt(context: &Context, mut slice: CudaSlice<T>) -> Result<Self> {
        let (stream, len) = (slice.stream().clone(), slice.len());
        // This makes its stream wait for the other streams that use it.
        let address = slice.device_ptr_mut(&stream).0;
        stream.synchronize().map_err(device_error)?;
        // SAFETY: the slice owns its elements, and nothing else can use them any more.
        unsafe { Self::new(context, &stream, (address, len), Box::new(slice)) }
    }

    /// # Safety
    /// `memory` owns `len` elements at `address`, on the stream's GPU, and no work on them is pending.
    unsafe fn new(
        context: &Context,
        stream: &Arc<CudaStream>,
        (address, len): (CUdeviceptr, usize),
        memory: Box<dyn Any + Send + Sync>,
    ) -> Result<Self> {
        let last_use = Arc::<OnceLock<_>>::default();
        let owner = Owner { last_use: last_use.clone(), _memory: memory };
        // SAFETY: the owner keeps the memory for the buffer, and the buffer for the alias. Any bytes
        // are a `T`, and the CPU has no reference to them.
        unsafe {
            let buffer = context.register(address as *mut u8, len * size_of::<T>(), owner)?;
            let alias = ManuallyDrop::new(stream.upgrade_device_ptr(address, len));
            Ok(Self { alias, buffer, last_use })
        }
    }

    /// A copy of its elements, after cudarc's work on them.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let stream = self.stream();
        let _reading = self.device_ptr(stream);
        stream.synchronize().map_err(device_error)?;
        self.buffer.to_elements()
    }
}

impl<T> CudaBuffer<T> {
    /// Its bytes, for Ferrolane. Clones keep the memory alive.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// Its elements, for cudarc to read.
    pub fn as_view(&self) -> CudaView<'_, T> {
        self.alias.as_view()
    }

    /// Its elements, for cudarc to write.
    pub fn as_view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.alias.as_view_mut()
    }
}

impl<T> Drop for CudaBuffer<T> {
    fn drop(&mut self) {
        let stream = self.stream().clone();
        // An error that cudarc has kept would stop the next calls here. It stays the program's.
        let earlier = stream.context().check_err();
        // SAFETY: the field is not used again. Leaking makes its stream wait for the others that use it.
        unsafe { ManuallyDrop::take(&mut self.alias) }.leak();
        match stream.record_event(None) {
            Ok(event) => _ = self.last_use.set(event),
            // The error may be that of an earlier call, with the work still running.
            Err(error) => {
                let _ = stream.synchronize();
                stream.context().record_err::<()>(Err(error));
            }
        }
        stream.context().record_err(earlier);
    }
}

impl<T> fmt::Debug for CudaBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaBuffer({} of {})", self.len(), std::any::type_name::<T>())
    }
}

impl<'a, T> From<&'a CudaBuffer<T>> for Slice<'a> {
    fn from(whole: &'a CudaBuffer<T>) -> Self {
        whole.buffer().into()
    }
}

impl<T> DeviceSlice<T> for CudaBuffer<T> {
    fn len(&self) -> usize {
        self.alias.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.alias.stream()
    }
}

impl<T> DevicePtr<T> for CudaBuffer<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.alias.device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for CudaBuffer<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.alias.device_ptr_mut(stream)
    }
}

// SAFETY: cudarc's own implementation pushes the argument.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b CudaBuffer<T>> for LaunchArgs<'a> {
    fn arg(&mut self, arg: &'b CudaBuffer<T>) -> &mut Self {
        self.arg(&*arg.alias)
    }
}

// SAFETY: as above. That implementation does not move out of the slice.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut CudaBuffer<T>> for LaunchArgs<'a> {
    fn arg(&mut self, arg: &'b mut CudaBuffer<T>) -> &mut Self {
        self.arg(&mut *arg.alias)
    }
}
