//! How GGUF holds each of a decoder's tensors: by what name, in what shape and order, and with what values.

use crate::formats::config::{EXPERTS, in_layer};
use crate::formats::convention::{Convention, Transposition, Values};
use crate::formats::{Family, ModelConfig};

/// The tensor that holds what each rotary frequency is divided by.
pub(crate) const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// transformers' names and GGUF's, of the modules that have a matrix and may have a bias.
const MATRICES: [(&str, &str); 17] = [
    ("model.embed_tokens", "token_embd"),
    ("lm_head", "output"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.out_proj", "ssm_out"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
];

/// The names of the other tensors.
const OTHERS: [(&str, &str); 16] = [
    ("model.norm.weight", "output_norm.weight"),
    ("input_layernorm.weight", "attn_norm.weight"),
    ("post_attention_layernorm.weight", "ffn_norm.weight"),
    ("layer_scalar", "layer_output_scale.weight"),
    ("self_attn.q_norm.weight", "attn_q_norm.weight"),
    ("self_attn.k_norm.weight", "attn_k_norm.weight"),
    ("linear_attn.conv1d.weight", "ssm_conv1d.weight"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.norm.weight", "ssm_norm.weight"),
    ("mlp.gate.weight", "ffn_gate_inp.weight"),
    ("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"),
    ("mlp.experts.gate_proj", "ffn_gate_exps.weight"),
    ("mlp.experts.up_proj", "ffn_up_exps.weight"),
    ("mlp.experts.down_proj", "ffn_down_exps.weight"),
];

/// One of a model's tensors, as llama.cpp's flags name it.
pub struct GgufTensor {
    /// Such as `blk.0.attn_q.weight`.
    pub name: String,
    /// If it holds routed experts, their layer.
    pub experts_of: Option<usize>,
}

impl ModelConfig {
    /// All of its tensors.
    pub fn gguf_tensors(&self) -> Vec<GgufTensor> {
        let describe = |(name, _): (String, _)| GgufTensor {
            name: Place::of(self, &name).gguf_name(),
            experts_of: in_layer(&name).filter(|(_, name)| name.starts_with(EXPERTS)).map(|(layer, _)| layer),
        };
        self.tensors().into_iter().map(describe).collect()
    }
}

/// A tensor's place in the model.
pub(crate) struct Place {
    pub(crate) layer: Option<usize>,
    /// As GGUF names it within its layer, such as `attn_q.weight`.
    local_name: String,
    /// Whether it is one of the large matrices, which may be quantised. All else is in f32.
    pub(crate) is_matrix: bool,
}

impl Place {
    /// The place of `name`, which is one of [`ModelConfig::tensors`].
    pub(crate) fn of(config: &ModelConfig, name: &str) -> Self {
        let (layer, name) = in_layer(name).map_or((None, name), |(layer, name)| (Some(layer), name));
        if let Some(&(_, own)) = config.family.definition().renamed.iter().chain(&OTHERS).find(|pair| pair.0 == name) {
            return Self { layer, local_name: own.into(), is_matrix: name.starts_with(EXPERTS) };
        }
        let matrix = MATRICES.iter().find_map(|(theirs, own)| Some((own, name.strip_prefix(theirs)?)));
        let (module, part) = matrix.expect("every tensor of a decoder has a GGUF name");
        Self { layer, local_name: format!("{module}{part}"), is_matrix: part == ".weight" }
    }

    pub(crate) fn gguf_name(&self) -> String {
        self.layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default() + &self.local_name
    }

    /// Its name without layer and part, such as `attn_q`.
    pub(crate) fn module(&self) -> &str {
        self.local_name.split_once('.').map_or(&self.local_name, |(module, _)| module)
    }

    /// Its shape in GGUF, which leaves out the axis of size 1 that two of transformers' tensors have.
    pub(crate) fn shape(&self, shape: &[usize]) -> Vec<usize> {
        match (self.module(), shape) {
            ("ssm_conv1d", &[channels, 1, width]) => vec![channels, width],
            ("ffn_gate_inp_shexp", &[1, hidden]) => vec![hidden],
            _ => shape.into(),
        }
    }

    /// How its rows and values differ from transformers'.
    pub(crate) fn convention(&self, config: &ModelConfig) -> Convention {
        let values = match self.module() {
            "ssm_a" => Values::NegativeExponential,
            "ssm_norm" => Values::Same,
            module if module.ends_with("_norm") && config.norm_offset != 0.0 => Values::Plus(config.norm_offset),
            _ => Values::Same,
        };
        Convention { rows: self.row_order(config), values }
    }

    /// How its columns are ordered. Unlike rows, these stay so when a file is read.
    pub(crate) fn column_order(&self, config: &ModelConfig) -> Option<Transposition> {
        let net = config.mixers[self.layer?].delta_net().filter(|_| self.module() == "ssm_out")?;
        Some(Transposition { skipped: 0, grid: [net.key_heads, net.value_heads / net.key_heads], cell: net.value_dim })
    }

    fn row_order(&self, config: &ModelConfig) -> Option<Transposition> {
        let mixer = &config.mixers[self.layer?];
        if let Some(attention) = mixer.attention() {
            // RoPE pairs a head's two halves in transformers, and for `llama` it pairs neighbours in llama.cpp.
            let interleaved = config.family == Family::Llama && ["attn_q", "attn_k"].contains(&self.module());
            return interleaved.then_some(Transposition { skipped: 0, grid: [2, attention.head_dim / 2], cell: 1 });
        }
        // Neighbouring value heads share a key head in transformers, and in llama.cpp they take the key heads in turn.
        let net = mixer.delta_net()?;
        let (skipped, cell) = match self.module() {
            "attn_qkv" | "ssm_conv1d" => (2 * net.key_heads * net.key_dim, net.value_dim),
            "attn_gate" => (0, net.value_dim),
            "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt" => (0, 1),
            _ => return None,
        };
        Some(Transposition { skipped, grid: [net.key_heads, net.value_heads / net.key_heads], cell })
    }
}
