//! Tensors that llama.cpp's converter stores as one, the rows of each after those of the last.

use std::collections::BTreeMap;

use super::Place;
use crate::formats::ModelConfig;
use crate::formats::weights::Entry;

/// Each with its parts. In a delta net `attn_qkv` is a tensor of its own, and the parts named here do not exist.
const FUSED: [(&str, &[&str]); 3] = [
    ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
    ("attn_qkv_gate", &["attn_qkv", "attn_gate"]),
    ("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]),
];

/// Replaces each of them in `stored` with its parts. An error has the tensor's name, and what is wrong with it.
pub(super) fn split(config: &ModelConfig, stored: &mut BTreeMap<String, Entry>) -> Result<(), (String, String)> {
    let rows = config.tensors().into_iter().map(|(name, shape)| (Place::of(config, &name).gguf_name(), shape[0]));
    let rows = BTreeMap::from_iter(rows);
    for layer in 0..config.layers() {
        for ((whole, parts), ending) in FUSED.into_iter().flat_map(|fused| [(fused, "weight"), (fused, "bias")]) {
            let name = |module: &str| format!("blk.{layer}.{module}.{ending}");
            let is_absent = |part: &&str| !stored.contains_key(&name(part));
            let Some(counts) = parts.iter().map(|part| rows.get(&name(part)).copied()).collect::<Option<Vec<_>>>()
            else {
                continue;
            };
            if !parts.iter().all(is_absent) {
                continue;
            }
            let Some(entry) = stored.remove(&name(whole)) else { continue };
            let total: usize = counts.iter().sum();
            if entry.shape.first() != Some(&total) || !entry.bytes.len().is_multiple_of(total) {
                let problem = format!("has the shape {:?}, but the metadata implies {total} rows", entry.shape);
                return Err((name(whole), problem));
            }
            let (row_bytes, mut start) = (entry.bytes.len() / total, entry.bytes.start);
            for (part, count) in parts.iter().zip(counts) {
                let (shape, bytes) = ([&[count], &entry.shape[1..]].concat(), start..start + count * row_bytes);
                start = bytes.end;
                stored.insert(name(part), Entry { shape, bytes, ..entry.clone() });
            }
        }
    }
    Ok(())
}
