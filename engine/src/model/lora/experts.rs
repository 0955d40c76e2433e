//! LoRA on routed experts: `y[row] += scale * x[row] A[expert]' B[expert]'`, as products that are grouped by expert.
//!
//! peft's B is `[outputs, rank, experts]`. Here it is `[experts, rank, outputs]`, like A, so that an expert's matrix lies
//! in one piece and has wide rows whatever the rank. To the optimiser both are matrices with peft's rows and columns,
//! though B is transposed, which changes none of its results.

use lanefuse::internal::{Assignment, ExpertInput, is_dry};
use lanefuse::{DType, Matmul, Tensor};

use super::Adapters;
use crate::Result;
use crate::architecture::WeightRole;
use crate::files::{self, ExpertTarget};
use crate::formats::Floats;
use crate::model::blueprint::Lora;
use crate::model::builder::Builder;
use crate::model::linear::aligned_rows;
use crate::model::tensors::{bytes, empty_like, load, moved};
use crate::model::weight::{Group, Weight};

/// The adapters of one matrix of each of a layer's experts.
pub struct ExpertAdapter {
    a: Weight,
    b: Weight,
    scale: f32,
}

pub struct ExpertRecord {
    input: Tensor,
    /// Whether `input` has a row for each token, and not for each of the assignment's rows.
    is_by_token: bool,
    low_rank: Tensor,
}

impl ExpertAdapter {
    /// The adapter of the experts' weight that has `role` in `layer`, if that is a target.
    pub fn new(builder: &mut Builder, layer: usize, role: WeightRole) -> Result<Option<Self>> {
        let (Some(adapters), Some(lora)) = (&mut builder.stage.adapters, builder.blueprint.lora) else {
            return Ok(None);
        };
        let target = adapters.config.expert_targets(builder.config, layer).into_iter().find(|of| of.id.role == role);
        target.map(|target| adapters.add_experts(&target, lora)).transpose()
    }

    /// Adds its part to `output`, which has the assignment's rows.
    pub fn add_to(&self, assignment: &Assignment, input: ExpertInput, output: &Tensor) -> Result<ExpertRecord> {
        let device = self.a.value.device();
        let (ExpertInput::Tokens(tensor) | ExpertInput::Rows(tensor)) = input;
        let (is_by_token, input) = (matches!(input, ExpertInput::Tokens(_)), moved(tensor.clone(), device)?);
        // Experts that stay on the host are computed there, while their adapters are on the GPU.
        let is_elsewhere = output.device() != device;
        let assignment = if is_elsewhere { &assignment.copy_to(device)? } else { assignment };
        let sum = moved(output.clone(), device)?;

        let record = ExpertRecord { input, is_by_token, low_rank: aligned_rows(&sum, self.a.value.shape()[1])? };
        assignment.grouped(Matmul::new(&record.rows(assignment)?, &self.a.value.t()?)).run(&record.low_rank)?;
        assignment.grouped(Matmul::new(&record.low_rank, &self.b.value)).scale(self.scale).addend(&sum).run(&sum)?;
        if is_elsewhere {
            output.write_bytes(&bytes(&sum)?)?;
        }
        Ok(record)
    }

    /// Adds to its own gradients, and to the input's. Both of those given have the assignment's rows.
    pub fn backward(
        &self,
        assignment: &Assignment,
        record: &ExpertRecord,
        output_gradient: &Tensor,
        input_gradient: &Tensor,
    ) -> Result<()> {
        let add = |a: &Tensor, b: &Tensor, scale, sum: &Tensor| {
            assignment.grouped(Matmul::new(a, b)).scale(scale).addend(sum).run(sum)
        };
        let [a_gradient, b_gradient] = [&self.a, &self.b].map(|of| of.gradient.as_ref().expect("it is trained"));
        let low_rank_gradient = aligned_rows(output_gradient, record.low_rank.shape()[1])?;
        let b = self.b.value.t()?;
        assignment.grouped(Matmul::new(output_gradient, &b)).scale(self.scale).run(&low_rank_gradient)?;
        add(&record.low_rank.t()?, output_gradient, self.scale, b_gradient)?;
        add(&low_rank_gradient.t()?, &record.rows(assignment)?, 1.0, a_gradient)?;
        Ok(add(&low_rank_gradient, &self.a.value, 1.0, input_gradient)?)
    }
}

impl ExpertRecord {
    /// The input of each of the assignment's rows. Tokens are spread anew each time, since their rows are many.
    fn rows(&self, assignment: &Assignment) -> Result<Tensor> {
        if !self.is_by_token {
            return Ok(self.input.clone());
        }
        let rows = empty_like(&self.input, &[assignment.rows(), self.input.shape()[1]])?;
        assignment.spread(&self.input, &rows)?;
        Ok(rows)
    }
}

impl Adapters {
    fn add_experts(&mut self, target: &ExpertTarget, lora: Lora) -> Result<ExpertAdapter> {
        let ExpertTarget { shape: [experts, outputs, inputs], rank, scale, .. } = *target;
        let (master_a, a) = self.take([experts * rank, inputs])?;
        let (master_b, b) = self.take([experts * rank, outputs])?;
        match lora {
            _ if is_dry(a.value.device()) => {}
            Lora::Saved(adapter) => {
                let saved = adapter.of_experts(target)?;
                load(&saved.a, &master_a.value)?;
                let b = reverse_axes(&saved.b.to_f32(), [outputs, rank, experts]);
                master_b.value.write_bytes(&DType::F32.encode(&b))?;
            }
            Lora::Fresh(_, seed) => self.draw(&master_a.value, seed)?,
        }
        let [a_name, b_name] = files::Adapter::tensor_names(&target.module);
        let group = Group::of(target.id);
        self.weights.extend([master_a.named(a_name, group), master_b.named(b_name, group)]);
        let by_expert = |weight: Weight| weight.view(|all| all.unflatten(0, rank));
        Ok(ExpertAdapter { a: by_expert(a)?, b: by_expert(b)?, scale })
    }
}

/// The bytes of the `trained` B of `target`, as peft's file has them.
pub fn b_as_stored(target: &ExpertTarget, trained: &Tensor) -> Result<Vec<u8>> {
    let [experts, outputs, _] = target.shape;
    let bytes = DType::F32.encode(&reverse_axes(&trained.to_vec()?, [experts, target.rank, outputs]));
    Ok(target.order.map(|order| order.store(&bytes, outputs)).unwrap_or(bytes))
}

/// From `[first, middle, last]` to `[last, middle, first]`.
fn reverse_axes(values: &[f32], [first, middle, last]: [usize; 3]) -> Vec<f32> {
    let starts = (0..last).flat_map(|k| (0..middle).map(move |j| j * last + k));
    starts.flat_map(|start| (0..first).map(move |i| values[i * middle * last + start])).collect()
}
