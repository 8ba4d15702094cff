// A layer's fused products, as their operands and their epilogues. Both mainloops run these.
//
//                    first    second, for LRT   second, for Flipout     epilogue
//   forward          x w^T    x^2 s^T           (x signs) delta^T       bias, noise, activation
//   backward_input   g w      (g r) s           (g signs) delta         sum, activation'
//   backward_weight  g^T x    (g r)^T x^2       (g signs)^T (x signs)   store
//   backward_update  the same                                           the optimiser
//
// `Plain` has no second product: it serves the mean, and a shared sample of the weights.
//
// An epilogue is made once for a lane's `kWidth` columns. For each row, `load` starts reading its
// inputs, `compute` joins them with the sums, and `store` writes the outputs; see epilogue.cuh.
#pragma once

#include "activation.cuh"
#include "epilogue.cuh"
#include "images.cuh"
#include "optimiser.cuh"
#include "philox.cuh"

// An estimator, as how its second product gets each operand.
template <Second kInputOf, Second kWeightsOf, Second kGradientOf>
struct Estimator {
  static constexpr Second kInput = kInputOf, kWeights = kWeightsOf, kGradient = kGradientOf;
  static constexpr bool kIsLrt = kInput == Second::kSquare, kIsFlipout = kInput == Second::kProduct;
};
using Plain = Estimator<Second::kNone, Second::kNone, Second::kNone>;
using Lrt = Estimator<Second::kSquare, Second::kOther, Second::kProduct>;
using Flipout = Estimator<Second::kProduct, Second::kOther, Second::kProduct>;

// The parameters of a layer's products. convolution.cuh has the other kind.
struct Linear {
  using ForwardParams = ::ForwardParams;
  using InputParams = BackwardInputParams;
  using WeightParams = BackwardWeightParams;
  // The weights that a lane updates together.
  static constexpr int kUpdateWidth = 8;

  template <class Params>
  static DEVICE const Params& of_group(const Params& p, uint32_t) {
    return p;
  }
};

// What the ops have unless they say otherwise.
template <class E, class S, class P>
struct Product {
  using Shapes = S;
  using Precision = P;
  static constexpr DType kType = P::kType, kNoiseType = P::OfNoise::kType;
  // Whether the rows of the left operand are summed too.
  static constexpr bool kTotals = false;
  // Whether no term of the second product is negative.
  static constexpr bool kSecondIsVariance = false;
  // The adjacent outputs that a lane finishes together.
  static constexpr int kWidth = 8;
  // Whether the epilogue has a `prefetch`.
  static constexpr bool kPrefetches = false;
};

// Outputs with a row for each example: y and r, or dx.
template <int kCount>
struct Activations {
  Octet octets[kCount];
};

struct NoInputs {};

template <class E, class S, class P>
struct Forward : Product<E, S, P> {
  using Base = Product<E, S, P>;
  using Params = typename S::ForwardParams;
  using Left = Side<Rows::kAlongDepth, E::kInput, decltype(Params::x)>;
  using Right = Side<Rows::kAlongDepth, E::kWeights, decltype(Params::w)>;
  static constexpr bool kSecondIsVariance = E::kIsLrt;

  static DEVICE Left left(const Params& p) { return {p.x, p.input_signs}; }
  static DEVICE Right right(const Params& p) { return {p.w, p.s}; }
  static DEVICE uint32_t rows(const Params& p) { return p.y.rows; }
  static DEVICE uint32_t cols(const Params& p) { return p.y.cols; }

  struct Epilogue {
    // Flipout's signs.
    using Inputs = std::conditional_t<E::kIsFlipout, Stored<Base::kNoiseType>, NoInputs>;
    using Outputs = Activations<E::kIsLrt ? 2 : 1>;

    uint32_t col;
    Octet bias;
    Philox philox;

    DEVICE Epilogue(const Params& p, const Ragged<8>& columns) : col(columns.col), philox(p.noise) {
      at_place(p.bias.aligned, columns, [&](auto place) { bias = place.read_or_zeros(p.bias); });
    }

    static DEVICE bool is_aligned(const Params& p) { return all_aligned(p.y, p.r); }

    template <class Place>
    static DEVICE Inputs load(const Params& p, const Place& place) {
      return place.template fetch<Base::kNoiseType>(p.r);
    }

