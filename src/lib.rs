//! Kernels for AMD GPUs.
