//! A decoder's shape, as a GGUF file's metadata.

use super::{
    AttentionShape, FeedForward, LONG_ROPE_DIVISORS, ModelConfig, ROPE_DIVISORS, Rope, RopeScaling,
    SHORT_ROPE_DIVISORS, Yarn,
};
use crate::formats::gguf::{Metadata, Value};

/// Settings are named without the architecture before them.
pub(crate) struct Description {
    settings: Metadata,
    /// What each rotary frequency of the layers without a window is divided by, which a file keeps in a tensor.
    pub(super) rope_divisors: Option<Vec<f32>>,
    /// The same for LongRoPE: in a short context, and in a long one.
    long_rope_divisors: Option<[Vec<f32>; 2]>,
    /// The sliding window that llama.cpp would ignore. The file's context ends there, where it makes no difference yet.
    pub(crate) ignored_window: Option<usize>,
}

impl Description {
    /// As the model's family has it, or what about the model llama.cpp could not load.
    pub(crate) fn new(config: &ModelConfig) -> Result<Self, String> {
        let family = config.family.name;
        let refuse = |what| format!("it cannot be exported, because {family} in GGUF has no {what}");
        let mut description = (config.family.to_gguf)(config).map_err(refuse)?;
        description.rope_scaling(config).map_err(refuse)?;
        if !description.has("attention.sliding_window") {
            let windows = config.attentions().filter_map(|shape| shape.window);
            description.ignored_window = windows.min().filter(|&window| window < config.max_positions);
        }
        description.size("context_length", description.ignored_window.unwrap_or(config.max_positions));
        Ok(description)
    }

