//! Chooses the files of one split, among those of a folder or of a dataset on the hub. The rules follow `datasets`'.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::LazyLock;

use fancy_regex::Regex;
use glob::{MatchOptions, Pattern};
use serde_json::Value;

use super::format::{is_named_as_rows, is_named_as_text};

/// The words in a file's or a folder's name that put it into a split.
const KEYWORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];
const NOT_DATA: [&str; 5] =
    ["README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"];
const MAX_LISTED: usize = 20;

/// The name that `push_to_hub` gives a part of a split.
static SHARD: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^data/([^/]+?)-[0-9]{5}-of-[0-9]{5}[^/]*$").expect("the pattern is valid"));

/// What rows are wanted for, which decides the split if none is named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// `train`.
    Training,
    /// To watch a run: `validation`, or else `test`.
    Validation,
    /// To judge a model: `test`, or else `validation`.
    Test,
}

impl Purpose {
    fn splits(self) -> &'static [&'static str] {
        match self {
            Self::Training => &["train"],
            Self::Validation => &["validation", "test"],
            Self::Test => &["test", "validation"],
        }
    }
}

/// The files of each split, in the order of their names.
type Splits<'a> = BTreeMap<String, Vec<&'a str>>;

/// Those of `names`, which are paths with slashes, that are in the split `asked` for: `split` or `subset/split`. `card`
/// is the metadata of a dataset's README, or null.
pub(super) fn choose<'a>(
    names: &'a [String],
    card: &Value,
    asked: Option<&str>,
    purpose: Purpose,
) -> Result<Vec<&'a str>, String> {
    let mut names = Vec::from_iter(names.iter().map(String::as_str).filter(|name| !is_hidden(name)));
    names.sort_unstable();
    let (splits, prefix) = match (asked.and_then(|asked| asked.split_once('/')), card["configs"].as_array()) {
        (Some((subset, _)), subsets) => {
            (declared(&names, subsets.map_or(&[], Vec::as_slice), Some(subset))?, format!("{subset}/"))
        }
        (None, Some(subsets)) if !subsets.is_empty() => (declared(&names, subsets, None)?, String::new()),
        (None, _) => (by_names(&names)?, String::new()),
    };
    let chosen = match asked {
        Some(asked) => splits.get(&asked[prefix.len()..]),
        None => purpose.splits().iter().copied().chain([""]).find_map(|split| splits.get(split)),
    };
    // `datasets` calls undivided files `train`.
    let chosen = chosen.or(splits.get("").filter(|_| asked.is_some_and(|asked| asked[prefix.len()..] == *"train")));
    let Some(chosen) = chosen else {
        let wanted = asked.unwrap_or(purpose.splits()[0]);
        let choices = splits.keys().map(|split| format!(":{prefix}{}", if split.is_empty() { "train" } else { split }));
        return Err(format!("it has no split {wanted:?}; end its name with one of {}", listed(choices)));
    };
    match chosen.iter().find(|name| !is_named_as_rows(Path::new(name)) && !is_named_as_text(Path::new(name))) {
        Some(name) => Err(format!("its file {name:?} is none of CSV, TSV, JSON, JSON Lines, Parquet and plain text")),
        None if chosen.is_empty() => Err("it has none of the files that its README names for that split".into()),
        None => Ok(chosen.clone()),
    }
}

