//! candle's devices and tensors as those of `sparse-vd`.

use std::ops::Deref;
use std::sync::OnceLock;

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Error, Result, Shape, Storage, Tensor, bail};
use sparse_vd::tensor::{ALIGNMENT, Layout};
use sparse_vd::{CpuOptions, Device, MAX_DIMENSION, Precision, View, ViewMut};

/// A device on candle's threads or on its stream.
pub struct Target {
    pub device: Device,
    owner: candle_core::Device,
    _workspace: Option<Storage>,
}

/// Memory that no tensor holds yet, and that an op may therefore write.
pub struct Fresh {
    pub storage: Storage,
    pub shape: Shape,
}

impl Fresh {
    /// Ends the writing.
    pub fn finish(self) -> (Storage, Shape) {
        let storage = self.storage;
        #[cfg(feature = "cuda")]
        let storage = crate::cuda::written(storage);
        (storage, self.shape)
    }

    pub fn into_tensor(self) -> Tensor {
        let (storage, shape) = self.finish();
        Tensor::from_storage(storage, shape, BackpropOp::none(), false)
    }
}

/// A contiguous tensor that no variable's `set` can change meanwhile.
pub struct Locked<'a> {
    tensor: &'a Tensor,
    storage: Box<dyn Deref<Target = Storage> + 'a>,
}

pub fn lock(tensor: &Tensor) -> Locked<'_> {
    Locked { tensor, storage: Box::new(tensor.storage_and_layout().0) }
}

/// A matrix's rows and columns, or `None` for a workspace.
type Form = Option<[usize; 2]>;

impl Target {
    /// For products of this tensor's type, on its device.
    pub fn of(tensor: &Tensor) -> Result<Self> {
        static CPU: OnceLock<std::result::Result<Device, String>> = OnceLock::new();
        let (device, workspace) = match tensor.device() {
            candle_core::Device::Cpu => {
                let options = || CpuOptions {
                    threads: Some(candle_core::utils::get_num_threads()),
                    simd: None,
                };
                (
                    CPU.get_or_init(|| {
                        Device::cpu_with(options()).map_err(|error| error.to_string())
                    })
                    .clone()
                    .map_err(Error::Msg)?,
                    None,
                )
            }
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(gpu) => {
                crate::cuda::device(gpu).map(|(device, room)| (device, Some(room)))?
            }
            other => bail!(
                "sparse-vd runs on the CPU, and with its `cuda` feature on CUDA, not on {other:?}"
            ),
        };
        let precision = match tensor.dtype() {
            DType::F32 => Precision::F32,
            DType::BF16 => Precision::Bf16,
            DType::F16 => Precision::F16,
            other => bail!("sparse-vd computes in f32, bf16 and f16, not {other:?}"),
        };
        Ok(Self {
            device: device.with_precision(precision).map_err(Error::wrap)?,
            owner: tensor.device().clone(),
            _workspace: workspace,
        })
    }

    pub fn fresh(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Fresh> {
        let shape = shape.into();
        let storage = match (&self.owner, dtype) {
            #[cfg(feature = "cuda")]
            (candle_core::Device::Cuda(gpu), _) => crate::cuda::allocate(gpu, &shape, dtype)?,
            (_, DType::F64) => Storage::Cpu(CpuStorage::F64(vec![0.0; shape.elem_count()])),
            _ => Storage::Cpu(CpuStorage::F32(vec![0.0; shape.elem_count()])),
        };
        Ok(Fresh { storage, shape })
    }

    /// Room for a workspace of this shape, and for aligning it.
    pub fn workspace(&self, [rows, cols]: [usize; 2]) -> Result<Fresh> {
        self.fresh((rows + 1) * cols / size_of::<f32>(), DType::F32)
    }

    fn layout(&self, address: u64, dtype: DType, len: usize, form: Form) -> Result<Layout> {
        let [rows, cols] =
            form.unwrap_or([(len * size_of::<f32>() / ALIGNMENT).saturating_sub(1), ALIGNMENT]);
        if rows.max(cols) > MAX_DIMENSION || form.is_some() && rows * cols != len {
            bail!("a tensor has {len} values, but should have {rows}x{cols}");
        }
        let (dtype, alignment) = match dtype {
            DType::F32 if form.is_none() => (sparse_vd::DType::U8, ALIGNMENT as u64),
            DType::F32 => (sparse_vd::DType::F32, 1),
            DType::F64 => (sparse_vd::DType::F64, 1),
            DType::BF16 => (sparse_vd::DType::Bf16, 1),
            DType::F16 => (sparse_vd::DType::F16, 1),
            other => bail!("sparse-vd takes no {other:?}"),
        };
        let address = address.next_multiple_of(alignment).max(ALIGNMENT as u64);
        Ok(Layout { location: self.device.location(), address, dtype, rows, cols, pitch: cols })
    }

    pub fn view<'a>(
        &self,
        Locked { tensor, storage }: &'a Locked<'_>,
        form: Form,
    ) -> Result<View<'a>> {
        if !(tensor.is_contiguous() && tensor.device().same_device(&self.owner)) {
            bail!("expected a contiguous tensor on {:?}, not {tensor:?}", self.owner);
        }
        let (base, len) = match &***storage {
            Storage::Cpu(CpuStorage::F32(values)) => (values.as_ptr() as u64, values.len()),
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => crate::cuda::address(storage)?,
            _ => bail!("sparse-vd takes f32 on the CPU, not {:?}", tensor.dtype()),
        };
        // `Tensor::from_storage` is safe, and checks nothing.
        if tensor.elem_count() > len.saturating_sub(tensor.layout().start_offset()) {
            bail!("{:?} reaches past the {len} values of its storage", tensor.shape());
        }
        let address =
            base + (tensor.layout().start_offset() * tensor.dtype().size_in_bytes()) as u64;
        // SAFETY: the layout lies within the tensor, and the lock keeps writers out.
        self.layout(address, tensor.dtype(), tensor.elem_count(), form)
            .map(|layout| unsafe { View::from_layout(layout) })
    }

    pub fn view_mut<'a>(&self, fresh: &'a mut Fresh, form: Form) -> Result<ViewMut<'a>> {
        let address = match &mut fresh.storage {
            Storage::Cpu(CpuStorage::F32(values)) => values.as_mut_ptr() as u64,
            Storage::Cpu(CpuStorage::F64(values)) => values.as_mut_ptr() as u64,
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => crate::cuda::address(storage)?.0,
            _ => bail!("this memory was not made here"),
        };
        let layout = self.layout(address, fresh.storage.dtype(), fresh.shape.elem_count(), form)?;
        // SAFETY: the layout lies within the storage, and this borrow is the only way to it.
        Ok(unsafe { ViewMut::from_layout(layout) })
    }
}
