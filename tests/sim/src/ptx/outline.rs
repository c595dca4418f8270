//! The top level of a module: its variables and the signatures of its kernels.

use super::tokens::Tokens;
use super::{Space, Type};
use crate::Result;

pub struct Outline {
    pub variables: Vec<Variable>,
    pub entries: Vec<Entry>,
}

pub struct Variable {
    pub name: String,
    pub space: Space,
    pub align: usize,
    /// In bytes. Zero for an array without a length: dynamic shared memory.
    pub size: usize,
    /// The leading bytes, where an initializer gives any.
    pub initial: Vec<u8>,
}

pub struct Entry {
    pub name: String,
    pub parameters: Vec<Variable>,
    /// From `__launch_bounds__`.
    pub max_threads: Option<u32>,
    pub min_blocks: u32,
    /// The offset and line where the body opens.
    pub(super) body: (usize, usize),
}

impl Outline {
    pub fn parse(source: &str) -> Result<Outline> {
        let tokens = &mut Tokens::at(source, 0, 1);
        let mut outline = Outline { variables: Vec::new(), entries: Vec::new() };
        loop {
            match tokens.peek() {
                "" => return Ok(outline),
                ".version" | ".target" | ".address_size" | ".file" => tokens.skip_line(),
                ".visible" | ".extern" | ".weak" => _ = tokens.take()?,
                // A kernel that calls a function fails at the call.
                ".func" | ".section" | ".pragma" => tokens.skip_item()?,
                ".entry" => outline.entries.push(Entry::parse(tokens)?),
                _ => {
                    outline.variables.push(Variable::parse(tokens)?);
                    tokens.expect(";")?;
                }
            }
        }
    }
}

impl Entry {
    fn parse(tokens: &mut Tokens) -> Result<Entry> {
        tokens.expect(".entry")?;
        let name = tokens.take()?.to_string();
        tokens.expect("(")?;
        let parameters = tokens.list(")", Variable::parse)?;
        let (mut max_threads, mut min_blocks) = (None, 1);
        while tokens.peek() != "{" {
            if tokens.eat(".maxntid") {
                let mut threads: u32 = tokens.integer()?;
                while tokens.eat(",") {
                    threads = threads.saturating_mul(tokens.integer()?);
                }
                max_threads = Some(threads);
            } else if tokens.eat(".minnctapersm") {
                min_blocks = tokens.integer()?;
            } else if tokens.eat(".maxnreg") {
                tokens.integer::<u32>()?;
            } else {
                return Err(tokens.unexpected());
            }
        }
        let body = (tokens.offset, tokens.line);
        tokens.skip_item()?;
        Ok(Entry { name, parameters, max_threads, min_blocks, body })
    }
}

impl Variable {
    pub(super) fn parse(tokens: &mut Tokens) -> Result<Variable> {
        let space = tokens.peek().strip_prefix('.').and_then(Space::named);
        let space = space.ok_or_else(|| tokens.unexpected())?;
        tokens.take()?;
        let mut align = if tokens.eat(".align") { tokens.integer()? } else { 1 };
        let ty = tokens.peek().strip_prefix('.').and_then(Type::named);
        let element = ty.ok_or_else(|| tokens.unexpected())?.bits().div_ceil(8) as usize;
        tokens.take()?;
        align = align.max(element);
        // What a pointer parameter points to is only a hint to ptxas.
        while tokens.peek().starts_with('.') {
            if tokens.take()?.ends_with(".align") {
                tokens.integer::<usize>()?;
            }
        }
        let name = tokens.take()?.to_string();
        let mut size = element;
        while tokens.eat("[") {
            size *= tokens.list("]", Tokens::integer::<usize>)?.first().unwrap_or(&0);
        }
        let mut values = Vec::new();
        if tokens.eat("=") {
            let array = tokens.eat("{");
            values =
                if array { tokens.list("}", Tokens::literal)? } else { vec![tokens.literal()?] };
        }
        let bytes = values.iter().map(|value| value.bits(element == 8).to_le_bytes());
        let initial = bytes.flat_map(|bytes| bytes.into_iter().take(element)).collect();
        Ok(Variable { name, space, align, size, initial })
    }
}
