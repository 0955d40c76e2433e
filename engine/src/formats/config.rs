//! A model's `config.json`: its family, its sizes, and the tensors that follow from them.

use std::collections::BTreeMap;
use std::path::Path;

use lanefuse::DType;
use lanefuse::internal::QuantType;

use super::json::{self, Object, optional, present, required};
use super::rope::{self, RopeScaling};
use crate::{Error, Result};

pub(super) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(super) const HEAD: &str = "lm_head.weight";

/// A supported architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Family {
    /// Llama 2 and 3, SmolLM2 and their kin.
    Llama,
    /// Qwen2 and Qwen2.5.
    Qwen2,
    /// The dense Qwen3 models.
    Qwen3,
}

impl Family {
    /// Its `model_type` in `config.json`, which is also its architecture in GGUF.
    pub fn name(self) -> &'static str {
        FAMILIES[self as usize].model_type
    }

    pub(super) fn named(name: &str) -> Result<Self, String> {
        FAMILIES.iter().find(|traits| traits.model_type == name).map(|traits| traits.family).ok_or_else(|| {
            let known = FAMILIES.map(|traits| traits.model_type).join(", ");
            format!("the architecture {name:?} is not supported; use a model of one of: {known}")
        })
    }
}

enum Bias {
    Never,
    Always,
    /// If this setting is true.
    If(&'static str),
}

/// What sets a family apart, with transformers' defaults for the settings that a file may leave out.
struct Traits {
    family: Family,
    model_type: &'static str,
    qkv_bias: Bias,
    output_bias: Bias,
    feed_forward_bias: Bias,
    qk_norm: bool,
    default_kv_heads: Option<usize>,
    default_head_dim: Option<usize>,
    default_positions: usize,
}

/// In the order of [`Family`].
const FAMILIES: [Traits; 3] = [
    Traits {
        family: Family::Llama,
        model_type: "llama",
        qkv_bias: Bias::If("attention_bias"),
        output_bias: Bias::If("attention_bias"),
        feed_forward_bias: Bias::If("mlp_bias"),
        qk_norm: false,
        default_kv_heads: None,
        default_head_dim: None,
        default_positions: 2048,
    },
    Traits {
        family: Family::Qwen2,
        model_type: "qwen2",
        qkv_bias: Bias::Always,
        output_bias: Bias::Never,
        feed_forward_bias: Bias::Never,
        qk_norm: false,
        default_kv_heads: Some(32),
        default_head_dim: None,
        default_positions: 32_768,
    },
    Traits {
        family: Family::Qwen3,
        model_type: "qwen3",
        qkv_bias: Bias::If("attention_bias"),
        output_bias: Bias::If("attention_bias"),
        feed_forward_bias: Bias::Never,
        qk_norm: true,
        default_kv_heads: Some(32),
        default_head_dim: Some(128),
        default_positions: 32_768,
    },
];

/// The shape of a decoder.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelConfig {
    /// The architecture.
    pub family: Family,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The number of decoder layers.
    pub layers: usize,
    /// Query heads in a layer: a multiple of `kv_heads`.
    pub heads: usize,
    /// Key and value heads in a layer.
    pub kv_heads: usize,
    /// The size of a head: even, and not always `hidden / heads`.
    pub head_dim: usize,
    /// The inner width of the gated feed-forward, whose activation is SiLU.
    pub feed_forward: usize,
    /// Rows of the embedding, which may outnumber the tokenizer's tokens.
    pub vocabulary: usize,
    /// The epsilon of every RMSNorm.
    pub norm_eps: f32,
    /// Whether the output head is the embedding.
    pub tied: bool,
    /// Whether the q, k and v projections have biases.
    pub qkv_bias: bool,
    /// Whether attention's output projection has a bias.
    pub output_bias: bool,
    /// Whether the gate, up and down projections have biases.
    pub feed_forward_bias: bool,
    /// Whether each query and key head goes through an RMSNorm before RoPE.
    pub qk_norm: bool,
    /// The longest context that the model was made for.
    pub max_positions: usize,
    /// The standard deviation of fresh weights.
    pub initializer_range: f32,
    /// The embedding row that transformers gives no gradient from look-ups (`pad_token_id`).
    pub padding_token: Option<u32>,
    /// The base of the rotary frequencies.
    pub rope_theta: f32,
    /// How they are stretched.
    pub rope_scaling: RopeScaling,
    /// What each is divided by after that, which is how GGUF gives Llama 3's scaling.
    pub rope_divisors: Option<Vec<f32>>,
    /// The types of the matrices that are quantised, by name. They keep them on the device, whatever their source.
    pub quantised: BTreeMap<String, QuantType>,
}

