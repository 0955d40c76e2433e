//! Folders, their splits, and plain text.

use std::fs;

use lanefuse_engine::Result;
use lanefuse_engine::data::{DataFiles, Dataset, Purpose};
use tempfile::TempDir;

use crate::fixtures::{CHATML, assert_refused, learnt, tokenizer};

/// The names of the files that are chosen from a folder with `names`, with spaces between them.
fn chosen(names: &str, split: &str, purpose: Purpose) -> Result<String> {
    let folder = TempDir::new().unwrap();
    for path in names.split_whitespace().map(|name| folder.path().join(name)) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, "").unwrap();
    }
    let files = DataFiles::find_for(purpose, &[format!("{}{split}", folder.path().display())], &[])?;
    let names = files.paths().iter().map(|path| path.strip_prefix(&folder).unwrap().to_str().unwrap());
    Ok(Vec::from_iter(names).join(" ").replace('\\', "/"))
}

#[test]
fn a_folder_gives_its_files_in_the_order_of_their_names() {
    let names = "b.jsonl more/c.parquet a.csv notes.txt README.md .hidden/d.csv ~$a.csv dataset_info.json a.xlsx";
    for purpose in [Purpose::Training, Purpose::Test] {
        assert_eq!(chosen(names, "", purpose).unwrap(), "a.csv b.jsonl more/c.parquet");
    }
    assert_eq!(chosen("b.txt a.txt latest.txt", ":train", Purpose::Test).unwrap(), "a.txt b.txt latest.txt");
    assert_refused(chosen("a.xlsx", "", Purpose::Training), &["no file of CSV", "a.xlsx"]);
}

#[test]
fn a_folders_test_rows_are_not_trained_on() {
    let names = "Train.csv tickets_train2.csv dev.csv test.csv";
    assert_eq!(chosen(names, "", Purpose::Training).unwrap(), "Train.csv tickets_train2.csv");
    assert_eq!(chosen(names, "", Purpose::Validation).unwrap(), "dev.csv");
    assert_eq!(chosen(names, "", Purpose::Test).unwrap(), "test.csv");
    assert_eq!(chosen(names, ":validation", Purpose::Training).unwrap(), "dev.csv");
    assert_eq!(chosen("train/a.csv test/train.csv", "", Purpose::Training).unwrap(), "train/a.csv");
    let shards = "data/train_sft-00000-of-00001.parquet data/test_sft-00000-of-00001-ab12.parquet";
    assert_eq!(chosen(shards, ":test_sft", Purpose::Test).unwrap(), "data/test_sft-00000-of-00001-ab12.parquet");
    assert_refused(chosen(shards, "", Purpose::Training), &["no split \"train\"", ":test_sft, :train_sft"]);
    let both = chosen("staff_training_train.csv staff_training_test.csv", "", Purpose::Training);
    assert_refused(both, &["staff_training_test.csv", "both for training and held out"]);
    assert_refused(chosen("train.csv", "", Purpose::Test), &["no split \"test\"", ":train"]);
}

#[test]
fn plain_text_is_cut_into_rows_that_hold_all_of_it() {
    let (folder, tokenizer) = (TempDir::new().unwrap(), tokenizer(CHATML));
    let (path, text) = (folder.path().join("book.txt"), "[One] line, and some text.\n\nAnother line.\n".repeat(9));
    fs::write(&path, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    let load = |length| Dataset::load(&DataFiles::find(&[&path], &[]).unwrap(), &tokenizer, length);
    let rows = load(32).unwrap();
    let opening = tokenizer.encode("").unwrap();
    assert!(rows.examples.len() > 2 && rows.report.longest_row == 32 && rows.report.rows_cut == 0);
    let tokens =
        Vec::from_iter(rows.examples.iter().flat_map(|row| row.tokens.strip_prefix(&opening[..]).unwrap()).copied());
    assert_eq!(tokenizer.decode(&tokens).unwrap(), text);
    assert_eq!(learnt(&tokenizer, &rows).len(), rows.examples.len());
    assert_eq!(rows.report.labelled_tokens, rows.report.tokens - rows.report.rows);
    fs::write(&path, " \n").unwrap();
    assert_refused(load(32), &["has no rows"]);
    fs::write(&path, "a").unwrap();
    assert_refused(load(32), &["too short", "two tokens"]);
    fs::write(&path, "a ".repeat(9 << 20)).unwrap();
    assert_refused(load(32), &["16 MiB"]);
}
