//! Loads the runtime and launches a kernel. Either can crash or hang, so a child process does it.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result};
use lanefuse::Device;
use lanefuse::internal::Suite;
use lanefuse::internal::hip::{Properties, Survey, libraries};
use serde::{Deserialize, Serialize};
use tracing::subscriber::NoSubscriber;

use super::facts::{HIP, HSA};
use super::gpus::Version;
use crate::child::{Child, send};

/// What the child found, as far as it came.
#[derive(Default)]
pub struct Probe {
    /// The loader's complaint for each library that it did not load.
    pub unloadable: Vec<(PathBuf, String)>,
    /// In the order of the search, which ends at the first that has a device.
    pub runtimes: Vec<Runtime>,
    /// What the child was at when it crashed or hung in a runtime's start, and how it ended.
    pub failed_start: Option<String>,
    pub opened: Option<Result<Opened, String>>,
    /// The case's name, or the ways in which it failed.
    pub launch: Option<Result<String, Vec<String>>>,
    /// The end of the child's standard error, where a runtime complains.
    pub last_words: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Runtime {
    pub path: PathBuf,
    pub version: Option<Version>,
    pub devices: Result<Vec<Properties>, String>,
    /// The HIP and HSA libraries that the process had loaded by then.
    pub mapped: BTreeSet<PathBuf>,
}

#[derive(Serialize, Deserialize)]
pub struct Opened {
    pub name: String,
    pub description: String,
    /// `None` for the CPU.
    pub target: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Message {
    Loading(PathBuf),
    Unloadable(PathBuf, String),
    Loaded(Runtime),
    Opened(Result<Opened, String>),
    Launched(Result<String, Vec<String>>),
    Done,
}

impl Probe {
    /// A child that is silent for `patience` counts as hung.
    pub fn run(device: &str, patience: Duration) -> Result<Self> {
        let mut command = Command::new(env::current_exe().context("cannot find this program's own file")?);
        command.args(["doctor", "--worker", &format!("--device={device}")]);
        // The runtime tells its errors, and its compiler library leaves no cache behind.
        command.envs([("AMD_LOG_LEVEL", "1"), ("AMD_COMGR_CACHE", "0")]);
        let ((errors, writer), (sender, said)) = (io::pipe()?, mpsc::channel());
        command.stderr(writer);
        let child = Child::start(command, patience).context("cannot start the process that tries the GPU")?;
        thread::spawn(move || {
            let lines = BufReader::new(errors).split(b'\n').map_while(Result::ok);
            let lines =
                lines.map(|line| String::from_utf8_lossy(&line).trim().to_string()).filter(|line| !line.is_empty());
            sender.send(lines.fold(Vec::new(), |mut last: Vec<String>, line| {
                const KEPT: usize = 4;
                last.drain(..last.len().saturating_sub(KEPT - 1));
                last.push(line);
                last
            }))
        });
        let probe = Self::follow(child);
        Ok(Self { last_words: said.recv_timeout(Duration::from_secs(1)).unwrap_or_default(), ..probe })
    }

    fn follow(mut child: Child<Message>) -> Self {
        let (mut probe, mut loading) = (Self::default(), None);
        loop {
            match child.receive() {
                Ok(Message::Loading(path)) => loading = Some(path),
                Ok(Message::Unloadable(path, reason)) => {
                    probe.unloadable.push((path, reason));
                    loading = None;
                }
                Ok(Message::Loaded(runtime)) => {
                    probe.runtimes.push(runtime);
                    loading = None;
                }
                Ok(Message::Opened(opened)) => probe.opened = Some(opened),
                Ok(Message::Launched(launch)) => probe.launch = Some(launch),
                Ok(Message::Done) => return probe,
                Err(end) => {
                    match (loading, &probe.opened) {
                        (Some(path), _) => {
                            probe.failed_start = Some(format!("while {} started, {end}", path.display()))
                        }
                        (None, None) => probe.opened = Some(Err(format!("while the device was opened, {end}"))),
                        (None, Some(_)) => probe.launch = Some(Err(vec![format!("during the launch, {end}")])),
                    }
                    return probe;
                }
            }
        }
    }
}

/// The child's part.
pub fn work(device: &str) -> Result<()> {
    // The parent draws its own conclusions, so the library's warnings would only hide the runtime's.
    let _silence = tracing::subscriber::set_default(NoSubscriber::default());
    #[cfg(unix)]
    // SAFETY: the pointer is to a temporary that outlives the call. With this limit a crash leaves no core file.
    unsafe {
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 })
    };
    for library in libraries() {
        let path = PathBuf::from(library.path().to_string_lossy().as_ref());
        send(&Message::Loading(path.clone()))?;
        match library.survey() {
            Err(reason) => send(&Message::Unloadable(path, reason))?,
            Ok(Survey { version, devices, .. }) => {
                let has_devices = devices.is_ok();
                send(&Message::Loaded(Runtime { path, version, devices, mapped: mapped_libraries() }))?;
                if has_devices {
                    break;
                }
            }
        }
    }
    match Device::open(device) {
        Ok(device) => launch(&device)?,
        Err(error) => send(&Message::Opened(Err(error.to_string())))?,
    }
    send(&Message::Done)
}

fn launch(device: &Device) -> Result<()> {
    let (name, description, target) = (device.name().into(), device.to_string(), device.target().map(String::from));
    send(&Message::Opened(Ok(Opened { name, description, target })))?;
    if device.target().is_none() {
        return Ok(());
    }
    // It runs every variant, and so the matrix unit too.
    let case = Suite::Small.cases().into_iter().find(|case| case.name.starts_with("matmul bf16"));
    let case = case.expect("the suite has a product in each type");
    let failures = case.run(device).failures;
    send(&Message::Launched(if failures.is_empty() { Ok(case.name) } else { Err(failures) }))
}

fn mapped_libraries() -> BTreeSet<PathBuf> {
    let mappings = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let paths = mappings.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    paths.filter(|path| path.contains(HIP) || path.contains(HSA)).map(PathBuf::from).collect()
}
