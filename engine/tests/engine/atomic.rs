//! A failed write loses nothing and leaves nothing.

use std::fs;
use std::path::Path;

use lanefuse_engine::Error;
use lanefuse_engine::formats::atomic::{remove_partial_writes, write_bytes, write_file, write_folder};

use crate::fixtures::assert_refused;

fn names(folder: &Path) -> Vec<String> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn a_file_is_replaced_whole_or_not_at_all() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    write_bytes(&path, b"first").unwrap();
    let failed = write_file(&path, |file| file.write(&[0; 100_000]).and(Err(Error::Setting("stopped".into()))));
    assert_refused(failed, &["stopped"]);
    assert_eq!((fs::read(&path).unwrap(), names(folder.path())), (b"first".into(), vec!["file".into()]));
    write_bytes(&path, b"second").unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"second");

    fs::write(folder.path().join("plain"), "").unwrap();
    assert_eq!(path.metadata().unwrap().permissions(), folder.path().join("plain").metadata().unwrap().permissions());
}

#[test]
fn a_folder_is_replaced_whole_or_not_at_all() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint");
    write_folder(&path, |new| write_bytes(&new.join("first"), b"")).unwrap();
    let failed =
        write_folder(&path, |new| write_bytes(&new.join("half"), b"").and(Err(Error::Setting("stopped".into()))));
    assert_refused(failed, &["stopped"]);
    assert_eq!([names(folder.path()), names(&path)], [["checkpoint"], ["first"]]);
    write_folder(&path, |new| write_bytes(&new.join("second"), b"")).unwrap();
    assert_eq!([names(folder.path()), names(&path)], [["checkpoint"], ["second"]]);

    fs::create_dir(folder.path().join(".lanefuse-partial-killed")).unwrap();
    remove_partial_writes(folder.path()).unwrap();
    assert_eq!(names(folder.path()), ["checkpoint"]);
}
