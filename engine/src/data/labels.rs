//! Tokenises a row, and labels what the model is to learn from it.

use std::borrow::Cow;

use super::Example;
use super::passage::{self, Passage, Reply};
use super::row::{Chat, Row};
use crate::text::turns::TurnMarks;
use crate::text::{ChatTemplate, Conversation, Message, Role, ThoughtFormat, Tokenizer, training_template};
use crate::{Error, Result};

pub(super) struct Labeller<'a> {
    tokenizer: &'a Tokenizer,
    has_template: bool,
    /// The error is kept until a row needs the template.
    chat: Result<Writer>,
    /// If the model has another template for conversations with tools.
    with_tools: Option<Result<Writer>>,
}

/// A template, and what probing it has shown.
struct Writer {
    template: ChatTemplate,
    marks: TurnMarks,
    /// The think blocks that it would drop or write twice if they were left in a reply's text.
    moved_thoughts: Vec<ThoughtFormat>,
    /// Whether it moves the system prompt or the tools as a conversation grows.
    moves_context: bool,
}

impl Writer {
    fn new(template: ChatTemplate, tokenizer: &Tokenizer) -> Result<Self> {
        let writes = ThoughtFormat::of(&template).is_some() && training_template::writes_reasoning(&template);
        let is_moved = |format: &ThoughtFormat| writes && !training_template::reads_inline_thoughts(&template, *format);
        let moved_thoughts = ThoughtFormat::ALL.into_iter().filter(is_moved).collect();
        let moves_context = passage::moves_context(&template);
        Ok(Self { marks: TurnMarks::find(&template, tokenizer)?, moved_thoughts, moves_context, template })
    }

    /// `conversation`, with such think blocks in `reasoning_content`.
    fn prepare<'c>(&self, conversation: &'c Conversation) -> Cow<'c, Conversation> {
        let mut prepared = Cow::Borrowed(conversation);
        for (index, message) in
            conversation.messages.iter().enumerate().filter(|(_, turn)| turn.role == Role::Assistant)
        {
            if let Some(format) = message.inline_thought_format().filter(|format| self.moved_thoughts.contains(format))
            {
                let (thought, answer) = message.thought_and_answer(format);
                let moved = &mut prepared.to_mut().messages[index];
                (moved.reasoning_content, moved.content) = (thought.map(String::from), answer.into());
            }
        }
        prepared
    }
}

/// A whole row, before it is cut.
#[derive(Default)]
pub(super) struct Labelled {
    pub(super) example: Example,
    /// Replies whose reasoning the template did not write.
    pub(super) reasoning_left_out: usize,
    /// Whether the template did not write the system prompt.
    pub(super) system_left_out: bool,
    /// Whether the first release gave the same template another conversation for it.
    pub(super) has_changed: bool,
}

impl<'a> Labeller<'a> {
    /// Without a `template`, the tokenizer's own is used.
    pub(super) fn new(tokenizer: &'a Tokenizer, template: Option<&'a ChatTemplate>) -> Self {
        let template = template.map_or_else(|| tokenizer.template(), Ok);
        let has_template = template.is_ok();
        let for_tools = template.as_ref().ok().and_then(|template| template.for_tools());
        Self {
            tokenizer,
            has_template,
            chat: template.and_then(|template| Writer::new(template.clone(), tokenizer)),
            with_tools: for_tools.map(|template| Writer::new(template, tokenizer)),
        }
    }

    /// The template for data with or without reasoning, unless the model's own will do.
    pub(super) fn training_template(&self, has_reasoning: bool) -> Option<ChatTemplate> {
        let adapt = |template: &ChatTemplate, writer: &Result<Writer>| match writer {
            Ok(_) if has_reasoning => training_template::with_thinking(template),
            Ok(writer) => training_template::without_thinking(template, &writer.marks),
            Err(_) => None,
        };
        let own = &self.chat.as_ref().ok()?.template;
        let adapted = adapt(own, &self.chat);
        let for_tools = adapted.as_ref().unwrap_or(own).for_tools().zip(self.with_tools.as_ref());
        for_tools.and_then(|(template, writer)| adapt(&template, writer)).map(ChatTemplate::for_any).or(adapted)
    }

    /// Whether the template writes an empty think block for a reply without reasoning.
    pub(super) fn writes_empty_thoughts(&self) -> bool {
        self.chat.as_ref().is_ok_and(|writer| training_template::empty_block(&writer.marks).is_some())
    }

