//! A reply's shape as a grammar.

use super::rules::{Rules, literal};
use super::{CallFormat, Calls, Shape, complexity, elements, gemma, harmony, json, mistral};
use crate::text::{Thinking, ThoughtFormat};
use crate::{Error, Result};

impl Shape {
    /// Whether a reply needs no grammar.
    pub(crate) fn allows_any_text(&self) -> bool {
        self.calls.is_none() && self.schema.is_none() && !self.is_harmony()
    }

    /// The grammar, in llguidance's dialect of Lark, unless any text will do. Its tools' schemas are taken as they are,
    /// so a client's must come from [`with_safe_schemas`](Self::with_safe_schemas).
    pub fn grammar(&self) -> Result<Option<String>> {
        if self.allows_any_text() {
            return Ok(None);
        }
        let mut rules = Rules::default();
        rules.add(r"ANY: /(?s:.*)/")?;
        rules.add(r"SPACE: /[ \n]{1,2}/")?;
        let mut answers = Vec::new();
        let may_answer = !self.calls.as_ref().is_some_and(|calls| calls.required);
        if let Some(schema) = self.schema.as_ref().filter(|_| may_answer) {
            complexity::check_size(schema)
                .and_then(|()| complexity::check_references(schema))
                .and_then(|()| complexity::check_cost(schema))
                .map_err(Error::Setting)?;
            answers.push(rules.json(schema, false)?);
        }
        let has_text = may_answer && self.schema.is_none();
        if self.is_harmony() {
            let start = harmony::rule(&mut rules, self, answers.pop(), has_text)?;
            return rules.finish(&start);
        }
        let mut after_opening = None;
        if let Some(calls) = &self.calls {
            let [whole, rest] = calls.rules(&mut rules, has_text)?;
            answers.push(whole);
            answers.extend(has_text.then(|| "TEXT".into()));
            after_opening = calls.format.ends_thoughts().then(|| (literal(calls.format.opening()), rest));
        }
        let answer = rules.rule(&answers.join(" | "))?;
        let (start, format) = match self.thinking {
            Thinking::No | Thinking::Closed(_) => return rules.finish(&answer),
            Thinking::Maybe(format) => (format!("{} ANY", literal(format.opening())), format),
            Thinking::Open(format) => ("ANY".into(), format),
        };
        // Free text takes in any space itself.
        let space = if has_text { "" } else { "SPACE?" };
        let mut replies =
            vec![format!("{} {space} {answer}", rules.shortest(&format!("{start} {}", literal(format.closing())))?)];
        if let Some((opening, rest)) = after_opening {
            replies.push(format!("{} {rest}", rules.shortest(&format!("{start} {opening}"))?));
        }
        replies.extend(matches!(self.thinking, Thinking::Maybe(_)).then_some(answer));
        rules.finish(&replies.join(" | "))
    }
}

impl Calls {
    /// The rules for an answer with calls, and for what follows the opening mark of its first call. This also defines
    /// `TEXT`, which is an answer without.
    fn rules(&self, rules: &mut Rules, has_text: bool) -> Result<[String; 2]> {
        let arguments = match self.format {
            CallFormat::Tagged | CallFormat::Bare => json::rule,
            CallFormat::Harmony => json::object_rule,
            CallFormat::Elements => elements::rule,
            CallFormat::Gemma => gemma::rule,
            CallFormat::Mistral => mistral::named_rule,
            CallFormat::MistralList => mistral::listed_rule,
        };
        let unmarked = self.format.unmarked_opening();
        let (mut heads, mut calls) = (Vec::new(), Vec::new());
        for tool in &self.tools {
            let head = literal(&self.format.head(&tool.name)[unmarked.map_or(0, str::len)..]);
            calls.push(format!("{head} {}", arguments(rules, &tool.parameters)?));
            heads.push(head);
        }
        let named = rules.rule(&calls.join(" | "))?;
        let call = format!("{} {named}", unmarked.map(literal).unwrap_or_default());

        // Text must not start as a thought or a call does, or the lexer would never leave it.
        let thoughts = ThoughtFormat::ALL.map(|format| literal(format.opening())).join(" | ");
        let (opening, closing) = (literal(self.format.opening()), literal(self.format.closing()));
        if self.format == CallFormat::Bare {
            rules.add(&format!(r#"TEXT: ANY & ~(({thoughts} | {opening} | /\s*\{{\s*"(name|type)"/) ANY)"#))?;
            return Ok([rules.rule(&format!("{opening}? {call}"))?, named]);
        }
        rules.add(&format!("TEXT: ANY & ~(({thoughts}) ANY)"))?;
        let loosely_closed = format!("{named} SPACE? {closing}?");
        let mut others = String::new();
        let rest = match self.format {
            CallFormat::Mistral => mistral::named_calls(&named, self.parallel),
            CallFormat::MistralList => mistral::listed_calls(&named, self.parallel),
            _ => {
                let space = if self.format == CallFormat::Gemma { "" } else { "SPACE?" };
                let closed = rules.rule(&format!("{space} {call} {space} {closing}"))?;
                let mut next = format!("{opening} {closed}");
                next.extend(unmarked.map(|unmarked| format!(" | {} {loosely_closed}", literal(unmarked))));
                others.extend(self.parallel.then(|| format!("(SPACE? ({next}))*")));
                format!("{closed} {others}")
            }
        };
        let rest = rules.rule(&rest)?;

        let first = if has_text { rules.shortest(&format!("TEXT {opening}"))? } else { opening };
        let mut answers = vec![format!("{first} {rest}")];
        if let Some(unmarked) = unmarked.filter(|_| has_text) {
            // It is a call only if a tool's name follows. Otherwise the text goes on.
            rules.add(&format!("NO_CALL: ANY & ~(({}) ANY)", heads.join(" | ")))?;
            let first = rules.shortest(&format!("TEXT {}", literal(unmarked)))?;
            answers.push(format!("{first} ({loosely_closed} {others} | NO_CALL)"));
        }
        Ok([rules.rule(&answers.join(" | "))?, rest])
    }
}
