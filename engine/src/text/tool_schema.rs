//! Walks and simplifies the JSON schema of a tool, for chat templates and grammars that cannot take all of it.

use serde_json::{Map, Value, json};

const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];
pub(crate) type Members = Map<String, Value>;

/// What the `$ref` of `schema` points to. As in llguidance, the path has no escapes.
pub(crate) fn target<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    let step = |value: &'a Value, key: &str| match value {
        Value::Array(items) => items.get(key.parse::<usize>().ok()?),
        _ => value.get(key),
    };
    match schema["$ref"].as_str()? {
        "#" | "#/" => Some(root),
        path => path.strip_prefix("#/")?.split('/').try_fold(root, step),
    }
}

/// The keywords whose values are schemas, or lists of them, for the parts of a value.
pub(crate) const PARTS: [&str; 4] = ["items", "prefixItems", "additionalItems", "additionalProperties"];
/// Those whose values map names to such schemas.
pub(crate) const NAMED_PARTS: [&str; 2] = ["properties", "patternProperties"];
/// Those that list schemas for the value itself.
pub(crate) const COMBINATIONS: [&str; 3] = ["anyOf", "oneOf", "allOf"];

/// Ever simpler forms of a wrapped tool, for a chat template that rejects it: without what is malformed, with only the
/// structure of its arguments, and with none of them.
pub(crate) fn simpler_tools(tool: Value) -> impl Iterator<Item = Value> {
    let steps: [fn(&mut Value); 3] = [
        |parameters| {
            let root = parameters.clone();
            for_each_schema(parameters, &mut |schema| remove_malformed(schema, &root));
        },
        |parameters| for_each_schema(parameters, &mut keep_structure),
        |parameters| *parameters = json!({"type": "object", "properties": {}}),
    ];
    let function = &tool["function"];
    let description = function["description"].as_str().unwrap_or_default();
    let function = json!({"name": function["name"], "description": description, "parameters": function["parameters"]});
    steps.into_iter().scan(function, |function, step| {
        step(&mut function["parameters"]);
        Some(json!({"type": "function", "function": function}))
    })
}

/// Calls `change` with the keywords of `schema`, and then with those of each schema in it.
pub(crate) fn for_each_schema(schema: &mut Value, change: &mut impl FnMut(&mut Members)) {
    let Value::Object(members) = schema else {
        if !schema.is_boolean() {
            *schema = json!({});
        }
        return;
    };
    change(members);
    for (keyword, value) in members {
        let is_named = NAMED_PARTS.contains(&&**keyword) || ["$defs", "definitions"].contains(&&**keyword);
        let is_unnamed = PARTS.contains(&&**keyword) || COMBINATIONS.contains(&&**keyword);
        match value {
            Value::Object(named) if is_named => named.values_mut().for_each(|inner| for_each_schema(inner, change)),
            Value::Array(listed) if is_unnamed => listed.iter_mut().for_each(|inner| for_each_schema(inner, change)),
            inner if is_unnamed => for_each_schema(inner, change),
            _ => {}
        }
    }
}

pub(crate) fn remove_malformed(schema: &mut Members, root: &Value) {
    let is_type = |name: &Value| name.as_str().is_some_and(|name| TYPES.contains(&name));
    let is_list_of = |value: &Value, is_item: &dyn Fn(&Value) -> bool| {
        value.as_array().is_some_and(|items| !items.is_empty() && items.iter().all(is_item))
    };
    schema.retain(|keyword, value| match keyword.as_str() {
        "type" => is_type(value) || is_list_of(value, &is_type),
        "required" => is_list_of(value, &Value::is_string),
        "enum" | "anyOf" | "oneOf" | "allOf" | "prefixItems" => is_list_of(value, &|_| true),
        "properties" | "patternProperties" | "$defs" | "definitions" => value.is_object(),
        "$ref" => target(&json!({"$ref": value}), root).is_some_and(|target| target.is_object()),
        "const" => true,
        // These choose another dialect, or another base for references.
        "$schema" | "$id" | "x-guidance" => false,
        _ => !value.is_null(),
    });
}

/// Keeps the types, the constants and the members.
pub(crate) fn keep_structure(schema: &mut Members) {
    schema
        .retain(|keyword, _| ["type", "enum", "const", "items", "properties", "required"].contains(&keyword.as_str()));
    schema.values_mut().filter_map(|value| value.as_object_mut()).flat_map(|named| named.values_mut()).for_each(
        |inner| {
            // A member that is both required and ruled out would leave nothing to write.
            if *inner == false {
                *inner = json!({});
            }
        },
    );
}
