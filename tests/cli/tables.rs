//! Tables as people have them, through the commands.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use serde_json::Value;
use sparse_vd::reference::formulas::normal;
use tempfile::{TempDir, tempdir};

use super::{expect, json, program};

const QUICK: &str = "--method dense --model mlp:";

fn xi(row: usize, col: usize) -> f64 {
    normal(<_>::default(), row, col)
}

fn folder_with(header: &str, rows: usize, row: impl Fn(usize) -> String) -> TempDir {
    let folder = tempdir().unwrap();
    let lines = [header.into()].into_iter().chain((0..rows).map(row));
    fs::write(folder.path().join("t.csv"), Vec::from_iter(lines).join("\n")).unwrap();
    folder
}

fn number(result: &Value, key: &str) -> f64 {
    result[key].as_f64().unwrap_or_else(|| panic!("no {key} in {result}"))
}

#[test]
fn an_offset_of_a_feature_or_of_the_target_changes_nothing() {
    let rmse = |feature_offset: f64, target_offset: f64| {
        let folder = folder_with("t,y", 400, |row| {
            let t = 1.5 * row as f64;
            format!(
                "{},{}",
                feature_offset + t,
                target_offset + (t / 60.0).sin() + 0.05 * xi(row, 0)
            )
        });
        let run = "train --data t.csv --method dense --model mlp:40 --activation tanh --epochs 600 --lr 0.03 --out m";
        let rmse = number(&json(program(&folder, run), ""), "rmse");
        let predicted = expect(program(&folder, "predict m --data t.csv"), 0, "");
        let first: f64 =
            predicted.lines().nth(1).unwrap().split(',').next().unwrap().parse().unwrap();
        assert!((first - target_offset).abs() < 0.3, "{first}");
        rmse
    };
    let plain = rmse(0.0, 0.0);
    assert!(plain < 0.08, "{plain}");
    assert!((rmse(1.7e9, 0.0) - plain).abs() < 0.01 && (rmse(1.7e12, 1.7e9) - plain).abs() < 0.01);
}

#[test]
fn ordinary_columns_train_and_later_files_are_read_alike() {
    let folder = folder_with("Unnamed: 0,size,garden,town,price", 200, |row| {
        let (size, town) = (xi(row, 0), row % 3);
        let price = 2000.0
            + 100.0 * size
            + [0.0, 500.0, -500.0][town]
            + 200.0 * (row % 2) as f64
            + xi(row, 1);
        let size = if row == 7 { "NA".into() } else { size.to_string() };
        let price = if row == 9 {
            String::new()
        } else {
            format!("\"${},{:06.2}\"", (price / 1e3) as u32, price % 1e3)
        };
        format!("{row},{size},{},{},{price}", ["False", "True"][row % 2], ["Ås", "Bø", "Eid"][town])
    });
    let train = || program(&folder, &format!("train --data t.csv {QUICK} --out m"));
    for note in [
        "as an index (--numbers keeps it): `Unnamed: 0`",
        "mean: 1, in `size`",
        "no `price`: 1",
        "--epochs",
    ] {
        assert!(number(&json(train(), note), "rmse") < 30.0);
    }
    let later = b"town,garden,size\nB\xd8,yes,0\n,,\nOslo,0,\n";
    let mut gzipped = flate2::write::GzEncoder::new(Vec::new(), <_>::default());
    gzipped.write_all(later).unwrap();
    fs::write(folder.path().join("new.csv.gz"), gzipped.finish().unwrap()).unwrap();
    expect(program(&folder, "predict m --data new.csv.gz"), 1, "--encoding");
    let mut piped = program(&folder, "predict m --data - --encoding latin1");
    piped.stdin(Stdio::from(fs::File::open(folder.path().join("new.csv.gz")).unwrap()));
    let predicted = expect(piped, 0, "of an unknown category");
    let means = Vec::from_iter(
        predicted.lines().skip(1).map(|line| line.split(',').next().unwrap().parse::<f64>().ok()),
    );
    let [Some(known), None, Some(filled)] = means[..] else { panic!("{predicted}") };
    assert!((known - 2700.0).abs() < 20.0 && (filled - 2000.0).abs() < 60.0, "{predicted}");
    let as_json = json(program(&folder, "predict m --data new.csv.gz --encoding latin1"), "");
    assert!(as_json["mean"][1].is_null() && as_json["entropy"][2].is_number());
}

#[test]
fn a_table_with_no_names_trains_or_names_the_flag() {
    let row = |row| format!("{},{},{}", xi(row, 0), xi(row, 1), xi(row, 0) + 0.1 * xi(row, 2));
    let train = format!("train --data t.csv {QUICK}");
    json(program(folder_with("0,1,2", 50, row).path(), &train), "values in `2`");
    let bare = folder_with(&row(50), 50, row);
    expect(program(&bare, &train), 1, "--no-header");
    json(program(&bare, &format!("{train} --no-header")), "51 rows");
}

#[test]
fn eval_says_when_its_rows_trained_the_model() {
    let folder =
        folder_with("x,y", 100, |row| format!("{},{}", xi(row, 0), xi(row, 0) + xi(row, 1)));
    fs::write(folder.path().join("new.csv"), "x,y\n1,1\n").unwrap();
    let trained = json(program(&folder, "train --data t.csv --model mlp:4 --out m"), "");
    json(program(&folder, "prune m --out small"), "");
    for model in ["m", "small"] {
        let text = expect(program(&folder, &format!("eval {model} --data t.csv")), 0, "");
        assert!(text.contains("trained on 90 of them") && !text.contains("test RMSE"), "{text}");
    }
    assert!(
        trained["trained_on"] == 0
            && json(program(&folder, "eval m --data new.csv"), "")["trained_on"] == 0
    );
}

