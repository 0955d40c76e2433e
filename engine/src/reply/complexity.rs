//! Limits on a JSON schema. References and combinations let a small one take any amount of stack or memory to compile.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::schema;
use crate::text::tool_schema::{NAMED_PARTS, PARTS, target};

/// The most levels of objects and lists in a schema's own JSON.
pub const MAX_SCHEMA_DEPTH: usize = 64;
const MAX_SCHEMA_BYTES: usize = 1 << 20;
/// Of the levels of all definitions that refer to others, together. No chain of references can be deeper.
const MAX_REFERENCED_LEVELS: usize = 2048;
/// Of the path to one definition, which is read once for each. A place in a list may be written `0`, `00` and so on.
const MAX_SPELLINGS: usize = 4;
/// Of a schema's parts, once its combinations are multiplied out.
const MAX_PARTS: f64 = 200_000.0;
/// Of a schema's [`cost`], or of all tools' together. The compiler cannot be stopped, and takes seconds for this much.
pub(super) const MAX_COST: f64 = 20_000.0;
/// A constant of an `enum` takes the compiler far less time than another part.
const CONSTANT_COST: f64 = 1.0 / 16.0;
/// An object's time grows with the square of its members. With this many, each takes twice as long.
const DOUBLING_WIDTH: f64 = 500.0;

/// These say nothing about a value.
const ANNOTATIONS: [&str; 9] =
    ["title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$defs", "definitions"];

pub(super) fn check_size(schema: &Value) -> Result<(), String> {
    if !schema.is_object() {
        return Err("a JSON schema must be an object".into());
    }
    let (levels, bytes) = (depth(schema), schema.to_string().len());
    if levels > MAX_SCHEMA_DEPTH || bytes > MAX_SCHEMA_BYTES {
        return Err(format!(
            "a JSON schema is {levels} levels deep and has {bytes} bytes; the limits are {MAX_SCHEMA_DEPTH} and \
             {MAX_SCHEMA_BYTES}"
        ));
    }
    Ok(())
}

/// For a schema that has passed [`check_size`].
pub(super) fn check_references(root: &Value) -> Result<(), String> {
    let (mut seen, mut spellings, mut levels) = (HashSet::new(), HashMap::new(), 0);
    for reference in references(root).into_iter().filter(|reference| seen.insert(reference["$ref"].as_str())) {
        let target = target(reference, root);
        if let Some(target) = target {
            let count = spellings.entry(std::ptr::from_ref(target)).or_insert(0);
            *count += 1;
            if *count > MAX_SPELLINGS {
                return Err(format!(
                    "a JSON schema spells the path to one definition in over {MAX_SPELLINGS} ways, which is the limit"
                ));
            }
        }
        // One that refers to nothing ends a chain, and counts little so that the time to look at all has a bound too.
        levels += match target {
            Some(target) if !references(target).is_empty() => 16 * depth(target),
            _ => 1,
        };
        if levels > 16 * MAX_REFERENCED_LEVELS {
            return Err(format!(
                "the definitions that a JSON schema refers to have over {MAX_REFERENCED_LEVELS} levels together, which \
                 is the limit"
            ));
        }
    }
    if Expansion::new(root, 1.0).measure().parts > MAX_PARTS {
        return Err(format!("a JSON schema's combinations multiply out to over {MAX_PARTS} parts, which is the limit"));
    }
    Ok(())
}

/// How long it takes to compile a schema that has passed [`check_references`], in plain parts.
pub(super) fn cost(root: &Value) -> f64 {
    let mut expansion = Expansion::new(root, CONSTANT_COST);
    let size = expansion.measure();
    (size.parts + expansion.copies) * (1.0 + size.width / DOUBLING_WIDTH)
}

