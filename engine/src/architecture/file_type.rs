//! The types that a whole file can be exported in, and what each means for one tensor.

use std::str::FromStr;

use lanefuse::{DType, QuantType};

use super::{AttentionShape, FeedForward, ModelConfig, WeightId, WeightRole};
use crate::Error;
use crate::formats::gguf::TensorType;

/// The names of the types that real weights can be exported in.
const REAL_TYPES: &str = "f32, f16, bf16, q8_0, q6_k, q5_k_m, q4_k_m or iq4_nl";

/// How a GGUF file stores its large matrices. Norms, biases, routers and convolutions are always f32, and experts that
/// were released in MXFP4 keep that type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileType {
    /// Single precision.
    F32,
    /// Half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// 8.5 bits a weight.
    Q8_0,
    /// About 4.9 bits a weight, with more for the tensors that suffer most.
    Q4KM,
    /// About 5.7 bits a weight, with more for the tensors that suffer most.
    Q5KM,
    /// About 6.6 bits a weight.
    Q6K,
    /// About 4.7 bits a weight, in blocks of 32 that fit rows which the K types' 256 do not.
    Iq4Nl,
    /// All in one type, except where rows are not whole blocks of it. For random weights and memory plans alone.
    Uniform(QuantType),
}

impl FromStr for FileType {
    type Err = Error;

    /// `q6_k` and `iq4_nl` each name a tensor type and a mixture. This gives the tensor type, which an export of real weights
    /// takes for the mixture.
    fn from_str(name: &str) -> Result<Self, Error> {
        let named = |kind: QuantType| kind.to_string().to_ascii_lowercase();
        match name.to_ascii_lowercase().as_str() {
            "f32" => Ok(Self::F32),
            "f16" => Ok(Self::F16),
            "bf16" => Ok(Self::Bf16),
            "q8_0" => Ok(Self::Q8_0),
            "q4_k_m" => Ok(Self::Q4KM),
            "q5_k_m" => Ok(Self::Q5KM),
            other => QuantType::all().find(|&kind| named(kind) == other).map(Self::Uniform).ok_or_else(|| {
                let kinds = Vec::from_iter(QuantType::all().map(named)).join(", ");
                let known = format!("use {REAL_TYPES} or, for random weights, any of");
                Error::Setting(format!("the type {name:?} is unknown; {known} {kinds}"))
            }),
        }
    }
}

impl ModelConfig {
    /// The same shape with the quantised types that a file of `file_type` has, for random weights and memory plans.
    pub fn in_file_type(&self, file_type: FileType) -> Self {
        let quantised = |id| match file_type.tensor_type(self, id) {
            TensorType::Quantised(kind) => Some((self.name(id), kind)),
            TensorType::Float(_) => None,
        };
        Self { quantised: self.weights().into_iter().filter_map(quantised).collect(), ..self.clone() }
    }

    /// The same shape with every large matrix in `kind`. One whose rows are not whole blocks of that gets a type of the size
    /// that llama-quantize would give it.
    pub fn in_quant_type(&self, kind: QuantType) -> Self {
        self.in_file_type(FileType::Uniform(kind))
    }
}

impl FileType {
    /// What real weights are stored in when this type is asked for.
    pub(crate) fn for_real_weights(self) -> Result<Self, Error> {
        match self {
            Self::Uniform(QuantType::Q6_K) => Ok(Self::Q6K),
            Self::Uniform(QuantType::IQ4_NL) => Ok(Self::Iq4Nl),
            Self::Uniform(kind) => Err(Error::Setting(format!(
                "only random weights can be exported as {}; use {REAL_TYPES}, and llama-quantize for the rest",
                kind.to_string().to_lowercase()
            ))),
            _ => Ok(self),
        }
    }

    /// llama.cpp's number for it, if it has one.
    pub(crate) fn number(self) -> Option<u32> {
        match self {
            Self::F32 => Some(0),
            Self::F16 => Some(1),
            Self::Bf16 => Some(32),
            Self::Q8_0 => Some(7),
            Self::Q4KM => Some(15),
            Self::Q5KM => Some(17),
            Self::Q6K => Some(18),
            Self::Iq4Nl => Some(25),
            Self::Uniform(_) => None,
        }
    }

