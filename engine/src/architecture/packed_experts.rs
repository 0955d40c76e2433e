//! Experts whose checkpoints have gpt-oss's layout: gates and ups in turn, and matrices that are transposed or in MXFP4.
//!
//! They are put into the decoder's layout as a file is read, and back as one is written, and never in a pass.

use lanefuse::QuantType;
use serde_json::Value;

use super::WeightRole::{ExpertsDown, ExpertsGateUp};
use super::{ModelConfig, WeightId};
use crate::formats::convention::Order;
use crate::formats::packed_experts::ExpertPacking;

impl ModelConfig {
    /// How transformers' files hold `id`, unless it is as the decoder has it.
    pub(crate) fn packing(&self, id: WeightId) -> Option<ExpertPacking> {
        let is_packed = self.family.weights.packs_experts && id.role.is_routed_experts();
        let experts = self.feed_forwards[id.layer?].experts().filter(|_| is_packed)?;
        let in_turn = Order::Transposed { skipped: 0, grid: [2, experts.width], cell: 1 };
        Some(ExpertPacking { outputs: (id.role == ExpertsGateUp).then_some(in_turn) })
    }

    /// Whether `id` is a matrix of experts that were released in MXFP4, and so keep that type whatever the others get.
    pub(crate) fn stays_in_mxfp4(&self, id: WeightId) -> bool {
        let down = WeightId { role: ExpertsDown, ..id };
        self.packing(id).is_some() && !id.is_bias && self.quant_type(down) == Some(QuantType::MXFP4)
    }

    /// The same model with the types that a `quantization_config` gives it.
    pub(super) fn with_quantisation(mut self, quantisation: &Value) -> Result<Self, String> {
        if !self.family.weights.packs_experts || quantisation["quant_method"] != "mxfp4" {
            return Err("`quantization_config` is not supported; use the model's unquantised release".into());
        }
        let (kind, block) = (QuantType::MXFP4, QuantType::MXFP4.block_elements());
        for id in self.weights() {
            if id.role.is_routed_experts() && !id.is_bias {
                let inputs = self.shape(id)[2];
                if !inputs.is_multiple_of(block) {
                    return Err(format!("its experts have rows of {inputs} weights, but {kind} has blocks of {block}"));
                }
                self.quantised.insert(self.name(id), kind);
            }
        }
        Ok(self)
    }
}
