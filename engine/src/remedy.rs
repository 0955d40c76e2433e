//! What the user could change, as values. The engine knows settings by name, and the command says how they are spelt.

use std::fmt;
use std::sync::OnceLock;

use lanefuse::QuantType;

static SPELLING: OnceLock<fn(&str) -> String> = OnceLock::new();

/// Something that the user can set, by a name such as `max_length`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setting<'a>(pub &'a str);

impl Setting<'_> {
    /// Has all messages show a setting as `spell` gives it, and not by its name. Only the first call counts.
    pub fn spell_with(spell: fn(&str) -> String) {
        SPELLING.get_or_init(|| spell);
    }
}

impl fmt::Display for Setting<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&SPELLING.get().map_or(self.0.into(), |spell| spell(self.0)))
    }
}

/// One change to what was asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// A setting's new value, which is empty for a switch.
    Set(Setting<'static>, String),
    /// A switch that has to go.
    Unset(Setting<'static>),
    /// Serve a GGUF file of this type.
    WeightType(QuantType),
    /// Train on another of the model's GGUF files, such as `Q4_K_M`.
    QuantisedBase(&'static str),
}

impl Change {
    pub(crate) fn set(name: &'static str, value: impl ToString) -> Self {
        Self::Set(Setting(name), value.to_string())
    }
}

/// Changes that together make a run fit. It displays as the changes alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remedy {
    /// What to change.
    pub changes: Vec<Change>,
    /// What the device then holds.
    pub total_bytes: usize,
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let words = self.changes.iter().enumerate().map(|(index, change)| match change {
            Change::Set(setting, value) => format!("{setting} {value}").trim_end().into(),
            Change::Unset(setting) => format!("without {setting}"),
            Change::WeightType(kind) => format!("a GGUF file in {kind}"),
            Change::QuantisedBase(name) => {
                let and = if index > 0 { "and " } else { "" };
                format!("{and}the model's {name} GGUF file as {}", Setting("model"))
            }
        });
        f.write_str(&Vec::from_iter(words).join(" "))
    }
}

/// Why a run does not fit, and what would make it fit.
#[derive(Clone, Debug)]
pub struct Shortage {
    /// The bytes that it needs of the memory that is too small.
    pub needed: usize,
    /// The bytes that it may have.
    pub available: usize,
    /// The device or the host that has no more, or `None` if the user has capped the memory.
    pub place: Option<String>,
    /// Each is enough alone.
    pub remedies: Vec<Remedy>,
}

impl Shortage {
    pub(crate) fn cause(&self) -> String {
        let limit = self
            .place
            .as_ref()
            .map_or(format!("{} allows", Setting("memory")), |place| format!("{place} has room for"));
        format!("this needs {}, and {limit} {}", Bytes(self.needed), Bytes(self.available))
    }
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let advice = match self.remedies[..] {
            [] => "No setting makes this model fit; use a smaller one, or a machine with more memory",
            [_] => "It would fit with:",
            _ => "It would fit with any one of:",
        };
        write!(f, "{}. {advice}", self.cause())?;
        self.remedies
            .iter()
            .try_for_each(|remedy| write!(f, "\n  {remedy} ({} on the device)", Bytes(remedy.total_bytes)))
    }
}

/// A size that displays in MiB or GiB.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0 as f64 / f64::from(1 << 20) {
            mebibytes if mebibytes < 10.0 => write!(f, "{mebibytes:.2} MiB"),
            mebibytes if mebibytes < 1024.0 => write!(f, "{mebibytes:.0} MiB"),
            mebibytes => write!(f, "{:.2} GiB", mebibytes / 1024.0),
        }
    }
}
