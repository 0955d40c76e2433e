//! From the tensors that transformers saves to those that its text model has in memory.

use crate::Result;
use crate::architecture::ModelConfig;
use crate::architecture::WeightRole::{self, ExpertsDown, ExpertsGate, ExpertsGateUp, ExpertsUp};
use crate::formats::Weights;

/// Where a multimodal model keeps what a text model has under [`TEXT`].
pub(super) const NESTED: &str = "model.language_model.";
pub(super) const TEXT: &str = "model.";
/// The prefix of the text model and its head in older multimodal checkpoints, such as Gemma 3's.
const WHOLE_TEXT_MODEL: &str = "language_model.";
/// The layers that predict further tokens.
const PREDICTION: &str = "mtp.";

impl Weights {
    /// Names the tensors of a model that was saved without its head, such as Qwen3-Embedding, as they are beside one.
    pub(super) fn nest_bare_model(&mut self) {
        if self.shape("embed_tokens.weight").is_some() && !self.names().any(|name| name.starts_with(TEXT)) {
            self.rename(|name| Some(if name.starts_with("lm_head.") { name.into() } else { format!("{TEXT}{name}") }));
        }
    }

    /// Keeps the text model's tensors alone, by their names in a model of its own. All names start with `prefix`.
    /// Says whether they were nested in a multimodal model.
    pub(super) fn keep_text_model(&mut self, prefix: &str) -> bool {
        let older = format!("{prefix}{WHOLE_TEXT_MODEL}");
        if self.names().any(|name| name.starts_with(&older)) {
            self.rename(|name| Some(format!("{prefix}{}", name.strip_prefix(&older)?)));
            return true;
        }
        let nested = self.names().any(|name| name.strip_prefix(prefix).is_some_and(|name| name.starts_with(NESTED)));
        let is_tower = |name: &str| nested && name.starts_with(TEXT) && !name.starts_with("model.layers.");
        self.rename(|name| match name.strip_prefix(prefix).map(|rest| (rest, rest.strip_prefix(NESTED))) {
            Some((_, Some(inner))) => Some(format!("{prefix}{TEXT}{inner}")),
            Some((rest, None)) if is_tower(rest) || rest.starts_with(PREDICTION) => None,
            _ => Some(name.into()),
        });
        nested
    }

    /// Presents packed experts as the decoder has them.
    pub(super) fn unpack_experts(&mut self, config: &ModelConfig) -> Result<()> {
        for (id, packing) in config.weights().into_iter().filter_map(|id| config.packing(id).map(|of| (id, of))) {
            self.unpack(config.name(id), config.shape(id), packing, config.stays_in_mxfp4(id))?;
        }
        Ok(())
    }

    /// Presents the experts of each layer that has tensors for every one of them as two tensors for all.
    pub(super) fn fuse_experts(&mut self, config: &ModelConfig) -> Result<()> {
        for (layer, feed_forward) in config.feed_forwards.iter().enumerate() {
            let name = |role: WeightRole| config.name(role.in_layer(layer));
            let (Some(experts), None) = (feed_forward.experts(), self.shape(&name(ExpertsDown))) else { continue };
            for (whole, parts) in [(ExpertsGateUp, &[ExpertsGate, ExpertsUp][..]), (ExpertsDown, &[ExpertsDown])] {
                // The piece of `mlp.experts.up_proj` for expert 3 is `mlp.experts.3.up_proj.weight`.
                let piece = |expert, &part| name(part).replace(".experts.", &format!(".experts.{expert}.")) + ".weight";
                let pieces = (0..experts.count).flat_map(|expert| parts.iter().map(move |part| piece(expert, part)));
                let [piece_shape, shape] = [parts[0], whole].map(|role| config.shape(role.in_layer(layer)));
                self.join(&Vec::from_iter(pieces), &piece_shape[1..], name(whole), shape)?;
            }
        }
        Ok(())
    }
}