    fn rope_scaling(&mut self, config: &ModelConfig) -> Result<(), &'static str> {
        let (None, Some(AttentionShape { rope, .. })) = (&self.rope_divisors, config.main_attention()) else {
            return Ok(());
        };
        if rope.long.is_some() && self.long_rope_divisors.is_none() {
            return Err("LongRoPE");
        }
        let (kind, factor) = match rope.scaling {
            RopeScaling::Linear { factor } => ("linear", factor),
            RopeScaling::Yarn(yarn) => {
                let usual = Yarn::new(yarn.factor, yarn.original_positions);
                if !yarn.truncate && !self.has("rope.scaling.yarn_truncate") {
                    return Err("YaRN without `truncate`");
                }
                // llama.cpp reads the betas only in some families, which have written them by now.
                if (yarn.beta_fast, yarn.beta_slow) != (usual.beta_fast, usual.beta_slow)
                    && !self.has("rope.scaling.yarn_beta_fast")
                {
                    return Err("`beta_fast` or `beta_slow` of its own");
                }
                self.size("rope.scaling.original_context_length", yarn.original_positions);
                self.set("rope.scaling.attn_factor", Value::F32(rope.magnitude() / usual.magnitude()));
                ("yarn", yarn.factor)
            }
            _ => return Ok(()),
        };
        self.set("rope.scaling.type", Value::String(kind.into()));
        self.set("rope.scaling.factor", Value::F32(factor));
        Ok(())
    }

    /// The whole keys and their values.
    pub(crate) fn metadata(&self, config: &ModelConfig) -> Metadata {
        let family = config.family.name;
        let mut metadata = vec![("general.architecture".into(), Value::String(family.into()))];
        metadata.extend(self.settings.iter().map(|(name, value)| (format!("{family}.{name}"), value.clone())));
        metadata
    }

    /// The tensors that belong to RoPE, with their names.
    pub(crate) fn rope_tensors(&self) -> Vec<(&'static str, &Vec<f32>)> {
        let long = [SHORT_ROPE_DIVISORS, LONG_ROPE_DIVISORS].into_iter().zip(self.long_rope_divisors.iter().flatten());
        [ROPE_DIVISORS].into_iter().zip(&self.rope_divisors).chain(long).collect()
    }

    /// What all families describe alike.
    pub(super) fn of(config: &ModelConfig) -> Self {
        let mut description =
            Self { settings: Vec::new(), rope_divisors: None, long_rope_divisors: None, ignored_window: None };
        description.size("block_count", config.layers());
        description.size("embedding_length", config.hidden);
        description.size("vocab_size", config.vocabulary);
        description.set("attention.layer_norm_rms_epsilon", Value::F32(config.norm_eps));
        description.sizes("attention.head_count", config.attentions().map(|shape| shape.heads));
        description.sizes("attention.head_count_kv", config.attentions().map(|shape| shape.kv_heads));
        if let Some(main) = config.main_attention() {
            description.heads(main, "");
            if matches!(main.rope.scaling, RopeScaling::Llama3 { .. } | RopeScaling::Proportional { .. }) {
                description.rope_divisors = Some(main.rope.overall_divisors());
            }
        }
        if config.feed_forwards[0].dense().is_some() {
            let widths = config.feed_forwards.iter().filter_map(FeedForward::dense).map(|dense| dense.width);
            description.sizes("feed_forward_length", widths);
        }
        if let Some(experts) = config.feed_forwards[0].experts() {
            description.size("expert_count", experts.count);
            description.size("expert_used_count", experts.chosen);
            description.size("expert_feed_forward_length", experts.width);
            if let Some(width) = experts.shared_width {
                description.size("expert_shared_feed_forward_length", width);
            }
        }
        description
    }

    /// As [`of`](Self::of), for a family in which llama.cpp reads neither RoPE's divisors nor an output bias.
    pub(super) fn without_divisors_or_output_bias(config: &ModelConfig) -> Result<Self, &'static str> {
        let description = Self::without_divisors(config)?;
        if config.attentions().any(|shape| shape.output_bias) { Err("`attention_bias`") } else { Ok(description) }
    }

    /// The same for a family that may have the bias.
    pub(super) fn without_divisors(config: &ModelConfig) -> Result<Self, &'static str> {
        Some(Self::of(config)).filter(|of| of.rope_divisors.is_none()).ok_or("llama3 or proportional RoPE scaling")
    }

    /// The size of a head, and its RoPE. `suffix` picks the settings of sliding layers.
    pub(super) fn heads(&mut self, shape: &AttentionShape, suffix: &str) {
        self.size(&format!("attention.key_length{suffix}"), shape.head_dim);
        self.size(&format!("attention.value_length{suffix}"), shape.head_dim);
        self.size(&format!("rope.dimension_count{suffix}"), shape.rope.width);
        self.set(&format!("rope.freq_base{suffix}"), Value::F32(shape.rope.theta));
    }

    /// For a family in which llama.cpp reads LongRoPE.
    pub(super) fn long_rope(&mut self, rope: &Rope) {
        let Some((short, long)) = rope.divisors.as_ref().zip(rope.long.as_ref()) else { return };
        self.size("rope.scaling.original_context_length", long.original_positions);
        self.set("rope.scaling.attn_factor", Value::F32(rope.attention_factor));
        self.long_rope_divisors = Some([short.clone(), long.divisors.clone()]);
    }

    fn has(&self, name: &str) -> bool {
        self.settings.iter().any(|(own, _)| own == name)
    }

    pub(super) fn set(&mut self, name: &str, value: Value) {
        self.settings.push((name.into(), value));
    }

    pub(super) fn size(&mut self, name: &str, size: usize) {
        self.set(name, Value::U32(size as u32));
    }

    /// An array, unless all are equal.
    fn sizes(&mut self, name: &str, sizes: impl Iterator<Item = usize>) {
        let sizes = Vec::from_iter(sizes.map(|size| Value::U32(size as u32)));
        match sizes.first() {
            Some(first) if sizes.iter().all(|size| size == first) => self.set(name, first.clone()),
            _ => self.set(name, Value::Array(sizes)),
        }
    }
}
