//! Where each parameter's state lies: in tensors of the caller's, or in its part of the optimiser's own.

use super::table::BLOCK;
use super::{Algorithm, Parameter};
use crate::checker::{Checker, ensure};
use crate::{DType, Device, Result, Tensor};

/// One tensor of a parameter's state, as [`Algorithm::state_layout`] describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StateLayout {
    /// The name under which [`Optimizer::state`](crate::Optimizer::state) would hold it.
    pub name: &'static str,
    /// The type of its elements.
    pub dtype: DType,
    /// The number of its elements, padding included. It may be zero.
    pub len: usize,
}

/// The product of `lengths`, padded to whole blocks. One that overflows is more than any tensor has.
pub fn padded_product<'a>(lengths: impl IntoIterator<Item = &'a usize>) -> usize {
    let product = lengths.into_iter().fold(1, |product: usize, &length| product.saturating_mul(length));
    product.checked_next_multiple_of(BLOCK).unwrap_or(usize::MAX)
}

/// The state of the parameters that bring none.
pub struct OwnState(Vec<(&'static str, Tensor)>);

impl OwnState {
    /// Allocates zeros, and gives each parameter without state its part of them.
    pub fn share_out(device: &Device, algorithm: Algorithm, parameters: &mut [Parameter]) -> Result<Self> {
        let mut totals: Vec<StateLayout> = Vec::new();
        for part in parameters.iter().filter(|parameter| parameter.state.is_none()).flat_map(|p| p.layout(algorithm)) {
            match totals.iter_mut().find(|total| total.name == part.name) {
                Some(total) => total.len += part.len,
                None => totals.push(part),
            }
        }
        // The order is that of `Optimizer::state`: by moment, and within a moment f32 before bf16.
        totals.sort_by_key(|total| (total.name.starts_with("second"), total.dtype == DType::BF16));
        let zeros = |total: &StateLayout| Ok((total.name, Tensor::zeros(device, total.dtype, &[total.len])?));
        let tensors = totals.iter().map(zeros).collect::<Result<Vec<_>>>()?;

        let mut taken = vec![0; tensors.len()];
        for parameter in parameters.iter_mut().filter(|parameter| parameter.state.is_none()) {
            let take = |part: StateLayout| {
                let index = totals.iter().position(|total| total.name == part.name).expect("every name has a total");
                taken[index] += part.len;
                tensors[index].1.narrow(0, taken[index] - part.len, part.len)
            };
            parameter.state = Some(parameter.layout(algorithm).into_iter().map(take).collect::<Result<_>>()?);
        }
        Ok(Self(tensors))
    }

    /// The tensors that are not empty.
    pub fn named(&self) -> Vec<(String, Tensor)> {
        let filled = self.0.iter().filter(|(_, tensor)| !tensor.is_empty());
        filled.map(|(name, tensor)| (name.to_string(), tensor.clone())).collect()
    }
}

/// Checks the state that parameter number `index` brings, if any.
pub fn check_callers(check: Checker, algorithm: Algorithm, index: usize, parameter: &Parameter) -> Result<()> {
    let (Some(state), layout) = (&parameter.state, parameter.layout(algorithm)) else { return Ok(()) };
    let (found, wanted) = (state.len(), layout.len());
    ensure!(check, found == wanted, "the state of parameter {index} must be {wanted} tensors, but is {found}");
    for (tensor, StateLayout { name, dtype, len }) in state.iter().zip(layout) {
        let name = format!("{name} of parameter {index}");
        ensure!(check, tensor.device() == parameter.weight.device(), "{name} is not on its weight's device");
        check.is(&name, tensor, dtype, &[len])?;
        check.contiguous(&name, tensor)?;
        let is_aligned = tensor.is_empty() || tensor.as_ptr().addr().is_multiple_of(16);
        ensure!(check, is_aligned, "{name} must start on a multiple of 16 bytes");
    }
    Ok(())
}
