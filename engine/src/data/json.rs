//! Streams rows out of a JSON array, or out of JSON Lines.

use std::cell::Cell;
use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use serde::Deserializer as _;
use serde::de::{self, SeqAccess, Visitor};
use serde_json::{Deserializer, Value};

use super::source::{MAX_ROW_BYTES, Record, too_long};
use crate::error::Position;
use crate::formats::json::decoded;
use crate::{Error, Result};

pub(super) fn read(path: &Path, file: File, visit: &mut dyn FnMut(Record) -> Result<()>) -> Result<()> {
    let progress = Progress::default();
    let mut input = Tracked { text: BufReader::new(decoded(file)), progress: &progress };
    let is_array = input.skip_to_first_byte().map_err(Error::io("read", path))? == Some(b'[');
    let mut parser = Deserializer::from_reader(input);
    let mut rows = Rows { progress: &progress, visit, refusal: None };
    let parsed = if is_array {
        parser.deserialize_seq(&mut rows).and_then(|()| parser.end())
    } else {
        parser.into_iter().try_for_each(|value| rows.accept(value?))
    };
    match (rows.refusal, parsed) {
        (Some(refusal), _) => Err(refusal),
        (None, Ok(())) => Ok(()),
        (None, Err(_)) if progress.row_bytes.get() > MAX_ROW_BYTES => Err(progress.position().error(path, too_long())),
        (None, Err(cause)) if cause.is_io() => Err(Error::io("read", path)(cause.into())),
        (None, Err(cause)) => {
            let problem = format!(
                "not valid JSON: {cause}. A dataset is a JSON array or JSON Lines in UTF-8, or Parquet; the name of a \
                 table must end in .csv or .tsv, and that of plain text in .txt"
            );
            Err(progress.position().error(path, problem))
        }
    }
}

/// How far the parser has come. It says so itself only in its errors.
#[derive(Default)]
struct Progress {
    rows: Cell<usize>,
    line_feeds: Cell<usize>,
    /// The line feeds before the current row, once that has begun.
    row_start: Cell<Option<usize>>,
    row_bytes: Cell<usize>,
}

impl Progress {
    fn position(&self) -> Position {
        Position { row: self.rows.get() + 1, line: Some(self.row_start.get().unwrap_or(self.line_feeds.get()) + 1) }
    }
}

/// Hands the parser a byte at a time, which is how it asks for them, and keeps [`Progress`].
struct Tracked<'a, R> {
    text: BufReader<R>,
    progress: &'a Progress,
}

impl<R: Read> Tracked<'_, R> {
    fn skip_to_first_byte(&mut self) -> io::Result<Option<u8>> {
        loop {
            match self.text.fill_buf()?.first() {
                Some(byte) if byte.is_ascii_whitespace() => self.read_exact(&mut [0])?,
                first => return Ok(first.copied()),
            }
        }
    }
}

impl<R: Read> Read for Tracked<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (Some(slot), Some(&byte)) = (buffer.first_mut(), self.text.fill_buf()?.first()) else { return Ok(0) };
        *slot = byte;
        self.text.consume(1);
        let Progress { line_feeds, row_start, row_bytes, .. } = self.progress;
        if byte == b'\n' {
            line_feeds.update(|count| count + 1);
        } else if row_start.get().is_none() && !byte.is_ascii_whitespace() && byte != b',' {
            row_start.set(Some(line_feeds.get()));
        }
        row_bytes.update(|count| count + 1);
        if row_bytes.get() > MAX_ROW_BYTES { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(1) }
    }
}

struct Rows<'a> {
    progress: &'a Progress,
    visit: &'a mut dyn FnMut(Record) -> Result<()>,
    /// The error of `visit`, which the parser's own error type cannot carry.
    refusal: Option<Error>,
}

impl Rows<'_> {
    fn accept<E: de::Error>(&mut self, value: Value) -> Result<(), E> {
        let record = Record { position: self.progress.position(), value, bytes: self.progress.row_bytes.take() };
        self.progress.rows.update(|count| count + 1);
        self.progress.row_start.set(None);
        self.refusal = (self.visit)(record).err();
        if self.refusal.is_some() { Err(E::custom("refused")) } else { Ok(()) }
    }
}

impl<'de> Visitor<'de> for &mut Rows<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array of rows")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<(), A::Error> {
        // The opening bracket is not part of the first row.
        self.progress.row_start.set(None);
        while let Some(value) = array.next_element()? {
            self.accept(value)?;
        }
        Ok(())
    }
}
