//! Finds the assistant's turns in the text that a chat template writes.
//!
//! Nothing here knows a particular template. Rendering a few probe conversations shows what the template puts before
//! a reply and after it, and those marks are then looked for in each real conversation. The replies' own text is never
//! searched for, so it may occur elsewhere too, and the template may trim or rewrite it.

use std::ops::Range;

use serde_json::{Value, json};

use super::{ChatTemplate, Conversation, Message, Role, ThoughtFormat, Tokenizer, ToolCall};
use crate::{Error, Result};

/// The texts of a probe's turns: user, assistant, user, assistant. No template has them, and none alters them.
pub(crate) const PROBES: [&str; 4] = ["Qzxjone", "Qzxjtwo", "Qzxjthree", "Qzxjfour"];

/// The id of a probe's call.
const PROBE_ID: &str = "call00001";

/// What a template writes around the assistant's turns.
pub(crate) struct TurnMarks {
    /// What opens a reply: after the user, and then after a tool's result if that differs.
    headers: Vec<String>,
    /// What the generation prompt adds to the header, such as `<think>`. The model is never asked to write it.
    pub(super) prefill: String,
    /// What the template puts between the header and a last reply without reasoning.
    pub(super) last_reply_opening: String,
    /// What the model writes to end its turn, the template's usual choice first.
    ends: Vec<String>,
    /// For a template with no end token: what leads from a reply to the user's next turn.
    separator: Option<String>,
    /// Whether no known end comes between a tool call and its result, which would then be taken for part of the reply.
    calls_run_on: bool,
    /// What comes between the end of a call and its result, up to any id.
    result_opening: Option<String>,
}

impl TurnMarks {
    pub(crate) fn find(template: &ChatTemplate, tokenizer: &Tokenizer) -> Result<Self> {
        let roles = [Role::User, Role::Assistant].into_iter().cycle();
        let messages = Vec::from_iter(roles.zip(PROBES).map(|(role, text)| Message::new(role, text)));
        let question = Conversation::from(messages[..1].to_vec());
        let (asked, prompt) = (template.render(&question)?, template.render_prompt(&question)?);
        let whole = template.render(&messages.into())?;
        let unclear = || Error::Template("the model's chat template does not mark where a reply starts".into());
        let gap = |text, turn| after_probe(text, turn).ok_or_else(unclear);

        let lead = common_prefix(gap(&prompt, 0)?, gap(&whole, 0)?, tokenizer);
        // Some templates open a think block in every reply.
        let lead =
            ThoughtFormat::ALL.iter().find_map(|format| lead.find(format.opening())).map_or(lead, |at| &lead[..at]);
        let header = &lead[common_prefix(gap(&asked, 0)?, lead, tokenizer).len()..];
        // Some templates add no generation prompt: what closes the user's turn opens the reply.
        let header = if header.trim().is_empty() { lead } else { header };
        if header.trim().is_empty() {
            return Err(unclear());
        }
        let mut headers = vec![header.to_string()];
        let (tool_use, lead_after_tool) = probe_tool_use(template, tokenizer).unwrap_or_default();
        headers.extend(Some(lead_after_tool).filter(|lead| !lead.trim().is_empty() && !lead.contains(header)));

        let (after_reply, after_last) = (gap(&whole, 1)?, gap(&whole, 3)?);
        let mut ends = Vec::from_iter([after_reply, after_last].into_iter().filter_map(|text| {
            let tokens = tokenizer.added_tokens().filter(|token| text.trim_start().starts_with(token));
            tokens.max_by_key(|token| token.len()).map(String::from)
        }));
        if ends.is_empty() {
            ends.push(common_prefix(after_reply, after_last, tokenizer).trim().into());
        }
        ends.retain(|end| !end.is_empty());
        let separator = Some(after_reply.to_string()).filter(|text| !ends.iter().any(|end| text.contains(end)));
        if separator.as_ref().is_some_and(|text| text.trim().is_empty()) {
            return Err(Error::Template("the model's chat template does not mark where a reply ends".into()));
        }
        if separator.is_none() {
            // A tool call may end in a token of its own.
            ends.extend(tokenizer.stop_texts());
        }
        let mut marks = Self {
            prefill: gap(&prompt, 0)?[lead.len()..].into(),
            last_reply_opening: gap(&whole, 2)?.split_once(header).map_or("", |(_, opening)| opening).into(),
            headers,
            ends,
            separator,
            calls_run_on: false,
            result_opening: None,
        };
        marks.calls_run_on = marks.replies(&tool_use).into_iter().any(|reply| tool_use[reply].contains(PROBES[2]));
        marks.result_opening = marks.replies(&tool_use).first().and_then(|call| {
            let (opening, _) = tool_use[call.end..].split_once(PROBES[2])?;
            opening.split(PROBE_ID).next().filter(|opening| !opening.trim().is_empty()).map(String::from)
        });
        Ok(marks)
    }

