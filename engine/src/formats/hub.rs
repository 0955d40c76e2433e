//! Files of a model on the Hugging Face hub, through the cache that transformers uses.
//!
//! The hf-hub crate trusts only the certificates compiled into it, and asks for a file's revision in a way that some
//! mirrors do not answer. This makes the Python client's two requests instead: a HEAD for the commit, a GET for a file.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use indicatif::{ProgressBar, ProgressStyle};
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, RequestBuilder};

use super::atomic;

pub(super) struct HubModel {
    /// What a revision and a file's name are appended to.
    url: String,
    /// The model's folder in the cache.
    cache: PathBuf,
    /// Where `hf auth login` keeps its token.
    token_file: Option<PathBuf>,
    token: Option<String>,
    offline: bool,
}

impl HubModel {
    /// `None` unless `id` has the form `owner/name`.
    pub(super) fn new(id: &str) -> Option<Self> {
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let (owner, name) = id.split_once('/').filter(|(owner, name)| is_name(owner) && is_name(name))?;
        let text = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let path = |name| text(name).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Some(Self {
            url: format!("{}/{id}/resolve", endpoint.trim_end_matches('/')),
            cache: path("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub")).join(format!("models--{owner}--{name}")),
            token_file: Some(home.join("token")),
            token: text("HF_TOKEN"),
            offline: text("HF_HUB_OFFLINE").is_some_and(|on| ["1", "true", "yes", "on"].contains(&&*on.to_lowercase())),
        })
    }

    /// The cached copy of `name`, downloaded if need be, or `None` if the model has no such file.
    pub(super) fn file(&self, name: &str) -> Result<Option<PathBuf>, String> {
        match self.fetch(name) {
            Ok(path) => Ok(path),
            Err(ureq::Error::StatusCode(404)) => Ok(None),
            // The hub gives strangers the same answer for a model that is private and one that does not exist.
            Err(ureq::Error::StatusCode(401 | 403)) => Err(format!(
                "there is no such folder, and the hub refuses to give {name}. Check the spelling; if the model is \
                 gated or private, ask for access on its page and set HF_TOKEN"
            )),
            Err(cause) => Err(format!(
                "cannot download {name} into {} ({cause}). Check the connection and the disk, then run again to go on",
                self.cache.display()
            )),
        }
    }

    fn fetch(&self, name: &str) -> Result<Option<PathBuf>, ureq::Error> {
        let Some(commit) = self.commit()? else { return Ok(None) };
        let [path, absent] = ["snapshots", ".no_exist"].map(|part| self.cache.join(part).join(&commit).join(name));
        if path.exists() {
            return Ok(Some(path));
        }
        if self.offline || absent.exists() {
            return Ok(None);
        }
        let downloaded = self.download(&commit, name, &path);
        if let Err(ureq::Error::StatusCode(404)) = downloaded {
            // With this note, later runs need no network. Without it they only ask again.
            let _ = atomic::write_bytes(&absent, b"");
        }
        downloaded.map(|()| Some(path))
    }

    /// The revision that all files come from. Once cached it stays, so that a resumed run gets the same model.
    fn commit(&self) -> Result<Option<String>, ureq::Error> {
        let is_commit = |text: &&str| text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let reference = self.cache.join("refs").join("main");
        let cached = fs::read_to_string(&reference).unwrap_or_default();
        if is_commit(&cached.trim()) || self.offline {
            return Ok(Some(cached.trim()).filter(is_commit).map(String::from));
        }
        let response = self.authorised(agent().head(format!("{}/main/config.json", self.url))).call()?;
        let commit = response.headers().get("x-repo-commit").and_then(|value| value.to_str().ok()).filter(is_commit);
        let commit = commit.ok_or_else(|| io::Error::other("the server's answer names no revision"))?;
        atomic::write_bytes(&reference, commit.as_bytes()).map_err(io::Error::other)?;
        Ok(Some(commit.into()))
    }

    /// Goes on from where an earlier download of the same file stopped.
    fn download(&self, commit: &str, name: &str, path: &Path) -> Result<(), ureq::Error> {
        let partial = self.cache.join("blobs").join(format!("{commit}-{name}.incomplete"));
        for folder in [&partial, path].into_iter().filter_map(Path::parent) {
            fs::create_dir_all(folder)?;
        }
        let mut file = File::options().create(true).write(true).truncate(false).open(&partial)?;
        file.lock()?;
        if path.exists() {
            // Another process held the lock, and has finished.
            return Ok(());
        }
        // The last byte is asked for again, because a range may not be empty.
        let mut start = file.metadata()?.len().saturating_sub(1);
        let mut request = self.authorised(agent().get(format!("{}/{commit}/{name}", self.url)));
        if start > 0 {
            request = request.header("Range", format!("bytes={start}-"));
        }
        let response = request.call().inspect_err(|_| {
            if start == 0 {
                let _ = fs::remove_file(&partial);
            }
        })?;
        if response.status() != 206 {
            start = 0;
        }
        file.set_len(start)?;
        io::Seek::seek(&mut file, io::SeekFrom::End(0))?;

        let body = response.into_body();
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
        let bar = ProgressBar::new(start + body.content_length().unwrap_or(0))
            .with_style(style.expect("the template is valid"))
            .with_message(name.to_string())
            .with_position(start);
        io::copy(&mut bar.wrap_read(body.into_reader()), &mut file)?;
        file.sync_all()?;
        Ok(fs::rename(&partial, path)?)
    }

    fn authorised(&self, request: RequestBuilder<WithoutBody>) -> RequestBuilder<WithoutBody> {
        match self.token.clone().or_else(|| fs::read_to_string(self.token_file.as_ref()?).ok()) {
            Some(token) => request.header("Authorization", format!("Bearer {}", token.trim())),
            None => request,
        }
    }
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but the other provider is a far larger C build")]
fn agent() -> Agent {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    Agent::config_builder()
        .tls_config(tls.build())
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(Duration::from_secs(30)))
        // A mirror may fetch the whole file before it answers.
        .timeout_recv_response(Some(Duration::from_secs(600)))
        .build()
        .into()
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::thread;

    use super::*;

    #[test]
    fn a_download_resumes_and_is_then_served_from_the_cache() {
        let commit = "a".repeat(40);
        let script = [
            ("HEAD /main/config.json".into(), format!("200 OK\r\nx-repo-commit: {commit}\r\n\r\n")),
            (format!("GET /{commit}/weights"), "200 OK\r\ncontent-length: 6\r\n\r\nabcd".into()),
            ("range: bytes=3-".into(), "206 Partial\r\ncontent-length: 3\r\n\r\ndef".into()),
            ("/absent".into(), "404 Not Found\r\ncontent-length: 0\r\n\r\n".into()),
            ("/gated".to_string(), "401 Unauthorized\r\ncontent-length: 0\r\n\r\n".to_string()),
        ];
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let server = thread::spawn(move || {
            for (expected, answer) in script {
                let (mut stream, _) = listener.accept().unwrap();
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let request = String::from_iter(lines.take_while(|line| !line.is_empty()));
                assert!(request.contains(&expected), "{request}");
                stream.write_all(format!("HTTP/1.1 {answer}").as_bytes()).unwrap();
            }
        });
        let cache = tempfile::tempdir().unwrap();
        let model = HubModel { url, cache: cache.path().into(), token_file: None, token: None, offline: false };

        assert!(model.file("weights").unwrap_err().contains("cannot download weights"));
        // The server answers each of these once.
        for _ in 0..2 {
            assert_eq!(fs::read(model.file("weights").unwrap().unwrap()).unwrap(), b"abcdef");
            assert_eq!(model.file("absent"), Ok(None));
        }
        assert!(model.file("gated").unwrap_err().contains("HF_TOKEN"));
        server.join().unwrap();
    }
}
