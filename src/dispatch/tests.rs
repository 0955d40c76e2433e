use std::fs;
use std::sync::{Arc, Mutex};

use tempfile::TempDir;
use tracing::{Event, Metadata, span};

use super::table::Source;
use super::*;
use crate::targets::TARGETS;

/// Those that are legal in these tests.
const VARIANTS: [&str; 6] = ["mma_large", "mma_small", "tile_large", "tile_small", "tile_vector4", "tile_vector1"];
const LARGE: Key = Key { op: "matmul", dtype: DType::BF16, layout: "nt", head: 0, lengths: [1000, 4096, 513] };

fn row(fields: &str) -> String {
    format!("\n[[row]]\nop = 'matmul'\nsource = 'estimated'\n{fields}\n")
}

fn user_table(text: &str) -> (TempDir, UserTable) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("gfx1151-20cu.toml");
    fs::write(&path, text).unwrap();
    (folder, UserTable::new(path))
}

fn dispatcher(text: &str) -> Result<Dispatcher> {
    Dispatcher::with_tables("gfx1151", Some(&user_table(text).1))
}

fn chosen(dispatcher: &mut Dispatcher, key: Key) -> &'static str {
    dispatcher.choose(&key, &VARIANTS).unwrap()
}

#[derive(Default)]
struct Warnings(Mutex<String>);

