//! QLoRA: the types that a base model can be quantised to as it is loaded.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::architecture::{FileType, ModelConfig};
use crate::{Error, Result, Setting};

/// The mixture of types that `export` writes under the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "`FileType` describes each")]
pub enum BaseType {
    #[serde(rename = "q8_0")]
    Q8_0,
    #[serde(rename = "q6_k")]
    Q6K,
    #[serde(rename = "q5_k_m")]
    Q5KM,
    #[serde(rename = "q4_k_m")]
    Q4KM,
    #[serde(rename = "iq4_nl")]
    Iq4Nl,
}

/// The name that it is stored under.
impl fmt::Display for BaseType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

impl ModelConfig {
    /// The model as it is loaded for `base_type`. Weights that its files have quantised, such as MXFP4 experts, stay so.
    pub(super) fn with_base_type(&self, base_type: Option<BaseType>) -> Cow<'_, Self> {
        let mut config = self.in_file_type(match base_type {
            None => return Cow::Borrowed(self),
            Some(BaseType::Q8_0) => FileType::Q8_0,
            Some(BaseType::Q6K) => FileType::Q6K,
            Some(BaseType::Q5KM) => FileType::Q5KM,
            Some(BaseType::Q4KM) => FileType::Q4KM,
            Some(BaseType::Iq4Nl) => FileType::Iq4Nl,
        });
        config.quantised.extend(self.quantised.clone());
        Cow::Owned(config)
    }

    /// Whether its files have its projections quantised, and not just its routed experts.
    pub(crate) fn is_quantised(&self) -> bool {
        self.all_projections().any(|projection| self.quant_type(projection.id).is_some())
    }

    /// Refuses to quantise a model for which that would do nothing.
    pub(super) fn check_base_type(&self, base_type: Option<BaseType>) -> Result<()> {
        let problem = if base_type.is_none() {
            return Ok(());
        } else if self.is_quantised() {
            "this model is quantised already"
        } else if self.with_base_type(base_type).quantised == self.quantised {
            "no matrix of this model has rows that are a multiple of 32"
        } else {
            return Ok(());
        };
        Err(Error::Setting(format!("{problem}; drop {}", Setting("quantize_base"))))
    }
}
