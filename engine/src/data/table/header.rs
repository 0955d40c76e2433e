//! Finds a table's header, which may stand below a title, and with it the delimiter.

use csv::ByteRecord;

use super::records::Records;
use crate::Setting;
use crate::data::columns::MEANINGFUL;
use crate::data::renaming::{Renaming, layout_columns};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// For a table of one column, where any of those is part of the text. UTF-8 never has this byte.
const NO_DELIMITER: u8 = 0xff;
/// The header is among the first so many lines.
const MAX_HEADER_LINE: usize = 50;
/// Every layout has one of these columns.
const KEY_COLUMNS: [&str; 6] = ["messages", "conversations", "prompt", "instruction", "text", "chosen"];

pub(in crate::data) struct Header {
    pub(super) delimiter: u8,
    pub(super) line: usize,
    pub(super) columns: Vec<Column>,
    /// Whether a space follows each delimiter, as people type it.
    pub(super) is_padded: bool,
    /// Whether the line above has as many cells filled, as it would if this were a row of data.
    follows_full_row: bool,
}

pub(super) struct Column {
    /// Empty if it has none.
    pub(super) name: String,
    /// Whether a layout or a renaming has this name.
    pub(super) is_read: bool,
}

impl Header {
    /// The first row in `sample` that names a layout's column, or one of `renamings`.
    pub(in crate::data) fn find(sample: &[u8], renamings: &[Renaming]) -> Result<Self, String> {
        let candidates = DELIMITERS.into_iter().flat_map(|delimiter| Self::candidates(sample, delimiter, renamings));
        let mut candidates = Vec::from_iter(candidates);
        // Of the readings of one line, the one with the most cells comes first.
        candidates.sort_by_key(|header| (header.line, std::cmp::Reverse(header.columns.len())));
        let mut candidates = candidates.into_iter();
        let mut first = candidates.next().ok_or_else(|| not_found(sample))?;
        for other in candidates.filter(|other| other.names().count() > 1) {
            if other.line == first.line {
                let [one, another] = [&first, &other].map(|header| char::from(header.delimiter));
                return Err(format!(
                    "the header in line {} can be divided at {one:?} and at {another:?}; take the one that is not the \
                     delimiter out of the columns' names",
                    first.line
                ));
            } else if first.names().count() == 1 {
                return Err(format!(
                    "line {} and line {} could each be the header; delete the title, or put the cell in quotes",
                    first.line, other.line
                ));
            }
        }
        let read = Vec::from_iter(first.columns.iter().filter(|column| column.is_read).map(|column| &column.name));
        if let Some((_, name)) = read.iter().enumerate().find(|(index, name)| read[..*index].contains(name)) {
            return Err(format!("the header in line {} has the column `{name}` twice; rename one", first.line));
        }
        // Under a header that is not known, a cell such as `Text` must not make the rows above it a title.
        if let [name] = read[..]
            && first.follows_full_row
        {
            return Err(format!(
                "line {} could be the header, with the column `{name}`, or a row of data; delete the lines above it, or \
                 say which columns to read with {}",
                first.line,
                Setting("columns")
            ));
        }
        if first.columns.len() == 1 {
            first.delimiter = NO_DELIMITER;
        }
        Ok(first)
    }

    /// Whether it could not be a line of prose.
    pub(in crate::data) fn is_unmistakable(&self) -> bool {
        let has_tabs = self.delimiter == b'\t' && self.names().count() > 1;
        has_tabs || self.columns.iter().filter(|column| column.is_read).count() > 1
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().map(|column| &*column.name).filter(|name| !name.is_empty())
    }

    fn candidates(sample: &[u8], delimiter: u8, renamings: &[Renaming]) -> Vec<Self> {
        let is_key = |name: &str| KEY_COLUMNS.contains(&name) || renamings.iter().any(|given| given.in_file == name);
        let (mut records, mut found) = (Records::new(sample, delimiter), Vec::new());
        let mut filled_above = 0;
        while records.advance().unwrap_or(false) && records.line <= MAX_HEADER_LINE {
            let mut header = Self::new(&records.cells, delimiter, records.line, renamings);
            let filled = header.names().count();
            header.follows_full_row = filled > 1 && filled_above >= filled;
            filled_above = filled;
            // With the wrong delimiter, the quotes around a name are out of place.
            if header.names().any(is_key) && records.misquoted_cell().is_none() {
                found.push(header);
            }
        }
        found
    }

    fn new(cells: &ByteRecord, delimiter: u8, line: usize, renamings: &[Renaming]) -> Self {
        let renamed = Vec::from_iter(renamings.iter().map(|renaming| &*renaming.in_file));
        let standard: Vec<&str> = layout_columns().chain(MEANINGFUL.map(|(name, _)| name)).collect();
        // Case and spacing do not count. But a sheet that needs renamings has its own meaning for `System` or `History`.
        let loosely_known = if renamed.is_empty() { &standard } else { &renamed };
        // Nor does a comma between words, which the flag's list could not hold.
        let plain = |name: &str| Vec::from_iter(name.replace(", ", " ").split_whitespace()).join(" ").to_lowercase();
        let column = |cell: &[u8]| {
            let name = String::from_utf8_lossy(cell);
            let (name, plain_name) = (name.trim(), plain(&name));
            let exact = renamed.iter().chain(&standard).find(|known| **known == name);
            let known = exact.or_else(|| loosely_known.iter().find(|known| plain(known) == plain_name));
            Column { name: known.map_or(name, |known| known).into(), is_read: known.is_some() }
        };
        let is_padded = cells.len() > 1 && cells.iter().skip(1).all(|cell| cell.starts_with(b" "));
        Self { delimiter, line, columns: cells.iter().map(column).collect(), is_padded, follows_full_row: false }
    }
}

fn not_found(sample: &[u8]) -> String {
    let text = String::from_utf8_lossy(sample);
    let lines = text.split(['\n', '\r']).filter(|line| line.contains(char::is_alphanumeric));
    let start = Vec::from_iter(lines.take(3).map(|line| format!("{:?}", String::from_iter(line.chars().take(100)))));
    if start.is_empty() {
        return "has no rows".into();
    }
    format!(
        "none of its first {MAX_HEADER_LINE} lines is a header with a column that is known, such as `prompt`, `messages` \
         or `text`. Add one, or say which columns to read, as in {} prompt=Question,completion=Answer. The file starts \
         with {}",
        Setting("columns"),
        start.join(", ")
    )
}
