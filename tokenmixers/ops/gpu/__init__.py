"""Run-time support for the Triton kernels: launching and precision. docs/triton.md describes the design."""
