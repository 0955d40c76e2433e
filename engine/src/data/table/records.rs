//! Reads the records of CSV, and keeps the text of each. The `csv` crate accepts any input, so only that text shows
//! whether a quote was out of place.

use std::io::{self, Read};

use csv::{ByteRecord, Reader, ReaderBuilder};

use crate::data::source::MAX_ROW_BYTES;

pub(super) struct Records<R> {
    reader: Reader<Recorded<R>>,
    /// The latest record.
    pub(super) cells: ByteRecord,
    /// The line that it starts on, from 1.
    pub(super) line: usize,
    /// The line feeds and the carriage returns so far. Either may end the lines of a file.
    breaks: [usize; 2],
}

impl<R: Read> Records<R> {
    pub(super) fn new(source: R, delimiter: u8) -> Self {
        let source = Recorded { source, bytes: Vec::new(), start: 0, end: 0 };
        let reader = ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(source);
        Self { reader, cells: ByteRecord::new(), line: 1, breaks: [0; 2] }
    }

    /// Moves on to the next record, if there is one. One that is over the limit gives `FileTooLarge`.
    pub(super) fn advance(&mut self) -> io::Result<bool> {
        let (before, recorded) = (self.reader.position().byte(), self.reader.get_mut());
        recorded.start = recorded.end;
        let outcome = self.reader.read_byte_record(&mut self.cells);
        let length = (self.reader.position().byte() - before) as usize;
        self.reader.get_mut().end += length;

        let Recorded { bytes, start, end, .. } = self.reader.get_ref();
        let (blank, text) = split_blank_lines(&bytes[*start..*end]);
        count_breaks(&mut self.breaks, blank);
        self.line = self.breaks[0].max(self.breaks[1]) + 1;
        count_breaks(&mut self.breaks, text);
        outcome.map_err(|cause| match cause.into_kind() {
            csv::ErrorKind::Io(cause) => cause,
            other => io::Error::other(format!("{other:?}")),
        })
    }

    /// The first cell of the latest record that opens with a quote, and does not end with the one that closes it.
    pub(super) fn misquoted_cell(&self) -> Option<usize> {
        let Recorded { bytes, start, end, .. } = self.reader.get_ref();
        let (_, mut text) = split_blank_lines(&bytes[*start..*end]);
        self.cells.iter().position(|cell| {
            let rest = match text {
                [b'"', inside @ ..] => after_quoted(inside, cell),
                _ => text.get(cell.len()..),
            };
            // This skips the delimiter.
            text = rest.and_then(|rest| rest.get(1..)).unwrap_or_default();
            rest.is_none()
        })
    }
}

/// What follows `cell` and its closing quote in `text`, where each quote within the cell is doubled.
fn after_quoted<'a>(text: &'a [u8], cell: &[u8]) -> Option<&'a [u8]> {
    cell.split(|&byte| byte == b'"')
        .enumerate()
        .try_fold(text, |text, (index, piece)| {
            if index == 0 { Some(text) } else { text.strip_prefix(b"\"\"") }?.strip_prefix(piece)
        })?
        .strip_prefix(b"\"")
}

fn split_blank_lines(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().take_while(|byte| b"\r\n".contains(byte)).count())
}

fn count_breaks(counts: &mut [usize; 2], text: &[u8]) {
    for (count, mark) in counts.iter_mut().zip(b"\n\r") {
        *count += text.iter().filter(|&byte| byte == mark).count();
    }
}

/// Keeps what has been read from `source` since the start of the latest record.
struct Recorded<R> {
    source: R,
    bytes: Vec<u8>,
    /// Where that record lies in `bytes`.
    start: usize,
    end: usize,
}

impl<R: Read> Read for Recorded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.bytes.drain(..self.start);
        (self.start, self.end) = (0, self.end - self.start);
        if self.bytes.len() > MAX_ROW_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let length = self.source.read(buffer)?;
        self.bytes.extend_from_slice(&buffer[..length]);
        Ok(length)
    }
}
