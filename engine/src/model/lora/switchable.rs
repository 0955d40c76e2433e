//! Adapters that each sequence of a pass chooses for itself. They are never trained.

use lanefuse::Tensor;
use lanefuse::internal::{LoraBank, is_dry};

use crate::Result;
use crate::architecture::Projection;
use crate::model::builder::Builder;

/// The switchable adapters of a linear layer that is made of `projections`, unless none of them is any adapter's target.
pub fn bank(builder: &Builder, projections: &[Projection]) -> Result<Option<LoraBank>> {
    let (adapters, device, inputs) = (builder.blueprint.switchable, &builder.stage.device, projections[0].inputs);
    let sizes = adapters.iter().map(|adapter| Vec::from_iter(projections.iter().map(|of| adapter.rank_and_scale(of))));
    let sizes = Vec::from_iter(sizes);
    if sizes.iter().flatten().all(|&(rank, _)| rank == 0) {
        return Ok(None);
    }
    let widths = Vec::from_iter(projections.iter().map(|projection| projection.outputs));
    let bank = LoraBank::new(device, builder.blueprint.dtype, inputs, &widths, &sizes)?;
    for (index, adapter) in adapters.iter().enumerate().filter(|_| !is_dry(device)) {
        for (at, (projection, &(rank, _))) in projections.iter().zip(&sizes[index]).enumerate() {
            if rank > 0 {
                let [a, b] = adapter.matrices(projection)?;
                let a = Tensor::from_slice(device, &[rank, inputs], &a)?;
                bank.set(index, at, &a, &Tensor::from_slice(device, &[projection.outputs, rank], &b)?)?;
            }
        }
    }
    Ok(Some(bank))
}
