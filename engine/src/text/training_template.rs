//! The template to train with and to save, such that the prompt that is served is the start of the text that was learnt.
//!
//! Each change wraps the model's source in more Jinja, so it works however that is written, and in other programs too.

use serde_json::json;

use super::turns::{PROBES, TurnMarks};
use super::{ChatTemplate, Conversation, Message, Role, Thinking, ThoughtFormat};

/// Stand in for the marks of a think block while the model's own template, which would cut the block out, runs.
const KEPT: [&str; 2] = ["<keep_thought>", "</keep_thought>"];

/// For data without reasoning. If `template` writes an empty think block, or opens one in its generation prompt: one
/// that does neither.
pub(crate) fn without_thinking(template: &ChatTemplate, marks: &TurnMarks) -> Option<ChatTemplate> {
    let (header, prefill) = (marks.header(), &marks.prefill);
    let block = empty_block(marks);
    if block.is_none() && !ThoughtFormat::ALL.iter().any(|format| prefill.trim() == format.opening()) {
        return None;
    }
    let mut after = String::new();
    if let Some(block) = block {
        after += &replace(&format!("{header}{block}"), header);
    }
    if !prefill.is_empty() && Some(prefill) != block {
        let (opened, length) = (json!(format!("{header}{prefill}")), prefill.chars().count());
        after += &format!("{{%- if add_generation_prompt and written.endswith({opened}) %}}\n");
        after += &format!("    {{%- set written = written[:-{length}] %}}\n{{%- endif %}}\n");
    }
    let note = "This model was fine-tuned to reply without a think block, so the empty one is taken out.";
    Some(wrap(template, note, "", &after))
}

/// The think block that the template writes for a reply without reasoning, if it writes one.
pub(crate) fn empty_block(marks: &TurnMarks) -> Option<&String> {
    [&marks.last_reply_opening, &marks.prefill].into_iter().find(|text| {
        let marks = String::from_iter(text.split_whitespace());
        ThoughtFormat::ALL.iter().any(|format| marks == [format.opening(), format.closing()].concat())
    })
}

/// For data with reasoning. If `template` knows thoughts, but is off by default or does not write even the last
/// reply's: one that is on, and writes them.
pub(crate) fn with_thinking(template: &ChatTemplate) -> Option<ChatTemplate> {
    let format = ThoughtFormat::of(template)?;
    let prompt =
        |template: &ChatTemplate| template.render_prompt(&vec![Message::new(Role::User, PROBES[0])].into()).ok();
    let switched_on = template.clone().with_variable("enable_thinking", &true.into());
    let switched = (prompt(template)? != prompt(&switched_on)?).then(|| {
        let note = "{#- This model was fine-tuned to think, so that is the default. #}";
        let default = "{%- if enable_thinking is not defined %}{%- set enable_thinking = true %}{%- endif %}";
        template.with_source(&[note, default, template.source()].join("\n"))
    });
    let template = switched.as_ref().unwrap_or(template);
    if writes_reasoning(template) {
        return switched;
    }
    let is_opened = Thinking::after(&prompt(template)?, template) == Thinking::Open(format);
    Some(keeping_thoughts(template, format, is_opened))
}

/// Whether `template` writes the last reply's `reasoning_content`.
pub(crate) fn writes_reasoning(template: &ChatTemplate) -> bool {
    exchange(template, None).is_some_and(|text| text.contains(PROBES[2]))
}

/// Whether it takes a think block of `format` in a reply's text for the same as `reasoning_content`.
pub(crate) fn reads_inline_thoughts(template: &ChatTemplate, format: ThoughtFormat) -> bool {
    exchange(template, Some(format)) == exchange(template, None)
}

/// The text of a question and a reply, whose reasoning is in its text or else in `reasoning_content`.
fn exchange(template: &ChatTemplate, inline: Option<ThoughtFormat>) -> Option<String> {
    let [question, answer, thought, _] = PROBES;
    let reply = match inline {
        Some(format) => Message::new(Role::Assistant, [&format.start(), thought, &format.end(), answer].concat()),
        None => Message { reasoning_content: Some(thought.into()), ..Message::new(Role::Assistant, answer) },
    };
    template.render(&Conversation::from(vec![Message::new(Role::User, question), reply])).ok()
}

/// Writes every reply's thoughts. If the generation prompt opens a think block, a reply without any gets an empty one.
fn keeping_thoughts(template: &ChatTemplate, format: ThoughtFormat, is_opened: bool) -> ChatTemplate {
    let ([start, end], opening, closing) = (KEPT, json!(format.opening()), json!(format.closing()));
    let condition = if is_opened { "true" } else { "thought" };
    let before = format!(
        r#"{{%- set kept = namespace(messages=[]) %}}
{{%- for turn in messages %}}
    {{%- set is_reply = turn.role == 'assistant' and turn.content is string and not turn.get('tool_calls') %}}
    {{%- set parts = turn.content.split({closing}) if is_reply else [''] %}}
    {{%- set inline = parts[0].split({opening})[-1] if parts | length > 1 else '' %}}
    {{%- set thought = (turn.get('reasoning_content') or inline) | trim %}}
    {{%- if is_reply and {condition} %}}
        {{%- set answer = parts[-1].lstrip() if parts | length > 1 else turn.content %}}
        {{%- set kept.messages = kept.messages + [{{'role': 'assistant', 'content': '{start}' ~ thought ~ '{end}' ~ answer}}] %}}
    {{%- else %}}
        {{%- set kept.messages = kept.messages + [turn] %}}
    {{%- endif %}}
{{%- endfor %}}
{{%- set messages = kept.messages %}}
"#
    );
    let after = replace(start, &format.start()) + &replace(end, &format.end());
    wrap(template, "This model was fine-tuned with its thoughts, which its own template leaves out.", &before, &after)
}

/// `after` may change the variable `written`, which holds what the model's own template wrote.
fn wrap(template: &ChatTemplate, note: &str, before: &str, after: &str) -> ChatTemplate {
    let original = template.source().strip_suffix('\n').unwrap_or(template.source());
    template.with_source(&format!(
        "{{#- {note} #}}\n{before}{{%- set written %}}\n{original}{{{{ '' }}}}{{% endset %}}\n{after}{{{{- written }}}}"
    ))
}

fn replace(from: &str, to: &str) -> String {
    format!("{{%- set written = written.replace({}, {}) %}}\n", json!(from), json!(to))
}
