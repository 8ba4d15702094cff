//! The kernels' parameters, twins of the structs in `kernels/params.cuh`.

use bytemuck::{Pod, Zeroable};

use super::footprint::{Footprint, Touches};
use crate::{View, ViewMut, ops};

/// Declares the structs, and for the test, C++ assertions of their layout.
macro_rules! twins {
    ($(struct $name:ident { $($field:ident: $type:ty),+ $(,)? })+) => {
        $(#[repr(C)]
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        pub(super) struct $name { $(pub $field: $type),+ })+

        #[cfg(test)]
        fn layout_assertions() -> Vec<String> {
            vec![$(
                format!("sizeof({}) == {}", stringify!($name), size_of::<$name>()),
                $(format!(
                    "offsetof({0}, {1}) == {2} && sizeof({0}::{1}) == {3}",
                    stringify!($name),
                    stringify!($field),
                    std::mem::offset_of!($name, $field),
                    size_of::<$type>(),
                ),)+
            )+]
        }
    };
}

/// The same, where all but the first touch whatever their fields do.
macro_rules! params {
    (struct Matrix $matrix:tt $(struct $name:ident { $($field:ident: $type:ty),+ $(,)? })+) => {
        twins!(struct Matrix $matrix $(struct $name { $($field: $type),+ })+);

        $(impl Touches for $name {
            fn touch(&self, footprint: &mut Footprint) {
                $(self.$field.touch(footprint);)+
            }
        })+
    };
}

