//! What the hub says that a file holds, to check a download against.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};

use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

#[derive(Clone, Debug, Default)]
pub(super) struct Checksum {
    pub(super) bytes: Option<u64>,
    /// In hexadecimal: SHA-256 for a large file, and git's SHA-1 for a small one.
    hash: Option<String>,
}

impl Checksum {
    /// A `tag` that is no such hash, as from a mirror that makes its own, is left out.
    pub(super) fn new(bytes: Option<u64>, tag: Option<&str>) -> Self {
        let is_hash = |tag: &&str| [40, 64].contains(&tag.len()) && tag.bytes().all(|byte| byte.is_ascii_hexdigit());
        let hash = tag.map(|tag| tag.trim_start_matches("W/").trim_matches('"')).filter(is_hash);
        Self { bytes, hash: hash.map(str::to_ascii_lowercase) }
    }

    pub(super) fn has_hash(&self) -> bool {
        self.hash.is_some()
    }

    pub(super) fn or(self, other: Self) -> Self {
        Self { bytes: self.bytes.or(other.bytes), hash: self.hash.or(other.hash) }
    }

    /// What is wrong with `file`, if anything is.
    pub(super) fn mismatch(&self, file: &mut File) -> io::Result<Option<String>> {
        let length = file.metadata()?.len();
        if let Some(bytes) = self.bytes.filter(|&bytes| bytes != length) {
            return Ok(Some(format!("{length} bytes came, but the hub lists {bytes}")));
        }
        let mut has_hash =
            |expected: &str, algorithm, prefix: &str| hash(file, algorithm, prefix).map(|found| found == expected);
        let is_right = match self.hash.as_deref() {
            None => true,
            Some(expected) if expected.len() == 64 => has_hash(expected, &SHA256, "")?,
            // Some mirrors give the plain SHA-1 of the contents.
            Some(expected) => {
                has_hash(expected, &SHA1_FOR_LEGACY_USE_ONLY, &format!("blob {length}\0"))?
                    || has_hash(expected, &SHA1_FOR_LEGACY_USE_ONLY, "")?
            }
        };
        Ok((!is_right).then(|| "the bytes that came do not have the hash that the hub lists".into()))
    }
}

fn hash(file: &mut File, algorithm: &'static Algorithm, prefix: &str) -> io::Result<String> {
    file.rewind()?;
    let (mut context, mut file) = (Context::new(algorithm), BufReader::with_capacity(1 << 20, file));
    context.update(prefix.as_bytes());
    while let piece @ [_, ..] = file.fill_buf()? {
        context.update(piece);
        let length = piece.len();
        file.consume(length);
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
