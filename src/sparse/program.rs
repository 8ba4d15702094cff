//! Running a pruned model on borrowed memory.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::cost::is_large;
use super::{Pruned, Weights};
use crate::error::require;
use crate::nn::{Tail, TailBuffers};
use crate::ops::{Forward, SparseForward, SparseLayer};
use crate::tensor::{ALIGNMENT, Cutter, Location, Take, WorkspaceSize};
use crate::{DType, Device, Precision, Result, Spec, View, ViewMut};

/// What a program knows of a layer. Its values lie in the packed block.
#[derive(Clone, Copy, Debug)]
struct StoredLayer {
    spec: Spec,
    /// `None` if it is stored dense.
    sparse_weights: Option<usize>,
}

/// Some layers that one op multiplies, and the stages that the op leaves to do after them.
#[derive(Clone, Debug)]
struct Segment {
    product: Product,
    tail: Tail,
    /// The values in one of its outputs.
    outputs: usize,
}

#[derive(Clone, Debug)]
enum Product {
    /// A chain of sparse layers, which may be empty. The first one also picks the live inputs.
    Sparse(Range<usize>),
    /// A large sparse layer, whose pooling is left to the tail.
    Alone(usize),
    Dense(usize),
}

/// A segment's part of the scratch space.
struct SegmentScratch<V> {
    /// What sparse layers pass on to one another on a GPU.
    between_layers: Option<V>,
    tail: TailBuffers<V>,
    /// `None` if it is the model's output.
    output: Option<V>,
}

/// How to run a [`Pruned`] model, whose values lie in one block of bytes. [`Compact`](super::Compact)
/// owns that block and its scratch space; a framework can keep both in tensors of its own.
#[derive(Clone, Debug)]
pub struct Program {
    features: usize,
    /// The number of live inputs, unless all are.
    picks: Option<usize>,
    layers: Vec<StoredLayer>,
    segments: Vec<Segment>,
    packed_rows: usize,
    host_scratch: WorkspaceSize,
    gpu_scratch: WorkspaceSize,
}

impl Pruned {
    /// Its program, and the block of bytes that goes with it: a u8 matrix of [`ALIGNMENT`] columns.
    pub fn compile(&self) -> (Program, Vec<u8>) {
        let picks = Some(self.inputs.len()).filter(|&count| count < self.features);
        let packed = self.pack(picks.is_some());
        let layers = Vec::from_iter(self.layers.iter().map(|layer| StoredLayer {
            spec: layer.spec,
            sparse_weights: match &layer.weights {
                Weights::Dense(_) => None,
                Weights::Sparse { values, .. } => Some(values.len()),
            },
        }));
        let mut program = Program {
            features: self.features,
            picks,
            segments: segments_of(&layers, picks),
            layers,
            packed_rows: packed.len() / ALIGNMENT,
            host_scratch: WorkspaceSize::default(),
            gpu_scratch: WorkspaceSize::default(),
        };
        program.host_scratch = program.measure_scratch(false);
        program.gpu_scratch = program.measure_scratch(true);
        (program, packed)
    }

    /// Each row of each tensor, aligned, in the order in which the program takes them.
    fn pack(&self, with_inputs: bool) -> Vec<u8> {
        let mut packed = Vec::new();
        let mut add_row = |row: &[u8]| {
            packed.extend(row);
            packed.resize(packed.len().next_multiple_of(ALIGNMENT), 0);
        };
        if with_inputs {
            add_row(bytemuck::cast_slice(&self.inputs));
        }
        for layer in &self.layers {
            match &layer.weights {
                Weights::Dense(values) => {
                    for row in values.chunks(layer.spec.depth()) {
                        add_row(bytemuck::cast_slice(row));
                    }
                }
                Weights::Sparse { offsets, columns, values } => {
                    add_row(bytemuck::cast_slice(offsets));
                    add_row(bytemuck::cast_slice(columns));
                    add_row(bytemuck::cast_slice(values));
                }
            }
            add_row(bytemuck::cast_slice(&layer.bias));
        }
        packed
    }
}

fn segments_of(layers: &[StoredLayer], picks: Option<usize>) -> Vec<Segment> {
    let mut segments = Vec::new();
    if let Some(outputs) = picks {
        segments.push(Segment { product: Product::Sparse(0..0), tail: Tail::NONE, outputs });
    }
    for (index, StoredLayer { spec, sparse_weights }) in layers.iter().enumerate() {
        let outputs = spec.outputs();
        let tail = Tail::of(spec, Precision::F32);
        if sparse_weights.is_none() {
            segments.push(Segment { product: Product::Dense(index), tail, outputs });
            continue;
        }
        let mut chain = index..index + 1;
        if is_large(spec) {
            segments.push(Segment { product: Product::Alone(index), tail, outputs });
            continue;
        }
        if let Some(Segment { product: Product::Sparse(earlier), tail, .. }) = segments.last()
            && earlier.len() < SparseForward::MAX_LAYERS
            && tail.is_empty()
        {
            chain.start = earlier.start;
            segments.pop();
        }
        let (_, tail) = tail.split_off_max_pool();
        segments.push(Segment { product: Product::Sparse(chain), tail, outputs });
    }
    segments
}