/// A linear layer inside a decoder layer. Its weight has `outputs` rows of `inputs` elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Projection {
    /// Its name in transformers, such as `model.layers.0.self_attn.q_proj`.
    pub module: String,
    /// The width of its output.
    pub outputs: usize,
    /// The width of its input.
    pub inputs: usize,
    /// Whether it has a bias.
    pub bias: bool,
}

impl ModelConfig {
    /// Reads a `config.json`. Whatever would change the model's maths and is not implemented is refused by name.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&json::read_object(path)?).map_err(|problem| Error::file(path, problem))
    }

    /// The angle that each of a head's `head_dim / 2` pairs turns by from one position to the next.
    pub fn rope_frequencies(&self) -> Vec<f32> {
        let divisors = self.rope_divisors.iter().flatten().chain(std::iter::repeat(&1.0));
        let scaled = self.unscaled_rope_frequencies().map(|frequency| self.rope_scaling.apply(frequency));
        scaled.zip(divisors).map(|(frequency, divisor)| frequency / divisor).collect()
    }

    pub(crate) fn unscaled_rope_frequencies(&self) -> impl Iterator<Item = f32> {
        (0..self.head_dim).step_by(2).map(|i| 1.0 / self.rope_theta.powf(i as f32 / self.head_dim as f32))
    }

    /// The q, k, v, o, gate, up and down projections of `layer`.
    pub fn projections(&self, layer: usize) -> [Projection; 7] {
        let (queries, keys) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        [
            ("self_attn.q_proj", queries, self.hidden, self.qkv_bias),
            ("self_attn.k_proj", keys, self.hidden, self.qkv_bias),
            ("self_attn.v_proj", keys, self.hidden, self.qkv_bias),
            ("self_attn.o_proj", self.hidden, queries, self.output_bias),
            ("mlp.gate_proj", self.feed_forward, self.hidden, self.feed_forward_bias),
            ("mlp.up_proj", self.feed_forward, self.hidden, self.feed_forward_bias),
            ("mlp.down_proj", self.hidden, self.feed_forward, self.feed_forward_bias),
        ]
        .map(|(name, outputs, inputs, bias)| Projection {
            module: format!("model.layers.{layer}.{name}"),
            outputs,
            inputs,
            bias,
        })
    }

    /// The name and shape of every tensor in a checkpoint of this model.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let mut tensors = vec![(EMBEDDING.into(), vec![self.vocabulary, self.hidden])];
        for layer in 0..self.layers {
            let norm = |name, size| (format!("model.layers.{layer}.{name}.weight"), vec![size]);
            tensors.extend(["input_layernorm", "post_attention_layernorm"].map(|name| norm(name, self.hidden)));
            if self.qk_norm {
                tensors.extend(["self_attn.q_norm", "self_attn.k_norm"].map(|name| norm(name, self.head_dim)));
            }
            for Projection { module, outputs, inputs, bias } in self.projections(layer) {
                tensors.push((format!("{module}.weight"), vec![outputs, inputs]));
                tensors.extend(bias.then(|| (format!("{module}.bias"), vec![outputs])));
            }
        }
        tensors.push(("model.norm.weight".into(), vec![self.hidden]));
        tensors.extend((!self.tied).then(|| (HEAD.into(), vec![self.vocabulary, self.hidden])));
        tensors
    }

    /// The bytes of weights that generating a token reads, with those that are not quantised in `dtype`.
    pub fn weight_bytes_per_token(&self, dtype: DType) -> usize {
        let bytes = |(name, shape): (String, Vec<usize>)| {
            let elements = if name == EMBEDDING && !self.tied { self.hidden } else { shape.iter().product() };
            let blocks = |kind: &QuantType| elements / kind.block_elements() * kind.block_bytes();
            self.quantised.get(&name).map_or(elements * dtype.size(), blocks)
        };
        self.tensors().into_iter().map(bytes).sum()
    }

    fn parse(config: &Object) -> Result<Self, String> {
        let traits = &FAMILIES[Family::named(&required::<String>(config, "model_type")?)? as usize];
        // The limits are far above any real model, and keep every product of sizes within 64 bits.
        let size = |key, default: Option<usize>, limit: usize| match optional(config, key)?.or(default) {
            Some(size) if (1..=limit).contains(&size) => Ok(size),
            Some(size) => Err(format!("`{key}` is {size}, but must be from 1 to {limit}")),
            None => Err(format!("`{key}` is missing")),
        };
        let fraction = |key, default: f32| match optional(config, key)?.unwrap_or(default) {
            value if value > 0.0 && value <= 1.0 => Ok(value),
            value => Err(format!("`{key}` is {value}, but must be above 0 and at most 1")),
        };
        let flag = |key| optional(config, key).map(|flag| flag == Some(true));
        let bias = |bias: &Bias| match *bias {
            Bias::Never => Ok(false),
            Bias::Always => Ok(true),
            Bias::If(key) => flag(key),
        };

        let hidden = size("hidden_size", None, 1 << 17)?;
        let layers = size("num_hidden_layers", None, 1 << 12)?;
        let heads = size("num_attention_heads", None, 1 << 12)?;
        // To transformers, null means one for each query head, even where an absent setting means something else.
        let default_kv_heads = traits.default_kv_heads.filter(|_| !config.contains_key("num_key_value_heads"));
        let kv_heads = size("num_key_value_heads", default_kv_heads.or(Some(heads)), 1 << 12)?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(format!(
                "`num_attention_heads` ({heads}) is no multiple of `num_key_value_heads` ({kv_heads})"
            ));
        }
        let head_dim = size("head_dim", traits.default_head_dim.or(Some(hidden / heads)), 1 << 12)?;
        if !head_dim.is_multiple_of(2) {
            return Err(format!("`head_dim` is {head_dim}, but RoPE needs an even size"));
        }
        refuse_unsupported(config, layers)?;
        let vocabulary = size("vocab_size", None, 1 << 24)?;
        let max_positions = size("max_position_embeddings", Some(traits.default_positions), 1 << 30)?;
        let (rope_theta, rope_scaling) = rope::parse(config, max_positions)?;
        let padding_token = optional::<i64>(config, "pad_token_id")?.filter(|id| (0..vocabulary as i64).contains(id));
        Ok(Self {
            family: traits.family,
            hidden,
            layers,
            heads,
            kv_heads,
            head_dim,
            feed_forward: size("intermediate_size", None, 1 << 20)?,
            vocabulary,
            norm_eps: fraction("rms_norm_eps", 1e-6)?,
            tied: flag("tie_word_embeddings")?,
            qkv_bias: bias(&traits.qkv_bias)?,
            output_bias: bias(&traits.output_bias)?,
            feed_forward_bias: bias(&traits.feed_forward_bias)?,
            qk_norm: traits.qk_norm,
            max_positions,
            initializer_range: fraction("initializer_range", 0.02)?,
            padding_token: padding_token.map(|id| id as u32),
            rope_theta,
            rope_scaling,
            rope_divisors: None,
            quantised: BTreeMap::new(),
        })
    }
}