pub(super) fn check_cost(root: &Value) -> Result<(), String> {
    match cost(root) {
        cost if cost > MAX_COST => Err(format!(
            "a JSON schema has too many members to compile: its cost is {cost:.0}, and the limit is {MAX_COST}"
        )),
        _ => Ok(()),
    }
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// Every object in `value` that has a `$ref`.
fn references(value: &Value) -> Vec<&Value> {
    let (mut found, mut pending) = (Vec::new(), vec![value]);
    while let Some(value) = pending.pop() {
        found.extend(value["$ref"].is_string().then_some(value));
        pending.extend(value.as_array().into_iter().flatten());
        pending.extend(value.as_object().into_iter().flat_map(|members| members.values()));
    }
    found
}

/// A bound on what the compiler makes of a schema.
#[derive(Clone, Copy)]
struct Size {
    /// Where a reference counts as one part.
    parts: f64,
    /// With the schema's own references written out, as they are when it is combined with another.
    inlined_parts: f64,
    /// With its members' written out too, as they may be when the other describes members as well.
    all_parts: f64,
    /// The alternatives for the value itself.
    choices: f64,
    /// The most for any of its members; 0 if it describes none.
    member_choices: f64,
    /// The most members of any object in it.
    width: f64,
    /// Whether it bounds the number of its members.
    is_counted: bool,
}

impl Size {
    const ONE: Self = Self {
        parts: 1.0,
        inlined_parts: 1.0,
        all_parts: 1.0,
        choices: 1.0,
        member_choices: 0.0,
        width: 0.0,
        is_counted: false,
    };

    /// Of a value that is either.
    fn or(self, other: Self) -> Self {
        Self {
            parts: self.parts + other.parts,
            inlined_parts: self.inlined_parts + other.inlined_parts,
            all_parts: self.all_parts + other.all_parts,
            choices: self.choices + other.choices,
            member_choices: self.member_choices.max(other.member_choices),
            width: self.width.max(other.width),
            is_counted: self.is_counted || other.is_counted,
        }
    }

    /// Of a value that is both: each choice of one meets each of the other.
    fn and(self, other: Self) -> Self {
        let members_meet = self.member_choices > 0.0 && other.member_choices > 0.0;
        let copies = |of: Self| of.choices * if members_meet { of.member_choices } else { 1.0 };
        let total = |parts: fn(Self) -> f64| parts(self) * copies(other) + parts(other) * copies(self);
        let all_parts = total(|size| size.all_parts);
        let parts = if members_meet { all_parts } else { total(|size| size.inlined_parts) };
        let member_choices = match members_meet {
            true => self.member_choices * other.member_choices,
            false => self.member_choices + other.member_choices,
        };
        Self {
            parts,
            inlined_parts: parts,
            all_parts,
            choices: self.choices * other.choices,
            member_choices,
            width: self.width + other.width,
            is_counted: self.is_counted || other.is_counted,
        }
    }

    fn with_member(self, member: Self) -> Self {
        Self {
            parts: self.parts + member.parts,
            inlined_parts: self.inlined_parts + member.parts,
            all_parts: self.all_parts + member.all_parts,
            choices: self.choices,
            member_choices: self.member_choices.max(member.choices).max(member.member_choices),
            width: self.width.max(member.width),
            is_counted: self.is_counted,
        }
    }
}

struct Expansion<'a> {
    root: &'a Value,
    /// By reference. One that is still being measured counts as a single part.
    known: HashMap<&'a str, Size>,
    /// The parts that a constant of an `enum` counts as.
    constant_parts: f64,
    /// The further members of counted objects, which the compiler may write out once for each of their members.
    copies: f64,
}

impl<'a> Expansion<'a> {
    fn new(root: &'a Value, constant_parts: f64) -> Self {
        Self { root, known: HashMap::new(), constant_parts, copies: 0.0 }
    }

    /// The root's size, with the parts of the definitions that it refers to.
    fn measure(&mut self) -> Size {
        let size = self.of(self.root);
        Size { parts: size.parts + self.known.values().map(|size| size.parts).sum::<f64>(), ..size }
    }

    fn of(&mut self, schema: &'a Value) -> Size {
        let Some(members) = schema.as_object() else { return Size::ONE };
        let list = |keyword: &str| members.get(keyword).and_then(Value::as_array);
        let mut conditions = Vec::from_iter(list("allOf").into_iter().flatten().map(|schema| self.of(schema)));
        for options in [list("anyOf"), list("oneOf")].into_iter().flatten() {
            conditions.extend(options.iter().map(|option| self.of(option)).reduce(Size::or));
        }
        // Different constants rule each other out, so they hardly multiply.
        if let Some(count) = list("enum").map(|constants| constants.len().max(1) as f64) {
            let parts = count * self.constant_parts;
            conditions.push(Size {
                parts,
                inlined_parts: parts,
                all_parts: parts,
                choices: count.min(2.0),
                ..Size::ONE
            });
        }
        if let Some((name, target)) = schema["$ref"].as_str().zip(target(schema, self.root)) {
            if !self.known.contains_key(name) {
                self.known.insert(name, Size::ONE);
                let size = self.of(target);
                self.known.insert(name, size);
            }
            conditions.push(Size { parts: 1.0, ..self.known[name] });
        }
        let is_own = |key: &String| {
            !ANNOTATIONS.contains(&key.as_str()) && !["$ref", "enum", "allOf", "anyOf", "oneOf"].contains(&key.as_str())
        };
        let has_own = members.keys().any(is_own);
        if has_own {
            let unnamed = PARTS.iter().filter_map(|&keyword| members.get(keyword));
            let unnamed = unnamed.flat_map(|part| part.as_array().map_or(std::slice::from_ref(part), Vec::as_slice));
            let named = NAMED_PARTS
                .iter()
                .filter_map(|&keyword| members.get(keyword)?.as_object())
                .flat_map(|all| all.values());
            let parts = Vec::from_iter(unnamed.chain(named).filter(|part| part.is_object()).map(|part| self.of(part)));
            let width = schema::keys(schema).iter().map(Vec::len).sum::<usize>() as f64;
            // A member that is only required, or whose schema is `true`, is a part too.
            let bare = 1.0 + (width - parts.len() as f64).max(0.0);
            let is_counted = members.contains_key("minProperties") || members.contains_key("maxProperties");
            let own = Size { parts: bare, inlined_parts: bare, all_parts: bare, width, is_counted, ..Size::ONE };
            conditions.push(parts.into_iter().fold(own, Size::with_member));
        }
        let is_new = has_own || conditions.len() > 1;
        let size = conditions.into_iter().reduce(Size::and).unwrap_or(Size::ONE);
        if is_new && size.is_counted {
            self.copies += size.width.powi(2);
        }
        size
    }
}
