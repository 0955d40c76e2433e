//! The two sublayers of a decoder layer: the mixer, which lets tokens see each other, and the feed-forward.

use lanefuse::Activation;

use super::Rope;

/// How a layer's tokens see earlier ones.
#[derive(Clone, Debug, PartialEq)]
pub enum Mixer {
    /// Through the keys and values of every token.
    Attention(AttentionShape),
    /// Through a recurrent state of a fixed size.
    DeltaNet(DeltaNetShape),
}

/// Causal self-attention.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionShape {
    /// Query heads: a multiple of `kv_heads`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The size of a head: even, and not always `hidden / heads`.
    pub head_dim: usize,
    /// Whether the q, k and v projections have biases.
    pub qkv_bias: bool,
    /// Whether the output projection has a bias.
    pub output_bias: bool,
    /// Whether each query and key head goes through an RMSNorm before RoPE.
    pub qk_norm: bool,
    /// What the scores are multiplied by.
    pub scale: f32,
    /// How many tokens a query sees, its own among them, unless it sees all.
    pub window: Option<usize>,
    /// How queries and keys are rotated by their position.
    pub rope: Rope,
    /// Whether each value head goes through an RMSNorm that has no weight.
    pub value_norm: bool,
    /// Whether there is no `v_proj`, and the values are the keys from before their norm and RoPE.
    pub keys_are_values: bool,
    /// The earlier layer whose keys and values it attends to. It then has no projections, norms or cache for its own.
    pub kv_source: Option<usize>,
    /// Whether `q_proj` gives each head a query and then a gate, whose sigmoid multiplies the head's output.
    pub output_gate: bool,
    /// Whether each head has a learnt score that takes a share of its softmax, and has no value.
    pub sinks: bool,
    /// How queries grow with their position, if they do. It cannot go with `qk_norm` or `output_gate`.
    pub query_scale: Option<QueryScale>,
    /// Whether queries, keys and values are one linear layer, `qkv_proj`, which LoRA then adapts as a whole.
    pub fused: bool,
}

/// Queries are multiplied by `1 + beta * ln(1 + floor(position / period))`, which keeps attention sharp in a long context.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryScale {
    /// How fast they grow.
    pub beta: f32,
    /// The positions from one step to the next.
    pub period: usize,
}

impl QueryScale {
    /// What the query at `position` is multiplied by.
    pub fn at(&self, position: usize) -> f32 {
        1.0 + self.beta * ((position / self.period) as f32).ln_1p()
    }
}

/// A gated delta net.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaNetShape {
    /// Query and key heads.
    pub key_heads: usize,
    /// Value heads: a multiple of `key_heads`. Neighbours share a key head.
    pub value_heads: usize,
    /// The size of a query or key head.
    pub key_dim: usize,
    /// The size of a value head.
    pub value_dim: usize,
    /// The tokens that the convolution spans.
    pub conv_width: usize,
    /// How its input projections are divided into linear layers.
    pub inputs: DeltaInputs,
    /// Whether the columns of `out_proj` are in GGUF's order of value heads, which take the key heads in turn.
    /// A quantised block may span heads, so it is the projection's input that has to be permuted.
    pub tiled_output: bool,
}

/// The linear layers that give a delta net its queries, keys and values, its gate `z`, and the rule's `b` and `a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeltaInputs {
    /// `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`.
    Separate,
    /// `in_proj_qkvz` and `in_proj_ba`, which LoRA adapts as wholes.
    Fused,
    /// The same, with the matrix of `in_proj_qkvz` in two parts that may differ in type, as GGUF has it.
    FusedInParts,
}

/// What a layer does to each token alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FeedForward {
    /// One network for every token.
    Dense(DenseShape),
    /// A few of many networks, which a router picks for each token.
    Experts(ExpertsShape),
}

/// `down(activation(gate(x)) * up(x))`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DenseShape {
    /// The inner width.
    pub width: usize,
    /// Whether the three projections have biases.
    pub bias: bool,
    /// What the gates go through.
    pub activation: Activation,
    /// Whether gates and ups are one linear layer, `gate_up_proj`.
    pub fused: bool,
}

