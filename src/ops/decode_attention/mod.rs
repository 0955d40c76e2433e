//! Attention for a few queries of each sequence, over a paged cache.

mod cpu;
mod plan;

use super::kv_cache::{KvCache, MAX_TOKENS, PAGE_TOKENS, check_heads, check_indices};
use crate::checker::{Checker, ensure};
use crate::dispatch::tunables::DECODE_ATTENTION;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

pub const VARIANTS: &[&str] = DECODE_ATTENTION.variants;

const MAX_HEADS: usize = 1 << 16;
/// Kernels count a sequence's rows, which are its queries times their heads, in 31 bits.
const MAX_QUERIES: usize = 1 << 14;

/// Attention for the newest tokens of several sequences, over what each has in a [`KvCache`].
///
/// - `queries` is `[tokens, heads, size]` of any float type, with stride 1 along a head. There may be more heads than the
///   cache has (grouped-query attention).
/// - `page_tables` is `[sequences, pages]` of u32. Only the pages of tokens that a query sees are looked up.
/// - `lengths` is `[sequences]` of u32: each sequence's tokens in the cache. Those include the queries' own, so
///   write them first.
///
/// A sequence's queries are its last tokens, and each sees those up to its own. The same call gives the same bits, but a
/// sequence may round differently in another batch.
///
/// The tables stay on the device, so no error can name a bad entry, and none leads outside the tensors. A page past the
/// cache counts as its last. A length counts as at least 1, and at most as what its page table holds.
///
/// ```
/// # use lanefuse::{CacheType, DType, DecodeAttention, Device, KvCache, Tensor};
/// let device = Device::open("auto")?;
/// let cache = KvCache::new(&device, 64, 1, 16, CacheType::F16, CacheType::F16)?;
/// let keys = Tensor::zeros(&device, DType::F32, &[2, 1, 16])?;
/// let values = Tensor::from_slice(&device, &[2, 1, 16], [[1f32; 16], [3.; 16]].as_flattened())?;
/// cache.write(&keys, &values, &Tensor::from_slice(&device, &[2], &[0u32, 1])?)?;
///
/// // One sequence with two tokens in page 0, and a query for the second.
/// let page_tables = Tensor::from_slice(&device, &[1, 1], &[0u32])?;
/// let lengths = Tensor::from_slice(&device, &[1], &[2u32])?;
/// let (query, out) = (keys.narrow(0, 1, 1)?, Tensor::empty(&device, DType::F32, &[1, 1, 16])?);
/// DecodeAttention::new(&query, &cache, &page_tables, &lengths).run(&out)?;
/// assert!((out.to_vec::<f32>()?[0] - 2.0).abs() < 1e-5);
/// # Ok::<(), lanefuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct DecodeAttention<'a> {
    queries: &'a Tensor,
    cache: &'a KvCache,
    page_tables: &'a Tensor,
    lengths: &'a Tensor,
    query_starts: Option<&'a Tensor>,
    max_queries: usize,
    max_length: usize,
    scale: f32,
    window: Option<usize>,
    soft_cap: Option<f32>,
    sinks: Option<&'a Tensor>,
}

impl<'a> DecodeAttention<'a> {
    /// Each sequence has one query, at a scale of `1 / sqrt(size)`.
    pub fn new(queries: &'a Tensor, cache: &'a KvCache, page_tables: &'a Tensor, lengths: &'a Tensor) -> Self {
        Self {
            queries,
            cache,
            page_tables,
            lengths,
            query_starts: None,
            max_queries: 1,
            max_length: usize::MAX,
            scale: 1.0 / (cache.head as f32).sqrt(),
            window: None,
            soft_cap: None,
            sinks: None,
        }
    }

    /// Gives each sequence up to `max_queries` queries, as for a short prompt or draft tokens. `starts` is `[sequences + 1]`
    /// of u32: where each sequence's queries start, ascending from 0, and then the number of all queries.
    ///
    /// A start past the end counts as the end. The output is unspecified for the queries of a sequence with more than
    /// `max_queries`, for those of no sequence, and if the starts do not ascend.
    pub fn query_starts(self, starts: &'a Tensor, max_queries: usize) -> Self {
        Self { query_starts: Some(starts), max_queries, ..self }
    }

    /// Bounds the lengths; a greater one counts as `tokens`. The work is shared out for this length, so give it where the
    /// page tables are much wider than the longest sequence needs.
    pub fn max_length(self, tokens: usize) -> Self {
        Self { max_length: tokens, ..self }
    }

