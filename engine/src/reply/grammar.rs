//! A reply's shape as a grammar, in llguidance's dialect of Lark.

use serde_json::{Value, json};

use super::{CALL, CALL_END, CallFormat, Calls, PYTHON_TAG, Shape, THINK, THINK_END, Thinking};
use crate::{Error, Result};

/// The most levels of objects and lists in a schema's own JSON.
pub const MAX_SCHEMA_DEPTH: usize = 64;
const MAX_SCHEMA_BYTES: usize = 1 << 20;
const MAX_TOOLS: usize = 512;

impl Shape {
    /// The grammar, unless any text will do.
    pub fn grammar(&self) -> Result<Option<String>> {
        if self.calls.is_none() && self.schema.is_none() {
            return Ok(None);
        }
        let mut rules = vec![r"ANY: /(?s:.*)/".into(), r"SPACE: /[ \n]{1,2}/".into()];
        let mut answers = Vec::new();
        let may_answer = !self.calls.as_ref().is_some_and(|calls| calls.required);
        if let Some(schema) = self.schema.as_ref().filter(|_| may_answer) {
            rules.push(format!("value: {}", json_rule(schema, false)?));
            answers.push("value");
        }
        let has_text = may_answer && self.schema.is_none();
        if let Some(calls) = &self.calls {
            answers.extend(calls.add_rules(&mut rules, has_text)?);
        }
        // Free text takes in any space itself.
        let thought = if has_text { "thought" } else { "(thought SPACE?)" };
        let (opening, thought) = match self.thinking {
            Thinking::No => ("", String::new()),
            Thinking::Maybe => (THINK, format!("{thought}?")),
            Thinking::Open => ("", thought.into()),
        };
        rules.push(format!(r#"thought[lazy]: "{opening}" ANY "{THINK_END}""#));
        Ok(Some(format!("start: {thought} ({})\n{}\n", answers.join(" | "), rules.join("\n"))))
    }
}

impl Calls {
    /// Returns the rules that a whole answer may follow.
    fn add_rules(&self, rules: &mut Vec<String>, has_text: bool) -> Result<Vec<&'static str>> {
        if self.tools.len() > MAX_TOOLS {
            return Err(Error::Setting(format!("there are {} tools, and the limit is {MAX_TOOLS}", self.tools.len())));
        }
        let mut calls = Vec::new();
        for (index, tool) in self.tools.iter().enumerate() {
            let mut parameters = tool.parameters.clone();
            if let Some(keywords) = parameters.as_object_mut() {
                keywords.insert("type".into(), "object".into());
            }
            rules.push(format!("arguments_{index}: {}", json_rule(&parameters, true)?));
            calls.push(format!("{} arguments_{index}", json!(self.format.head(&tool.name))));
        }
        rules.push(format!(r#"call: ({}) "}}""#, calls.join(" | ")));

        // Text must not start as a thought or a call does, or the lexer would never leave it.
        let mut answers = vec!["calls"];
        match self.format {
            CallFormat::Tagged => {
                let opening = if has_text { "opening".into() } else { format!(r#""{CALL}""#) };
                let others = if self.parallel { format!(r#"(SPACE? "{CALL}" tagged)*"#) } else { String::new() };
                rules.extend([
                    format!(r#"TEXT: ANY & ~("{THINK}" ANY)"#),
                    format!(r#"opening[lazy]: TEXT "{CALL}""#),
                    format!(r#"tagged: SPACE? call SPACE? "{CALL_END}""#),
                    format!("calls: {opening} tagged {others}"),
                ]);
            }
            CallFormat::Bare => rules.extend([
                format!(r#"TEXT: ANY & ~(("{THINK}" | "{PYTHON_TAG}" | /\s*\{{\s*"(name|type)"/) ANY)"#),
                format!(r#"calls: "{PYTHON_TAG}"? call"#),
            ]),
        }
        answers.extend(has_text.then_some("TEXT"));
        Ok(answers)
    }
}

/// With `lenient`, keywords that cannot be enforced are skipped, since clients send tools that they did not write.
fn json_rule(schema: &Value, lenient: bool) -> Result<String> {
    let mut schema = match schema {
        Value::Object(keywords) => keywords.clone(),
        _ => return Err(Error::Setting("a JSON schema must be an object".into())),
    };
    // Without a bound, a model can spend its whole reply on white space.
    let options = json!({"whitespace_pattern": r"[ \t\n]{1,40}", "coerce_one_of": true, "lenient": lenient});
    schema.insert("x-guidance".into(), options);
    let schema = Value::from(schema);
    let (levels, text) = (depth(&schema), schema.to_string());
    if levels > MAX_SCHEMA_DEPTH || text.len() > MAX_SCHEMA_BYTES {
        return Err(Error::Setting(format!(
            "a JSON schema is {levels} levels deep and has {} bytes; the limits are {MAX_SCHEMA_DEPTH} and \
             {MAX_SCHEMA_BYTES}",
            text.len()
        )));
    }
    Ok(format!("%json {text}"))
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
