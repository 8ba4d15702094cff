// A convolution's products on the mainloop of portable.cuh, in tiles of 64x64. They are a linear
// layer's, on matrices that the loader gathers from the images as it goes:
//
//                    rows               columns            depth
//   forward          output positions   output channels    input channels and taps
//   backward_input   input pixels       input channels     output channels and taps
//   backward_weight  output channels    channels and taps  output positions
//
// Each group has tiles of its own, in one launch.

#include "portable.cuh"

struct Convolution {
  using ForwardParams = ConvolutionForwardParams;
  using InputParams = ConvolutionInputParams;
  using WeightParams = ConvolutionWeightParams;

  static DEVICE ForwardParams of_group(ForwardParams p, uint32_t group) {
    move(group, p.x.planes, p.input_signs.planes, p.w, p.s, p.y, p.r);
    move_vector(group, p.bias);
    p.group = group;
    return p;
  }

  static DEVICE InputParams of_group(InputParams p, uint32_t group) {
    move(group, p.g.planes, p.r.planes, p.w, p.s, p.x, p.input_signs, p.dx);
    return p;
  }

  static DEVICE WeightParams of_group(WeightParams p, uint32_t group) {
    move(group, p.g, p.r, p.x.planes, p.input_signs.planes, p.weight_r, p.dw, p.ds);
    move_vector(group, p.db);
    return p;
  }

 private:
  static DEVICE uint64_t group_pitch(const Planes& m) { return m.group_pitch; }
  static DEVICE uint64_t group_pitch(const Matrix& m) { return m.rows * m.pitch; }

  template <class... M>
  static DEVICE void move(uint32_t group, M&... matrices) {
    ((matrices.data += group * group_pitch(matrices)), ...);
  }

  static DEVICE void move_vector(uint32_t group, Matrix& m) {
    m.data += sizeof(float) * group * m.cols;
    m.aligned = false;
  }
};

#define SMALL(name, Op, E) PRODUCT(name##_small, Op, E, Convolution, 64)
GRADIENT_PRODUCTS(SMALL)
