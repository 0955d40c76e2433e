//! Keeps a reply to a grammar, with llguidance.

use std::sync::{Arc, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::reply::MARKS;
use crate::text::Tokenizer;
use crate::{Error, Result};

/// A tokenizer's tokens as bytes. They are listed at first use, which plain requests never come to.
pub struct Vocabulary {
    tokenizer: Arc<Tokenizer>,
    factory: OnceLock<Result<ParserFactory, String>>,
}

impl Vocabulary {
    /// Costs nothing yet.
    pub fn new(tokenizer: Arc<Tokenizer>) -> Self {
        Self { tokenizer, factory: OnceLock::new() }
    }

    /// The bytes of a token, which may be part of a character. An id that has no token has none.
    pub fn bytes(&self, id: u32) -> Result<&[u8]> {
        Ok(match self.factory()?.tok_env().tok_trie().token(id) {
            _ if id as usize >= self.tokenizer.vocabulary() => &[],
            [TokTrie::SPECIAL_TOKEN_MARKER, name @ ..] if !name.is_empty() => name,
            bytes => bytes,
        })
    }

    /// Compiles a grammar in llguidance's dialect of Lark.
    pub fn constraint(&self, grammar: String) -> Result<Constraint> {
        let factory = self.factory()?;
        let mut matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(grammar)));
        matcher.compute_mask().map_err(refused)?;
        Ok(Constraint { matcher, tokens: factory.tok_env().clone() })
    }

    fn factory(&self) -> Result<&ParserFactory> {
        let made = self.factory.get_or_init(|| factory(&self.tokenizer).map_err(|cause| cause.to_string()));
        made.as_ref().map_err(|cause| Error::Setting(format!("this model's tokens cannot be read as bytes: {cause}")))
    }
}

fn factory(tokenizer: &Tokenizer) -> Result<ParserFactory, Box<dyn std::error::Error>> {
    let mut tokens = llguidance::token_bytes_from_tokenizer_json(&tokenizer.definition()?)?;
    // Grammars spell these as text, whether or not the tokenizer calls them special.
    for (id, mark) in MARKS.iter().filter_map(|mark| Some((tokenizer.token_id(mark)?, mark))) {
        tokens[id as usize] = mark.as_bytes().into();
    }
    // llguidance needs one end token, and a model has any number. It gets one that no model can draw.
    let end = tokens.len() as u32;
    tokens.push(b"\xff<end>".into());
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(end + 1, end), &tokens)));
    let mut factory = ParserFactory::new_simple(&environment)?;
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}

/// A grammar, and how far a reply has come in it.
pub struct Constraint {
    matcher: Matcher,
    tokens: TokEnv,
}

impl Constraint {
    /// Moves on by `token` if the grammar allows it, and says whether it does.
    pub fn try_push(&mut self, token: u32) -> Result<bool> {
        let trie = self.tokens.tok_trie();
        let is_text = token < trie.eos_token() && !trie.token(token).is_empty();
        Ok(is_text && self.matcher.try_consume_tokens(&[token]).map_err(refused)? == 1)
    }

    /// Whether the reply may end here.
    pub fn may_end(&mut self) -> Result<bool> {
        self.matcher.is_accepting().map_err(refused)
    }

    /// Whether nothing can follow.
    pub(super) fn is_complete(&self) -> bool {
        self.matcher.is_stopped()
    }

    /// Rules out each token that cannot come next.
    pub(super) fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let (allowed, end) = (self.matcher.compute_mask().map_err(refused)?, self.tokens.tok_trie().eos_token());
        let ruled_out = logits.iter_mut().zip(0..).filter(|&(_, token)| token >= end || !allowed.is_allowed(token));
        ruled_out.for_each(|(logit, _)| *logit = f32::NEG_INFINITY);
        Ok(())
    }
}

/// Later lines quote the grammar, which the user did not write.
fn refused(cause: impl ToString) -> Error {
    let cause = cause.to_string();
    let line = cause.lines().next().unwrap_or_default();
    let line = line.strip_prefix("at ").and_then(|placed| placed.split_once(": ")).map_or(line, |(_, what)| what);
    Error::Setting(format!("the schema cannot be enforced: {line}"))
}
