//! Model files and IDX files, whole and damaged.

mod common;

use std::fs;
use std::path::{Path, PathBuf};

use common::{assert_error, cpu, digits, idx, parameters};
use safetensors::SafeTensors;
use sparse_vd::nn::Pruning;
use sparse_vd::{Activation, Dataset, Device, Error, Sequential, Spec, Split, Threshold};
use tempfile::{TempDir, tempdir};

fn saved_model() -> (TempDir, PathBuf, Sequential) {
    let specs = [
        Spec { activation: Activation::Tanh, ..Spec::linear(64, 2) },
        Spec { bias: false, ..Spec::linear(2, 3) },
        Spec { activation: Activation::Relu, ..Spec::linear(3, 4) },
        Spec::linear(4, 10),
    ];
    let mut model = Sequential::initial(&cpu(1), &specs, 7).unwrap();
    model.set_preprocessing(digits().0.preprocessing()).unwrap();
    model.set_pruning(Pruning { threshold: Threshold::new(1.5).unwrap(), in_training: false });
    let folder = tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    model.save(&path).unwrap();
    (folder, path, model)
}

#[test]
fn a_model_loads_whole_and_saves_to_the_same_bytes() {
    let (folder, path, mut model) = saved_model();
    let mut loaded = Sequential::load(&cpu(1), &path).unwrap();
    assert_eq!(parameters(&loaded), parameters(&model));
    assert_eq!(loaded.predict(&digits().1).unwrap(), model.predict(&digits().1).unwrap());
    let again = folder.path().join("again");
    Sequential::load(&Device::reference(), &path).unwrap().save(&again).unwrap();
    assert_eq!(fs::read(again).unwrap(), fs::read(path).unwrap());
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
}

#[test]
fn tensors_are_named_and_laid_out_as_in_pytorch() {
    let (_folder, path, _) = saved_model();
    let bytes = fs::read(path).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let shape = |name| file.tensor(name).unwrap().shape().to_vec();
    assert_eq!(["0.weight", "2.log_sigma2", "3.weight"].map(shape), [[2, 64], [3, 2], [4, 3]]);
    assert_eq!((shape("5.bias"), file.len()), (vec![10], 11));
}

#[test]
fn a_cut_or_corrupt_model_is_refused() {
    let (_folder, path, _) = saved_model();
    let whole = fs::read(&path).unwrap();
    let load =
        |bytes: &[u8]| fs::write(&path, bytes).map(|()| Sequential::load(&cpu(1), &path)).unwrap();
    for len in (0..whole.len()).step_by(37) {
        assert!(matches!(load(&whole[..len]), Err(Error::File { .. })), "cut at {len}");
    }
    // One changed bit is either refused, or lies in text that does not change the model.
    let original = load(&whole).unwrap();
    for at in (0..whole.len()).step_by(3) {
        let mut bytes = whole.clone();
        bytes[at] ^= 1 << (at % 8);
        match load(&bytes) {
            Ok(model) => {
                assert_eq!(parameters(&model), parameters(&original), "byte {at}");
                assert_eq!(model.preprocessing(), original.preprocessing(), "byte {at}");
                assert_eq!(model.summary().unwrap(), original.summary().unwrap(), "byte {at}");
            }
            Err(error) => assert!(matches!(error, Error::File { .. }), "byte {at}: {error}"),
        }
    }
    let mut newer = whole.clone();
    let key = br#"format_version\":"#;
    newer[whole.windows(key.len()).position(|window| window == key).unwrap() + key.len()] = b'7';
    assert_error(load(&newer), "format version 7");
}

#[test]
#[cfg(unix)]
fn saving_follows_a_link_and_keeps_the_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let (folder, path, _) = saved_model();
    let link = folder.path().join("link");
    symlink(&path, &link).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    Sequential::mlp(&cpu(1), &[2, 2], 0).unwrap().save(&link).unwrap();
    assert!(link.is_symlink() && Sequential::load(&cpu(1), &path).unwrap().inputs() == 2);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    fs::remove_file(&path).unwrap();
    Sequential::mlp(&cpu(1), &[2, 2], 0).unwrap().save(&link).unwrap();
    assert!(link.is_symlink() && path.exists());
}

fn digits_folder() -> TempDir {
    let folder = tempdir().unwrap();
    common::write_digits(folder.path());
    folder
}

#[test]
fn idx_files_are_found_as_people_save_them() {
    let gzipped = fs::read("data/digits/test-images-idx3-ubyte.gz").unwrap();
    let names = [
        "t10k-images.idx3-ubyte",
        "T10K-IMAGES-IDX3-UBYTE.GZ",
        "emnist-digits-test-images-idx3-ubyte.gz",
        "test_images.idx",
    ];
    for name in names {
        let folder = digits_folder();
        let file = |name: &str| folder.path().join(name);
        fs::rename(file("t10k-images-idx3-ubyte"), file(name)).unwrap();
        fs::create_dir(file("t10k-images-idx3-ubyte")).unwrap();
        fs::write(file("._t10k-labels-idx1-ubyte"), "").unwrap();
        fs::write(file("t10k-labels-idx1-ubyte.gz"), "").unwrap();
        assert_eq!(Dataset::from_idx_folder(&folder, Split::Test).unwrap(), digits().1, "{name}");
        fs::write(file(name), &gzipped).unwrap();
        assert_eq!(Dataset::from_idx_folder(&folder, Split::Test).unwrap(), digits().1, "{name}");
    }
}

#[test]
fn bad_idx_files_are_refused_by_name() {
    let gzipped = fs::read("data/digits/train-images-idx3-ubyte.gz").unwrap();
    let mut wrong_checksum = gzipped.clone();
    wrong_checksum[gzipped.len() - 6] ^= 1;
    let cases = [
        (Vec::new(), "train-images-idx3-ubyte: the file is cut short"),
        (b"<html>404</html>".to_vec(), "not an IDX file"),
        (vec![0, 0, 0x0D, 1], "only unsigned bytes"),
        (gzipped[..9000].to_vec(), "cut short"),
        (wrong_checksum, "corrupt"),
        (idx(&[1_000_000, 28, 28], &[0; 9]), "it holds 9 of 784000000 bytes"),
        (idx(&[u32::MAX as usize; 4], &[]), "past the limit"),
        (idx(&[1438, 1, 1], &[0; 1439]), "more than"),
        (idx(&[1438, 0, 8], &[]), "one feature"),
        (idx(&[2, 1, 1], &[0; 2]), "there are 2 images"),
    ];
    let folder = digits_folder();
    let read = |path: &Path| Dataset::from_idx_folder(path, Split::Train);
    let images = folder.path().join("train-images-idx3-ubyte");
    for (bytes, words) in cases {
        fs::write(&images, bytes).unwrap();
        assert_error(read(folder.path()), words);
    }
    assert_error(read(&images), "give a folder");
    fs::write(folder.path().join("other-train-images-idx3-ubyte"), "").unwrap();
    assert_error(read(folder.path()), "keep one");
    assert_error(read(tempdir().unwrap().path()), "no file like train-images-idx3-ubyte");
}
