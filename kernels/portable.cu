// A linear layer's products on the mainloop of portable.cuh.

#include "portable.cuh"

#define SMALL(name, Op, E) PRODUCT(name##_small, Op, E, Linear, 64)
#define LARGE(name, Op, E) PRODUCT(name##_large, Op, E, Linear, 128)

PRODUCTS(SMALL)
#ifndef SMALL_TILES_ONLY
PRODUCTS(LARGE)
#endif