fn refuse_unsupported(config: &Object, layers: usize) -> Result<(), String> {
    if present(config, "quantization_config").is_some() {
        return Err("`quantization_config` is not supported; use the model's unquantised release".into());
    }
    let classes: Vec<String> = optional(config, "architectures")?.unwrap_or_default();
    if let Some(class) = classes.iter().find(|class| class.contains("For") && !class.ends_with("ForCausalLM")) {
        return Err(format!("`architectures` has {class:?}, but only causal language models are supported"));
    }
    if let Some(name) = optional::<String>(config, "hidden_act")?.filter(|name| name != "silu" && name != "swish") {
        return Err(format!("`hidden_act` is {name:?}, but only \"silu\" is supported"));
    }
    if optional::<f32>(config, "attention_dropout")?.is_some_and(|rate| rate != 0.0) {
        return Err("`attention_dropout` is not supported; set it to 0".into());
    }
    if let Some(kinds) = optional::<Vec<String>>(config, "layer_types")? {
        if let Some(kind) = kinds.iter().find(|kind| *kind != "full_attention") {
            return Err(format!("`layer_types` has {kind:?}, but only \"full_attention\" is supported"));
        }
    } else if optional(config, "use_sliding_window")? == Some(true)
        && config.get("sliding_window").is_none_or(|window| !window.is_null())
        && optional(config, "max_window_layers")?.unwrap_or(28) < layers
    {
        return Err("`use_sliding_window` is on, but only full attention is supported".into());
    }
    Ok(())
}
