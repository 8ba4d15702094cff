//! Seeded mutations of what we parse. Each must give an error, or something that works.

mod common;

use std::collections::HashMap;
use std::fs;

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use safetensors::SafeTensors;
use serde_json::{Value, json};
use sparse_vd::data::{Features, Targets};
use sparse_vd::train::Checkpoint;
use sparse_vd::uncertainty::{Model, PredictOptions};
use sparse_vd::{Activation, Architecture, Dataset, Method, Split};

fn rounds() -> impl Iterator<Item = Xoshiro256PlusPlus> {
    (0..std::env::var("FUZZ_ROUNDS").map_or(400, |count| count.parse().unwrap()))
        .map(Xoshiro256PlusPlus::seed_from_u64)
}

/// Replaces or removes one value, somewhere inside.
fn mutate(value: &mut Value, random: &mut Xoshiro256PlusPlus) {
    let deeper = random.random_bool(0.93);
    match value {
        Value::Array(all) if !all.is_empty() => {
            let at = random.random_range(0..all.len());
            if deeper { mutate(&mut all[at], random) } else { drop(all.remove(at)) }
        }
        Value::Object(all) if !all.is_empty() => {
            let key = all.keys().nth(random.random_range(0..all.len())).unwrap().clone();
            if deeper { mutate(&mut all[&key], random) } else { drop(all.remove(&key)) }
        }
        _ => {
            let odd = json!([
                0,
                1,
                2,
                3,
                7,
                -1,
                65_536,
                1u64 << 31,
                1u64 << 32,
                1u64 << 62,
                u64::MAX,
                0.5,
                1e300,
                null,
                true,
                false,
                "",
                "tanh",
                "flatten",
                "dense",
                "bernoulli",
                "sparse-vd",
                []
            ]);
            *value = odd.as_array().unwrap().choose(random).unwrap().clone();
        }
    }
}

#[test]
fn a_model_with_any_metadata_is_refused_or_predicts() {
    let (folder, device, digits, mut opened) =
        (tempfile::tempdir().unwrap(), common::cpu(1), common::digits().0, 0);
    let path = folder.path().join("model");
    for fixture in common::fixtures() {
        let bytes = fs::read(&fixture).unwrap();
        let envelope =
            SafeTensors::read_metadata(&bytes).unwrap().1.metadata().as_ref().unwrap()["sparse_vd"]
                .clone();
        for mut random in rounds() {
            let mut model = serde_json::from_str::<Value>(&envelope).unwrap()["model"].take();
            (0..random.random_range(1..3)).for_each(|_| mutate(&mut model, &mut random));
            let metadata = HashMap::from([(
                "sparse_vd".into(),
                json!({"format_version": 1, "model": model}).to_string(),
            )]);
            fs::write(
                &path,
                safetensors::serialize(
                    SafeTensors::deserialize(&bytes).unwrap().iter(),
                    Some(metadata),
                )
                .unwrap(),
            )
            .unwrap();
            let _ = Checkpoint::open(&path)
                .and_then(|checkpoint| checkpoint.resume(&device, &digits)?.step());
            // A valid model can be far larger than its file, through its padding or its input.
            let is_small = |model: &Model| {
                model
                    .network()
                    .map_or_else(
                        |own| own.layers().iter().map(|layer| layer.spec).collect(),
                        |own| own.specs(),
                    )
                    .iter()
                    .all(|spec| spec.inputs().max(spec.outputs()) < 10_000)
                    && model.widths()[0] < 10_000
            };
            let Some(model) = Model::load(&path).ok().filter(is_small) else { continue };
            let [inputs, outputs] = model.widths();
            let data =
                Dataset::new(Features::F32(vec![1.0; inputs]), [1, inputs], Targets::Unknown)
                    .unwrap();
            if let Ok(got) = model.predict(
                &device,
                &data,
                PredictOptions { samples: 2, ..PredictOptions::default() },
            ) {
                assert!(got.mean.len() == outputs && got.mean.iter().all(|own| own.is_finite()));
                opened += 1;
            }
        }
    }
    assert!(opened > 100);
}

#[test]
fn any_idx_file_is_refused_or_holds_what_it_declares() {
    let (folder, mut opened) = (tempfile::tempdir().unwrap(), 0);
    for mut random in rounds() {
        let mut files = [common::idx(&[2, 2, 3], &[7; 12]), common::idx(&[2], &[0, 1])];
        for _ in 0..random.random_range(1..4) {
            let file = &mut files[random.random_range(0..2)];
            let at = random.random_range(0..file.len());
            let byte = [0, 1, 2, 3, 8, 0x1F, 0x80, 0xFF]
                .choose(&mut random)
                .copied()
                .filter(|_| random.random_bool(0.9));
            file.splice(at..=at, byte);
        }
        ["train-images.idx", "train-labels.idx"]
            .iter()
            .zip(&files)
            .for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
        if let Ok(data) = Dataset::from_idx_folder(&folder, Split::Train) {
            assert_eq!(
                4 + 4 * usize::from(files[0][3]) + data.examples() * data.inputs(),
                files[0].len()
            );
            opened += 1;
        }
    }
    assert!(opened > 10);
}

#[test]
fn any_name_of_a_network_is_refused_or_prints_as_itself() {
    let (words, mut opened) = (
        ["1", "7", "1", "0", ",", ",", ":", " ", "-", "é", "4294967296", "18446744073709551615"],
        0,
    );
    for mut random in rounds() {
        let tail: String =
            (0..random.random_range(0..6)).map(|_| *words.choose(&mut random).unwrap()).collect();
        let Ok(network) = (["mlp:", "CNN:", "lenet-5"].choose(&mut random).unwrap().to_string()
            + &tail)
            .parse::<Architecture>()
        else {
            continue;
        };
        assert_eq!(network.to_string().parse::<Architecture>().unwrap(), network);
        opened += usize::from(
            network
                .specs([3, 28, 28], 2, Method::SparseVd, Activation::Relu)
                .is_ok_and(|specs| specs.iter().all(|spec| spec.check().is_ok())),
        );
    }
    assert!(opened > 10);
}
