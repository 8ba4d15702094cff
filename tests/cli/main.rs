//! The program, as a user runs it.

#[path = "../common/mod.rs"]
mod common;
#[cfg(target_os = "linux")]
mod gpu;
#[cfg(target_os = "linux")]
mod limits;
mod models;
mod tables;

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::tempdir;

fn program(folder: impl AsRef<Path>, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sparse-vd"));
    // No real GPU is visible; the stand-in driver ignores this.
    command.current_dir(folder).args(arguments.split_whitespace()).env("CUDA_VISIBLE_DEVICES", "");
    command
}

fn on_stand_in(arguments: &str, settings: &[(&str, &str)]) -> Command {
    let mut command = program(".", arguments);
    command.env("LD_PRELOAD", gpu_sim::library_path()).envs(settings.iter().copied());
    command
}

/// Checks the exit code and some words of standard error, and returns standard output.
#[track_caller]
fn expect(mut command: Command, code: i32, words: &str) -> String {
    let output = command.output().unwrap();
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.code() == Some(code) && notes.contains(words),
        "{command:?}: {}\n{notes}",
        output.status
    );
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn json(mut command: Command, words: &str) -> Value {
    command.arg("--json");
    serde_json::from_str(&expect(command, 0, words)).unwrap()
}

fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = folder.as_ref().read_dir().unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    names
}

#[test]
fn train_with_no_arguments_is_accurate_and_sparse() {
    let result = json(program(".", "train"), "passing over the GPU");
    let number = |key: &str| result[key].as_f64().unwrap();
    assert!(number("test_error") <= 0.06 && number("compression") >= 20.0, "{result}");
    assert!(number("nll") > 0.0 && number("seconds") > 0.0 && number("step_ms") > 0.0);
    assert_eq!(
        (result["device"].as_str(), result["sparsity"].as_array().unwrap().len()),
        (Some("cpu"), 3)
    );
}

#[test]
fn eval_repeats_the_scores_of_train() {
    let folder = tempdir().unwrap();
    common::write_digits(folder.path());
    let trained =
        json(program(&folder, "train --data . --model mlp:30 --epochs 5 --out m"), "saved m");
    for arguments in ["eval m --data .", "eval m --threads 1 --precision bf16"] {
        let scored = json(program(&folder, arguments), "device: cpu");
        assert!(
            ["test_error", "nll", "compression", "sparsity"]
                .iter()
                .all(|key| scored[key] == trained[key])
        );
    }
    assert!(
        json(program(&folder, "eval m --threshold -1"), "")["compression"].as_f64()
            > trained["compression"].as_f64()
    );
    let text = expect(program(&folder, "eval m"), 0, "");
    assert!(
        ["30x64", "sparsity", "test error", "compression"].iter().all(|word| text.contains(word)),
        "{text}"
    );
}

#[test]
#[cfg(unix)]
fn resume_continues_bit_for_bit_after_an_interrupt_or_a_kill() {
    const RUN: &str = "train --epochs 60 --seed 4 --holdout 0.2 --checkpoint-every 0";
    let folder = tempdir().unwrap();
    let file = |name: &str| folder.path().join(name);
    expect(program(&folder, &format!("{RUN} --out whole")), 0, "");
    for (signal, resume) in [
        ("INT", "train --resume m.checkpoint".into()),
        ("KILL", format!("{RUN} --out m --resume m")),
    ] {
        fs::write(file("m"), "the earlier model").unwrap();
        let mut child =
            program(&folder, &format!("{RUN} --out m")).stderr(Stdio::null()).spawn().unwrap();
        while !file("m.checkpoint").exists() {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::yield_now();
        }
        Command::new("sh")
            .args(["-c", &format!("kill -{signal} {}", child.id())])
            .status()
            .unwrap();
        assert_eq!(child.wait().unwrap().code(), (signal == "INT").then_some(1));
        assert_eq!(fs::read(file("m")).unwrap(), b"the earlier model");
        expect(program(&folder, "eval m.checkpoint"), 0, "");
        expect(program(&folder, "train --resume m --epochs 61"), 2, "--epochs cannot change");
        expect(program(&folder, &resume), 0, "from step");
        assert!(fs::read(file("m")).unwrap() == fs::read(file("whole")).unwrap());
        assert_eq!(names(&folder), ["m", "whole"]);
    }
    expect(program(&folder, "train --resume m"), 1, "finished model");
}

#[test]
fn a_failed_run_leaves_earlier_files_whole() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("m"), "model").unwrap();
    fs::write(folder.path().join("m.checkpoint"), "checkpoint").unwrap();
    expect(program(&folder, "train --model mlp:9 --lr 1e6 --out m"), 1, "lower the learning rate");
    expect(
        program(&folder, "train --model mlp:9 --kl-weight 1e5 --out m --checkpoint-every 99"),
        1,
        "pruned to nothing",
    );
    let contents = names(&folder)
        .into_iter()
        .map(|name| fs::read_to_string(folder.path().join(name)).unwrap());
    assert_eq!(contents.collect::<Vec<_>>(), ["model", "checkpoint"]);
}

