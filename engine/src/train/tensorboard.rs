//! Writes the log as TensorBoard's event files. Such a file is a list of TFRecords, each of which holds the protocol
//! buffer of one `Event`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crc::{CRC_32_ISCSI, Crc};
use serde_json::json;

use super::log::LogEntry;
use crate::{Error, Result};

/// In the output folder, as with transformers.
const FOLDER: &str = "runs";
const SUFFIX: &str = ".lanefuse";
static CRC_32C: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

// The key of each field: its number times 8, and its wire type.
const EVENT_WALL_TIME: u8 = 1 << 3 | 1;
const EVENT_STEP: u8 = 2 << 3;
const EVENT_FILE_VERSION: u8 = 3 << 3 | 2;
const EVENT_SUMMARY: u8 = 5 << 3 | 2;
const EVENT_SESSION_LOG: u8 = 7 << 3 | 2;
const SESSION_LOG_STATUS: u8 = 1 << 3;
const SUMMARY_VALUE: u8 = 1 << 3 | 2;
const VALUE_TAG: u8 = 1 << 3 | 2;
const VALUE_SIMPLE_VALUE: u8 = 2 << 3 | 5;
/// A session's status.
const START: usize = 1;

/// The file of one start of a run. Each resumption has another.
pub(super) struct EventFile {
    file: File,
    path: PathBuf,
}

impl EventFile {
    /// For a run that goes on after `log`, whose steps reach to `done`. If the output folder has no events yet, it gets
    /// that log too.
    pub fn create(output: &Path, log: &[LogEntry], done: usize) -> Result<Self> {
        let (folder, now) = (output.join(FOLDER), now());
        let (first_step, unwritten) = if done > 0 && folder.exists() { (done + 1, &[][..]) } else { (0, log) };
        // TensorBoard reads a folder's files in the order of their names.
        let path = folder.join(format!("events.out.tfevents.{}.{:09}{SUFFIX}", now.as_secs(), now.subsec_nanos()));
        let create = || {
            fs::create_dir_all(&folder)?;
            let mut events = Self { file: File::create_new(&path)?, path: path.clone() };
            events.write(0, &field(EVENT_FILE_VERSION, b"brain.Event:2"))?;
            // This makes TensorBoard forget what a killed run wrote after its last checkpoint.
            events.write(first_step, &field(EVENT_SESSION_LOG, &integer(SESSION_LOG_STATUS, START)))?;
            unwritten.iter().try_for_each(|entry| events.write(entry.step, &summary(entry)))?;
            Ok(events)
        };
        create().map_err(Error::io("write", &path))
    }

    pub fn add(&mut self, entry: &LogEntry) -> Result<()> {
        self.write(entry.step, &summary(entry)).map_err(Error::io("write", &self.path))
    }

    fn write(&mut self, step: usize, content: &[u8]) -> io::Result<()> {
        let time = now().as_secs_f64().to_le_bytes();
        self.file.write_all(&record(&[&[EVENT_WALL_TIME][..], &time, &integer(EVENT_STEP, step), content].concat()))
    }
}

/// Whether `path` is the folder of a run's events, with nothing else in it.
pub(super) fn is_folder_of_events(path: &Path) -> bool {
    let is_own = |entry: io::Result<fs::DirEntry>| {
        entry.is_ok_and(|entry| entry.file_name().as_encoded_bytes().ends_with(SUFFIX.as_bytes()))
    };
    path.ends_with(FOLDER) && fs::read_dir(path).is_ok_and(|mut entries| entries.all(is_own))
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The entry's figures, with transformers' tags: `train/loss`, `eval/loss` and so on.
fn summary(entry: &LogEntry) -> Vec<u8> {
    let members = json!(entry);
    let figures = members.as_object().into_iter().flatten().filter(|(name, _)| *name != "step");
    let values = figures.flat_map(|(name, figure)| {
        let tag = name.strip_prefix("eval_").map_or_else(|| format!("train/{name}"), |name| format!("eval/{name}"));
        let figure = (figure.as_f64().unwrap_or(f64::NAN) as f32).to_le_bytes();
        field(SUMMARY_VALUE, &[&field(VALUE_TAG, tag.as_bytes())[..], &[VALUE_SIMPLE_VALUE], &figure].concat())
    });
    field(EVENT_SUMMARY, &Vec::from_iter(values))
}

fn integer(key: u8, mut value: usize) -> Vec<u8> {
    let mut bytes = vec![key];
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

fn field(key: u8, content: &[u8]) -> Vec<u8> {
    [&integer(key, content.len()), content].concat()
}

/// The length and the data, each with its masked checksum.
fn record(data: &[u8]) -> Vec<u8> {
    let checksum = |bytes: &[u8]| CRC_32C.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let length = (data.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), data, &checksum(data)].concat()
}
