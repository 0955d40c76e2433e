//! Chooses among an op's variants. Code decides what is legal, and tables say what is preferred.

pub(crate) mod table;
#[cfg(test)]
mod tests;
pub(crate) mod tunables;
pub(crate) mod user_table;

use std::fmt;

use table::{Row, Table};
use user_table::UserTable;
pub(crate) use user_table::user_table_path;

use crate::catalog::Build;
use crate::targets::NVIDIA;
use crate::{DType, Error, Result};

/// Which of the two kinds of matmul and attention kernel to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KernelPath {
    /// What the GPU's dispatch table prefers.
    #[default]
    Auto,
    /// Matrix instructions: WMMA on RDNA 3 and 4, MFMA on CDNA. RDNA 2 has none, and none takes f32.
    Mma,
    /// Packed dot products or fused multiply-adds, on any GPU.
    Tile,
}

impl KernelPath {
    /// A variant's name starts with its path.
    pub(crate) fn of(variant: &str) -> Self {
        if variant.starts_with("mma") { Self::Mma } else { Self::Tile }
    }

    /// The quantised matvec is bound by memory, and serves either path.
    fn allows(self, variant: &str) -> bool {
        self == Self::Auto || self == Self::of(variant) || variant == tunables::VECTOR
    }
}

/// A problem, as far as the choice of a variant depends on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub op: &'static str,
    pub dtype: DType,
    pub layout: &'static str,
    /// The head size that the kernel is built for; zero where there is none.
    pub head: usize,
    /// For a product, these are m, n and k. For attention, they are the most queries and the most keys in a sequence,
    /// and the number of query heads in all sequences together. Decode attention replaces the queries with the rows
    /// that share a head of the cache.
    pub lengths: [usize; 3],
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (Self { op, dtype, layout, head, .. }, [first, second, third]) = (self, self.lengths);
        let head = if *head > 0 { format!(" head {head}") } else { String::new() };
        write!(formatter, "{op} {dtype} {layout}{head} {first} x {second} x {third}")
    }
}

/// Settings that take precedence over every table.
#[derive(Clone, Debug, Default)]
pub(crate) struct Overrides {
    pub path: KernelPath,
    pub variant: Option<String>,
    /// Looks every problem up as if it were large, so that an emulator can run the kernels of real shapes on small ones.
    pub like_large: bool,
}

/// The variant for a problem, and how it was arrived at.
#[derive(Clone, Debug)]
pub struct Decision {
    pub(crate) key: Key,
    /// The variant that runs.
    pub variant: &'static str,
    /// The variants that could run it.
    pub legal: Vec<&'static str>,
    /// The row that chose it; `None` if no row applies.
    pub rule: Option<TableRow>,
}

/// A row, with its table and its place there.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct TableRow {
    /// A shipped table's name, or the path of the user's.
    pub table: String,
    /// The row's place in that table, from 1.
    pub number: usize,
    /// The row itself.
    pub row: Row,
}

#[derive(Clone)]
pub(crate) struct Dispatcher {
    target: &'static str,
    /// The user's rows and then the shipped ones.
    rows: Vec<TableRow>,
    pub overrides: Overrides,
    /// If there is a list, each decision is added to it.
    pub decisions: Option<Vec<Decision>>,
}

impl Dispatcher {
    pub fn new(build: &'static Build, compute_units: usize) -> Result<Self> {
        // A table of the user's was measured on a real GPU, and says nothing of the simulator.
        let path = user_table_path(build.target, compute_units).filter(|_| !build.simulated);
        Self::with_tables(build.target, path.map(UserTable::new).as_ref())
    }

    fn with_tables(target: &'static str, user: Option<&UserTable>) -> Result<Self> {
        let mut rows = user.map_or(Ok(Vec::new()), UserTable::rows)?;
        let stands_in = target == NVIDIA && option_env!("LANEFUSE_STANDS_IN_FOR").is_some();
        let name = if stands_in { "mma" } else { target };
        let shipped = Table::shipped(name).and_then(|table| table.flatten(name));
        rows.extend(shipped.map_err(|reason| Error::Table { path: target.into(), reason })?);
        rows.retain(|TableRow { table, number, row }| {
            row.check().inspect_err(|reason| tracing::warn!("{table}: skipping row {number}, since {reason}")).is_ok()
        });
        Ok(Self { target, rows, overrides: Overrides::default(), decisions: None })
    }

    /// Drops the overrides and the user's rows.
    pub fn reset(&mut self) -> Result<()> {
        *self = Self::with_tables(self.target, None)?;
        Ok(())
    }

    /// `legal` lists the variants that can run the problem, and one of them is on the tile path.
    pub fn choose(&mut self, key: &Key, legal: &[&'static str]) -> Result<&'static str> {
        let Overrides { path, variant: pinned, like_large } = &self.overrides;
        let (mut path, mut pinned) = (*path, pinned.as_deref());
        if let Some(op) = tunables::find(key.op) {
            // A model runs several ops, so each op ignores a pinned variant that belongs to another. A name that no op
            // has is an error.
            let is_anothers = |name: &str| tunables::ALL.iter().any(|other| other.variants.contains(&name));
            pinned = pinned.filter(|name| op.variants.contains(name) || !is_anothers(name));
            if !op.is_strict && pinned.is_none() && !legal.iter().any(|variant| path.allows(variant)) {
                path = KernelPath::Auto;
            }
        }
        let is_allowed = |variant: &&str| path.allows(variant) && pinned.is_none_or(|name| name == *variant);
        let allowed = || legal.iter().copied().filter(is_allowed);
        let lookup = if *like_large { Key { lengths: [4096; 3], ..*key } } else { *key };
        let mut matching = self.rows.iter().filter(|entry| entry.row.matches(&lookup));
        let preferred =
            matching.find_map(|entry| Some((allowed().find(|&name| name == entry.row.variant)?, Some(entry))));
        let fallback = || Some((allowed().min_by_key(|variant| KernelPath::of(variant) != KernelPath::Tile)?, None));
        let (variant, entry) = preferred.or_else(fallback).ok_or_else(|| {
            let path = match path {
                KernelPath::Auto => None,
                KernelPath::Mma => Some("the MMA path".into()),
                KernelPath::Tile => Some("the tile path".into()),
            };
            let pinned = pinned.map(|variant| format!("the variant `{variant}`"));
            let requested = Vec::from_iter(pinned.into_iter().chain(path)).join(" on ");
            Error::IllegalOverride { requested, problem: key.to_string(), target: self.target, legal: legal.into() }
        })?;
        if let Some(decisions) = &mut self.decisions {
            decisions.push(Decision { key: *key, variant, legal: legal.into(), rule: entry.cloned() });
        }
        Ok(variant)
    }
}
