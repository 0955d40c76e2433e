//! Writes safetensors files a tensor at a time.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::Path;

use lanefuse::DType;
use serde_json::json;

use super::atomic;
use super::json::Object;
use crate::{Error, Result};

pub(crate) const WEIGHTS_FILE: &str = "model.safetensors";
pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";

/// The usual size of a shard.
pub const SHARD_BYTES: usize = 5_000_000_000;

/// What a file's header says about a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    /// Its name.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// Its sizes, outermost first.
    pub shape: Vec<usize>,
}

impl TensorSpec {
    /// The length of its data.
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

/// Writes one file, atomically. `data(i)` gives the bytes of `tensors[i]`, and is called once for each, in order.
pub fn write_safetensors(
    path: &Path,
    tensors: &[TensorSpec],
    mut data: impl FnMut(usize) -> Result<Vec<u8>>,
) -> Result<()> {
    refuse_repeated_names(path, tensors)?;
    let header = header(tensors);
    atomic::write_file(path, |file| {
        file.write(&(header.len() as u64).to_le_bytes())?;
        file.write(&header)?;
        for (index, tensor) in tensors.iter().enumerate() {
            let bytes = data(index)?;
            if bytes.len() != tensor.bytes() {
                let problem = format!("was given {} bytes, but its shape takes {}", bytes.len(), tensor.bytes());
                return Err(Error::tensor(path, &tensor.name, problem));
            }
            file.write(&bytes)?;
        }
        Ok(())
    })
}

/// Writes a model's weights into `folder`: one file or, past `shard_bytes`, shards and then their index.
///
/// `data` is as for [`write_safetensors`]. Each file is atomic; use [`atomic::write_folder`] to make the whole so.
pub fn write_model_weights(
    folder: &Path,
    tensors: &[TensorSpec],
    shard_bytes: usize,
    mut data: impl FnMut(usize) -> Result<Vec<u8>>,
) -> Result<()> {
    refuse_repeated_names(folder, tensors)?;
    let mut starts = vec![0];
    let mut filled = 0;
    for (index, tensor) in tensors.iter().enumerate() {
        if filled > 0 && filled + tensor.bytes() > shard_bytes {
            starts.push(index);
            filled = 0;
        }
        filled += tensor.bytes();
    }
    let single = folder.join(WEIGHTS_FILE);
    if starts.len() == 1 {
        return write_safetensors(&single, tensors, data);
    }

    let mut weight_map = BTreeMap::new();
    for (shard, &start) in starts.iter().enumerate() {
        let part = &tensors[start..starts.get(shard + 1).copied().unwrap_or(tensors.len())];
        let name = format!("model-{:05}-of-{:05}.safetensors", shard + 1, starts.len());
        write_safetensors(&folder.join(&name), part, |index| data(start + index))?;
        weight_map.extend(part.iter().map(|tensor| (&tensor.name, name.clone())));
    }
    let total: usize = tensors.iter().map(TensorSpec::bytes).sum();
    atomic::write_json(
        &folder.join(INDEX_FILE),
        &json!({"metadata": {"total_size": total}, "weight_map": weight_map}),
    )?;
    // Readers prefer a single file to an index, so one from an earlier save would hide these shards.
    if single.exists() { fs::remove_file(&single).map_err(Error::io("remove", &single)) } else { Ok(()) }
}

fn header(tensors: &[TensorSpec]) -> Vec<u8> {
    let mut header = Object::from_iter([("__metadata__".into(), json!({"format": "pt"}))]);
    let mut end = 0;
    for tensor in tensors {
        let offsets = [end, end + tensor.bytes()];
        let entry =
            json!({"dtype": super::stored_names(tensor.dtype).0, "shape": tensor.shape, "data_offsets": offsets});
        header.insert(tensor.name.clone(), entry);
        end = offsets[1];
    }
    let mut bytes = json!(header).to_string().into_bytes();
    bytes.resize(bytes.len().next_multiple_of(8), b' ');
    bytes
}

fn refuse_repeated_names(path: &Path, tensors: &[TensorSpec]) -> Result<()> {
    let mut seen = HashSet::new();
    match tensors.iter().find(|tensor| !seen.insert(&tensor.name)) {
        Some(tensor) => Err(Error::tensor(path, &tensor.name, "is listed twice")),
        None => Ok(()),
    }
}