    DEVICE Outputs compute(const Params& p, uint32_t row, const Inputs& signs, Octet y,
                           const Octet& second) const {
      Outputs outputs;
      if constexpr (E::kIsLrt) {
        const Draw sample = draw(second, philox.adjacent(p.noise.row_offset + row, p.group, col));
        y = y + sample.noise;
        outputs.octets[1] = sample.r;
      } else if constexpr (E::kIsFlipout) {
        y = y + second * signs.widened();
      }
      outputs.octets[0] = y + bias;
      activate(p.activation, outputs.octets[0]);
      return outputs;
    }

    template <class Place>
    static DEVICE void store(const Params& p, const Place& place, const Outputs& outputs) {
      place.template write<Base::kType>(p.y, outputs.octets[0]);
      if constexpr (E::kIsLrt) {
        if (present(p.r)) place.template write<Base::kNoiseType>(p.r, outputs.octets[1]);
      }
    }
  };
};

// LRT and Flipout differ only in the second product's factor: 2x, or the input's signs.
template <class E, class S, class P>
struct BackwardInput : Product<E, S, P> {
  using Base = Product<E, S, P>;
  using Params = typename S::InputParams;
  using Left = Side<Rows::kAlongDepth, E::kGradient, decltype(Params::g)>;
  using Right = Side<Rows::kAcrossDepth, E::kWeights, decltype(Params::w)>;

  static DEVICE Left left(const Params& p) { return {p.g, p.r}; }
  static DEVICE Right right(const Params& p) { return {p.w, p.s}; }
  static DEVICE uint32_t rows(const Params& p) { return p.dx.rows; }
  static DEVICE uint32_t cols(const Params& p) { return p.dx.cols; }

  struct Epilogue {
    struct Inputs {
      Stored<Base::kType> x;
      std::conditional_t<E::kIsFlipout, Stored<Base::kNoiseType>, NoInputs> signs;
    };
    using Outputs = Activations<1>;

    DEVICE Epilogue(const Params&, const Ragged<8>&) {}

    static DEVICE bool is_aligned(const Params& p) { return all_aligned(p.x, p.input_signs, p.dx); }

    template <class Place>
    static DEVICE Inputs load(const Params& p, const Place& place) {
      Inputs inputs{place.template fetch<Base::kType>(p.x)};
      if constexpr (E::kIsFlipout)
        inputs.signs = place.template fetch<Base::kNoiseType>(p.input_signs);
      return inputs;
    }

    DEVICE Outputs compute(const Params& p, uint32_t, const Inputs& inputs, Octet dx,
                           const Octet& second) const {
      const Octet x = inputs.x.widened();
      if constexpr (E::kIsLrt) dx = dx + second * (x + x);
      if constexpr (E::kIsFlipout) dx = dx + second * inputs.signs.widened();
      activate_backward(p.input_activation, x, dx);
      return {dx};
    }

    template <class Place>
    static DEVICE void store(const Params& p, const Place& place, const Outputs& outputs) {
      place.template write<Base::kType>(p.dx, outputs.octets[0]);
    }
  };
};

// The product of both kinds of weight gradient.
template <class E, class S, class P, int kOwnWidth>
struct OverBatch : Product<E, S, P> {
  using Params = typename S::WeightParams;
  using Left = Side<Rows::kAcrossDepth, E::kGradient, decltype(Params::g)>;
  using Right = Side<Rows::kAcrossDepth, E::kInput, decltype(Params::x)>;
  static constexpr bool kTotals = true;
  static constexpr int kWidth = kOwnWidth;
  using Values = Floats<kWidth>;

  static DEVICE Left left(const Params& p) { return {p.g, p.r}; }
  static DEVICE Right right(const Params& p) { return {p.x, p.input_signs}; }
  static DEVICE uint32_t rows(const Params& p) { return p.g.cols; }
  static DEVICE uint32_t cols(const Params& p) { return columns(p.x); }

  // The warp's totals are the gradients of 16 biases.
  template <class Sums>
  static DEVICE void finish_totals(const Params& p, uint32_t row0, const Sums& sums) {
    sums.for_each_total([&](uint32_t row, float db) {
      if (row0 + row < rows(p)) finish_bias(p, row0 + row, db);
    });
  }

  // LRT's second product is `ds` itself. A sample of the weights multiplies it by `weight_r`, which
  // the mean lacks.
  struct SampleFactor {
    Stored<P::OfNoise::kType, kWidth> weight_r;

