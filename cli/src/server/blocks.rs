//! A reply as a list of blocks, each of which is thoughts, text or one call. A stream opens a block, adds to it and
//! closes it before it opens the next. Anthropic's messages and OpenAI's responses are two formats of this.

use std::mem::take;

use lanefuse_engine::generate::{Finish, Outcome, Token};
use lanefuse_engine::reply::{Parser, Part};
use serde_json::Value;

use super::completion::{Delivery, Responder};
use super::error::{ApiError, Result};
use super::random_id;

#[derive(PartialEq, Eq)]
pub enum Kind {
    Thoughts,
    Text,
    /// Of the function with this name.
    Call(String),
}

pub struct Block {
    pub kind: Kind,
    /// Its place in the reply.
    pub index: usize,
    /// Random, and without the prefix that a protocol gives it.
    pub id: String,
    /// For a call, its arguments in JSON.
    pub text: String,
    /// The tokens that were generated while it was open.
    pub tokens: usize,
    /// Whether a limit ended it.
    pub is_cut_off: bool,
}

/// How a protocol writes blocks. Each event of a stream is named by its `type`.
pub trait BlockFormat: Send + 'static {
    fn started(&self) -> Vec<Value>;
    fn opened(&self, block: &Block) -> Vec<Value>;
    fn added(&self, block: &Block, piece: &str) -> Option<Value>;
    fn closed(&self, block: &Block) -> Vec<Value>;
    fn ended(&self, blocks: &[Block], outcome: &Outcome) -> Vec<Value>;
    fn failed(&self, error: &ApiError) -> Value;
    /// Keeps a silent stream open. The last of the `blocks` so far is open.
    fn ping(&self, blocks: &[Block]) -> Value;
    /// The response that is not streamed.
    fn whole(&self, blocks: &[Block], outcome: &Outcome) -> Value;
    /// Adds to an event its place in the stream, if the protocol has a member for that.
    fn number(_event: &mut Value, _place: usize) {}
}

pub struct BlockReply<F> {
    format: F,
    delivery: Delivery,
    parser: Parser,
    /// The last one is open.
    blocks: Vec<Block>,
    /// A stream's text that is yet to be sent, and how many events the stream has had.
    unsent: String,
    events: usize,
}

impl<F: BlockFormat> BlockReply<F> {
    pub fn new(format: F, parser: Parser, delivery: Delivery) -> Self {
        Self { format, delivery, parser, blocks: Vec::new(), unsent: String::new(), events: 0 }
    }

    fn add_part(&mut self, part: Part) {
        let open = self.blocks.last().map(|block| &block.kind);
        let (next, piece) = match part {
            Part::Reasoning(piece) => ((open != Some(&Kind::Thoughts)).then_some(Kind::Thoughts), piece),
            Part::Content(piece) => ((open != Some(&Kind::Text)).then_some(Kind::Text), piece),
            Part::Call(name) => (Some(Kind::Call(name)), String::new()),
            Part::Arguments(piece) => (None, piece),
        };
        if let Some(kind) = next {
            self.queue(F::closed);
            let (index, id) = (self.blocks.len(), random_id());
            self.blocks.push(Block { kind, index, id, text: String::new(), tokens: 0, is_cut_off: false });
            self.queue(F::opened);
        }
        if let Some(block) = self.blocks.last_mut().filter(|_| !piece.is_empty()) {
            block.text += &piece;
            self.queue(|format, block| Vec::from_iter(format.added(block, &piece)));
        }
    }

    fn finish(&mut self, outcome: &Outcome) {
        if let Some(part) = self.parser.finish() {
            self.add_part(part);
        }
        if let Some(block) = self.blocks.last_mut() {
            block.is_cut_off = matches!(outcome.finish, Finish::Limit | Finish::Context);
        }
        self.queue(F::closed);
    }

    /// Queues some events about the open block, if there is one and the reply is streamed.
    fn queue(&mut self, events: impl FnOnce(&F, &Block) -> Vec<Value>) {
        if let Some(block) = self.blocks.last().filter(|_| self.delivery.stream) {
            self.unsent = self.unsent_and(events(&self.format, block));
        }
    }

    /// Compact JSON has no line break, so no text can end its event early.
    fn unsent_and(&mut self, events: impl IntoIterator<Item = Value>) -> String {
        let mut text = take(&mut self.unsent);
        for mut event in events {
            F::number(&mut event, self.events);
            self.events += 1;
            text += &format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap_or_default());
        }
        text
    }
}

impl<F: BlockFormat> Responder for BlockReply<F> {
    fn delivery(&self) -> Delivery {
        self.delivery
    }

    fn add(&mut self, token: Token) -> Result<()> {
        self.parser.push(&token.text).into_iter().for_each(|part| self.add_part(part));
        if let Some(block) = self.blocks.last_mut() {
            block.tokens += 1;
        }
        Ok(())
    }

    fn opening(&mut self) -> String {
        self.unsent_and(self.format.started())
    }

    fn unsent(&mut self) -> String {
        take(&mut self.unsent)
    }

    fn closing(&mut self, outcome: &Outcome) -> String {
        self.finish(outcome);
        self.unsent_and(self.format.ended(&self.blocks, outcome))
    }

    fn failure(&mut self, error: &ApiError) -> String {
        self.unsent_and([self.format.failed(error)])
    }

    fn ping(&mut self) -> String {
        self.unsent_and([self.format.ping(&self.blocks)])
    }

    fn whole(&mut self, outcome: &Outcome) -> Value {
        self.finish(outcome);
        self.format.whole(&self.blocks, outcome)
    }
}
