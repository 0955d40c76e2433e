//! What a checkpoint knows its rows, its base model and its own files by. They are stored, so none may ever change.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;

use crate::architecture::{AttentionShape, ModelConfig, RopeScaling};
use crate::data::Example;
use crate::formats::Weights;
use crate::{Error, Result};

/// How much of each end of a tensor tells one model from another.
const SAMPLE_BYTES: usize = 4096;

/// Of the tokens and their labels.
pub fn of_rows(rows: &[Example]) -> String {
    let words = rows.iter().flat_map(|row| {
        let tokens =
            row.tokens.iter().zip(&row.labelled).map(|(&token, &label)| u64::from(token) << 1 | u64::from(label));
        tokens.chain([u64::MAX])
    });
    // FNV-1a, a word at a time.
    format!("{:016x}", words.fold(0xcbf2_9ce4_8422_2325, |hash, word| (hash ^ word).wrapping_mul(0x100_0000_01b3)))
}

/// Of the settings that no shape shows, and of both ends of each tensor. It does not depend on the model's place or shards.
pub fn of_model(config: &ModelConfig, weights: &Weights) -> Result<String> {
    let mut hasher = crc32fast::Hasher::new();
    // Few digits, since systems differ in the last bit of a power.
    if let Some(first) = config.attentions().next() {
        let slowest_rotation = first.rope.frequencies().last().copied().unwrap_or_default();
        hasher.update(format!("{} {:.3e} {slowest_rotation:.3e}", first.heads, config.norm_eps).as_bytes());
    }
    for (index, shape) in config.attentions().enumerate() {
        for (name, value) in position_settings(shape) {
            hasher.update(format!("{index} {name} {value}").as_bytes());
        }
    }
    for (name, shape) in BTreeMap::from_iter(config.tensors()) {
        let tensor = weights.stored(&name, &shape)?;
        let (bytes, sample) = (tensor.bytes(), SAMPLE_BYTES.min(tensor.bytes().len()));
        hasher.update(&bytes[..sample]);
        hasher.update(&bytes[bytes.len() - sample..]);
    }
    Ok(format!("{:08x}", hasher.finalize()))
}

/// How a layer treats positions, beyond its slowest rotation. A model that the first release could train has none of these.
fn position_settings(shape: &AttentionShape) -> Vec<(&'static str, String)> {
    let AttentionShape { rope, window, query_scale, value_norm, .. } = shape;
    // That release trained Gemma 4, the one family with a norm on its values, and left its window out.
    let mut settings = Vec::from_iter(window.filter(|_| !value_norm).map(|window| ("window", window.to_string())));
    settings.extend(query_scale.map(|scale| ("query scale", format!("{:.3e} {}", scale.beta, scale.period))));
    settings.extend((rope.magnitude() != 1.0).then(|| ("magnitude", format!("{:.3e}", rope.magnitude()))));
    if let RopeScaling::Yarn(yarn) = rope.scaling {
        let blend = format!("{} {} {} {}", yarn.original_positions, yarn.beta_fast, yarn.beta_slow, yarn.truncate);
        settings.push(("yarn", blend));
    }
    if let Some(long) = &rope.long {
        settings.push(("original context", long.original_positions.to_string()));
        let divisors = rope.divisors.iter().flatten().chain(&long.divisors);
        settings.extend(divisors.map(|divisor| ("divisor", divisor.to_string())));
    }
    settings
}

/// The CRC-32 of each file of tensors in `folder`, by name.
pub fn of_tensor_files(folder: &Path) -> Result<BTreeMap<String, u32>> {
    let mut checksums = BTreeMap::new();
    for entry in fs::read_dir(folder).map_err(Error::io("list", folder))? {
        let name = entry.map_err(Error::io("list", folder))?.file_name().to_string_lossy().into_owned();
        if name.ends_with(".safetensors") || name.ends_with(".bin") {
            checksums.insert(name.clone(), of_file(&folder.join(name))?);
        }
    }
    Ok(checksums)
}

/// Its CRC-32.
pub fn of_file(path: &Path) -> Result<u32> {
    let failed = Error::io("read", path);
    let mut file = BufReader::with_capacity(1 << 20, File::open(path).map_err(&failed)?);
    let mut hasher = crc32fast::Hasher::new();
    loop {
        let piece = file.fill_buf().map_err(&failed)?;
        if piece.is_empty() {
            return Ok(hasher.finalize());
        }
        hasher.update(piece);
        let length = piece.len();
        file.consume(length);
    }
}