impl tracing::Subscriber for Warnings {
    fn event(&self, event: &Event) {
        event.record(&mut |_: &tracing::field::Field, value: &dyn fmt::Debug| {
            *self.0.lock().unwrap() += &format!("{value:?}\n");
        });
    }
    fn enabled(&self, metadata: &Metadata) -> bool {
        *metadata.level() == tracing::Level::WARN
    }
    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn an_override_precedes_the_user_then_the_shipped_table_then_the_tile_path() {
    let mut dispatcher = dispatcher(&format!("version = 1{}", row("dtype = 'bf16'\nvariant = 'mma_small'"))).unwrap();
    assert_eq!(chosen(&mut dispatcher, LARGE), "mma_small");
    assert_eq!(chosen(&mut dispatcher, Key { dtype: DType::F16, ..LARGE }), "mma_large");
    dispatcher.overrides.path = KernelPath::Tile;
    assert_eq!(chosen(&mut dispatcher, LARGE), "tile_large");
    dispatcher.overrides.variant = Some("tile_small".into());
    assert_eq!(chosen(&mut dispatcher, LARGE), "tile_small");
    dispatcher.reset().unwrap();
    assert_eq!(chosen(&mut dispatcher, LARGE), "mma_large");
    dispatcher.rows.clear();
    assert_eq!(chosen(&mut dispatcher, LARGE), "tile_large");
}

#[test]
fn a_row_cannot_make_a_variant_legal() {
    let mut dispatcher = dispatcher(&format!("version = 1{}", row("variant = 'tile_vector1'"))).unwrap();
    assert_eq!(dispatcher.choose(&LARGE, &VARIANTS[..4]).unwrap(), "mma_large");
}

#[test]
fn a_stale_row_is_skipped_with_a_warning() {
    let rows = [
        "variant = 'mma_huge'",
        "variant = 'mma_small'\ndtype = 'BF16'",
        "variant = 'mma_small'\nlayout = 'forward'",
        "variant = 'mma_small'\nmin = [1, 1, 1, 1]",
        "variant = 'tile_small'",
    ];
    let (text, warnings) = (format!("version = 1{}", rows.map(row).concat()), Arc::new(Warnings::default()));
    let mut dispatcher = tracing::subscriber::with_default(warnings.clone(), || dispatcher(&text)).unwrap();
    assert_eq!(chosen(&mut dispatcher, LARGE), "tile_small");
    let warnings = warnings.0.lock().unwrap();
    assert_eq!(warnings.lines().count(), 4, "{warnings}");
    assert!(warnings.contains("20cu.toml: skipping row 1, since matmul has no variant `mma_huge`"), "{warnings}");
}

#[test]
fn a_table_from_a_windows_editor_reads_the_same() {
    let text = format!("\u{feff}version = 1{}", row("variant = 'mma_small'")).replace('\n', "\r\n");
    assert_eq!(chosen(&mut dispatcher(&text).unwrap(), LARGE), "mma_small");
}

#[test]
fn a_damaged_or_future_table_is_an_error_and_is_never_overwritten() {
    for (text, cause) in [
        ("version = 1\n[[row]\n", "line 2"),
        ("version = 1\n[[row]]\nop = 'matmul'\nvaraint = 'x'\n", "varaint"),
        ("", "version"),
        ("version = 2\nnovelty = true\n", "format version 2, and this release reads version 1"),
    ] {
        let message = dispatcher(text).err().unwrap().to_string();
        assert!(
            [cause, "20cu.toml", "Mend the file or delete it"].iter().all(|part| message.contains(part)),
            "{message}"
        );
        let (_folder, mut table) = user_table(text);
        assert!(table.insert(Row::around(&LARGE, "mma_small")).is_err());
        assert_eq!(fs::read_to_string(table.path()).unwrap(), text);
    }
}

#[test]
fn an_illegal_override_names_what_is_legal() {
    let mut dispatcher = Dispatcher::with_tables("gfx1031", None).unwrap();
    dispatcher.overrides.path = KernelPath::Mma;
    assert_eq!(
        dispatcher.choose(&LARGE, &VARIANTS[2..4]).err().unwrap().to_string(),
        "the MMA path cannot run matmul bf16 nt 1000 x 4096 x 513 on gfx1031; the variants that can are tile_large, \
         tile_small"
    );
    dispatcher.overrides.variant = Some("tile_small".into());
    let message = dispatcher.choose(&LARGE, &VARIANTS).err().unwrap().to_string();
    assert!(message.starts_with("the variant `tile_small` on the MMA path cannot"), "{message}");
}

#[test]
fn every_target_ships_a_table_of_usable_rows() {
    for target in TARGETS.iter().flat_map(|(_, names)| *names).chain([&NVIDIA]) {
        let rows = Table::shipped(target).unwrap().flatten(target).unwrap();
        assert!(rows.iter().all(|entry| entry.row.check().is_ok()), "{target}");
        for op in ["matmul", "attention"] {
            assert!(rows.iter().any(|entry| entry.row.op == op), "{target} has no row for {op}");
        }
    }
}

#[test]
fn a_new_row_replaces_only_the_row_for_its_bucket() {
    let earlier = format!("# Mine.\nversion = 1{}", row("variant = 'tile_large'"));
    let (folder, mut table) = user_table(&earlier);
    let microseconds = [("mma_small".into(), 1.5)].into();
    let source = Source::Measured { device: "A \"card\"".into(), date: "2026-01-02".into(), microseconds };
    let measured = Row { source, ..Row::around(&Key { lengths: [513, 2049, 1024], ..LARGE }, "mma_small") };
    assert_eq!((&measured.min[..], &measured.max[..]), (&[513, 2049, 513][..], &[1024, 4096, 1024][..]));
    table.insert(Row::around(&LARGE, "tile_small")).unwrap();
    table.insert(measured.clone()).unwrap();

    let rows = table.rows().unwrap();
    assert_eq!((rows.len(), &rows[0].row), (2, &measured));
    let mut dispatcher = Dispatcher::with_tables("gfx1151", Some(&table)).unwrap();
    assert_eq!(chosen(&mut dispatcher, LARGE), "mma_small");
    assert_eq!(chosen(&mut dispatcher, Key { lengths: [1025, 4096, 513], ..LARGE }), "tile_large");
    assert_eq!(fs::read_to_string(folder.path().join("gfx1151-20cu.toml.bak")).unwrap(), earlier);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
}

/// The transposed products lack some of the plain one's tiles, and must not fall through to the tile path for that.
#[test]
fn a_matrix_unit_gets_every_large_problem() {
    for target in ["gfx1100", "gfx1201", "gfx942", NVIDIA] {
        let mut dispatcher = Dispatcher::with_tables(target, None).unwrap();
        for op in tunables::ALL {
            for (&layout, rows) in op.layouts.iter().flat_map(|layout| [17, 100, 200, 5000].map(|rows| (layout, rows)))
            {
                let is_transposed = op.op == "quant_matmul" && layout.ends_with("nn");
                let exists = |variant: &&str| !is_transposed || variant.ends_with("_32") || variant.ends_with("_128");
                let legal = Vec::from_iter(op.variants.iter().copied().filter(exists));
                let key = Key { op: op.op, dtype: DType::BF16, layout, head: 128, lengths: [rows, 4096, 4096] };
                let variant = dispatcher.choose(&key, &legal).unwrap();
                assert!(variant.starts_with("mma"), "{key} takes {variant} on {target}");
            }
        }
    }
}
