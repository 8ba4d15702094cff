//! Pruned layers against the reference.

use super::Failure;
use super::passes::normals;
use super::rig::{Rig, Slot, Tolerance};
use crate::nn::Connection;
use crate::ops::{Convolution, ImageLayout, Pooling, SparseForward, SparseLayer, Window};
use crate::reference::Matrix;
use crate::{Activation, DType, Result, Spec};

/// Layers in a chain.
#[derive(Clone, Debug)]
pub(super) struct Chain {
    pub batch: usize,
    /// The input's width, if the first layer takes only some of it.
    picks_from: Option<usize>,
    layers: Vec<(Convolution, Option<Window>)>,
    /// The mean weights in a row.
    per_row: i32,
    /// Whether indices and offsets run past their ranges.
    corrupt: bool,
    layout: ImageLayout,
}

pub(super) fn chains() -> Vec<Chain> {
    let linear = |widths: &[usize]| {
        widths.windows(2).map(|pair| (Convolution::linear(pair[0], pair[1]), None)).collect()
    };
    let chain = |batch, picks_from, layers, per_row| Chain {
        batch,
        picks_from,
        layers,
        per_row,
        corrupt: false,
        layout: ImageLayout::ChannelsFirst,
    };
    let mut all: Vec<_> = [0, 1, 2, 5, 13, 32, 100]
        .map(|batch| chain(batch, Some(90), linear(&[41, 19, 7, 9, 3]), 6))
        .into();
    all.extend([
        chain(900, None, linear(&[3, 5, 2]), 2),
        chain(7, Some(2), linear(&[3, 4]), 2),
        chain(7, Some(50), Vec::new(), 0),
        chain(6, None, linear(&[9, 8, 4]), 0),
        // Too wide for a GPU's shared memory.
        chain(1, Some(9), linear(&[13_000, 30, 20, 5]), 40),
        chain(37, None, linear(&[13_000, 11, 5]), 9),
        Chain { corrupt: true, ..chain(9, Some(12), linear(&[8, 17, 5]), 4) },
    ]);
    for (turn, (of, _)) in
        super::geometries::convolutions().into_iter().enumerate().filter(|(turn, _)| turn % 2 == 0)
    {
        let pool =
            Some(Window { padding: [turn / 2 % 2, 1], ..Window::square(2 + turn / 4 % 2, 2) });
        let pool = pool.filter(|&window| {
            turn % 3 != 1 && (Pooling { input: of.output(), window }).check().is_ok()
        });
        let first = Spec { pool, ..Spec::new(Connection::Conv2d(of)) };
        let layers = vec![(of, pool), (Convolution::linear(first.outputs(), 3), None)];
        all.push(Chain {
            corrupt: turn % 10 == 8,
            ..chain([1, 3, 9, 34][turn / 2 % 4], None, layers, 3)
        });
    }
    let plain =
        |input, out_channels, window| Convolution { input, out_channels, window, groups: 1 };
    let padded = Window { padding: [1; 2], ..Window::square(3, 1) };
    // Picks and pooling that are too wide for a GPU's shared memory.
    let pool = Window { padding: [1; 2], ..Window::square(3, 2) };
    let pooled = (plain([300, 7, 6], 4, padded), Some(pool));
    all.push(chain(17, Some(90), vec![pooled, (Convolution::linear(48, 5), None)], 20));
    all.push(chain(17, Some(90), linear(&[13_000, 6]), 20));
    // Lone layers, as the parts of a larger network are.
    let large = [
        (Convolution::linear(700, 150), 1),
        (Convolution::linear(700, 150), 19),
        (Convolution::linear(300, 270), 130),
        (plain([130, 7, 7], 40, padded), 3),
        (plain([24, 30, 29], 20, padded), 1),
        (plain([40, 15, 14], 36, Window { stride: [2; 2], ..padded }), 2),
        (plain([150, 9, 10], 50, Window::square(1, 2)), 2),
        (plain([150, 9, 10], 50, Window::square(1, 1)), 3),
        (plain([2, 40, 3], 3, Window { kernel_size: [32, 2], ..padded }), 2),
    ];
    let random = super::geometries::convolutions().into_iter().skip(1).step_by(3);
    for (turn, (convolution, batch)) in large.into_iter().chain(random).enumerate() {
        for layout in super::LAYOUTS {
            let lone = chain(batch, None, vec![(convolution, None)], 12);
            all.push(Chain { layout, corrupt: turn % 5 == 3, ..lone });
        }
    }
    // Rows of many vectors.
    all.extend([2, 40].map(|batch| chain(batch, None, linear(&[500, 9]), 150)));
    all
}

