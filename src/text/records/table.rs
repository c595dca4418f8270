//! Reading records from CSV and TSV, as programs and spreadsheets write them.

use anyhow::{Result, bail, ensure};
use csv::{ReaderBuilder, StringRecord};

use super::{Place, Record, Row, Shapes};
use crate::text::OnEvent;

const MAX_COLUMNS: usize = 4096;
/// The header may follow this many rows that hold only a title or a comment.
const MAX_TITLES: usize = 8;
/// The separator of a table with one column. No text has this byte.
const NO_SEPARATOR: u8 = 0;

/// Whether the text looks like CSV: its first line names columns, and the next has as many.
pub fn is_at_start_of(text: &str) -> bool {
    let mut lines = text.lines().map(|line| line.split([',', ';', '\t']));
    let (Some(header), Some(row)) = (lines.next(), lines.next()) else { return false };
    let names: Vec<_> = header.take(1000).map(|name| name.trim_matches('"')).collect();
    // Prose has a space after its commas.
    let is_name = |name: &&str| {
        name.starts_with(char::is_alphabetic)
            && name.len() < 40
            && name.chars().all(|c| c.is_alphanumeric() || "_-. ".contains(c))
    };
    names == ["text"]
        || names.len() > 1 && names.iter().all(is_name) && row.take(1000).count() >= names.len()
}

/// One row of a file.
struct Line<'a> {
    /// The line of the file on which the row begins.
    number: usize,
    /// The row as it is written.
    source: &'a str,
    cells: StringRecord,
}

/// What is wrong with the quotes of a row.
#[derive(PartialEq)]
enum Quotes {
    NotClosed,
    TextAfter,
}

impl Line<'_> {
    fn filled(&self) -> impl Iterator<Item = &str> {
        self.cells.iter().filter(|cell| !cell.trim().is_empty())
    }

    /// The `csv` crate makes the best of bad quotes, and so may join many rows into one cell. This
    /// finds such a cell, as one that is not written as it would be quoted.
    fn fault(&self) -> Option<Quotes> {
        let mut rest = self.source;
        for cell in &self.cells {
            let mut len = cell.len();
            if let Some(quoted) = rest.strip_prefix('"') {
                let inside = cell.replace('"', "\"\"");
                match quoted.strip_prefix(&inside) {
                    Some(after) if after.starts_with('"') => len = inside.len() + 2,
                    Some("") => return Some(Quotes::NotClosed),
                    _ => return Some(Quotes::TextAfter),
                }
            }
            rest = rest.get(len + 1..).unwrap_or_default();
        }
        None
    }
}

/// A text, and the way in which it is split into cells.
#[derive(Clone, Copy)]
struct Table<'a> {
    text: &'a str,
    /// The line of the file on which `text` begins.
    first_line: usize,
    separator: u8,
    has_quotes: bool,
}

impl<'a> Table<'a> {
    /// Returns the rows that are not blank.
    fn lines(self) -> impl Iterator<Item = Line<'a>> {
        let mut reader = ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(self.separator)
            .quoting(self.has_quotes)
            .from_reader(self.text.as_bytes());
        let mut start = 0;
        let mut line = self.first_line;
        let next = move || {
            let mut cells = StringRecord::new();
            // Rows of any length, in valid UTF-8 and in memory, leave the crate nothing to fail on.
            reader.read_record(&mut cells).ok().filter(|&has_row| has_row)?;
            let end = reader.position().byte() as usize;
            let with_blanks = &self.text[std::mem::replace(&mut start, end)..end];
            let source = with_blanks.trim_start_matches(['\n', '\r', '\u{feff}']);
            let number =
                line + with_blanks[..with_blanks.len() - source.len()].matches('\n').count();
            line = number + source.matches('\n').count();
            Some(Line { number, source, cells })
        };
        std::iter::from_fn(next).filter(|line| line.filled().next().is_some())
    }

    /// Finds the header, and returns its index among the rows, with a score for this way of
    /// splitting the text: how many columns have known names, and how many there are.
    fn header(self, shapes: Shapes) -> (usize, [usize; 2]) {
        let known = |line: &Line| line.filled().filter(|x| shapes.columns.may_use(x)).count();
        let mut first = (0, [0, 0]);
        for (index, line) in self.lines().take(MAX_TITLES + 1).enumerate() {
            let score = [known(&line), line.cells.len()];
            let is_title = line.filled().nth(1).is_none();
            if score[0] > 0 && (index == 0 || !is_title) {
                return (index, score);
            }
            if index == 0 {
                first = (0, score);
            }
            if !is_title {
                break;
            }
        }
        first
    }
}