params! {
    struct Matrix {
        data: u64, pitch: u64, rows: u32, cols: u32, dtype: u32, aligned: u16, written: u8,
        element_bytes: u8,
    }
    struct Divisor { value: u32, negated: u32, multiplier: u32, shift: u32 }
    struct Planes {
        data: u64, pitch: u64, group_pitch: u64, rows: u32, cols: u32, dtype: u32,
        channel_pitch: u32, y_pitch: u32, x_pitch: u32, positions: Divisor, width: Divisor,
        piece_bytes: u32, padding: u32,
    }
    struct Axis { stride: i32, dilation: i32, padding: i32, size: u32 }
    struct Patches {
        planes: Planes, run: Divisor, tap_width: Divisor, y: Axis, x: Axis,
        tap_by_tap: u32, padding: u32,
    }
    struct Noise { salt: u64, key: [u32; 2], draw: u32, row_offset: u32 }
    struct Coefficients { decay1: f32, gain1: f32, decay2: f32, gain2: f32, rate: f32, epsilon: f32 }
    struct LiveStep {
        steps: u64, rate: u64, kl_weight: u64,
        count: f32, log_beta1: f32, log_beta2: f32, padding: u32,
    }
    struct Step { coefficients: Coefficients, live: LiveStep }
    struct Parameter { value: Matrix, first_moment: Matrix, second_moment: Matrix }
    struct PosteriorStep {
        theta: Parameter, log_sigma2: Parameter, w: Matrix, s: Matrix,
        step: Step, cutoff: f32, kl_weight: f32,
    }
    struct Schedule {
        parts: u64, arrivals: u64,
        tile_rows: u32, tile_cols: u32, pieces: u32, whole_tiles: u32,
        splits: u32, steps: u32, steps_per_split: u32, mapped_outputs: u32,
    }
    struct TensorMaps { left: [[u64; 16]; 2], right: [[u64; 16]; 2], outputs: [[u64; 16]; 2] }
    struct ForwardParams {
        x: Matrix, w: Matrix, s: Matrix, input_signs: Matrix, bias: Matrix, y: Matrix, r: Matrix,
        noise: Noise, activation: u32, group: u32,
    }
    struct BackwardInputParams {
        g: Matrix, r: Matrix, w: Matrix, s: Matrix, x: Matrix, input_signs: Matrix, dx: Matrix,
        noise: Noise, input_activation: u32, padding: u32,
    }
    struct BackwardWeightParams {
        g: Matrix, r: Matrix, x: Matrix, input_signs: Matrix, s: Matrix, weight_r: Matrix,
        dw: Matrix, ds: Matrix, db: Matrix, noise: Noise, update: PosteriorStep, bias: Parameter,
        accumulate: u32, padding: u32,
    }
    struct ConvolutionForwardParams {
        x: Patches, input_signs: Patches, w: Matrix, s: Matrix, bias: Matrix, y: Planes, r: Planes,
        noise: Noise, activation: u32, group: u32,
    }
    struct ConvolutionInputParams {
        g: Patches, r: Patches, w: Planes, s: Planes, x: Planes, input_signs: Planes, dx: Planes,
        input_activation: u32, padding: u32,
    }
    struct ConvolutionWeightParams {
        g: Planes, r: Planes, x: Patches, input_signs: Patches,
        weight_r: Matrix, dw: Matrix, ds: Matrix, db: Matrix, accumulate: u32, padding: u32,
    }
    struct NarrowGrid { channels: u32, lanes: u32, kernel_size: [u32; 2] }
    struct PosteriorParams {
        theta: Matrix, spread: Matrix, first: Matrix, second: Matrix, centre: Matrix,
        live_factor: u64, prior_precision: f32, log_prior_scale: f32, cutoff: f32, factor: f32,
        accumulate: u32, padding: u32,
    }
    struct CountKeptParams {
        theta: Matrix, log_sigma2: Matrix, counts: Matrix, cutoffs: [f32; ops::CountKept::THRESHOLDS],
    }
    struct PruneGroupsParams { theta: Matrix, log_sigma2: Matrix, stride: u32, pruned: u32 }
    struct KlParams { posterior: PosteriorParams, parts: Matrix, totals: Matrix }
    struct UpdateParams {
        parameter: Parameter, gradient: Matrix, step: Step, weight_decay: f32, ceiling: f32,
    }
    struct UpdatePosteriorParams { d_theta: Matrix, d_log_sigma2: Matrix, update: PosteriorStep }
    struct NoiseParams { out: Matrix, noise: Noise, distribution: u32, padding: u32 }
    struct SampleWeightsParams { w: Matrix, s: Matrix, out: Matrix, weight_r: Matrix, noise: Noise }
    struct SampleOutputsParams { mean: Matrix, variance: Matrix, y: Matrix, noise: Noise, activation: u32, padding: u32 }
    struct GatherParams { source: Matrix, indices: Matrix, offset: Matrix, scale: Matrix, out: Matrix }
    struct ScoreParams {
        outputs: Matrix, targets: Matrix, scores: Matrix, gradient: Matrix,
        log_variance: Matrix, shares: Matrix, factor: f32, block_per_row: u32,
    }
    struct DropoutParams {
        values: Matrix, out: Matrix, x: Matrix, log_alpha: Matrix, shares: Matrix, noise: Noise,
        binary: u32, dropped: u32, scale: f32, input_activation: u32,
    }
    struct PoolParams {
        x: Matrix, g: Matrix, out: Matrix, y_axis: Axis, x_axis: Axis,
        kernel_size: [u32; 2], output: [u32; 2],
    }
    struct TransposeParams {
        from: Matrix, to: Matrix, from_row_pitch: u64, to_row_pitch: u64,
        count: u32, rows: u32, cols: u32, width_log2: u32,
    }
    struct Slide { taps: u32, stride: u32, dilation: u32, padding: u32, size: u32, output: u32 }
    struct SparseLayer {
        offsets: u64, columns: u64, values: u64, bias: u64,
        count: u32, group_inputs: u32, group_outputs: u32, outputs: u32,
        y: Slide, x: Slide, pool_y: Slide, pool_x: Slide, activation: u32, padding: u32,
    }
    struct Strided { data: u64, example_pitch: u64, channel_pitch: u32, pixel_pitch: u32 }
    struct SparsePickParams { x: Matrix, inputs: Matrix, to: Strided, picked: u32, padding: u32 }
    struct SparseLayerParams {
        layer: SparseLayer, from: Strided, to: Strided,
        group_outputs: Divisor, taps: Divisor, tap_width: Divisor,
        positions: Divisor, width: Divisor, sites: Divisor,
        channels: u32, lanes_log2: u32, run: u32, padding: u32,
    }
    struct SparseNetworkParams {
        x: Matrix, inputs: Matrix, y: Matrix, picked: u32, layers: u32, side: u32, second: u32,
    }
    struct SparseLayers { all: [SparseLayer; ops::SparseForward::MAX_LAYERS] }
    struct ActivateParams { x: Matrix, g: Matrix, out: Matrix, activation: u32, padding: u32 }
    struct SumParams { values: Matrix, factors: Matrix, out: Matrix }
}

