//! The cache on the CPU, where every tile is `[token][head]`, and is dequantised whole.

use std::ops::Range;
use std::slice;

use half::f16;
use rayon::prelude::*;

use super::{BLOCK, CacheType, KvCache, PAGE_TOKENS, Plane};
use crate::runtime::Host;
use crate::runtime::host::vectorised;
use crate::{Result, Tensor};

/// Reads runs of one sequence's keys or values.
pub(in crate::ops) struct Reader<'a> {
    host: &'a Host<'a>,
    cache: &'a KvCache,
    pages: &'a [u32],
    tile: Vec<f32>,
    scales: Vec<f32>,
}

impl<'a> Reader<'a> {
    pub fn new(host: &'a Host<'a>, cache: &'a KvCache, pages: &'a [u32]) -> Self {
        let elements = PAGE_TOKENS * cache.head;
        Self { host, cache, pages, tile: vec![0.0; elements], scales: vec![0.0; elements / BLOCK] }
    }

    /// One head of tokens that lie in one page, as `[token][head]`.
    pub fn read<'r>(&'r mut self, plane: &'r Plane, head: usize, tokens: Range<usize>) -> &'r [f32] {
        let page = (self.pages[tokens.start / PAGE_TOKENS] as usize).min(self.cache.pages() - 1);
        let (data, tile) = (self.host.rows(&plane.data), page * self.cache.heads + head);
        let first = tokens.start % PAGE_TOKENS * self.cache.head;
        let wanted = first..first + tokens.len() * self.cache.head;
        // SAFETY: nothing writes the cache during an op that reads it.
        if let Some(values) = unsafe { data.view(tile) } {
            return &values[wanted];
        }
        if let Some(scales) = &plane.scales {
            self.host.rows(scales).read(tile, &mut self.scales);
            // SAFETY: the row lies within the cache, which nothing writes during an op that reads it.
            let quants = unsafe { slice::from_raw_parts(data.start::<u8>(tile), data.width) };
            vectorised(
                #[inline(always)]
                || dequantise(plane.format, quants, &self.scales, &mut self.tile),
            );
        } else {
            data.read(tile, &mut self.tile);
        }
        &self.tile[wanted]
    }
}

/// Cuts a range of tokens at every multiple of `length`.
pub fn runs(tokens: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    (tokens.start / length..tokens.end.div_ceil(length))
        .map(move |index| tokens.start.max(index * length)..tokens.end.min((index + 1) * length))
        .filter(|run| !run.is_empty())
}

pub(super) fn read(host: &Host, cache: &KvCache, plane: &Plane, pages: &[u32], first_token: usize, out: &Tensor) {
    let rows = host.rows(out);
    let runs: Vec<_> = runs(first_token..first_token + out.shape()[0], PAGE_TOKENS).collect();
    let read_run = |reader: &mut Reader, run: Range<usize>| {
        for head in 0..cache.heads {
            for (token, values) in run.clone().zip(reader.read(plane, head, run.clone()).chunks(cache.head)) {
                // SAFETY: each token goes to one task.
                unsafe { rows.write((token - first_token) * cache.heads + head, values) };
            }
        }
    };
    runs.into_par_iter().for_each_init(|| Reader::new(host, cache, pages), read_run);
}

/// One thread writes a whole plane, since two tokens may name one slot.
pub(super) fn write(host: &Host, cache: &KvCache, plane: &Plane, from: &Tensor, slots: &[u32]) -> Result<()> {
    let by_token = |tiles: &Tensor| tiles.unflatten(1, tiles.shape()[1] / PAGE_TOKENS);
    let (data, scales) = (by_token(&plane.data)?, plane.scales.as_ref().map(by_token).transpose()?);
    let (from, data, scales) = (host.rows(from), host.rows(&data), scales.as_ref().map(|scales| host.rows(scales)));
    let mut values = vec![0.0; cache.head];
    for (token, slot) in slots.iter().map(|&slot| slot as usize).enumerate().filter(|&(_, slot)| slot < cache.slots) {
        for head in 0..cache.heads {
            from.read(token * cache.heads + head, &mut values);
            let row = (slot / PAGE_TOKENS * cache.heads + head) * PAGE_TOKENS + slot % PAGE_TOKENS;
            // SAFETY: the rows lie within the plane, which this thread has to itself.
            unsafe {
                let Some(scales) = scales else {
                    data.write(row, &values);
                    continue;
                };
                let quants = slice::from_raw_parts_mut(data.start(row), data.width);
                let scales = slice::from_raw_parts_mut(scales.start(row), scales.width);
                vectorised(
                    #[inline(always)]
                    || quantise(plane.format, &values, quants, scales),
                );
            }
        }
    }
    Ok(())
}

#[inline(always)]
fn quantise(format: CacheType, values: &[f32], quants: &mut [u8], scales: &mut [f16]) {
    let blocks = values.as_chunks::<BLOCK>().0.iter().zip(quants.chunks_mut(BLOCK * format.bits() / 8));
    for ((values, quants), stored_scale) in blocks.zip(scales) {
        let extreme = values.iter().fold(0f32, |most, &value| if value.abs() > most.abs() { value } else { most });
        let scale = if format == CacheType::Q8_0 { extreme.abs() / 127.0 } else { extreme / -8.0 };
        let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
        *stored_scale = f16::from_f32(scale);
        if format == CacheType::Q8_0 {
            quants.iter_mut().zip(values).for_each(|(quant, value)| *quant = (value * inverse).round() as i8 as u8);
        } else {
            let nibble = |index: usize| ((values[index] * inverse + 8.5) as u8).min(15);
            quants.iter_mut().enumerate().for_each(|(at, pair)| *pair = nibble(at) | nibble(at + BLOCK / 2) << 4);
        }
    }
}

#[inline(always)]
fn dequantise(format: CacheType, quants: &[u8], scales: &[f32], values: &mut [f32]) {
    let blocks = values.as_chunks_mut::<BLOCK>().0.iter_mut().zip(scales);
    if format == CacheType::Q8_0 {
        for ((values, scale), quants) in blocks.zip(quants.as_chunks::<BLOCK>().0) {
            for at in 0..BLOCK {
                values[at] = f32::from(quants[at] as i8) * scale;
            }
        }
    } else {
        for ((values, scale), pairs) in blocks.zip(quants.as_chunks::<{ BLOCK / 2 }>().0) {
            for at in 0..BLOCK / 2 {
                values[at] = (f32::from(pairs[at] & 15) - 8.0) * scale;
                values[at + BLOCK / 2] = (f32::from(pairs[at] >> 4) - 8.0) * scale;
            }
        }
    }
}
