//! A decoder's shape, from a GGUF file's metadata and from which tensors it has.

use std::collections::BTreeMap;

use lanefuse::Activation;

use super::config::{is_sliding, limit, within};
use super::{
    AttentionShape, DenseShape, ExpertsShape, Family, FeedForward, Mixer, ModelConfig, Rope, RopeScaling, WeightId,
    WeightRole, Yarn,
};
use crate::formats::gguf::header::{Item, Settings};
use crate::formats::weights::Entry;

type Result<T> = std::result::Result<T, String>;

/// Settings are named without the architecture before them, and their defaults are llama.cpp's. Whatever would change
/// the model's maths and is not implemented is refused by name.
pub(crate) struct GgufConfig<'a> {
    family: &'static Family,
    settings: &'a Settings<'a>,
    tensors: &'a BTreeMap<String, Entry>,
}

impl<'a> GgufConfig<'a> {
    pub(crate) fn new(settings: &'a Settings<'a>, tensors: &'a BTreeMap<String, Entry>) -> Result<Self> {
        if let Some(kind) = settings.get::<&str>("general.type")?.filter(|&kind| kind != "model") {
            return Err(format!("is not a model: its `general.type` is {kind:?}"));
        }
        Ok(Self { family: Family::of_architecture(settings.required("general.architecture")?)?, settings, tensors })
    }

    pub(crate) fn config(&self) -> Result<ModelConfig> {
        self.check_namespaces()?;
        for name in ["rope.scaling.yarn_attn_factor", "rope.scaling.yarn_ext_factor"] {
            if self.number(name)?.is_some_and(|value| value != 1.0) {
                tracing::warn!("`{}` is ignored, as it is in llama.cpp", self.key(name));
            }
        }
        self.only("rope.scaling.alpha", &[0.0])?;
        self.only("expert_group_count", &[0.0, 1.0])?;
        self.only("embedding_length_out", &[self.hidden()? as f32, 0.0])?;
        let causal = self.key("attention.causal");
        if self.settings.get(&causal)? == Some(false) {
            return Err(format!("`{causal}` is false, but only causal language models are supported"));
        }
        (self.family.from_gguf)(self)
    }

    /// Keys outside the usual namespaces come from other converters, which may have changed what the weights mean.
    fn check_namespaces(&self) -> Result<()> {
        let known = [self.family.name, "general", "tokenizer", "split", "quantize", "lanefuse"];
        let foreign =
            Vec::from_iter(self.settings.keys().filter(|key| !known.contains(&key.split('.').next().unwrap_or(key))));
        // With these, llama.cpp rotates the input of each product.
        if let Some(key) = foreign.iter().find(|key| key.starts_with("prism.")) {
            return Err(format!("its key {key:?} changes how the weights are applied, which is not supported"));
        }
        if let Some(key) = foreign.first() {
            tracing::warn!(
                "the file has {} keys that lanefuse does not know and ignores, such as {key:?}",
                foreign.len()
            );
        }
        Ok(())
    }

    /// The decoder's layers, and those after them that predict further tokens.
    pub(crate) fn blocks(&self) -> Result<usize> {
        self.size("block_count", None, limit::LAYERS)
    }

