"""Run-time support for the Numba kernels: launching, SIMD vectors, memory and the disk cache."""
