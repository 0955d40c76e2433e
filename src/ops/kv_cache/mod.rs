//! One layer's keys and values, in pages. `hip/kv_cache.h` has the layout on a GPU.

pub mod cpu;
mod format;
mod rotated;
mod transfer;

pub use format::CacheType;
pub use rotated::Rotation;

use crate::checker::{Checker, ensure};
use crate::params::kv_cache::{self as params, CachePlane, CacheView, FloatHeads};
use crate::runtime::Operands;
use crate::{DType, Device, Result, Tensor};

/// The tokens in a page of a [`KvCache`]. Use it by name, since another release may have another number.
pub const PAGE_TOKENS: usize = params::PAGE_TOKENS as usize;
/// The elements that share a scale in the quantised types.
pub(crate) const BLOCK: usize = params::QUANT_BLOCK as usize;
/// The elements that kernels move at a time.
const PIECE: usize = params::PIECE_SIZE as usize;
/// Kernels count tokens and slots in 31 bits, and the sum of two such counts must fit too.
pub const MAX_TOKENS: usize = 1 << 29;
const MAX_HEADS: usize = 4096;

/// One layer's keys and values in pages, for [`DecodeAttention`](crate::DecodeAttention).
///
/// The caller decides which pages belong to which sequence, and lists each sequence's in a *page table*. Token `i` then lies
/// in the *slot* `table[i / PAGE_TOKENS] * PAGE_TOKENS + i % PAGE_TOKENS`. Sequences with a common prefix may share its pages.
///
/// ```
/// # use lanefuse::{CacheType, Device, KvCache, PAGE_TOKENS, Tensor};
/// let device = Device::open("auto")?;
/// let cache = KvCache::new(&device, 4 * PAGE_TOKENS, 1, 16, CacheType::F16, CacheType::F16)?;
/// let filled = |value: f32| Tensor::from_slice(&device, &[1, 1, 16], &[value; 16]);
///
/// // The first token of a sequence that has page 3.
/// let slots = Tensor::from_slice(&device, &[1], &[3 * PAGE_TOKENS as u32])?;
/// cache.write(&filled(1.)?, &filled(2.)?, &slots)?;
///
/// let (page_table, keys, values) = (Tensor::from_slice(&device, &[1], &[3u32])?, filled(0.)?, filled(0.)?);
/// cache.read(&page_table, 0, &keys, &values)?;
/// assert_eq!(values.to_vec::<f32>()?, [2.; 16]);
/// # Ok::<(), lanefuse::Error>(())
/// ```
#[derive(Debug)]
pub struct KvCache {
    pub(super) keys: Plane,
    pub(super) values: Plane,
    pub(super) heads: usize,
    pub(super) head: usize,
    slots: usize,
}

/// The keys or the values. Each tensor has a row for each tile, which is one head of one page.
#[derive(Debug)]
pub(super) struct Plane {
    format: CacheType,
    data: Tensor,
    scales: Option<Tensor>,
}

impl KvCache {
    /// A cache for `tokens` tokens of all sequences together, rounded up to whole pages. Its contents are unspecified until
    /// they are written. `head_size` is a multiple of 16 up to 512, and of 32 with a quantised type.
    pub fn new(
        device: &Device,
        tokens: usize,
        kv_heads: usize,
        head_size: usize,
        key_type: CacheType,
        value_type: CacheType,
    ) -> Result<Self> {
        let (check, head) = (Checker("kv_cache"), head_size);
        ensure!(check, tokens > 0 && kv_heads > 0, "it needs a token and a head, but has {tokens} and {kv_heads}");
        ensure!(check, head > 0 && head.is_multiple_of(16), "the head size must be a multiple of 16, but is {head}");
        check.at_most("the head size", head, params::MAX_HEAD as usize)?;
        check.at_most("the number of tokens", tokens, MAX_TOKENS)?;
        check.at_most("the number of heads", kv_heads, MAX_HEADS)?;
        for format in [key_type, value_type] {
            ensure!(
                check,
                format.float().is_some() || head.is_multiple_of(BLOCK),
                "a {format} cache needs a head size that is a multiple of {BLOCK}, but it is {head}; use f16"
            );
        }
        let slots = tokens.next_multiple_of(PAGE_TOKENS);
        let tiles = slots / PAGE_TOKENS * kv_heads;
        let plane = |format: CacheType| -> Result<Plane> {
            let tensor = |dtype, per_token: usize| Tensor::empty(device, dtype, &[tiles, PAGE_TOKENS * per_token]);
            let (data, scales) = match format.float() {
                Some(dtype) => (tensor(dtype, head)?, None),
                None => (tensor(DType::U8, head * format.bits() / 8)?, Some(tensor(DType::F16, head / BLOCK)?)),
            };
            Ok(Plane { format, data, scales })
        };
        Ok(Self { keys: plane(key_type)?, values: plane(value_type)?, heads: kv_heads, head, slots })
    }