    pub(super) fn has_tensor(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Whether the file has `id`, alone or as a part of a fused tensor.
    pub(super) fn has(&self, id: WeightId) -> bool {
        self.has_tensor(&self.family.gguf_name(id)) || id.fused_gguf_name().is_some_and(|name| self.has_tensor(&name))
    }

    pub(super) fn missing(&self, name: &str) -> String {
        format!("`{}` is missing", self.key(name))
    }

    pub(super) fn number(&self, name: &str) -> Result<Option<f32>> {
        self.settings.get(&self.key(name))
    }

    pub(super) fn size(&self, name: &str, default: Option<usize>, limit: usize) -> Result<usize> {
        let key = self.key(name);
        within(&key, self.settings.get::<u32>(&key)?.map(|size| size as usize).or(default), limit)
    }

    /// The size of something that a model may lack.
    pub(super) fn size_unless_zero(&self, name: &str, limit: usize) -> Result<Option<usize>> {
        self.number(name)?.filter(|&size| size != 0.0).map(|_| self.size(name, None, limit)).transpose()
    }

    pub(super) fn layer_flag(&self, name: &str, layer: usize) -> Result<Option<bool>> {
        self.of_layer(name, layer)
    }

    /// Refuses a value that is none of `supported`, which all mean the same.
    pub(super) fn only(&self, name: &str, supported: &[f32]) -> Result<()> {
        match self.number(name)?.filter(|value| !supported.contains(value)) {
            Some(value) => Err(format!("`{}` is {value}, but only {} is supported", self.key(name), supported[0])),
            None => Ok(()),
        }
    }

    /// The heads of `layer`, their biases and their RoPE. `suffix` picks the settings of sliding layers.
    pub(super) fn attention(&self, layer: usize, suffix: &str) -> Result<AttentionShape> {
        let heads = self.layer_size("attention.head_count", layer, None, limit::HEADS)?;
        let kv_heads = self.layer_size("attention.head_count_kv", layer, Some(heads), limit::HEADS)?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(format!("its {heads} query heads are no multiple of its {kv_heads} key and value heads"));
        }
        let head_dim =
            self.size(&format!("attention.key_length{suffix}"), Some(self.hidden()? / heads), limit::HEAD_DIM)?;
        self.only(&format!("attention.value_length{suffix}"), &[head_dim as f32])?;
        let width = self.size(&format!("rope.dimension_count{suffix}"), Some(head_dim), head_dim)?;
        if let Some(odd) = [head_dim, width].into_iter().find(|size| !size.is_multiple_of(2)) {
            return Err(format!("its heads have or turn {odd} elements, but RoPE needs an even size"));
        }
        let theta = self.positive(&format!("rope.freq_base{suffix}"), Some(10_000.0))?;
        let attention_factor = self.positive("rope.scaling.attn_factor", Some(1.0))?;
        let rope = Rope { width, theta, scaling: self.rope_scaling()?, divisors: None, long: None, attention_factor };
        let names = ["rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow", "rope.freq_base"];
        rope.check_yarn(names.map(|name| format!("`{}`", self.key(name))))?;
        Ok(AttentionShape {
            qkv_bias: self.has(WeightRole::Query.in_layer(layer).bias()),
            output_bias: self.has(WeightRole::AttentionOutput.in_layer(layer).bias()),
            ..AttentionShape::plain(heads, kv_heads, head_dim, rope)
        })
    }

    /// As [`attention`](Self::attention), for a family whose RoPE rotates whole heads.
    pub(super) fn full_attention(&self, layer: usize) -> Result<AttentionShape> {
        let attention = self.attention(layer, "")?;
        self.only("rope.dimension_count", &[attention.head_dim as f32])?;
        Ok(attention)
    }

    /// The sliding window, unless it is missing or 0.
    pub(super) fn window(&self) -> Result<Option<usize>> {
        self.size_unless_zero("attention.sliding_window", limit::POSITIONS)
    }

    /// Whether `layer` has a window. The file's pattern is a period, or a flag for each layer.
    pub(super) fn slides(&self, layer: usize, usual_period: usize) -> Result<bool> {
        let pattern = "attention.sliding_window_pattern";
        match self.size(pattern, Some(usual_period), usize::MAX) {
            Ok(period) => Ok(is_sliding(layer, period)),
            Err(problem) => self.layer_flag(pattern, layer)?.ok_or(problem),
        }
    }

    /// For a model without experts.
    pub(super) fn dense(&self, layer: usize) -> Result<DenseShape> {
        self.only("expert_count", &[0.0])?;
        self.any_dense(layer)
    }

    /// Alone, or beside experts.
    pub(super) fn any_dense(&self, layer: usize) -> Result<DenseShape> {
        Ok(DenseShape {
            width: self.layer_size("feed_forward_length", layer, None, limit::WIDTH)?,
            bias: self.has(WeightRole::Down.in_layer(layer).bias()),
            activation: Activation::Silu,
            fused: false,
        })
    }

    /// Without a shared expert.
    pub(super) fn experts(&self, layer: usize) -> Result<ExpertsShape> {
        self.only("expert_weights_scale", &[1.0, 0.0])?;
        let count = self.size("expert_count", None, limit::EXPERTS)?;
        Ok(ExpertsShape {
            count,
            chosen: self.layer_size("expert_used_count", layer, None, count)?,
            width: self.layer_size("expert_feed_forward_length", layer, None, limit::EXPERT_WIDTH)?,
            activation: Activation::Silu,
            biased: false,
            normalise: true,
            shared_width: None,
            beside: None,
            fused: self.has(WeightRole::ExpertsGateUp.in_layer(layer)),
        })
    }

