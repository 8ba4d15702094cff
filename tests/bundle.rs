//! The GPU bundle's entry script, around programs that fail and hang.
#![cfg(target_os = "linux")]

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

#[test]
fn the_report_survives_a_failing_and_a_hanging_part() {
    let bundle = tempfile::tempdir().unwrap();
    let file = |name: &str| bundle.path().join(name);
    fs::create_dir(file("bin")).unwrap();
    fs::write(file("revision"), "abc123").unwrap();
    let programs = [
        (
            "bin/sparse-vd",
            "case $1 in check) echo 'device: cuda:0 (a GPU); kernels: 1f'; exit 1;; train) trap '' TERM; sleep 99;; esac",
        ),
        ("bin/ops", "echo timings"),
        ("bin/compute-sanitizer", "exit 0"),
    ];
    for (name, body) in programs {
        fs::write(file(name), format!("#!/bin/sh\n{body}\n")).unwrap();
        fs::set_permissions(file(name), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let archive =
        Command::new("tar").args(["-cJf", "programs.tar.xz", "bin"]).current_dir(&bundle).status();
    assert!(archive.unwrap().success());
    fs::copy("scripts/gpu-bundle-run", file("run")).unwrap();
    let path = format!("{}:{}", file("bin").display(), std::env::var("PATH").unwrap());
    let mut run = Command::new("bash");
    run.arg(file("run")).envs([("LIMIT_PERCENT", "10"), ("PYTHON", "false"), ("PATH", &path)]);
    assert_eq!(run.output().unwrap().status.code(), Some(1));

    let report = fs::read_to_string(file("results/report.txt")).unwrap();
    let report = report.split_whitespace().collect::<Vec<_>>().join(" ");
    let outcomes = [
        "conformance FAILED",
        "training TIMED OUT",
        "racecheck passed",
        "ops passed",
        "peer skipped",
    ];
    for words in outcomes
        .into_iter()
        .chain(["abc123 device: cuda:0 (a GPU); kernels: 1f", "==== ops timings"])
    {
        assert!(report.contains(words), "`{words}` is not in: {report}");
    }
}
