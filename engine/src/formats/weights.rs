//! Stored tensors, read through memory maps, and the safetensors files that hold them.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lanefuse::{DType, QuantType};
use memmap2::Mmap;
use safetensors::tensor::Metadata;

use super::Floats;
use super::convention::{Convention, Order};
use super::packed_experts::ExpertPacking;
use crate::{Error, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The tensors of one file, or of a set of shards. A clone shares their memory maps.
#[derive(Clone)]
pub struct Weights {
    /// The one file, the index of the shards, or the first of them.
    path: PathBuf,
    shards: Vec<Shard>,
    entries: BTreeMap<String, Entry>,
}

/// A mapped file.
#[derive(Clone)]
pub(crate) struct Shard {
    pub(crate) path: PathBuf,
    pub(crate) map: Arc<Mmap>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Storage {
    Float(DType),
    Quantised(QuantType),
    Other(safetensors::Dtype),
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) shard: usize,
    pub(crate) storage: Storage,
    pub(crate) shape: Vec<usize>,
    pub(crate) bytes: Range<usize>,
    /// The shards and places of the bytes that follow those, if the file has the tensor in pieces.
    pub(crate) further: Vec<(usize, Range<usize>)>,
    pub(crate) convention: Convention,
    /// For packed experts. In MXFP4, `bytes` are their codes and the one further piece is their scales.
    pub(crate) packing: Option<ExpertPacking>,
}

impl Entry {
    /// In one piece, and as transformers has it.
    pub(crate) fn new(shard: usize, storage: Storage, shape: Vec<usize>, bytes: Range<usize>) -> Self {
        Self { shard, storage, shape, bytes, further: Vec::new(), convention: Convention::default(), packing: None }
    }
}

impl Storage {
    pub(crate) fn dtype(self) -> Option<DType> {
        if let Self::Float(dtype) = self { Some(dtype) } else { None }
    }
}

/// A stored tensor of floats.
pub struct Tensor<'a> {
    dtype: DType,
    rows: Rows<'a>,
}

/// A stored tensor's bytes. Dropping them releases their pages, so loading a model never holds more than a tensor of it.
pub struct Rows<'a> {
    map: &'a Mmap,
    bytes: Range<usize>,
    /// The tensor as transformers has it, if the file has it otherwise.
    copy: Option<Vec<u8>>,
}

/// A stored tensor's bytes, for as long as they are wanted. They need not be aligned.
///
/// They stay in the file's memory map, unless the file has them in pieces or in another order: then this holds a copy.
#[derive(Clone)]
pub struct Mapped {
    storage: Storage,
    source: Arc<dyn AsRef<[u8]> + Send + Sync>,
    bytes: Range<usize>,
}

impl Mapped {
    /// The type of its elements, unless they are quantised.
    pub fn dtype(&self) -> Option<DType> {
        self.storage.dtype()
    }
}

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        &(*self.source).as_ref()[self.bytes.clone()]
    }
}

impl Shard {
    pub(crate) fn map(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(Error::io("read", path))?;
        // SAFETY: the map is read-only and nothing here writes to a weights file in place: outputs are renamed over
        // their target. Like every reader of mapped weights, this trusts other programs to do the same.
        let map = unsafe { Mmap::map(&file) }.map_err(Error::io("map", path))?;
        Ok(Self { path: path.into(), map: Arc::new(map) })
    }

    pub(crate) fn check_holds(&self, tensor: &str, bytes: &Range<usize>) -> Result<()> {
        match bytes.end <= self.map.len() {
            true => Ok(()),
            false => Err(Error::tensor(&self.path, tensor, "runs past the end of the file; download the file again")),
        }
    }
}

