//! The sizes that the kernels can take, checked before anything is loaded.

use crate::architecture::{FeedForward, Mixer, ModelConfig};
use crate::{Error, Result};

/// A size's name in `config.json`, its value, what it must be a multiple of, and its limit.
type Size = (&'static str, usize, usize, usize);

pub fn refuse_odd_sizes(config: &ModelConfig) -> Result<()> {
    let layers = config.mixers.iter().flat_map(of_mixer).chain(config.feed_forwards.iter().flat_map(of_feed_forward));
    let widths =
        [("hidden_size", config.hidden), ("hidden_size_per_layer_input", config.layer_input_width.unwrap_or(0))];
    for (name, size, unit, limit) in layers.chain(widths.map(|(name, size)| (name, size, 8, usize::MAX))) {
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
            ("intermediate_size", shape.beside.map_or(0, |dense| dense.width), 8, usize::MAX),
            ("moe_intermediate_size", shape.width, 8, usize::MAX),
            ("shared_expert_intermediate_size", shape.shared_width.unwrap_or(0), 8, usize::MAX),
        ],
    }
}
