//! A delta net's fused input projections.
//!
//! transformers stores their rows key head by key head: a head's query, key, values and gates, and then the next head's. The
//! decoder needs all queries, then all keys, and so on. So rows are reordered as a file is read or written, and never in a pass.

use super::WeightRole::{DeltaBetaAlpha, DeltaGate, DeltaQkv, DeltaQkvGate};
use super::{DeltaInputs, DeltaNetShape, ModelConfig, Projection, WeightId};
use crate::formats::convention::Order;

impl ModelConfig {
    /// The weights that make up the matrix of the linear layer `id`, one below the other. Mostly that is `id` alone.
    pub(crate) fn parts(&self, id: WeightId) -> Vec<WeightId> {
        match (id.role, self.delta_net_of(id).map(|net| net.inputs)) {
            (DeltaQkvGate, Some(DeltaInputs::FusedInParts)) => {
                [DeltaQkv, DeltaGate].map(|role| WeightId { role, ..id }).into()
            }
            _ => vec![id],
        }
    }

    /// The matrix that `id` is one of the [`parts`](Self::parts) of, and its first row there.
    pub(crate) fn whole(&self, id: WeightId) -> (WeightId, usize) {
        let fused = self.delta_net_of(id).filter(|net| net.inputs != DeltaInputs::Separate);
        match (id.role, fused) {
            (DeltaQkv, Some(_)) => (WeightId { role: DeltaQkvGate, ..id }, 0),
            (DeltaGate, Some(net)) => (WeightId { role: DeltaQkvGate, ..id }, net.channels()),
            _ => (id, 0),
        }
    }

    /// The order in which files have the rows of `id`, and of its adapter's B, if `id` is fused.
    pub(crate) fn fused_order(&self, id: WeightId) -> Option<Order> {
        let net = self.delta_net_of(id)?;
        let sharing = net.value_heads / net.key_heads;
        let parts = match id.role {
            DeltaQkvGate => [net.key_dim, net.key_dim, sharing * net.value_dim, sharing * net.value_dim],
            DeltaBetaAlpha => [sharing, sharing, 0, 0],
            _ => return None,
        };
        Some(Order::Interleaved { groups: net.key_heads, parts })
    }

    /// Each projection that has a [`fused_order`](Self::fused_order), with that.
    pub(crate) fn fused_orders(&self) -> impl Iterator<Item = (Projection, Order)> {
        self.all_projections().filter_map(|projection| self.fused_order(projection.id).map(|order| (projection, order)))
    }

    pub(super) fn delta_net_of(&self, id: WeightId) -> Option<&DeltaNetShape> {
        self.mixers[id.layer?].delta_net()
    }
}
