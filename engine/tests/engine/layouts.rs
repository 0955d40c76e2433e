//! The same conversations in every layout and file format, and the rows that are refused.

mod folders;
mod tables;

use std::path::Path;
use std::sync::Arc;

use lanefuse_engine::data::{DataFiles, Dataset};
use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use serde_json::{Value, json};

use crate::fixtures::*;

fn exchange() -> Value {
    chat(&[("system", "S"), ("user", "Do\n\nthis"), ("assistant", "Café")])
}

#[test]
fn every_layout_gives_the_same_tokens() {
    let tokenizer = tokenizer(CHATML);
    let turns = &exchange()["messages"];
    let parts = json!([{"type": "text", "text": "Do\n\n"}, {"type": "text", "text": "this"}]);
    let rows = [
        exchange(),
        json!({"conversations": turns, "id": 7, "text": "ignored", "messages": null}),
        json!({"messages": turns.to_string()}),
        json!({"conversations": [{"from": "system", "value": "S"}, {"from": "Human", "value": "Do\n\nthis"},
                                 {"from": "gpt", "value": "Café"}]}),
        json!({"system": "S", "tools": "", "messages": [{"role": "user", "content": parts}, turns[2]]}),
        json!({"prompt": [turns[0], turns[1]], "completion": [turns[2]]}),
        json!({"system": "S", "prompt": "Do\n\nthis", "completion": "Café"}),
        json!({"system": "S", "instruction": "Do", "input": "this", "output": "Café"}),
        json!({"system": "S", "instruction": "Do\n\nthis", "input": "", "output": "Café"}),
    ];
    let examples = load(&tokenizer, &rows).unwrap().examples;
    assert_eq!(examples, vec![examples[0].clone(); rows.len()]);
}

#[test]
fn json_as_people_save_it() {
    let tokenizer = tokenizer(CHATML);
    let row = exchange();
    let expected = load(&tokenizer, &[exchange(), exchange()]).unwrap().examples;
    let lines = format!("\u{feff}\r\n{row}\r\n\r\n  {row}");
    let files = [
        format!("{row}\n{row}\n").into_bytes(),
        format!("{row:#}\n{row:#}\n").into_bytes(),
        format!("\u{feff}\n{:#}\n\n", json!([row, row])).into_bytes(),
        lines.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        lines.into_bytes(),
    ];
    for file in files {
        assert_eq!(load_bytes(&tokenizer, file, 100).unwrap().examples, expected);
    }
}

/// Two rows of [`exchange`].
fn parquet_file(compression: Compression) -> Vec<u8> {
    let schema = "message rows { required group messages (LIST) { repeated group list { required group element {
        required binary role (STRING); required binary content; optional binary name (STRING); } } } }";
    let properties = WriterProperties::builder().set_compression(compression).build();
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, Arc::new(properties)).unwrap();
    for _ in 0..2 {
        let mut group = writer.next_row_group().unwrap();
        for texts in [&["system", "user", "assistant"][..], &["S", "Do\n\nthis", "Café"], &[]] {
            let values = Vec::from_iter(texts.iter().map(|&text| ByteArray::from(text)));
            let mut column = group.next_column().unwrap().unwrap();
            column.typed::<ByteArrayType>().write_batch(&values, Some(&[1; 3]), Some(&[0, 1, 1])).unwrap();
            column.close().unwrap();
        }
        group.close().unwrap();
    }
    writer.into_inner().unwrap()
}

#[test]
fn parquet_gives_the_same_tokens() {
    let tokenizer = tokenizer(CHATML);
    let expected = load(&tokenizer, &[exchange(), exchange()]).unwrap().examples;
    let (zstd, gzip) = (Compression::ZSTD(Default::default()), Compression::GZIP(Default::default()));
    for compression in [Compression::UNCOMPRESSED, Compression::SNAPPY, zstd, gzip] {
        let file = parquet_file(compression);
        assert_eq!(load_bytes(&tokenizer, &file, 100).unwrap().examples, expected);
        assert_refused(load_bytes(&tokenizer, &file[..file.len() - 9], 100), &["cannot be read as Parquet"]);
    }
}

#[test]
fn parquet_columns_of_json_are_read_as_such() {
    let schema =
        "message rows { required group messages (LIST) { repeated group list { required binary element (JSON); } }
        required binary source (STRING); }";
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, Arc::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    let turns = Vec::from_iter(
        exchange()["messages"].as_array().unwrap().iter().map(|turn| ByteArray::from(&*turn.to_string())),
    );
    for (values, levels) in [(turns, Some((&[1; 3][..], &[0, 1, 1][..]))), (vec!["web".into()], None)] {
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<ByteArrayType>().write_batch(&values, levels.unzip().0, levels.unzip().1).unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    let tokenizer = tokenizer(CHATML);
    let found = load_bytes(&tokenizer, writer.into_inner().unwrap(), 100).unwrap();
    let twin = load(&tokenizer, &[with(exchange(), json!({"source": "web"}))]).unwrap();
    assert_eq!((found.examples, found.report), (twin.examples, twin.report));
}