#[test]
fn another_runs_checkpoint_is_never_lost() {
    let folder = tempdir().unwrap();
    let file = |name: &str| folder.path().join(name);
    fs::write(file("m.checkpoint"), "another run").unwrap();
    fs::write(file("m.1"), "another model").unwrap();
    expect(program(&folder, "train --epochs 1 --out m --checkpoint-every 99"), 0, "");
    assert_eq!(names(&folder), ["m", "m.1", "m.checkpoint"]);
    expect(
        program(&folder, "train --epochs 1 --out m --checkpoint-every 0"),
        0,
        "is now m.2.checkpoint",
    );
    assert_eq!(names(&folder), ["m", "m.1", "m.2.checkpoint"]);
    assert_eq!(fs::read(file("m.2.checkpoint")).unwrap(), b"another run");
}

#[test]
#[cfg(target_os = "linux")]
fn a_result_that_cannot_be_printed_is_kept_but_replaces_nothing() {
    let folder = tempdir().unwrap();
    let mut command = program(&folder, "train --epochs 1 --out m");
    command.stdout(fs::File::create("/dev/full").unwrap());
    expect(command, 1, "the trained model is in m.checkpoint");
    assert_eq!(names(&folder), ["m.checkpoint"]);
    expect(program(&folder, "train --resume m --holdout 0.2"), 2, "--holdout cannot change");
    expect(program(&folder, "train --resume m"), 0, "saved m");
    assert_eq!(
        expect(program(&folder, &format!("train --out {}", "m".repeat(250))), 1, "too long"),
        ""
    );
}

#[test]
fn wrong_usage_exits_with_2_and_other_failures_with_1() {
    let folder = tempdir().unwrap();
    for flag in [
        "--epochs 0",
        "--lr -1",
        "--lr nan",
        "--model mlp:0",
        "--model vgg",
        "--device tpu",
        "--threads 0",
        "--holdout 1",
        "--kl-weight 1e25",
        "--checkpoint-every -1",
    ] {
        expect(program(&folder, &format!("train {flag}")), 2, flag.split(' ').next().unwrap());
    }
    for (arguments, words) in [
        ("train --data missing", "missing: "),
        ("train --out missing/m", "missing/m: "),
        ("train --out .", "folder"),
        ("train --model mlp:999999999", "weights"),
        ("train --device cuda", "error: "),
        ("train --resume gone", "no checkpoint at gone or gone.checkpoint"),
        ("bench --out .", "folder"),
        ("eval missing", "missing: "),
    ] {
        assert_eq!(expect(program(&folder, arguments), 1, words), "");
    }
}

#[test]
fn a_closed_pipe_is_not_a_failure() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = program(".", "train --epochs 1");
    assert!(command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap().success());
}

#[test]
fn bench_reports_every_estimator_and_writes_its_files() {
    let folder = tempdir().unwrap();
    let run = "bench --widths 32 --batch-sizes 4,16 --model mlp:12 --epochs 2 --samples 4 --out b";
    let text =
        expect(program(&folder, &format!("{run} --target-nll 1e-9")), 0, "wrote b.json and b.svg");
    assert!(
        ["per-example", "flipout", "never", "one shared sample"]
            .iter()
            .all(|word| text.contains(word)),
        "{text}"
    );
    let result = json(program(&folder, run), "");
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    assert_eq!(result, serde_json::from_str::<Value>(&read("b.json")).unwrap());
    assert!(read("b.svg").starts_with("<svg") && read("b.svg").contains("per-example"));
    for index in 0..4 {
        assert!(result["steps"][1]["costs"][index]["step_ms"].as_f64() > Some(0.0));
        let standing = &result["standings"][index];
        let ratio = |key: &str| standing["time_ratio"][key].as_f64().unwrap();
        assert!(
            0.0 < ratio("least")
                && ratio("least") <= ratio("median")
                && ratio("median") <= ratio("most")
        );
        let objectives = result["runs"][index]["curve"]
            .as_array()
            .unwrap()
            .iter()
            .map(|point| point["objective"].as_f64());
        assert!(
            objectives
                .flatten()
                .any(|objective| Some(objective) <= result["goals"][0]["objective"].as_f64())
        );
    }
    assert_eq!(result["goals"].as_array().unwrap().len(), 3);
    assert_eq!(result["variances"].as_array().unwrap().len(), 8);
}

#[test]
fn check_passes_on_the_cpu() {
    let result = json(program(".", "check --device cpu"), "");
    assert!(result["failed"] == 0 && result["passed"] == sparse_vd::conformance::cases().len());
}

#[test]
#[cfg_attr(not(all(cuda_kernels, target_os = "linux")), ignore = "needs nvcc and Linux")]
fn a_gpu_is_the_default_at_bf16_and_says_so() {
    let result =
        json(on_stand_in("train --epochs 1 --model mlp:8", &[]), "bf16 (the default on a GPU");
    assert!(result["device"] == "cuda:0" && result["precision"] == "bf16");
}
