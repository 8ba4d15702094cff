// A layer's three fused products, as their operands and their epilogues. Both mainloops run these.
//
//                    first    second, for LRT   second, for Flipout     epilogue
//   forward          x w^T    x^2 s^T           (x signs) delta^T       bias, noise, activation
//   backward_input   g w      (g r) s           (g signs) delta         sum, activation'
//   backward_weight  g^T x    (g r)^T x^2       (g signs)^T (x signs)   store, or the optimiser
//
// `Plain` has no second product: it serves the mean, and a shared sample of the weights.
#pragma once

#include "activation.cuh"
#include "philox.cuh"
#include "product.cuh"
#include "weights.cuh"

// An estimator, as how its second product gets each operand.
template <Second kInputOf, Second kWeightsOf, Second kGradientOf>
struct Estimator {
  static constexpr Second kInput = kInputOf, kWeights = kWeightsOf, kGradient = kGradientOf;
};
using Plain = Estimator<Second::kNone, Second::kNone, Second::kNone>;
using Lrt = Estimator<Second::kSquare, Second::kOther, Second::kProduct>;
using Flipout = Estimator<Second::kProduct, Second::kOther, Second::kProduct>;

// The parameters of a layer's products. convolution.cu has the other kind.
struct Linear {
  using ForwardParams = ::ForwardParams;
  using InputParams = BackwardInputParams;
  using WeightParams = BackwardWeightParams;

  template <class Params>
  static DEVICE const Params& of_group(const Params& p, uint32_t) {
    return p;
  }
};

template <class E, class S>
struct Forward {
  using Shapes = S;
  using Params = typename S::ForwardParams;
  using Left = Side<Rows::kAlongDepth, E::kInput, decltype(Params::x)>;
  using Right = Side<Rows::kAlongDepth, E::kWeights, decltype(Params::w)>;
  static constexpr bool kTotals = false;

  static DEVICE Left left(const Params& p) { return {p.x, p.input_signs}; }
  static DEVICE Right right(const Params& p) { return {p.w, p.s}; }

  template <class Sums>
  static DEVICE void epilogue(const Params& p, const Sums& sums) {
    sums.for_each_octet(
        p.y.rows, p.y.cols, [&](uint32_t row, uint32_t col, Octet y, const Octet& second) {
          // The bias is added last, so that its load overlaps the noise.
          const Octet bias = present(p.bias) ? Octet::read<true>(p.bias, 0, col) : Octet{};
          if constexpr (E::kInput == Second::kSquare) {
            const Draw sample =
                draw(second, normals(p.noise, p.noise.row_offset + row, p.group, col));
            y = y + sample.noise;
            if (present(p.r)) sample.r.write(p.r, row, col);
          } else if constexpr (E::kInput == Second::kProduct) {
            y = y + second * Octet::read(p.r, row, col);
          }
          y = y + bias;
          activate(p.activation, y);
          y.write(p.y, row, col);
        });
  }
};

// LRT and Flipout differ only in the second product's factor: 2x, or the input's signs.
template <class E, class S>
struct BackwardInput {
  using Shapes = S;
  using Params = typename S::InputParams;
  using Left = Side<Rows::kAlongDepth, E::kGradient, decltype(Params::g)>;
  using Right = Side<Rows::kAcrossDepth, E::kWeights, decltype(Params::w)>;
  static constexpr bool kTotals = false;

  static DEVICE Left left(const Params& p) { return {p.g, p.r}; }
  static DEVICE Right right(const Params& p) { return {p.w, p.s}; }

  template <class Sums>
  static DEVICE void epilogue(const Params& p, const Sums& sums) {
    sums.for_each_octet(
        p.dx.rows, p.dx.cols, [&](uint32_t row, uint32_t col, Octet dx, const Octet& second) {
          const Octet x = Octet::read(p.x, row, col);
          if constexpr (E::kWeights != Second::kNone) {
            dx = dx +
                 second * (present(p.input_signs) ? Octet::read(p.input_signs, row, col) : x + x);
          }
          activate_backward(p.input_activation, x, dx);
          dx.write(p.dx, row, col);
        });
  }
};

template <class E, class S>
struct BackwardWeight {
  using Shapes = S;
  using Params = typename S::WeightParams;
  using Left = Side<Rows::kAcrossDepth, E::kGradient, decltype(Params::g)>;
  using Right = Side<Rows::kAcrossDepth, E::kInput, decltype(Params::x)>;
  static constexpr bool kTotals = true;

  static DEVICE Left left(const Params& p) { return {p.g, p.r}; }
  static DEVICE Right right(const Params& p) { return {p.x, p.input_signs}; }

  template <class Sums>
  static DEVICE void epilogue(const Params& p, const Sums& sums) {
    sums.for_each_total(p.g.cols, [&](uint32_t row, float db) { finish_bias(p, row, db); });
    sums.template for_each_octet<true>(
        p.g.cols, columns(p.x), [&](uint32_t row, uint32_t col, const Octet& dw, Octet ds) {
          if constexpr (E::kInput != Second::kSquare)
            ds = present(p.weight_r) ? ds * Octet::read(p.weight_r, row, col) : Octet{};
          finish_weights(p, row, col, dw, ds);
        });
  }
};

// Calls `EACH(name, Op, E)` for every product and estimator.
#define PRODUCTS(EACH)                               \
  EACH(forward, Forward, Lrt)                        \
  EACH(forward_plain, Forward, Plain)                \
  EACH(forward_flipout, Forward, Flipout)            \
  EACH(backward_input, BackwardInput, Lrt)           \
  EACH(backward_input_plain, BackwardInput, Plain)   \
  EACH(backward_weight, BackwardWeight, Lrt)         \
  EACH(backward_weight_plain, BackwardWeight, Plain) \
  EACH(backward_weight_flipout, BackwardWeight, Flipout)
