//! Putting a finished result into candle's graph.
//!
//! A custom op has at most three inputs, and a layer has five. The last three therefore go into a
//! node of their own, whose backward pass picks up what the main one has left for it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use candle_core::{
    CpuStorage, CudaStorage, CustomOp3, DType, Layout, Result, Shape, Storage, Tensor, bail,
};

use crate::memory::{Fresh, Target};

type Three = (Option<Tensor>, Option<Tensor>, Option<Tensor>);

struct Node<B> {
    output: Mutex<Option<Fresh>>,
    backward: B,
}

impl<B> Node<B> {
    fn take(&self) -> Option<(Storage, Shape)> {
        let output = self.output.lock().unwrap_or_else(PoisonError::into_inner).take();
        output.map(Fresh::finish)
    }
}

impl<B: Fn(&Tensor) -> Result<Three>> CustomOp3 for Node<B> {
    fn name(&self) -> &'static str {
        "sparse-vd"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let Some((Storage::Cpu(storage), shape)) = self.take() else {
            bail!("the result is not on the CPU")
        };
        Ok((storage, shape))
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let Some((Storage::Cuda(storage), shape)) = self.take() else {
            bail!("the result is not on a GPU")
        };
        Ok((storage, shape))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor, _: &Tensor, g: &Tensor) -> Result<Three> {
        (self.backward)(g)
    }
}

/// Makes `output` a function of `inputs`. `backward` must give a gradient for each that is tracked.
pub fn attach(
    target: &Target,
    output: Fresh,
    inputs: [Option<&Tensor>; 5],
    backward: impl Fn(&Tensor) -> Result<[Option<Tensor>; 5]> + Send + Sync + 'static,
) -> Result<Tensor> {
    let Some(any) = inputs.into_iter().flatten().find(|input| input.track_op()) else {
        return Ok(output.into_tensor());
    };
    // candle runs a whole backward pass on one thread.
    let left: Arc<Mutex<HashMap<ThreadId, Three>>> = Arc::default();
    let absent = Tensor::zeros((), DType::F32, any.device())?;
    let shared = left.clone();
    let [a, b, c, d, e] = inputs.map(|input| input.unwrap_or(&absent));
    let pick_up = move |_: &Tensor| {
        Ok(shared
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .remove(&thread::current().id())
            .unwrap_or_default())
    };
    let side = c.apply_op3(
        d,
        e,
        Node { output: Some(target.fresh((), DType::F32)?).into(), backward: pick_up },
    )?;
    let zero = absent.clone();
    let tracked = side.track_op();
    let main = move |g: &Tensor| {
        let [a, b, c, d, e] = backward(g)?;
        if tracked {
            left.lock()
                .unwrap_or_else(PoisonError::into_inner)
                .insert(thread::current().id(), (c, d, e));
        }
        Ok((a, b, Some(zero.clone())))
    };
    a.apply_op3(b, &side, Node { output: Some(output).into(), backward: main })
}
