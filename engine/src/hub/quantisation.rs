//! The models among a repository's GGUF files, and the one that a tag such as `Q4_K_M` names.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use fancy_regex::Regex;
use indicatif::HumanBytes;
use serde::Deserialize;

use super::checksum::Checksum;

/// For an id without a tag, as in llama.cpp. The second is for a repository that lacks the first.
pub(super) const DEFAULTS: [&str; 2] = ["Q4_K_M", "Q8_0"];

/// Marks a variant of a type that gives some tensors more bits.
const DYNAMIC: &str = "UD-";

/// A file's name without its ending, and the number of parts if it is one.
static FILE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?i)^(.+?)(?:-[0-9]{5}-of-([0-9]{5}))?\.gguf$").expect("the pattern is valid"));

static TYPE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q[0-9]|B?FP?(?:16|32)|[A-Z]{2}FP4)(?:_[A-Z0-9]{1,3})*(?![A-Z0-9])")
        .expect("the pattern is valid")
});

/// One model in a repository of GGUF files on the hub.
#[derive(Clone, Debug)]
pub struct Quantisation {
    /// What to open it by: `owner/name:tag`.
    pub id: String,
    /// The size of all of its files.
    pub bytes: u64,
    /// Its path in the repository, without the part's number and the ending.
    stem: String,
    /// Its type in capitals, if its path has one.
    kind: Option<String>,
    pub(super) commit: String,
    /// At least one, in order.
    pub(super) files: Vec<Listed>,
}

/// A file of a repository.
#[derive(Clone, Debug, Default, Deserialize)]
pub(super) struct Listed {
    #[serde(rename = "rfilename")]
    pub(super) name: String,
    #[serde(rename = "size")]
    pub(super) bytes: Option<u64>,
    #[serde(default)]
    pub(super) lfs: serde_json::Value,
}

impl Listed {
    pub(super) fn checksum(&self) -> Checksum {
        Checksum::new(self.bytes, self.lfs["sha256"].as_str())
    }
}

impl Quantisation {
    /// Its type, such as `Q4_K_M`, or its file's name where that is not enough.
    pub fn tag(&self) -> &str {
        self.id.split_once(':').map_or("", |(_, tag)| tag)
    }

    pub(super) fn is_called(&self, tag: &str) -> bool {
        [self.tag(), &self.stem, &self.files[0].name].iter().any(|name| name.eq_ignore_ascii_case(tag))
    }

    /// Whether `tag` is its type, or the one that its type is a variant of.
    pub(super) fn is_of_type(&self, tag: &str) -> bool {
        let mut kinds = self.kind.iter().flat_map(|kind| [kind, kind.trim_start_matches(DYNAMIC)]);
        kinds.any(|kind| kind.eq_ignore_ascii_case(tag))
    }
}

/// The models of which `files` has every part, smallest first.
pub(super) fn group(repository: &str, commit: &str, files: impl IntoIterator<Item = Listed>) -> Vec<Quantisation> {
    let mut models = BTreeMap::<_, Vec<Listed>>::new();
    for file in files {
        if let Ok(Some(found)) = FILE.captures(&file.name) {
            let parts = found.get(2).and_then(|count| count.as_str().parse::<usize>().ok());
            models.entry((found[1].to_string(), parts)).or_default().push(file);
        }
    }
    let complete = models.into_iter().filter(|((_, parts), files)| files.len() == parts.unwrap_or(1));
    let mut found = Vec::from_iter(complete.filter_map(|((stem, _), mut files)| {
        let kind = TYPE.find_iter(&stem.to_uppercase()).flatten().last().map(|kind| kind.as_str().to_string());
        files.sort_by(|a, b| a.name.cmp(&b.name));
        let bytes = files.iter().filter_map(|file| file.bytes).fold(0, u64::saturating_add);
        let id = format!("{repository}:{}", kind.as_ref().unwrap_or(&stem));
        is_model(&stem, kind.is_some()).then(|| Quantisation { id, bytes, stem, kind, commit: commit.into(), files })
    }));
    let mut uses = BTreeMap::<_, usize>::new();
    found.iter().for_each(|model| *uses.entry(model.id.clone()).or_default() += 1);
    for model in found.iter_mut().filter(|model| uses[&model.id] > 1) {
        model.id = format!("{repository}:{}", model.files[0].name);
    }
    found.sort_by_key(|model| model.bytes);
    found
}

