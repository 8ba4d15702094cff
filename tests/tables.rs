//! CSV files as people save them.

mod common;

use common::assert_error;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use sparse_vd::data::{Decimal, Features, Table, TableOptions, Targets, Task};
use sparse_vd::{Dataset, Result};

const CLEAN: &str = "length,width,kind\n1.5,20,rose\n-0.25,1250.5,iris\n3,4e-2,rose\n";

fn open(bytes: impl AsRef<[u8]>, decimal: Option<Decimal>) -> Result<Table> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Table::read(&file, decimal)
}

fn read_with(bytes: impl AsRef<[u8]>, options: &TableOptions) -> Result<Dataset> {
    open(bytes, None).and_then(|table| table.dataset(&table.columns(options)?, true))
}

fn read(bytes: impl AsRef<[u8]>) -> Result<Dataset> {
    read_with(bytes, &TableOptions::default())
}

#[test]
fn a_file_as_people_save_it_gives_the_clean_files_data() {
    let (clean, european) = (read(CLEAN).unwrap(), CLEAN.replace(',', ";").replace('.', ","));
    assert_eq!(
        (clean.features(), clean.targets()),
        (
            &Features::F32(vec![1.5, 20.0, -0.25, 1250.5, 3.0, 0.04]),
            &Targets::Labels(vec![1, 0, 1])
        )
    );
    for text in [
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " , "),
        CLEAN.replace('\n', ",\n"),
        CLEAN.replace('\n', "\n\n,,\n"),
        CLEAN.replace("1250.5", "\"1,250.5\""),
        european.replace("1250", "1.250"),
        format!("sep=;\n{european}"),
        format!("Flowers, by size;;\n\n{european}"),
        format!("Flowers, 2026\n{CLEAN}"),
        CLEAN
            .lines()
            .zip(["", "0", "1", "2"])
            .map(|(line, index)| format!("{index},{line}\n"))
            .collect(),
    ] {
        assert_eq!(read(&text).unwrap_or_else(|error| panic!("{text}: {error}")), clean, "{text}");
    }
    assert_eq!(
        read(Vec::from_iter(format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes)))
            .unwrap(),
        clean
    );
}

#[test]
fn a_model_finds_its_columns_and_classes_by_name() {
    let clean = read(CLEAN).unwrap();
    let shuffled =
        open("Kind,note,WIDTH,Length\nRose,a,20,1.5\nIRIS,,1250.5,-0.25\nrose,c,0.04,3", None)
            .unwrap();
    assert_eq!(shuffled.dataset(clean.columns().unwrap(), true).unwrap(), clean);
    let unlabelled = open("width,length,kind\n2,1,\n", None)
        .unwrap()
        .dataset(clean.columns().unwrap(), false)
        .unwrap();
    assert_eq!(
        (unlabelled.features(), unlabelled.targets()),
        (&Features::F32(vec![1.0, 2.0]), &Targets::Unknown)
    );
    let other = |text| open(text, None).unwrap().dataset(clean.columns().unwrap(), true);
    assert_error(other("length,kind\n1,rose"), "no column `width`");
    assert_error(
        other("length,width,kind\n1,2,lily"),
        "line 2, column 3 (`kind`): `lily` is none of the model's classes",
    );
}