#[test]
fn train_eval_and_predict_agree_on_a_dropout_model() {
    let folder = folder_with("a,b,kind", 150, |row| {
        let class = row % 5;
        format!("{},{},c{class}", class as f64 + 0.3 * xi(row, 0), xi(row, 1))
    });
    let run = "train --data t.csv --test-data t.csv --method binary-dropout --rate 0.5 --model mlp:9 --epochs 100 --out m";
    let trained = json(program(&folder, run), "");
    assert_eq!(json(program(&folder, "eval m --data t.csv"), "")["nll"], trained["nll"]);
    let predicted = json(program(&folder, "predict m --data t.csv"), "");
    let nll: f64 =
        (0..150).map(|row| -predicted["mean"][row][row % 5].as_f64().unwrap().ln()).sum();
    assert!((nll / 150.0 - number(&trained, "nll")).abs() < 1e-9);
}

#[test]
fn the_default_network_suits_the_table_and_flags_are_respected() {
    let folder = folder_with("a,b,y", 80, |row| {
        format!("{},{},{}", xi(row, 0), xi(row, 1), xi(row, 0) + xi(row, 2))
    });
    let layers = |flags: &str, note: &str| {
        let result = json(program(&folder, &format!("train --data t.csv {flags}")), note);
        (result["shapes"].as_array().unwrap().len(), number(&result, "steps"))
    };
    assert_eq!(layers("", "no hidden layer").0, 1);
    assert_eq!(layers("--model mlp:5,5 --epochs 40", "--kl-weight"), (3, 40.0));
    assert_eq!(layers("--no-tune --epochs 3", ""), (3, 3.0));
}

#[test]
fn training_on_from_a_model_that_has_memorised_its_rows_stays_calibrated() {
    let row = |row| format!("{},{},{},{}", xi(row, 0), xi(row, 1), xi(row, 2), xi(row, 3));
    let folder = folder_with("a,b,c,y", 40, row);
    let [more, fresh] =
        [42, 300].map(|rows| folder_with("a,b,c,y", rows, |at| row(at + rows / 300 * 50)));
    fs::copy(more.path().join("t.csv"), folder.path().join("more.csv")).unwrap();
    fs::copy(fresh.path().join("t.csv"), folder.path().join("fresh.csv")).unwrap();
    let flags = "--test-data fresh.csv --epochs 1000 --lr 0.02 --weight-decay 0";
    for tuning in ["", "--no-tune"] {
        let first = format!("train --data t.csv {flags} {QUICK}40 {tuning} --out m");
        json(program(&folder, &first), "");
        let again = format!("train --init m --data more.csv {flags}");
        let result = json(program(&folder, &again), "trained on other rows");
        assert!(number(&result, "coverage") > 0.85, "{tuning}: {result}");
    }
}

#[test]
fn a_model_of_decimal_commas_doubts_a_later_point() {
    let folder = folder_with("a\ty", 20, |row| format!("{row},5\t{row},25"));
    json(program(&folder, &format!("train --data t.csv {QUICK} --no-tune --epochs 1 --out m")), "");
    fs::write(folder.path().join("later.csv"), "a\tb\n2.500\t1\n").unwrap();
    expect(program(&folder, "predict m --data later.csv"), 1, "--decimal comma");
}

#[test]
fn a_tiny_table_is_said_to_be_uncalibrated_and_has_a_laplace_posterior() {
    let folder = folder_with(",a,b,y", 5, |row| {
        format!("{row},{},{},{}", xi(row, 0), xi(row, 1), xi(row, 2))
    });
    json(program(&folder, "train --data t.csv --epochs 200 --out m"), "not calibrated");
    let result = json(program(&folder, "laplace m --data t.csv --out l"), "");
    assert!(number(&result, "nll").is_finite());
    json(program(&folder, "train --data t.csv --epochs 1"), "the first column, which has no name");
}

#[test]
fn models_of_timestamps_from_different_files_form_an_ensemble() {
    let row = |row: usize| format!("{},{}", 1_700_000_000 + row, 1_600_000_000 + 2 * row);
    let [early, late] = [0, 50].map(|first| folder_with("t,y", 50, |at| row(first + at)));
    let model = early.path().join("late").display().to_string();
    let run = format!("train --data t.csv {QUICK} --no-tune --epochs 500 --lr 0.05 --out");
    json(program(&early, &format!("{run} early")), "");
    json(program(&late, &format!("{run} {model}")), "");
    let result = json(program(&early, "eval early late --data t.csv"), "");
    assert!(number(&result, "rmse") < 1.0, "{result}");
}

#[test]
fn predictions_keep_a_leading_blank_record_and_spare_a_file_on_standard_input() {
    let folder = folder_with("a,y", 20, |row| format!("{row},{}", xi(row, 0)));
    json(program(&folder, &format!("train --data t.csv {QUICK} --no-tune --epochs 1 --out m")), "");
    let file = folder.path().join("later.csv");
    fs::write(&file, "a\n\n1\n2\n").unwrap();
    assert_eq!(expect(program(&folder, "predict m --data later.csv"), 0, "").lines().count(), 4);
    let mut command = program(&folder, "predict m --data - --out later.csv");
    command.stdin(fs::File::open(&file).unwrap());
    expect(command, 2, "already an input");
}
