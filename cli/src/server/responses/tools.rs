//! The tools of a request. A model knows only functions in one flat list, so the other kinds are shown to it as such.

use std::collections::HashMap;

use lanefuse_engine::reply::MAX_TOOLS;
use serde_json::{Value, json};

use crate::server::generation::history::{function, string};

/// The one argument of the function that stands for a custom tool.
pub const INPUT: &str = "input";

/// A namespace's name is copied for each of its tools.
const MAX_NAME_BYTES: usize = 256;

/// A tool as the client declared it.
pub struct DeclaredTool {
    pub name: String,
    pub namespace: Option<String>,
    /// Whether it takes a free text, and not JSON.
    pub is_custom: bool,
}

#[derive(Default)]
pub struct Tools {
    /// As templates expect them.
    pub functions: Vec<Value>,
    /// By the name that the model knows.
    pub declared: HashMap<String, DeclaredTool>,
}

impl Tools {
    pub fn add(&mut self, tool: &Value) -> Result<(), String> {
        if tool["type"] != "namespace" {
            return self.add_function(tool, None);
        }
        let members = tool["tools"].as_array().ok_or("a namespace's `tools` must be a list")?;
        let namespace = string(tool, "name")?;
        for (index, member) in members.iter().enumerate() {
            // What is said of them all is said once.
            let about = tool["description"].as_str().filter(|_| index == 0);
            self.add_function(member, Some((namespace, about)))?;
        }
        Ok(())
    }

    /// A `namespace` is its name, and any description that goes before the tool's own.
    fn add_function(&mut self, tool: &Value, namespace: Option<(&str, Option<&str>)>) -> Result<(), String> {
        let is_custom = match string(tool, "type")? {
            "function" => false,
            "custom" => true,
            kind => {
                return Err(format!(
                    "the built-in tool {kind:?} is not supported; turn it off in the client, and send only tools of the \
                     types function, custom and namespace"
                ));
            }
        };
        let (name, (namespace, about)) = (string(tool, "name")?, namespace.unzip());
        if name.len().max(namespace.map_or(0, str::len)) > MAX_NAME_BYTES {
            return Err(format!("a name is over {MAX_NAME_BYTES} bytes, which is the limit"));
        }
        if self.functions.len() == MAX_TOOLS {
            return Err(format!("there are too many tools, and the limit is {MAX_TOOLS}"));
        }
        let grammar = tool["format"]["definition"].as_str();
        let grammar = grammar.map(|grammar| format!("The text of `{INPUT}` must match this grammar:\n{grammar}"));
        let texts = [about.flatten(), tool["description"].as_str(), grammar.as_deref()];
        let description = Vec::from_iter(texts.into_iter().flatten()).join("\n");
        let one_text = json!({
            "type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT], "additionalProperties": false,
        });
        let shown = flat_name(namespace, name);
        let declared = DeclaredTool { name: name.into(), namespace: namespace.map(String::from), is_custom };
        if self.declared.insert(shown.clone(), declared).is_some() {
            return Err(format!("two tools have the name {shown:?}"));
        }
        self.functions.push(function(&shown, &description, if is_custom { &one_text } else { &tool["parameters"] }));
        Ok(())
    }
}

/// The name by which the model knows a tool.
pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}
