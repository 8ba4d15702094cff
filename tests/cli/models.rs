//! The commands that take a trained model further.

use std::fs;
use std::path::Path;

use tempfile::tempdir;

use super::{expect, json, program};

fn rows(text: &str) -> Vec<Vec<&str>> {
    text.lines().map(|line| line.split(',').collect()).collect()
}

/// y is 1000 + 50·a − 20·b, give or take 5, and its kind says on which side of 1000 that is.
fn write_table(path: &Path) {
    let row = |i: usize| {
        let [a, b, noise] =
            [0, 1, 2].map(|j| sparse_vd::reference::formulas::normal(<_>::default(), i, j));
        let y = 50.0 * a - 20.0 * b;
        format!(
            "{a:.3};{b:.3};{};{:.2}\n",
            if y > 0.0 { "=high()" } else { "<low>" },
            1000.0 + y + 5.0 * noise
        )
    };
    fs::write(
        path,
        "Survey\na;b;kind;y\n".to_owned()
            + &(0..300).map(row).collect::<String>().replace('.', ","),
    )
    .unwrap();
}

#[test]
fn every_method_trains_from_a_dense_model_and_loads_again() {
    let folder = tempdir().unwrap();
    let dense = json(
        program(&folder, "train --model cnn:4:16 --method dense --epochs 30 --lr 0.01 --out dense"),
        "",
    );
    for method in [
        "sparse-vd",
        "binary-dropout --rate 0.1",
        "gaussian-dropout --rate 0.1",
        "variational-dropout --noise correlated",
        "variational-dropout --alpha weight --kl bound",
        "mean-field --likelihood bernoulli",
    ] {
        let trained = json(
            program(
                &folder,
                &format!("train --init dense --epochs 1 --lr 1e-5 --out m --method {method}"),
            ),
            "",
        );
        assert!(
            (trained["test_error"].as_f64().unwrap() - dense["test_error"].as_f64().unwrap()).abs()
                < 0.02
                || method.contains("bernoulli"),
            "{method}"
        );
        assert_eq!(json(program(&folder, "eval m"), "")["nll"], trained["nll"]);
        assert_ne!(json(program(&folder, "eval m --samples 4"), "")["nll"], trained["nll"]);
    }
    expect(program(&folder, "train --method dense --rate 0.1"), 2, "--rate does not apply");
    expect(program(&folder, "train --init dense --model mlp:3"), 1, "another architecture");
    expect(program(&folder, "train --model lenet-5"), 1, "does not fit these inputs");
}

#[test]
fn prune_writes_a_small_model_that_scores_the_same() {
    let folder = tempdir().unwrap();
    let file = |name: &str| fs::read(folder.path().join(name)).unwrap();
    let trained = json(program(&folder, "train --model mlp:60 --holdout 0.2 --out m"), "");
    let pruned = json(program(&folder, "prune m --out small"), "saved small");
    assert!(
        pruned["compression"].as_f64() >= trained["compression"].as_f64()
            && file("small").len() * 5 < file("m").len()
    );
    assert_eq!(
        json(program(&folder, "eval small"), "")["test_error"],
        json(program(&folder, "eval m"), "")["test_error"]
    );
    assert!(
        json(program(&folder, "prune m --out small --sparsity 0.98"), "")["compression"].as_f64()
            >= Some(50.0)
    );

    let swept =
        json(program(&folder, "prune m --out small --sweep --holdout 0.2 --plot p.svg"), "");
    let at_three =
        swept["sweep"].as_array().unwrap().iter().find(|point| point["threshold"] == 3.0).unwrap();
    assert_eq!(at_three["error"], trained["test_error"]);
    assert!(
        ["log alpha", "compression"]
            .iter()
            .all(|word| String::from_utf8(file("p.svg")).unwrap().contains(word))
    );
    expect(program(&folder, "prune m --out small --sweep"), 2, "never tunes on the test files");
    expect(program(&folder, "prune m --out ./m"), 2, "already an input");
    expect(program(&folder, "prune small --out smaller"), 1, "pruned model");
}

