"""Sparse Variational Dropout on fused kernels. The PyTorch API is `sparse_vd.torch`."""
