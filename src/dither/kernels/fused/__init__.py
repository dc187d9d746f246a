"""The rules of `kernels._plain`, compiled by Numba to make one pass over memory. Private."""
