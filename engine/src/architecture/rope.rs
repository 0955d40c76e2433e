//! The settings of rotary position embeddings.

use std::f32::consts::TAU;

use super::config::limit;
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
    /// What each is divided by after that, which is how GGUF gives all but linear scaling.
    pub divisors: Option<Vec<f32>>,
}

impl Rope {
    /// The angle that each of the `width / 2` pairs turns by from one position to the next.
    pub fn frequencies(&self) -> Vec<f32> {
        let divisors = self.divisors.iter().flatten().chain(std::iter::repeat(&1.0));
        let scaled = self.unscaled_frequencies().enumerate().map(|(pair, unscaled)| self.scaling.apply(pair, unscaled));
        scaled.zip(divisors).map(|(frequency, divisor)| frequency / divisor).collect()
    }

    /// What turns each unscaled frequency into its own. As in llama.cpp's files, a huge one stops a pair.
    pub(super) fn overall_divisors(&self) -> Vec<f32> {
        self.unscaled_frequencies().zip(self.frequencies()).map(|(from, to)| (from / to).min(1e30)).collect()
    }

    fn unscaled_frequencies(&self) -> impl Iterator<Item = f32> {
        (0..self.width).step_by(2).map(|i| 1.0 / self.theta.powf(i as f32 / self.width as f32))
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
}

impl RopeScaling {
    fn apply(self, pair: usize, frequency: f32) -> f32 {
        match self {
            Self::None => frequency,
            Self::Linear { factor } => frequency / factor,
            Self::Proportional { pairs, factor } if pair < pairs => frequency / factor,
            Self::Proportional { .. } => 0.0,
            Self::Llama3 { factor, low_frequency_factor: low, high_frequency_factor: high, original_positions } => {
                let turns = original_positions / (TAU / frequency);
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            }
        }
    }
}

/// The RoPE of heads of `head_dim`, from `rope_theta` with `rope_scaling`, or from `rope_parameters`.
pub(super) fn parse(config: &ConfigJson, head_dim: usize) -> Result<Rope, String> {
    let older = config.get::<Object>("rope_scaling")?.filter(|rope| !rope.is_empty());
    let rope = older.or(config.get("rope_parameters")?).unwrap_or_default();
    let either = |key| Ok::<Option<f32>, String>(optional(&rope, key)?.or(config.get(key)?));
    let positive = |key: &str, value: f32| match value > 0.0 && value.is_finite() {
        true => Ok(value),
        false => Err(format!("`{key}` is {value}, but must be a positive number")),
    };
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
        Some(other) => {
            let known = "default, linear, llama3 and proportional";
            return Err(format!("RoPE scaling of type {other:?} is not supported, only {known}"));
        }
    };
    Ok(Rope {
        width,
        theta: positive("rope_theta", either("rope_theta")?.unwrap_or(10_000.0))?,
        scaling,
        divisors: None,
    })
}
