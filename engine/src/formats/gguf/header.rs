//! Parses the header of one GGUF file. It trusts no count or length in it, and copies no value out of it.

use std::collections::BTreeMap;

use super::{ALIGNMENT, MAGIC, VERSION};

// Far above any real file's: the largest vocabularies have 260,000 tokens, and the largest models 2,000 tensors.
const MAX_KEYS: u64 = 1 << 14;
const MAX_TENSORS: u64 = 1 << 16;
const MAX_NAME_BYTES: u64 = 1 << 10;
const MAX_TEXT_BYTES: u64 = 1 << 26;
const MAX_ITEMS: u64 = 1 << 22;
const MAX_AXES: u64 = 4;
const MAX_ELEMENTS: u64 = 1 << 40;

const CUT_SHORT: &str = "the file is cut short";

const STRING: u32 = 8;
const ARRAY: u32 = 9;

type Result<T> = std::result::Result<T, String>;

pub(crate) struct Header<'a> {
    pub(crate) settings: Settings<'a>,
    pub(crate) tensors: Vec<Listed<'a>>,
}

/// A row of the table of tensors.
pub(crate) struct Listed<'a> {
    pub(crate) name: &'a str,
    /// Outermost first. It has at most 2^40 elements.
    pub(crate) shape: Vec<usize>,
    /// ggml's number for its type.
    pub(crate) kind: u32,
    /// Where its data starts in the file, if the file is that long.
    pub(crate) start: usize,
}

impl<'a> Header<'a> {
    pub(crate) fn parse(file: &'a [u8]) -> Result<Self> {
        if file.starts_with(b"version https://git-lfs") {
            return Err("is a Git LFS pointer, not the model; run `git lfs pull` in its folder".into());
        }
        let Some(mut input) = file.strip_prefix(MAGIC).map(Input) else {
            return Err("is not a GGUF file; pass one that is, or the folder that holds config.json".into());
        };
        // Version 2 differs from 3 only in that it cannot be big-endian.
        match input.code().map_err(damaged)? {
            2 | VERSION => Self::after_version(input, file.len()).map_err(damaged),
            version if (1..=VERSION).contains(&version.swap_bytes()) => {
                Err("is a big-endian GGUF file; use the little-endian one".into())
            }
            version => Err(format!("is of GGUF version {version}, but only 2 and 3 are supported")),
        }
    }

    fn after_version(mut input: Input<'a>, file_bytes: usize) -> Result<Self> {
        let (tensor_count, key_count) = (input.count(MAX_TENSORS, "tensors")?, input.count(MAX_KEYS, "keys")?);
        let mut settings = Settings(BTreeMap::new());
        for _ in 0..key_count {
            let key = input.name()?;
            let setting = input.setting().map_err(|problem| format!("at the key {key:?}, {problem}"))?;
            if settings.0.insert(key, setting).is_some() {
                return Err(format!("the key {key:?} comes twice"));
            }
        }
        let alignment = settings.get::<u32>("general.alignment")?.map_or(ALIGNMENT, |bytes| bytes as usize);
        if !alignment.is_power_of_two() {
            return Err(format!("`general.alignment` is {alignment}, which is no power of two"));
        }
        let mut tensors = Vec::new();
        for _ in 0..tensor_count {
            let name = input.name()?;
            tensors
                .push(input.tensor(name, alignment).map_err(|problem| format!("at the tensor {name:?}, {problem}"))?);
        }
        let data_start = (file_bytes - input.0.len()).next_multiple_of(alignment);
        tensors.iter_mut().for_each(|tensor| tensor.start = tensor.start.saturating_add(data_start));
        Ok(Self { settings, tensors })
    }
}

/// Whether `start` is the start of a GGUF file that ends before its header does.
pub(crate) fn is_cut_short(start: &[u8]) -> bool {
    Header::parse(start).is_err_and(|problem| problem.contains(CUT_SHORT))
}

fn damaged(problem: String) -> String {
    format!("has a damaged header: {problem}; download it again")
}

/// The metadata.
pub(crate) struct Settings<'a>(BTreeMap<&'a str, Setting<'a>>);

struct Setting<'a> {
    kind: u32,
    /// `None` unless it is an array.
    items: Option<usize>,
    bytes: &'a [u8],
}

impl<'a> Settings<'a> {
    /// The value of `key`. An array of equal values, one for each layer, counts as that value.
    pub(crate) fn get<T: Item<'a> + PartialEq>(&self, key: &str) -> Result<Option<T>> {
        let Some(mut values) = self.values(key) else { return Ok(None) };
        let first = values.next().transpose()?;
        match values.all(|value| value.ok() == first) {
            true => Ok(first),
            false => Err(format!("`{key}` has several values, and only one is supported")),
        }
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &'a str> {
        self.0.keys().copied()
    }

    pub(crate) fn required<T: Item<'a> + PartialEq>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| format!("`{key}` is missing"))
    }

    pub(crate) fn list<T: Item<'a>>(&self, key: &str) -> Result<Option<Vec<T>>> {
        self.values(key).map(Iterator::collect).transpose()
    }

    fn values<T: Item<'a>>(&self, key: &str) -> Option<impl Iterator<Item = Result<T>>> {
        let &Setting { kind, items, bytes } = self.0.get(key)?;
        let mut input = Input(bytes);
        Some((0..items.unwrap_or(1)).map(move |_| {
            T::from_scalar(input.scalar(kind)?).ok_or_else(|| format!("`{key}` has a value that is not {}", T::NAME))
        }))
    }
}

