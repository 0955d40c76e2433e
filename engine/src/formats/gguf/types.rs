//! What a GGUF header is made of.

use lanefuse::{DType, QuantType};

/// Keys and their values, in the file's order.
pub(crate) type Metadata = Vec<(String, Value)>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    U32(u32),
    I32(i32),
    F32(f32),
    Bool(bool),
    String(String),
    /// Values of one type.
    Array(Vec<Value>),
}

impl Value {
    /// The number that stands for its type in a file.
    pub(crate) fn type_code(&self) -> u32 {
        match self {
            Self::U32(_) => 4,
            Self::I32(_) => 5,
            Self::F32(_) => 6,
            Self::Bool(_) => 7,
            Self::String(_) => 8,
            Self::Array(_) => 9,
        }
    }
}

/// How a tensor's elements are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TensorType {
    Float(DType),
    Quantised(QuantType),
}

impl TensorType {
    pub(crate) fn from_id(id: u32) -> Option<Self> {
        let float = [DType::F32, DType::F16, DType::BF16].map(Self::Float).into_iter().find(|kind| kind.id() == id);
        float.or(QuantType::from_ggml_id(id).map(Self::Quantised))
    }

    /// ggml's number for it.
    pub(crate) fn id(self) -> u32 {
        match self {
            Self::Float(DType::F32) => 0,
            Self::Float(DType::F16) => 1,
            Self::Float(DType::BF16) => 30,
            Self::Float(other) => unreachable!("{other} is not a type of floats"),
            Self::Quantised(kind) => kind.ggml_id(),
        }
    }

    /// The elements and the bytes in a block. A row is a whole number of blocks.
    pub(crate) fn block(self) -> (usize, usize) {
        match self {
            Self::Float(dtype) => (1, dtype.size()),
            Self::Quantised(kind) => (kind.block_elements(), kind.block_bytes()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TensorInfo {
    pub(crate) name: String,
    /// Outermost first, as in safetensors. A file has them the other way round.
    pub(crate) shape: Vec<usize>,
    pub(crate) kind: TensorType,
}

impl TensorInfo {
    pub(crate) fn bytes(&self) -> usize {
        let (elements, bytes) = self.kind.block();
        self.shape.iter().product::<usize>() / elements * bytes
    }
}
