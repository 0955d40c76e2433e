//! The machine, as a tree of files and an environment. It is only ever read.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::windows::Windows;

pub struct System {
    /// What stands for `/`.
    pub root: PathBuf,
    pub variables: BTreeMap<String, String>,
    /// Whether this process may read and write the file.
    pub may_open: fn(&Path) -> bool,
    /// `None` unless this is Windows.
    pub windows: Option<Windows>,
}

impl System {
    /// This process's machine, or the Linux machine whose files are in `root`.
    pub fn new(root: Option<PathBuf>) -> Self {
        let variables = env::vars_os().map(|(name, value)| {
            let name = name.to_string_lossy();
            (if cfg!(windows) { name.to_uppercase() } else { name.into() }, value.to_string_lossy().into())
        });
        let windows = if root.is_none() { Windows::of_this_machine() } else { None };
        Self { root: root.unwrap_or_else(|| "/".into()), variables: variables.collect(), may_open, windows }
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }

    /// Where the machine's `path` is to be read.
    pub fn locate(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
    }

    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        self.locate(path).exists()
    }

    /// Without the white space around it. In a container many files exist but cannot be read.
    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        Some(String::from_utf8_lossy(&fs::read(self.locate(path)).ok()?).trim().into())
    }

    /// A file that holds a decimal number, or a hexadecimal one after `0x`.
    pub fn number(&self, path: impl AsRef<Path>) -> Option<u64> {
        let text = self.text(path)?;
        text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16)).ok()
    }

    /// The entries whose names start with `prefix`, in order.
    pub fn list(&self, folder: impl AsRef<Path>, prefix: &str) -> Vec<PathBuf> {
        let names = fs::read_dir(self.locate(&folder)).into_iter().flatten().flatten().map(|entry| entry.file_name());
        let matching = names.filter(|name| name.to_string_lossy().starts_with(prefix));
        let mut paths = Vec::from_iter(matching.map(|name| folder.as_ref().join(name)));
        paths.sort();
        paths
    }

    /// The path without links.
    pub fn resolve(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        let (real, root) = (self.locate(path).canonicalize().ok()?, self.root.canonicalize().ok()?);
        Some(Path::new("/").join(real.strip_prefix(root).ok()?))
    }

    /// Total and available, in bytes.
    pub fn ram(&self) -> Option<(u64, u64)> {
        if cfg!(windows) {
            return lanefuse::internal::host_memory().map(|ram| (ram.total as u64, ram.available as u64));
        }
        let figures = self.text("/proc/meminfo")?;
        let bytes = |key| field(&figures, key)?.strip_suffix(" kB")?.parse::<u64>().ok()?.checked_mul(1024);
        bytes("MemTotal:").zip(bytes("MemAvailable:"))
    }

    /// The kernel's messages, which many systems show to root alone.
    pub fn kernel_log(&self) -> Option<String> {
        let records =
            BufReader::new(open_without_waiting(&self.locate("/dev/kmsg"))?).split(b'\n').map_while(Result::ok);
        // A record is `level,number,time,flags;message`, and then lines of properties, which are indented.
        let messages = records.filter(|record| !record.starts_with(b" "));
        Some(
            messages
                .filter_map(|record| Some(format!("{}\n", String::from_utf8_lossy(&record).split_once(';')?.1)))
                .collect(),
        )
    }
}

/// The rest of the first line of `text` that starts with `key`.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(key)).map(|value| value.trim().trim_matches(['"', '\'']))
}

/// The kernel is asked, since access lists and a container's rules count as much as the file's mode.
#[cfg(unix)]
fn may_open(path: &Path) -> bool {
    let Ok(path) = std::ffi::CString::new(path.as_os_str().as_encoded_bytes()) else { return false };
    // SAFETY: the path ends in a zero byte.
    unsafe { libc::access(path.as_ptr(), libc::R_OK | libc::W_OK) == 0 }
}

#[cfg(not(unix))]
fn may_open(path: &Path) -> bool {
    path.exists()
}

/// At the end of the kernel's log, a read then fails instead of waiting for more.
#[cfg(unix)]
fn open_without_waiting(path: &Path) -> Option<fs::File> {
    use std::os::unix::fs::OpenOptionsExt;
    fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()
}

#[cfg(not(unix))]
fn open_without_waiting(_: &Path) -> Option<fs::File> {
    None
}