/// Reads the rows under the header. `is_tsv` says that the file's name promises tabs.
pub fn read(
    name: &str,
    text: &str,
    is_tsv: bool,
    shapes: Shapes,
    on_event: OnEvent,
) -> Result<Vec<Record>> {
    let mut table = Table { text, first_line: 1, separator: b',', has_quotes: true };
    // The last of equally good separators wins, so a lone column is never split.
    let mut separators = vec![b'|', b'\t', b';', b',', NO_SEPARATOR];
    let (first, rest) = text.split_once('\n').unwrap_or((text, ""));
    if let [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', separator] =
        *first.trim_matches(['"', '\r']).as_bytes()
    {
        table = Table { text: rest, first_line: 2, ..table };
        separators = vec![separator];
    }
    let start =
        Table { text: &table.text[..crate::text::plain::boundary(table.text, 1 << 20)], ..table };
    let score = |&separator: &u8| Table { separator, ..start }.header(shapes).1;
    table.separator = separators.into_iter().max_by_key(score).unwrap_or(b',');
    let (titles, _) = Table { separator: table.separator, ..start }.header(shapes);
    // Many programs write TSV without quoting, so a quote there may be part of the text.
    if is_tsv || table.separator == b'\t' {
        table.has_quotes = table.lines().find_map(|line| line.fault()) != Some(Quotes::TextAfter);
    }

    let mut lines = table.lines().skip(titles);
    let Some(header) = lines.next() else { return Ok(Vec::new()) };
    if titles > 0 {
        report!(on_event, Notice, "Reading {name} from its header on line {}", header.number);
    }
    let names = Vec::from_iter(header.cells.iter().map(|name| name.trim().to_owned()));
    ensure!(names.len() <= MAX_COLUMNS, "its header is past the limit of {MAX_COLUMNS} columns");
    let used = Vec::from_iter((0..names.len()).filter(|&at| shapes.columns.may_use(&names[at])));
    for &at in &used {
        let name = &names[at];
        ensure!(!names[..at].contains(name), "line {} names {name:?} twice", header.number);
    }
    let width = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    // A header that was typed with a space after each separator says that the rows are too.
    let is_spaced = header.source.contains(&format!("{} ", char::from(table.separator)))
        && header.filled().skip(1).all(|name| name.starts_with(' '));
    let mut records = Vec::new();
    for line in lines {
        let place = Place::Line(line.number);
        match line.fault().filter(|_| table.has_quotes) {
            Some(Quotes::NotClosed) => bail!("{place} opens a quote that is never closed"),
            Some(Quotes::TextAfter) => bail!(
                "{place} has text after the quote that ends a cell; close each quote, and double those inside a cell"
            ),
            None => {}
        }
        // Files that were concatenated repeat their header.
        if line.source.trim_end() == header.source.trim_end() && width > 1 {
            continue;
        }
        let mut cells = Vec::from_iter(&line.cells);
        for cell in cells.iter_mut().skip(1).filter(|_| is_spaced) {
            ensure!(
                !cell.starts_with(" \""),
                "{place} has a space before a cell's quote, which makes the quote part of the text; remove the spaces after the separators"
            );
            *cell = cell.strip_prefix(' ').unwrap_or(cell);
        }
        let count = cells.len();
        let has_extra = line.cells.iter().skip(width).any(|cell| !cell.trim().is_empty());
        ensure!(
            !has_extra,
            "{place} has a cell past the header's {width}; put quotes around a cell that contains {:?}",
            char::from(table.separator)
        );
        let lacking = used.iter().find(|&&at| at >= count).map(|&at| &names[at]);
        if let Some(name) = lacking {
            bail!("{place} ends before its {name:?}, with {count} of {width} cells");
        }
        let cells = names.iter().zip(cells).filter(|(name, _)| !name.is_empty());
        let row: Row = cells.map(|(name, cell)| (name.clone(), cell.into())).collect();
        records.push(shapes.read(place, &row, true)?);
    }
    ensure!(!records.is_empty(), "it has no row under its header on line {}", header.number);
    shapes.check_named(&names)?;
    Ok(records)
}
