//! A model's `config.json`, and the parts of a decoder that several families describe alike in it.

use std::collections::BTreeMap;

use lanefuse::Activation;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::config::{limit, within};
use super::{AttentionShape, DenseShape, ExpertsShape, Family, FeedForward, Mixer, ModelConfig, rope};
use crate::formats::json::{Object, optional, present, required};

pub(super) const FULL_ATTENTION: &str = "full_attention";
pub(super) const SLIDING_ATTENTION: &str = "sliding_attention";
const TEXT_CONFIG: &str = "text_config";
const SILU: [&str; 2] = ["silu", "swish"];
const PREDICTION_LAYERS: &str = "mtp_num_hidden_layers";

type Result<T> = std::result::Result<T, String>;

/// The settings of a text model. Whatever would change its maths and is not implemented is refused by name.
#[derive(Clone)]
pub(crate) struct ConfigJson {
    family: &'static Family,
    multimodal: bool,
    settings: Object,
    defaults: Object,
}

impl ConfigJson {
    /// Of a multimodal model's file, it takes the text model's part.
    pub(crate) fn new(mut file: Object) -> Result<Self> {
        let named: String = required(&file, "model_type")?;
        let inner = file.get(TEXT_CONFIG).and_then(|text| text["model_type"].as_str());
        let (family, model_type, class) = Family::of_model_type(&named, inner)?;
        let multimodal = named != model_type;
        let classes: Vec<String> = optional(&file, "architectures")?.unwrap_or_default();
        let generates = |class: &str| class.ends_with("ForCausalLM") || class.ends_with("ForConditionalGeneration");
        if let Some(class) = classes.iter().find(|class| class.contains("For") && !generates(class)) {
            return Err(format!("`architectures` has {class:?}, but only causal language models are supported"));
        }
        if multimodal {
            let mut text: Object = required(&file, TEXT_CONFIG)?;
            for key in ["tie_word_embeddings", "quantization_config", "transformers_version"] {
                if let (Some(value), None) = (file.remove(key), present(&text, key)) {
                    text.insert(key.into(), value);
                }
            }
            text.extend(present(&file, "eos_token_id").map(|ids| ("eos_token_id".into(), ids.clone())));
            text.extend([("model_type".into(), json!(model_type)), ("architectures".into(), json!([class]))]);
            file = text;
        }
        let json = Self { family, multimodal, settings: file, defaults: Object::new() };
        Ok(json.with_defaults((family.defaults)()))
    }

    pub(crate) fn config(&self) -> Result<ModelConfig> {
        if self.get::<f32>("attention_dropout")?.is_some_and(|rate| rate != 0.0) {
            return Err("`attention_dropout` is not supported; set it to 0".into());
        }
        let config = (self.family.from_json)(self)?.with_stretched_context();
        self.get("quantization_config")?.iter().try_fold(config, ModelConfig::with_quantisation)
    }

    /// The `config.json` of the text model alone.
    pub(crate) fn into_text_model(mut self) -> Object {
        self.settings.remove(PREDICTION_LAYERS);
        self.settings
    }

    pub(super) fn is_multimodal(&self) -> bool {
        self.multimodal
    }

    /// Whether the checkpoint has layers that predict further tokens.
    pub(super) fn has_prediction_layers(&self) -> bool {
        matches!(self.get::<usize>(PREDICTION_LAYERS), Ok(Some(1..)))
    }

    pub(super) fn with_defaults(&self, defaults: Value) -> Self {
        let mut json = self.clone();
        json.defaults.extend(defaults.as_object().cloned().unwrap_or_default());
        json
    }

    pub(super) fn with_changes(&self, changes: Object) -> Self {
        let mut json = self.clone();
        json.settings.extend(changes);
        json
    }

    /// Without a setting that the caller has dealt with.
    pub(super) fn without(&self, key: &str) -> Self {
        self.with_changes(Object::from_iter([(key.into(), Value::Null)]))
    }

