// A linear layer's products on the mainloop of portable.cuh.

#include "portable.cuh"

#define TINY(name, Op, E) PRODUCT(name##_tiny, Op, E, Linear, 32)
#define SMALL(name, Op, E) PRODUCT(name##_small, Op, E, Linear, 64)
#define LARGE(name, Op, E) PRODUCT(name##_large, Op, E, Linear, 128)

LINEAR_PRODUCTS(TINY)
LINEAR_PRODUCTS(SMALL)
#ifndef NO_LARGE_TILES
LINEAR_PRODUCTS(LARGE)
#endif
