//! GPU kernels for training and running language models on AMD cards, behind a safe API.
//!
//! The kernels are compiled ahead of time and embedded, so a program that uses this crate needs the GPU's driver and
//! its HIP runtime but no SDK, and starts on any machine. Open a [`Device`], put data in [`Tensor`]s, and run an op.
//!
//! | To | Use |
//! |---|---|
//! | Build a decoder | [`Embedding`], [`RmsNorm`], [`Matmul`], [`Rope`], [`Attention`], [`GatedActivation`] |
//! | Train it | Their backward passes, [`LinearCrossEntropy`], [`Optimizer`] |
//! | Generate | [`QuantMatmul`], [`KvCache`], [`DecodeAttention`], [`Sample`] |
//!
//! `examples/decoder.rs` trains a small decoder and samples from it. A backward pass overwrites the gradients of activations,
//! and adds to those of weights.
//!
//! A wrong shape, type, stride or device is an [`Error`], and changes nothing. Ids, positions and page numbers stay on the
//! device, where no error can name them. A bad one never leads outside a tensor, and each op says what it gives.
//!
//! # Aligned rows
//!
//! Some ops move eight elements at a time, and so take only tensors with *aligned rows*: the last axis has stride 1 and a
//! length that is a multiple of 8, and each row starts on a multiple of 16 bytes. A new tensor of such a width qualifies, and
//! so does any [`narrow`](Tensor::narrow) of it that keeps to multiples of 8 columns.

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
pub use ops::cross_entropy::LinearCrossEntropy;
pub use ops::decode_attention::DecodeAttention;
pub use ops::embedding::Embedding;
pub use ops::gated_activation::{Activation, GatedActivation};
pub use ops::kv_cache::{CacheType, KvCache, PAGE_TOKENS};
pub use ops::matmul::Matmul;
pub use ops::optimizer::{Adafactor, AdamW, Algorithm, GradientNorm, Optimizer, Parameter, StateLayout};
pub use ops::quant::{QuantMatmul, QuantMatrix, QuantType};
pub use ops::rms_norm::RmsNorm;
pub use ops::rope::Rope;
pub use ops::sample::{Draw, Sample, Sampling};
pub use tensor::Tensor;