impl Touches for Matrix {
    fn touch(&self, footprint: &mut Footprint) {
        if self.rows > 0 && self.cols > 0 {
            let last_row = self.data + u64::from(self.rows - 1) * self.pitch;
            let end = last_row + u64::from(self.cols) * u64::from(self.element_bytes);
            footprint.add(self.data..end, self.written != 0);
        }
    }
}

impl From<View<'_>> for Matrix {
    fn from(view: View<'_>) -> Self {
        let layout = view.layout();
        let pitch = (layout.pitch * layout.dtype.size()) as u64;
        let is_empty = layout.rows == 0 || layout.cols == 0;
        let rows_are_aligned = (layout.address | pitch).is_multiple_of(16) && pitch < 1 << 32;
        Self {
            data: layout.address,
            pitch,
            // Both are at most `MAX_DIMENSION`.
            rows: layout.rows as u32,
            cols: layout.cols as u32,
            dtype: layout.dtype as u32,
            aligned: (rows_are_aligned && !is_empty).into(),
            written: 0,
            element_bytes: layout.dtype.size() as u8,
        }
    }
}

impl From<ViewMut<'_>> for Matrix {
    fn from(view: ViewMut<'_>) -> Self {
        Self { written: 1, ..view.view().into() }
    }
}

impl<T: Into<Self>> From<Option<T>> for Matrix {
    fn from(view: Option<T>) -> Self {
        view.map_or_else(Self::default, T::into)
    }
}

impl From<ops::Flipout<'_>> for [Matrix; 3] {
    fn from(flips: ops::Flipout<'_>) -> Self {
        [flips.delta, flips.input_signs, flips.output_signs].map(Matrix::from)
    }
}

impl From<usize> for Divisor {
    /// Rounding the multiplier up is exact for numbers below 2^31 (Granlund and Montgomery, 1994).
    fn from(value: usize) -> Self {
        let shift = 31 + value.next_power_of_two().ilog2();
        Self {
            value: value as u32,
            negated: (value as u32).wrapping_neg(),
            multiplier: (1u64 << shift).div_ceil(value as u64) as u32,
            shift,
        }
    }
}

impl Axis {
    /// From a window's positions to the pixels of an image.
    pub(super) fn both(window: ops::Window, [_, height, width]: [usize; 3]) -> [Self; 2] {
        [(0, height), (1, width)].map(|(axis, size)| Self {
            stride: window.stride[axis] as i32,
            dilation: window.dilation[axis] as i32,
            padding: window.padding[axis] as i32,
            size: size as u32,
        })
    }
}

impl From<ops::Parameter<'_>> for Parameter {
    fn from(parameter: ops::Parameter<'_>) -> Self {
        Self {
            value: parameter.value.into(),
            first_moment: parameter.first_moment.into(),
            second_moment: parameter.second_moment.into(),
        }
    }
}

impl PosteriorParams {
    pub(super) fn new(
        posterior: ops::Posterior<'_>,
        mask: Option<ops::Threshold>,
        [first, second]: [Matrix; 2],
    ) -> Self {
        let theta = posterior.theta.into();
        let spread = posterior.spread.into();
        Self {
            theta,
            spread,
            first,
            second,
            cutoff: ops::Threshold::cutoff(mask),
            ..Self::default()
        }
    }

