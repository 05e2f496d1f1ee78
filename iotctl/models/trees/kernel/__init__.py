"""The numba functions of boosted trees. Only the compiling process imports them."""
