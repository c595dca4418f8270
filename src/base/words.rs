//! Wording that messages share.

/// Writes a count with its noun, as in "1 step" and "2 steps".
pub(crate) fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
