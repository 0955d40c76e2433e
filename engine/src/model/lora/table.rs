//! The embedding and the head, of which an adapter may hold trained copies: peft's `modules_to_save`.
//!
//! A copy is trained as in a full run, in the model's type.

use lanefuse::Tensor;
use lanefuse::internal::is_dry;

use crate::architecture::WeightRole::{self, Embedding, Head};
use crate::files;
use crate::model::blueprint::{Gradients, Lora};
use crate::model::builder::Builder;
use crate::model::matrix::Matrix;
use crate::model::tensors::load;
use crate::model::weight::{Group, Weight};
use crate::{Error, Result};

/// A matrix with a row for each token. It has the base model's, the adapter's copy, or both.
#[derive(Clone)]
pub struct Table {
    base: Option<Matrix>,
    copy: Option<Matrix>,
}

impl Table {
    pub fn embedding(builder: &mut Builder) -> Result<Self> {
        let is_needed = needs_base(builder, Embedding) || (builder.config.tied && needs_base(builder, Head));
        let base = is_needed.then(|| builder.matrix(&[Embedding.into()])).transpose()?;
        Self::new(builder, Embedding, base)
    }

    pub fn head(builder: &mut Builder, embedding: &Self) -> Result<Self> {
        let config = builder.config;
        if builder.stage.adapters.as_ref().map_or(config.tied, |adapters| adapters.config.leaves_tied(config)) {
            return Ok(embedding.clone());
        }
        let own = (!config.tied && needs_base(builder, Head)).then(|| builder.matrix(&[Head.into()])).transpose()?;
        Self::new(builder, Head, if config.tied { embedding.base.clone() } else { own })
    }

    fn new(builder: &mut Builder, role: WeightRole, base: Option<Matrix>) -> Result<Self> {
        if !is_copied(builder, role) {
            return Ok(Self { base, copy: None });
        }
        let (config, blueprint, device) = (builder.config, builder.blueprint, &builder.stage.device);
        let adapters = builder.stage.adapters.as_mut().expect("only an adapter has copies");
        let shape = config.shape(role.into());
        let zeros = || Tensor::zeros(device, blueprint.dtype, &shape);
        let gradient = (blueprint.gradients != Gradients::None).then(zeros).transpose()?;
        let copy = Weight { value: zeros()?, gradient };
        let original = if role == Head { config.head() } else { role.into() };
        match blueprint.lora {
            _ if is_dry(device) => {}
            Some(Lora::Saved(adapter)) => {
                load(&adapter.copy_of(config, role)?.expect("its own config lists it"), &copy.value)?;
            }
            // The base's matrix may have been quantised as it was loaded.
            _ if blueprint.has_floats_of(original) => blueprint.fill(original, 0, &copy.value)?,
            _ => {
                let tokens = Tensor::from_slice(device, &shape[..1], &Vec::from_iter(0..shape[0] as u32))?;
                base.as_ref().expect("a fresh copy needs it").gather_rows(&tokens, &copy.value)?;
            }
        }
        let name = files::Adapter::copy_name(&config.name(role.into()));
        adapters.weights.push(copy.clone().named(name, Group::of(role.into())));
        adapters.copy_gradients.extend(copy.gradient.clone());
        Ok(Self { base, copy: Some(Matrix::Dense(copy)) })
    }

    /// The matrix of a pass with the adapter, or without it.
    pub fn matrix(&self, uses_adapters: bool) -> Result<&Matrix> {
        let matrix = self.copy.as_ref().filter(|_| uses_adapters).or(self.base.as_ref());
        let problem = "the adapter has its own embedding or head, so this model cannot run without it";
        matrix.ok_or_else(|| Error::Setting(problem.into()))
    }

    /// The values of the adapter's copy.
    pub fn copy(&self) -> Option<&Tensor> {
        if let Some(Matrix::Dense(copy)) = &self.copy { Some(&copy.value) } else { None }
    }
}

fn is_copied(builder: &Builder, role: WeightRole) -> bool {
    builder.stage.adapters.as_ref().is_some_and(|adapters| adapters.config.saves(builder.config, role))
}

/// Inference has no use for a matrix that a saved copy replaces. Training may compare the model with its base.
fn needs_base(builder: &Builder, role: WeightRole) -> bool {
    let only_runs = builder.blueprint.gradients == Gradients::None;
    !(is_copied(builder, role) && only_runs && matches!(builder.blueprint.lora, Some(Lora::Saved(_))))
}
