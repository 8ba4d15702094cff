//! Running a pruned model on borrowed memory.

use std::ops::Range;

use super::{Pruned, Weights};
use crate::error::require;
use crate::ops::{Convolution, Forward, MaxPool, SparseForward, SparseLayer};
use crate::tensor::{ALIGNMENT, Cutter, Location, Take, WorkspaceSize};
use crate::{DType, Device, Precision, Result, Spec, View, ViewMut};

/// A layer, and its number of sparse weights if it is stored so.
type Stored = (Spec, Option<usize>);

/// What one or two ops do.
#[derive(Clone, Debug)]
enum Stage {
    /// Sparse layers. The first stage also picks the live inputs.
    Sparse(Range<usize>),
    Dense(usize),
}

/// How to run a [`Pruned`] model, whose values lie in one block of bytes. [`Compact`](super::Compact)
/// owns that block and its scratch space; a framework can keep both in tensors of its own.
#[derive(Clone, Debug)]
pub struct Program {
    features: usize,
    picks: Option<usize>,
    layers: Vec<Stored>,
    stages: Vec<Stage>,
    packed_rows: usize,
    /// On the host, and on a GPU.
    scratch: [WorkspaceSize; 2],
}

/// One layer's offsets, columns, values and bias. A dense layer's first two are empty.
fn cut_layer<V>((spec, sparse): &Stored, take: Take<'_, V>) -> [V; 4] {
    let (outputs, [offsets, columns], values) = (
        spec.weights()[0],
        sparse.map_or([0; 2], |count| [spec.weights()[0] + 1, count]),
        sparse.map_or(spec.weights(), |count| [1, count]),
    );
    [
        take(DType::U32, [1, offsets]),
        take(DType::U32, [1, columns]),
        take(DType::F32, values),
        take(DType::F32, [1, outputs]),
    ]
}

impl Pruned {
    /// Its program, and the block of bytes that goes with it: a u8 matrix of [`ALIGNMENT`] columns.
    pub fn compile(&self) -> (Program, Vec<u8>) {
        let mut packed = Vec::new();
        let mut add = |row: &[u8]| {
            packed.extend(row);
            packed.resize(packed.len().next_multiple_of(ALIGNMENT), 0);
        };
        let picks = Some(self.inputs.len()).filter(|&count| count < self.features);
        add(bytemuck::cast_slice(&self.inputs[..picks.unwrap_or(0)]));
        let (mut layers, mut stages) =
            (Vec::new(), Vec::from_iter(picks.map(|_| Stage::Sparse(0..0))));
        for (index, layer) in self.layers.iter().enumerate() {
            match &layer.weights {
                Weights::Dense(values) => {
                    values
                        .chunks(layer.spec.weights()[1])
                        .for_each(|row| add(bytemuck::cast_slice(row)));
                    layers.push((layer.spec, None));
                    stages.push(Stage::Dense(index));
                }
                Weights::Sparse { offsets, columns, values } => {
                    [
                        bytemuck::cast_slice(offsets),
                        bytemuck::cast_slice(columns),
                        bytemuck::cast_slice(values),
                    ]
                    .into_iter()
                    .for_each(&mut add);
                    layers.push((layer.spec, Some(values.len())));
                    match stages.last_mut() {
                        Some(Stage::Sparse(chain)) if chain.len() < SparseForward::MAX_LAYERS => {
                            chain.end += 1
                        }
                        _ => stages.push(Stage::Sparse(index..index + 1)),
                    }
                }
            }
            add(bytemuck::cast_slice(&layer.bias));
        }
        let mut program = Program {
            features: self.features,
            picks,
            layers,
            stages,
            packed_rows: packed.len() / ALIGNMENT,
            scratch: <_>::default(),
        };
        program.scratch = [false, true].map(|gpu| {
            WorkspaceSize::of(|batch, take| {
                (0..program.stages.len()).for_each(|stage| {
                    program.cut_scratch(stage, gpu, batch, take);
                })
            })
        });
        (program, packed)
    }
}

impl Program {
    /// The width of the input.
    pub fn features(&self) -> usize {
        self.features
    }

    /// The width of the output.
    pub fn outputs(&self) -> usize {
        self.layers[self.layers.len() - 1].0.outputs()
    }

    /// The scratch space that it needs there. Sparse layers need none on the host.
    pub fn scratch_size(&self, location: Location) -> WorkspaceSize {
        self.scratch[usize::from(location != Location::Host)]
    }