    pub(crate) fn header(&self) -> &str {
        &self.headers[0]
    }

    pub(super) fn end_of_turn(&self) -> Option<&str> {
        self.ends.first().map(String::as_str)
    }

    /// The text of `conversation`, and for each assistant message the bytes that the model writes, end token included.
    pub(crate) fn render(
        &self,
        template: &ChatTemplate,
        conversation: &Conversation,
    ) -> Result<(String, Vec<Range<usize>>)> {
        if self.calls_run_on && conversation.messages.iter().any(|message| message.role == Role::Tool) {
            let problem = "the model's chat template ends a tool call with no token that `eos_token_id` lists; add it";
            return Err(Error::Template(problem.into()));
        }
        let text = template.render(conversation)?;
        // A message may quote the marks. They are then looked for in a second text, in which the quotes are blanked.
        let blanked = self.blank_quoted_marks(conversation);
        let blanked = if blanked == *conversation { None } else { Some(template.render(&blanked)?) };
        let searched = blanked.as_ref().unwrap_or(&text);
        let replies = self.replies(searched);
        let turns = conversation.messages.iter().filter(|message| message.role == Role::Assistant).count();
        if searched.len() != text.len() || replies.iter().any(|reply| text.get(reply.clone()).is_none()) {
            let problem = "a message quotes the chat template's own marks, so that its replies cannot be told apart";
            return Err(Error::Template(problem.into()));
        }
        if replies.len() != turns {
            return Err(Error::Template(format!(
                "the model's chat template writes {} replies for {turns} assistant turns; check the order of the roles",
                replies.len()
            )));
        }
        Ok((text, replies))
    }

    fn replies(&self, text: &str) -> Vec<Range<usize>> {
        let headers = occurrences(text, &self.headers);
        let (ends, separators) = (occurrences(text, &self.ends), occurrences(text, self.separator.as_slice()));
        let next = |marks: &[Range<usize>], from| marks.get(marks.partition_point(|mark| mark.start < from)).cloned();
        let mut replies = Vec::new();
        let mut from = 0;
        while let Some(header) = next(&headers, from) {
            if self.leads_to_no_reply(text, &header) {
                from = header.end;
                continue;
            }
            let start = header.end + if text[header.end..].starts_with(&self.prefill) { self.prefill.len() } else { 0 };
            let limit = [&headers, &separators].into_iter().filter_map(|marks| next(marks, start));
            let limit = limit.map(|mark| mark.start).min().unwrap_or(text.len());
            from = match next(&ends, start).filter(|end| end.start <= limit) {
                Some(end) => end.end,
                None => start + text[start..limit].trim_end().len(),
            };
            replies.push(start..from);
        }
        replies
    }

    /// Where a reply follows a tool's result directly, the mark that ends the result is a header only if something else
    /// follows than the next result. In Gemma 4, that opens with the token that ended the calls.
    fn leads_to_no_reply(&self, text: &str, header: &Range<usize>) -> bool {
        let rest = &text[header.end..];
        let opens_result = |end: &String| Some(end.as_str()) != self.end_of_turn() && rest.starts_with(end);
        let is_result = self.ends.iter().chain(&self.result_opening).any(opens_result);
        text[header.clone()] != *self.header() && (rest.is_empty() || is_result)
    }

