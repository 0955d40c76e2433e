//! What a model is: its shape, its weights, and how each family describes those in `config.json` and in GGUF.

mod config;
mod config_json;
mod families;
mod file_type;
mod fused_inputs;
mod gguf_config;
mod gguf_description;
mod gguf_layout;
mod packed_experts;
mod rope;
mod rope_overrides;
mod shapes;
mod weight_id;
mod weights;
mod yarn;

pub use config::ModelConfig;
pub(crate) use config_json::ConfigJson;
pub use families::Family;
pub use file_type::FileType;
pub(crate) use gguf_config::GgufConfig;
pub(crate) use gguf_description::Description;
pub(crate) use gguf_layout::{LONG_ROPE_DIVISORS, ROPE_DIVISORS, SHORT_ROPE_DIVISORS};
pub use rope::{LongRope, Rope, RopeScaling};
pub use rope_overrides::{RopeOverrides, RopeScalingKind};
pub use shapes::{
    AttentionShape, DeltaInputs, DeltaNetShape, DenseShape, ExpertsShape, FeedForward, Mixer, QueryScale,
};
pub use weight_id::{WeightId, WeightRole};
pub use weights::Projection;
pub use yarn::Yarn;
