//! Draws the next tokens from logits, on the device.

mod cpu;

use crate::checker::{Checker, ensure};
use crate::params::sample::{MAX_INLINE_ROWS, SampleParams, SamplePenalty, SampleRow};
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

/// Keeps a row's sum of weights, each up to 2^31, far within 64 bits.
const MAX_VOCABULARY: usize = 1 << 24;
const MAX_ROWS: usize = 1 << 20;
const MAX_PENALTIES: usize = 1 << 30;

/// How to draw one token. The meanings, the defaults and the order in which the fields apply are llama.cpp's.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// Divides a recent token's logit if that is positive, and multiplies it otherwise.
    pub repeat_penalty: f32,
    /// Is taken from a token's logit for each time that it occurs in `recent`.
    pub frequency_penalty: f32,
    /// Is taken from each recent token's logit once.
    pub presence_penalty: f32,
    /// The tokens that the penalties look at. Ids past the vocabulary have no effect.
    pub recent: Vec<u32>,
    /// Keeps this many of the likeliest tokens, with lower ids first among equals; 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest of the likeliest that hold this part of the remaining probability; 1 keeps all.
    pub top_p: f32,
    /// Keeps the tokens that are at least this likely, relative to the likeliest; 0 keeps all.
    pub min_p: f32,
    /// Divides the remaining logits. At 0 or less the likeliest token is taken, the lowest id among equals.
    pub temperature: f32,
    /// A random number in `[0, 1)`: the draw's place among the remaining tokens, likeliest first.
    pub uniform: f32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            repeat_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            recent: Vec::new(),
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            temperature: 0.8,
            uniform: 0.0,
        }
    }
}

impl Sampling {
    /// Refuses settings that have no meaning, as [`sample`] does. A server calls this before a request joins a batch.
    pub fn validate(&self) -> Result<()> {
        let check = Checker(Sample::NAME);
        for (name, value) in [
            ("repeat_penalty", self.repeat_penalty),
            ("frequency_penalty", self.frequency_penalty),
            ("presence_penalty", self.presence_penalty),
            ("top_p", self.top_p),
            ("min_p", self.min_p),
            ("temperature", self.temperature),
        ] {
            ensure!(check, value.is_finite(), "{name} must be finite, but is {value}");
        }
        let Self { repeat_penalty, uniform, .. } = *self;
        let positive = repeat_penalty > 0.0;
        ensure!(check, positive, "repeat_penalty must be positive (1 is off), but is {repeat_penalty}");
        ensure!(check, (0.0..1.0).contains(&uniform), "uniform must lie in [0, 1), but is {uniform}");
        Ok(())
    }

    fn row(&self, vocabulary: usize) -> SampleRow {
        // The cast saturates.
        let fraction = |part: f32| (f64::from(part) * 2f64.powi(32)) as u32;
        SampleRow {
            top_k: if self.top_k < vocabulary { self.top_k as u32 } else { 0 },
            top_p_fraction: fraction(self.top_p),
            draw_fraction: fraction(self.uniform),
            log_min_p: self.min_p.max(0.0).ln(),
            inverse_temperature: if self.temperature > 0.0 { self.temperature.recip() } else { 0.0 },
        }
    }

    /// One for each token that occurs in `recent`.
    fn penalties(&self, row: usize, vocabulary: usize) -> Vec<SamplePenalty> {
        if (self.repeat_penalty, self.frequency_penalty, self.presence_penalty) == (1.0, 0.0, 0.0) {
            return Vec::new();
        }
        let mut recent: Vec<_> = self.recent.iter().copied().filter(|&token| (token as usize) < vocabulary).collect();
        recent.sort_unstable();
        let penalty = |occurrences: &[u32]| SamplePenalty {
            row: row as u32,
            token: occurrences[0],
            repeat: self.repeat_penalty,
            subtract: occurrences.len() as f32 * self.frequency_penalty + self.presence_penalty,
        };
        recent.chunk_by(u32::eq).map(penalty).collect()
    }
}

