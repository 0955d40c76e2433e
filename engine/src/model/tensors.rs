//! Makes and copies tensors.

use lanefuse::{Device, Embedding, Tensor};

use crate::{Result, formats};

/// The most elements that are on the device in their stored type, on their way to another type.
const STAGING_ELEMENTS: usize = 1 << 24;

/// A new tensor of the same type on the same device.
pub fn empty_like(tensor: &Tensor, shape: &[usize]) -> Result<Tensor> {
    Ok(Tensor::empty(tensor.device(), tensor.dtype(), shape)?)
}

/// A copy of some rows of a matrix.
pub fn rows_of(matrix: &Tensor, indices: &Tensor) -> Result<Tensor> {
    let rows = empty_like(matrix, &[indices.len(), matrix.shape()[1]])?;
    Embedding::new(matrix, indices).run(&rows)?;
    Ok(rows)
}

/// The tensor on the device `to`: a copy, unless it is there already.
pub fn moved(tensor: Tensor, to: &Device) -> Result<Tensor> {
    if tensor.device() == to {
        return Ok(tensor);
    }
    let copy = Tensor::empty(to, tensor.dtype(), tensor.shape())?;
    copy.write_bytes(&bytes(&tensor)?)?;
    Ok(copy)
}

pub fn bytes(tensor: &Tensor) -> Result<Vec<u8>> {
    let mut bytes = vec![0; tensor.len() * tensor.dtype().size()];
    tensor.read_bytes(&mut bytes)?;
    Ok(bytes)
}

/// Uploads a stored tensor into a contiguous one of any float type.
pub fn load(stored: &formats::Tensor, to: &Tensor) -> Result<()> {
    let dtype = stored.dtype();
    if dtype == to.dtype() {
        return Ok(to.write_bytes(stored.bytes())?);
    }
    let flat = to.reshape(&[to.len()])?;
    for (index, bytes) in stored.bytes().chunks(STAGING_ELEMENTS * dtype.size()).enumerate() {
        let staged = Tensor::empty(to.device(), dtype, &[bytes.len() / dtype.size()])?;
        staged.write_bytes(bytes)?;
        flat.narrow(0, index * STAGING_ELEMENTS, staged.len())?.copy_from(&staged)?;
    }
    Ok(())
}
