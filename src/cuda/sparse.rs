//! Launching pruned layers: all in one kernel if they are small, and else one by one.

use super::Cuda;
use super::call::Arguments;
use super::entries::{self, Entry};
use super::modules::Kernel;
use super::params::{Slide, SparseLayer, SparseLayers, SparseParams};
use super::plan::{self, BLOCK_THREADS, Launch};
use crate::ops::{self, SparseForward, Window};
use crate::{Error, Result};

/// The shared memory that any kernel may have.
const SHARED_BYTES: usize = 48 * 1024;

/// One block can do this many multiplications in about the time of a few launches.
const BLOCK_WORK: usize = 1 << 17;

fn slides(window: Window, image: [usize; 3]) -> [Slide; 2] {
    [0, 1].map(|axis| {
        let all = [
            window.kernel_size,
            window.stride,
            window.dilation,
            window.padding,
            [image[1], image[2]],
            window.output(image),
        ];
        bytemuck::cast(all.map(|pair| pair[axis] as u32))
    })
}

impl From<&ops::SparseLayer<'_>> for SparseLayer {
    fn from(layer: &ops::SparseLayer<'_>) -> Self {
        let of = layer.convolution;
        let [offsets, columns, values, bias] =
            [layer.offsets, layer.columns, layer.values, layer.bias]
                .map(|view| view.layout().address);
        let [y, x] = slides(of.window, of.input);
        let [pool_y, pool_x] = slides(layer.pool.unwrap_or(Window::square(1, 1)), of.output());
        let [group_outputs, group_inputs] = of.group().map(|channels| channels as u32);
        let count = layer.values.shape()[1] as u32;
        let outputs = layer.output().iter().product::<usize>() as u32;
        let activation = layer.activation as u32;
        Self {
            offsets,
            columns,
            values,
            bias,
            count,
            group_inputs,
            group_outputs,
            outputs,
            y,
            x,
            pool_y,
            pool_x,
            activation,
            padding: 0,
        }
    }
}

impl Cuda {
    fn sparse(
        &self,
        entry: Entry<SparseParams>,
        launch: Launch,
        params: SparseParams,
        layers: &[ops::SparseLayer<'_>],
    ) -> Result<()> {
        let mut arguments = Arguments::new(params);
        let mut all = SparseLayers::default();
        all.all.iter_mut().zip(layers).for_each(|(to, from)| *to = from.into());
        arguments.set(1, all);
        self.launch(
            Kernel { module: entry.module, name: entry.name, mainloop: None },
            launch,
            arguments,
        )
    }

    pub(super) fn launch_sparse(&self, op: SparseForward<'_>) -> Result<()> {
        let batch = op.x.shape()[0];
        let picked = op.inputs.unwrap_or(op.x).shape()[1];
        let layers = op.layers;
        let buffer = (size_of::<f32>() * batch * op.widest()) as u64;
        let mut p = SparseParams {
            x: op.x.into(),
            inputs: op.inputs.into(),
            y: op.y.into(),
            picked: picked as u32,
            layers: layers.len() as u32,
            ..SparseParams::default()
        };
        if layers.is_empty() {
            return self.sparse(entries::SPARSE_PICK, plan::strided(batch * picked), p, &[]);
        }
        // The layers' inputs take turns in two buffers, each aligned to 16 bytes.
        let [even, odd] = [0, 1].map(|first| {
            layers
                .iter()
                .skip(first)
                .step_by(2)
                .map(|layer| layer.convolution.input.iter().product())
                .max()
                .unwrap_or(0usize)
                .next_multiple_of(4)
        });
        let bytes = |side: usize| size_of::<f32>() * (even + odd) * (side | 1);
        let multiprocessors = self.kernels.planner.multiprocessors;
        let work: usize = layers
            .iter()
            .map(|layer| layer.values.shape()[1] * layer.convolution.positions())
            .sum();
        let side = [32, 16, 8, 4, 2, 1].into_iter().find(|&side| {
            bytes(side) <= SHARED_BYTES && (side == 1 || batch >= side * multiprocessors)
        });
        if let Some(side) = side.filter(|&side| work <= BLOCK_WORK || side >= 8) {
            (p.side, p.second) = (side as u32, even as u32);
            let launch = Launch {
                shared_bytes: bytes(side) as u32,
                ..plan::strided(batch.div_ceil(side) * BLOCK_THREADS as usize)
            };
            return self.sparse(entries::SPARSE_NETWORK, launch, p, layers);
        }
        let scratch = op
            .scratch
            .ok_or_else(|| Error::Invalid("sparse_forward: a GPU needs `scratch`".into()))?
            .layout()
            .address;
        (p.side, p.to) = (batch.next_power_of_two().min(32) as u32, scratch);
        self.sparse(entries::SPARSE_PICK, plan::strided(batch * picked), p, &[])?;
        (1..).zip(layers.chunks(1)).try_for_each(|(next, layer)| {
            (p.from, p.to) =
                (p.to, if next < layers.len() { scratch + next as u64 % 2 * buffer } else { 0 });
            let warps =
                batch.div_ceil(p.side as usize) * layer[0].output().iter().product::<usize>();
            self.sparse(entries::SPARSE_LAYER, plan::strided(warps.saturating_mul(32)), p, layer)
        })
    }
}
