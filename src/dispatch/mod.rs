//! Chooses among an op's variants. Code decides what is legal, and tables say what is preferred.

pub(crate) mod table;

use std::path::PathBuf;
use std::{env, fmt, fs, io};

use table::{Row, Table};

use crate::catalog::Build;
use crate::{DType, Error, Result, ops};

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
}

/// A problem, as far as the choice of a variant depends on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub op: &'static str,
    pub dtype: DType,
    pub layout: &'static str,
    /// The head size that the kernel is built for; zero where there is none.
    pub head: usize,
    /// For matmul m, n and k. For attention the longest run of queries, of keys, and the query heads of all sequences.
    pub lengths: [usize; 3],
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (Self { op, dtype, layout, head, .. }, [first, second, third]) = (self, self.lengths);
        let head = if *head > 0 { format!(" head {head}") } else { String::new() };
        write!(formatter, "{op} {dtype} {layout}{head} {first} x {second} x {third}")
    }
}

/// What comes before every table.
#[derive(Clone, Debug, Default)]
pub(crate) struct Overrides {
    pub path: KernelPath,
    pub variant: Option<String>,
    /// Looks every problem up as if it were large, so that an emulator can run the kernels of real shapes on small ones.
    pub like_large: bool,
}

/// A variant, and the row that chose it with the name of its table.
pub(crate) struct Choice<'a> {
    pub variant: &'static str,
    pub row: Option<&'a (String, Row)>,
}

#[derive(Clone)]
pub(crate) struct Dispatcher {
    target: &'static str,
    /// The user's rows and then the shipped ones, each with the name of its table.
    rows: Vec<(String, Row)>,
    pub overrides: Overrides,
}

impl Dispatcher {
    pub fn new(build: &'static Build, compute_units: usize) -> Result<Self> {
        // A table of the user's was measured on a real GPU, and says nothing of the simulator.
        let mut rows = match user_table_path(build.target, compute_units).filter(|_| !build.simulated) {
            Some(path) => user_rows(path)?,
            None => Vec::new(),
        };
        let shipped = Table::shipped(build.target).and_then(|table| table.flatten(build.target));
        rows.extend(shipped.map_err(|reason| Error::Table { path: build.target.into(), reason })?);
        rows.retain(|(table, row)| {
            let known = ops::variants_of(&row.op).contains(&row.variant.as_str());
            if !known {
                tracing::warn!("{table}: skipping a row, since {} has no variant `{}`", row.op, row.variant);
            }
            known
        });
        Ok(Self { target: build.target, rows, overrides: Overrides::default() })
    }

    /// `legal` lists the variants that can run the problem, and one of them is on the tile path.
    pub fn choose(&self, key: &Key, legal: &[&'static str]) -> Result<Choice<'_>> {
        let Overrides { path, variant: pinned, like_large } = &self.overrides;
        let allowed = || {
            let on_path = |variant: &&str| *path == KernelPath::Auto || *path == KernelPath::of(variant);
            legal.iter().copied().filter(on_path).filter(|&variant| pinned.as_ref().is_none_or(|name| name == variant))
        };
        let lookup = if *like_large { Key { lengths: [4096; 3], ..*key } } else { *key };
        let preferred = self.rows.iter().filter(|(_, row)| row.matches(&lookup)).find_map(|entry| {
            allowed().find(|&variant| variant == entry.1.variant).map(|variant| Choice { variant, row: Some(entry) })
        });
        let fallback = || allowed().min_by_key(|variant| KernelPath::of(variant) != KernelPath::Tile);
        preferred.or_else(|| fallback().map(|variant| Choice { variant, row: None })).ok_or_else(|| {
            let requested = match pinned {
                Some(variant) => format!("the variant `{variant}`"),
                None => format!("the {} path", if *path == KernelPath::Mma { "MMA" } else { "tile" }),
            };
            Error::IllegalOverride { requested, problem: key.to_string(), target: self.target, legal: legal.into() }
        })
    }
}

/// Where the user's table for such a GPU lives. Cards that share a gfx name differ in size, so that is in the name too.
pub(crate) fn user_table_path(target: &str, compute_units: usize) -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let configuration = || match cfg!(windows) {
        true => variable("APPDATA"),
        false => variable("XDG_CONFIG_HOME").or_else(|| Some(env::home_dir()?.join(".config"))),
    };
    let folder = variable("LANEFUSE_DISPATCH").or_else(|| Some(configuration()?.join("lanefuse").join("dispatch")))?;
    Some(folder.join(format!("{target}-{compute_units}cu.toml")))
}

fn user_rows(path: PathBuf) -> Result<Vec<(String, Row)>> {
    let rows = match fs::read_to_string(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        Err(error) => Err(error.to_string()),
        Ok(text) => Table::parse(&text).and_then(|table| table.flatten(&path.display().to_string())),
    };
    rows.map_err(|reason| Error::Table { path, reason: format!("{}\nMend the file or delete it.", reason.trim_end()) })
}