#[test]
fn a_fault_or_a_doubt_is_named_with_its_place() {
    for (text, words) in [
        ("a,b,y\r\n\r\n1,2,3\r\n\r\n4,,6.5\r\n", "line 5, column 2 (`b`): the cell is empty"),
        ("a,b,y\n1,2,3\n4,5\n", "line 3, column 3 (`y`): the cell is empty"),
        ("a,b,y\n1,NaN,3.5\n", "line 2, column 2 (`b`): `NaN` is a missing"),
        ("a,b,y\n1,1e39,3.5\n", "`1e39` is not a finite number"),
        ("a,y\n1,0\n2,1\n3,0\n4,one\n", "line 5, column 2 (`y`): `one` is not a finite number"),
        ("id,a,y\nx1,1,2.5\n", "--ignore"),
        ("a,a,y\n1,2,3.5\n", "more than one column `a`"),
        ("a,,y\n1,2,3.5\n", "the column has no name"),
        ("1.5,2.5,cat\n3.5,4.5,dog\n", "add a header row"),
        ("a,y\n1,5,2,5\n3,5,4,5\n", "line 2 has 4 cells, but the header on line 1 has 2"),
        ("a;y\n1,250;2\n3;4\n", "could mark decimals or thousands"),
        ("a;y\n950;1\n1.500;3\n", "could mark decimals or thousands"),
        ("a,y\n1,b\n2,\"c\n3,b\n", "line 3, and never closes"),
        ("a;y\n1,5;2.5\n", "with a decimal point"),
        ("a,y\n1,cat\n2,Cat\n", "differ only in letter case"),
        ("a,y\n1,caf\u{e9}\n2,cafe\u{301}.\n", "Unicode form or a final stop"),
        ("a,y\n1,cat\n2,cat\n", "fewer than 2 classes"),
        ("a,y\n", "no rows"),
        ("\n\n", "no table"),
    ] {
        assert_error(read(text), words);
    }
    assert_error(read(b"a,gr\xf6\xdfe\n1,2\n"), "not UTF-8");
    let told = open("a;y\n1,250;2,500\n", Some(Decimal::Comma)).unwrap();
    assert_eq!(
        told.dataset(&told.columns(&TableOptions::default()).unwrap(), true).unwrap().targets(),
        &Targets::Values(vec![2.5])
    );
}

#[test]
fn the_options_choose_the_target_and_the_task() {
    let text = "id,y,a\nx,10,1\ny,9.0,2\nz,10.0,3\n";
    let options = |task| TableOptions { target: Some("Y".into()), task, ignore: vec!["id".into()] };
    let classes = read_with(text, &options(None)).unwrap();
    assert_eq!(
        (classes.targets(), classes.columns().unwrap().classes.clone()),
        (&Targets::Labels(vec![1, 0, 1]), Some(vec!["9".into(), "10".into()]))
    );
    assert_eq!(
        read_with(text, &options(Some(Task::Regress))).unwrap().targets(),
        &Targets::Values(vec![10.0, 9.0, 10.0])
    );
}

#[test]
fn no_mutation_of_a_table_panics_or_gives_a_value_that_is_not_finite() {
    let (mut random, mut read_whole) = (Xoshiro256PlusPlus::seed_from_u64(0), 0);
    let alphabet: Vec<_> = ",;\t\"\r\n .-e9é\u{feff}".chars().collect();
    for _ in 0..3000 {
        let mut text: Vec<_> = CLEAN.chars().collect();
        for _ in 0..random.random_range(1..5) {
            let at = random.random_range(0..text.len());
            text.splice(
                at..at + random.random_range(0..2),
                [alphabet[random.random_range(0..alphabet.len())]],
            );
        }
        if let Ok(data) = read(String::from_iter(text)) {
            assert!(
                matches!(data.features(), Features::F32(values) if values.iter().all(|own| own.is_finite()))
            );
            read_whole += 1;
        }
    }
    assert!(read_whole > 100);
}

#[test]
fn codes_keep_their_spelling_and_a_constant_column_has_no_effect() {
    let classify = TableOptions { task: Some(Task::Classify), ..TableOptions::default() };
    let data =
        read_with("a,k,y\n1,0.1,1.10\n3,0.1,007\n1,0.1,1.1\n3,0.1,1.1\n", &classify).unwrap();
    assert_eq!(data.columns().unwrap().classes.as_ref().unwrap(), &["1.1", "1.10", "007"]);
    assert_eq!(data.preprocessing().scale, [1.0, 0.0]);
}