    /// As in transformers, a setting that is null does not get its default.
    pub(super) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        optional(if self.settings.contains_key(key) { &self.settings } else { &self.defaults }, key)
    }

    pub(super) fn is_null(&self, key: &str) -> bool {
        self.settings.get(key).is_some_and(Value::is_null)
    }

    pub(super) fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)? == Some(true))
    }

    pub(super) fn size(&self, key: &str, limit: usize) -> Result<usize> {
        within(key, self.get(key)?, limit)
    }

    /// The size of something that a model may lack.
    pub(super) fn size_unless_zero(&self, key: &str, limit: usize) -> Result<Option<usize>> {
        self.get::<usize>(key)?.filter(|&size| size != 0).map(|size| within(key, Some(size), limit)).transpose()
    }

    /// Refuses a value of `key` that is none of `supported`, which all mean the same.
    pub(super) fn only(&self, key: &str, supported: &[&str]) -> Result<()> {
        match self.get::<String>(key)?.filter(|name| !supported.contains(&name.as_str())) {
            Some(name) => Err(format!("`{key}` is {name:?}, but only {:?} is supported", supported[0])),
            None => Ok(()),
        }
    }

    pub(super) fn layers(&self) -> Result<usize> {
        self.size("num_hidden_layers", limit::LAYERS)
    }

    /// Each layer's type, if they are listed.
    pub(super) fn layer_types(&self, supported: &[&str]) -> Result<Option<Vec<String>>> {
        let Some(kinds) = self.get::<Vec<String>>("layer_types")? else { return Ok(None) };
        if let Some(kind) = kinds.iter().find(|kind| !supported.contains(&kind.as_str())) {
            return Err(format!("`layer_types` has {kind:?}, but {} supports only {supported:?}", self.family.name));
        }
        match self.layers()? {
            layers if layers == kinds.len() => Ok(Some(kinds)),
            layers => Err(format!("`layer_types` lists {} layers, but `num_hidden_layers` is {layers}", kinds.len())),
        }
    }

    /// The number of heads that are shared, and the number of those that share them. Null stands for no sharing.
    pub(super) fn head_counts(&self, shared: &str, sharing: &str) -> Result<(usize, usize)> {
        let many = self.size(sharing, limit::HEADS)?;
        match within(shared, self.get(shared)?.or(Some(many)), limit::HEADS)? {
            few if many.is_multiple_of(few) => Ok((few, many)),
            few => Err(format!("`{sharing}` ({many}) is no multiple of `{shared}` ({few})")),
        }
    }

    /// `rope_parameters`, or the older `rope_scaling`.
    pub(super) fn rope_parameters(&self) -> Result<Object> {
        let older = self.get::<Object>("rope_scaling")?.filter(|rope| !rope.is_empty());
        Ok(older.or(self.get("rope_parameters")?).unwrap_or_default())
    }

    /// The heads and their RoPE, without any option.
    pub(super) fn attention(&self) -> Result<AttentionShape> {
        let (kv_heads, heads) = self.head_counts("num_key_value_heads", "num_attention_heads")?;
        let hidden = self.size("hidden_size", limit::HIDDEN)?;
        let head_dim = within("head_dim", self.get("head_dim")?.or(Some(hidden / heads)), limit::HEAD_DIM)?;
        if !head_dim.is_multiple_of(2) {
            return Err(format!("`head_dim` is {head_dim}, but RoPE needs an even size"));
        }
        Ok(AttentionShape::plain(heads, kv_heads, head_dim, rope::parse(self, head_dim)?))
    }

    /// As [`attention`](Self::attention), for a family in which every layer sees all tokens and RoPE rotates whole heads.
    pub(super) fn full_attention(&self) -> Result<AttentionShape> {
        if self.layer_types(&[FULL_ATTENTION])?.is_none()
            && self.flag("use_sliding_window")?
            && !self.is_null("sliding_window")
            && self.get("max_window_layers")?.unwrap_or(28) < self.layers()?
        {
            return Err("`use_sliding_window` is on, but in transformers this family has no window; turn it off".into());
        }
        self.attention()?.fully_rotated()
    }

    /// `sliding_window`, unless it is null.
    pub(super) fn window(&self) -> Result<Option<usize>> {
        self.get("sliding_window")?.map(|window| within("sliding_window", Some(window), limit::POSITIONS)).transpose()
    }

    /// The window of a family that has the switch `use_sliding_window`.
    pub(super) fn switched_window(&self) -> Result<Option<usize>> {
        match self.flag("use_sliding_window")? {
            true => self.with_defaults(json!({"sliding_window": 4096})).window(),
            false => Ok(None),
        }
    }

    /// As [`uniform_decoder`](Self::uniform_decoder), with the switched window in the layers that `layer_types` names, or
    /// else in those from `max_window_layers` on.
    pub(super) fn partly_sliding_decoder(&self, attention: AttentionShape, dense: DenseShape) -> Result<ModelConfig> {
        let (kinds, window) = (self.layer_types(&[FULL_ATTENTION, SLIDING_ATTENTION])?, self.switched_window()?);
        if window.is_none() && kinds.iter().flatten().any(|kind| kind == SLIDING_ATTENTION) {
            return Err(format!(
                "`layer_types` has {SLIDING_ATTENTION:?}, which needs `use_sliding_window` and a `sliding_window`"
            ));
        }
        let first: usize = self.get("max_window_layers")?.unwrap_or(28);
        self.decoder(|layer| {
            let slides = kinds.as_ref().map_or(layer >= first, |kinds| kinds[layer] == SLIDING_ATTENTION);
            Ok((AttentionShape { window: window.filter(|_| slides), ..attention.clone() }.into(), dense.into()))
        })
    }

    /// A dense feed-forward with SiLU.
    pub(super) fn dense(&self) -> Result<DenseShape> {
        self.only("hidden_act", &SILU)?;
        Ok(DenseShape {
            width: self.size("intermediate_size", limit::WIDTH)?,
            bias: false,
            activation: Activation::Silu,
            fused: false,
        })
    }

    /// A dense feed-forward with GELU. The families that have one name it under another key.
    pub(super) fn gelu_dense(&self) -> Result<DenseShape> {
        self.only("hidden_activation", &["gelu_pytorch_tanh", "gelu_new"])?;
        Ok(DenseShape { activation: Activation::GeluTanh, ..self.without("hidden_act").dense()? })
    }

    /// With a router that normalises, and without a shared expert.
    pub(super) fn experts(&self) -> Result<ExpertsShape> {
        self.only("hidden_act", &SILU)?;
        // transformers reads both names, and writes the first for some families.
        let key =
            if present(&self.settings, "num_local_experts").is_some() { "num_local_experts" } else { "num_experts" };
        let count = self.size(key, limit::EXPERTS)?;
        Ok(ExpertsShape {
            count,
            chosen: self.size("num_experts_per_tok", count)?,
            width: self.size("moe_intermediate_size", limit::EXPERT_WIDTH)?,
            activation: Activation::Silu,
            biased: false,
            normalise: true,
            shared_width: None,
            beside: None,
            fused: true,
        })
    }

    pub(super) fn uniform_decoder(&self, attention: AttentionShape, dense: DenseShape) -> Result<ModelConfig> {
        self.decoder(|_| Ok((attention.clone().into(), dense.into())))
    }

    /// A decoder whose layers `layer` gives by their index.
    pub(super) fn decoder(&self, layer: impl Fn(usize) -> Result<(Mixer, FeedForward)>) -> Result<ModelConfig> {
        if self.get::<Object>("per_layer_config")?.is_some_and(|layers| !layers.is_empty()) {
            return Err(format!("`per_layer_config` is not supported for {}", self.family.name));
        }
        let fraction = |key, default: f32| match self.get(key)?.unwrap_or(default) {
            value if value > 0.0 && value <= 1.0 => Ok(value),
            value => Err(format!("`{key}` is {value}, but must be above 0 and at most 1")),
        };
        let (mixers, feed_forwards): (_, Vec<_>) = (0..self.layers()?).map(layer).collect::<Result<_>>()?;
        let vocabulary = self.size("vocab_size", limit::VOCABULARY)?;
        let padding_token = self.get::<i64>("pad_token_id")?.filter(|id| (0..vocabulary as i64).contains(id));
        let has_experts = feed_forwards.iter().any(|feed_forward| feed_forward.experts().is_some());
        Ok(ModelConfig {
            family: self.family,
            hidden: self.size("hidden_size", limit::HIDDEN)?,
            mixers,
            feed_forwards,
            vocabulary,
            norm_eps: fraction("rms_norm_eps", 1e-6)?,
            tied: self.flag("tie_word_embeddings")?,
            norm_offset: 0.0,
            post_norms: false,
            layer_scalar: false,
            layer_input_width: None,
            embedding_scale: None,
            logit_cap: None,
            max_positions: self.size("max_position_embeddings", limit::POSITIONS)?,
            initializer_range: fraction("initializer_range", 0.02)?,
            padding_token: padding_token.map(|id| id as u32),
            balancing_loss: has_experts
                && self.flag("output_router_logits")?
                && self.get::<f32>("router_aux_loss_coef")? != Some(0.0),
            nested: false,
            quantised: BTreeMap::new(),
        })
    }
}