    /// The number of pages.
    pub fn pages(&self) -> usize {
        self.slots / PAGE_TOKENS
    }

    /// The memory that the cache takes.
    pub fn bytes(&self) -> usize {
        self.tensors().map(Tensor::bytes).sum()
    }

    /// The memory of some neighbouring pages, as contiguous views. Copying these views to those of other pages copies
    /// the tokens.
    pub(crate) fn page_memory(&self, first: usize, count: usize) -> Result<Vec<Tensor>> {
        let tiles = |pages: usize| pages.saturating_mul(self.heads);
        self.tensors().map(|tensor| tensor.narrow(0, tiles(first), tiles(count))).collect()
    }

    /// Stores `keys` and `values`, both `[tokens, kv_heads, head_size]` of any float type, in `slots`, `[tokens]` of u32.
    /// A token whose slot lies past the end is skipped. A slot that is named twice gets unspecified contents.
    pub fn write(&self, keys: &Tensor, values: &Tensor, slots: &Tensor) -> Result<()> {
        self.device().run(&transfer::Write { cache: self, keys, values, slots })
    }

    /// Fills `keys` and `values`, both `[tokens, kv_heads, head_size]` of any float type, with the tokens from `first_token`
    /// on of the sequence whose page table is `page_table`, `[pages]` of u32. A page past the end counts as the last.
    ///
    /// For many queries, as in a prompt, [`Attention`](crate::Attention) on such a copy is faster than attending in place.
    pub fn read(&self, page_table: &Tensor, first_token: usize, keys: &Tensor, values: &Tensor) -> Result<()> {
        self.device().run(&transfer::Read { cache: self, pages: page_table, first_token, keys, values })
    }

    /// The type of the keys, and the type of the values.
    pub(super) fn types(&self) -> [CacheType; 2] {
        [self.keys.format, self.values.format]
    }

    pub(super) fn bytes_of_tokens(&self, tokens: usize) -> usize {
        self.bytes() / (self.pages() * PAGE_TOKENS) * tokens
    }

    fn device(&self) -> &Device {
        self.keys.data.device()
    }

    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.keys, &self.values].into_iter().flat_map(|plane| std::iter::once(&plane.data).chain(&plane.scales))
    }

    /// The operands of an op that reads the cache.
    pub(super) fn as_input(&self) -> Operands<'_> {
        self.tensors().fold(Operands::default(), |operands, tensor| operands.reads("the cache", tensor))
    }

    pub(super) fn view(&self) -> CacheView {
        let plane = |plane: &Plane, token_stride: usize, piece_stride: usize| CachePlane {
            data: plane.data.pointer(),
            scales: Tensor::pointer_or_null(plane.scales.as_ref()),
            stored_type: plane.format.code(),
            token_stride: token_stride as i32,
            piece_stride: piece_stride as i32,
        };
        CacheView {
            planes: [plane(&self.keys, 1, PAGE_TOKENS), plane(&self.values, self.head / PIECE, 1)],
            slots: self.slots as u32,
            pages: self.pages() as u32,
            heads: self.heads as i32,
            head: self.head as i32,
        }
    }
}

/// Checks what `heads_view` relies on.
pub(super) fn check_heads(check: Checker, name: &str, tensor: &Tensor, shape: [usize; 3]) -> Result<()> {
    check.dtype(name, tensor, &DType::FLOATS)?;
    check.is(name, tensor, tensor.dtype(), &shape)?;
    check.dense_rows(name, tensor)
}

pub(super) fn check_indices(check: Checker, name: &str, tensor: &Tensor, count: usize) -> Result<()> {
    check.is(name, tensor, DType::U32, &[count])?;
    check.contiguous(name, tensor)
}

pub(super) fn heads_view(tensor: &Tensor) -> FloatHeads {
    FloatHeads {
        data: tensor.pointer(),
        token_stride: tensor.strides()[0] as i64,
        head_stride: tensor.strides()[1] as i64,
        stored_type: CacheType::of(tensor.dtype()).code(),
        aligned: tensor.has_rows_aligned_to(16).into(),
    }
}
