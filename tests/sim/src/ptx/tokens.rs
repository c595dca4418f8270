//! Splits PTX into words and punctuation.

use super::Literal;
use crate::{Error, Result, Status};

/// A position in the source.
#[derive(Clone, Copy)]
pub struct Tokens<'a> {
    source: &'a str,
    pub offset: usize,
    pub line: usize,
}

impl<'a> Tokens<'a> {
    pub fn at(source: &'a str, offset: usize, line: usize) -> Self {
        let mut tokens = Tokens { source, offset, line };
        tokens.skip_blanks();
        tokens
    }

    fn advance(&mut self, bytes: usize) {
        let skipped = &self.source.as_bytes()[self.offset..][..bytes];
        self.line += skipped.iter().filter(|&&byte| byte == b'\n').count();
        self.offset += bytes;
    }

    fn skip_blanks(&mut self) {
        loop {
            let rest = &self.source[self.offset..];
            let past = |end: &str| rest.find(end).map_or(rest.len(), |at| at + end.len());
            match rest.as_bytes() {
                [b'/', b'/', ..] => self.advance(past("\n")),
                [b'/', b'*', ..] => self.advance(past("*/")),
                [byte, ..] if byte.is_ascii_whitespace() => self.advance(1),
                _ => return,
            }
        }
    }

    /// The next token, which is empty at the end. A word includes its dots, as in `ld.global.f32`.
    pub fn peek(&self) -> &'a str {
        let rest = &self.source[self.offset..];
        let mut end = 0;
        loop {
            match rest.as_bytes()[end..] {
                [b':', b':', ..] => end += 2,
                [b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' | b'_' | b'$' | b'%' | b'.', ..] => {
                    end += 1
                }
                _ if end > 0 => return &rest[..end],
                [b'"', ..] => return rest[1..].find('"').map_or(rest, |at| &rest[..at + 2]),
                _ => return &rest[..rest.chars().next().map_or(0, char::len_utf8)],
            }
        }
    }

    pub fn take(&mut self) -> Result<&'a str> {
        let token = self.peek();
        if token.is_empty() {
            return Err(self.error("the PTX ends early"));
        }
        self.offset += token.len();
        self.skip_blanks();
        Ok(token)
    }

    pub fn eat(&mut self, token: &str) -> bool {
        self.peek() == token && self.take().is_ok()
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.unexpected()) }
    }

    /// Parses items between commas, and the token that closes them.
    pub fn list<T>(
        &mut self,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub fn skip_line(&mut self) {
        let rest = &self.source[self.offset..];
        self.advance(rest.find('\n').unwrap_or(rest.len()));
        self.skip_blanks();
    }

    /// Skips past the next `;`, or the next braces and all they hold.
    pub fn skip_item(&mut self) -> Result<()> {
        let mut depth = 0;
        loop {
            // Byte by byte: this passes over every kernel of a module when it is loaded.
            let rest = &self.source.as_bytes()[self.offset..];
            let plain =
                rest.iter().position(|byte| matches!(byte, b'{' | b'}' | b';' | b'/' | b'"'));
            self.advance(plain.unwrap_or(rest.len()));
            self.skip_blanks();
            match self.take()? {
                "{" => depth += 1,
                "}" if depth > 1 => depth -= 1,
                "}" => return Ok(()),
                ";" if depth == 0 => return Ok(()),
                _ => {}
            }
        }
    }

    pub fn literal(&mut self) -> Result<Literal> {
        let negative = self.eat("-");
        let word = self.peek();
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let integer = |n: u64| Literal::Integer(n as i64);
        let literal = match word.trim_end_matches('U').split_at_checked(2) {
            Some(("0f" | "0F", digits)) => hex(digits).map(|bits| Literal::F32(bits as u32)),
            Some(("0d" | "0D", digits)) => hex(digits).map(f64::from_bits).map(Literal::F64),
            Some(("0x" | "0X", digits)) => hex(digits).map(integer),
            _ if word.contains('.') => word.parse().ok().map(Literal::F64),
            _ => {
                let radix = if word.starts_with('0') { 8 } else { 10 };
                u64::from_str_radix(word.trim_end_matches('U'), radix).ok().map(integer)
            }
        };
        let literal = literal.ok_or_else(|| self.unexpected())?;
        self.take()?;
        Ok(match literal {
            _ if !negative => literal,
            Literal::Integer(n) => Literal::Integer(n.wrapping_neg()),
            Literal::F32(bits) => Literal::F32(bits ^ 1 << 31),
            Literal::F64(x) => Literal::F64(-x),
        })
    }

    pub fn integer<T: TryFrom<i64>>(&mut self) -> Result<T> {
        let before = *self;
        match self.literal()? {
            Literal::Integer(n) => n.try_into().map_err(|_| before.unexpected()),
            _ => Err(before.unexpected()),
        }
    }

    pub fn unexpected(&self) -> Error {
        self.error(&format!("unexpected `{}`", self.peek()))
    }

    pub fn error(&self, problem: &str) -> Error {
        Status::InvalidPtx.because(format!("PTX line {}: {problem}", self.line))
    }
}