pub(crate) enum Scalar<'a> {
    Integer(i128),
    Float(f64),
    Flag(bool),
    Text(&'a [u8]),
}

/// What a value can be read as. Writers differ in the widths of their numbers, so any that fits will do.
pub(crate) trait Item<'a>: Sized {
    const NAME: &'static str;
    fn from_scalar(scalar: Scalar<'a>) -> Option<Self>;
}

impl Item<'_> for u32 {
    const NAME: &'static str = "a whole number from 0 to 2^32 - 1";
    fn from_scalar(scalar: Scalar) -> Option<Self> {
        if let Scalar::Integer(number) = scalar { number.try_into().ok() } else { None }
    }
}

impl Item<'_> for f32 {
    const NAME: &'static str = "a number";
    fn from_scalar(scalar: Scalar) -> Option<Self> {
        match scalar {
            Scalar::Float(number) if !number.is_nan() => Some(number as f32),
            Scalar::Integer(number) => Some(number as f32),
            _ => None,
        }
    }
}

impl Item<'_> for bool {
    const NAME: &'static str = "true or false";
    fn from_scalar(scalar: Scalar) -> Option<Self> {
        if let Scalar::Flag(flag) = scalar { Some(flag) } else { None }
    }
}

impl<'a> Item<'a> for &'a str {
    const NAME: &'static str = "text in UTF-8";
    fn from_scalar(scalar: Scalar<'a>) -> Option<Self> {
        if let Scalar::Text(bytes) = scalar { str::from_utf8(bytes).ok() } else { None }
    }
}

/// What is left to read.
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn take(&mut self, bytes: usize) -> Result<&'a [u8]> {
        self.0.split_off(..bytes).ok_or_else(|| CUT_SHORT.into())
    }

    fn unsigned(&mut self, bytes: usize) -> Result<u64> {
        Ok(self.take(bytes)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn code(&mut self) -> Result<u32> {
        Ok(self.unsigned(4)? as u32)
    }

    fn count(&mut self, limit: u64, what: &str) -> Result<usize> {
        within(self.unsigned(8)?, limit, what)
    }

    fn string(&mut self, limit: u64) -> Result<&'a [u8]> {
        let length = self.count(limit, "bytes of text")?;
        self.take(length)
    }

    fn name(&mut self) -> Result<&'a str> {
        str::from_utf8(self.string(MAX_NAME_BYTES)?).map_err(|_| "a name is not UTF-8".into())
    }

    fn scalar(&mut self, kind: u32) -> Result<Scalar<'a>> {
        Ok(match kind {
            0 => Scalar::Integer(self.unsigned(1)?.into()),
            1 => Scalar::Integer((self.unsigned(1)? as i8).into()),
            2 => Scalar::Integer(self.unsigned(2)?.into()),
            3 => Scalar::Integer((self.unsigned(2)? as i16).into()),
            4 => Scalar::Integer(self.unsigned(4)?.into()),
            5 => Scalar::Integer((self.unsigned(4)? as i32).into()),
            6 => Scalar::Float(f32::from_bits(self.code()?).into()),
            7 => Scalar::Flag(self.unsigned(1)? != 0),
            STRING => Scalar::Text(self.string(MAX_TEXT_BYTES)?),
            10 => Scalar::Integer(self.unsigned(8)?.into()),
            11 => Scalar::Integer((self.unsigned(8)? as i64).into()),
            12 => Scalar::Float(f64::from_bits(self.unsigned(8)?)),
            ARRAY => return Err("an array holds arrays".into()),
            _ => return Err(format!("a value is of the unknown type {kind}")),
        })
    }

    fn setting(&mut self) -> Result<Setting<'a>> {
        let (kind, items) = match self.code()? {
            ARRAY => (self.code()?, Some(self.count(MAX_ITEMS, "items")?)),
            kind => (kind, None),
        };
        let rest = self.0;
        (0..items.unwrap_or(1)).try_for_each(|_| self.scalar(kind).map(drop))?;
        Ok(Setting { kind, items, bytes: &rest[..rest.len() - self.0.len()] })
    }

    fn tensor(&mut self, name: &'a str, alignment: usize) -> Result<Listed<'a>> {
        let axes = within(self.code()?.into(), MAX_AXES, "axes")?;
        let mut shape = (0..axes).map(|_| self.count(MAX_ELEMENTS, "elements")).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let elements = shape.iter().fold(1u64, |product, &size| product.saturating_mul(size as u64));
        if within(elements, MAX_ELEMENTS, "elements")? == 0 {
            return Err("it claims no elements".into());
        }
        let (kind, start) = (self.code()?, self.unsigned(8)? as usize);
        if !start.is_multiple_of(alignment) {
            return Err(format!("the data's offset {start} is no multiple of {alignment}"));
        }
        Ok(Listed { name, shape, kind, start })
    }
}

fn within(count: u64, limit: u64, what: &str) -> Result<usize> {
    if count <= limit { Ok(count as usize) } else { Err(format!("it claims {count} {what}, and the limit is {limit}")) }
}