impl Weights {
    /// Maps one safetensors file, and checks that it holds all that its header lists.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_shards(path, &[path.into()])
    }

    /// The shards must hold their entries' bytes.
    pub(crate) fn new(path: &Path, shards: Vec<Shard>, entries: BTreeMap<String, Entry>) -> Self {
        Self { path: path.into(), shards, entries }
    }

    pub(crate) fn open_shards(index: &Path, paths: &[PathBuf]) -> Result<Self> {
        let mut weights = Self::new(index, Vec::new(), BTreeMap::new());
        for (shard, path) in paths.iter().enumerate() {
            let file = Shard::map(path)?;
            let (data_start, header) = read_header(&file.map).map_err(|problem| Error::file(path, problem))?;
            let mut tensors = Vec::from_iter(header.tensors());
            tensors.sort_by_key(|(_, info)| info.data_offsets);
            for (name, info) in tensors {
                let (start, end) = info.data_offsets;
                let bytes = start.saturating_add(data_start)..end.saturating_add(data_start);
                file.check_holds(&name, &bytes)?;
                let storage =
                    super::floats::from_safetensors(info.dtype).map_or(Storage::Other(info.dtype), Storage::Float);
                let entry = Entry::new(shard, storage, info.shape.clone(), bytes);
                if weights.entries.insert(name.clone(), entry).is_some() {
                    return Err(Error::tensor(path, &name, "is also in another shard; are they of one model?"));
                }
            }
            weights.shards.push(file);
        }
        Ok(weights)
    }

    /// The tensors' names, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// The shape of the tensor `name`, if there is one.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.entries.get(name).map(|entry| &entry.shape[..])
    }

    /// The tensor `name`, which must be of floats and have `shape`.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Tensor<'_>> {
        Ok(Tensor { dtype: self.float_type(name, shape)?, rows: self.stored(name, shape)? })
    }

    /// Checks what [`get`](Self::get) does, and reads nothing.
    pub(crate) fn float_type(&self, name: &str, shape: &[usize]) -> Result<DType> {
        let entry = self.entry(name, shape)?;
        let kind = match entry.storage {
            Storage::Float(dtype) => return Ok(dtype),
            Storage::Quantised(kind) => kind.to_string(),
            Storage::Other(dtype) => format!("{dtype:?}"),
        };
        Err(self.error(entry, name, format!("is of type {kind}; use weights in bf16, f16 or f32")))
    }

    /// The blocks of the matrix `name`, which must be of type `kind` and have `shape`.
    pub fn blocks(&self, name: &str, kind: QuantType, shape: &[usize]) -> Result<Rows<'_>> {
        match self.entry(name, shape)? {
            entry if entry.storage == Storage::Quantised(kind) => Ok(self.rows(entry)),
            entry => Err(self.error(entry, name, format!("is not of type {kind}"))),
        }
    }

    /// The bytes of the tensor `name`, which must have `shape`, whatever its type.
    pub fn stored(&self, name: &str, shape: &[usize]) -> Result<Rows<'_>> {
        Ok(self.rows(self.entry(name, shape)?))
    }

    /// As [`stored`](Self::stored), for a tensor that is read again and again, and may outlive these weights.
    pub fn mapped(&self, name: &str, shape: &[usize]) -> Result<Mapped> {
        let entry = self.entry(name, shape)?;
        let storage = entry.storage;
        Ok(match self.rows(entry).copy.take() {
            Some(copy) => Mapped { storage, bytes: 0..copy.len(), source: Arc::new(copy) },
            None => Mapped { storage, bytes: entry.bytes.clone(), source: self.shards[entry.shard].map.clone() },
        })
    }

    /// Gives each tensor the name that `new_name` does, and drops those that get none.
    pub(crate) fn rename(&mut self, new_name: impl Fn(&str) -> Option<String>) {
        let entries = std::mem::take(&mut self.entries).into_iter();
        self.entries = entries.filter_map(|(name, entry)| Some((new_name(&name)?, entry))).collect();
    }

    /// Says that the file has the rows of the tensor `name`, if there is one, in `order`.
    pub(crate) fn set_row_order(&mut self, name: &str, order: Order) {
        self.entries.get_mut(name).into_iter().for_each(|entry| entry.convention.rows = Some(order));
    }

    /// Replaces `pieces`, which must be of one type and have `piece_shape`, with one tensor of them all.
    pub(crate) fn join(
        &mut self,
        pieces: &[String],
        piece_shape: &[usize],
        name: String,
        shape: Vec<usize>,
    ) -> Result<()> {
        let mut whole = Entry { shape, ..self.entry(&pieces[0], piece_shape)?.clone() };
        for piece in &pieces[1..] {
            match self.entry(piece, piece_shape)? {
                entry if entry.storage == whole.storage => whole.further.push((entry.shard, entry.bytes.clone())),
                entry => return Err(self.error(entry, piece, format!("is not of the type of {:?}", pieces[0]))),
            }
        }
        pieces.iter().for_each(|piece| drop(self.entries.remove(piece)));
        self.entries.insert(name, whole);
        Ok(())
    }

    /// Presents the tensor `name`, which the file has in `packing`, in the decoder's `shape`.
    pub(crate) fn unpack(
        &mut self,
        name: String,
        shape: Vec<usize>,
        packing: ExpertPacking,
        is_mxfp4: bool,
    ) -> Result<()> {
        let [codes, scales] = ExpertPacking::MXFP4_ENDINGS.map(|ending| format!("{name}{ending}"));
        let (wanted, other) = if is_mxfp4 { (&codes, &name) } else { (&name, &codes) };
        if let (None, Some(entry)) = (self.entries.get(wanted), self.entries.get(other)) {
            let remedy = if is_mxfp4 { "remove it" } else { "add one whose `quant_method` is \"mxfp4\"" };
            return Err(self.error(
                entry,
                other,
                format!("does not match the config's `quantization_config`; {remedy}"),
            ));
        }
        let entry = if is_mxfp4 {
            let [codes_shape, scales_shape] = ExpertPacking::mxfp4_shapes(&shape);
            let (codes, scales) = (self.take_bytes(&codes, &codes_shape)?, self.take_bytes(&scales, &scales_shape)?);
            Entry {
                storage: Storage::Quantised(QuantType::MXFP4),
                further: vec![(scales.shard, scales.bytes)],
                ..codes
            }
        } else {
            self.entry(&name, &ExpertPacking::float_shape(&shape))?.clone()
        };
        self.entries.insert(name, Entry { shape, packing: Some(packing), ..entry });
        Ok(())
    }

    /// Removes a tensor of bytes.
    fn take_bytes(&mut self, name: &str, shape: &[usize]) -> Result<Entry> {
        let entry = self.entry(name, shape)?.clone();
        if entry.storage != Storage::Other(safetensors::Dtype::U8) {
            return Err(self.error(&entry, name, "must be of type U8".into()));
        }
        self.entries.remove(name);
        Ok(entry)
    }

    fn entry(&self, name: &str, shape: &[usize]) -> Result<&Entry> {
        match self.entries.get(name) {
            Some(entry) if entry.shape == shape => Ok(entry),
            Some(entry) => Err(self.error(
                entry,
                name,
                format!("has the shape {:?}, but the config implies {shape:?}", entry.shape),
            )),
            None => {
                Err(Error::tensor(&self.path, name, "is missing; do the weights belong to the config beside them?"))
            }
        }
    }

    /// An error about the tensor `name`, which names its file.
    pub(crate) fn problem_with(&self, name: &str, problem: String) -> Error {
        Error::tensor(self.entries.get(name).map_or(&self.path, |entry| &self.shards[entry.shard].path), name, problem)
    }

    fn error(&self, entry: &Entry, name: &str, problem: String) -> Error {
        Error::tensor(&self.shards[entry.shard].path, name, problem)
    }

    fn rows(&self, entry: &Entry) -> Rows<'_> {
        let piece = |shard: usize, bytes: &Range<usize>| Rows {
            map: &self.shards[shard].map,
            bytes: bytes.clone(),
            copy: None,
        };
        let mut rows = piece(entry.shard, &entry.bytes);
        rows.copy = if let Some(packing) = entry.packing {
            Some(match entry.further.first() {
                Some((shard, scales)) => packing.read_mxfp4(rows.bytes(), piece(*shard, scales).bytes(), &entry.shape),
                None => packing.read_floats(rows.bytes(), &entry.shape),
            })
        } else if entry.further.is_empty() {
            entry.convention.undo(rows.bytes(), entry.shape.first().copied().unwrap_or(1), entry.storage.dtype())
        } else {
            let mut whole = Vec::with_capacity((1 + entry.further.len()) * entry.bytes.len());
            whole.extend_from_slice(rows.bytes());
            entry.further.iter().for_each(|(shard, bytes)| whole.extend_from_slice(piece(*shard, bytes).bytes()));
            Some(whole)
        };
        rows
    }
}

