//! Wording that messages share.

/// Writes a count with its noun, as in "1 step" and "2 steps".
pub(crate) fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Lists the first few of `names` and counts the rest, as in "a, b, c and 9 more".
pub(crate) fn first_few(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 3;
    let shown = if names.len() > SHOWN + 1 { &names[..SHOWN] } else { names };
    let list = Vec::from_iter(shown.iter().map(|name| printable(name.as_ref()))).join(", ");
    match names.len() - shown.len() {
        _ if names.is_empty() => "none".into(),
        0 => list,
        rest => format!("{list} and {rest} more"),
    }
}

/// Makes a name from a file fit for a message: it is cut to 100 characters, and control characters
/// are escaped.
pub(crate) fn printable(name: &str) -> String {
    const LONGEST: usize = 100;
    let mut shown = String::new();
    for c in name.chars().take(LONGEST) {
        if c.is_control() { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown.extend(name.chars().nth(LONGEST).map(|_| '…'));
    shown
}
