//! Changes that a user makes to a model's RoPE. They mean what llama-server's flags of the same names do.

use super::config::limit;
use super::{Mixer, ModelConfig, Rope, RopeScaling, Yarn};
use crate::{Error, Result, Setting};

/// A way of stretching RoPE that a user can ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeScalingKind {
    /// None, even if the model has linear scaling or YaRN.
    None,
    /// Every frequency is slowed alike.
    Linear,
    /// [YaRN](Yarn).
    Yarn,
}

/// What is `None` stays as the model has it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RopeOverrides {
    /// The way of stretching. Without this, a model that has none gets linear scaling from `scale`.
    pub scaling: Option<RopeScalingKind>,
    /// How many times longer the context gets.
    pub scale: Option<f32>,
    /// [`Rope::theta`].
    pub freq_base: Option<f32>,
    /// [`Yarn::original_positions`]. For a model without YaRN, the default is its own context.
    pub orig_ctx: Option<usize>,
    /// [`Yarn::extrapolation`]. Zero turns YaRN into linear scaling, and any other value turns it on.
    pub ext_factor: Option<f32>,
    /// What queries and keys are multiplied by, unless YaRN is on.
    pub attn_factor: Option<f32>,
    /// [`Yarn::beta_fast`].
    pub beta_fast: Option<f32>,
    /// [`Yarn::beta_slow`].
    pub beta_slow: Option<f32>,
}

impl ModelConfig {
    /// Changes the main RoPE, and lengthens the context to match. Sliding layers with a RoPE of their own keep it.
    pub(crate) fn override_rope(&mut self, overrides: &RopeOverrides) -> Result<()> {
        if *overrides == RopeOverrides::default() {
            return Ok(());
        }
        overrides.check()?;
        let Some(old) = self.main_attention().map(|shape| shape.rope.clone()) else {
            return Err(Error::Setting("the model has no attention, and so no RoPE to change".into()));
        };
        let (new, positions) = overrides.apply(&old, self.max_positions);
        let names = ["yarn_beta_fast", "yarn_beta_slow", "rope_freq_base"].map(Setting);
        new.check_yarn(names).map_err(Error::Setting)?;
        self.max_positions = positions.clamp(self.max_positions, limit::POSITIONS);
        for mixer in &mut self.mixers {
            if let Mixer::Attention(shape) = mixer
                && shape.rope == old
            {
                shape.rope = new.clone();
            }
        }
        Ok(())
    }
}

impl RopeOverrides {
    fn check(&self) -> Result<()> {
        let refuse =
            |name, value, range| Err(Error::Setting(format!("{} is {value}, but must be {range}", Setting(name))));
        for (name, value) in [
            ("rope_scale", self.scale),
            ("rope_freq_base", self.freq_base),
            ("yarn_orig_ctx", self.orig_ctx.map(|positions| positions as f32)),
            ("yarn_attn_factor", self.attn_factor),
            ("yarn_beta_fast", self.beta_fast),
            ("yarn_beta_slow", self.beta_slow),
        ] {
            if let Some(value) = value.filter(|value| !(value.is_normal() && *value > 0.0)) {
                return refuse(name, value, "a positive number");
            }
        }
        match self.ext_factor.filter(|value| !(0.0..=1.0).contains(value)) {
            Some(value) => refuse("yarn_ext_factor", value, "from 0 to 1"),
            None => Ok(()),
        }
    }

    /// The changed `rope` of a model with a context of `positions`, and the context that it reaches.
    fn apply(&self, rope: &Rope, positions: usize) -> (Rope, usize) {
        let mut rope = rope.clone();
        let (own_kind, own) = match rope.scaling {
            RopeScaling::Yarn(yarn) => (RopeScalingKind::Yarn, yarn),
            RopeScaling::Linear { factor } => (RopeScalingKind::Linear, Yarn::new(factor, positions)),
            RopeScaling::None => (RopeScalingKind::Linear, Yarn::new(1.0, positions)),
            // GGUF has these as divisors, and llama.cpp scales on top of those.
            RopeScaling::Llama3 { .. } | RopeScaling::Proportional { .. } => {
                rope.divisors = Some(rope.overall_divisors());
                (RopeScalingKind::Linear, Yarn::new(1.0, positions))
            }
        };
        let kind = self.scaling.unwrap_or(own_kind);
        let yarn = Yarn {
            factor: if kind == RopeScalingKind::None { 1.0 } else { self.scale.unwrap_or(own.factor) },
            original_positions: self.orig_ctx.unwrap_or(own.original_positions),
            beta_fast: self.beta_fast.unwrap_or(own.beta_fast),
            beta_slow: self.beta_slow.unwrap_or(own.beta_slow),
            extrapolation: self.ext_factor.unwrap_or((kind == RopeScalingKind::Yarn).into()),
            ..own
        };
        let is_yarn = yarn.extrapolation != 0.0;
        self.warn_of_unused(kind, is_yarn, yarn.factor);
        rope.theta = self.freq_base.unwrap_or(rope.theta);
        if is_yarn {
            rope.scaling = RopeScaling::Yarn(yarn);
            return (rope, yarn.positions());
        }
        rope.scaling = RopeScaling::Linear { factor: yarn.factor };
        rope.attention_factor *= self.attn_factor.unwrap_or(1.0);
        (rope, (positions as f64 * f64::from(yarn.factor / own.factor)).round() as usize)
    }

    fn warn_of_unused(&self, kind: RopeScalingKind, is_yarn: bool, factor: f32) {
        let no_yarn = "YaRN is off";
        for (name, is_unused, why) in [
            ("rope_scale", self.scale.is_some() && kind == RopeScalingKind::None, "scaling is off"),
            ("rope_scaling", self.scaling == Some(RopeScalingKind::Yarn) && factor == 1.0, "the scale is 1"),
            ("yarn_attn_factor", self.attn_factor.is_some() && is_yarn, "as in llama.cpp, YaRN sets the factor itself"),
            ("yarn_orig_ctx", self.orig_ctx.is_some() && !is_yarn, no_yarn),
            ("yarn_beta_fast", self.beta_fast.is_some() && !is_yarn, no_yarn),
            ("yarn_beta_slow", self.beta_slow.is_some() && !is_yarn, no_yarn),
        ] {
            if is_unused {
                tracing::warn!("{} has no effect: {why}", Setting(name));
            }
        }
    }
}
