//! Tensors that llama.cpp's converter stores as one, the rows of each after those of the one before.

use std::collections::BTreeMap;

use crate::architecture::{ModelConfig, WeightId};
use crate::formats::weights::Entry;

/// Replaces each of them in `stored` with its parts. An error has the tensor's name, and what is wrong with it.
pub(super) fn split(config: &ModelConfig, stored: &mut BTreeMap<String, Entry>) -> Result<(), (String, String)> {
    let mut fused = BTreeMap::<String, Vec<WeightId>>::new();
    let unused = config.unused_weights().into_iter().filter(|id| !id.is_bias);
    for (id, whole) in config.weights().into_iter().chain(unused).filter_map(|id| Some((id, id.fused_gguf_name()?))) {
        fused.entry(whole).or_default().push(id);
    }
    for (whole, parts) in fused {
        let parts = Vec::from_iter(parts.into_iter().map(|id| (config.family.gguf_name(id), config.shape(id)[0])));
        if parts.iter().any(|(name, _)| stored.contains_key(name)) {
            continue;
        }
        let Some(entry) = stored.remove(&whole) else { continue };
        let total: usize = parts.iter().map(|(_, rows)| rows).sum();
        if entry.shape.first() != Some(&total) || !entry.bytes.len().is_multiple_of(total) {
            return Err((whole, format!("has the shape {:?}, but the metadata implies {total} rows", entry.shape)));
        }
        let (row_bytes, mut start) = (entry.bytes.len() / total, entry.bytes.start);
        for (name, rows) in parts {
            let (shape, bytes) = ([&[rows], &entry.shape[1..]].concat(), start..start + rows * row_bytes);
            start = bytes.end;
            stored.insert(name, Entry { shape, bytes, ..entry.clone() });
        }
    }
    Ok(())
}
