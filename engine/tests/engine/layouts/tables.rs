//! CSV and TSV, as spreadsheets save them.

use std::fs;

use lanefuse::internal::Random;
use lanefuse_engine::Result;
use lanefuse_engine::data::{DataFiles, Dataset, Example, Purpose};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::{CHATML, assert_refused, chat, load, tokenizer};

const ROWS: [[&str; 2]; 4] =
    [["Sky, by day?", "Blue; mostly"], ["Say \"hi\"", "\"hi\""], ["Two\nlines", "Café\n\nthree"], ["007", "1.50"]];
const CLEAN: &str = "prompt,completion\n\"Sky, by day?\",Blue; mostly\n\"Say \"\"hi\"\"\",\"\"\"hi\"\"\"\n\
                     \"Two\nlines\",\"Café\n\nthree\"\n007,1.50\n";

fn read(name: &str, bytes: impl AsRef<[u8]>, columns: &str) -> Result<Dataset> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join(name), bytes).unwrap();
    let columns = Vec::from_iter(columns.split_terminator(',').map(|text| text.parse().unwrap()));
    Dataset::load(&DataFiles::find(&[folder.path().join(name)], &columns)?, &tokenizer(CHATML), 10_000)
}

fn twin(rows: &[[&str; 2]]) -> Vec<Example> {
    examples(&Vec::from_iter(rows.iter().map(|[prompt, reply]| json!({"prompt": prompt, "completion": reply}))))
}

fn examples(rows: &[Value]) -> Vec<Example> {
    load(&tokenizer(CHATML), rows).unwrap().examples
}

/// With quotes only where a spreadsheet puts them.
fn written(header: [&str; 2], rows: &[[&str; 2]], delimiter: &str, end: &str) -> String {
    let cell = |text: &str| match text.contains(['"', '\n']) || text.contains(delimiter) {
        true => format!("\"{}\"", text.replace('"', "\"\"")),
        false => text.into(),
    };
    [header].iter().chain(rows).map(|row| row.map(cell).join(delimiter) + end).collect()
}

