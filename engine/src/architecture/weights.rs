//! Which weights a decoder has, and the shape of each.

use lanefuse::{DType, QuantType};

use super::WeightRole::{self, *};
use super::{DeltaInputs, FeedForward, Mixer, ModelConfig, WeightId};

/// A linear layer inside a decoder layer. Its weight has `outputs` rows of `inputs` elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Projection {
    /// Its matrix.
    pub id: WeightId,
    /// Its name in transformers, such as `model.layers.0.self_attn.q_proj`.
    pub module: String,
    /// The width of its output.
    pub outputs: usize,
    /// The width of its input.
    pub inputs: usize,
    /// Whether it has a bias.
    pub bias: bool,
}

impl ModelConfig {
    /// The shape of `id` in transformers. It panics if the layer is of a kind that has no such weight.
    pub fn shape(&self, id: WeightId) -> Vec<usize> {
        let (hidden, layer) = (self.hidden, id.layer.unwrap_or(0));
        let input_width = || self.layer_input_width.unwrap_or_else(|| panic!("the model has no {id:?}"));
        let mut shape = match id.role {
            Embedding | Head => vec![self.vocabulary, hidden],
            FinalNorm | MixerNorm | MixerPostNorm | FeedForwardNorm | FeedForwardPostNorm => vec![hidden],
            DensePostNorm | RouterNorm | ExpertsNorm | ExpertsPostNorm | LayerInputPostNorm => vec![hidden],
            LayerScalar => vec![1],
            LayerEmbedding => vec![self.vocabulary, self.layers() * input_width()],
            EmbeddingProjection => vec![self.layers() * input_width(), hidden],
            EmbeddingProjectionNorm => vec![input_width()],
            LayerInputGate => vec![input_width(), hidden],
            LayerInputOutput => vec![hidden, input_width()],
            role => (self.mixers[layer].shape(role, hidden).or_else(|| self.feed_forwards[layer].shape(role, hidden)))
                .unwrap_or_else(|| panic!("the model has no {id:?}")),
        };
        shape.truncate(shape.len() - usize::from(id.is_bias));
        shape
    }

    /// All of its weights. Digests in checkpoints and exported files depend on this order.
    pub fn weights(&self) -> Vec<WeightId> {
        let (mut weights, has_inputs) = (vec![Embedding.into()], self.layer_input_width.is_some());
        if has_inputs {
            weights.extend([LayerEmbedding, EmbeddingProjection, EmbeddingProjectionNorm].map(WeightId::from));
        }
        for layer in 0..self.layers() {
            let (post_norms, mixer, feed_forward) = (self.post_norms, &self.mixers[layer], &self.feed_forwards[layer]);
            let own = present([
                (MixerNorm, true),
                (MixerPostNorm, post_norms),
                (FeedForwardNorm, true),
                (FeedForwardPostNorm, post_norms),
                (LayerScalar, self.layer_scalar),
                (LayerInputPostNorm, has_inputs),
            ]);
            weights.extend(
                [own, mixer.parameters(), feed_forward.parameters()].concat().iter().map(|role| role.in_layer(layer)),
            );
            if feed_forward.experts().is_some_and(|shape| shape.biased) {
                weights.extend(feed_forward.parameters().iter().map(|role| role.in_layer(layer).bias()));
            }
            for Projection { id, bias, .. } in self.projections(layer) {
                weights.extend(self.parts(id).into_iter().chain(bias.then(|| id.bias())));
            }
        }
        weights.extend(present([(FinalNorm, true), (Head, !self.tied)]).into_iter().map(WeightId::from));
        weights
    }

    /// What files may hold for the layers that attend to another's keys and values. Nothing reads it.
    pub(crate) fn unused_weights(&self) -> Vec<WeightId> {
        let of_layer = |layer| {
            let [key, value, norm] = [Key, Value, KeyNorm].map(|role| role.in_layer(layer));
            [key, key.bias(), value, value.bias(), norm]
        };
        (self.first_kv_sharing().unwrap_or(self.layers())..self.layers()).flat_map(of_layer).collect()
    }

