//! Divides the gradients and the optimiser's state among the ranks, as ZeRO's second stage does.
//!
//! Each weight has an *owner*, which alone keeps the sum of its gradient and its state, updates it, and sends the others
//! its new values. Weights are not cut, so every optimiser sees whole matrices. The model itself has room for one layer's
//! gradient, which leaves for its owners while the next layer's is computed.

use std::cmp::Reverse;

use lanefuse::internal::collectives::Collective;
use lanefuse::internal::dry_twin;
use lanefuse::internal::ops::scale;
use lanefuse::{Algorithm, DType, GradientNorm, Optimizer, Parameter, StateLayout, Tensor};

use super::learner::gradient_of;
use super::optimizer_file::Segment;
use super::ranks::Ranks;
use crate::model::{Group, NamedWeight};
use crate::{Error, Result, Setting};

/// Tensors are added as matrices whose width lies between these.
const LEAST_WIDTH: usize = 8;
const MOST_WIDTH: usize = 4096;

/// What a rank knows of one trained weight.
struct Shard {
    owner: usize,
    layout: Vec<StateLayout>,
    /// On the owner: the step's gradient, flat and padded to the least width, and the optimiser's state.
    own: Option<(Tensor, Vec<Tensor>)>,
}

/// One rank's part. Every method takes the model's trained weights.
pub(super) struct Shards {
    ranks: Ranks,
    shards: Vec<Shard>,
    /// The names of an undivided optimiser's state, in its order.
    names: Vec<String>,
    /// The gradients that are on their way, each with the index of its weight.
    in_flight: Vec<(usize, Tensor)>,
    own_norm: GradientNorm,
    /// Each rank's `own_norm`. The norm of these is that of the whole gradient.
    norms: Tensor,
}

impl Shards {
    /// Divides `weights` among `size` ranks. Also gives this rank's parameters, each of which `parameter` makes of a weight
    /// and its gradient, and the parameter whose gradient has the norm of the whole.
    pub fn new(
        ranks: &Ranks,
        size: usize,
        weights: &[NamedWeight],
        algorithm: Algorithm,
        parameter: impl Fn(&NamedWeight, &Tensor) -> Parameter,
    ) -> Result<(Self, Vec<Parameter>, Parameter)> {
        if weights.len() < size {
            let (shard, count) = (Setting("shard"), weights.len());
            return Err(Error::Setting(format!("{shard} cannot divide {count} tensors among {size} ranks")));
        }
        let device = weights[0].value.device();
        let lengths = Vec::from_iter(weights.iter().map(|weight| weight.value.len()));
        let (mut shards, mut parameters) = (Vec::new(), Vec::new());
        for (weight, owner) in weights.iter().zip(owners(&lengths, size)) {
            let (value, mut own) = (&weight.value, None);
            let layout = algorithm.state_layout(value.dtype(), value.shape());
            if owner == ranks.rank() {
                let sum = Tensor::zeros(device, value.dtype(), &[value.len().next_multiple_of(LEAST_WIDTH)])?;
                let state = layout.iter().map(|part| Tensor::zeros(device, part.dtype, &[part.len]));
                let state = state.collect::<lanefuse::Result<Vec<_>>>()?;
                parameters.push(parameter(weight, &unpadded(&sum, value)?).state(&state));
                own = Some((sum, state));
            }
            shards.push(Shard { owner, layout, own });
        }
        let (own_norm, norms) =
            (GradientNorm::new(&parameters, 0.0)?, Tensor::zeros(device, DType::F32, &[ranks.size()])?);
        let (names, whole) = (state_names(weights, algorithm)?, Parameter::new(&norms, &norms));
        Ok((Self { ranks: ranks.clone(), shards, names, in_flight: Vec::new(), own_norm, norms }, parameters, whole))
    }

    /// Sends the gradients of `group` to their owners, and leaves the model's clear for their next use.
    pub fn collect(&mut self, weights: &[NamedWeight], group: Group) -> Result<()> {
        self.land(weights)?;
        for (index, weight) in weights.iter().enumerate().filter(|(_, weight)| weight.group == group) {
            let gradient = gradient_of(weight);
            let mut flat = gradient.reshape(&[gradient.len()])?;
            if needs_copy(weight) {
                flat = Tensor::zeros(flat.device(), flat.dtype(), &[flat.len().next_multiple_of(LEAST_WIDTH)])?;
                unpadded(&flat, gradient)?.copy_from(gradient)?;
                weight.clear_gradient()?;
            }
            self.in_flight.push((index, flat));
        }
        let to_owner = |(index, flat): &(usize, Tensor)| (Collective::Reduce(self.shards[*index].owner), flat.clone());
        self.ranks.start(self.in_flight.iter().map(to_owner))?;
        // This group ends a pass, and the next one's head may add to its gradient at once.
        if group == Group::Embedding { self.land(weights) } else { Ok(()) }
    }

