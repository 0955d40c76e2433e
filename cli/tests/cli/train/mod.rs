//! `train`, and `generate` on what it writes.

mod adapters;
mod best;
mod config;
mod continuing;
#[cfg(unix)]
mod dates;
mod engine_api;
mod fitting;
mod learning;
mod preference;
mod refusals;
mod results;
#[cfg(unix)]
mod resuming;
#[cfg(all(feature = "sim", target_os = "linux", target_arch = "x86_64"))]
mod split;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{refused, tiny_model};

const FACTS: [(&str, &str); 4] = [("sky", "blue"), ("grass", "green"), ("1+1", "2"), ("snow", "white")];
const TRAIN: &str = "train --model model --data rows.jsonl";

/// A folder to run commands in, with a tiny `model` and `rows.jsonl`.
struct Workspace(TempDir);

impl Workspace {
    fn new() -> Self {
        let workspace = Self(TempDir::new().unwrap());
        tiny_model::write_model(&workspace.path("model"), json!({}), 1);
        workspace.write_rows("rows.jsonl", &FACTS);
        workspace
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write_rows(&self, name: &str, facts: &[(&str, &str)]) {
        let line =
            |(prompt, completion): &(_, _)| json!({"prompt": prompt, "completion": completion}).to_string() + "\n";
        fs::write(self.path(name), facts.iter().map(line).collect::<String>()).unwrap();
    }

    /// Writes the facts to `pairs.jsonl`, each with a wrong answer.
    fn write_pairs(&self) {
        let line = |(question, answer)| json!({"instruction": question, "chosen": answer, "rejected": "no idea"});
        fs::write(self.path("pairs.jsonl"), FACTS.map(|fact| line(fact).to_string()).join("\n")).unwrap();
    }

    /// On the CPU, unless `arguments` name a device. `launcher` stands before the command's name.
    fn command_under(&self, launcher: &[&str], arguments: &str) -> Command {
        let device = if arguments.contains("--device") { "" } else { "--device cpu" };
        let mut words = launcher.iter().copied().chain([env!("CARGO_BIN_EXE_lanefuse")]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).args(device.split_whitespace()).args(arguments.split_whitespace());
        command.current_dir(&self.0).env("HF_HUB_OFFLINE", "1").env("RAYON_NUM_THREADS", "1");
        command
    }

    fn command(&self, arguments: &str) -> Command {
        self.command_under(&[], arguments)
    }

    #[track_caller]
    fn json(&self, arguments: &str) -> Value {
        let output = self.command(arguments).arg("--json").output().unwrap();
        assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    /// What a command that succeeds writes to standard error.
    #[track_caller]
    fn log(&self, arguments: &str) -> String {
        let output = self.command(arguments).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{arguments}: {log}");
        log
    }

    #[track_caller]
    fn refused(&self, arguments: &str, parts: &[&str]) -> String {
        refused(&mut self.command(arguments), parts)
    }

    /// Every file in a folder and below it.
    fn files(&self, name: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        let (root, mut files) = (self.path(name), BTreeMap::new());
        let mut folders = vec![root.clone()];
        while let Some(folder) = folders.pop() {
            for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
                if path.is_dir() {
                    folders.push(path);
                } else {
                    files.insert(path.strip_prefix(&root).unwrap().into(), fs::read(&path).unwrap());
                }
            }
        }
        files
    }

    /// The steps of a folder's checkpoints, in order.
    fn checkpoints(&self, name: &str) -> Vec<usize> {
        let names = fs::read_dir(self.path(name)).into_iter().flatten().map(|entry| entry.unwrap().file_name());
        let mut steps =
            Vec::from_iter(names.filter_map(|name| name.to_str()?.strip_prefix("checkpoint-")?.parse().ok()));
        steps.sort_unstable();
        steps
    }
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}
