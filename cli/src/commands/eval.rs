//! `lanefuse eval`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use lanefuse_engine::data::{DataFiles, Dataset, Prompter, Question};
use lanefuse_engine::files::SamplingDefaults;
use lanefuse_engine::generate::SamplingSettings;
use lanefuse_engine::loader::Score;
use lanefuse_engine::train::defaults;
use serde_json::{Value, json};

use super::generate::answers::{AnswerFlags, progress_bar};
use super::generate::models::{ModelFlags, Opened};
use crate::data::DataFlags;
use crate::global::Global;
use crate::values::max_length;

#[derive(Args)]
pub struct Eval {
    #[command(flatten)]
    data: DataFlags,
    /// Rows are cut to this many tokens, and plain text into rows of as many [default: 1024, or the model's limit]
    #[arg(long, value_parser = max_length())]
    max_length: Option<usize>,
    /// Also answer each row with the likeliest tokens, and count the answers that equal its last reply
    #[arg(long)]
    generate: bool,
    /// Write those answers to this file as JSON Lines, and not into the report
    #[arg(long, short, value_name = "FILE", requires = "generate")]
    output: Option<PathBuf>,
    #[command(flatten)]
    answers: AnswerFlags,
    #[command(flatten)]
    models: ModelFlags,
}

/// What the answers came to.
#[derive(Default)]
struct Tally {
    /// The rows that expect a reply.
    compared: usize,
    matches: usize,
    /// The answers, unless they went to a file.
    lines: Vec<Value>,
}

impl Eval {
    pub fn run(self, global: &Global) -> Result<()> {
        self.data.check()?;
        ensure!(
            self.generate || !self.models.has_flags_of_generation(),
            "the loss is measured without a cache or speculation, so their flags need --generate"
        );
        let opened = self.models.open_with(global, |model| self.data.with_template(model))?;
        let (files, positions) = (self.data.test_files()?, opened.config().max_positions);
        let max_length = self.max_length.unwrap_or(defaults::MAX_LENGTH.min(positions));
        let Dataset { examples, report, .. } =
            Dataset::load_with_template(&files, &opened.tokenizer, None, max_length)?;
        tracing::info!("data: {report}");
        if report.longest_row.min(max_length) > positions {
            tracing::warn!("the model was made for {positions} tokens, and some rows are longer; see --max-length");
        }
        let questions = self.generate.then(|| questions(&opened, &files)).transpose()?;
        self.output.iter().try_for_each(|path| check_output(path, &files))?;

        let bar = progress_bar(examples.len(), "rows");
        let Score { loss, perplexity, tokens } = opened.models.score(&examples, |rows| bar.inc(rows as u64))?;
        drop(bar);
        let mut summary = json!({"loss": loss, "perplexity": perplexity, "tokens": tokens, "data": report});
        let mut text = format!("loss {loss:.4}, perplexity {perplexity:.3}, over {tokens} tokens");
        if let Some(questions) = questions {
            let Tally { compared, matches, lines } = self.answer(&opened, &questions)?;
            let share = matches as f64 / compared as f64;
            let shown = String::from_iter(lines.iter().map(|line| format!("{line}\n")));
            text = format!("{shown}{text}\nexact matches: {matches} of {compared} ({:.1}%)", 100.0 * share);
            summary["exact_match"] = share.into();
            summary["exact_matches"] = matches.into();
            summary["compared"] = compared.into();
            if self.output.is_none() {
                summary["answers"] = lines.into();
            }
        }
        global.report(&summary, || text)
    }

    /// Each answer is written as it comes, so those before an interruption stay.
    fn answer(&self, opened: &Opened, questions: &[Question]) -> Result<Tally> {
        let greedy = SamplingDefaults { temperature: Some(0.0), ..SamplingDefaults::default() };
        let sampling = SamplingSettings::new(greedy, SamplingDefaults::default());
        let create = |path| File::create(path).map(|file| (file, path)).with_context(|| cannot_write(path));
        let (mut file, mut tally) = (self.output.as_deref().map(create).transpose()?, Tally::default());
        self.answers.answer(opened, questions, sampling, |question, answer| {
            if let Some(expected) = &question.expected {
                tally.compared += 1;
                tally.matches += usize::from(answer.matches(expected));
            }
            let line = answer.to_json(question);
            match &mut file {
                Some((file, path)) => {
                    file.write_all(format!("{line}\n").as_bytes()).with_context(|| cannot_write(path))?
                }
                None => tally.lines.push(line),
            }
            Ok(())
        })?;
        Ok(tally)
    }
}

fn questions(opened: &Opened, files: &DataFiles) -> Result<Vec<Question>> {
    let context = opened.config().max_positions;
    let questions = Prompter { tokenizer: &opened.tokenizer, context, chat: None, system: None }.questions(files)?;
    ensure!(
        questions.iter().any(|question| question.expected.is_some()),
        "--generate compares answers with the rows' last replies, but no row ends in one"
    );
    Ok(questions)
}

/// Finds what would keep the answers from being written, before the long wait and without emptying the file.
fn check_output(path: &Path, data: &DataFiles) -> Result<()> {
    let is_output =
        |input: &PathBuf| fs::canonicalize(input).is_ok_and(|input| fs::canonicalize(path).ok() == Some(input));
    ensure!(!data.paths().iter().any(is_output), "--output would overwrite the data in {}", path.display());
    File::options().create(true).append(true).open(path).map(drop).with_context(|| cannot_write(path))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