    /// The type of the tensor `id`.
    pub(crate) fn tensor_type(self, config: &ModelConfig, id: WeightId) -> TensorType {
        use QuantType::*;
        let (true, Some(columns)) = (config.is_matrix(id), config.shape(id).pop()) else {
            return TensorType::Float(DType::F32);
        };
        if config.stays_in_mxfp4(id) {
            return TensorType::Quantised(MXFP4);
        }
        let mixed = |usual| self.mixed_type(config, id).unwrap_or(usual);
        let wanted = match self {
            Self::F32 => return TensorType::Float(DType::F32),
            Self::F16 => return TensorType::Float(DType::F16),
            Self::Bf16 => return TensorType::Float(DType::BF16),
            // llama-quantize leaves this one unquantised.
            _ if id.role == WeightRole::EmbeddingProjection => return TensorType::Float(DType::F32),
            Self::Q8_0 => Q8_0,
            Self::Uniform(kind) => kind,
            Self::Q4KM => mixed(Q4_K),
            Self::Q5KM => mixed(Q5_K),
            Self::Q6K => mixed(Q6_K),
            Self::Iq4Nl => mixed(IQ4_NL),
        };
        // For rows that are not a whole number of the wanted type's blocks.
        let fallback = match wanted {
            Q6_K => Q8_0,
            Q5_K => Q5_1,
            Q4_K => Q5_0,
            _ => IQ4_NL,
        };
        let fitting = [wanted, fallback].into_iter().find(|kind| columns.is_multiple_of(kind.block_elements()));
        fitting.map_or(TensorType::Float(DType::F16), TensorType::Quantised)
    }

    /// The type of `id` in a mixture, if that is not the mixture's usual one. These are llama-quantize's choices when it has
    /// no importance matrix.
    fn mixed_type(self, config: &ModelConfig, id: WeightId) -> Option<QuantType> {
        use QuantType::*;
        use WeightRole::*;
        let (layer, layers) = (id.layer.unwrap_or(0), config.layers());
        let eight_experts = config.feed_forwards.iter().filter_map(FeedForward::experts).any(|shape| shape.count == 8);
        // How many query heads share a value head. The more do, the less a bigger type for the values costs.
        let sharing = config.attentions().next().map_or(1, |shape| shape.heads / shape.kv_heads);
        // Layers that have no such matrix are not counted.
        let with_values = |end: usize| {
            config.mixers[..end]
                .iter()
                .filter(|mixer| mixer.attention().is_none_or(AttentionShape::projects_values))
                .count()
        };
        let (values, down) = (
            matches!(id.role, Value | QueryKeyValue | DeltaQkv | DeltaQkvGate),
            matches!(id.role, Down | ExpertsDown | SharedDown),
        );
        Some(match (self, id.role) {
            (_, Head) => Q6_K,
            (_, Embedding | LayerEmbedding) if config.tied => Q6_K,
            (_, Key | Value | DeltaQkv) if eight_experts => Q8_0,
            (Self::Q4KM | Self::Iq4Nl, AttentionOutput) if eight_experts => Q5_K,
            (Self::Q4KM | Self::Q5KM, _) if values && is_sensitive(with_values(layer), with_values(layers)) => Q6_K,
            (Self::Q4KM | Self::Q5KM, _) if down && is_sensitive(layer, layers) => Q6_K,
            // The 70B models.
            (Self::Q4KM, Value) if layers == 80 && sharing > 1 => Q5_K,
            (Self::Iq4Nl, _) if (values && sharing >= 4) || (down && layer < layers / 8) => Q5_K,
            _ => return None,
        })
    }
}

/// Whether a layer is in the first or the last eighth of `count`, or is a third one between those.
fn is_sensitive(index: usize, count: usize) -> bool {
    index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2
}