    /// What the products of queries and keys are multiplied by.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Lets a query see only `window` tokens, of which its own is the last.
    pub fn window(self, window: impl Into<Option<usize>>) -> Self {
        Self { window: window.into(), ..self }
    }

    /// Turns each scaled product `x` into `cap * tanh(x / cap)`.
    pub fn soft_cap(self, cap: impl Into<Option<f32>>) -> Self {
        Self { soft_cap: cap.into(), ..self }
    }

    /// Adds a learnt score to every softmax of each head, as [`Attention::sinks`](crate::Attention::sinks) does. `sinks` is
    /// contiguous f32 of the shape `[heads]`.
    pub fn sinks(self, sinks: impl Into<Option<&'a Tensor>>) -> Self {
        Self { sinks: sinks.into(), ..self }
    }

    /// Queues the attention. `out` has the queries' shape, and any float type.
    pub fn run(self, out: &Tensor) -> Result<()> {
        out.device().run(&Attend { args: self, out })
    }

    /// One past the last position that a query can have.
    fn length_limit(&self) -> usize {
        self.max_length.min(self.page_tables.shape()[1].saturating_mul(PAGE_TOKENS))
    }

    /// The most tokens that a query sees.
    fn span(&self) -> usize {
        self.length_limit().min(self.window.unwrap_or(usize::MAX))
    }

    fn group(&self) -> usize {
        self.queries.shape()[1] / self.cache.heads
    }
}

struct Attend<'a> {
    args: DecodeAttention<'a>,
    out: &'a Tensor,
}

impl Op for Attend<'_> {
    const NAME: &'static str = DECODE_ATTENTION.op;

    fn operands(&self) -> Operands<'_> {
        let DecodeAttention { queries, cache, page_tables, query_starts, lengths, .. } = self.args;
        let inputs = cache.as_input().reads("queries", queries).reads("page_tables", page_tables);
        let inputs = inputs.reads("query_starts", query_starts).reads("lengths", lengths);
        inputs.reads("sinks", self.args.sinks).writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let DecodeAttention { queries, cache, page_tables, max_length, scale, .. } = self.args;
        let ([tokens, heads, _], kv_heads) = (check.rank("queries", queries)?, cache.heads);
        check_heads(check, "queries", queries, [tokens, heads, cache.head])?;
        check_heads(check, "out", self.out, [tokens, heads, cache.head])?;
        ensure!(
            check,
            heads.is_multiple_of(kv_heads),
            "{heads} query heads cannot share the cache's {kv_heads} evenly"
        );
        check.at_most("the number of heads", heads, MAX_HEADS)?;
        check.at_most("the number of queries", tokens, MAX_TOKENS)?;
        check.at_most("max_queries", self.args.max_queries, MAX_QUERIES)?;
        let [sequences, _] = check.rank("page_tables", page_tables)?;
        match self.args.query_starts {
            Some(starts) => check_indices(check, "query_starts", starts, sequences + 1)?,
            None => ensure!(check, tokens == sequences, "{tokens} queries of {sequences} sequences need query_starts"),
        }
        ensure!(check, queries.is_empty() || self.args.max_queries > 0, "there are queries, but max_queries is 0");
        check_indices(check, "lengths", self.args.lengths, sequences)?;
        check.dtype("page_tables", page_tables, &[DType::U32])?;
        check.dense_rows("page_tables", page_tables)?;
        ensure!(check, queries.is_empty() || !page_tables.is_empty(), "there are queries, but page_tables is empty");
        ensure!(check, queries.is_empty() || max_length > 0, "max_length must count the query's own token, but is 0");
        check.at_most("max_length", self.args.length_limit(), MAX_TOKENS)?;
        ensure!(check, scale.is_finite(), "scale must be finite, but is {scale}");
        ensure!(check, self.args.window != Some(0), "window must count the query's own token, but is 0");
        if let Some(cap) = self.args.soft_cap {
            ensure!(check, cap.is_normal() && cap > 0.0, "soft_cap must be positive and finite, but is {cap}");
        }
        self.args.sinks.map_or(Ok(()), |sinks| check.one_per_row("sinks", sinks, DType::F32, heads))
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        if self.out.is_empty() { Ok(()) } else { plan::plan(&self.args, self.out, plan) }
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        if !self.out.is_empty() {
            cpu::attend(host, &self.args, self.out);
        }
        Ok(())
    }
}