impl Chain {
    /// The offsets, columns, values and bias.
    fn operands(&self, rig: &mut Rig, of: Convolution) -> Result<[Slot; 4]> {
        let [outputs, depth] = of.weights();
        let beyond = if self.corrupt { 3 } else { 0 };
        let counts = rig.integers([1, outputs], 0..2 * self.per_row + 1);
        let mut total = 0.0;
        let offsets = Matrix::from_fn([1, outputs + 1], |_, n| {
            total += if n == 0 { 0.0 } else { counts[[0, n - 1]] };
            if self.corrupt && n % 4 == 2 { f64::from(u32::MAX) } else { total }
        });
        let columns = rig
            .integers([1, total as usize], -beyond..depth as i32 + beyond)
            .map(|column| f64::from(column as i32 as u32));
        let values = rig.normals(columns.shape(), f64::from(self.per_row + 1).powf(-0.5));
        Ok([
            rig.place(DType::U32, &offsets)?,
            rig.place(DType::U32, &columns)?,
            rig.place(DType::F32, &values)?,
            normals(rig, [1, outputs])?,
        ])
    }

    pub(super) fn run(&self, rig: &mut Rig) -> Result<(), Failure> {
        let operands = self
            .layers
            .iter()
            .map(|&(of, _)| self.operands(rig, of))
            .collect::<Result<Vec<_>>>()?;
        let activations =
            [Activation::Relu, Activation::Tanh, Activation::Identity].into_iter().cycle();
        let mut layers = Vec::new();
        for ((&(convolution, pool), own), activation) in
            self.layers.iter().zip(&operands).zip(activations)
        {
            let [offsets, columns, values, bias] = own.each_ref().map(Slot::view);
            layers.push(SparseLayer {
                convolution,
                offsets,
                columns,
                values,
                bias,
                activation,
                pool,
            });
        }
        let widths: Vec<usize> =
            layers.iter().map(|layer| layer.convolution.input.iter().product()).collect();
        let picked = widths.first().map_or(20, |&first| first);
        let outputs = layers.last().map_or(20, |last| last.output().iter().product());
        let width = self.picks_from.unwrap_or(picked);
        // Mostly rising, with gaps and repeats, and at last past the end.
        let steps = rig.integers([1, picked], 0..3);
        let inputs = rig.place(
            DType::U32,
            &Matrix::from_fn([1, picked], |_, j| {
                (2 * j * width / (2 * picked - 1)) as f64 + steps[[0, j]]
            }),
        )?;
        let x = normals(rig, [self.batch, width])?;
        let mut y = rig.blank(DType::F32, [self.batch, outputs])?;
        let mut scratch = rig.device.zeros(
            DType::F32,
            [self.batch, (2 * widths.iter().max().unwrap_or(&0)).next_multiple_of(16)],
        )?;
        let inputs = self.picks_from.map(|_| inputs.view());
        rig.device.with_layout(self.layout).sparse_forward(SparseForward {
            x: x.view(),
            inputs,
            layers: &layers,
            scratch: Some(scratch.view_mut()),
            y: y.view_mut(),
        })?;
        rig.collect("y", &y, Tolerance::Each { relative: 1e-5, floor: 3.0 })
    }
}
