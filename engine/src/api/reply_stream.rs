//! A reply: the scheduler's events as an iterator over pieces of text.

use std::collections::VecDeque;
use std::iter::FusedIterator;

use crate::generate::{Event, Finish};
use crate::reply::{Parser, Part, Shape};
use crate::text::Thinking;
use crate::{LanguageModel, Result};

/// A reply as it is generated: an iterator over its [`Piece`]s, which ends after an error.
///
/// The model runs only inside [`next`](Iterator::next), and the first call reads the whole prompt. To stop the reply,
/// stop iterating; the model is then ready for another.
///
/// ```no_run
/// # use lanefuse_engine::{ChatMessage, FinishReason, LanguageModel, Piece, ReplyOptions};
/// # let mut model = LanguageModel::open(&lanefuse::Device::open("auto")?, "Qwen/Qwen3-0.6B")?;
/// let mut reply = model.chat(&[ChatMessage::user("Count to ten.")], &ReplyOptions::new().max_tokens(500))?;
/// for piece in &mut reply {
///     match piece? {
///         Piece::Text(text) => print!("{text}"),
///         Piece::Reasoning(text) => eprint!("{text}"),
///         _ => {}
///     }
/// }
/// if reply.finish_reason() != Some(FinishReason::End) {
///     eprintln!("the reply was cut short");
/// }
/// # Ok::<(), lanefuse_engine::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "nothing is generated until the reply is read"]
pub struct Reply<'a> {
    /// `None` once the request has ended, in whichever way.
    model: Option<&'a mut LanguageModel>,
    parser: Parser,
    ready: VecDeque<Result<Piece>>,
    finish_reason: Option<FinishReason>,
}

/// A piece of a [`Reply`]. It is never empty, and holds whole characters, which may have taken several tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Piece {
    /// More of the answer.
    Text(String),
    /// More of what a model thinks before it answers, without the marks around it.
    Reasoning(String),
}

/// Why a [`Reply`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended it.
    End,
    /// It reached [`max_tokens`](crate::ReplyOptions::max_tokens).
    MaxTokens,
    /// With the prompt, it reached [`ctx_size`](LanguageModel::ctx_size).
    ContextFull,
}

impl<'a> Reply<'a> {
    /// For the request that `model` was given last.
    pub(crate) fn new(model: &'a mut LanguageModel, thinking: Thinking) -> Self {
        let parser = Parser::new(&Shape { thinking, ..Shape::default() });
        Self { model: Some(model), parser, ready: VecDeque::new(), finish_reason: None }
    }

    /// Generates the rest of the reply, and returns its [`Piece::Text`]s joined.
    pub fn text(&mut self) -> Result<String> {
        self.try_fold(String::new(), |all, piece| Ok(if let Piece::Text(text) = piece? { all + &text } else { all }))
    }

    /// Why it ended; `None` while there is more to read, and after an error.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.finish_reason.filter(|_| self.ready.is_empty())
    }

    fn receive(&mut self, event: Event) {
        match event {
            Event::Token(token) => self.ready.extend(self.parser.push(&token.text).into_iter().map(piece).map(Ok)),
            Event::Done(outcome) => {
                self.model = None;
                self.ready.extend(self.parser.finish().map(piece).map(Ok));
                self.finish_reason = Some(match outcome.finish {
                    Finish::End | Finish::Stop(_) => FinishReason::End,
                    Finish::Limit => FinishReason::MaxTokens,
                    Finish::Context => FinishReason::ContextFull,
                });
            }
            Event::Failed(error) => {
                self.model = None;
                self.ready.push_back(Err(error));
            }
        }
    }
}

/// No tools are offered, so the parser finds no calls.
fn piece(part: Part) -> Piece {
    match part {
        Part::Reasoning(text) => Piece::Reasoning(text),
        Part::Content(text) | Part::Call(text) | Part::Arguments(text) => Piece::Text(text),
    }
}

impl Iterator for Reply<'_> {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.is_empty() {
            self.model.as_mut()?.step().into_iter().for_each(|(_, event)| self.receive(event));
        }
        self.ready.pop_front()
    }
}

impl FusedIterator for Reply<'_> {}
