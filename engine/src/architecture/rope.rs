//! The settings of rotary position embeddings.

use std::f32::consts::TAU;
use std::fmt::Display;

use super::Yarn;
use super::config::{limit, within};
use super::config_json::ConfigJson;
use crate::formats::json::{Object, optional, required};

/// How a layer turns its queries and keys by their position.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// How many of a head's first elements are turned. The two halves of those make the pairs.
    pub width: usize,
    /// The base of the frequencies.
    pub theta: f32,
    /// How they are stretched.
    pub scaling: RopeScaling,
    /// What each is divided by after that, which is how GGUF gives `llama3` and `proportional` scaling.
    pub divisors: Option<Vec<f32>>,
    /// LongRoPE's divisors for a long context. Those for a short one are in `divisors`.
    pub long: Option<LongRope>,
    /// What the turned elements are multiplied by, besides YaRN's own factor.
    pub attention_factor: f32,
}

/// The divisors that take the place of a RoPE's own once the context is longer than the original one.
#[derive(Clone, Debug, PartialEq)]
pub struct LongRope {
    /// The length of the original context.
    pub original_positions: usize,
    /// One for each pair.
    pub divisors: Vec<f32>,
}

impl LongRope {
    /// Whether these are the divisors of a context of `positions`.
    pub(super) fn applies_to(&self, positions: usize) -> bool {
        positions > self.original_positions
    }
}

impl Rope {
    /// This RoPE in a context of `positions`. As in llama.cpp, a context has one set of divisors however little of it is
    /// used, so that cached keys stay valid while a sequence grows.
    pub fn in_context(&self, positions: usize) -> Self {
        let long = self.long.as_ref().filter(|long| long.applies_to(positions));
        Self {
            divisors: long.map(|long| &long.divisors).or(self.divisors.as_ref()).cloned(),
            long: None,
            ..self.clone()
        }
    }

    /// The angle that each of the `width / 2` pairs turns by from one position to the next.
    pub fn frequencies(&self) -> Vec<f32> {
        let divisors = self.divisors.iter().flatten().chain(std::iter::repeat(&1.0));
        let scaled = self.unscaled_frequencies().enumerate().map(|(pair, unscaled)| self.scale(pair, unscaled));
        scaled.zip(divisors).map(|(frequency, divisor)| frequency / divisor).collect()
    }

    /// What the turned elements of queries and keys are multiplied by.
    pub fn magnitude(&self) -> f32 {
        self.attention_factor * self.yarn().map_or(1.0, Yarn::magnitude)
    }

    pub(super) fn yarn(&self) -> Option<&Yarn> {
        if let RopeScaling::Yarn(yarn) = &self.scaling { Some(yarn) } else { None }
    }

    /// Refuses settings with which YaRN cannot tell fast pairs from slow ones. It takes the names of the two betas and the base.
    pub(super) fn check_yarn(&self, [fast, slow, base]: [impl Display; 3]) -> Result<(), String> {
        match self.yarn() {
            Some(Yarn { beta_fast, beta_slow, .. }) if beta_fast < beta_slow => {
                Err(format!("{fast} ({beta_fast}) must not be below {slow} ({beta_slow})"))
            }
            Some(_) if self.theta <= 1.0 => Err(format!("{base} is {}, but must be above 1 with YaRN", self.theta)),
            _ => Ok(()),
        }
    }

    /// What turns each unscaled frequency into its own. As in llama.cpp's files, a huge one stops a pair.
    pub(super) fn overall_divisors(&self) -> Vec<f32> {
        self.unscaled_frequencies().zip(self.frequencies()).map(|(from, to)| (from / to).min(1e30)).collect()
    }

    fn unscaled_frequencies(&self) -> impl Iterator<Item = f32> {
        (0..self.width).step_by(2).map(|i| 1.0 / self.theta.powf(i as f32 / self.width as f32))
    }

    fn scale(&self, pair: usize, frequency: f32) -> f32 {
        match self.scaling {
            RopeScaling::None => frequency,
            RopeScaling::Yarn(yarn) => yarn.apply(pair, frequency, self.width, self.theta),
            RopeScaling::Linear { factor } => frequency / factor,
            RopeScaling::Proportional { pairs, factor } if pair < pairs => frequency / factor,
            RopeScaling::Proportional { .. } => 0.0,
            RopeScaling::Llama3 {
                factor,
                low_frequency_factor: low,
                high_frequency_factor: high,
                original_positions,
            } => {
                let turns = original_positions / (TAU / frequency);
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            }
        }
    }
}

/// How a model stretches its rotary frequencies to reach a longer context.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// Not at all.
    None,
    /// Every frequency is slowed alike.
    Linear {
        /// What the frequencies are divided by.
        factor: f32,
    },
    /// Slow frequencies are slowed further, fast ones are kept, and those between are blended.
    Llama3 {
        /// What the slow frequencies are divided by.
        factor: f32,
        /// A frequency is slow if it makes fewer turns than this in the original context.
        low_frequency_factor: f32,
        /// A frequency is fast if it makes more turns than this in the original context.
        high_frequency_factor: f32,
        /// The length of the original context.
        original_positions: f32,
    },
    /// The fastest pairs turn, and the others stand still.
    Proportional {
        /// How many turn.
        pairs: usize,
        /// What their frequencies are divided by.
        factor: f32,
    },
    /// As `Llama3`, with another blend and larger queries and keys.
    Yarn(Yarn),
}