#[test]
fn a_regression_on_a_table_predicts_in_its_own_units() {
    let folder = tempdir().unwrap();
    write_table(&folder.path().join("t.csv"));
    fs::write(folder.path().join("new.csv"), "B,A\n0,1\n0,9\n").unwrap();
    let trained = json(
        program(&folder, "train --data t.csv --ignore kind --model mlp:8 --method dense --out m"),
        "values in `y`",
    );
    assert!(
        (3.0..7.5).contains(&trained["rmse"].as_f64().unwrap()) && trained["test_examples"] == 30,
        "{trained}"
    );
    json(program(&folder, "laplace m --data t.csv --size 20 --validate --out laplace"), "");
    let sampled = json(
        program(
            &folder,
            "hmc m --data t.csv --chains 2 --warm-up 40 --samples 20 --leapfrog-steps 20 --out hmc",
        ),
        "",
    );
    assert!(
        sampled["acceptance"].as_f64() > Some(0.3) && sampled["r_hat"].as_f64() >= Some(1.0),
        "{sampled}"
    );
    json(program(&folder, "prune m --out small"), "");
    for models in ["laplace", "hmc", "small laplace hmc"] {
        let text = expect(program(&folder, &format!("predict {models} --data new.csv")), 0, "");
        let all = rows(&text);
        assert_eq!(
            all[0],
            [
                "mean",
                "lower",
                "upper",
                "model_variance",
                "noise_variance",
                "entropy",
                "mutual_information"
            ]
        );
        let [near, far] = [1, 2]
            .map(|row| Vec::from_iter(all[row].iter().map(|cell| cell.parse::<f64>().unwrap())));
        assert!(
            near[1] < 1050.0 && 1050.0 < near[2] && near[2] - near[1] < 30.0 && far[3] > near[3],
            "{models}: {text}"
        );
        let scored =
            json(program(&folder, &format!("eval {models} --data t.csv --plot r.svg")), "");
        assert!(
            scored["coverage"].as_f64() > Some(0.9) && scored["test_examples"] == 300,
            "{scored}"
        );
    }
    expect(program(&folder, "prune hmc --out small"), 1, "cannot hold a posterior");
    expect(program(&folder, "eval m --data t.csv --threshold 1"), 1, "only Sparse VD");
    expect(
        program(&folder, "train --data t.csv --ignore kind --likelihood categorical"),
        2,
        "needs classes",
    );
    super::common::write_digits(folder.path());
    expect(program(&folder, "train --data . --out t10k-labels-idx1-ubyte"), 2, "already an input");
    expect(program(&folder, "eval m --data new.csv"), 1, "no column `y`");
    expect(program(&folder, "predict m --data new.csv --out new.csv"), 2, "already an input");
    expect(program(&folder, "train --data t.csv --ignore kind --out t.csv"), 2, "already an input");
}

#[test]
fn a_classifier_on_a_table_writes_its_labels_as_text() {
    let folder = tempdir().unwrap();
    write_table(&folder.path().join("t.csv"));
    fs::write(folder.path().join("new.csv"), "a,b\n2,0\n-2,0\n").unwrap();
    for likelihood in ["categorical", "bernoulli"] {
        let run = format!(
            "train --data t.csv --target kind --ignore y --model mlp:8 --likelihood {likelihood} --out m"
        );
        assert!(json(program(&folder, &run), "2 classes")["test_error"].as_f64() <= Some(0.1));
        let text = expect(program(&folder, "predict m --data new.csv"), 0, "");
        let all = rows(&text);
        assert_eq!(
            [all[0][6], all[0][7], all[1][0], all[2][0]],
            ["p_<low>", "p_=high()", "'=high()", "<low>"]
        );
        assert!(
            all[1][1] == all[1][7]
                && all[2][1] == all[2][6]
                && all[2][1].parse::<f64>().unwrap() > 0.9,
            "{text}"
        );
    }
}

#[test]
fn the_commands_in_the_manual_run() {
    let (folder, mut count) = (tempdir().unwrap(), 0);
    fs::create_dir(folder.path().join("mnist")).unwrap();
    super::common::write_digits(&folder.path().join("mnist"));
    let houses =
        (0..100).map(|row| format!("{},{},{}\n", 50 + row, row % 5, 1000 + 30 * row + row % 7));
    fs::write(
        folder.path().join("houses.csv"),
        "area,rooms,price\n".to_owned() + &String::from_iter(houses),
    )
    .unwrap();
    for page in Path::new("docs")
        .read_dir()
        .unwrap()
        .map(|entry| fs::read_to_string(entry.unwrap().path()).unwrap())
    {
        for arguments in page.lines().filter_map(|line| line.strip_prefix("sparse-vd ")) {
            expect(program(&folder, arguments), 0, "");
            count += 1;
        }
    }
    assert!(count > 10);
}

/// Beside each fixture lies what `predict FILE --samples 3 --json` gave for the first two examples,
/// or with the `samples` that it names.
#[test]
fn stored_models_of_every_kind_give_their_stored_predictions() {
    fn numbers(value: &serde_json::Value) -> Vec<f64> {
        value.as_array().map_or_else(
            || Vec::from_iter(value.as_f64()),
            |all| all.iter().flat_map(numbers).collect(),
        )
    }
    let fixtures = super::common::fixtures();
    assert!(fixtures.len() >= 12);
    for file in fixtures {
        let data = match file.to_str().unwrap() {
            name if name.contains("mixed") => "--data tests/fixtures/mixed.csv",
            name if name.contains("table") => "--data tests/fixtures/table.csv",
            _ => "",
        };
        let want: serde_json::Value =
            serde_json::from_slice(&fs::read(file.with_extension("json")).unwrap()).unwrap();
        let samples = want["samples"].as_u64().unwrap_or(3);
        let got = json(
            program(".", &format!("predict {} --samples {samples} {data}", file.display())),
            "",
        );
        assert_eq!(got["classes"], want["classes"]);
        for key in ["mean", "model_variance", "noise_variance"] {
            let (got, want) = (numbers(&got[key]), numbers(&want[key]));
            assert!(
                !want.is_empty()
                    && got.iter().zip(&want).all(|(a, b)| (a - b).abs() <= 1e-3 * b.abs() + 1e-7),
                "{key} of {file:?}"
            );
        }
    }
    let folder = tempdir().unwrap();
    fs::copy("tests/fixtures/1-checkpoint.safetensors", folder.path().join("m.checkpoint"))
        .unwrap();
    expect(program(&folder, "train --resume m"), 0, "from step");
}
