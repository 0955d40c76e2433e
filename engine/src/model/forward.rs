//! Forward and backward passes over whole rows, and inference with a KV cache.

use std::ops::Range;
use std::sync::Arc;

use lanefuse::internal::ops::scale;
use lanefuse::internal::{LoraRows, Span, run_pass};
use lanefuse::{DType, Device, Embedding, Sequences, Tensor};

use super::cache::{Cache, Run};
use super::norm::Stream;
use super::pass::{Indices, Mixing, Mode, Pass, PassOptions};
use super::tails::Tails;
use super::tensors::{moved, rows_of};
use super::weight::Group;
use super::{Model, layer, layer_inputs};
use crate::data::Example;
use crate::{Error, Result};

/// Some rows that have gone through a model's layers.
pub struct Forward<'a> {
    model: &'a Model,
    /// On the last stage's device, and on each earlier stage's.
    pass: Pass<'a>,
    earlier_passes: Vec<Pass<'a>>,
    /// The last layer's output.
    stream: Tensor,
    /// In training, each layer's input, and its record unless that is to be computed again.
    tape: Vec<(Tensor, Option<layer::Record>)>,
    layer_inputs: Option<layer_inputs::Record>,
    /// The embedding's row that each token's gradient goes to.
    embedding_rows: Tensor,
    /// The positions whose next token is labelled, and those tokens.
    labelled: Tensor,
    targets: Tensor,
}

impl Forward<'_> {
    /// Writes the negative log-probability of each labelled token to `out`, in f32.
    pub fn negative_log_probs(&self, out: &Tensor) -> Result<()> {
        self.model.head.score(&self.stream, [&self.labelled, &self.targets], self.pass.options.uses_adapters, None, out)
    }

    /// Adds the gradient of `sum(weights * negative_log_probs)` to the model's gradients. It writes the negative
    /// log-probabilities to `out` on its way, so an objective whose weights do not depend on them runs the head once.
    ///
    /// `on_gradient` hears of each group once its gradient is complete and the pass needs its values no more.
    pub fn backward(
        self,
        weights: &[f32],
        out: &Tensor,
        mut on_gradient: impl FnMut(Group) -> Result<()>,
    ) -> Result<()> {
        let Self { model, pass, earlier_passes, stream, mut tape, layer_inputs, embedding_rows, labelled, targets } =
            self;
        let mut gradient = stream;
        assert!(
            pass.is_training() && weights.len() == labelled.len(),
            "a backward pass needs training, and a weight for each label"
        );
        model.head.score(&gradient, [&labelled, &targets], pass.options.uses_adapters, Some(weights), out)?;
        on_gradient(Group::Head)?;
        for (at, stage) in model.stages.iter().enumerate().rev() {
            let own = earlier_passes.get(at).unwrap_or(&pass);
            gradient = moved(gradient, &stage.device)?;
            for index in stage.layers.clone().rev() {
                let (layer, (input, record)) = (&model.layers[index], tape.pop().expect("each layer has an entry"));
                let record = record.map_or_else(|| layer.record(&input.clone().into(), own), Ok)?;
                layer.backward(&input, record, &gradient, own)?;
                on_gradient(Group::Layer(index))?;
            }
            if let Some(weights) = model.layer_inputs.as_ref().filter(|_| layer_inputs.is_some()) {
                weights.return_gradients(&stage.layers, own, &pass)?;
            }
        }
        let gradient = moved(gradient, model.device())?;
        if let Some((weights, record)) = model.layer_inputs.as_ref().zip(layer_inputs) {
            weights.backward(record, &embedding_rows, &gradient, &pass)?;
        }
        if let Some(table) = model.embedding.matrix(pass.options.uses_adapters)?.trained()
            && let Some(table_gradient) = &table.gradient
        {
            model.scale_embedded(&gradient)?;
            Embedding::new(&table.value, &embedding_rows).backward(&gradient, table_gradient)?;
        }
        on_gradient(Group::Embedding)
    }
}

