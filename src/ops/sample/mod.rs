//! Draws the next tokens from logits, on the device.

mod cpu;
mod settings;

pub use settings::{Draw, Sampling};

use crate::checker::{Checker, ensure};
use crate::params::sample::{MAX_INLINE_ROWS, SampleParams, SamplePenalty, SampleRow};
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

/// Keeps a row's sum of weights, each up to 2^31, far within 64 bits.
const MAX_VOCABULARY: usize = 1 << 24;
const MAX_ROWS: usize = 1 << 20;
const MAX_PENALTIES: usize = 1 << 30;

/// Draws a token from each row of logits, on the device, so that only the ids need to be read back.
///
/// `logits` is `[rows, vocabulary]` of f32, with stride 1 along a row, and there is one [`Draw`] for each row. NaN counts as
/// minus infinity, and every id that is drawn lies within the vocabulary. The caller supplies the random numbers, so the
/// same logits and draws give the same tokens. Sampling may overwrite the logits; to draw from them again, keep a copy.
///
/// ```
/// # use lanefuse::{DType, Device, Draw, Sample, Sampling, Tensor};
/// let device = Device::open("auto")?;
/// let logits = Tensor::from_slice(&device, &[2, 3], &[0.1f32, 0.6, 0.3].map(f32::ln).repeat(2))?;
/// let tokens = Tensor::empty(&device, DType::U32, &[2])?;
///
/// // 0.7 lies past the likeliest token's 0.6, and within the next one's 0.3.
/// let draws = [Draw::new(Sampling::greedy(), 0.7), Draw::new(Sampling::unfiltered(), 0.7)];
/// Sample::new(&logits, &draws).run(&tokens)?;
/// assert_eq!(tokens.to_vec::<u32>()?, [1, 2]);
/// # Ok::<(), lanefuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until `run`"]
pub struct Sample<'a> {
    logits: &'a Tensor,
    draws: &'a [Draw],
}

impl<'a> Sample<'a> {
    /// Row `i` of `logits` goes with `draws[i]`.
    pub fn new(logits: &'a Tensor, draws: &'a [Draw]) -> Self {
        Self { logits, draws }
    }

    /// Queues the draws, which may overwrite the logits. `tokens` is `[rows]` of u32, and contiguous.
    pub fn run(self, tokens: &Tensor) -> Result<()> {
        tokens.device().run(&SampleOp { logits: self.logits, draws: self.draws, tokens })
    }
}

struct SampleOp<'a> {
    logits: &'a Tensor,
    draws: &'a [Draw],
    tokens: &'a Tensor,
}

impl Op for SampleOp<'_> {
    const NAME: &'static str = "sample";

    fn operands(&self) -> Operands<'_> {
        Operands::default().writes("logits", self.logits).writes("tokens", self.tokens)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let ([rows, vocabulary], draws) = (check.rank("logits", self.logits)?, self.draws.len());
        check.dtype("logits", self.logits, &[DType::F32])?;
        check.dense_rows("logits", self.logits)?;
        check.is("tokens", self.tokens, DType::U32, &[rows])?;
        check.contiguous("tokens", self.tokens)?;
        ensure!(check, draws == rows, "{rows} rows of logits need as many draws, but there are {draws}");
        ensure!(check, rows == 0 || vocabulary > 0, "the vocabulary is empty");
        check.at_most("the vocabulary", vocabulary, MAX_VOCABULARY)?;
        check.at_most("the number of rows", rows, MAX_ROWS)?;
        let recent = self.draws.iter().map(|draw| draw.recent.len()).sum();
        check.at_most("the number of recent tokens", recent, MAX_PENALTIES)?;
        self.draws.iter().try_for_each(Draw::validate)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let (rows, vocabulary) = (self.draws.len(), self.logits.shape()[1]);
        let numbered = self.draws.iter().enumerate();
        let penalties: Vec<_> = numbered.flat_map(|(row, draw)| draw.penalties(row, vocabulary)).collect();

        // One upload carries the rows that do not fit the launch, and then the penalties. Most steps have neither.
        let uploaded_rows = if rows > MAX_INLINE_ROWS as usize { rows } else { 0 };
        let row_words = self.draws[..uploaded_rows].iter().flat_map(|draw| {
            // SAFETY: the struct has no padding, and any bits are valid words.
            unsafe { std::mem::transmute::<SampleRow, [u32; 5]>(draw.row(vocabulary)) }
        });
        let penalty_words = penalties.iter().flat_map(|&penalty| {
            // SAFETY: as above.
            unsafe { std::mem::transmute::<SamplePenalty, [u32; 4]>(penalty) }
        });
        let bytes: Vec<_> = row_words.chain(penalty_words).flat_map(u32::to_le_bytes).collect();
        let uploaded = plan.scratch(DType::U8, &[bytes.len()])?;
        uploaded.write_bytes(&bytes)?;

        let (penalise, maxima) = (plan.kernel("sample_penalise")?, plan.kernel("sample_maxima")?);
        let (chunks, unused) = (vocabulary.div_ceil(maxima.tile[1]), Draw::new(Sampling::default(), 0.0));
        let params = SampleParams {
            logits: self.logits.pointer(),
            inline_rows: std::array::from_fn(|row| self.draws.get(row).unwrap_or(&unused).row(vocabulary)),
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
        cpu::sample(host, self.logits, self.draws, self.tokens);
        Ok(())
    }
}