/// The RoPE of heads of `head_dim`, from `rope_theta` with `rope_scaling`, or from `rope_parameters`.
pub(super) fn parse(config: &ConfigJson, head_dim: usize) -> Result<Rope, String> {
    let rope = config.rope_parameters()?;
    let either = |key| Ok::<Option<f32>, String>(optional(&rope, key)?.or(config.get(key)?));
    let factor = |key| positive(key, required(&rope, key)?);

    if rope.values().any(|value| value.is_object()) {
        return Err("`rope_parameters` that differ by layer are not supported".into());
    }
    let part = optional::<f64>(&rope, "partial_rotary_factor")?.or(config.get("partial_rotary_factor")?).unwrap_or(1.0);
    let mut width = (part * head_dim as f64) as usize;
    if !(2..=head_dim).contains(&width) || !width.is_multiple_of(2) {
        return Err(format!("`partial_rotary_factor` is {part}, which is no even part of a head of {head_dim}"));
    }
    let kind: Option<String> = optional(&rope, "rope_type")?.or(optional(&rope, "type")?);
    let (mut attention_factor, mut divisors, mut long) = (1.0, None, None);
    let scaling = match kind.as_deref() {
        None | Some("default") => RopeScaling::None,
        Some("linear") => RopeScaling::Linear { factor: factor("factor")? },
        Some("proportional") => {
            let pairs = std::mem::replace(&mut width, head_dim) / 2;
            RopeScaling::Proportional { pairs, factor: positive("factor", optional(&rope, "factor")?.unwrap_or(1.0))? }
        }
        Some("llama3") => {
            let (low, high) = (factor("low_freq_factor")?, factor("high_freq_factor")?);
            if high <= low {
                return Err(format!("`high_freq_factor` ({high}) must be above `low_freq_factor` ({low})"));
            }
            let key = "original_max_position_embeddings";
            let max_positions = config.size("max_position_embeddings", limit::POSITIONS)?;
            RopeScaling::Llama3 {
                factor: factor("factor")?,
                low_frequency_factor: low,
                high_frequency_factor: high,
                original_positions: positive(key, either(key)?.unwrap_or(max_positions as f32))?,
            }
        }
        Some("yarn") => {
            let mut yarn = parse_yarn(config, &rope)?;
            if let Some(given) = optional(&rope, "attention_factor")? {
                (attention_factor, yarn.mscale, yarn.mscale_all_dim) = (positive("attention_factor", given)?, 0.0, 0.0);
            }
            RopeScaling::Yarn(yarn)
        }
        Some("longrope") => {
            let (factor, original_positions) = stretch(config, &rope)?;
            let usual = (1.0 + factor.max(1.0).ln() / (original_positions as f32).ln()).sqrt();
            attention_factor = positive("attention_factor", optional(&rope, "attention_factor")?.unwrap_or(usual))?;
            divisors = Some(one_per_pair(&rope, "short_factor", width)?);
            long = Some(LongRope { original_positions, divisors: one_per_pair(&rope, "long_factor", width)? });
            RopeScaling::None
        }
        Some(other) => {
            let known = "default, linear, llama3, proportional, yarn and longrope";
            return Err(format!("RoPE scaling of type {other:?} is not supported, only {known}"));
        }
    };
    let parsed = Rope {
        width,
        theta: positive("rope_theta", either("rope_theta")?.unwrap_or(10_000.0))?,
        scaling,
        divisors,
        long,
        attention_factor,
    };
    parsed.check_yarn(["`beta_fast`", "`beta_slow`", "`rope_theta`"]).map(|()| parsed)
}

fn parse_yarn(config: &ConfigJson, rope: &Object) -> Result<Yarn, String> {
    // Other programs read these.
    for key in ["attn_factor", "extrapolation_factor"] {
        if optional::<f32>(rope, key)?.is_some_and(|value| value != 1.0) {
            tracing::warn!("YaRN's `{key}` is ignored, as it is in transformers");
        }
    }
    let (factor, original_positions) = stretch(config, rope)?;
    // To transformers, a zero is the same as no value.
    let given =
        |key| optional::<f32>(rope, key)?.filter(|&value| value != 0.0).map(|value| positive(key, value)).transpose();
    let usual = Yarn::new(factor, original_positions);
    let (mscale, mscale_all_dim) =
        given("mscale")?.zip(given("mscale_all_dim")?).unwrap_or((usual.mscale, usual.mscale_all_dim));
    let (beta_fast, beta_slow) =
        (given("beta_fast")?.unwrap_or(usual.beta_fast), given("beta_slow")?.unwrap_or(usual.beta_slow));
    let truncate = optional(rope, "truncate")?.unwrap_or(usual.truncate);
    Ok(Yarn { beta_fast, beta_slow, truncate, mscale, mscale_all_dim, ..usual })
}

/// How many times longer the context has been made, and its original length.
fn stretch(config: &ConfigJson, rope: &Object) -> Result<(f32, usize), String> {
    let (key, positions) =
        ("original_max_position_embeddings", config.size("max_position_embeddings", limit::POSITIONS)?);
    let original = within(key, config.get(key)?.or(optional(rope, key)?).or(Some(positions)), limit::POSITIONS)?;
    Ok((positive("factor", optional(rope, "factor")?.unwrap_or(positions as f32 / original as f32))?, original))
}

fn one_per_pair(rope: &Object, key: &str, width: usize) -> Result<Vec<f32>, String> {
    let values: Vec<f32> = required(rope, key)?;
    if values.len() != width / 2 {
        return Err(format!("`{key}` has {} values, but RoPE turns {} pairs", values.len(), width / 2));
    }
    values.into_iter().map(|value| positive(key, value)).collect()
}

fn positive(key: &str, value: f32) -> Result<f32, String> {
    match value > 0.0 && value.is_finite() {
        true => Ok(value),
        false => Err(format!("`{key}` is {value}, but must be a positive number")),
    }
}
