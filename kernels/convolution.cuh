// A convolution's products are a linear layer's, on matrices that are read out of the images:
//
//                    rows               columns                   depth
//   forward          output positions   output channels           taps and input channels
//   backward_input   input pixels       input channels            taps and output channels
//   backward_weight  output channels    taps and input channels   output positions
//
// All groups share one launch. With a stride, `backward_input` takes one for each set of pixels
// that meet the same taps; see `Phase` in src/cuda/images.rs.
#pragma once

#include "layer.cuh"

// `of_group` moves the operands to one group. It also restates which of their fields are equal, so
// that the compiler finds a place once for all matrices that share it.
template <class E>
struct Convolution {
  using ForwardParams = ConvolutionForwardParams;
  using InputParams = ConvolutionInputParams;
  using WeightParams = ConvolutionWeightParams;

  static DEVICE ForwardParams of_group(ForwardParams p, uint32_t group) {
    move(group, p.x.planes, p.input_signs.planes, p.w, p.s, p.y, p.r);
    move_vector(group, p.bias);
    p.group = group;
    share_grid(p.y, p.r);
    spread_over_pixels(p.input_signs.planes);
    return p;
  }

  static DEVICE InputParams of_group(InputParams p, uint32_t group) {
    move(group, p.g.planes, p.r.planes, p.w, p.s, p.x, p.input_signs, p.dx);
    share_grid(p.dx, p.x, p.input_signs);
    share_pixel_pitches(p.w, p.s);
    follow_gradient(p.g.planes, p.r.planes);
    return p;
  }

  static DEVICE WeightParams of_group(WeightParams p, uint32_t group) {
    move(group, p.g, p.r, p.x.planes, p.input_signs.planes, p.weight_r, p.dw, p.ds);
    move_vector(group, p.db);
    share_grid(p.x.planes, p.g);
    spread_over_pixels(p.input_signs.planes);
    follow_gradient(p.g, p.r);
    return p;
  }

 private:
  template <class... M>
  static DEVICE void share_grid(const Planes& first, M&... others) {
    ((others.positions = first.positions, others.width = first.width), ...);
  }

  static DEVICE void share_pixel_pitches(const Planes& first, Planes& other) {
    other.y_pitch = first.y_pitch, other.x_pitch = first.x_pitch;
  }

  // Flipout has one sign for all pixels of a channel.
  static DEVICE void spread_over_pixels(Planes& signs) { signs.y_pitch = signs.x_pitch = 0; }

  static DEVICE void follow_gradient(const Planes& g, Planes& r) {
    if constexpr (E::kIsFlipout) return spread_over_pixels(r);
    share_pixel_pitches(g, r);
  }

  static DEVICE uint64_t group_pitch(const Planes& m) { return m.group_pitch; }
  static DEVICE uint64_t group_pitch(const Matrix& m) { return m.rows * m.pitch; }

  template <class... M>
  static DEVICE void move(uint32_t group, M&... matrices) {
    ((matrices.data += group * group_pitch(matrices)), ...);
  }

  static DEVICE void move_vector(uint32_t group, Matrix& m) {
    m.data += sizeof(float) * group * m.cols;
    m.aligned = m.aligned && group * m.cols % 4 == 0;
  }
};
