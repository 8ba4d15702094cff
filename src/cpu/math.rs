//! Elementary functions on vectors. The polynomials are minimax fits, and the tests hold each
//! function to its stated error.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E, SQRT_2};

use fearless_simd::i32x16;
use fearless_simd::prelude::*;

use super::lanes::{LANES, Lanes};
use crate::Activation;
use crate::ops::VARIANCE_FLOOR;

/// Adding this leaves the nearest integer in the low bits of the sum.
const ROUNDER: f32 = 12_582_912.0;

/// A polynomial's coefficients, from the constant one up, each repeated across a cache line.
#[repr(align(64))]
pub(super) struct Fit<const N: usize>([[f32; LANES]; N]);

impl<const N: usize> Fit<N> {
    pub(super) const fn new(coefficients: [f32; N]) -> Self {
        let (mut lines, mut i) = ([[0.0; LANES]; N], 0);
        while i < N {
            lines[i] = [coefficients[i]; LANES];
            i += 1;
        }
        Self(lines)
    }

    #[inline(always)]
    pub(super) fn at<S: Simd>(&'static self, x: Lanes<S>) -> Lanes<S> {
        // Hidden from the compiler, the coefficients stay memory operands. It would otherwise
        // broadcast each one, and a broadcast takes the place of an arithmetic instruction.
        let lines = &std::hint::black_box(self).0;
        let mut sum = Lanes::load_array_ref(x.simd, &lines[N - 1]);
        for i in (0..N - 1).rev() {
            sum = sum.mul_add(x, Lanes::load_array_ref(x.simd, &lines[i]));
        }
        sum
    }
}

/// exp(scale·x), held between 1e-38 and 1e38. Its relative error is 3e-7 near 1, and 6e-6 at
/// those ends. A NaN stays one.
#[inline(always)]
pub(super) fn exp_scaled<S: Simd>(x: Lanes<S>, scale: f32) -> Lanes<S> {
    // For a NaN, `max` and `min` return their second operand on x86, and a NaN on Arm.
    let limit = Lanes::splat(x.simd, 87.0 / scale);
    let held = limit.min((-limit).max(x));
    let shifted = held.mul_add(scale * LOG2_E, ROUNDER + 127.0);
    let rest = held.mul_sub(scale * LOG2_E, shifted - (ROUNDER + 127.0));
    static FIT: Fit<6> =
        Fit::new([1.0, LN_2 - 1.8e-7, 0.240_222_42, 0.055_507_336, 0.009_671_513, 0.001_326_472_7]);
    FIT.at(rest) * Lanes::from_bits(shifted.to_bits() << 23)
}

#[inline(always)]
pub(super) fn exp<S: Simd>(x: Lanes<S>) -> Lanes<S> {
    exp_scaled(x, 1.0)
}

/// log₂ x within 1e-4, for positive normal x.
#[inline(always)]
pub(super) fn log2_roughly<S: Simd>(x: Lanes<S>) -> Lanes<S> {
    let bits: i32x16<S> = x.bitcast();
    let rest = (bits & 0x007F_FFFF | 0x3F80_0000).bitcast::<Lanes<S>>() - 1.0;
    static FIT: Fit<5> =
        Fit::new([8.759e-5 - 127.0, 1.437_704_3, -0.674_942_85, 0.318_679_06, -0.081_615_776]);
    FIT.at(rest) + (bits >> 23).to_float::<Lanes<S>>()
}