/// Image encoders, importance matrices and draft heads are GGUF files too.
fn is_model(stem: &str, has_type: bool) -> bool {
    let name = stem.rsplit('/').next().unwrap_or(stem).to_lowercase();
    !name.contains("mmproj")
        && (has_type || !name.contains("imatrix"))
        && !["mtp-", "eagle3-", "dflash-", "dspark-"].iter().any(|prefix| name.starts_with(prefix))
}

/// The tag that an id without one stands for: a default, or that of the only model.
pub(super) fn default_tag(choices: &[Quantisation]) -> &str {
    let present = DEFAULTS.into_iter().find(|tag| choices.iter().any(|choice| choice.is_of_type(tag)));
    present.unwrap_or(if let [only] = choices { only.tag() } else { DEFAULTS[0] })
}

/// The one of `choices` that `tag` names, or the end of a sentence that lists them.
pub(super) fn choose<'a>(choices: &'a [Quantisation], tag: &str) -> Result<&'a Quantisation, String> {
    let of_type = Vec::from_iter(choices.iter().filter(|choice| choice.is_of_type(tag)));
    let (problem, offered) = match (choices.iter().find(|choice| choice.is_called(tag)), &of_type[..]) {
        (Some(chosen), _) | (None, &[chosen]) => return Ok(chosen),
        (None, []) => ("no", choices.iter().collect()),
        (None, _) => ("more than one", of_type),
    };
    let list = Vec::from_iter(offered.iter().map(|choice| format!("{} ({})", choice.tag(), HumanBytes(choice.bytes))));
    let example = offered.first().map_or("", |choice| &choice.id);
    Err(format!("has {problem} GGUF file of {tag:?}. Choose, as in {example}, from: {}", list.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(names: &[&str], tag: &str) -> Result<Vec<String>, String> {
        let choices = group(
            "a/b",
            "",
            names.iter().map(|&name| Listed { name: name.into(), bytes: Some(1024), ..Listed::default() }),
        );
        choose(&choices, tag).map(|chosen| chosen.files.iter().map(|file| file.name.clone()).collect())
    }

    #[test]
    fn a_tag_names_one_whole_model() {
        let names = [
            "mmproj-m-Q4_K_M.gguf",
            "m-UD-Q4_K_XL.gguf",
            "m-UD-Q4_K_M.gguf",
            "m.q4_k_m.gguf",
            "m-IQ4_XS-imatrix.gguf",
            "m-Q2_K_L.gguf",
            "BF16/m-00002-of-00002.gguf",
            "BF16/m-00001-of-00002.gguf",
            "m-Q8_0-00001-of-00002.gguf",
            "imatrix.gguf",
            "plain.gguf",
            "README.md",
        ];
        for (tag, expected) in [
            ("Q4_K_M", &[3][..]),
            ("ud-q4_k_m", &[2]),
            ("Q4_K_XL", &[1]),
            ("iq4_xs", &[4]),
            ("bf16", &[7, 6]),
            ("plain", &[10]),
            ("m-Q2_K_L.gguf", &[5]),
        ] {
            assert_eq!(chosen(&names, tag).unwrap(), Vec::from_iter(expected.iter().map(|&at| names[at])), "{tag}");
        }
        for tag in ["Q4_K", "Q4_XS", "Q2_K", "F16", "Q8_0", "imatrix", ".*", ""] {
            let problem = chosen(&names, tag).unwrap_err();
            assert!(problem.contains("has no") && problem.contains("BF16 (2.00 KiB)"), "{tag}: {problem}");
        }
    }

    #[test]
    fn two_models_of_one_type_are_told_apart_by_their_files() {
        let names = ["1B-Q8_0.gguf", "3B-Q8_0.gguf"];
        assert!(chosen(&names, "Q8_0").unwrap_err().contains("more than one"));
        assert_eq!(chosen(&names, "3b-q8_0").unwrap(), [names[1]]);
    }
}
