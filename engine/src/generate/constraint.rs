//! Keeps a reply to a grammar, with llguidance.

use std::panic::resume_unwind;
use std::sync::{Arc, LazyLock, OnceLock};
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::reply::{MARKS, Shape, ThoughtBudget};
use crate::text::Tokenizer;
use crate::{Error, Result, cancel};

/// A schema is measured and compiled by recursion. This is enough for the deepest one that the limits allow.
const STACK_BYTES: usize = 32 << 20;

/// With a token for each byte, which is enough to see whether a grammar compiles.
static BYTE_FACTORY: LazyLock<Option<ParserFactory>> =
    LazyLock::new(|| quiet_factory(&ApproximateTokEnv::single_byte_env()).ok());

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
        let matcher = Some(compile(factory, grammar)?);
        Ok(Constraint { matcher, tokens: factory.tok_env().clone(), is_strict: true, budget: None })
    }

    /// What keeps a reply to `shape`, unless any text will do. The reply's own schema is enforced or refused. Of a tool's
    /// schema, what cannot be enforced is left out.
    pub fn constraint_for(&self, shape: &Shape) -> Result<Option<Constraint>> {
        if shape.allows_any_text() {
            return cancel::check().map(|()| None);
        }
        on_large_stack(|| self.compile_or_loosen(shape))?.unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn compile_or_loosen(&self, shape: &Shape) -> Result<Option<Constraint>> {
        let attempt = |shape: &Shape| {
            cancel::check()?;
            let constraint = shape.grammar()?.map(|grammar| self.constraint(grammar)).transpose()?;
            Ok(constraint.map(|constraint| Constraint { is_strict: shape.schema.is_some(), ..constraint }))
        };
        let mut shape = shape.with_safe_schemas()?;
        let mut outcome = attempt(&shape);
        if outcome.is_err() && shape.calls.is_some() {
            shape.loosen_faulty_tools(|shape| match (&*BYTE_FACTORY, shape.grammar()) {
                (Some(factory), Ok(Some(grammar))) => compile(factory, grammar).is_ok(),
                _ => false,
            })?;
            outcome = attempt(&shape);
            for wholly in [false, true] {
                if outcome.is_err() {
                    shape.loosen_all_tools(wholly);
                    outcome = attempt(&shape);
                }
            }
        }
        outcome
    }

    /// `constraint`, made to end the thoughts of a reply of this `shape` after so many `tokens`.
    pub fn limit_thoughts(
        &self,
        constraint: Option<Constraint>,
        shape: &Shape,
        tokens: usize,
    ) -> Result<Option<Constraint>> {
        let Some(format) = shape.thinking.format() else { return Ok(constraint) };
        let environment = self.factory()?.tok_env();
        let closing = environment.tok_trie().greedy_tokenize(format.interruption().as_bytes());
        let any_text = || Constraint { matcher: None, tokens: environment.clone(), is_strict: true, budget: None };
        let budget = Some(ThoughtBudget::new(shape, tokens, closing));
        Ok(Some(Constraint { budget, ..constraint.unwrap_or_else(any_text) }))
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
    quiet_factory(&environment)
}

fn quiet_factory(environment: &TokEnv) -> Result<ParserFactory, Box<dyn std::error::Error>> {
    let mut factory = ParserFactory::new_simple(environment)?;
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}

fn compile(factory: &ParserFactory, grammar: String) -> Result<Matcher> {
    cancel::check()?;
    let work = || {
        let mut matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(grammar)));
        matcher.compute_mask().map_err(refused)?;
        Ok(matcher)
    };
    on_large_stack(work)?.unwrap_or_else(|_| Err(refused("its compiler failed")))
}

/// Runs `work` on a thread with a large stack, where it is cancelled with the caller's. The inner error is its panic.
fn on_large_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<thread::Result<T>> {
    let cancellation = cancel::watched();
    thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, || cancellation.watch(work));
        Ok(thread.map_err(refused)?.join())
    })
}

/// A grammar, and how far a reply has come in it.
#[derive(Clone)]
pub struct Constraint {
    /// `None` allows any text, as it does once the grammar has been given up.
    matcher: Option<Matcher>,
    tokens: TokEnv,
    /// Some schemas prove too costly, or impossible, only in the middle of a reply. Whether that is an error.
    is_strict: bool,
    budget: Option<ThoughtBudget>,
}

impl Constraint {
    /// Moves on by `token` if the grammar allows it, and says whether it does.
    pub fn try_push(&mut self, token: u32) -> Result<bool> {
        let trie = self.tokens.tok_trie();
        let is_text = token < trie.eos_token() && !trie.token(token).is_empty();
        let is_taken = is_text
            && self.forced().is_none_or(|forced| forced == token)
            && self.ask(|matcher| matcher.try_consume_tokens(&[token]))?.is_none_or(|consumed| consumed == 1);
        if let Some(budget) = self.budget.as_mut().filter(|_| is_taken) {
            budget.push(self.tokens.tok_trie().token(token));
        }
        Ok(is_taken)
    }

    /// Whether the reply may end here.
    pub fn may_end(&mut self) -> Result<bool> {
        Ok(self.forced().is_none() && self.ask(Matcher::is_accepting)?.unwrap_or(true))
    }

    /// Whether nothing can follow.
    pub(super) fn is_complete(&self) -> bool {
        self.matcher.as_ref().is_some_and(Matcher::is_stopped)
    }

    /// Rules out each token that cannot come next.
    pub(super) fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let (allowed, forced, trie) = (self.ask(Matcher::compute_mask)?, self.forced(), self.tokens.tok_trie());
        let is_allowed = |token: u32| {
            token < trie.eos_token()
                && forced.is_none_or(|forced| forced == token)
                && allowed.as_ref().map_or_else(|| !trie.token(token).is_empty(), |allowed| allowed.is_allowed(token))
        };
        let ruled_out = logits.iter_mut().zip(0..).filter(|&(_, token)| !is_allowed(token));
        ruled_out.for_each(|(logit, _)| *logit = f32::NEG_INFINITY);
        Ok(())
    }

    /// Lets the rest of the reply be any text, because of `cause`; or returns that as the error, if it is strict.
    pub(super) fn give_up(&mut self, cause: Error) -> Result<()> {
        if self.is_strict || self.matcher.take().is_none() {
            return Err(cause);
        }
        tracing::warn!("the rest of a reply is not kept to its tools' schemas: {cause}");
        Ok(())
    }

    fn forced(&self) -> Option<u32> {
        self.budget.as_ref()?.forced()
    }

    fn ask<T, E: ToString>(&mut self, question: impl FnOnce(&mut Matcher) -> Result<T, E>) -> Result<Option<T>> {
        match self.matcher.as_mut().map(question).transpose() {
            Ok(answer) => Ok(answer),
            Err(cause) => self.give_up(refused(cause)).map(|()| None),
        }
    }
}

/// Later lines quote the grammar, which the user did not write.
fn refused(cause: impl ToString) -> Error {
    let cause = cause.to_string();
    let line = cause.lines().next().unwrap_or_default();
    let line = line.strip_prefix("at ").and_then(|placed| placed.split_once(": ")).map_or(line, |(_, what)| what);
    Error::Setting(format!("the schema cannot be enforced: {line}"))
}
