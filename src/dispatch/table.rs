//! The tables' file format, which `docs/tuning.md` describes.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::tunables;
use super::{Key, TableRow};
use crate::DType;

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
        microseconds: BTreeMap<String, f64>,
    },
}

impl Row {
    /// A row for the key's bucket, in which each length lies above one power of two and up to the next.
    pub(crate) fn around(key: &Key, variant: &str) -> Self {
        let max = key.lengths.map(usize::next_power_of_two);
        Self {
            op: key.op.into(),
            dtype: Some(key.dtype.name().into()),
            layout: Some(key.layout.into()),
            head: (key.head > 0).then_some(key.head),
            min: max.map(|max| max / 2 + 1).into(),
            max: max.into(),
            variant: variant.into(),
            source: Source::Estimated,
        }
    }

    pub(crate) fn covers_the_same(&self, other: &Self) -> bool {
        *self == Self { variant: self.variant.clone(), source: self.source.clone(), ..other.clone() }
    }

    /// Why the row could never apply, if so. It may come from another release, or have a typing error.
    pub(crate) fn check(&self) -> Result<(), String> {
        let known = |what: &str, name: Option<&String>, names: &[&str]| match name {
            Some(name) if !names.contains(&name.as_str()) => {
                Err(format!("{} has no {what} `{name}`, only {}", self.op, names.join(", ")))
            }
            _ => Ok(()),
        };
        let Some(tunables::Tunable { variants, layouts, .. }) = tunables::find(&self.op) else {
            return Err(format!("there is no op `{}` with variants", self.op));
        };
        known("variant", Some(&self.variant), variants)?;
        known("dtype", self.dtype.as_ref(), &DType::FLOATS.map(DType::name))?;
        known("layout", self.layout.as_ref(), layouts)?;
        if self.min.len().max(self.max.len()) > 3 || self.min.iter().zip(&self.max).any(|(min, max)| min > max) {
            return Err("`min` and `max` hold up to three lengths, and no `min` may pass its `max`".into());
        }
        Ok(())
    }

    pub(crate) fn matches(&self, key: &Key) -> bool {
        self.op == key.op
            && self.dtype.as_ref().is_none_or(|dtype| dtype == key.dtype.name())
            && self.layout.as_ref().is_none_or(|layout| layout == key.layout)
            && self.head.is_none_or(|head| head == key.head)
            && self.min.iter().zip(key.lengths).all(|(&min, length)| length >= min)
            && self.max.iter().zip(key.lengths).all(|(&max, length)| length <= max)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Estimated => write!(formatter, "estimated"),
            Self::Measured { device, date, .. } => write!(formatter, "measured on {device}, {date}"),
        }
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

    /// Its own rows and then the inherited ones.
    pub fn flatten(self, name: &str) -> Result<Vec<TableRow>, String> {
        let inherited = self.inherits.map(|parent| Self::shipped(&parent)?.flatten(&parent)).transpose()?;
        let own = self.rows.into_iter().zip(1..).map(|(row, number)| TableRow { table: name.into(), number, row });
        Ok(own.chain(inherited.into_iter().flatten()).collect())
    }
}
