//! Attention for tokens that go on from a cache.

use std::ops::Range;

use lanefuse::internal::Rotation;
use lanefuse::{Attention, DecodeAttention, Device, PAGE_TOKENS, Tensor};

use super::{Cache, Run, Store};
use crate::Result;
use crate::architecture::AttentionShape;
use crate::model::pass::{Indices, Pass};
use crate::model::tensors::empty_like;

/// The most new tokens for which attention reads the paged cache in place. More use flash attention on a contiguous copy.
/// On a GPU the tokens share each read. On the CPU they do not, so its limit is one token and 16 draft tokens.
const MAX_DECODED: usize = 64;
const MAX_DECODED_ON_CPU: usize = 17;

/// Where one pass's tokens go in the cache, and what they see. Its tables are ranges of the pass's indices.
pub struct AttentionMetadata<'a> {
    cache: &'a Cache,
    paged: PageMapping,
    sliding: Option<PageMapping>,
    /// Of each sequence, with its new tokens.
    lengths: Range<usize>,
    batches: Vec<Batch>,
}

/// What attention needs to know of a layer.
pub struct AttentionLayer<'a> {
    pub index: usize,
    pub shape: &'a AttentionShape,
    pub rotation: Rotation<'a>,
    pub sinks: Option<&'a Tensor>,
}

struct PageMapping {
    page_tables: Range<usize>,
    /// Of the new tokens.
    slots: Range<usize>,
}

/// The runs that one launch attends for: a long one, or short ones side by side.
struct Batch {
    runs: Range<usize>,
    tokens: Range<usize>,
    /// Of the longest sequence, with its new tokens.
    length: usize,
    /// Where each short run starts among `tokens`, and the most tokens that one has.
    short: Option<(Range<usize>, usize)>,
}

impl PageMapping {
    /// `page` gives a run's pages by their number in its sequence.
    fn new(runs: &[Run], indices: &mut Indices, page: impl Fn(&Run, usize) -> u32) -> Self {
        let pages = |run: &Run| run.positions().end.div_ceil(PAGE_TOKENS);
        let (width, page) = (runs.iter().map(pages).max().unwrap_or(0), &page);
        let table = |run| (0..width).map(move |number| if number < pages(run) { page(run, number) } else { 0 });
        let slot = |run: &Run, at: usize| page(run, at / PAGE_TOKENS) * PAGE_TOKENS as u32 + (at % PAGE_TOKENS) as u32;
        Self {
            page_tables: indices.add(runs.iter().flat_map(table)),
            slots: indices.add(runs.iter().flat_map(|run| run.positions().map(move |at| slot(run, at)))),
        }
    }
}

impl Cache {
    /// For the layers on `device`.
    pub(in crate::model) fn attention_metadata(
        &self,
        device: &Device,
        runs: &[Run],
        indices: &mut Indices,
    ) -> AttentionMetadata<'_> {
        let most = if device.target().is_some() { MAX_DECODED } else { MAX_DECODED_ON_CPU };
        let is_short = |run: &Run| run.tokens.len() <= most;
        let (mut batches, mut first_run, mut first_token) = (Vec::new(), 0, 0);
        for own in runs.chunk_by(|a, b| is_short(a) && is_short(b)) {
            let (counts, mut starts) = (own.iter().map(|run| run.tokens.len()), vec![0]);
            counts.clone().for_each(|count| starts.push(starts[starts.len() - 1] + count as u32));
            let (runs, tokens) =
                (first_run..first_run + own.len(), first_token..first_token + starts[own.len()] as usize);
            (first_run, first_token) = (runs.end, tokens.end);
            let short = is_short(&own[0]).then(|| (indices.add(starts), counts.max().unwrap_or(0)));
            batches.push(Batch {
                runs,
                tokens,
                length: own.iter().map(|run| run.positions().end).max().unwrap_or(0),
                short,
            });
        }
        AttentionMetadata {
            cache: self,
            paged: PageMapping::new(runs, indices, |run, number| run.pages[number]),
            sliding: self.ring.map(|ring| {
                PageMapping::new(runs, indices, |run, number| (run.slot * ring.pages + number % ring.pages) as u32)
            }),
            lengths: indices.add(runs.iter().map(|run| run.positions().end as u32)),
            batches,
        }
    }
}

impl AttentionMetadata<'_> {
    pub fn states(&self, layer: usize) -> Option<(&Tensor, &Tensor)> {
        match &self.cache.layers[layer] {
            Store::Recurrent { history, memory } => Some((history, memory)),
            _ => None,
        }
    }

    /// `inputs` are the queries, keys and values before RoPE. The queries are rotated in place. A layer that shares another's
    /// keys and values has none here, and finds this pass's in that layer's cache already.
    pub fn attend(
        &self,
        AttentionLayer { index, shape, rotation, sinks }: AttentionLayer,
        inputs @ [queries, ..]: [&Tensor; 3],
        pass: &Pass,
        out: &Tensor,
    ) -> Result<()> {
        let (cache, mapping) = match (&self.cache.layers[shape.kv_source.unwrap_or(index)], &self.sliding) {
            (Store::Paged(cache), _) => (cache, &self.paged),
            (Store::Sliding(cache), Some(mapping)) => (cache, mapping),
            _ => unreachable!("the cache was made for this model"),
        };
        let AttentionShape { kv_heads, head_dim, scale, window, .. } = *shape;
        match shape.kv_source {
            Some(_) => rotation.rope.forward(queries, queries)?,
            None => cache.write_rotated(rotation, inputs, &pass.indices(&mapping.slots)?, queries)?,
        }
        let (lengths, page_tables) = (pass.indices(&self.lengths)?, pass.indices(&mapping.page_tables)?);
        let page_tables = page_tables.reshape(&[lengths.len(), page_tables.len() / lengths.len().max(1)])?;
        for Batch { runs, tokens, length, short } in &self.batches {
            let part = |tensor: &Tensor, range: &Range<usize>| tensor.narrow(0, range.start, range.len());
            let (queries, out) = (&part(queries, tokens)?, &part(out, tokens)?);
            if let Some((starts, most_queries)) = short {
                let (page_tables, lengths) = (part(&page_tables, runs)?, part(&lengths, runs)?);
                DecodeAttention::new(queries, cache, &page_tables, &lengths)
                    .query_starts(&pass.indices(starts)?, *most_queries)
                    .max_length(*length)
                    .scale(scale)
                    .window(window)
                    .sinks(sinks)
                    .run(out)?;
            } else {
                let seen = window.map_or(*length, |window| (window - 1 + tokens.len()).min(*length));
                let buffer = || empty_like(queries, &[seen, kv_heads, head_dim]);
                let (keys, values) = (buffer()?, buffer()?);
                cache.read(&page_tables.select(0, runs.start)?, length - seen, &keys, &values)?;
                Attention::new(queries, &keys, &values)
                    .causal(true)
                    .scale(scale)
                    .window(window)
                    .sinks(sinks)
                    .run(out)?;
            }
        }
        Ok(())
    }
}