    /// The name and the shape of each of its [`weights`](Self::weights).
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        self.weights().into_iter().map(|id| (self.name(id), self.shape(id))).collect()
    }

    /// The linear layers of `layer` that LoRA may adapt: its mixer's, its feed-forward's or its shared expert's, and those
    /// around its own input.
    pub fn projections(&self, layer: usize) -> Vec<Projection> {
        let projection = |(role, bias): (WeightRole, bool)| {
            let id = role.in_layer(layer);
            let (module, shape) = (self.name(id).replace(".weight", ""), self.shape(id));
            Projection { id, module, outputs: shape[0], inputs: shape[1], bias }
        };
        let of_input = self.layer_input_width.map(|_| vec![(LayerInputGate, false), (LayerInputOutput, false)]);
        [self.mixers[layer].linears(), self.feed_forwards[layer].linears(), of_input.unwrap_or_default()]
            .into_iter()
            .flatten()
            .map(projection)
            .collect()
    }

    /// The [`projections`](Self::projections) of every layer.
    pub fn all_projections(&self) -> impl Iterator<Item = Projection> {
        (0..self.layers()).flat_map(|layer| self.projections(layer))
    }

    /// Whether `id` is one of the large matrices, which may be quantised.
    pub(crate) fn is_matrix(&self, id: WeightId) -> bool {
        !id.is_bias && self.shape(id).len() > 1 && !matches!(id.role, Router | SharedRouter | DeltaConvolution)
    }

    /// The type of `id`, if it is quantised.
    pub fn quant_type(&self, id: WeightId) -> Option<QuantType> {
        self.quantised.get(&self.name(id)).copied()
    }

    /// The size of `id`, which is in `dtype` unless it is quantised.
    pub(crate) fn stored_bytes(&self, id: WeightId, dtype: DType) -> usize {
        let elements: usize = self.shape(id).iter().product();
        self.quant_type(id)
            .map_or(elements * dtype.size(), |kind| elements / kind.block_elements() * kind.block_bytes())
    }

    /// The bytes of weights that generating a token reads, with those that are not quantised in `dtype`.
    pub fn weight_bytes_per_token(&self, dtype: DType) -> usize {
        let bytes = |id: WeightId| match (self.stored_bytes(id, dtype), self.feed_forwards[id.layer.unwrap_or(0)]) {
            (all, _) if id.role == LayerEmbedding || (id.role == Embedding && !self.tied) => all / self.vocabulary,
            (all, FeedForward::Experts(experts)) if id.role.is_routed_experts() => all / experts.count * experts.chosen,
            (all, _) => all,
        };
        self.weights().into_iter().map(bytes).sum()
    }
}

/// The roles whose condition holds.
fn present<const COUNT: usize>(roles: [(WeightRole, bool); COUNT]) -> Vec<WeightRole> {
    roles.into_iter().filter_map(|(role, is_present)| is_present.then_some(role)).collect()
}

impl Mixer {
    /// Its linear layers, and whether each has a bias.
    fn linears(&self) -> Vec<(WeightRole, bool)> {
        let shape = match self {
            Self::Attention(shape) => shape,
            Self::DeltaNet(net) => {
                let inputs: &[_] = match net.inputs {
                    DeltaInputs::Separate => &[DeltaQkv, DeltaGate, DeltaBeta, DeltaAlpha],
                    DeltaInputs::Fused | DeltaInputs::FusedInParts => &[DeltaQkvGate, DeltaBetaAlpha],
                };
                return inputs.iter().chain(&[DeltaOutput]).map(|&role| (role, false)).collect();
            }
        };
        let inputs = match shape.fused {
            true => vec![QueryKeyValue],
            false => present([(Query, true), (Key, shape.kv_source.is_none()), (Value, shape.projects_values())]),
        };
        inputs.into_iter().map(|role| (role, shape.qkv_bias)).chain([(AttentionOutput, shape.output_bias)]).collect()
    }

    /// Its weights that belong to none of its linear layers.
    fn parameters(&self) -> Vec<WeightRole> {
        match self {
            Self::Attention(shape) => present([
                (QueryNorm, shape.qk_norm),
                (KeyNorm, shape.qk_norm && shape.kv_source.is_none()),
                (Sinks, shape.sinks),
            ]),
            Self::DeltaNet(_) => vec![DeltaConvolution, DeltaDecay, DeltaTimeBias, DeltaNorm],
        }
    }

