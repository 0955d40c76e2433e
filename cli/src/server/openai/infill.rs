//! llama-server's `/infill`, which is its `/completion` with a prompt made of the text around a gap.

use lanefuse_engine::text::{Gap, InfillLayout};
use serde::Deserialize;

use crate::server::Server;
use crate::server::body::Body;
use crate::server::error::{ApiError, Result};
use crate::server::generation::Generation;

/// A piece of another file.
#[derive(Deserialize)]
struct Extra<'a> {
    filename: Option<&'a str>,
    text: &'a str,
}

/// As llama-server shares out the context: a batch for the file, room for two of the longest replies, and the rest
/// for other files. It counts "no limit" as the -1 that it is written as.
///
/// That can fill the whole context, so the prompt also leaves room for the longest reply, up to a quarter of the context.
pub fn infill_layout(context: usize, batch: usize, n_predict: i64, is_suffix_first: bool) -> InfillLayout {
    let rest = context as i128 - batch as i128 - 2 * i128::from(n_predict);
    let other_tokens = usize::try_from(rest).unwrap_or(0);
    let reply_tokens = usize::try_from(n_predict).unwrap_or(usize::MAX).min(context / 4).max(1);
    InfillLayout { max_tokens: context - reply_tokens, file_tokens: batch, other_tokens, is_suffix_first }
}

pub fn infill(server: &Server, body: &Body) -> Result<Generation> {
    let infiller = server.infiller.as_ref().map_err(ApiError::not_supported)?;
    let text = |name| body.require(name).and_then(|_| body.get::<&str>(name)).map(Option::unwrap_or_default);
    let extras: Vec<Extra> = body.get("input_extra")?.unwrap_or_default();
    let gap = Gap {
        prefix: text("input_prefix")?,
        suffix: text("input_suffix")?,
        line: body.get("prompt")?.unwrap_or_default(),
        others: extras.iter().map(|extra| (extra.filename.unwrap_or("tmp"), extra.text)).collect(),
    };
    let (prompt, end_tokens) = (infiller.prompt(&gap, server.infill_layout)?, infiller.end_tokens().into());
    Ok(Generation { prompt, end_tokens, ..Generation::default() })
}