    pub(super) fn of_divergence(
        of: ops::Divergence<'_>,
        mask: Option<ops::Threshold>,
        gradients: [Matrix; 2],
    ) -> Self {
        let scale = if let ops::Prior::Gaussian { scale } = of.prior { scale } else { 1.0 };
        Self {
            prior_precision: scale.powi(-2),
            log_prior_scale: scale.ln(),
            centre: of.centre.into(),
            factor: of.factor,
            ..Self::new(of.posterior, mask, gradients)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::super::mainloop::{HOPPER_REGISTERS, HOPPER_TILES, Mainloop};
    use super::super::narrow::{SQUARE_SIDE, THREAD_ROWS};
    use super::super::plan::BLOCK_THREADS;
    use super::super::sparse_layer::THREAD_SITES;
    use super::super::transpose::TILE_VALUES;
    use crate::ops::Distribution;
    use crate::{Activation, DType};

    #[test]
    fn divisors_are_exact_below_2_to_the_31() {
        for value in (1..300).chain([1 << 14, 641 * 6700, (1 << 30) - 1, 1 << 30]) {
            let divisor = super::Divisor::from(value);
            let last = (1 << 31) / value * value;
            for n in [0, value - 1, value, last - 1, last.min((1 << 31) - 1), (1 << 31) - 1] {
                assert_eq!(
                    (n * divisor.multiplier as usize) >> divisor.shift,
                    n / value,
                    "{n} / {value}"
                );
            }
        }
    }

    #[test]
    #[cfg_attr(not(cuda_kernels), ignore = "needs nvcc")]
    fn structs_and_constants_match_the_kernels() {
        let mut checks = super::layout_assertions();
        let dtypes = [DType::F32, DType::Bf16, DType::U8, DType::F16];
        checks.extend(dtypes.map(|dtype| format!("k{dtype:?} == {}", dtype as u32)));
        let activations =
            [Activation::Identity, Activation::Relu, Activation::Tanh, Activation::Gelu];
        checks.extend(activations.map(|kind| format!("k{kind:?} == {}", kind as u32)));
        checks.push(format!("kBlockThreads == {BLOCK_THREADS}"));
        let distributions = [Distribution::Normal, Distribution::Sign];
        checks.extend(distributions.map(|kind| format!("k{kind:?} == {}", kind as u32)));
        checks.push(format!("kNarrowRows == {THREAD_ROWS} && kNarrowSide == {SQUARE_SIDE}"));
        checks.push(format!("kSparseSites == {THREAD_SITES}"));
        checks.push(format!("kTransposeTileLog2 == {}", TILE_VALUES.ilog2()));
        checks.push(format!("kHopperTiles == {HOPPER_TILES}"));
        checks.push(format!("kHopperRegisters == {HOPPER_REGISTERS}"));
        for mainloop in [Mainloop::Tiny, Mainloop::Small, Mainloop::Large] {
            let extent = mainloop.extent();
            checks.push(format!("kPortableRingBytes<{extent}> == {}", mainloop.shared_bytes()));
            for (precision, is_split) in
                [(crate::Precision::Bf16, false), (crate::Precision::F32, true)]
            {
                let blocks = mainloop.blocks_by_registers(precision);
                checks.push(format!("(kPortableBlocks<{extent}, {is_split}>) == {blocks}"));
            }
        }
        checks.push(format!("kPortableDepthBytes == {}", Mainloop::Small.depth_bytes()));
        checks.push(format!("kHopperDepthBytes == {}", Mainloop::Hopper.depth_bytes()));

        let folder = tempfile::tempdir().unwrap();
        let source = folder.path().join("layout.cu");
        let body = checks.join(");\nstatic_assert(");
        std::fs::write(
            &source,
            format!("#include \"occupancy.cuh\"\n#include \"tile.cuh\"\nstatic_assert({body});"),
        )
        .unwrap();
        let output = Command::new(option_env!("SPARSE_VD_NVCC").unwrap_or("nvcc"))
            .args(["--ptx", "-arch=compute_80", "-std=c++17", "-Ikernels", "-o"])
            .args([&source.with_extension("ptx"), &source])
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