    /// Adds the gradients that were on their way to their owners' sums.
    fn land(&mut self, weights: &[NamedWeight]) -> Result<()> {
        self.ranks.wait()?;
        for (index, flat) in self.in_flight.drain(..) {
            if let Some((sum, _)) = &self.shards[index].own {
                let width = MOST_WIDTH.min(1 << sum.len().trailing_zeros());
                let sum = sum.unflatten(0, width)?;
                scale(&flat.unflatten(0, width)?, 1.0, Some(&sum), &sum)?;
            }
            if !needs_copy(&weights[index]) {
                weights[index].clear_gradient()?;
            }
        }
        Ok(())
    }

    /// Comes between the last pass and the update. The host waits for the device here.
    pub fn share_norms(&self) -> Result<()> {
        self.own_norm.update()?;
        let norms = self.ranks.concatenate([f64::from(self.own_norm.value()?)])?;
        Ok(self.norms.write_bytes(&Vec::from_iter(norms.iter().flat_map(|&norm| (norm as f32).to_le_bytes())))?)
    }

    /// Follows the update: gives every rank the new weights, and clears the sums.
    pub fn share_weights(&self, weights: &[NamedWeight]) -> Result<()> {
        let from_owner =
            |(weight, shard): (&NamedWeight, &Shard)| (Collective::Broadcast(shard.owner), weight.value.clone());
        self.ranks.start(weights.iter().zip(&self.shards).map(from_owner))?;
        self.shards.iter().flat_map(|shard| &shard.own).try_for_each(|(sum, _)| sum.fill_with_zeros())?;
        self.ranks.wait()
    }

    /// The state as an undivided optimiser has it: under each name, a segment for each weight.
    pub fn state(&self) -> Vec<(String, Vec<Segment>)> {
        let segments = |name: &str| {
            let of_shard = |shard: &Shard| {
                let index = shard.layout.iter().position(|part| part.name == name)?;
                let (StateLayout { dtype, len, .. }, owner) = (shard.layout[index], shard.owner);
                Some(Segment { dtype, len, owner, tensor: shard.own.as_ref().map(|(_, state)| state[index].clone()) })
            };
            self.shards.iter().filter_map(of_shard).collect()
        };
        self.names.iter().map(|name| (name.clone(), segments(name))).collect()
    }
}

/// Whether a gradient is sent as a copy. The next layer's takes the memory of a layer's, and a sum needs padding.
fn needs_copy(weight: &NamedWeight) -> bool {
    matches!(weight.group, Group::Layer(_)) || !weight.value.len().is_multiple_of(LEAST_WIDTH)
}

fn unpadded(flat: &Tensor, like: &Tensor) -> Result<Tensor> {
    Ok(flat.narrow(0, 0, like.len())?.reshape(like.shape())?)
}

/// Asks an optimiser that takes no memory.
fn state_names(weights: &[NamedWeight], algorithm: Algorithm) -> Result<Vec<String>> {
    let twin = dry_twin(weights[0].value.device());
    let parameter = |weight: &NamedWeight| {
        let blank = || Tensor::empty(&twin, weight.value.dtype(), weight.value.shape());
        Ok(Parameter::new(&blank()?, &blank()?))
    };
    let optimizer = Optimizer::new(&weights.iter().map(parameter).collect::<Result<Vec<_>>>()?, algorithm)?;
    Ok(optimizer.state().into_iter().map(|(name, _)| name).collect())
}

/// Gives each tensor, from the longest, to the rank that has least. Rank 0 gets the largest share, so its plan serves all.
fn owners(lengths: &[usize], size: usize) -> Vec<usize> {
    let mut longest_first = Vec::from_iter(0..lengths.len());
    longest_first.sort_by_key(|&index| Reverse(lengths[index]));
    let mut shares = vec![(0, Vec::new()); size];
    for index in longest_first {
        let (total, indices) = shares.iter_mut().min_by_key(|share| share.0).expect("there is a rank");
        *total += lengths[index];
        indices.push(index);
    }
    shares.sort_by_key(|share| Reverse(share.0));
    let mut owners = vec![0; lengths.len()];
    for (rank, (_, indices)) in shares.into_iter().enumerate() {
        indices.into_iter().for_each(|index| owners[index] = rank);
    }
    owners
}

#[cfg(test)]
mod tests {
    #[test]
    fn shares_are_even_and_the_first_is_the_largest() {
        assert_eq!(super::owners(&[4, 9, 4, 3, 3], 3), [1, 0, 2, 1, 2]);
        assert_eq!(super::owners(&[5, 4, 3], 2), [1, 0, 0]);
    }
}