    /// The conversation in `row`, if the row goes through the template.
    pub(super) fn chat_of<'r>(&self, row: &'r Row) -> Option<&'r Chat> {
        match row {
            Row::Chat(chat) => Some(chat),
            Row::Completion { prompt, chat, .. } => {
                let formatted = self.chat.as_ref().is_ok_and(|writer| prompt.contains(writer.marks.header().trim()));
                (self.has_template && !formatted).then_some(chat)
            }
            Row::Text(_) => None,
        }
    }

    /// One row, or several if a conversation has to be [split](Passage::split).
    pub(super) fn label(&self, row: &Row) -> Result<Vec<Labelled>> {
        let mut rows = match row {
            Row::Text(text) => vec![self.label_plain("", text)?],
            Row::Completion { prompt, completion, .. } if self.chat_of(row).is_none() => {
                vec![self.label_plain(prompt, completion)?]
            }
            Row::Chat(chat) | Row::Completion { chat, .. } => self.label_chat(chat)?,
        };
        for Labelled { example, .. } in &mut rows {
            if let Some(id) = self.tokenizer.without_row.filter(|id| example.tokens.contains(id)) {
                let token = self.tokenizer.spelling(id).unwrap_or_default();
                return Err(Error::Tokenizer(format!(
                    "the model has no embedding for {token}; take it out of the text"
                )));
            }
            if let Some(first) = example.labelled.first_mut() {
                *first = false;
            }
        }
        Ok(rows)
    }

    fn label_plain(&self, prompt: &str, completion: &str) -> Result<Labelled> {
        if completion.trim().is_empty() {
            return Ok(Labelled::default());
        }
        let encoding = self.tokenizer.encode_plain(&format!("{prompt}{completion}"))?;
        let mut tokens = encoding.get_ids().to_vec();
        let start = encoding.get_offsets().iter().position(|&(_, end)| end > prompt.len()).unwrap_or(tokens.len());
        let stops = self.tokenizer.stop_tokens();
        if !tokens.last().is_some_and(|last| stops.contains(last)) {
            tokens.extend(self.tokenizer.special_token("eos_token").or(stops.first().copied()));
        }
        let labelled = (0..tokens.len()).map(|index| index >= start).collect();
        Ok(Labelled { example: Example { tokens, labelled }, ..Labelled::default() })
    }

    fn label_chat(&self, chat: &Chat) -> Result<Vec<Labelled>> {
        let for_tools = self.with_tools.as_ref().filter(|_| !chat.conversation.tools.is_empty());
        let writer = for_tools.unwrap_or(&self.chat).as_ref().map_err(|cause| Error::Template(cause.to_string()))?;
        if !chat.learnt.contains(&true) {
            return Ok(vec![Labelled::default()]);
        }
        let conversation = writer.prepare(&chat.conversation);
        let has_changed = chat.has_bare_tools || for_tools.is_some() || matches!(conversation, Cow::Owned(_));
        if writer.template.is_harmony() {
            let (conversation, learnt) = passage::single_calls(&conversation, &chat.learnt);
            let passages = Passage::of_harmony(&writer.template, &conversation, &learnt)?;
            passages.iter().try_for_each(check_replies)?;
            return passages.iter().map(|passage| self.label_passage(passage, chat, true)).collect();
        }
        let (text, spans) = writer.marks.render(&writer.template, &conversation)?;
        let turns = chat.conversation.messages.iter().enumerate().filter(|(_, turn)| turn.role == Role::Assistant);
        let replies = spans.into_iter().zip(turns).map(|(span, (turn, message))| Reply { span, turn, message });
        let replies = replies.zip(&chat.learnt).filter_map(|(reply, learnt)| learnt.then_some(reply));
        let whole = Passage { text, replies: replies.collect() };
        check_replies(&whole)?;
        if writer.moves_context {
            let passages = whole.split(&writer.template, &conversation)?;
            if passages.iter().any(|passage| !whole.text.starts_with(&passage.text)) {
                return passages.iter().map(|passage| self.label_passage(passage, chat, true)).collect();
            }
        }
        Ok(vec![self.label_passage(&whole, chat, has_changed)?])
    }

    fn label_passage(&self, Passage { text, replies }: &Passage, chat: &Chat, has_changed: bool) -> Result<Labelled> {
        let encoding = self.tokenizer.encode_with_offsets(text, false)?;
        let offsets = encoding.get_offsets();
        let mut labelled = vec![false; offsets.len()];
        let mut reasoning_left_out = 0;
        for Reply { span, message, .. } in replies {
            let left_out = message.reasoning().is_some_and(|thought| !text[span.clone()].contains(thought));
            reasoning_left_out += usize::from(left_out);
            // A token that straddles the edge holds some of the reply, so it counts.
            let first = offsets.partition_point(|&(_, end)| end <= span.start);
            let count = offsets[first..].partition_point(|&(start, _)| start < span.end);
            labelled[first..first + count].fill(true);
        }
        let system = chat.conversation.messages.first().filter(|first| first.role == Role::System);
        Ok(Labelled {
            example: Example { tokens: encoding.get_ids().to_vec(), labelled },
            reasoning_left_out,
            system_left_out: system.is_some_and(|system| !text.contains(system.content.trim())),
            has_changed,
        })
    }
}

/// Refuses a reply that the template did not write in its place.
fn check_replies(Passage { text, replies }: &Passage) -> Result<()> {
    for Reply { span, message, .. } in replies {
        let written = &text[span.clone()];
        if let Some(call) = message.tool_calls.iter().find(|call| !written.contains(&call.name)) {
            return Err(Error::Template(format!(
                "the model's chat template does not write the call of the tool {:?}; use a model made for tools",
                call.name
            )));
        }
        if is_misplaced(message, written, &text[span.end..]) {
            let problem = "the model's chat template writes a reply after the end of its turn; use a newer template";
            return Err(Error::Template(problem.into()));
        }
    }
    Ok(())
}

/// Whether the text of `reply` comes `after` what was taken for it. Gemma 4's early templates end the turn after any
/// text beside a call, and then write the next reply without a header.
fn is_misplaced(reply: &Message, written: &str, after: &str) -> bool {
    let answer = reply.answer().trim();
    let starts = ThoughtFormat::ALL.map(ThoughtFormat::opening).into_iter().chain([answer]);
    let follows = starts.into_iter().any(|start| after.trim_start().starts_with(start));
    reply.tool_calls.is_empty() && !written.contains(answer) && follows
}
