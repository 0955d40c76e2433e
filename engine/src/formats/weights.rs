//! Reads safetensors files through memory maps.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use safetensors::tensor::Metadata;

use super::Dtype;
use crate::{Error, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The tensors of one safetensors file, or of a set of shards.
pub struct Weights {
    /// The one file, or the index of the shards.
    path: PathBuf,
    shards: Vec<(PathBuf, Mmap)>,
    entries: BTreeMap<String, Entry>,
}

struct Entry {
    shard: usize,
    dtype: safetensors::Dtype,
    shape: Vec<usize>,
    bytes: Range<usize>,
}

/// A stored tensor. Dropping it releases its pages, so loading a model never holds more than a tensor of it.
pub struct Tensor<'a> {
    dtype: Dtype,
    map: &'a Mmap,
    bytes: Range<usize>,
}

impl Weights {
    /// Maps one file, and checks that it holds all that its header lists.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_shards(path, &[path.into()])
    }

    pub(super) fn open_shards(index: &Path, paths: &[PathBuf]) -> Result<Self> {
        let mut weights = Self { path: index.into(), shards: Vec::new(), entries: BTreeMap::new() };
        for (shard, path) in paths.iter().enumerate() {
            let file = File::open(path).map_err(Error::io("read", path))?;
            // SAFETY: the map is read-only and nothing here writes to a weights file in place: outputs are renamed
            // over their target. Like every reader of mapped weights, this trusts other programs to do the same.
            let map = unsafe { Mmap::map(&file) }.map_err(Error::io("map", path))?;
            let (data_start, header) = read_header(&map).map_err(|problem| Error::file(path, problem))?;
            let mut tensors = Vec::from_iter(header.tensors());
            tensors.sort_by_key(|(_, info)| info.data_offsets);
            for (name, info) in tensors {
                let (start, end) = info.data_offsets;
                if end > map.len() - data_start {
                    return Err(Error::tensor(path, &name, "runs past the end of the file; download the file again"));
                }
                let bytes = data_start + start..data_start + end;
                let entry = Entry { shard, dtype: info.dtype, shape: info.shape.clone(), bytes };
                if weights.entries.insert(name.clone(), entry).is_some() {
                    return Err(Error::tensor(path, &name, "is also in another shard; are they of one model?"));
                }
            }
            weights.shards.push((path.clone(), map));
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

    /// The tensor `name`, which must have `shape`.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Tensor<'_>> {
        let Some(entry) = self.entries.get(name) else {
            return Err(Error::tensor(
                &self.path,
                name,
                "is missing; do the weights belong to the config beside them?",
            ));
        };
        let (path, map) = &self.shards[entry.shard];
        let Some(dtype) = Dtype::from_safetensors(entry.dtype) else {
            let problem = format!("is of type {:?}; use weights in bf16, f16 or f32", entry.dtype);
            return Err(Error::tensor(path, name, problem));
        };
        if entry.shape != shape {
            let problem = format!("has the shape {:?}, but the config implies {shape:?}", entry.shape);
            return Err(Error::tensor(path, name, problem));
        }
        Ok(Tensor { dtype, map, bytes: entry.bytes.clone() })
    }
}

impl Tensor<'_> {
    /// The type of its elements.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Its elements, row by row. They need not be aligned.
    pub fn bytes(&self) -> &[u8] {
        &self.map[self.bytes.clone()]
    }

    /// A copy of its elements as `f32`.
    pub fn to_f32(&self) -> Vec<f32> {
        self.dtype.decode(self.bytes())
    }
}

#[cfg(unix)]
impl Drop for Tensor<'_> {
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
