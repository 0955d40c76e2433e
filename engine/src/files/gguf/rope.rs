//! The tensors that hold what each of RoPE's frequencies is divided by.

use std::collections::BTreeMap;

use super::reader::floats;
use crate::architecture::{
    AttentionShape, LONG_ROPE_DIVISORS, LongRope, Mixer, ModelConfig, ROPE_DIVISORS, SHORT_ROPE_DIVISORS,
};
use crate::formats::weights::{Entry, Shard};

/// Moves them from `stored` into the RoPE of each layer without a window, or of every layer if all have one. Only LongRoPE
/// needs `original_positions`. An error has the tensor's name, and what is wrong with it.
pub(super) fn take_divisors(
    config: &mut ModelConfig,
    stored: &mut BTreeMap<String, Entry>,
    parts: &[Shard],
    original_positions: Result<usize, String>,
) -> Result<(), (&'static str, String)> {
    let is_long = [SHORT_ROPE_DIVISORS, LONG_ROPE_DIVISORS].iter().any(|&name| stored.contains_key(name));
    let names: &[_] = if is_long { &[SHORT_ROPE_DIVISORS, LONG_ROPE_DIVISORS] } else { &[ROPE_DIVISORS] };
    let all_slide = config.attentions().all(|shape| shape.window.is_some());
    for &name in names {
        let entry = match stored.remove(name) {
            Some(entry) => entry,
            None if is_long => return Err((name, "is missing; download the file again".into())),
            None => continue,
        };
        for mixer in &mut config.mixers {
            let Mixer::Attention(AttentionShape { rope, window, .. }) = mixer else { continue };
            if window.is_some() && !all_slide {
                continue;
            }
            let divisors = read(&entry, &parts[entry.shard], rope.width / 2).map_err(|problem| (name, problem))?;
            if name == LONG_ROPE_DIVISORS {
                let original_positions = original_positions.clone().map_err(|problem| (name, problem))?;
                rope.long = divisors.map(|divisors| LongRope { original_positions, divisors });
            } else {
                rope.divisors = divisors;
            }
        }
    }
    Ok(())
}

/// A header without its data gives none.
fn read(entry: &Entry, part: &Shard, pairs: usize) -> Result<Option<Vec<f32>>, String> {
    if entry.storage.dtype().is_none() || entry.shape != [pairs] {
        return Err(format!("must be {pairs} floats, one for each pair of a head"));
    }
    let divisors = floats(entry, part);
    match divisors.iter().flatten().find(|&&divisor| !(divisor.is_normal() && divisor > 0.0)) {
        Some(divisor) => Err(format!("holds {divisor}, but must hold positive numbers; download the file again")),
        None => Ok(divisors),
    }
}
