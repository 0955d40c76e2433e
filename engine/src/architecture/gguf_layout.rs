//! How GGUF's copy of a weight differs from transformers': in its shape, in its order, and in its values.

use super::WeightRole::*;
use super::{DeltaInputs, FeedForward, Mixer, ModelConfig, WeightId};
use crate::formats::convention::{Convention, Order, Values};

/// The tensor that holds what each rotary frequency is divided by.
pub(crate) const ROPE_DIVISORS: &str = "rope_freqs.weight";
/// LongRoPE has these two in its place.
pub(crate) const SHORT_ROPE_DIVISORS: &str = "rope_factors_short.weight";
pub(crate) const LONG_ROPE_DIVISORS: &str = "rope_factors_long.weight";

impl WeightId {
    /// The name of the fused tensor, such as `attn_qkv`, in which llama.cpp's converter may have put this weight. Its parts
    /// are stacked in the order of [`ModelConfig::weights`].
    pub(crate) fn fused_gguf_name(self) -> Option<String> {
        let module = match self.role {
            Query | Key | Value => "attn_qkv",
            DeltaQkv | DeltaGate => "attn_qkv_gate",
            DeltaBeta | DeltaAlpha => "ssm_beta_alpha",
            _ => return None,
        };
        Some(format!("blk.{}.{module}.{}", self.layer?, if self.is_bias { "bias" } else { "weight" }))
    }
}

impl ModelConfig {
    /// The same model with its matrices divided as an exported file has them. The experts' gates and ups are apart, since
    /// llama.cpp does not take them fused for every family.
    pub(crate) fn as_exported(&self) -> Self {
        let mut config = self.clone();
        for (mixer, feed_forward) in config.mixers.iter_mut().zip(&mut config.feed_forwards) {
            if let Mixer::DeltaNet(net) = mixer
                && net.inputs == DeltaInputs::Fused
            {
                net.inputs = DeltaInputs::FusedInParts;
            }
            if let FeedForward::Experts(experts) = feed_forward {
                experts.fused = false;
            }
        }
        config
    }

    /// The shape of `id` in GGUF, which leaves out the axis of size 1 that two of transformers' tensors have.
    pub(crate) fn gguf_shape(&self, id: WeightId) -> Vec<usize> {
        match (id.role, &self.shape(id)[..]) {
            (DeltaConvolution, &[channels, 1, width]) => vec![channels, width],
            (SharedRouter, &[1, hidden]) => vec![hidden],
            (_, shape) => shape.into(),
        }
    }

    /// How the rows and the values of `id` differ from transformers'.
    pub(crate) fn gguf_convention(&self, id: WeightId) -> Convention {
        let values = match id.role {
            DeltaDecay => Values::NegativeExponential,
            role if role.is_offset_norm() && self.norm_offset != 0.0 => Values::Plus(self.norm_offset),
            _ => Values::Same,
        };
        Convention { rows: self.gguf_row_order(id), values }
    }

    /// How the columns of `id` are ordered. Unlike rows, these keep their order when a file is read.
    pub(crate) fn gguf_column_order(&self, id: WeightId) -> Option<Order> {
        let net = self.delta_net_of(id).filter(|net| id.role == DeltaOutput && net.inputs == DeltaInputs::Separate)?;
        Some(Order::Transposed {
            skipped: 0,
            grid: [net.key_heads, net.value_heads / net.key_heads],
            cell: net.value_dim,
        })
    }

    fn gguf_row_order(&self, id: WeightId) -> Option<Order> {
        let mixer = &self.mixers[id.layer?];
        if let Some(attention) = mixer.attention() {
            let interleaved = self.family.weights.interleaves_rope_in_gguf && matches!(id.role, Query | Key);
            return interleaved.then_some(Order::Transposed { skipped: 0, grid: [2, attention.head_dim / 2], cell: 1 });
        }
        let net = mixer.delta_net()?;
        if net.inputs != DeltaInputs::Separate {
            return self.fused_order(id);
        }
        // Neighbouring value heads share a key head in transformers, and in llama.cpp they take the key heads in turn.
        let (skipped, cell) = match id.role {
            DeltaQkv | DeltaConvolution => (2 * net.key_heads * net.key_dim, net.value_dim),
            DeltaGate => (0, net.value_dim),
            DeltaAlpha | DeltaBeta | DeltaDecay | DeltaTimeBias => (0, 1),
            _ => return None,
        };
        Some(Order::Transposed { skipped, grid: [net.key_heads, net.value_heads / net.key_heads], cell })
    }
}
