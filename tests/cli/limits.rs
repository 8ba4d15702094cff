//! The program, when memory or the disk runs out.

use std::fs;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::tempdir;

use super::{common, expect, program};

const CAP_4_GB: &str = "ulimit -v 4000000";

fn limited(folder: impl AsRef<Path>, limit: &str, arguments: &str) -> Command {
    let mut command = Command::new("sh");
    let script = format!("{limit}; exec \"$0\" --device cpu --threads 1 {arguments}");
    command.current_dir(folder).args(["-c", &script, env!("CARGO_BIN_EXE_sparse-vd")]);
    command
}

#[test]
fn a_model_or_a_batch_too_large_for_memory_is_refused() {
    expect(limited(".", CAP_4_GB, "train --model mlp:10000,10000"), 1, "needs 5.6 GB of memory");
    // No single layer of these is large, and a system that overcommits would grant each.
    let deep = format!("train --model mlp:{}", ["20000"; 900].join(","));
    expect(limited(".", "true", &deep), 1, "GB of memory");
    let folder = tempdir().unwrap();
    for (split, count) in [("train", 4), ("t10k", 1)] {
        let file = |content: &str| folder.path().join(format!("{split}-{content}-ubyte"));
        fs::write(file("images"), common::idx(&[count, 1000, 1000], &vec![1; count * 1_000_000]))
            .unwrap();
        fs::write(file("labels"), common::idx(&[count], &[1, 0, 1, 0][..count])).unwrap();
    }
    expect(limited(&folder, CAP_4_GB, "train --data . --model cnn:200,1,1,1"), 1, "out of memory");
}

#[test]
fn a_gzip_bomb_or_a_huge_file_is_refused() {
    let gzip = |bytes: &[u8]| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
        encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
    };
    let (folder, zeros) = (tempdir().unwrap(), gzip(&[0; 1 << 20]).repeat(8000));
    common::write_digits(folder.path());
    for (count, words) in [(1438, "more than the 92032 bytes"), (131_072_000, "past the limit")] {
        let bomb = [gzip(&common::idx(&[count, 8, 8], &[])), zeros.clone()].concat();
        fs::write(folder.path().join("train-images-idx3-ubyte"), bomb).unwrap();
        expect(limited(&folder, CAP_4_GB, "train --data ."), 1, words);
    }
    fs::File::create(folder.path().join("huge")).unwrap().set_len(5 << 30).unwrap();
    expect(limited(&folder, CAP_4_GB, "eval huge"), 1, "GB of memory");
    expect(limited(&folder, CAP_4_GB, "train --data huge"), 1, "past the limit");
}

/// A limit on the size of files makes a write fail, or with its signal kills the process.
#[test]
fn a_full_disk_or_a_kill_during_a_save_leaves_the_earlier_file_whole() {
    let folder = tempdir().unwrap();
    expect(program(&folder, "train --epochs 1 --out model"), 0, "");
    let file = folder.path().join("earlier");
    fs::write(&file, "whole").unwrap();
    for command in ["train --epochs 1 --out earlier", "prune model --out earlier"] {
        expect(
            limited(&folder, "trap '' XFSZ; ulimit -f 16", command),
            1,
            "earlier: File too large",
        );
        assert_eq!(super::names(&folder), ["earlier", "model"]);
        let killed = limited(&folder, "ulimit -c 0; ulimit -f 16", command).output().unwrap();
        assert!(killed.status.signal().is_some());
        assert_eq!(fs::read(&file).unwrap(), b"whole");
    }
    expect(program(&folder, "train --epochs 1 --out earlier"), 0, "");
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
}

#[test]
fn a_second_run_on_one_file_is_refused_and_a_killed_runs_leftovers_are_cleared() {
    let folder = tempdir().unwrap();
    let endless = "train --model mlp:2000 --epochs 100000 --checkpoint-every 0 --out m";
    let mut first = program(&folder, endless).stderr(std::process::Stdio::null()).spawn().unwrap();
    let is_saving = || {
        let folders = folder.path().read_dir().unwrap().flatten();
        folders
            .flat_map(|entry| entry.path().read_dir())
            .flatten()
            .flatten()
            .any(|entry| entry.file_name() != "lock")
    };
    while !folder.path().join("m.checkpoint").exists() {
        std::thread::yield_now();
    }
    expect(program(&folder, "train --epochs 1 --out ./m"), 1, "another run is writing");
    while !is_saving() {
        std::thread::yield_now();
    }
    first.kill().and_then(|()| first.wait()).unwrap();
    std::fs::remove_file(folder.path().join("m.checkpoint")).unwrap();
    expect(program(&folder, "train --model mlp:4 --epochs 1 --out m"), 0, "saved m");
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}
