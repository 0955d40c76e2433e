//! The flags that stretch a model's RoPE to a longer context. As in llama-server, a default means the model's own value.

use clap::{Args, ValueEnum};
use lanefuse_engine::architecture::{RopeOverrides, RopeScalingKind};

#[derive(Clone, Copy, ValueEnum)]
enum Scaling {
    None,
    Linear,
    Yarn,
}

#[derive(Args, Clone)]
pub struct RopeFlags {
    /// How RoPE is stretched [default: as the model has it, or else linear]
    #[arg(long, value_enum, value_name = "KIND")]
    rope_scaling: Option<Scaling>,
    /// How many times longer the context gets
    #[arg(long, value_name = "N", overrides_with = "rope_freq_scale", allow_negative_numbers = true)]
    rope_scale: Option<f32>,
    /// One over --rope-scale; 0 for the model's own
    #[arg(long, value_name = "N", default_value_t = 0.0, hide_short_help = true)]
    rope_freq_scale: f32,
    /// The base of RoPE's frequencies; 0 for the model's own
    #[arg(long, value_name = "N", default_value_t = 0.0, hide_short_help = true)]
    rope_freq_base: f32,
    /// The context that YaRN stretches; 0 for the model's own
    #[arg(long, value_name = "N", default_value_t = 0)]
    yarn_orig_ctx: usize,
    /// How much of its fast frequencies YaRN keeps, from 0 to 1; -1 for all
    #[arg(long, value_name = "N", default_value_t = -1.0, allow_negative_numbers = true, hide_short_help = true)]
    yarn_ext_factor: f32,
    /// What queries and keys are multiplied by while YaRN is off; -1 for nothing
    #[arg(long, value_name = "N", default_value_t = -1.0, allow_negative_numbers = true, hide_short_help = true)]
    yarn_attn_factor: f32,
    /// YaRN keeps a frequency that makes more turns than this in the original context; -1 for the model's own, or 32
    #[arg(long, value_name = "N", default_value_t = -1.0, allow_negative_numbers = true, hide_short_help = true)]
    yarn_beta_fast: f32,
    /// YaRN slows in full a frequency that makes fewer turns than this; -1 for the model's own, or 1
    #[arg(long, value_name = "N", default_value_t = -1.0, allow_negative_numbers = true, hide_short_help = true)]
    yarn_beta_slow: f32,
}

impl RopeFlags {
    pub fn overrides(&self) -> RopeOverrides {
        let unless = |default: f32, value: f32| (value != default).then_some(value);
        RopeOverrides {
            scaling: self.rope_scaling.map(|scaling| match scaling {
                Scaling::None => RopeScalingKind::None,
                Scaling::Linear => RopeScalingKind::Linear,
                Scaling::Yarn => RopeScalingKind::Yarn,
            }),
            scale: self.rope_scale.or(unless(0.0, self.rope_freq_scale).map(f32::recip)),
            freq_base: unless(0.0, self.rope_freq_base),
            orig_ctx: (self.yarn_orig_ctx != 0).then_some(self.yarn_orig_ctx),
            ext_factor: unless(-1.0, self.yarn_ext_factor),
            attn_factor: unless(-1.0, self.yarn_attn_factor),
            beta_fast: unless(-1.0, self.yarn_beta_fast),
            beta_slow: unless(-1.0, self.yarn_beta_slow),
        }
    }
}
