//! The ops that move tokens into and out of a cache.

use super::{BLOCK, KvCache, MAX_TOKENS, PAGE_TOKENS, PIECE, check_heads, check_indices, cpu, heads_view};
use crate::checker::{Checker, ensure};
use crate::params::kv_cache::CacheTransferParams;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{Result, Tensor};

/// The kernels count a head's pieces, over all tokens, in 32 bits.
const MAX_TOKENS_AT_ONCE: usize = 1 << 24;

pub struct Write<'a> {
    pub cache: &'a KvCache,
    pub keys: &'a Tensor,
    pub values: &'a Tensor,
    pub slots: &'a Tensor,
}

pub struct Read<'a> {
    pub cache: &'a KvCache,
    pub pages: &'a Tensor,
    pub first_token: usize,
    pub keys: &'a Tensor,
    pub values: &'a Tensor,
}

/// Returns the number of tokens.
fn check_tokens(check: Checker, cache: &KvCache, keys: &Tensor, values: &Tensor) -> Result<usize> {
    let [tokens, _, _] = check.rank("keys", keys)?;
    check_heads(check, "keys", keys, [tokens, cache.heads, cache.head])?;
    check_heads(check, "values", values, [tokens, cache.heads, cache.head])?;
    check.at_most("the number of tokens", tokens, MAX_TOKENS_AT_ONCE)?;
    Ok(tokens)
}

fn params(cache: &KvCache, tensors: [&Tensor; 2], places: &Tensor, first_token: usize) -> CacheTransferParams {
    CacheTransferParams {
        cache: cache.view(),
        tensors: tensors.map(heads_view),
        places: places.pointer(),
        first_token: first_token as u32,
        tokens: tensors[0].shape()[0] as u32,
    }
}

impl Op for Write<'_> {
    const NAME: &'static str = "kv_cache_write";

    fn operands(&self) -> Operands<'_> {
        let inputs = Operands::default().reads("keys", self.keys).reads("values", self.values);
        self.cache.tensors().fold(inputs.reads("slots", self.slots), |all, tensor| all.writes("the cache", tensor))
    }

    fn check(&self, check: Checker) -> Result<()> {
        check_indices(check, "slots", self.slots, check_tokens(check, self.cache, self.keys, self.values)?)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let kernel = plan.kernel(Self::NAME)?;
        let blocks = (self.slots.len() * self.cache.head.div_ceil(BLOCK)).div_ceil(kernel.threads);
        plan.moves_bytes(self.keys.bytes() * 2 + self.cache.bytes_of_tokens(self.keys.shape()[0]));
        plan.launch(kernel, [blocks, self.cache.heads, 2], params(self.cache, [self.keys, self.values], self.slots, 0))
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let (cache, slots) = (self.cache, host.elements(self.slots));
        let write = |plane, tensor| cpu::write(host, cache, plane, tensor, &slots);
        let (keys, values) = rayon::join(|| write(&cache.keys, self.keys), || write(&cache.values, self.values));
        keys.and(values)
    }
}

impl Op for Read<'_> {
    const NAME: &'static str = "kv_cache_read";

    fn operands(&self) -> Operands<'_> {
        self.cache.as_input().reads("page_table", self.pages).writes("keys", self.keys).writes("values", self.values)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let (tokens, first) = (check_tokens(check, self.cache, self.keys, self.values)?, self.first_token);
        let [pages] = check.rank("page_table", self.pages)?;
        check_indices(check, "page_table", self.pages, pages)?;
        check.at_most("the first token", first, MAX_TOKENS)?;
        ensure!(
            check,
            (first + tokens).div_ceil(PAGE_TOKENS) <= pages,
            "{tokens} tokens from {first} pass the end of {pages} pages of {PAGE_TOKENS}"
        );
        Ok(())
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let kernel = plan.kernel(Self::NAME)?;
        let blocks = (self.keys.shape()[0] * self.cache.head / PIECE).div_ceil(kernel.threads);
        let params = params(self.cache, [self.keys, self.values], self.pages, self.first_token);
        plan.moves_bytes(self.keys.bytes() * 2 + self.cache.bytes_of_tokens(self.keys.shape()[0]));
        plan.launch(kernel, [blocks, self.cache.heads, 2], params)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let (cache, pages) = (self.cache, host.elements(self.pages));
        cpu::read(host, cache, &cache.keys, &pages, self.first_token, self.keys);
        cpu::read(host, cache, &cache.values, &pages, self.first_token, self.values);
        Ok(())
    }
}
