//! Whether a pruned layer runs faster on the sparse kernels or on the dense ones.

use crate::{Precision, Spec};

/// What a sparse weight costs against a dense one in a chain of small layers: it needs an index, and
/// a load of its own for each multiplication, and the CPU's dense kernels skip zeros too.
const COST_IN_A_CHAIN: usize = 7;

/// What a dense layer costs beyond its weights, counted in them. It ends a chain of sparse layers,
/// so its input and its output go through memory.
const DENSE_OVERHEAD: usize = 32;

/// What a sparse weight costs against a dense one, in a layer that runs alone.
const COST_ALONE: f64 = 3.2;

/// What it costs to copy one of its inputs or outputs between an image and a plane, likewise.
const COPY_COST: f64 = 10.0;

/// How many times faster a GPU reads its L2 cache than its main memory.
const L2_OVER_MEMORY: f64 = 3.7;

/// The multiplications for one example from which a dense layer counts as large.
const LARGE_CONVOLUTION: usize = 1 << 21;
const LARGE_LINEAR: usize = 1 << 18;

/// Whether it is worth an op of its own, rather than a place in a chain.
pub(super) fn is_large(spec: &Spec) -> bool {
    let weights = spec.out_channels() * spec.depth();
    match spec.convolution() {
        Some(convolution) => weights.saturating_mul(convolution.positions()) >= LARGE_CONVOLUTION,
        None => weights >= LARGE_LINEAR,
    }
}

/// Whether a layer of a [`Pruned`](super::Pruned) model, with this many weights left, is best sparse.
pub(super) fn is_best_sparse_in_a_model(spec: &Spec, kept: usize) -> bool {
    if is_large(spec) {
        return is_best_sparse_on_a_cpu(spec, kept);
    }
    let weights = spec.out_channels() * spec.depth();
    COST_IN_A_CHAIN * kept <= weights + DENSE_OVERHEAD * (spec.out_channels() + spec.depth())
}

/// Whether a lone layer with this many weights left should beat a dense one on a CPU. The answer
/// holds for any size of image.
pub fn is_best_sparse_on_a_cpu(spec: &Spec, kept: usize) -> bool {
    let mut inputs_copied = spec.depth();
    let mut cost = COST_ALONE;
    if let Some(convolution) = spec.convolution() {
        let window = convolution.window;
        let [phases_down, phases_across] =
            [0, 1].map(|axis| window.stride[axis].min(window.extent()[axis]));
        inputs_copied = convolution.input[0] * phases_down * phases_across;
        // The padding's cells are computed too, and a dilated window has many on a small image.
        let spread_out = window.extent().iter().product::<usize>() as f64 / window.taps() as f64;
        cost *= spread_out.powf(0.25);
    }
    let copied = inputs_copied + spec.out_channels();
    let weights = spec.out_channels() * spec.depth();
    cost * kept as f64 + COPY_COST * copied as f64 <= weights as f64
}

/// The most positions, over a whole batch, on which a lone layer with this many weights left should
/// beat a GPU's dense product at this precision. It is an estimate from the rates of memory and of the
/// tensor cores; `docs/kernels.md` has the reasoning.
pub fn most_sparse_sites_on_a_gpu(spec: &Spec, kept: usize, precision: Precision) -> usize {
    // On a few sites both are bound by reading their weights, and a kept one takes 8 bytes.
    let dense_bytes = precision.dtype().size() as f64;
    let wins_on_few_below = dense_bytes / 8.0;
    // On many, the dense product is bound by its multipliers.
    let wins_on_many_below = match precision {
        Precision::F32 => 0.055,
        Precision::Tf32 => 0.018,
        Precision::Bf16 | Precision::F16 => 0.009,
    };
    let density = kept as f64 / (spec.out_channels() * spec.depth()) as f64;
    if density < wins_on_many_below {
        usize::MAX
    } else if density < wins_on_few_below {
        // In between, the sparse layer reads 4 bytes from the L2 cache for each weight and site.
        (L2_OVER_MEMORY * dense_bytes / 4.0 / density) as usize
    } else {
        0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_goes_sparse_later_the_faster_its_tensor_cores_are() {
        let spec = Spec::linear(1000, 1000);
        let sites = |kept| {
            [Precision::Bf16, Precision::Tf32, Precision::F32]
                .map(|precision| most_sparse_sites_on_a_gpu(&spec, kept, precision))
        };
        assert_eq!(sites(600_000), [0, 0, 0]);
        assert_eq!(sites(300_000), [0, 12, 12]);
        assert_eq!(sites(30_000), [61, 123, usize::MAX]);
        assert_eq!(sites(5_000), [usize::MAX; 3]);
    }
}
