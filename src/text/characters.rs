//! A vocabulary of single characters, for a model that is trained from scratch.

use super::tokens::Part;

pub struct Characters {
    /// The characters in sorted order. A character's id is its index here.
    pub all: Vec<char>,
    /// The id of each character, indexed by its code point.
    ids: Vec<u32>,
}

impl Characters {
    pub fn of<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        let mut ids = Vec::new();
        for c in texts.into_iter().flat_map(str::chars) {
            if c as usize >= ids.len() {
                ids.resize(c as usize + 1, 0);
            }
            ids[c as usize] = 1;
        }
        let seen = (0..ids.len() as u32).filter(|&code| ids[code as usize] == 1);
        let all: Vec<char> = seen.filter_map(char::from_u32).collect();
        (0..).zip(&all).for_each(|(id, &c)| ids[c as usize] = id);
        Self { all, ids }
    }

    pub fn encode(&self, text: &str) -> Vec<u32> {
        text.chars().map(|c| self.ids[c as usize]).collect()
    }

    /// Overwrites the text with its ids, each in as few bytes as possible, so that a large file is
    /// never held twice.
    pub fn encode_in_place(&self, text: String) -> Part {
        const PIECE: usize = 1 << 16;
        let width: usize = match self.all.len() {
            ..=0x100 => 1,
            0x101..=0x10000 => 2,
            _ => 4,
        };
        // The text first moves back by the number of bytes that the ids add, so that writing ids
        // never overtakes reading characters.
        let growth: usize = text.chars().map(|c| width.saturating_sub(c.len_utf8())).sum();
        let len = text.len();
        let mut bytes = text.into_bytes();
        bytes.reserve_exact(growth);
        bytes.resize(len + growth, 0);
        bytes.copy_within(..len, growth);
        let mut read = growth;
        let mut written = 0;
        while let Some(piece) = bytes[read..bytes.len().min(read + PIECE)].utf8_chunks().next() {
            read += piece.valid().len();
            for id in self.encode(piece.valid()) {
                for byte in &id.to_le_bytes()[..width] {
                    bytes[written] = *byte;
                    written += 1;
                }
            }
        }
        bytes.truncate(written);
        bytes.shrink_to_fit();
        Part::Narrow { bytes, width }
    }
}

#[cfg(test)]
mod tests {
    use super::super::width::ids_in;
    use super::*;

    #[test]
    fn ids_written_over_a_text_are_its_ids_at_every_width() {
        for (count, want) in [(200, 1), (300, 2), (70_000, 4)] {
            let rare = (0x20000..0x20000 + count).filter_map(char::from_u32);
            let text = "aé€".repeat(30_000) + &String::from_iter(rare) + &"ab".repeat(40_000);
            let characters = Characters::of([text.as_str()]);
            let Part::Narrow { bytes, width } = characters.encode_in_place(text.clone()) else {
                panic!("text is narrow");
            };
            assert!(width == want && ids_in(&bytes, width).eq(characters.encode(&text)));
        }
    }
}
