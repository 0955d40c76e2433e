//! The problems of a model that is served: products with quantised weights, and attention over the cache.
//!
//! A model reads each matrix and each layer's cache once a token. So the timed runs cycle through enough copies to
//! overflow the GPU's own cache.

use super::workload::{Inputs, product};
use super::{Job, Work, Workload, has_true_clock};
use crate::ops::decode_attention::DecodeAttention;
use crate::ops::kv_cache::{CacheType, KvCache, PAGE_TOKENS};
use crate::ops::quant::QuantMatmul;
use crate::ops::quant::{QuantMatrix, QuantType};
use crate::random::Random;
use crate::verify::kv_cache::cases::Setup;
use crate::verify::quant::cases::{product_case, random_blocks};
use crate::verify::{self, Case};
use crate::{DType, Device, Result, Tensor};

const MOST_COPIES: usize = 256;

/// A product of `[m, k]` floats and quantised weights.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the names say it")]
pub struct QuantShape {
    pub quant_type: QuantType,
    pub dtype: DType,
    /// Whether the weights are `[k, n]`, as in the backward pass, and not `[n, k]`.
    pub transposed: bool,
    /// m, n and k.
    pub sizes: [usize; 3],
}

/// The last tokens of one sequence, which attend to its cache.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the names say it")]
pub struct DecodeShape {
    pub dtype: DType,
    pub cache_type: CacheType,
    /// The number of query heads, and of key heads.
    pub heads: [usize; 2],
    pub head_dim: usize,
    pub queries: usize,
    pub keys: usize,
}

/// `first`, and enough further copies to overflow the GPU's cache.
fn copies<T>(device: &Device, first: T, bytes: usize, make: impl Fn() -> Result<T>) -> Result<Vec<T>> {
    let count = if has_true_clock(device) { Workload::UNCACHED_BYTES.div_ceil(bytes).min(MOST_COPIES) } else { 1 };
    [Ok(first)].into_iter().chain((1..count).map(|_| make())).collect()
}

impl QuantShape {
    /// `work` counts a run from its operations and its bytes.
    pub(super) fn prepare(self, mut inputs: Inputs, work: impl Fn(f64, f64) -> Work) -> Result<Job> {
        const DISTINCT_ROWS: usize = 256;
        let (Self { quant_type, dtype, transposed, sizes: [m, n, k] }, device) = (self, inputs.device);
        let (rows, columns) = if transposed { (k, n) } else { (n, k) };
        let new = || QuantMatrix::empty(device, quant_type, rows, columns);
        let first = new()?;
        let bytes = first.bytes();
        let matrices = copies(device, first, bytes, new)?;
        if !device.is_dry() {
            let blocks = random_blocks(quant_type, DISTINCT_ROWS * columns, &mut Random::new(0));
            for first in (0..rows).step_by(DISTINCT_ROWS) {
                matrices[0]
                    .write_rows(first, &blocks[..blocks.len() / DISTINCT_ROWS * DISTINCT_ROWS.min(rows - first)])?;
            }
            matrices[1..].iter().try_for_each(|copy| copy.copy_from(&matrices[0]))?;
        }
        let (input, out) = (inputs.draw(dtype, &[m, k])?, Tensor::empty(device, dtype, &[m, n])?);
        let work = work(product(&[2, m, n, k]), (bytes + input.bytes() + out.bytes()) as f64);
        let mut turns = matrices.into_iter().cycle();
        Ok(Job::new(device, work, move || {
            let matrix = turns.next().expect("there is a matrix");
            if transposed {
                QuantMatmul::input_gradient(&input, &matrix).run(&out)
            } else {
                QuantMatmul::new(&input, &matrix).run(&out)
            }
        }))
    }

    /// With about these sizes: a row of weights stays whole blocks.
    pub(super) fn case(self, mut sizes: [usize; 3], variant: &'static str) -> Case {
        let columns = &mut sizes[if self.transposed { 1 } else { 2 }];
        *columns = columns.next_multiple_of(self.quant_type.block_elements());
        product_case(self.quant_type, self.dtype, self.transposed, sizes, variant)
    }
}

impl DecodeShape {
    pub(super) fn prepare(self, mut inputs: Inputs) -> Result<Job> {
        let (Self { dtype, cache_type, heads: [heads, kv_heads], head_dim, queries: tokens, keys }, device) =
            (self, inputs.device);
        let upload = |values: &[u32]| Tensor::from_slice(device, &[values.len()], values);
        let (values, slots) =
            (inputs.draw(dtype, &[2, keys, kv_heads, head_dim])?, upload(&Vec::from_iter(0..keys as u32))?);
        let new = || {
            let cache = KvCache::new(device, keys, kv_heads, head_dim, cache_type, cache_type)?;
            cache.write(&values.select(0, 0)?, &values.select(0, 1)?, &slots).map(|()| cache)
        };
        let first = new()?;
        let bytes = first.bytes();
        let (caches, pages) = (copies(device, first, bytes, new)?, keys.div_ceil(PAGE_TOKENS));
        let page_tables = slots.narrow(0, 0, pages)?.reshape(&[1, pages])?;
        let (query_starts, lengths) = (upload(&[0, tokens as u32])?, upload(&[keys as u32])?);
        let queries = inputs.draw(dtype, &[tokens, heads, head_dim])?;
        let (out, mut turns) = (Tensor::empty(device, dtype, queries.shape())?, (0..caches.len()).cycle());
        let work = Work::Arithmetic { flops: product(&[4, queries.len(), keys]), bytes: bytes as f64 };
        Ok(Job::new(device, work, move || {
            let cache = &caches[turns.next().expect("there is a cache")];
            let attention = DecodeAttention::new(&queries, cache, &page_tables, &lengths)
                .query_starts(&query_starts, tokens)
                .max_length(keys);
            attention.run(&out)
        }))
    }

    pub(super) fn case(self, variant: &'static str) -> Case {
        let Self { dtype, cache_type, heads: [heads, kv_heads], head_dim, queries, keys } = self;
        let setup = Setup::new(kv_heads.min(2), head_dim, [cache_type; 2], dtype, 0);
        verify::decode_attention::cases::Problem::plain(setup, heads / kv_heads, &[(keys, queries)]).case(&[variant])
    }
}
