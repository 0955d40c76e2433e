//! Builds a grammar in llguidance's dialect of Lark.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::{Error, Result};

/// References let a small schema spell out a large grammar.
const MAX_GRAMMAR_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Rules {
    text: String,
    /// Of the rules that [`named`](Self::named) made, by their definitions.
    names: HashMap<String, String>,
    count: usize,
}

/// The members of an object, each as the rule for its key and value.
#[derive(Default)]
pub(super) struct Members {
    pub(super) required: Vec<String>,
    pub(super) optional: Vec<String>,
    /// For keys that the schema does not list.
    pub(super) other: Option<String>,
}

impl Rules {
    pub(super) fn add(&mut self, rule: &str) -> Result<()> {
        self.text.extend([rule, "\n"]);
        if self.text.len() > MAX_GRAMMAR_BYTES {
            let limit = MAX_GRAMMAR_BYTES >> 20;
            return Err(Error::Setting(format!("the schemas make a grammar of over {limit} MiB; send fewer tools")));
        }
        Ok(())
    }

    /// The whole grammar, whose first rule has this body.
    pub(super) fn finish(mut self, start: &str) -> Result<Option<String>> {
        self.add(&format!("start: {start}"))?;
        Ok(Some(self.text))
    }

    /// A name for a rule that is yet to be added.
    pub(super) fn new_name(&mut self) -> String {
        self.count += 1;
        format!("rule_{}", self.count)
    }

    /// The name of a rule with this body.
    pub(super) fn rule(&mut self, body: &str) -> Result<String> {
        self.named(format!(": {body}"))
    }

    /// The name of a rule that ends at the first place where `pattern` matches.
    pub(super) fn shortest(&mut self, pattern: &str) -> Result<String> {
        self.named(format!("[lazy]: {pattern}"))
    }

    /// The name of a rule for text that matches `pattern` and is none of `excluded`.
    pub(super) fn except(&mut self, pattern: &str, excluded: &[String]) -> Result<String> {
        let name = self.new_name().to_uppercase();
        let excluded = match Vec::from_iter(excluded.iter().map(|text| literal(text))).join(" | ") {
            none if none.is_empty() => none,
            choices => format!(" & ~({choices})"),
        };
        self.add(&format!("{name}: ({pattern}){excluded}"))?;
        Ok(name)
    }

    /// The name of a rule for the JSON that `schema` allows. With `lenient`, keywords that cannot be enforced are
    /// skipped, since clients send tools that they did not write.
    pub(super) fn json(&mut self, schema: &Value, lenient: bool) -> Result<String> {
        let mut schema = if schema.is_object() { schema.clone() } else { json!({}) };
        // Without a bound, a model can spend its whole reply on white space.
        schema["x-guidance"] =
            json!({"whitespace_pattern": r"[ \t\n]{1,40}", "coerce_one_of": true, "lenient": lenient});
        self.rule(&format!("%json {schema}"))
    }

    /// The name of a rule for `members` in any order, with `separator` between them.
    ///
    /// A rule's parameter has a bit for each member that has come. Any past the 64th may be left out, or repeated.
    pub(super) fn in_any_order(&mut self, members: &Members, separator: &str) -> Result<String> {
        let rest = self.new_name();
        let separator = if separator.is_empty() { String::new() } else { literal(separator) };
        let (mut firsts, mut laters) = (Vec::new(), Vec::new());
        let bits = (0..u64::BITS).map(Some).chain(std::iter::repeat(None));
        let listed = members.required.iter().chain(&members.optional).zip(bits);
        for (member, bit) in listed.chain(members.other.iter().map(|other| (other, None))) {
            firsts.push(format!("{member} {rest}::{:#x}", bit.map_or(0, |bit| 1u64 << bit)));
            let onward = bit.map_or("_".into(), |bit| format!("set_bit({bit}) %if bit_clear({bit})"));
            laters.push(format!("{separator} {member} {rest}::{onward}"));
        }
        if firsts.is_empty() {
            return self.rule(r#""""#);
        }
        match members.required.len().min(u64::BITS as usize) {
            0 => [&mut firsts, &mut laters].into_iter().for_each(|choices| choices.push(r#""""#.into())),
            required => laters.push(format!(r#""" %if is_ones([0:{required}])"#)),
        }
        self.add(&format!("{rest}::_: {}", laters.join(" | ")))?;
        self.rule(&firsts.join(" | "))
    }

    fn named(&mut self, definition: String) -> Result<String> {
        if let Some(name) = self.names.get(&definition) {
            return Ok(name.clone());
        }
        let name = self.new_name();
        self.add(&format!("{name}{definition}"))?;
        self.names.insert(definition, name.clone());
        Ok(name)
    }
}

/// What matches exactly `text`. Lark's literals are JSON's strings.
pub(super) fn literal(text: &str) -> String {
    json!(text).to_string()
}

/// The pattern of any text of at most `limit` characters.
pub(super) fn text_pattern(limit: Option<u32>) -> String {
    limit.map_or("ANY".into(), |limit| format!("/(?s:.{{0,{limit}}})/"))
}