    template <class Place>
    DEVICE void load(const Params& p, const Place& place) {
      weight_r = {};
      if (present(p.weight_r)) weight_r = place.template fetch<P::OfNoise::kType>(p.weight_r);
    }
    DEVICE Values ds(const Values& second) const { return second * weight_r.widened(); }
  };
  struct NoFactor {
    template <class Place>
    DEVICE void load(const Params&, const Place&) {}
    DEVICE Values ds(const Values& second) const { return second; }
  };
  using Factor = std::conditional_t<E::kIsLrt, NoFactor, SampleFactor>;
};

template <class E, class S, class P>
struct BackwardWeight : OverBatch<E, S, P, 4> {
  using Params = typename S::WeightParams;

  struct Epilogue {
    struct Outputs {
      Quad dw, ds;
    };
    struct Inputs : OverBatch<E, S, P, 4>::Factor {
      Outputs earlier;
    };

    DEVICE Epilogue(const Params&, const Ragged<4>&) {}

    static DEVICE bool is_aligned(const Params& p) { return all_aligned(p.weight_r, p.dw, p.ds); }

    template <class Place>
    static DEVICE Inputs load(const Params& p, const Place& place) {
      Inputs inputs = {};
      inputs.load(p, place);
      if (p.accumulate) inputs.earlier = {place.read(p.dw), place.read_or_zeros(p.ds)};
      return inputs;
    }

    DEVICE Outputs compute(const Params&, uint32_t, const Inputs& inputs, const Quad& dw,
                           const Quad& second) const {
      return {dw + inputs.earlier.dw, inputs.ds(second) + inputs.earlier.ds};
    }

    template <class Place>
    static DEVICE void store(const Params& p, const Place& place, const Outputs& outputs) {
      place.write(p.dw, outputs.dw);
      if (present(p.ds)) place.write(p.ds, outputs.ds);
    }
  };
};

template <class E, class S, class P>
struct BackwardUpdate : OverBatch<E, S, P, S::kUpdateWidth> {
  using Params = typename S::WeightParams;
  static constexpr int kWidth = S::kUpdateWidth;
  static constexpr bool kPrefetches = true;

  struct Epilogue {
    struct Inputs : OverBatch<E, S, P, S::kUpdateWidth>::Factor {
      PosteriorState<kWidth> state;
    };
    using Outputs = SteppedPosterior<kWidth>;

    PosteriorOptimiser optimiser;

    DEVICE Epilogue(const Params& p, const Ragged<kWidth>&) : optimiser(p.update) {}

    static DEVICE bool is_aligned(const Params& p) { return all_aligned(p.weight_r, p.update); }

    static DEVICE void prefetch(const Params& p, uint32_t row, uint32_t col) {
      prefetch_state(p.update.theta, row, col);
      prefetch_state(p.update.log_sigma2, row, col);
    }

    template <class Place>
    static DEVICE Inputs load(const Params& p, const Place& place) {
      Inputs inputs;
      inputs.load(p, place);
      inputs.state = PosteriorState<kWidth>::read(p.update, place);
      return inputs;
    }

    DEVICE Outputs compute(const Params&, uint32_t, const Inputs& inputs, const Floats<kWidth>& dw,
                           const Floats<kWidth>& second) const {
      return optimiser.step<true>(inputs.state, dw, inputs.ds(second));
    }

    template <class Place>
    static DEVICE void store(const Params& p, const Place& place, const Outputs& outputs) {
      outputs.write(p.update, place);
      place.template write<P::kType>(p.update.w, outputs.w);
      place.template write<P::OfNoise::kType>(p.update.s, outputs.s);
    }
  };
};

// Calls `EACH(name, Op, E)` for each estimator of one op.
#define ESTIMATORS(EACH, name, Op) \
  EACH(name, Op, Lrt)              \
  EACH(name##_plain, Op, Plain)    \
  EACH(name##_flipout, Op, Flipout)

// The same for the ops that every layer has, and for all those of a linear one.
#define GRADIENT_PRODUCTS(EACH)                   \
  ESTIMATORS(EACH, forward, Forward)              \
  ESTIMATORS(EACH, backward_input, BackwardInput) \
  ESTIMATORS(EACH, backward_weight, BackwardWeight)

#define LINEAR_PRODUCTS(EACH) \
  GRADIENT_PRODUCTS(EACH)     \
  ESTIMATORS(EACH, backward_update, BackwardUpdate)
