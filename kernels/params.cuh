// The kernels' parameters. Each kernel takes these structs by value, and a test holds them
// to their twins in src/cuda/params.rs. The ops' documentation says what the fields mean.
#pragma once

#include <stdint.h>

enum DType : uint32_t { kF32 = 0, kBf16 = 1, kU8 = 2, kF16 = 5 };
enum Activation : uint32_t { kIdentity = 0, kRelu = 1, kTanh = 2, kGelu = 3 };
enum Distribution : uint32_t { kNormal = 0, kSign = 1 };

// A row-major matrix. An absent one has no rows.
struct Matrix {
  char* data;
  uint64_t pitch;  // in bytes
  uint32_t rows;
  uint32_t cols;
  DType dtype;
  uint16_t aligned;  // whether it has elements, rows on multiples of 16 bytes, and a 32-bit pitch
  uint8_t written;   // for the host, which orders the kernels of a graph by it
  uint8_t element_bytes;
};

// Divides numbers below 2^31 by `value`, with a multiplication and a shift.
struct Divisor {
  uint32_t value, multiplier, shift;
};

// One group of a batch of images, as a matrix with a row for each position of each image and a
// column for each channel.
struct Planes {
  char* data;
  uint64_t pitch, group_pitch;  // in bytes, from one image and from one group to the next
  uint32_t rows, cols;
  DType dtype;
  uint32_t channel_pitch, pixel_pitch;  // in elements
  Divisor positions;
};

// A tap at a position lies on pixel (position * stride + tap * dilation - padding) / every, if that
// is whole and below `size`.
struct Axis {
  int32_t stride, dilation, padding;
  Divisor every;
  uint32_t size;
};

// The same with a column for each tap of each channel: the unfolded images, which are never stored.
struct Patches {
  Planes planes;
  Divisor width, taps, tap_width;
  Axis y, x;
  uint32_t padding;
};

struct Noise {
  const uint64_t* salt;  // if not null, it is XORed into the key
  uint32_t key[2];
  uint32_t draw;
  uint32_t row_offset;
};

struct Coefficients {
  float decay1, gain1, decay2, gain2, rate, epsilon;
};

// What a replayed graph reads from device memory, if the pointers are not null. The coefficients
// then lack their bias correction, which is for step number `count + *steps`.
struct LiveStep {
  const float *steps, *rate, *kl_weight;
  float count, log_beta1, log_beta2;
  uint32_t padding;
};

struct Step {
  Coefficients coefficients;
  LiveStep live;
};

struct Parameter {
  Matrix value, first_moment, second_moment;
};

// A weight is pruned where |theta| <= cutoff * sigma.
struct PosteriorStep {
  Parameter theta, log_sigma2;
  Matrix w, s;
  Step step;
  float cutoff;
  float kl_weight;
};

// How a product is cut into pieces. The first are whole output tiles. Each further tile is `splits`
// pieces, which share the `steps` of its depth.
struct Schedule {
  float4* parts;       // split-K's workspace
  uint32_t* arrivals;  // its counters, which are zero between launches
  uint32_t tile_rows, tile_cols, pieces, whole_tiles, splits, steps, steps_per_split;
  uint32_t mapped_outputs;  // how many outputs Hopper stores through TMA: all, or none
};

struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

// The two matrices of each side of a product, and its outputs.
struct TensorMaps {
  TensorMap left[2], right[2], outputs[2];
};

// For Flipout, `s` is delta and `r` holds the output's signs, here and in the backward passes.
struct ForwardParams {
  Matrix x, w, s, input_signs, bias, y, r;
  Noise noise;
  Activation activation;
  uint32_t group;
};

struct BackwardInputParams {
  Matrix g, r, w, s, x, input_signs, dx;
  Noise noise;
  Activation input_activation;
  uint32_t padding;
};

// The gradients go to `dw`, `ds` and `db` if those are present, and else into `update` and `bias`.
struct BackwardWeightParams {
  Matrix g, r, x, input_signs, s, weight_r, dw, ds, db;
  Noise noise;
  PosteriorStep update;
  Parameter bias;
  uint32_t accumulate, padding;
};

// The same three for a convolution. The matrices are the first group's.
struct ConvolutionForwardParams {
  Patches x, input_signs;
  Matrix w, s, bias;
  Planes y, r;
  Noise noise;
  Activation activation;
  uint32_t group;
};

struct ConvolutionInputParams {
  Patches g, r;
  Planes w, s, x, input_signs, dx;
  Activation input_activation;
  uint32_t padding;
};

struct ConvolutionWeightParams {
  Planes g, r;
  Patches x, input_signs;
  Matrix weight_r, dw, ds, db;
  uint32_t accumulate, padding;
};

// `first` and `second` are w and s, or their gradients.
struct PosteriorParams {
  Matrix theta, spread, first, second;
  const float* live_factor;  // if not null, it multiplies `factor`
  float prior_precision, log_prior_scale, cutoff, factor;
  uint32_t accumulate, padding;
};

struct KlParams {
  PosteriorParams posterior;
  Matrix parts, totals;
};

struct UpdateParams {
  Parameter parameter;
  Matrix gradient;
  Step step;
  float weight_decay, ceiling;
};

struct UpdatePosteriorParams {
  Matrix d_theta, d_log_sigma2;
  PosteriorStep update;
};

struct NoiseParams {
  Matrix out;
  Noise noise;
  Distribution distribution;
  uint32_t padding;
};

struct SampleWeightsParams {
  Matrix w, s, out, weight_r;
  Noise noise;
};

struct SampleOutputsParams {
  Matrix mean, variance, y;
  Noise noise;
  Activation activation;
  uint32_t padding;
};

struct GatherParams {
  Matrix source, indices, offset, scale, out;
};

struct ScoreParams {
  Matrix outputs, targets, scores, gradient, log_variance, shares;
  float factor;
  uint32_t block_per_row;  // or else a warp
};

// `out` is `values` times the mask. A binary mask has `scale` where its uniform reaches `dropped`.
// A Gaussian one has the deviation `scale`, unless `log_alpha` is present.
struct DropoutParams {
  Matrix values, out, x, log_alpha, shares;
  Noise noise;
  uint32_t binary, dropped;
  float scale;
  Activation input_activation;
};

// `out` is y, or dx if `g` is present.
struct PoolParams {
  Matrix x, g, out;
  Axis y_axis, x_axis;
  uint32_t kernel_size[2], output[2];
};

struct ActivateParams {
  Matrix x, g, out;
  Activation activation;
  uint32_t padding;
};

struct SumParams {
  Matrix values, factors, out;
};

// `size` is the image's, and `output` the window's positions on it.
struct Slide {
  uint32_t taps, stride, dilation, padding, size, output;
};

// A layer with no pooling has windows of one pixel.
struct SparseLayer {
  const uint32_t *offsets, *columns;
  const float *values, *bias;
  uint32_t count, group_inputs, group_outputs, outputs;
  Slide y, x, pool_y, pool_x;
  Activation activation;
  uint32_t padding;
};

// `side` examples go together. A staged layer reads `from`, and writes `to` or, if that is null,
// `y`. In shared memory the second buffer starts at row `second`.
struct SparseParams {
  Matrix x, inputs, y;
  const float* from;
  float* to;
  uint32_t picked, layers, side, second;
};

struct SparseLayers {
  SparseLayer all[4];
};
