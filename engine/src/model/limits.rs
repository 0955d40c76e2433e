//! The sizes that the kernels can take, checked before anything is loaded.

use crate::architecture::{FeedForward, Mixer, ModelConfig};
use crate::{Error, Result};

/// A size's name in `config.json`, its value, what it must be a multiple of, and its limit.
type Size = (&'static str, usize, usize, usize);

pub fn refuse_odd_sizes(config: &ModelConfig) -> Result<()> {
    let layers = config.mixers.iter().flat_map(of_mixer).chain(config.feed_forwards.iter().flat_map(of_feed_forward));
    for (name, size, unit, limit) in layers.chain([("hidden_size", config.hidden, 8, usize::MAX)]) {
        if !size.is_multiple_of(unit) {
            return Err(Error::Setting(format!(
                "the model's {name} is {size}, but the kernels need a multiple of {unit}"
            )));
        } else if size > limit {
            return Err(Error::Setting(format!("the model's {name} is {size}, and the limit is {limit}")));
        }
    }
    Ok(())
}

fn of_mixer(mixer: &Mixer) -> Vec<Size> {
    match mixer {
        Mixer::Attention(shape) => {
            vec![("head_dim", shape.head_dim, 16, 512), ("rotated part of a head", shape.rope.width, 16, 512)]
        }
        Mixer::DeltaNet(shape) => {
            vec![
                ("linear_key_head_dim", shape.key_dim, 16, 128),
                ("linear_value_head_dim", shape.value_dim, 16, 128),
                ("linear_conv_kernel_dim", shape.conv_width, 1, 4),
            ]
        }
    }
}

fn of_feed_forward(feed_forward: &FeedForward) -> Vec<Size> {
    match feed_forward {
        FeedForward::Dense(shape) => vec![("intermediate_size", shape.width, 8, usize::MAX)],
        FeedForward::Experts(shape) => vec![
            ("moe_intermediate_size", shape.width, 8, usize::MAX),
            ("shared_expert_intermediate_size", shape.shared_width.unwrap_or(0), 8, usize::MAX),
        ],
    }
}
