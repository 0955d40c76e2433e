//! The command's integration tests, in one binary because linking is slow.

mod completions;
mod doctor;
#[allow(dead_code, reason = "the engine's tests use the rest")]
#[path = "../../../engine/tests/engine/fixtures.rs"]
mod fixtures;
#[cfg(target_os = "linux")]
mod hip;
#[cfg(all(feature = "sim", target_os = "linux", target_arch = "x86_64"))]
mod profile;
#[path = "../../../engine/tests/engine/random_requests.rs"]
mod random_requests;
mod serve;
#[path = "../../../engine/tests/engine/tiny_model.rs"]
mod tiny_model;
mod tools;
mod train;

use std::process::Command;

fn lanefuse(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lanefuse"));
    command.args(arguments.split_whitespace());
    command
}

#[cfg(all(feature = "sim", target_os = "linux", target_arch = "x86_64"))]
#[track_caller]
fn json(arguments: &str) -> serde_json::Value {
    let output = lanefuse(arguments).arg("--json").output().unwrap();
    assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn refused(command: &mut Command, parts: &[&str]) -> String {
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.code() == Some(1) && !message.contains("panicked"),
        "{command:?}: {}: {message}",
        output.status
    );
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} does not say all of {parts:?}");
    message
}