impl Rows<'_> {
    /// One row after another. They need not be aligned.
    pub fn bytes(&self) -> &[u8] {
        self.copy.as_deref().unwrap_or(&self.map[self.bytes.clone()])
    }
}

impl Tensor<'_> {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its elements, row by row. They need not be aligned.
    pub fn bytes(&self) -> &[u8] {
        self.rows.bytes()
    }

    /// A copy of its elements as `f32`.
    pub fn to_f32(&self) -> Vec<f32> {
        self.dtype.decode(self.bytes())
    }
}

#[cfg(unix)]
impl Drop for Rows<'_> {
    fn drop(&mut self) {
        let (start, len) = (self.bytes.start, self.bytes.len());
        // SAFETY: the map is a read-only view of a file, so a dropped page comes back with the same bytes, and no
        // borrow of it can see a change. If the advice fails, the pages merely stay.
        let _ = unsafe { self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, len) };
    }
}

/// Where the data starts, and the header. `SafeTensors::read_metadata` would not say which tensor is cut short.
fn read_header(file: &[u8]) -> Result<(usize, Metadata), String> {
    if file.starts_with(b"version https://git-lfs") {
        return Err("is a Git LFS pointer, not the weights; run `git lfs pull` in its folder".into());
    }
    let header = file
        .split_first_chunk()
        .map(|(length, rest)| (u64::from_le_bytes(*length), rest))
        .filter(|&(length, _)| length <= MAX_HEADER_BYTES)
        .and_then(|(length, rest)| rest.get(..length as usize))
        .ok_or("is not a safetensors file, or is cut short; download it again")?;
    let metadata =
        serde_json::from_slice(header).map_err(|cause| format!("has a damaged header ({cause}); download it again"))?;
    Ok((size_of::<u64>() + header.len(), metadata))
}
