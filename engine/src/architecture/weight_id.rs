//! Identifies each of a decoder's weights, and gives its name in transformers and in GGUF.

use std::borrow::Cow;

use super::{Family, ModelConfig};

/// Declares [`WeightRole`] from a table: each role, its name in transformers, and its name in GGUF.
macro_rules! roles {
    ($($role:ident: $transformers:literal, $gguf:literal;)*) => {
        /// What a weight does in a decoder.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum WeightRole {
            $(#[doc = concat!("Most families call it `", $transformers, "`.")] $role,)*
        }

        impl WeightRole {
            fn usual_names(self) -> [&'static str; 2] {
                match self {
                    $(Self::$role => [$transformers, $gguf],)*
                }
            }
        }
    };
}

roles! {
    Embedding: "model.embed_tokens.weight", "token_embd.weight";
    FinalNorm: "model.norm.weight", "output_norm.weight";
    Head: "lm_head.weight", "output.weight";
    LayerEmbedding: "model.embed_tokens_per_layer.weight", "per_layer_token_embd.weight";
    EmbeddingProjection: "model.per_layer_model_projection.weight", "per_layer_model_proj.weight";
    EmbeddingProjectionNorm: "model.per_layer_projection_norm.weight", "per_layer_proj_norm.weight";
    // The others are named within their layer.
    MixerNorm: "input_layernorm.weight", "attn_norm.weight";
    MixerPostNorm: "post_attention_layernorm.weight", "post_attention_norm.weight";
    FeedForwardNorm: "post_attention_layernorm.weight", "ffn_norm.weight";
    FeedForwardPostNorm: "post_feedforward_layernorm.weight", "post_ffw_norm.weight";
    LayerScalar: "layer_scalar", "layer_output_scale.weight";
    Query: "self_attn.q_proj.weight", "attn_q.weight";
    Key: "self_attn.k_proj.weight", "attn_k.weight";
    Value: "self_attn.v_proj.weight", "attn_v.weight";
    QueryKeyValue: "self_attn.qkv_proj.weight", "attn_qkv.weight";
    AttentionOutput: "self_attn.o_proj.weight", "attn_output.weight";
    QueryNorm: "self_attn.q_norm.weight", "attn_q_norm.weight";
    KeyNorm: "self_attn.k_norm.weight", "attn_k_norm.weight";
    Sinks: "self_attn.sinks", "attn_sinks.weight";
    DeltaQkv: "linear_attn.in_proj_qkv.weight", "attn_qkv.weight";
    DeltaGate: "linear_attn.in_proj_z.weight", "attn_gate.weight";
    DeltaBeta: "linear_attn.in_proj_b.weight", "ssm_beta.weight";
    DeltaAlpha: "linear_attn.in_proj_a.weight", "ssm_alpha.weight";
    DeltaQkvGate: "linear_attn.in_proj_qkvz.weight", "ssm_in.weight";
    DeltaBetaAlpha: "linear_attn.in_proj_ba.weight", "ssm_ba.weight";
    DeltaOutput: "linear_attn.out_proj.weight", "ssm_out.weight";
    DeltaConvolution: "linear_attn.conv1d.weight", "ssm_conv1d.weight";
    DeltaDecay: "linear_attn.A_log", "ssm_a";
    DeltaTimeBias: "linear_attn.dt_bias", "ssm_dt.bias";
    DeltaNorm: "linear_attn.norm.weight", "ssm_norm.weight";
    Gate: "mlp.gate_proj.weight", "ffn_gate.weight";
    Up: "mlp.up_proj.weight", "ffn_up.weight";
    GateUp: "mlp.gate_up_proj.weight", "ffn_up.weight";
    Down: "mlp.down_proj.weight", "ffn_down.weight";
    Router: "mlp.gate.weight", "ffn_gate_inp.weight";
    ExpertsGateUp: "mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight";
    ExpertsGate: "mlp.experts.gate_proj", "ffn_gate_exps.weight";
    ExpertsUp: "mlp.experts.up_proj", "ffn_up_exps.weight";
    ExpertsDown: "mlp.experts.down_proj", "ffn_down_exps.weight";
    SharedRouter: "mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight";
    SharedGate: "mlp.shared_expert.gate_proj.weight", "ffn_gate_shexp.weight";
    SharedUp: "mlp.shared_expert.up_proj.weight", "ffn_up_shexp.weight";
    SharedDown: "mlp.shared_expert.down_proj.weight", "ffn_down_shexp.weight";
    DensePostNorm: "post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight";
    RouterNorm: "router.scale", "ffn_gate_inp.scale";
    ExpertsNorm: "pre_feedforward_layernorm_2.weight", "pre_ffw_norm_2.weight";
    ExpertScales: "router.per_expert_scale", "ffn_down_exps.scale";
    ExpertsPostNorm: "post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight";
    LayerInputGate: "per_layer_input_gate.weight", "inp_gate.weight";
    LayerInputOutput: "per_layer_projection.weight", "proj.weight";
    LayerInputPostNorm: "post_per_layer_input_norm.weight", "post_norm.weight";
}