    fn shape(&self, role: WeightRole, hidden: usize) -> Option<Vec<usize>> {
        Some(match (self, role) {
            (Self::Attention(of), Query) => vec![of.heads * of.head_dim * (1 + usize::from(of.output_gate)), hidden],
            (Self::Attention(of), Key | Value) => vec![of.kv_heads * of.head_dim, hidden],
            (Self::Attention(of), QueryKeyValue) => vec![(of.heads + 2 * of.kv_heads) * of.head_dim, hidden],
            (Self::Attention(of), AttentionOutput) => vec![hidden, of.heads * of.head_dim],
            (Self::Attention(of), QueryNorm | KeyNorm) => vec![of.head_dim],
            (Self::Attention(of), Sinks) => vec![of.heads],
            (Self::DeltaNet(of), DeltaQkv) => vec![of.channels(), hidden],
            (Self::DeltaNet(of), DeltaGate) => vec![of.value_heads * of.value_dim, hidden],
            (Self::DeltaNet(of), DeltaBeta | DeltaAlpha) => vec![of.value_heads, hidden],
            (Self::DeltaNet(of), DeltaQkvGate) => vec![of.channels() + of.value_heads * of.value_dim, hidden],
            (Self::DeltaNet(of), DeltaBetaAlpha) => vec![2 * of.value_heads, hidden],
            (Self::DeltaNet(of), DeltaOutput) => vec![hidden, of.value_heads * of.value_dim],
            (Self::DeltaNet(of), DeltaConvolution) => vec![of.channels(), 1, of.conv_width],
            (Self::DeltaNet(of), DeltaDecay | DeltaTimeBias) => vec![of.value_heads],
            (Self::DeltaNet(of), DeltaNorm) => vec![of.value_dim],
            _ => return None,
        })
    }
}

impl FeedForward {
    /// Its linear layers, and whether each has a bias.
    fn linears(&self) -> Vec<(WeightRole, bool)> {
        match (self.dense(), self.experts().and_then(|shape| shape.shared_width)) {
            (Some(shape), _) if shape.fused => [GateUp, Down].map(|role| (role, shape.bias)).into(),
            (Some(shape), _) => [Gate, Up, Down].map(|role| (role, shape.bias)).into(),
            (None, Some(_)) => [SharedGate, SharedUp, SharedDown].map(|role| (role, false)).into(),
            (None, None) => Vec::new(),
        }
    }

    /// Its weights that belong to none of its linear layers.
    pub(crate) fn parameters(&self) -> Vec<WeightRole> {
        let Self::Experts(shape) = self else { return Vec::new() };
        let experts: &[_] =
            if shape.fused { &[ExpertsGateUp, ExpertsDown] } else { &[ExpertsGate, ExpertsUp, ExpertsDown] };
        let beside: &[_] = if shape.beside.is_some() {
            &[DensePostNorm, RouterNorm, ExpertsNorm, ExpertScales, ExpertsPostNorm]
        } else {
            &[]
        };
        [&present([(Router, true), (SharedRouter, shape.shared_width.is_some())]), experts, beside].concat()
    }

    fn shape(&self, role: WeightRole, hidden: usize) -> Option<Vec<usize>> {
        Some(match (self, role) {
            (_, Gate | Up) => vec![self.dense()?.width, hidden],
            (_, GateUp) => vec![2 * self.dense()?.width, hidden],
            (_, Down) => vec![hidden, self.dense()?.width],
            (Self::Experts(of), ExpertScales) => vec![of.count],
            (Self::Experts(of), Router) => vec![of.count, hidden],
            (Self::Experts(of), ExpertsGateUp) => vec![of.count, 2 * of.width, hidden],
            (Self::Experts(of), ExpertsGate | ExpertsUp) => vec![of.count, of.width, hidden],
            (Self::Experts(of), ExpertsDown) => vec![of.count, hidden, of.width],
            (Self::Experts(_), SharedRouter) => vec![1, hidden],
            (Self::Experts(of), SharedGate | SharedUp) => vec![of.shared_width?, hidden],
            (Self::Experts(of), SharedDown) => vec![hidden, of.shared_width?],
            _ => return None,
        })
    }
}
