//! Launching pruned layers: all in one kernel if they are small, and else one by one.

use super::call::Arguments;
use super::params::{Slide, SparseLayer, SparseLayers, SparseNetworkParams};
use super::plan::{self, BLOCK_THREADS, Launch};
use super::{Cuda, entries};
use crate::Result;
use crate::ops::{self, ImageLayout, SparseForward, Window};

/// The shared memory that any kernel may have.
const SHARED_BYTES: usize = 48 * 1024;

/// A multiprocessor can do this many multiplications in about the time of a few launches.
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

/// The values in the widest input of every other layer, aligned to 16 bytes.
fn buffer_rows(layers: &[ops::SparseLayer<'_>]) -> usize {
    let inputs = layers.iter().step_by(2).map(|layer| layer.convolution.input.iter().product());
    inputs.max().unwrap_or(0usize).next_multiple_of(4)
}

impl Cuda {
    pub(super) fn launch_sparse(&self, op: SparseForward<'_>, layout: ImageLayout) -> Result<()> {
        let batch = op.x.shape()[0];
        let layers = op.layers;
        let multiprocessors = self.kernels.planner.multiprocessors;
        let work_of = |layer: &ops::SparseLayer<'_>| {
            layer.values.width().saturating_mul(layer.convolution.positions())
        };
        let example_work = layers.iter().map(work_of).fold(0, usize::saturating_add);
        let is_small = example_work.saturating_mul(batch.div_ceil(multiprocessors)) <= BLOCK_WORK;
        // A lone layer has no launches to save.
        let is_chain = layers.len() + usize::from(op.inputs.is_some()) > 1;
        if !(is_small && is_chain) {
            return self.launch_layer_by_layer(op, layout);
        }

        // The layers' inputs take turns in two buffers.
        let first_rows = buffer_rows(layers);
        let rows = first_rows + buffer_rows(&layers[1..]);
        let bytes = |side: usize| size_of::<f32>() * rows * (side | 1);
        let suits = |&side: &usize| {
            bytes(side) <= SHARED_BYTES && (side == 1 || batch >= side * multiprocessors)
        };
        let Some(side) = [32, 16, 8, 4, 2, 1].into_iter().find(suits) else {
            return self.launch_layer_by_layer(op, layout);
        };
        let mut arguments = Arguments::new(SparseNetworkParams {
            x: op.x.into(),
            inputs: op.inputs.into(),
            y: op.y.into(),
            picked: op.inputs.unwrap_or(op.x).width() as u32,
            layers: layers.len() as u32,
            side: side as u32,
            second: first_rows as u32,
        });
        let mut all = SparseLayers::default();
        all.all.iter_mut().zip(layers).for_each(|(to, from)| *to = from.into());
        arguments.set(1, all);
        let launch = Launch {
            shared_bytes: bytes(side) as u32,
            ..plan::strided(batch.div_ceil(side) * BLOCK_THREADS as usize)
        };
        self.launch(entries::SPARSE_NETWORK.kernel(), launch, arguments)
    }
}