    /// A decoder whose layers `layer` gives by their index.
    pub(super) fn decoder(&self, layer: impl Fn(usize) -> Result<(Mixer, FeedForward)>) -> Result<ModelConfig> {
        let (blocks, predicting) = (self.blocks()?, self.key("nextn_predict_layers"));
        let layers = match self.settings.get::<u32>(&predicting)?.unwrap_or(0) as usize {
            count if count < blocks => blocks - count,
            count => return Err(format!("`{predicting}` is {count}, which leaves none of its {blocks} layers")),
        };
        let (mixers, feed_forwards) = (0..layers).map(layer).collect::<Result<_>>()?;
        let embedding = self.family.gguf_name(WeightRole::Embedding.into());
        let vocabulary = match self.tensors.get(&embedding).map(|entry| &entry.shape[..]) {
            Some(&[rows, _]) if rows <= limit::VOCABULARY => rows,
            Some(shape) => return Err(format!("tensor {embedding:?} cannot have the shape {shape:?}")),
            None => return Err(format!("tensor {embedding:?} is missing; download the file again")),
        };
        Ok(ModelConfig {
            family: self.family,
            hidden: self.hidden()?,
            mixers,
            feed_forwards,
            vocabulary,
            norm_eps: self.positive("attention.layer_norm_rms_epsilon", None)?,
            tied: !self.has(WeightRole::Head.into()),
            norm_offset: 0.0,
            post_norms: false,
            layer_scalar: false,
            layer_input_width: None,
            embedding_scale: None,
            logit_cap: None,
            max_positions: self.size("context_length", None, limit::POSITIONS)?,
            initializer_range: 0.02,
            padding_token: None,
            balancing_loss: false,
            nested: false,
            quantised: BTreeMap::new(),
        })
    }

    pub(super) fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.family.name)
    }

    fn hidden(&self) -> Result<usize> {
        self.size("embedding_length", None, limit::HIDDEN)
    }

    /// A setting that is one value for all layers, or an array with one for each.
    fn of_layer<T: Item<'a> + Copy>(&self, name: &str, layer: usize) -> Result<Option<T>> {
        let (key, blocks) = (self.key(name), self.blocks()?);
        match self.settings.list(&key)?.as_deref() {
            None => Ok(None),
            Some(&[value]) => Ok(Some(value)),
            Some(values) if values.len() == blocks => Ok(Some(values[layer])),
            Some(values) => Err(format!("`{key}` has {} values, but there are {blocks} layers", values.len())),
        }
    }

    fn layer_size(&self, name: &str, layer: usize, default: Option<usize>, limit: usize) -> Result<usize> {
        within(&self.key(name), self.of_layer::<u32>(name, layer)?.map(|size| size as usize).or(default), limit)
    }

    pub(super) fn positive(&self, name: &str, default: Option<f32>) -> Result<f32> {
        match self.number(name)?.or(default).ok_or_else(|| self.missing(name))? {
            value if value.is_normal() && value > 0.0 => Ok(value),
            value => Err(format!("`{}` is {value}, but must be a positive number", self.key(name))),
        }
    }

    fn rope_scaling(&self) -> Result<RopeScaling> {
        // A factor of 0 stands for none, and the second name is the older one.
        let is_set = |name: &&str| !matches!(self.number(name), Ok(None | Some(0.0)));
        let factor = ["rope.scaling.factor", "rope.scale_linear"].into_iter().find(is_set);
        match (self.settings.get(&self.key("rope.scaling.type"))?.unwrap_or("linear"), factor) {
            ("none", _) | ("linear" | "longrope", None) => Ok(RopeScaling::None),
            ("linear" | "longrope", Some(name)) => Ok(RopeScaling::Linear { factor: self.positive(name, None)? }),
            ("yarn", name) => self.yarn(name.map_or(Ok(1.0), |name| self.positive(name, None))?).map(RopeScaling::Yarn),
            (other, _) => {
                Err(format!("RoPE scaling of type {other:?} is not supported, only none, linear, yarn and longrope"))
            }
        }
    }

    fn yarn(&self, factor: f32) -> Result<Yarn> {
        let usual = Yarn::new(factor, self.original_positions()?);
        let multiplier = "rope.scaling.yarn_log_multiplier";
        Ok(Yarn {
            beta_fast: self.positive("rope.scaling.yarn_beta_fast", Some(usual.beta_fast))?,
            beta_slow: self.positive("rope.scaling.yarn_beta_slow", Some(usual.beta_slow))?,
            truncate: self.settings.get(&self.key("rope.scaling.yarn_truncate"))?.unwrap_or(usual.truncate),
            mscale_all_dim: match self.number(multiplier)? {
                None | Some(0.0) => usual.mscale_all_dim,
                Some(_) => self.positive(multiplier, None)?,
            },
            ..usual
        })
    }

    /// The length of the context before RoPE was stretched.
    pub(crate) fn original_positions(&self) -> Result<usize> {
        let positions = self.size("context_length", None, limit::POSITIONS)?;
        self.size("rope.scaling.original_context_length", Some(positions), limit::POSITIONS)
    }
}
