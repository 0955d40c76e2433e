//! What a GGUF header is made of.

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
    pub(super) fn type_code(&self) -> u32 {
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

/// How a tensor's elements are stored. The discriminants are ggml's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TensorType {
    F32 = 0,
    F16 = 1,
    Q5_0 = 6,
    Q8_0 = 8,
    Q4K = 12,
    Q5K = 13,
    Q6K = 14,
    Bf16 = 30,
}

impl TensorType {
    /// The elements and the bytes in a block. A row is a whole number of blocks.
    pub(crate) fn block(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::Bf16 => (1, 2),
            Self::Q5_0 => (32, 22),
            Self::Q8_0 => (32, 34),
            Self::Q4K => (256, 144),
            Self::Q5K => (256, 176),
            Self::Q6K => (256, 210),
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
