//! How the lab writes numbers and names in its warnings, tables and reports.

use std::collections::HashSet;
use std::fmt::Display;
use std::io::Write;

use crate::disk;

/// Writes a line to stderr, which may be closed. Only rank 0 writes, and a dry run never does.
pub fn say(line: impl Display) {
    if disk::is_writable() {
        _ = writeln!(std::io::stderr(), "{line}");
    }
}

/// Replaces control characters, so that a name cannot drive a terminal or break a table's line. It
/// also replaces the two other characters that an SVG file may not hold.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}

/// Makes a text printable, and drops its middle if it has over `most` characters.
pub fn elided(text: &str, most: usize) -> String {
    let all: Vec<char> = printable(text).chars().collect();
    if all.len() <= most {
        return all.into_iter().collect();
    }
    let head = most / 2;
    all[..head].iter().chain(&['…']).chain(&all[all.len() + head + 1 - most..]).collect()
}

/// Turns a label into a file name that is valid on any system and is not yet `taken`.
pub fn file_name(label: &str, taken: &mut HashSet<String>) -> String {
    let safe = |c: char| if c.is_ascii_alphanumeric() || "=,+-.".contains(c) { c } else { '_' };
    let stem: String = label.chars().map(safe).take(120).collect();
    let stem = stem.trim_end_matches('.');
    let mut names = (1..).map(|n| if n == 1 { stem.to_owned() } else { format!("{stem}~{n}") });
    names.find(|name| taken.insert(name.to_lowercase())).unwrap_or_default()
}

/// Writes `x` with at most `digits` significant digits. Only a very large or very small number gets
/// an exponent.
pub fn significant(x: f64, digits: usize) -> String {
    let short: f64 = format!("{x:.*e}", digits - 1).parse().unwrap_or(x);
    match short.abs() {
        // Adding 0 turns −0 into 0.
        0.0 | 1e-3..1e6 => (short + 0.0).to_string(),
        _ => format!("{short:e}"),
    }
}

/// Writes a loss or another metric with four decimal places, so that a column lines up, unless that
/// would hide the value or bury it in digits.
pub fn figure(x: f64) -> String {
    match x.abs() {
        1e-3..1e2 => format!("{x:.4}"),
        1e2..1e6 => format!("{x:.1}"),
        _ => significant(x, 3),
    }
}

/// Writes a share as a percentage, or as a multiple such as `188×` if it is above 100%.
pub fn percent(share: f64) -> String {
    let x = 100.0 * share;
    match x.abs() {
        0.0 => "0%".into(),
        ..0.1 => "<0.1%".into(),
        ..10.0 => format!("{x:.1}%"),
        ..100.5 => format!("{x:.0}%"),
        _ => significant(share, 3) + "×",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_very_large_and_very_small_numbers_get_an_exponent() {
        let written = [3.0, 0.5, 65504.0, -0.0, 3.4e38, 6e-8].map(|x| significant(x, 5));
        assert_eq!(written, ["3", "0.5", "65504", "0", "3.4e38", "6e-8"]);
        assert_eq!([0.0, 2.5, 1234.56, 1.234e-7].map(figure), ["0", "2.5000", "1234.6", "1.23e-7"]);
    }

    #[test]
    fn a_share_above_the_whole_is_a_multiple() {
        let written = [0.0, 1e-5, 0.042, 1.0, 1.5, 187.87].map(percent);
        assert_eq!(written, ["0%", "<0.1%", "4.2%", "100%", "1.5×", "188×"]);
    }
}
