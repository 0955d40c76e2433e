//! The types that a whole file can be exported in, and what each means for one tensor.

use std::str::FromStr;

use lanefuse::{DType, QuantType};

use super::{ModelConfig, WeightId, WeightRole};
use crate::Error;
use crate::formats::gguf::TensorType;

/// How a GGUF file stores its large matrices. Norms, biases, routers and convolutions are always f32.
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
    /// All in one type, or in Q8_0 where rows are not whole blocks of it. For random weights alone.
    Uniform(QuantType),
}

impl FromStr for FileType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let named = |kind: QuantType| kind.to_string().to_ascii_lowercase();
        match name.to_ascii_lowercase().as_str() {
            "f32" => Ok(Self::F32),
            "f16" => Ok(Self::F16),
            "bf16" => Ok(Self::Bf16),
            "q8_0" => Ok(Self::Q8_0),
            "q4_k_m" => Ok(Self::Q4KM),
            other => QuantType::all().find(|&kind| named(kind) == other).map(Self::Uniform).ok_or_else(|| {
                let kinds = Vec::from_iter(QuantType::all().map(named)).join(", ");
                let known = "use f32, f16, bf16, q8_0 or q4_k_m or, for random weights, any of";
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

    /// The same shape with every large matrix in `kind`, or in Q8_0 if its rows are not whole blocks of that.
    pub fn in_quant_type(&self, kind: QuantType) -> Self {
        self.in_file_type(FileType::Uniform(kind))
    }
}

impl FileType {
    /// llama.cpp's number for it, if it has one.
    pub(crate) fn number(self) -> Option<u32> {
        match self {
            Self::F32 => Some(0),
            Self::F16 => Some(1),
            Self::Bf16 => Some(32),
            Self::Q8_0 => Some(7),
            Self::Q4KM => Some(15),
            Self::Uniform(_) => None,
        }
    }

    /// The type of the tensor `id`. The mixture follows llama.cpp's quantiser.
    pub(crate) fn tensor_type(self, config: &ModelConfig, id: WeightId) -> TensorType {
        use QuantType::*;
        use WeightRole::*;
        let (true, Some(columns)) = (config.is_matrix(id), config.shape(id).pop()) else {
            return TensorType::Float(DType::F32);
        };
        let (layer, layers) = (id.layer.unwrap_or(0), config.layers());
        // The first and last eighth of the layers, and every third one between.
        let sensitive = layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
        // The second is for rows that are not a whole number of the first's blocks.
        let choices = match (self, id.role) {
            (Self::F32, _) => return TensorType::Float(DType::F32),
            (Self::F16, _) => return TensorType::Float(DType::F16),
            (Self::Bf16, _) => return TensorType::Float(DType::BF16),
            (Self::Q8_0, _) => [Q8_0, Q8_0],
            (Self::Uniform(kind), _) => [kind, Q8_0],
            (Self::Q4KM, Head) => [Q6_K, Q8_0],
            (Self::Q4KM, Embedding) if config.tied => [Q6_K, Q8_0],
            (Self::Q4KM, Value | DeltaQkv | Down | ExpertsDown | SharedDown) if sensitive => [Q6_K, Q8_0],
            // In the 70B models eight heads share each value, so a bit more there costs little.
            (Self::Q4KM, Value) if layers == 80 && config.attentions().all(|shape| shape.kv_heads < shape.heads) => {
                [Q5_K, Q8_0]
            }
            (Self::Q4KM, _) => [Q4_K, Q5_0],
        };
        let fitting = choices.into_iter().find(|kind| columns.is_multiple_of(kind.block_elements()));
        fitting.map_or(TensorType::Float(DType::F16), TensorType::Quantised)
    }
}