    fn blank_quoted_marks(&self, conversation: &Conversation) -> Conversation {
        let mut blanked = conversation.clone();
        for message in &mut blanked.messages {
            let texts = message.reasoning_content.iter_mut().chain(&mut message.name).chain([&mut message.content]);
            texts.for_each(|text| self.blank(text));
            message.tool_calls.iter_mut().for_each(|call| self.blank_json(&mut call.arguments));
        }
        blanked.tools.iter_mut().for_each(|tool| self.blank_json(tool));
        blanked
    }

    fn blank_json(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.blank(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.blank_json(item)),
            Value::Object(members) => members.values_mut().for_each(|member| self.blank_json(member)),
            _ => {}
        }
    }

    /// Changing a mark's first character hides it, and leaves every length and all white space as they were.
    fn blank(&self, text: &mut String) {
        for mark in self.headers.iter().chain(&self.ends).chain(&self.separator).map(|mark| mark.trim()) {
            if let Some(first) = mark.chars().next().filter(|_| text.contains(mark)) {
                let filler = if first == '_' { "-" } else { "_" }.repeat(first.len_utf8());
                *text = text.replace(mark, &(filler + &mark[first.len_utf8()..]));
            }
        }
    }
}

/// What lies between the text of probe `turn` and that of the next, or the end.
fn after_probe(text: &str, turn: usize) -> Option<&str> {
    let (_, rest) = text.rsplit_once(PROBES[turn])?;
    Some(PROBES.get(turn + 1).and_then(|next| rest.split_once(next)).map_or(rest, |(gap, _)| gap))
}

/// If the template takes tools: the text of a probe that uses one, and what leads from the result to the next reply.
fn probe_tool_use(template: &ChatTemplate, tokenizer: &Tokenizer) -> Option<(String, String)> {
    let (id, name) = (Some(PROBE_ID.to_string()), "probe".to_string());
    let tool_calls = vec![ToolCall { id: id.clone(), name: name.clone(), arguments: json!({}) }];
    let mut conversation = Conversation::from(vec![
        Message::new(Role::User, PROBES[0]),
        Message { tool_calls, ..Message::new(Role::Assistant, "") },
        Message { tool_call_id: id, name: Some(name), ..Message::new(Role::Tool, PROBES[2]) },
    ]);
    let prompt = template.render_prompt(&conversation).ok()?;
    conversation.messages.push(Message::new(Role::Assistant, PROBES[3]));
    let whole = template.render(&conversation).ok()?;
    let lead = common_prefix(after_probe(&prompt, 2)?, after_probe(&whole, 2)?, tokenizer);
    // Some templates write the call's id after the result.
    let lead = lead.rsplit(PROBE_ID).next()?.into();
    Some((whole, lead))
}

/// The start that `a` and `b` share, short of any added token that they share only a part of.
fn common_prefix<'a>(a: &'a str, b: &str, tokenizer: &Tokenizer) -> &'a str {
    let length: usize = a.chars().zip(b.chars()).take_while(|(a, b)| a == b).map(|(c, _)| c.len_utf8()).sum();
    let tokens = tokenizer.added_tokens().filter(|token| !token.trim().is_empty());
    let found = tokens.flat_map(|token| a.match_indices(token).chain(b.match_indices(token)));
    let split = found.filter(|&(at, token)| at < length && length < at + token.len());
    &a[..split.map(|(at, _)| at).min().unwrap_or(length)]
}

/// Where any of `marks` is in `text`, in order.
fn occurrences(text: &str, marks: &[String]) -> Vec<Range<usize>> {
    let found = marks.iter().flat_map(|mark| text.match_indices(mark));
    let mut ranges = Vec::from_iter(found.map(|(at, mark)| at..at + mark.len()));
    ranges.sort_by_key(|range| range.start);
    ranges
}
