//! Finding the table in a CSV file: its separator, its header and its rows.

use csv::{ReaderBuilder, StringRecord};

/// In the order in which they win a tie. Decimal commas split the rows of the others evenly too.
const SEPARATORS: [u8; 4] = *b"\t;,|";

/// The records from which the layout is judged.
const SAMPLE: usize = 200;

/// A record, and the line on which it starts.
pub(super) struct Row {
    pub line: u64,
    record: StringRecord,
    /// Without the blank cells at its end.
    pub width: usize,
}

impl Row {
    /// The line after a row of one cell.
    fn next_line(&self) -> u64 {
        self.line + 1 + self.cell(0).matches('\n').count() as u64
    }

    /// A cell without the space around it. One past the row's end is empty.
    pub(super) fn cell(&self, column: usize) -> &str {
        self.record.get(column).unwrap_or_default().trim()
    }

    pub(super) fn cells(&self) -> impl Iterator<Item = &str> {
        self.record.iter().take(self.width).map(str::trim)
    }

    pub(super) fn is_blank(&self) -> bool {
        self.width == 0
    }

    /// The header of a table that has none.
    fn numbered(width: usize) -> Self {
        let record = (1..=width).map(|number| format!("column {number}")).collect();
        Self { line: 0, record, width }
    }

    fn filled(&self) -> usize {
        self.cells().filter(|cell| !cell.is_empty()).count()
    }

    fn numbers(&self) -> Vec<f64> {
        self.cells().filter_map(|cell| cell.replace(',', ".").parse().ok()).collect()
    }
}

fn rows(text: &str, separator: u8) -> impl Iterator<Item = Row> {
    records(text, separator).filter(|row| !row.is_blank())
}

/// An empty line is no record, but one of separators alone is.
fn records(text: &str, separator: u8) -> impl Iterator<Item = Row> {
    let reader = ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(separator)
        .from_reader(text.as_bytes());
    let mut line = 1;
    let mut counted = 0;
    // Text in memory, read flexibly, has no errors.
    reader.into_records().flatten().filter_map(move |record| {
        // A record's position lies before any empty lines, and the reader counts no lone CR.
        let start = record.position()?.byte() as usize;
        let start = text.len() - text[start..].trim_start_matches(['\r', '\n']).len();
        let before = &text[counted..start];
        let lone = before.split('\r').skip(1).filter(|rest| !rest.starts_with('\n'));
        line += (before.bytes().filter(|&byte| byte == b'\n').count() + lone.count()) as u64;
        counted = start;
        let width =
            record.len() - record.iter().rev().take_while(|cell| cell.trim().is_empty()).count();
        Some(Row { line, record, width })
    })
}

pub(super) struct Layout {
    pub separator: u8,
    pub header: Row,
}

impl Layout {
    pub(super) fn find(text: &str, has_header: bool) -> Result<Self, String> {
        // The commonest width of a row, and how common it is.
        let judge = |separator: u8| {
            let widths: Vec<_> = rows(text, separator).take(SAMPLE).map(|row| row.width).collect();
            let counted = widths
                .iter()
                .map(|&width| (widths.iter().filter(|&&other| other == width).count(), width));
            let (count, width) = counted.max().unwrap_or_default();
            let headed = rows(text, separator)
                .take(SAMPLE)
                .any(|row| row.width > 1 && row.numbers().len() < row.filled());
            // A lone column with decimal commas has a name that they do not split.
            let named_alone = rows(text, separator)
                .next()
                .is_some_and(|row| row.width == 1 && row.numbers().is_empty());
            (separator, width, if width > 1 && (headed || !named_alone) { count } else { 0 })
        };
        let judged = SEPARATORS.map(judge);
        let (separator, width, _) = judged
            .into_iter()
            .fold(judged[0], |best, next| if next.2 > best.2 { next } else { best });
        // The reader would let an open quote take in the rest of the file, and so this last line.
        if text.contains('"')
            && let Some(last) = rows(&format!("{text}\nend"), separator)
                .last()
                .filter(|last| last.record.as_slice() != "end")
        {
            return Err(format!(
                "a quote opens in the row on line {}, and never closes",
                last.line
            ));
        }
        if !has_header {
            let widest = rows(text, separator).take(SAMPLE).map(|row| row.width).max();
            let header = Row::numbered(widest.ok_or("the file holds no table")?);
            return Ok(Self { separator, header });
        }
        let mut titles = Vec::new();
        let is_title = |row: &Row| {
            row.width < width
                || row.filled() < width.min(2)
                || width == 1 && row.cell(0).starts_with('#')
        };
        let header = rows(text, separator).find_map(|row| {
            if is_title(&row) {
                titles.push(row);
                None
            } else {
                Some(row)
            }
        });
        let header = header.ok_or("the file holds no table")?;
        let numbers = header.numbers();
        // Unnamed columns are often saved as 0, 1, 2 and so on.
        let counts = numbers.len() > 1
            && [0.0, 1.0].contains(&numbers[0])
            && numbers.windows(2).all(|pair| pair[1] == pair[0] + 1.0);
        let recurs = |row: Row| {
            let mut pairs = row.cells().zip(header.cells());
            row.record != header.record
                && pairs.any(|(cell, name)| cell == name && name.contains(char::is_alphabetic))
        };
        let is_data = numbers.len() >= header.filled().saturating_sub(1).max(1)
            || !numbers.is_empty() && rows(text, separator).take(SAMPLE).any(recurs);
        if !is_data || counts {
            return Ok(Self { separator, header });
        }
        Err(match titles.last().filter(|title| title.filled() > 1) {
            Some(title) => too_wide(&header, title),
            None => format!(
                "line {} holds numbers where the columns' names should be; add a header row whose names have letters, or give --no-header",
                header.line
            ),
        })
    }

    /// The records below the header. With one column, an empty line among them is a blank one.
    pub(super) fn records<'a>(&'a self, text: &'a str) -> impl Iterator<Item = Row> {
        let mut next_line = (self.header.width == 1).then(|| self.header.next_line());
        let below = records(text, self.separator).skip_while(|row| row.line <= self.header.line);
        below.flat_map(move |row| {
            let first_empty = next_line.unwrap_or(row.line);
            if self.header.width == 1 {
                next_line = Some(row.next_line());
            }
            let blank = |line| Row { line, record: StringRecord::new(), width: 0 };
            (first_empty..row.line).map(blank).chain([row])
        })
    }
}

pub(super) fn too_wide(row: &Row, header: &Row) -> String {
    format!(
        "line {} has {} cells, but the header on line {} has {}; name every column, and put quotes around a cell that holds the separator",
        row.line, row.width, header.line, header.width
    )
}