impl StoredLayer {
    /// Takes a sparse layer's tensors from the packed block.
    fn take_sparse<'a>(&self, packed: &mut Cutter<View<'a>>) -> SparseLayer<'a> {
        let spec = &self.spec;
        let count = self.sparse_weights.unwrap_or_default();
        let (pool, tail) = Tail::of(spec, Precision::F32).split_off_max_pool();
        SparseLayer {
            convolution: spec.as_convolution(),
            offsets: packed.take(DType::U32, [1, spec.out_channels() + 1]),
            columns: packed.take(DType::U32, [1, count]),
            values: packed.take(DType::F32, [1, count]),
            bias: packed.take(DType::F32, [1, spec.out_channels()]),
            activation: tail.fused_activation,
            pool,
        }
    }
}

impl Program {
    /// The width of the input.
    pub fn features(&self) -> usize {
        self.features
    }

    /// The width of the output.
    pub fn outputs(&self) -> usize {
        self.segments[self.segments.len() - 1].outputs
    }

    /// The scratch space that it needs there. Sparse layers need none on the host.
    pub fn scratch_size(&self, location: Location) -> WorkspaceSize {
        if location == Location::Host { self.host_scratch } else { self.gpu_scratch }
    }

    fn measure_scratch(&self, on_gpu: bool) -> WorkspaceSize {
        WorkspaceSize::of(|batch, take| {
            for index in 0..self.segments.len() {
                self.cut_scratch(index, on_gpu, batch, take);
            }
        })
    }

    fn cut_scratch<V>(
        &self,
        index: usize,
        on_gpu: bool,
        batch: usize,
        take: Take<'_, V>,
    ) -> SegmentScratch<V> {
        let segment = &self.segments[index];
        let widest_input = match &segment.product {
            Product::Sparse(chain) if on_gpu => {
                self.layers[chain.clone()].iter().map(|layer| layer.spec.inputs()).max()
            }
            &Product::Alone(layer) if on_gpu => Some(self.layers[layer].spec.inputs()),
            _ => None,
        };
        let is_last = index + 1 == self.segments.len();
        SegmentScratch {
            between_layers: widest_input
                .map(|widest| take(DType::F32, [batch, (2 * widest).next_multiple_of(ALIGNMENT)])),
            tail: segment.tail.cut(batch, take),
            output: (!is_last).then(|| take(DType::F32, [batch, segment.outputs])),
        }
    }

    /// `y` receives the outputs of `x`. Both are f32, with one example a row, and `x` has all of the
    /// original features, preprocessed. It allocates nothing.
    pub fn run(
        &self,
        device: &Device,
        packed: View<'_>,
        scratch: Option<ViewMut<'_>>,
        x: View<'_>,
        mut y: ViewMut<'_>,
    ) -> Result<()> {
        require!(device.precision() == Precision::F32, "a pruned model runs in f32");
        require!(
            x.width() == self.features,
            "the input has {} values a row, but the model takes {}",
            x.width(),
            self.features
        );
        let batch = x.height();
        let location = x.layout().location;
        let size = self.scratch_size(location);
        require!(scratch.is_some() || size.per_example == 0, "this model needs `scratch`");
        let mut packed = Cutter::reading(packed, "packed", [self.packed_rows, ALIGNMENT])?;
        let mut scratch =
            scratch.map(|room| Cutter::writing(room, "scratch", size.shape(batch))).transpose()?;
        let mut take_scratch = |dtype, shape| {
            scratch.as_mut().expect("a model that takes scratch has some").take(dtype, shape)
        };

        let mut picked = self.picks.map(|count| packed.take(DType::U32, [1, count]));
        let mut x = x;
        for (index, segment) in self.segments.iter().enumerate() {
            let mut room =
                self.cut_scratch(index, location != Location::Host, batch, &mut take_scratch);
            let output = room.output.as_mut().map_or(y.reborrow(), ViewMut::reborrow);
            segment.tail.forward(device, room.tail, output, |y| match &segment.product {
                &Product::Dense(layer) => {
                    let spec = &self.layers[layer].spec;
                    device.forward(Forward {
                        convolution: spec.convolution(),
                        x,
                        w: packed.take(DType::F32, spec.weights()),
                        bias: Some(packed.take(DType::F32, [1, spec.out_channels()])),
                        sample: None,
                        activation: segment.tail.fused_activation,
                        y,
                    })
                }
                &Product::Alone(layer) => {
                    let layer = self.layers[layer].take_sparse(&mut packed);
                    let activation = segment.tail.fused_activation;
                    device.sparse_forward(SparseForward {
                        x,
                        inputs: None,
                        layers: &[SparseLayer { activation, pool: None, ..layer }],
                        scratch: room.between_layers,
                        y,
                    })
                }
                Product::Sparse(chain) => {
                    let layers: ArrayVec<_, { SparseForward::MAX_LAYERS }> = self.layers
                        [chain.clone()]
                    .iter()
                    .map(|layer| layer.take_sparse(&mut packed))
                    .collect();
                    device.sparse_forward(SparseForward {
                        x,
                        inputs: picked.take(),
                        layers: &layers,
                        scratch: room.between_layers,
                        y,
                    })
                }
            })?;
            x = room.output.map_or(x, ViewMut::into_view);
        }
        Ok(())
    }
}
