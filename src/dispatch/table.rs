//! The tables' file format, which `docs/kernels.md` describes.

use serde::{Deserialize, Serialize};

use super::Key;

pub const VERSION: u32 = 1;

static SHIPPED: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/tables.rs"));

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    pub version: u32,
    /// A shipped table whose rows come after these.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inherits: Option<String>,
    #[serde(default, rename = "row")]
    pub rows: Vec<Row>,
}

/// Prefers a variant for the problems that it matches. A field that is left out matches anything.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Row {
    pub op: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dtype: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layout: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub head: Option<usize>,
    /// Bounds on the key's first lengths, both inclusive.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub min: Vec<usize>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub max: Vec<usize>,
    pub variant: String,
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Source {
    Estimated,
    Measured {
        device: String,
        date: String,
        /// Each variant that was timed, with its time.
        #[serde(default)]
        microseconds: std::collections::BTreeMap<String, f64>,
    },
}

impl Row {
    pub fn matches(&self, key: &Key) -> bool {
        self.op == key.op
            && self.dtype.as_ref().is_none_or(|dtype| dtype == key.dtype.name())
            && self.layout.as_ref().is_none_or(|layout| layout == key.layout)
            && self.head.is_none_or(|head| head == key.head)
            && self.min.iter().zip(key.lengths).all(|(&min, length)| length >= min)
            && self.max.iter().zip(key.lengths).all(|(&max, length)| length <= max)
    }
}

impl Table {
    pub fn parse(text: &str) -> Result<Self, String> {
        // The version comes first, since a later one may have fields that this release would call unknown.
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = toml::from_str(text).map_err(|error| error.to_string())?;
        if version != VERSION {
            return Err(format!("it has format version {version}, and this release reads version {VERSION}"));
        }
        toml::from_str(text).map_err(|error| error.to_string())
    }

    pub fn shipped(name: &str) -> Result<Self, String> {
        let (_, text) =
            SHIPPED.iter().find(|(shipped, _)| *shipped == name).ok_or(format!("no table `{name}` is shipped"))?;
        Self::parse(text)
    }

    /// Its own rows and then the inherited ones, each with the name of its table.
    pub fn flatten(self, name: &str) -> Result<Vec<(String, Row)>, String> {
        let inherited = self.inherits.map(|parent| Self::shipped(&parent)?.flatten(&parent)).transpose()?;
        Ok(self.rows.into_iter().map(|row| (name.to_string(), row)).chain(inherited.into_iter().flatten()).collect())
    }
}