use WeightRole::*;

impl WeightRole {
    /// The weight that has this role in `layer`.
    pub fn in_layer(self, layer: usize) -> WeightId {
        WeightId { layer: Some(layer), ..self.into() }
    }

    /// Whether it holds a matrix, or a bias, for each routed expert.
    pub fn is_routed_experts(self) -> bool {
        matches!(self, ExpertsGateUp | ExpertsGate | ExpertsUp | ExpertsDown)
    }

    /// Whether it is the weight of an RMSNorm to which [`ModelConfig::norm_offset`] is added.
    pub fn is_offset_norm(self) -> bool {
        matches!(
            self,
            FinalNorm
                | MixerNorm
                | MixerPostNorm
                | FeedForwardNorm
                | FeedForwardPostNorm
                | QueryNorm
                | KeyNorm
                | DensePostNorm
                | RouterNorm
                | ExpertsNorm
                | ExpertsPostNorm
                | EmbeddingProjectionNorm
                | LayerInputPostNorm
        )
    }
}

/// One of a decoder's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WeightId {
    /// What it does.
    pub role: WeightRole,
    /// `None` for the weights before the first layer and after the last.
    pub layer: Option<usize>,
    /// Whether it is the bias of the linear layer that `role` names, and not its matrix.
    pub is_bias: bool,
}

impl From<WeightRole> for WeightId {
    fn from(role: WeightRole) -> Self {
        Self { role, layer: None, is_bias: false }
    }
}

impl WeightId {
    /// The bias of this matrix.
    pub fn bias(self) -> Self {
        Self { is_bias: true, ..self }
    }
}

impl Family {
    /// The names of `id` within its layer: in transformers, and in GGUF.
    fn local_names(&self, id: WeightId) -> [Cow<'static, str>; 2] {
        let own = self.weights.renamed.iter().find(|(role, _)| *role == id.role);
        let names = own.map_or(id.role.usual_names(), |&(_, names)| names);
        names.map(|name| match (id.is_bias, name.strip_suffix(".weight")) {
            (false, _) => name.into(),
            (true, Some(module)) => format!("{module}.bias").into(),
            // Experts are parameters, and not modules.
            (true, None) => format!("{name}_bias").into(),
        })
    }

    /// The name of `id` in GGUF, such as `blk.0.attn_q.weight`.
    pub fn gguf_name(&self, id: WeightId) -> String {
        id.layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default() + &self.local_names(id)[1]
    }
}

impl ModelConfig {
    /// The name of `id` in transformers' text model, such as `model.layers.0.self_attn.q_proj.weight`.
    pub fn name(&self, id: WeightId) -> String {
        id.layer.map(|layer| format!("model.layers.{layer}.")).unwrap_or_default() + &self.family.local_names(id)[0]
    }
}