impl Model {
    /// Runs whole rows through the layers.
    pub fn forward(&self, rows: &[&Example], options: PassOptions) -> Result<Forward<'_>> {
        let tokens: Vec<u32> = rows.iter().flat_map(|row| &row.tokens).copied().collect();
        let lengths: Vec<usize> = rows.iter().map(|row| row.tokens.len()).collect();
        let positions: Vec<u32> = lengths.iter().flat_map(|&length| 0..length as u32).collect();
        let targets = rows.iter().flat_map(|row| row.targets()).zip(0..);
        let (labelled, targets): (Vec<u32>, Vec<u32>) = targets.filter_map(|(target, at)| Some((at, target?))).unzip();
        // transformers gives the padding token's row no gradient from look-ups, and an index past the table is skipped.
        let embedding_rows =
            tokens.iter().map(|&token| if Some(token) == self.config.padding_token { u32::MAX } else { token });
        // Everything is uploaded before the first launch, since an upload may wait for the device.
        let mut indices = Indices::default();
        let tokens_range = self.add_tokens(&tokens, &mut indices)?;
        let ranges = [indices.add(embedding_rows), indices.add(labelled), indices.add(targets)];
        let spans = Vec::from_iter(lengths.iter().copied().map(Span::whole));
        let pass_on = |device: &Device, indices: Indices| {
            let mixing = Mixing::Packed(Sequences::new(device, &lengths)?.into());
            self.pass(device, indices, &positions, &spans, mixing, options)
        };
        let mut pass = pass_on(self.device(), indices)?;
        let earlier = self.stages[..self.stages.len() - 1].iter();
        let mut earlier_passes =
            earlier.map(|stage| pass_on(&stage.device, Indices::default())).collect::<Result<Vec<_>>>()?;
        let [embedding_rows, labelled, targets] = ranges.map(|range| pass.indices(&range));