/// Queues the draw of `tokens`, `[rows]` of u32, from `logits`, `[rows, vocabulary]` of f32, with one of `settings` for
/// each row. The logits may be overwritten. NaN counts as minus infinity, and every id lies within the vocabulary.
pub fn sample(logits: &Tensor, settings: &[Sampling], tokens: &Tensor) -> Result<()> {
    tokens.device().run(&Sample { logits, settings, tokens })
}

struct Sample<'a> {
    logits: &'a Tensor,
    settings: &'a [Sampling],
    tokens: &'a Tensor,
}

impl Op for Sample<'_> {
    const NAME: &'static str = "sample";

    fn operands(&self) -> Operands<'_> {
        Operands::default().writes("logits", self.logits).writes("tokens", self.tokens)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let ([rows, vocabulary], settings) = (check.rank("logits", self.logits)?, self.settings.len());
        check.dtype("logits", self.logits, &[DType::F32])?;
        check.dense_rows("logits", self.logits)?;
        check.is("tokens", self.tokens, DType::U32, &[rows])?;
        check.contiguous("tokens", self.tokens)?;
        ensure!(check, settings == rows, "{rows} rows of logits need as many settings, but there are {settings}");
        ensure!(check, rows == 0 || vocabulary > 0, "the vocabulary is empty");
        check.at_most("the vocabulary", vocabulary, MAX_VOCABULARY)?;
        check.at_most("the number of rows", rows, MAX_ROWS)?;
        let recent = self.settings.iter().map(|settings| settings.recent.len()).sum();
        check.at_most("the number of recent tokens", recent, MAX_PENALTIES)?;
        self.settings.iter().try_for_each(Sampling::validate)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let (rows, vocabulary) = (self.settings.len(), self.logits.shape()[1]);
        let numbered = self.settings.iter().enumerate();
        let penalties: Vec<_> = numbered.flat_map(|(row, settings)| settings.penalties(row, vocabulary)).collect();

        // One upload carries the rows that do not fit the launch, and then the penalties. Most steps have neither.
        let uploaded_rows = if rows > MAX_INLINE_ROWS as usize { rows } else { 0 };
        let row_words = self.settings[..uploaded_rows].iter().flat_map(|settings| {
            // SAFETY: the struct has no padding, and any bits are valid words.
            unsafe { std::mem::transmute::<SampleRow, [u32; 5]>(settings.row(vocabulary)) }
        });
        let penalty_words = penalties.iter().flat_map(|&penalty| {
            // SAFETY: as above.
            unsafe { std::mem::transmute::<SamplePenalty, [u32; 4]>(penalty) }
        });
        let bytes: Vec<_> = row_words.chain(penalty_words).flat_map(u32::to_le_bytes).collect();
        let uploaded = plan.scratch(DType::U8, &[bytes.len()])?;
        uploaded.write_bytes(&bytes)?;

        let (penalise, maxima) = (plan.kernel("sample_penalise")?, plan.kernel("sample_maxima")?);
        let (chunks, unused) = (vocabulary.div_ceil(maxima.tile[1]), Sampling::default());
        let params = SampleParams {
            logits: self.logits.pointer(),
            inline_rows: std::array::from_fn(|row| self.settings.get(row).unwrap_or(&unused).row(vocabulary)),
            rows: Tensor::pointer_or_null((uploaded_rows > 0).then_some(&uploaded)),
            penalties: uploaded.pointer::<SampleRow>().wrapping_add(uploaded_rows).cast(),
            maxima: plan.scratch(DType::U8, &[rows, chunks, maxima.threads, size_of::<u64>()])?.pointer(),
            tokens: self.tokens.pointer(),
            row_stride: self.logits.strides()[0] as i64,
            vocabulary: vocabulary as u32,
            chunks: chunks as u32,
            penalty_count: penalties.len() as u32,
        };
        plan.launch(penalise, [penalties.len().div_ceil(penalise.threads), 1, 1], params)?;
        plan.moves([self.logits]);
        plan.launch(maxima, [rows, chunks, 1], params)?;
        plan.launch(plan.kernel("sample_draw")?, [rows, 1, 1], params)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        cpu::sample(host, self.logits, self.settings, self.tokens);
        Ok(())
    }
}
