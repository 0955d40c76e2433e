//! What a JSON schema allows, for formats whose arguments are not JSON. A keyword that is not read here allows more.

use std::ptr;

use serde_json::Value;

use crate::text::tool_schema::target;

/// Beyond this many references, the schema of one value allows anything.
const MAX_REFERENCES: usize = 256;

/// As a schema it allows anything, as one that is absent does.
static NULL: Value = Value::Null;
static BOOLEANS: [Value; 2] = [Value::Bool(true), Value::Bool(false)];

/// One of the things that a value may be, with the schema that says more about it.
#[derive(Clone, Copy)]
pub(super) enum Form<'a> {
    Constant(&'a Value),
    Integer(&'a Value),
    Number(&'a Value),
    /// With the most characters.
    Text(Option<u32>),
    Array(&'a Value),
    Object(&'a Value),
}

/// The forms that `schema` allows, of which there is at least one. References point into `root`.
pub(super) fn forms<'a>(schema: &'a Value, root: &'a Value) -> Vec<Form<'a>> {
    let (mut forms, mut pending, mut followed) = (Vec::new(), vec![schema], Vec::new());
    while let Some(schema) = pending.pop() {
        let list = |keyword| schema[keyword].as_array().filter(|list: &&Vec<_>| !list.is_empty());
        if schema["nullable"] == true {
            forms.push(Form::Constant(&NULL));
        }
        if let Some(target) = target(schema, root).filter(|_| followed.len() < MAX_REFERENCES) {
            if !followed.iter().any(|&earlier| ptr::eq(earlier, target)) {
                followed.push(target);
                pending.push(target);
            }
        } else if let Some(constant) = schema.get("const") {
            forms.push(Form::Constant(constant));
        } else if let Some(constants) = list("enum") {
            forms.extend(constants.iter().map(Form::Constant));
        } else if let Some(types) = list("type") {
            types.iter().for_each(|name| add_type(name.as_str(), schema, &mut forms));
        } else if let Some(name) = schema["type"].as_str().or(schema.get("properties").map(|_| "object")) {
            add_type(Some(name), schema, &mut forms);
        } else if let Some(choices) = list("anyOf").or(list("oneOf")).or(list("allOf").filter(|all| all.len() == 1)) {
            pending.extend(choices);
        } else {
            add_type(None, schema, &mut forms);
        }
    }
    if forms.is_empty() {
        add_type(None, &NULL, &mut forms);
    }
    forms
}

fn add_type<'a>(name: Option<&str>, schema: &'a Value, forms: &mut Vec<Form<'a>>) {
    match name {
        Some("null") => forms.push(Form::Constant(&NULL)),
        Some("boolean") => forms.extend(BOOLEANS.iter().map(Form::Constant)),
        Some("integer") => forms.push(Form::Integer(schema)),
        Some("number") => forms.push(Form::Number(schema)),
        Some("string") => forms.push(Form::Text(count(schema, "maxLength"))),
        Some("array") => forms.push(Form::Array(schema)),
        Some("object") => forms.push(Form::Object(schema)),
        _ => {
            for name in ["null", "boolean", "number", "string", "array", "object"] {
                add_type(Some(name), schema, forms);
            }
        }
    }
}

/// A bound on a length, unless it is one that no reply comes near.
pub(super) fn count(schema: &Value, keyword: &str) -> Option<u32> {
    schema[keyword].as_u64().filter(|&count| count <= 1 << 16).map(|count| count as u32)
}

/// The schema of the object that holds a tool's arguments.
pub(super) fn arguments(root: &Value) -> &Value {
    target(root, root).unwrap_or(root)
}

/// The schema of each item of an array.
pub(super) fn item(array: &Value) -> &Value {
    if array["prefixItems"].is_null() { &array["items"] } else { &NULL }
}

/// The schema of the member `key` of an object.
pub(super) fn member<'a>(object: &'a Value, key: &str) -> &'a Value {
    object["properties"].get(key).unwrap_or(&object["additionalProperties"])
}

/// The keys that the schema of an object names: those that are required, and the others.
pub(super) fn keys(object: &Value) -> [Vec<&str>; 2] {
    let mut required = Vec::from_iter(object["required"].as_array().into_iter().flatten().filter_map(Value::as_str));
    required.sort_unstable();
    required.dedup();
    let listed = object["properties"].as_object().into_iter().flatten().filter(|(_, schema)| **schema != false);
    let optional = listed.map(|(key, _)| key.as_str()).filter(|key| required.binary_search(key).is_err()).collect();
    [required, optional]
}

/// The schema of the members that an object's does not name, if it may have any. Where it names some and is silent on
/// the rest, another key would be the model's slip.
pub(super) fn other_member(object: &Value) -> Option<&Value> {
    match &object["additionalProperties"] {
        Value::Bool(false) => None,
        Value::Null if object["properties"].as_object().is_some_and(|listed| !listed.is_empty()) => None,
        schema => Some(schema),
    }
}
