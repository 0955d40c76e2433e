//! `serve`, through a small HTTP client of the tests' own.

mod access;
mod adapters;
mod flags;
mod limits;
mod models;
mod requests;
mod speculation;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use lanefuse::internal::Random;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::{CHATML, config, model_folder, with, write_json};
use crate::{refused, tiny_model};

const CHAT: &str = "/v1/chat/completions";

/// A random model with a token for each byte, and a context of 4,096.
fn model(template: &str) -> TempDir {
    let (folder, mut random) = (model_folder(json!({"chat_template": template})), Random::new(1));
    let shape = json!({"hidden_size": 64, "num_attention_heads": 2, "max_position_embeddings": 4096});
    write_json(folder.path().join("config.json"), &with(config(), shape));
    tiny_model::write_weights(folder.path(), |name, _| {
        f32::from(name.contains("norm")) + (random.uniform() as f32 - 0.5) / 2.0
    });
    folder
}

/// A command on the CPU, in `folder`, after a shell's `preamble` if there is one.
fn command(folder: &Path, preamble: &str, arguments: &str) -> Command {
    let program = env!("CARGO_BIN_EXE_lanefuse");
    let mut command = Command::new(if preamble.is_empty() { program } else { "sh" });
    if !preamble.is_empty() {
        command.args(["-c", &format!("{preamble}; exec \"$0\" \"$@\""), program]);
    }
    command.args(["--device", "cpu"]).args(arguments.split_whitespace());
    command.current_dir(folder).env("HF_HUB_OFFLINE", "1").env("RAYON_NUM_THREADS", "1").env_remove("LLAMA_API_KEY");
    command
}

struct Server {
    process: Child,
    port: u16,
    /// What it printed before it listened.
    log: String,
}

struct Response {
    status: u16,
    /// In lower case.
    head: String,
    text: String,
}

impl Response {
    fn json(&self) -> Value {
        self.text.parse().unwrap_or_else(|_| panic!("{}: {}", self.status, self.text))
    }
}

impl Server {
    /// Of the model in `folder`.
    fn new(folder: &TempDir, flags: &str) -> Self {
        Self::start(&mut command(folder.path(), "", &format!("serve --model . --port 0 {flags}")))
    }

    fn start(command: &mut Command) -> Self {
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let (mut lines, mut log) = (BufReader::new(process.stderr.take().unwrap()).lines(), String::new());
        let port = lines.by_ref().map(Result::unwrap).find_map(|line| {
            log.extend([&line, "\n"]);
            line.strip_prefix("listening on http://127.0.0.1:")?.split(' ').next()?.parse().ok()
        });
        // A full pipe would hold it up.
        std::thread::spawn(move || lines.count());
        let server = Self { process, port: port.unwrap_or(0), log };
        assert!(port.is_some(), "{}", server.log);
        server
    }

    fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        stream
    }

    /// In HTTP/1.0, whose response has no chunks and ends with its connection. Each of `headers` ends in a line break.
    fn send(&self, method_and_route: &str, headers: &str, body: &str) -> TcpStream {
        let mut stream = self.connect();
        write!(stream, "{method_and_route} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        stream
    }

    fn call(&self, method_and_route: &str, headers: &str, body: &str) -> Response {
        read_response(self.send(method_and_route, headers, body))
    }

    fn post(&self, route: &str, body: &Value) -> Response {
        self.call(&format!("POST {route}"), "", &body.to_string())
    }

    #[track_caller]
    fn ask(&self, route: &str, body: &Value) -> Value {
        let response = self.post(route, body);
        assert_eq!(response.status, 200, "{}", response.text);
        response.json()
    }

    #[track_caller]
    fn refuses(&self, route: &str, body: &Value, part: &str) {
        let Response { status, text, .. } = self.post(route, body);
        assert!(status == 400 && text.contains(part), "{status} {text} does not say {part:?}");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

fn read_response(mut stream: TcpStream) -> Response {
    let mut all = String::new();
    stream.read_to_string(&mut all).unwrap();
    let end = all.find("\r\n\r\n").unwrap_or_else(|| panic!("there is no response: {all:?}")) + 4;
    let text = all.split_off(end);
    Response { status: all[9..12].parse().unwrap(), head: all.to_lowercase(), text }
}

/// A request for a short reply, with `changes`.
fn hello(changes: Value) -> Value {
    with(json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}), changes)
}