/// ln x within 4e-7 relative error, for positive normal x.
#[inline(always)]
pub(super) fn ln<S: Simd>(x: Lanes<S>) -> Lanes<S> {
    let bits: i32x16<S> = x.bitcast();
    let exponent = (bits - FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let rest = (bits - (exponent << 23)).bitcast::<Lanes<S>>() - 1.0;
    static FIT: Fit<8> = Fit::new([
        0.999_999_94,
        -0.500_003_64,
        0.333_350_6,
        -0.249_699_09,
        0.199_001_65,
        -0.172_508_31,
        0.162_225_75,
        -0.101_068_84,
    ]);
    FIT.at(rest).mul_add(rest, exponent.to_float::<Lanes<S>>() * LN_2)
}

/// ln(1 + x), accurate for small x too.
#[inline(always)]
pub(super) fn ln_1p<S: Simd>(x: Lanes<S>) -> Lanes<S> {
    let sum = x + 1.0;
    ln(sum) + (x - (sum - 1.0)) / sum
}

/// ln(1 + exp x), and its derivative, the sigmoid.
#[inline(always)]
pub(super) fn softplus<S: Simd>(x: Lanes<S>) -> [Lanes<S>; 2] {
    let (small, negative) = (exp(-x.abs()), x.simd_lt(0.0));
    [
        zero_where(negative, x) + ln_1p(small),
        negative.select(small, Lanes::splat(x.simd, 1.0)) / (small + 1.0),
    ]
}

/// `radius` times the cosine and sine of 2π·`turns`, within 1e-6, for `turns` in [-½, ½].
#[inline(always)]
pub(super) fn polar<S: Simd>(radius: Lanes<S>, turns: Lanes<S>) -> [Lanes<S>; 2] {
    // These are √2 times the sine and cosine of half the angle, which need no range reduction.
    static SINE: Fit<5> = Fit::new([4.442883, -7.3082414, 3.606289, -0.8457636, 0.10920575]);
    static COSINE: Fit<5> = Fit::new([SQRT_2, -6.978851, 5.739461, -1.883563, 0.31069818]);
    let square = turns * turns;
    let (sine, cosine) = (SINE.at(square) * turns, COSINE.at(square));
    let scaled = radius * sine;
    [(-scaled).mul_add(sine, radius), scaled * cosine]
}

/// tanh x within 4e-7 relative error.
#[inline(always)]
fn tanh<S: Simd>(x: Lanes<S>) -> Lanes<S> {
    static FIT: Fit<5> = Fit::new([1.0, -0.333_330_75, 0.133_249_07, -0.052_994_233, 0.017_151_3]);
    let small = FIT.at(x * x) * x;
    let decay = exp(x.abs() * -2.0);
    let large = ((-decay + 1.0) / (decay + 1.0)).copysign(x);
    x.abs().simd_lt(0.5).select(small, large)
}

/// From this size on, GELU is ReLU within 3e-32. Beyond it the terms would turn subnormal.
const GELU_LIMIT: f32 = 12.0;

/// For a size from 0 to [`GELU_LIMIT`]: exp(−size²/2), and the standard normal's tail beyond it.
#[inline(always)]
fn normal_tail<S: Simd>(size: Lanes<S>) -> [Lanes<S>; 2] {
    static FIT: Fit<8> = Fit::new([
        0.119_616_255,
        0.120_949_37,
        0.098_717_38,
        0.132_446_14,
        -0.060_930_956,
        0.214_144_6,
        -0.161_685_96,
        0.036_743_138,
    ]);
    let t = Lanes::splat(size.simd, 1.0) / size.mul_add(0.3, 1.0);
    let bell = exp(size * size * -0.5);
    [bell, FIT.at(t) * t * bell]
}

/// x·Φ(x), within 1e-6 relative error from −3 on, and 1e-8 absolute error below.
#[inline(always)]
pub(super) fn gelu<S: Simd>(x: Lanes<S>) -> Lanes<S> {
    let size = Lanes::splat(x.simd, GELU_LIMIT).min(x.abs());
    let [_, tail] = normal_tail(size);
    (-size).mul_add(tail, zero_where(x.simd_lt(0.0), x))
}

/// Φ(x) + x·φ(x), within 1e-6.
#[inline(always)]
pub(super) fn gelu_derivative<S: Simd>(x: Lanes<S>) -> Lanes<S> {
    const PEAK_DENSITY: f32 = 0.398_942_3;
    let size = Lanes::splat(x.simd, GELU_LIMIT).min(x.abs());
    let [bell, tail] = normal_tail(size);
    let at_negative = (size * -PEAK_DENSITY).mul_add(bell, tail);
    x.simd_lt(0.0).select(at_negative, -at_negative + 1.0)
}

/// `value`, with zeros where `mask` is set.
#[inline(always)]
pub(super) fn zero_where<S: Simd>(mask: fearless_simd::mask32x16<S>, value: Lanes<S>) -> Lanes<S> {
    mask.select(Lanes::splat(value.simd, 0.0), value)
}

/// The noise of a draw with this variance, and its derivative with respect to the variance.
#[inline(always)]
pub(super) fn draw<S: Simd>(variance: Lanes<S>, xi: Lanes<S>) -> [Lanes<S>; 2] {
    let deviation = (variance + VARIANCE_FLOOR).sqrt();
    [deviation * xi, zero_where(variance.simd_eq(0.0), xi / (deviation + deviation))]
}

#[inline(always)]
pub(super) fn activate<S: Simd>(activation: Activation, y: Lanes<S>) -> Lanes<S> {
    match activation {
        Activation::Identity => y,
        Activation::Relu => zero_where(y.simd_lt(0.0), y),
        Activation::Tanh => tanh(y),
        _ => unreachable!("an op fuses only what is fusable"),
    }
}

#[inline(always)]
pub(super) fn activate_backward<S: Simd>(
    activation: Activation,
    output: Lanes<S>,
    gradient: Lanes<S>,
) -> Lanes<S> {
    match activation {
        Activation::Identity => gradient,
        Activation::Relu => zero_where(output.simd_le(0.0), gradient),
        Activation::Tanh => gradient * output.mul_add(-output, 1.0),
        _ => unreachable!("an op fuses only what is fusable"),
    }
}

#[cfg(test)]
mod tests {
    use std::f64::consts::TAU;

    use fearless_simd::dispatch;

    use super::*;
    use crate::SimdLevel;

    /// Asserts `|error| <= bound * max(|exact|, floor)` over an interval, at every SIMD level.
    macro_rules! assert_close {
        ($x:ident => $ours:expr, $exact:expr, $range:expr, $bound:expr, $floor:expr) => {
            for level in SimdLevel::available() {
                for i in 0..=50_000 {
                    let x = $range.start + ($range.end - $range.start) * (i as f32 / 50_000.0);
                    let ours = dispatch!(level.token().unwrap(), simd => {
                        let $x = Lanes::splat(simd, x);
                        $ours[0]
                    });
                    let exact: f64 = $exact(f64::from(x));
                    let error = (f64::from(ours) - exact).abs() / exact.abs().max($floor);
                    assert!(error <= $bound, "{level:?} at {x}: {ours} against {exact}");
                }
            }
        };
    }

    #[test]
    fn exp_is_within_its_bound() {
        assert_close!(x => exp(x), f64::exp, (-1.0..1.0), 3e-7, 0.0);
        assert_close!(x => exp(x), f64::exp, (-87.0..87.0), 6e-6, 0.0);
    }

    #[test]
    fn logarithms_are_within_their_bound() {
        for range in [1e-30..1e-28, 1e-5..3.0, 3.0..1e30f32] {
            assert_close!(x => ln(x), f64::ln, range, 4e-7, 1e-30);
            assert_close!(x => log2_roughly(x), f64::log2, range, 1e-4, 1.0);
            assert_close!(x => ln_1p(x), f64::ln_1p, range, 4e-7, 0.0);
        }
    }

    #[test]
    fn cosine_and_sine_are_within_their_bound() {
        assert_close!(x => polar(Lanes::splat(x.simd, 1.0), x)[0], |x: f64| (TAU * x).cos(), (-0.5..0.5), 1e-6, 1.0);
        assert_close!(x => polar(Lanes::splat(x.simd, 1.0), x)[1], |x: f64| (TAU * x).sin(), (-0.5..0.5), 1e-6, 1.0);
    }

    #[test]
    fn gelu_and_its_derivative_are_within_their_bounds() {
        use crate::reference::formulas;
        let exact = |x| formulas::activate(Activation::Gelu, x);
        let slope = |x| formulas::activate_backward_at(Activation::Gelu, x, 1.0);
        assert_close!(x => gelu(x), exact, (-3.0..20.0), 1e-6, 1e-30);
        for range in [-20.0..20.0, -1e38..1e38f32] {
            assert_close!(x => gelu(x), exact, range, 1e-6, 1e-2);
            assert_close!(x => gelu_derivative(x), slope, range, 1e-6, 1.0);
        }
    }

    #[test]
    fn tanh_is_within_its_bound() {
        for range in [-2.0..2.0, -100.0..100.0f32] {
            assert_close!(x => tanh(x), f64::tanh, range, 4e-7, 1e-30);
        }
    }
}
