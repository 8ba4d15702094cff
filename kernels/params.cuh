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

// Divides numbers below 2^31 by `value`, with a multiplication and a shift. Its negation saves
// the remainder an instruction.
struct Divisor {
  uint32_t value, negated, multiplier, shift;
};

// One group of a batch of images, as a matrix with a row for each position of a grid on each image,
// and a column for each channel. The pitches are in bytes, and say which layout the images have.
struct Planes {
  char* data;
  uint64_t pitch, group_pitch;  // from one image and from one group to the next
  uint32_t rows, cols;
  DType dtype;
  uint32_t channel_pitch, y_pitch, x_pitch;
  Divisor positions, width;  // of the grid
  uint32_t piece_bytes;      // the widest aligned copy of adjacent columns: 16, 8 or 4, or else 0
  uint32_t padding;
};

// A group's weights with a row for each tap of each output channel, tap by tap. An output channel's
// kernel stands for an image, and `positions` is the number of those channels.
struct KernelTaps : Planes {};

// A tap at a position lies on pixel position * stride + tap * dilation - padding, if that is below
// `size`.
struct Axis {
  int32_t stride, dilation, padding;
  uint32_t size;
};

// Planes with a column for each tap of each channel: the unfolded images, which are never stored.
struct Patches {
  Planes planes;
  Divisor run, tap_width;  // `run` adjacent columns share a tap, or else a channel
  Axis y, x;
  uint32_t tap_by_tap, padding;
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
  KernelTaps w, s;
  Planes x, input_signs, dx;
  Activation input_activation;
  uint32_t padding;
};

struct ConvolutionWeightParams {
  Planes g, r;
  Patches x, input_signs;
  Matrix weight_r, dw, ds, db;
  uint32_t accumulate, padding;
};

// How the threads of narrow.cu share a convolution. `channels` counts those that the product makes,
// in all groups. `lanes` of a warp's lanes take different rows of the same channel.
struct NarrowGrid {
  uint32_t channels, lanes, kernel_size[2];
};

// `first` and `second` are w and s, or their gradients.
struct PosteriorParams {
  Matrix theta, spread, first, second;
  Matrix centre;             // a Gaussian prior's means, if they are not zero
  const float* live_factor;  // if not null, it multiplies `factor`
  float prior_precision, log_prior_scale, cutoff, factor;
  uint32_t accumulate, padding;
};

struct CountKeptParams {
  Matrix theta, log_sigma2, counts;
  float cutoffs[16];
};

struct PruneGroupsParams {
  Matrix theta, log_sigma2;
  uint32_t stride, pruned;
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

// Each of the first `count` rows of `from` starts a matrix of `rows` by `cols`, and that of `to`
// its transpose. A block takes a tile of 2^`width_log2` columns at a time.
struct TransposeParams {
  Matrix from, to;
  uint64_t from_row_pitch, to_row_pitch;  // in bytes
  uint32_t count, rows, cols, width_log2;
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

// A batch of images in f32, in any order. The pitches are in elements.
struct Strided {
  float* data;
  uint64_t example_pitch;
  uint32_t channel_pitch, pixel_pitch;
};

struct SparsePickParams {
  Matrix x, inputs;
  Strided to;
  uint32_t picked, padding;
};

// A site is one position of one example, after pooling. 2^`lanes_log2` neighbouring threads take
// neighbouring sites, or in `sparse_rows` share a row. A warp makes `run` channels in turn.
struct SparseLayerParams {
  SparseLayer layer;
  Strided from, to;
  Divisor group_outputs, taps, tap_width, positions, width, sites;
  uint32_t channels, lanes_log2, run, padding;
};

// `side` examples go together. In shared memory the second buffer starts at row `second`.
struct SparseNetworkParams {
  Matrix x, inputs, y;
  uint32_t picked, layers, side, second;
};

struct SparseLayers {
  SparseLayer all[4];
};
