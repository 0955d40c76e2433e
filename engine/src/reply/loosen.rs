//! Leaves out the parts of a tool's schema that cannot be enforced.
//!
//! Clients send tools that they did not write, and one odd keyword must not cost them the whole request. The model still
//! sees the schema as it was sent, unless the chat template rejects it; only the grammar gets the looser one.

use serde_json::{Value, json};

use super::{Calls, Shape, Tool, complexity};
use crate::text::tool_schema::{Members, for_each_schema, keep_structure, remove_malformed};
use crate::{Error, Result, cancel};

/// The most tools in a request.
pub const MAX_TOOLS: usize = 512;
/// Of the keywords that are tried on their own in one request.
const MAX_TRIALS: usize = 512;

/// Keywords that may or may not compile, depending on their values. Those of a group are kept or left out together.
const DOUBTFUL: [&[&str]; 7] = [
    &["minLength", "maxLength"],
    &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"],
    &["minItems", "maxItems"],
    &["minProperties", "maxProperties"],
    &["pattern"],
    &["format"],
    &["multipleOf"],
];

impl Calls {
    /// Refuses too many tools, or a schema that is too deep or too long. This takes little time.
    pub fn check_limits(&self) -> Result<()> {
        if self.tools.len() > MAX_TOOLS {
            return Err(Error::Setting(format!("there are {} tools, and the limit is {MAX_TOOLS}", self.tools.len())));
        }
        for Tool { name, parameters } in self.tools.iter().filter(|tool| tool.parameters.is_object()) {
            complexity::check_size(parameters)
                .map_err(|problem| Error::Setting(format!("the tool {name:?}: {problem}")))?;
        }
        Ok(())
    }
}

impl Shape {
    /// This shape, with tools' schemas that are well formed and safe to compile. Only input past a limit is refused.
    pub fn with_safe_schemas(&self) -> Result<Self> {
        self.calls.iter().try_for_each(Calls::check_limits)?;
        let mut shape = self.clone();
        for Tool { parameters, .. } in shape.tools_mut() {
            cancel::check()?;
            if !parameters.is_object() {
                *parameters = json!({});
            }
            let root = parameters.clone();
            for_each_schema(parameters, &mut |schema| remove_malformed(schema, &root));
            if complexity::check_references(parameters).is_err() {
                for_each_schema(parameters, &mut |schema| {
                    schema.retain(|keyword, _| !["$ref", "allOf"].contains(&&**keyword))
                });
            }
            if complexity::check_references(parameters).is_err() {
                *parameters = json!({});
            }
        }
        free_costliest(shape.tools_mut());
        Ok(shape)
    }

    /// Loosens each tool that does not compile on its own until it does. `compiles` tries a shape.
    pub(crate) fn loosen_faulty_tools(&mut self, compiles: impl Fn(&Shape) -> bool) -> Result<()> {
        let Some(format) = self.calls.as_ref().map(|calls| calls.format) else { return Ok(()) };
        let works = |parameters: &Value| {
            let tools = vec![Tool { name: "f".into(), parameters: parameters.clone() }];
            compiles(&Shape {
                calls: Some(Calls { format, tools, required: true, parallel: false }),
                ..Shape::default()
            })
        };
        let mut trials = 0;
        let mut keywords_work = |keywords: &Members| {
            trials += 1;
            trials <= MAX_TRIALS && works(&json!({"properties": {"a": keywords}, "required": ["a"]}))
        };
        for Tool { name, parameters } in self.tools_mut() {
            cancel::check()?;
            if works(parameters) {
                continue;
            }
            tracing::info!("a part of the schema of the tool {name:?} cannot be enforced, and is left to the model");
            for_each_schema(parameters, &mut |schema| keep_what_compiles(schema, &mut keywords_work));
            if !works(parameters) {
                for_each_schema(parameters, &mut keep_structure);
            }
            if !works(parameters) {
                *parameters = json!({});
            }
        }
        Ok(())
    }

    /// For tools that are too much together: keeps only the structure of their arguments, or with `wholly` nothing.
    pub(crate) fn loosen_all_tools(&mut self, wholly: bool) {
        for Tool { parameters, .. } in self.tools_mut() {
            if wholly { *parameters = json!({}) } else { for_each_schema(parameters, &mut keep_structure) }
        }
    }

    fn tools_mut(&mut self) -> &mut [Tool] {
        self.calls.as_mut().map_or(&mut [], |calls| &mut calls.tools)
    }
}

/// Leaves the arguments of the costliest tools to the model, so that the others compile in a short time together.
fn free_costliest(tools: &mut [Tool]) {
    let mut by_cost = Vec::from_iter(tools.iter_mut().map(|tool| (complexity::cost(&tool.parameters), tool)));
    by_cost.sort_by(|first, second| first.0.total_cmp(&second.0));
    let mut total = 0.0;
    for (cost, Tool { name, parameters }) in by_cost {
        total += cost;
        if total > complexity::MAX_COST {
            tracing::info!("the schema of the tool {name:?} would take too long to compile, and is left to the model");
            *parameters = json!({});
        }
    }
}

/// Adds the doubtful keywords back a group at a time, as long as `works` says that they compile.
fn keep_what_compiles(schema: &mut Members, works: &mut impl FnMut(&Members) -> bool) {
    let groups = DOUBTFUL
        .map(|group| Members::from_iter(group.iter().filter_map(|&keyword| schema.shift_remove_entry(keyword))));
    let mut kept =
        Members::from_iter(schema.get_key_value("type").map(|(keyword, kind)| (keyword.clone(), kind.clone())));
    for group in groups.into_iter().filter(|group| !group.is_empty()) {
        let mut together = kept.clone();
        together.extend(group);
        if works(&together) {
            kept = together;
        }
    }
    schema.extend(kept);
}
