// A convolution's products on the mainloop of portable.cuh. Each group has tiles of its own: 64x64
// or, at 16 bits, 128x128.

#include "convolution.cuh"
#include "portable.cuh"

#define SMALL(name, Op, E) PRODUCT(name##_small, Op, E, Convolution<E>, 64)
#define LARGE(name, Op, E) PRODUCT(name##_large, Op, E, Convolution<E>, 128)

GRADIENT_PRODUCTS(SMALL)
#ifndef NO_LARGE_TILES
GRADIENT_PRODUCTS(LARGE)
#endif