/// The first few of `items`, for a message.
pub(super) fn listed(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut items = items.into_iter();
    let shown = Vec::from_iter(items.by_ref().take(MAX_LISTED).map(|item| item.as_ref().escape_debug().to_string()));
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Office keeps a file that starts with `~$` beside each that is open.
pub(super) fn is_hidden(name: &str) -> bool {
    name.split('/')
        .any(|part| [".", "__", "~$"].iter().any(|start| part.starts_with(start)) || NOT_DATA.contains(&part))
}

/// The splits that a README gives for the subset `asked` for, or for the default one.
fn declared<'a>(names: &[&'a str], subsets: &[Value], asked: Option<&str>) -> Result<Splits<'a>, String> {
    let name_of = |subset: &Value| subset["config_name"].as_str().unwrap_or("default").to_string();
    let subset = subsets.iter().find(|subset| match asked {
        Some(asked) => name_of(subset) == asked,
        None => subsets.len() == 1 || subset["default"] == true || name_of(subset) == "default",
    });
    let subset = subset.ok_or_else(|| match subsets {
        [] => "it has no subsets; name only the split".into(),
        _ => format!(
            "end its name with :SUBSET/SPLIT, where the subset is one of {}",
            listed(subsets.iter().map(name_of))
        ),
    })?;
    let folder =
        subset["data_dir"].as_str().map(|folder| format!("{}/", folder.trim_end_matches('/'))).unwrap_or_default();
    let matching = |patterns: &Value| {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let mut found = Vec::new();
        for text in one_or_many(patterns).iter().filter_map(Value::as_str) {
            let pattern = Pattern::new(&format!("{folder}{}", text.trim_start_matches("./")))
                .map_err(|cause| format!("its README has the faulty pattern {text:?}: {cause}"))?;
            found.extend(names.iter().filter(|name| pattern.matches_with(name, options)));
        }
        Ok::<Vec<&str>, String>(found)
    };
    match &subset["data_files"] {
        Value::Null => by_names(&Vec::from_iter(names.iter().copied().filter(|name| name.starts_with(&folder)))),
        files if files[0].is_object() => {
            let split =
                |entry: &Value| Ok((entry["split"].as_str().unwrap_or("train").into(), matching(&entry["path"])?));
            one_or_many(files).iter().map(split).collect()
        }
        files => Ok([(String::new(), matching(files)?)].into()),
    }
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// The splits that the files' names suggest. If they suggest none, all files are in one without a name.
fn by_names<'a>(names: &[&'a str]) -> Result<Splits<'a>, String> {
    // Beside files of rows, a text is a note or a licence.
    let has_rows = names.iter().any(|name| is_named_as_rows(Path::new(name)));
    let is_data = if has_rows { is_named_as_rows } else { is_named_as_text };
    let data = Vec::from_iter(names.iter().copied().filter(|name| is_data(Path::new(name))));
    if data.is_empty() {
        let others = if names.is_empty() { String::new() } else { format!(", only {}", listed(names)) };
        return Err(format!("it has no file of CSV, TSV, JSON, JSON Lines, Parquet or plain text{others}"));
    }
    let rules: [fn(&str) -> BTreeSet<String>; 3] = [
        |name| SHARD.captures(name).ok().flatten().map(|parts| parts[1].to_string()).into_iter().collect(),
        |name| by_keywords(name.rsplit_once('/').map_or("", |(folder, _)| folder)),
        |name| by_keywords(name.rsplit('/').next().unwrap_or(name)),
    ];
    for rule in rules {
        let mut splits = Splits::new();
        for name in &data {
            rule(name).into_iter().for_each(|split| splits.entry(split).or_default().push(name));
        }
        let training = splits.get("train").into_iter().flatten();
        if let Some(name) = training.copied().find(|name| rule(name).len() > 1) {
            return Err(format!(
                "by its name, {name:?} is both for training and held out; rename it, or name the files one by one"
            ));
        } else if !splits.is_empty() {
            return Ok(splits);
        }
    }
    Ok([(String::new(), data)].into())
}

fn by_keywords(name: &str) -> BTreeSet<String> {
    let name = name.to_lowercase();
    let words = Vec::from_iter(name.split(|mark: char| mark.is_ascii_digit() || "-._ /".contains(mark)));
    let is_named = |keywords: &[&str]| keywords.iter().any(|keyword| words.contains(keyword));
    KEYWORDS.iter().filter(|(_, keywords)| is_named(keywords)).map(|(split, _)| split.to_string()).collect()
}