#[test]
fn a_column_that_changes_a_rows_meaning_is_refused_and_others_are_listed() {
    let tokenizer = tokenizer(CHATML);
    let pair = json!({"prompt": "q", "completion": "no"});
    for (row, column) in [
        (with(pair.clone(), json!({"label": false})), "`label`"),
        (with(pair.clone(), json!({"label": "False"})), "`label`"),
        (with(exchange(), json!({"kto_tag": 0})), "`kto_tag`"),
        (with(exchange(), json!({"weight": "0"})), "`weight`"),
        (json!({"messages": [{"role": "assistant", "content": "a", "loss_mask": 0}]}), "`loss_mask`"),
        (json!({"prompt": "q", "chosen": "a", "rejected": "b"}), "`chosen`"),
        (with(exchange(), json!({"rejected": "b"})), "`rejected`"),
        (with(exchange(), json!({"images": ["a.png"]})), "`images`"),
        (with(pair.clone(), json!({"weight": 0})), "`weight`"),
        (json!({"messages": [{"role": "assistant", "content": "a", "train": false}]}), "`train`"),
    ] {
        assert_refused(load(&tokenizer, &[row]), &["line 1", column]);
    }
    let mut rows = [
        with(pair, json!({"label": true, "images": [], "id": null})),
        json!({"text": "a", "label": 0, "system": "S", "weight": 72.5}),
        with(exchange(), json!({"chosen": exchange()["messages"], "rejected": "b"})),
    ];
    rows[2]["messages"][0]["lang"] = json!("en");
    rows[2]["chosen"] = rows[2]["messages"].clone();
    let report = load(&tokenizer, &rows).unwrap().report.to_string();
    assert!(report.ends_with("ignored columns: chosen, label, messages.lang, rejected, system, weight"), "{report}");
}

#[test]
fn tools_get_the_wrapper_that_templates_expect() {
    let tokenizer = tokenizer(&format!("{{{{ tools | tojson }}}}{CHATML}"));
    let function = json!({"name": "tide", "parameters": {}});
    let rows = [
        json!({"tools": [{"type": "function", "function": function}]}),
        json!({"tools": json!([function]).to_string()}),
        json!({"tools": [{"type": "function", "name": "tide", "parameters": {}}]}),
        json!({"tools": [{"name": "tide", "input_schema": {}}]}),
        json!({"functions": [function]}),
        json!({"tools": [function], "functions": [function]}),
    ];
    let examples = load(&tokenizer, &rows.map(|tools| with(exchange(), tools))).unwrap().examples;
    assert_eq!(examples, vec![examples[0].clone(); 6]);
    assert_refused(load(&tokenizer, &[with(exchange(), json!({"tools": [{"type": "web_search"}]}))]), &["web_search"]);
}

#[test]
fn a_malformed_row_is_refused_with_its_place() {
    let tokenizer = tokenizer(CHATML);
    let good = exchange();
    let turn = |turn: Value| json!({"messages": [turn]}).to_string();
    let faults = [
        (r#"{"messages": [{"role": "user""#.into(), "not valid JSON"),
        ("42".into(), "the row is a number"),
        (r#"{"question": "a"}"#.into(), r#"has ["question"], but needs"#),
        (r#"{"text": 5}"#.into(), "`text` is a number"),
        (r#"{"messages": [], "conversations": [1]}"#.into(), "keep one"),
        (turn(json!({"role": "narrator", "content": ""})), "turn 1 of `messages`: the role \"narrator\""),
        (turn(json!({"role": "assistant"})), "no `content`"),
        (turn(json!({"role": "user", "content": [{"type": "image"}]})), "\"image\""),
        (turn(json!({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]})), "`arguments`"),
        (json!({"messages": vec![&good["messages"][1]; 10_001]}).to_string(), "limit of 10000"),
    ];
    for (row, cause) in faults {
        assert_refused(load_bytes(&tokenizer, format!("{good}\n{row}\n{good}\n"), 99), &["rows, line 2:", cause]);
        assert_refused(load_bytes(&tokenizer, format!("[\n{good},\n\n{row},{good}]"), 99), &["row 2 (line 4):", cause]);
    }
    assert_refused(load_bytes(&tokenizer, b"{\"text\": \"Caf\xe9\"}", 99), &["line 1", "UTF-8"]);
    assert_refused(load_bytes(&tokenizer, format!("{{\"text\": \"{}", "a".repeat(17 << 20)), 99), &["16 MiB"]);
    assert_refused(load_bytes(&tokenizer, "", 99), &["has no rows"]);
    assert_refused(load_bytes(&tokenizer, "[]", 99), &["has no rows"]);
    assert_refused(
        DataFiles::find(&["absent.json"], &[]).and_then(|files| Dataset::load(&files, &tokenizer, 99)),
        &["cannot read absent.json"],
    );
}

#[test]
fn rows_keep_their_order_across_batches() {
    let tokenizer = tokenizer(CHATML);
    let rows = Vec::from_iter((0..9000).map(|row| json!({"text": format!("#{row}")})));
    let expected = Vec::from_iter((0..9000).map(|row| format!("{row}</s>")));
    assert_eq!(learnt(&tokenizer, &load(&tokenizer, &rows).unwrap()), expected);
}

#[test]
fn the_sample_dataset_loads() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/data/lanefuse.jsonl");
    assert_eq!(
        Dataset::load(&DataFiles::find(&[path], &[]).unwrap(), &tokenizer(CHATML), 512).unwrap().report.rows,
        24
    );
}