        let ((mut stream, layer_inputs), mut tape) = (self.embed(&tokens_range, &mut pass)?, Vec::new());
        for (own, stage) in earlier_passes.iter_mut().zip(&self.stages) {
            own.layer_inputs = pass.layer_inputs.clone().map(|all| moved(all, &stage.device)).transpose()?;
        }
        for (stage, own) in self.stages.iter().zip(earlier_passes.iter().chain([&pass])) {
            stream = moved(stream, &stage.device)?;
            for layer in &self.layers[stage.layers.clone()] {
                let record = layer.record(&stream.clone().into(), own)?;
                let input = std::mem::replace(&mut stream, layer.output(&record)?.finish()?);
                if let Mode::Training { checkpointing, .. } = options.mode {
                    tape.push((input, (!checkpointing).then(|| record.for_backward())));
                }
            }
        }
        Ok(Forward {
            model: self,
            pass,
            earlier_passes,
            stream,
            tape,
            layer_inputs,
            embedding_rows: embedding_rows?,
            labelled: labelled?,
            targets: targets?,
        })
    }

    /// Adds the runs' tokens to the cache. Returns the f32 logits that follow each of `wanted`, which count the tokens
    /// of all runs in order.
    pub fn infer(&self, cache: &Cache, runs: &[Run], wanted: &[u32]) -> Result<Tensor> {
        let (stream, wanted) = self.infer_stream(cache, runs, wanted)?;
        self.head.logits(stream, wanted.as_ref())
    }

    /// As [`infer`](Self::infer), but returns the last layer's output in place of the logits.
    pub(crate) fn hidden_states(&self, cache: &Cache, runs: &[Run], wanted: &[u32]) -> Result<Tensor> {
        let (stream, wanted) = self.infer_stream(cache, runs, wanted)?;
        let states = stream.finish()?;
        wanted.map_or_else(|| Ok(states.clone()), |wanted| rows_of(&states, &wanted))
    }

    /// The f32 logits that follow the `wanted` rows of some [`hidden_states`](Self::hidden_states), or all of them.
    pub(crate) fn logits(&self, states: &Tensor, wanted: Option<&Tensor>) -> Result<Tensor> {
        self.head.logits(states.clone().into(), wanted)
    }

    /// Some [`hidden_states`](Self::hidden_states) after the final norm, on the host.
    pub(crate) fn normalised(&self, states: &Tensor) -> Result<Vec<f32>> {
        Ok(self.head.normalise(states)?.to_dtype(DType::F32)?.to_vec()?)
    }

    /// The last layer's output, and the rows of it that are `wanted`, unless all are.
    fn infer_stream(&self, cache: &Cache, runs: &[Run], wanted: &[u32]) -> Result<(Stream<'_>, Option<Tensor>)> {
        let tokens: Vec<u32> = runs.iter().flat_map(|run| run.tokens).copied().collect();
        let mut layers = self.last_stage().layers.clone();
        let first_sharing = self.config.first_kv_sharing().filter(|layer| layers.contains(layer));
        let tails = first_sharing.and_then(|_| Tails::of(runs, wanted));
        let (rows, wanted) = tails.as_ref().map_or((tokens.len(), wanted), |tails| (tails.rows.len(), &tails.wanted));
        let wants_all = wanted.iter().copied().eq(0..rows as u32);

        let mut indices = Indices::default();
        let (tokens, wanted) = (self.add_tokens(&tokens, &mut indices)?, indices.add(wanted.iter().copied()));
        let kept = indices.add(tails.iter().flat_map(|tails| &tails.rows).copied());
        let pass_on = |device, runs: &[Run]| self.cached_pass(device, cache, runs, Indices::default());
        let mut last_pass = self.cached_pass(self.device(), cache, runs, indices)?;
        let pass_of_tails = tails.as_ref().map(|tails| pass_on(self.device(), &tails.runs)).transpose()?;
        let (wanted, kept) = (last_pass.indices(&wanted)?, last_pass.indices(&kept)?);

        let (mut stream, _) = self.embed(&tokens, &mut last_pass)?;
        for stage in &self.stages[..self.stages.len() - 1] {
            let mut pass = pass_on(&stage.device, runs)?;
            pass.layer_inputs = last_pass.layer_inputs.clone().map(|all| moved(all, &stage.device)).transpose()?;
            stream = self.infer_layers(&stage.layers, stream, &pass)?.finish()?;
        }
        if let Some((first, mut pass)) = first_sharing.zip(pass_of_tails) {
            stream = rows_of(&self.infer_layers(&(layers.start..first), stream, &last_pass)?.finish()?, &kept)?;
            pass.layer_inputs = last_pass.layer_inputs.as_ref().map(|all| rows_of(all, &kept)).transpose()?;
            (layers.start, last_pass) = (if kept.is_empty() { layers.end } else { first }, pass);
        }
        Ok((self.infer_layers(&layers, stream, &last_pass)?, (!wants_all).then_some(wanted)))
    }

    fn cached_pass<'a>(
        &self,
        device: &Device,
        cache: &'a Cache,
        runs: &[Run],
        mut indices: Indices,
    ) -> Result<Pass<'a>> {
        let positions: Vec<u32> = runs.iter().flat_map(|run| run.positions().map(|at| at as u32)).collect();
        let spans = Vec::from_iter(runs.iter().map(Run::span));
        let metadata = cache.attention_metadata(device, runs, &mut indices);
        let mut pass =
            self.pass(device, indices, &positions, &spans, Mixing::Cached(metadata.into()), Mode::Inference.into())?;
        if runs.iter().any(|run| !run.adapters.is_empty()) {
            let choices = runs.iter().map(|run| (run.tokens.len(), run.adapters));
            pass.lora_rows = Some(Arc::new(LoraRows::new(device, choices)?));
        }
        Ok(pass)
    }

    /// Moves `input` to the pass's device, and runs it through `layers`.
    fn infer_layers(&self, layers: &Range<usize>, input: Tensor, pass: &Pass) -> Result<Stream<'_>> {
        let input = moved(input, pass.positions.device())?;
        run_pass(pass.positions.device(), || {
            self.layers[layers.clone()].iter().try_fold(input.into(), |stream, layer| layer.infer(&stream, pass))
        })
    }

    fn pass<'a>(
        &self,
        device: &Device,
        indices: Indices,
        positions: &[u32],
        spans: &[Span],
        mixing: Mixing<'a>,
        options: PassOptions,
    ) -> Result<Pass<'a>> {
        let limit = self.positions;
        if positions.iter().any(|&position| position as usize >= limit) {
            return Err(Error::Setting(format!("a sequence is longer than the {limit} tokens that were planned for")));
        }
        let is_recurrent = self.config.mixers.iter().any(|mixer| mixer.delta_net().is_some());
        Pass::new(device, indices, positions, if is_recurrent { spans } else { &[] }, mixing, options)
    }

    fn add_tokens(&self, tokens: &[u32], indices: &mut Indices) -> Result<Range<usize>> {
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= self.config.vocabulary) {
            return Err(Error::Setting(format!(
                "token {token} lies past the vocabulary of {}",
                self.config.vocabulary
            )));
        }
        Ok(indices.add(tokens.iter().copied()))
    }

    /// The first layer's input. If each layer has an input of its own too, the pass gets those.
    fn embed(&self, tokens: &Range<usize>, pass: &mut Pass) -> Result<(Tensor, Option<layer_inputs::Record>)> {
        let tokens = &pass.indices(tokens)?;
        let stream = Tensor::empty(self.device(), self.dtype(), &[tokens.len(), self.config.hidden])?;
        self.embedding.matrix(pass.options.uses_adapters)?.gather_rows(tokens, &stream)?;
        self.scale_embedded(&stream)?;
        let record = self.layer_inputs.as_ref().map(|weights| weights.forward(tokens, &stream, pass)).transpose()?;
        Ok((stream, record.flatten()))
    }

    fn scale_embedded(&self, rows: &Tensor) -> Result<()> {
        Ok(self.config.embedding_scale.map_or(Ok(()), |factor| scale(rows, factor, None, rows))?)
    }
}
