//! CSV files as people save them.

mod common;

use common::assert_error;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use sparse_vd::data::{Decimal, Features, Table, TableOptions, Targets, Task};
use sparse_vd::nn::Columns;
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
        let data = read(&text).unwrap_or_else(|error| panic!("{text}: {error}"));
        assert_eq!(
            (data.features(), data.targets()),
            (clean.features(), clean.targets()),
            "{text}"
        );
        let columns = Columns { decimal_commas: false, ..data.columns().unwrap().clone() };
        assert_eq!(Some(&columns), clean.columns(), "{text}");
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
        (
            "a,b,y\r\n\r\n1,2,3\r\n\r\n4,x,6.5\r\n",
            "line 5, column 2 (`b`): `x` is not a finite number",
        ),
        ("a,b,y\n1,2,3\n4,-inf,3.5\n", "line 3, column 2 (`b`): `-inf` is not a finite number"),
        (
            "a,y\n?,1.5\nlow,1\nlow,2\nlow,3\n1.5,4\n2.5,5\n",
            "`low` is not a finite number; correct it, leave the column out with --ignore, or take it for categories with --categories",
        ),
        ("a,y\n2024-01-31,1.5\n2024-01-31,2\n", "line 2, column 1 (`a`): `2024-01-31` is a date"),
        ("a,y\n31 Jan 2024,1.5\n", "is a date"),
        ("a,y\n1,12:30\n2,13:45\n", "is a date or a time"),
        ("a,y\n1 kg,1.5\n2 kg,1\n3 kg,1\n4 kg,1\n5 kg,1\n", "is a number with a unit"),
        (
            "a,y\n1,$5\n2,\u{20ac}6\n",
            "line 3, column 2 (`y`): `\u{20ac}6` has another unit than `$5` on line 2",
        ),
        ("a,y\n1,12.5%\n2,0.5\n", "has another unit"),
        ("a,y\n1,\n2,NA\n", "no rows with a value of `y`"),
        ("1.5,red,cat\n3.5,red,dog\n", "--no-header"),
        ("a,b,y\n1,1e39,3.5\n", "`1e39` is not a finite number"),
        ("a,y\n1,0\n2,1\n3,0\n4,one\n", "line 5, column 2 (`y`): `one` is not a finite number"),
        (
            &format!("name,y\n{}", String::from_iter((0..30).map(|row| format!("x{row},{row}\n")))),
            "like a name or an identifier",
        ),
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
    let options = |task| TableOptions {
        target: Some("Y".into()),
        task,
        ignore: vec!["id".into()],
        ..<_>::default()
    };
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
fn no_mutation_of_a_table_panics_or_gives_an_infinite_value() {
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
                matches!(data.features(), Features::F32(values) if values.iter().all(|value| !value.is_infinite()))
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

fn values(data: &Dataset) -> String {
    let Features::F32(values) = data.features() else { unreachable!() };
    format!("{values:?}")
}

#[test]
fn booleans_categories_and_amounts_are_features_and_a_missing_one_is_nan() {
    let text =
        "ok,colour,share,y\nTRUE,red,12.5%,1.5\nfalse,Blue,,2\nNA,RED ,3 %,3\nTrue,green,1%,\n";
    let data = read(text).unwrap();
    assert_eq!(values(&data), "[1.0, 0.0, 1.0, 12.5, 0.0, 1.0, 0.0, NaN, NaN, 0.0, 1.0, 3.0]");
    assert_eq!(data.preprocessing().offset, [0.5, 1.0 / 3.0, 2.0 / 3.0, 7.75]);
    let later = |text| open(text, None).unwrap().dataset(data.columns().unwrap(), false);
    assert_eq!(values(&later("share,colour,ok\n2%,pink,no").unwrap()), "[0.0, NaN, NaN, 2.0]");
    assert_error(later("share,colour,ok\n0.02,red,no"), "another unit");
    assert_error(later("share,colour,ok\n2%,red,maybe"), "neither true nor false");
}

#[test]
fn an_index_is_left_out_and_the_options_overrule_each_guess() {
    let text = "PassengerId,zip,day,y\n7,10,2024-01-01,0.5\n8,20,2024-01-02,1\n9,10,2024-01-01,2\n";
    let mut options =
        TableOptions { categories: vec!["zip".into(), "day".into()], ..<_>::default() };
    assert_eq!(read_with(text, &options).unwrap().inputs(), 4);
    options.numbers = vec!["passengerid".into()];
    assert_eq!(read_with(text, &options).unwrap().inputs(), 5);
    assert_eq!(read("group_id,y\n1,0.5\n1,1\n2,3\n").unwrap().inputs(), 1);
}

#[test]
fn blank_records_keep_their_places() {
    let columns = read("a,y\n1,0.5\n2,1.5\n3,4").unwrap().columns().unwrap().clone();
    let blanks = |text| open(text, None).unwrap().examples(&columns, false).unwrap().blank_records;
    assert_eq!(blanks("a,b\n,\n1,2\n\n,\n3,4\n"), [0, 1]);
    assert_eq!(blanks("a\n1\n\n\"\"\n3\n\n"), [1, 1]);
}