    /// A stage's own room, and its output unless that is the model's.
    fn cut_scratch<V>(
        &self,
        stage: usize,
        gpu: bool,
        batch: usize,
        take: Take<'_, V>,
    ) -> [Option<V>; 2] {
        let (own, outputs) = match &self.stages[stage] {
            Stage::Dense(index) => {
                let spec = &self.layers[*index].0;
                (spec.pool.map(|_| spec.unpooled().iter().product()), spec.outputs())
            }
            Stage::Sparse(chain) => {
                let specs = self.layers[chain.clone()].iter().map(|(spec, _)| spec);
                let widest = specs.clone().map(Spec::inputs).max().filter(|_| gpu);
                (
                    widest.map(|widest| (2 * widest).next_multiple_of(ALIGNMENT)),
                    specs.clone().next_back().map_or(self.layers[0].0.inputs(), Spec::outputs),
                )
            }
        };
        [own, (stage + 1 < self.stages.len()).then_some(outputs)]
            .map(|cols| cols.map(|cols| take(DType::F32, [batch, cols])))
    }

    /// `y` receives the outputs of `x`. Both are f32, with one example a row, and `x` has all of the
    /// original features, preprocessed. It allocates nothing.
    pub fn run(
        &self,
        device: &Device,
        packed: View<'_>,
        scratch: Option<ViewMut<'_>>,
        x: View<'_>,
        y: ViewMut<'_>,
    ) -> Result<()> {
        require!(device.precision() == Precision::F32, "a pruned model runs in f32");
        require!(
            x.shape()[1] == self.features,
            "the input has {} values a row, but the model takes {}",
            x.shape()[1],
            self.features
        );
        let (batch, location) = (x.shape()[0], x.layout().location);
        let (mut values, needed) = (
            Cutter::reading(packed, "packed", [self.packed_rows, ALIGNMENT])?,
            self.scratch_size(location).shape(batch),
        );
        let mut scratch =
            scratch.map(|scratch| Cutter::writing(scratch, "scratch", needed)).transpose()?;
        require!(
            scratch.is_some() || self.scratch_size(location).per_example == 0,
            "this model needs `scratch`"
        );
        let (mut inputs, mut x, mut y) =
            (self.picks.map(|count| values.take(DType::U32, [1, count])), x, y);
        let mut next =
            |stored: &Stored| cut_layer(stored, &mut |dtype, shape| values.take(dtype, shape));
        for (index, stage) in self.stages.iter().enumerate() {
            let cut = |all: &mut Cutter<_>| {
                self.cut_scratch(index, location != Location::Host, batch, &mut |dtype, shape| {
                    Cutter::<ViewMut<'_>>::take(all, dtype, shape)
                })
            };
            let [own, mut between] = scratch.as_mut().map_or([None, None], cut);
            let out = between.as_mut().map_or(y.reborrow(), ViewMut::reborrow);
            match stage {
                Stage::Dense(index) => {
                    let (spec, [_, _, w, bias]) =
                        (&self.layers[*index].0, next(&self.layers[*index]));
                    let forward = |y: ViewMut<'_>| {
                        device.forward(Forward {
                            convolution: spec.convolution(),
                            x,
                            w,
                            bias: Some(bias),
                            sample: None,
                            activation: spec.activation,
                            y,
                        })
                    };
                    match own.zip(spec.pooling()) {
                        None => forward(out)?,
                        Some((mut own, pooling)) => forward(own.reborrow()).and_then(|()| {
                            device.max_pool(MaxPool { pooling, x: own.view(), y: out })
                        })?,
                    }
                }
                Stage::Sparse(chain) => {
                    let layers = self.layers[chain.clone()].iter().map(|stored @ (spec, _)| {
                        let ([offsets, columns, values, bias], [outputs, depth]) =
                            (next(stored), spec.weights());
                        let convolution =
                            spec.convolution().unwrap_or(Convolution::linear(depth, outputs));
                        SparseLayer {
                            convolution,
                            offsets,
                            columns,
                            values,
                            bias,
                            activation: spec.activation,
                            pool: spec.pool,
                        }
                    });
                    let layers: arrayvec::ArrayVec<_, { SparseForward::MAX_LAYERS }> =
                        layers.collect();
                    device.sparse_forward(SparseForward {
                        x,
                        inputs: inputs.take(),
                        layers: &layers,
                        scratch: own,
                        y: out,
                    })?;
                }
            }
            x = between.map_or(x, ViewMut::into_view);
        }
        Ok(())
    }
}
