//! The description from which a model is made.

use lanefuse::DType;

use crate::architecture::ModelConfig;
use crate::files::{Adapter, LoraConfig, SwitchableAdapter};
use crate::formats::Weights;

/// All that it takes to make a model.
#[derive(Clone, Copy)]
pub struct Blueprint<'a> {
    /// Its shape, and which of its matrices are quantised.
    pub config: &'a ModelConfig,
    /// The type to compute in, whichever the weights were saved in.
    pub dtype: DType,
    /// The length of the longest sequence.
    pub positions: usize,
    /// Its weights.
    pub source: Source<'a>,
    /// Its adapters. With them, the weights are not trained.
    pub lora: Option<Lora<'a>>,
    /// The adapters that each run of an inference pass chooses among.
    pub switchable: &'a [SwitchableAdapter],
    /// Whether it can be trained.
    pub gradients: Gradients,
}

/// Where weights come from.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// From files.
    Saved(&'a Weights),
    /// From a seed, for benchmarks.
    Random(u64),
    /// From nowhere: their values are never set. For memory plans on a dry twin.
    Blank,
}

/// Where adapters come from.
#[derive(Clone, Copy)]
pub enum Lora<'a> {
    /// From files.
    Saved(&'a Adapter),
    /// From a seed, as peft starts them.
    Fresh(&'a LoraConfig, u64),
}

/// Which gradients exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gradients {
    /// For inference.
    None,
    /// One for every weight that is trained.
    Whole,
    /// All layers share one layer's, so each must be used and cleared before the next is computed.
    OneLayer,
}

/// The part of a model that stays on the host, while a GPU has the rest. Such a model cannot be trained.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Split {
    /// How many of the first layers run on the CPU, with their caches.
    pub host_layers: usize,
    /// How many of the first layers keep their routed experts in the host's memory.
    pub host_expert_layers: usize,
}