#[test]
fn a_table_gives_the_rows_of_its_json_twin_however_it_was_saved() {
    let with = |delimiter, end| written(["prompt", "completion"], &ROWS, delimiter, end);
    let utf16 = format!("\u{feff}{}", with("\t", "\r\n"));
    let files: [(&str, Vec<u8>); 15] = [
        ("clean.csv", CLEAN.into()),
        ("semicolons.CSV", with(";", "\r\n").into()),
        ("tabs.tsv", with("\t", "\n").into()),
        ("bars.csv", with("|", "\n").into()),
        ("old-mac.csv", with(",", "\r").into()),
        ("windows.csv", CLEAN.replace('\n', "\r\n").into()),
        ("mark.csv", format!("\u{feff}{CLEAN}").into()),
        ("excel-unicode.txt", utf16.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("no-last-line-feed.csv", CLEAN.trim_end().into()),
        ("empty-rows.csv", with(",", "\n,\n\n , \n").into()),
        ("empty-columns.csv", with(";", ";;\n").into()),
        ("title.csv", format!("\"Tickets, 2031\";\nExported;today\n;\n{}", with(";", "\n")).into()),
        ("sep.csv", format!("sep=;\n{}", with(";", "\n")).into()),
        ("capitals.csv", written([" Prompt", "COMPLETION "], &ROWS, ",", "\n").into()),
        ("quoted-header.csv", with(";", "\n").replacen("prompt;completion", "\"prompt\";\"completion\"", 1).into()),
    ];
    for (name, bytes) in files {
        let dataset = read(name, bytes, "").unwrap_or_else(|error| panic!("{error}"));
        assert_eq!((dataset.examples, dataset.report.ignored_columns.len()), (twin(&ROWS), 0), "{name}");
    }
    assert_eq!(read("joined.csv", CLEAN.repeat(2), "").unwrap().examples, twin(&ROWS.repeat(2)));
    assert_eq!(read("typed.csv", "prompt, completion\nA?, B\n", "").unwrap().examples, twin(&[["A?", "B"]]));
    assert_eq!(read("json.csv", r#"{"prompt": "A?", "completion": "B"}"#, "").unwrap().examples, twin(&[["A?", "B"]]));
}

#[test]
fn random_cells_come_back_as_they_were_written() {
    let mut random = Random::stream(18, 0);
    let pieces = ["a", "é", " ", ",", ";", "\t", "|", "\"", "\"\"", "\n", "text"];
    for delimiter in [",", ";", "\t"] {
        // Enough to cross the reader's buffer many times.
        let mut cell = || "x".to_string() + &String::from_iter((0..9).map(|_| pieces[random.range(0..pieces.len())]));
        let cells = Vec::from_iter((0..1500).map(|_| [cell(), cell()]));
        let rows = Vec::from_iter(cells.iter().map(|[prompt, reply]| [&**prompt, &**reply]));
        let text = written(["prompt", "completion"], &rows, delimiter, "\r\n");
        assert!(read("rows.csv", text, "").unwrap().examples == twin(&rows), "{delimiter:?}");
    }
}

#[test]
fn a_table_may_have_any_layout() {
    let single = read("rows.csv", "text\nOne, two; three\n\"Four\nfive\"\n", "").unwrap();
    assert_eq!(single.examples, examples(&[json!({"text": "One, two; three"}), json!({"text": "Four\nfive"})]));
    let alpaca = read("rows.csv", "instruction,input,output,system\nAdd,,2,\nSay,hi,ho,Be brief\n", "").unwrap();
    let second = json!({"instruction": "Say", "input": "hi", "output": "ho", "system": "Be brief"});
    assert_eq!(alpaca.examples, examples(&[json!({"instruction": "Add", "output": "2"}), second]));
    let [whole, prompt] = [&[("user", "Hi"), ("assistant", "Ho")][..], &[("user", "Hi")]]
        .map(|turns| chat(turns)["messages"].to_string());
    for (header, row) in [(["messages", "id"], [&*whole, "1"]), (["prompt", "completion"], [&*prompt, "Ho"])] {
        assert_eq!(read("rows.csv", written(header, &[row], ",", "\n"), "").unwrap().examples, twin(&[["Hi", "Ho"]]));
    }
}

#[test]
fn columns_are_read_under_other_names() {
    let columns = "prompt=Customer question,completion=label";
    let table = read("rows.csv", ",customer  Question,label,prompt,System\n0,A?,0,old,Billing\n", columns).unwrap();
    assert_eq!(table.examples, twin(&[["A?", "0"]]));
    assert_eq!(Vec::from_iter(table.report.ignored_columns), ["System", "column 1", "prompt (replaced)"]);
    let swapped = read("rows.jsonl", r#"{"prompt": "B", "completion": "A?"}"#, "prompt=completion,completion=prompt");
    assert_eq!(swapped.unwrap().examples, twin(&[["A?", "B"]]));

    assert_refused(
        read("rows.csv", "Q,A\na,b\n", "prompt=Q,completion=Answer"),
        &["no column \"Answer\"", "[\"Q\", \"A\"]"],
    );
    assert_refused(read("rows.csv", CLEAN, "system=Rules"), &["no column \"Rules\""]);
    assert_refused(read("rows.jsonl", r#"{"text": "a"}"#, "system=Rules"), &["no column \"Rules\""]);
    assert_refused(read("rows.csv", CLEAN, "prompt=A,prompt=B"), &["`prompt` twice"]);
}

#[test]
fn the_columns_that_are_named_outrank_those_of_other_layouts() {
    let (wanted, other) = (chat(&[("user", "A?"), ("assistant", "B")]), chat(&[("user", "x"), ("assistant", "y")]));
    let (wanted, other) = (&wanted["messages"], &other["messages"]);
    for (row, columns, ignored) in [
        (json!({"Q": "A?", "A": "B", "messages": other}), "prompt=Q,completion=A", "messages"),
        (json!({"Q": "A?", "A": "B", "prompt": "x"}), "instruction=Q,output=A", "prompt"),
        (json!({"prompt": "A?", "chosen": "B", "rejected": "y"}), "completion=chosen", "rejected"),
        (json!({"chosen": wanted, "rejected": other}), "messages=chosen", "rejected"),
    ] {
        let dataset = read("rows.jsonl", row.to_string(), columns).unwrap();
        assert_eq!(dataset.examples, twin(&[["A?", "B"]]), "{columns}");
        assert_eq!(Vec::from_iter(dataset.report.ignored_columns), [format!("{ignored} (replaced)")]);
    }
}

#[test]
fn a_column_with_a_comma_is_named_without_it() {
    let table = read("rows.csv", "\"What, briefly?\",A\nA?,B\n", "prompt=What briefly?,completion=A");
    assert_eq!(table.unwrap().examples, twin(&[["A?", "B"]]));
}

#[test]
fn rows_to_validate_on_need_not_have_the_renamed_columns() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("rows.csv");
    fs::write(&path, CLEAN).unwrap();
    let files = DataFiles::find_for(Purpose::Validation, &[path], &["prompt=Q".parse().unwrap()]).unwrap();
    assert_eq!(Dataset::load(&files, &tokenizer(CHATML), 10_000).unwrap().examples, twin(&ROWS));
}

#[test]
fn a_table_named_as_text_is_not_learnt_as_text() {
    assert_eq!(read("rows.txt", CLEAN, "").unwrap().examples, twin(&ROWS));
    let unknown = "Question\tAnswer\r\nA?\tB\r\n";
    assert_refused(read("rows.txt", unknown, ""), &["columns", ".raw"]);
    assert_refused(read("rows.txt", "Messages\t\nprompt\tcompletion\na\tb\n", ""), &["could each be the header"]);
    for (name, text) in [("rows.raw", unknown), ("book.txt", "\tOne\n\tText, and more\nText\n")] {
        assert_eq!(
            read(name, text, "").unwrap().examples[0].tokens,
            tokenizer(CHATML).encode(&text.replace('\r', "")).unwrap()
        );
    }
}

#[test]
fn an_ambiguous_table_gets_a_message() {
    let faults: [(&[u8], &[&str]); 15] = [
        (b"Ticket,Kind\nBlack,Image\nTiny font,Text\nSilent,Audio\n", &["line 3 could be the header", "columns"]),
        (b"Question;Answer\na;b\n", &["is a header", "columns", "\"Question;Answer\""]),
        (b"prompt,completion\na,b\nSky, by day?,Blue\n", &["row 2 (line 3)", "3 cells, and the header 2"]),
        (
            b"prompt,completion\r\n\r\n\"a\r\nb\",c\r\nd,\"e\r\nf,g\r\n",
            &["row 2 (line 5)", "cell 2 opens with a quote"],
        ),
        (b"prompt\tcompletion\n\"Hi\" he said\tb\n", &["line 2", "cell 1 opens with a quote"]),
        (b"prompt,completion\na,\"Say \\\"hi\\\"\"\n", &["cell 2 opens with a quote"]),
        (b"prompt, completion\na, \"b\"\n", &["a space stands before the quote"]),
        (b"prompt,completion\na,one\ntwo\n", &["line 3", "has [\"prompt\"], but needs"]),
        (b"prompt,completion\na,\n", &["line 2", "`completion` is empty"]),
        (b"prompt,completion,Prompt\na,b,c\n", &["`prompt` twice"]),
        (b"prompt,completion;text\na,b;c\n", &["can be divided at"]),
        (b"Messages\nprompt,completion\na,b\n", &["line 1 and line 2 could each be the header"]),
        (b"prompt,completion\na,Caf\xe9\n", &["line 2", "CSV UTF-8"]),
        (b"prompt,completion\n\"[{'role': 'user', 'content': 'a'}]\",b\n", &["json.dumps"]),
        (b"PK\x03\x04", &["workbook"]),
    ];
    for (bytes, parts) in faults {
        assert_refused(read("rows.csv", bytes, ""), parts);
    }
    assert_refused(read("rows.csv", format!("text\na\n\"{}", "a\n".repeat(9 << 20)), ""), &["line 3", "16 MiB"]);
    assert_refused(read("rows.csv", b"Q;Gr\xf6\xdfe\na;b\n", "prompt=Q,completion=Größe"), &["CSV UTF-8"]);
    assert_refused(read("rows.csv", "", ""), &["has no rows"]);
    assert_refused(read("rows.csv", "Q,completion\n", "prompt=Q"), &["has no rows"]);
    assert_refused(read("rows", CLEAN, ""), &["must end in .csv"]);
}
