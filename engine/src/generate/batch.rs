//! Answers many prompts at once, and hands the answers on in the prompts' order.

use std::collections::VecDeque;

use serde_json::{Value, json};

use super::{Event, Finish, Request, RequestId, SamplingSettings, Scheduler, Vocabulary};
use crate::data::Question;
use crate::reply::{Parser, Part};
use crate::text::Message;
use crate::{Error, Result};

/// How prompts are answered.
#[derive(Clone, Copy)]
pub struct Answering<'a> {
    /// For the grammars of schemas and tool calls.
    pub vocabulary: &'a Vocabulary,
    /// With a seed, every prompt gets that one, as if it were asked alone.
    pub sampling: SamplingSettings,
    /// The most tokens of an answer.
    pub max_tokens: usize,
}

/// What a model replied, taken apart.
#[derive(Clone, Debug, Default)]
pub struct Answer {
    text: String,
    reasoning: String,
    /// Each call's function, and its arguments in JSON.
    calls: Vec<(String, String)>,
    tokens: usize,
    finish: Option<Finish>,
}

struct Pending {
    id: RequestId,
    parser: Parser,
    answer: Answer,
}

impl Answering<'_> {
    /// The scheduler's request for `question`.
    pub fn request(&self, question: &Question) -> Result<Request> {
        let request = Request::new(question.tokens.clone(), self.max_tokens, self.sampling.sampler()?);
        Ok(Request { constraint: self.vocabulary.constraint_for(&question.shape)?, ..request })
    }

    /// Keeps the slots of `scheduler`, which must be idle, busy until each of `questions` has been given to `accept`.
    pub fn run<E: From<Error>>(
        &self,
        scheduler: &mut Scheduler,
        questions: &[Question],
        mut accept: impl FnMut(&Question, Answer) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut pending, mut accepted) = (VecDeque::<Pending>::new(), 0);
        let mut free_slots = scheduler.load().slots.len();
        let numbered = |index: usize, cause: Error| Error::Setting(format!("prompt {}: {cause}", index + 1));
        while accepted < questions.len() {
            while free_slots > 0
                && let Some(question) = questions.get(accepted + pending.len())
            {
                let id = self.request(question).and_then(|request| scheduler.submit(request));
                let id = id.map_err(|cause| numbered(accepted + pending.len(), cause))?;
                pending.push_back(Pending { id, parser: Parser::new(&question.shape), answer: Answer::default() });
                free_slots -= 1;
            }
            for (id, event) in scheduler.step() {
                let index = pending.partition_point(|earlier| earlier.id < id);
                let Pending { parser, answer, .. } = &mut pending[index];
                match event {
                    Event::Token(token) => answer.add(parser.push(&token.text)),
                    Event::Done(outcome) => {
                        answer.add(parser.finish());
                        (answer.tokens, answer.finish) = (outcome.timings.predicted, Some(outcome.finish));
                        free_slots += 1;
                    }
                    Event::Failed(cause) => return Err(numbered(accepted + index, cause).into()),
                }
            }
            while let Some(Pending { answer, .. }) = pending.pop_front_if(|first| first.answer.finish.is_some()) {
                accept(&questions[accepted], answer)?;
                accepted += 1;
            }
        }
        Ok(())
    }
}

impl Answer {
    fn add(&mut self, parts: impl IntoIterator<Item = Part>) {
        for part in parts {
            match (part, self.calls.last_mut()) {
                (Part::Reasoning(text), _) => self.reasoning += &text,
                (Part::Call(name), _) => self.calls.push((name, String::new())),
                (Part::Arguments(text), Some((_, arguments))) => *arguments += &text,
                (Part::Content(text) | Part::Arguments(text), _) => self.text += &text,
            }
        }
    }

    /// Whether it was stopped by a limit, before the model had ended it.
    pub fn is_cut(&self) -> bool {
        matches!(self.finish, Some(Finish::Limit | Finish::Context))
    }

    /// Whether it is whole, and has the text and the calls of `expected`. Thoughts and the space around the text do
    /// not count.
    pub fn matches(&self, expected: &Message) -> bool {
        !self.is_cut() && self.text.trim() == expected.answer().trim() && self.parsed_calls() == calls_of(expected)
    }

    /// Its line in a file of answers.
    pub fn to_json(&self, question: &Question) -> Value {
        let mut line = json!({"prompt": question.text, "completion": self.text});
        if !self.reasoning.trim().is_empty() {
            line["reasoning_content"] = self.reasoning.trim().into();
        }
        if !self.calls.is_empty() {
            line["tool_calls"] = self.parsed_calls().into();
        }
        line["finish_reason"] = if self.is_cut() { "length" } else { "stop" }.into();
        line["completion_tokens"] = self.tokens.into();
        if let Some(expected) = &question.expected {
            line["expected"] = expected.answer().into();
            if !expected.tool_calls.is_empty() {
                line["expected_tool_calls"] = calls_of(expected).into();
            }
            line["exact_match"] = self.matches(expected).into();
        }
        line
    }

    /// The arguments of a call that was cut stay a string.
    fn parsed_calls(&self) -> Vec<Value> {
        let parsed = |text: &str| text.parse().unwrap_or_else(|_| Value::from(text));
        self.calls.iter().map(|(name, arguments)| json!({"name": name, "arguments": parsed(arguments)})).collect()
    }
}

fn calls_of(message: &Message) -> Vec<Value> {
    message.tool_calls.iter().map(|call| json!({"name": call.name, "arguments": call.arguments})).collect()
}
