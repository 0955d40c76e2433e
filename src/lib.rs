//! GPU kernels for training and running language models on AMD cards, behind a safe API.
//!
//! The kernels are compiled ahead of time and embedded, so a program that uses this crate needs the GPU's driver and
//! its HIP runtime but no SDK, and starts on any machine. Open a [`Device`], put data in [`Tensor`]s, and run an op.

/// The README's example.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

mod catalog;
mod checker;
mod device;
#[cfg_attr(not(feature = "verify"), expect(dead_code, reason = "only the tuner writes tables"))]
mod dispatch;
mod driver;
mod dtype;
mod error;
mod ops;
mod params;
mod random;
mod runtime;
#[cfg_attr(not(simulator), expect(dead_code, reason = "the build script uses the rest"))]
mod targets;
mod tensor;
#[cfg(feature = "verify")]
mod tools;
#[cfg(feature = "verify")]
mod verify;

#[doc(hidden)]
pub mod internal;

pub use device::{Allocator, Device, MemoryUse};
pub use dispatch::KernelPath;
pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use ops::attention::{Attention, Sequences};
pub use ops::matmul::Matmul;
pub use ops::optimizer::{Adafactor, AdamW, Algorithm, GradientNorm, Optimizer, Parameter, StateLayout};
pub use tensor::Tensor;