/// A mixture of experts, each a gated feed-forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertsShape {
    /// How many there are.
    pub count: usize,
    /// How many a token goes through.
    pub chosen: usize,
    /// The inner width of each.
    pub width: usize,
    /// What their gates go through.
    pub activation: Activation,
    /// Whether the router and each routed expert's products have biases. It cannot go with `shared_width` or `beside`.
    pub biased: bool,
    /// Whether the chosen experts' probabilities are scaled to a sum of 1.
    pub normalise: bool,
    /// The inner width of one more expert, which every token goes through behind a sigmoid gate.
    pub shared_width: Option<usize>,
    /// A dense feed-forward whose output is added to the experts'. Each of the two then has a norm before it and after it,
    /// the router has a norm of its own, and each expert has a scale. It cannot go with `shared_width`.
    pub beside: Option<DenseShape>,
    /// Whether `mlp.experts.gate_up_proj` is one tensor. If not, `gate_proj` and `up_proj` may differ in type.
    pub fused: bool,
}

impl AttentionShape {
    /// With the usual scale, and no bias, norm, window or gate.
    pub(super) fn plain(heads: usize, kv_heads: usize, head_dim: usize, rope: Rope) -> Self {
        Self {
            heads,
            kv_heads,
            head_dim,
            qkv_bias: false,
            output_bias: false,
            qk_norm: false,
            scale: (head_dim as f32).sqrt().recip(),
            window: None,
            rope,
            value_norm: false,
            keys_are_values: false,
            kv_source: None,
            output_gate: false,
            sinks: false,
            query_scale: None,
            fused: false,
        }
    }

    /// The key and value heads that its own projections give.
    pub(crate) fn own_kv_heads(&self) -> usize {
        if self.kv_source.is_some() { 0 } else { self.kv_heads }
    }

    /// Whether it has a `v_proj`, alone or fused.
    pub(super) fn projects_values(&self) -> bool {
        self.kv_source.is_none() && !self.keys_are_values
    }

    /// Refuses a RoPE that leaves a part of each head unrotated.
    pub(super) fn fully_rotated(self) -> Result<Self, String> {
        match self.rope.width == self.head_dim {
            true => Ok(self),
            false => Err("a `partial_rotary_factor` other than 1 is not supported in this family".into()),
        }
    }
}

impl DeltaNetShape {
    /// The width of the queries, keys and values side by side, which the convolution runs over.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }
}

impl Mixer {
    /// Its shape, if it is attention.
    pub fn attention(&self) -> Option<&AttentionShape> {
        match self {
            Self::Attention(shape) => Some(shape),
            Self::DeltaNet(_) => None,
        }
    }

    /// Its shape, if it is a delta net.
    pub fn delta_net(&self) -> Option<&DeltaNetShape> {
        match self {
            Self::Attention(_) => None,
            Self::DeltaNet(shape) => Some(shape),
        }
    }
}

impl FeedForward {
    /// The shape of its dense feed-forward, which may be beside experts.
    pub fn dense(&self) -> Option<&DenseShape> {
        match self {
            Self::Dense(shape) => Some(shape),
            Self::Experts(shape) => shape.beside.as_ref(),
        }
    }

    /// Its shape, if it is a mixture of experts.
    pub fn experts(&self) -> Option<&ExpertsShape> {
        match self {
            Self::Dense(_) => None,
            Self::Experts(shape) => Some(shape),
        }
    }
}

impl From<AttentionShape> for Mixer {
    fn from(shape: AttentionShape) -> Self {
        Self::Attention(shape)
    }
}

impl From<DenseShape> for FeedForward {
    fn from(shape: DenseShape) -> Self {
        Self::Dense(shape)
    }
}

impl From<ExpertsShape> for FeedForward {
    fn from(shape: ExpertsShape) -> Self {
        Self::Experts(shape)
    }
}
