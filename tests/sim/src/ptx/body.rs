//! The statements of a kernel, with registers and labels resolved through their `{ }` scopes.

use std::collections::HashMap;

use super::tokens::Tokens;
use super::{Entry, Literal, Space, Type, Variable};
use crate::Result;

#[derive(Debug)]
pub enum Operand<'a> {
    /// An index into [`Body::registers`].
    Register(usize),
    Literal(Literal),
    /// A variable, label or special register, or the sink `_`, and an offset from it.
    Name(&'a str, i64),
    /// `[base+offset]`
    Address(Box<Operand<'a>>, i64),
    /// `{a, b}`, `(a, b)`, `a|b` or `[map, coordinates]`
    List(Vec<Operand<'a>>),
    /// `!p`
    Not(Box<Operand<'a>>),
}

impl<'a> Operand<'a> {
    /// Calls `visit` with every register, literal and name in this operand.
    pub fn walk(&self, visit: &mut impl FnMut(&Operand<'a>)) {
        match self {
            Operand::Address(inner, _) | Operand::Not(inner) => inner.walk(visit),
            Operand::List(items) => items.iter().for_each(|item| item.walk(visit)),
            _ => visit(self),
        }
    }
}

pub struct Statement<'a> {
    pub line: usize,
    /// Whether a label precedes it.
    pub labelled: bool,
    pub guard: Option<Operand<'a>>,
    /// With its modifiers.
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
    scope: usize,
}

#[derive(Default)]
pub struct Body<'a> {
    pub statements: Vec<Statement<'a>>,
    pub registers: Vec<Type>,
    pub variables: Vec<Variable>,
    scopes: Vec<Scope<'a>>,
}

#[derive(Default)]
struct Scope<'a> {
    parent: Option<usize>,
    /// A name, the index of its first register, and for `%r<9>` how many there are.
    registers: Vec<(&'a str, usize, Option<usize>)>,
    labels: HashMap<&'a str, usize>,
    tables: HashMap<&'a str, Vec<&'a str>>,
}

impl<'a> Body<'a> {
    pub fn parse(source: &'a str, entry: &Entry) -> Result<Body<'a>> {
        let tokens = &mut Tokens::at(source, entry.body.0, entry.body.1);
        let mut body = Body::default();
        tokens.expect("{")?;
        body.scopes.push(Scope::default());
        let (mut current, mut labelled) = (Some(0), false);
        while let Some(scope) = current {
            match tokens.peek() {
                "{" => {
                    tokens.take()?;
                    current = Some(body.scopes.len());
                    body.scopes.push(Scope { parent: Some(scope), ..Scope::default() });
                }
                "}" => {
                    tokens.take()?;
                    current = body.scopes[scope].parent;
                }
                ".loc" => tokens.skip_line(),
                ".pragma" => tokens.skip_item()?,
                word if word.starts_with(".reg") => body.declare(tokens, scope)?,
                word if word.strip_prefix('.').and_then(Space::named).is_some() => {
                    body.variables.push(Variable::parse(tokens)?);
                    tokens.expect(";")?;
                }
                _ if body.label(tokens, scope)? => labelled = true,
                _ => body.statement(tokens, scope, std::mem::take(&mut labelled))?,
            }
        }
        // Running off the end is a return.
        let (line, operands) = (tokens.line, Vec::new());
        let end = Statement { line, labelled, guard: None, opcode: "ret", operands, scope: 0 };
        body.statements.push(end);
        Ok(body)
    }

    /// The statement that a label marks, as seen from `from`.
    pub fn target(&self, from: &Statement, label: &str) -> Option<usize> {
        self.visible(from.scope).find_map(|scope| scope.labels.get(label)).copied()
    }

    /// The statements in a `.branchtargets` list.
    pub fn table(&self, from: &Statement, name: &str) -> Option<Vec<usize>> {
        let labels = self.visible(from.scope).find_map(|scope| scope.tables.get(name))?;
        labels.iter().map(|label| self.target(from, label)).collect()
    }

    fn visible(&self, scope: usize) -> impl Iterator<Item = &Scope<'a>> {
        std::iter::successors(Some(&self.scopes[scope]), |scope| Some(&self.scopes[scope.parent?]))
    }

    fn declare(&mut self, tokens: &mut Tokens<'a>, scope: usize) -> Result<()> {
        let joined = &tokens.take()?[".reg".len()..];
        let ty = if joined.is_empty() { tokens.take()? } else { joined };
        let ty = ty.strip_prefix('.').and_then(Type::named);
        let ty = ty.ok_or_else(|| tokens.error("unknown register type"))?;
        tokens.list(";", |tokens| {
            let name = tokens.take()?;
            let count =
                if tokens.eat("<") { tokens.list(">", Tokens::integer)?.pop() } else { None };
            self.scopes[scope].registers.push((name, self.registers.len(), count));
            self.registers.extend(std::iter::repeat_n(ty, count.unwrap_or(1)));
            Ok(())
        })?;
        Ok(())
    }

    /// Parses a label if one is next.
    fn label(&mut self, tokens: &mut Tokens<'a>, scope: usize) -> Result<bool> {
        let mut ahead = *tokens;
        let name = ahead.take()?;
        if !ahead.eat(":") {
            return Ok(false);
        }
        if ahead.eat(".branchtargets") {
            self.scopes[scope].tables.insert(name, ahead.list(";", Tokens::take)?);
        } else {
            self.scopes[scope].labels.insert(name, self.statements.len());
        }
        *tokens = ahead;
        Ok(true)
    }

    fn statement(&mut self, tokens: &mut Tokens<'a>, scope: usize, labelled: bool) -> Result<()> {
        let line = tokens.line;
        let guard = if tokens.eat("@") { Some(self.operand(tokens, scope)?) } else { None };
        let opcode = tokens.take()?;
        let operands = tokens.list(";", |tokens| self.operand(tokens, scope))?;
        self.statements.push(Statement { line, labelled, guard, opcode, operands, scope });
        Ok(())
    }

    fn operand(&self, tokens: &mut Tokens<'a>, scope: usize) -> Result<Operand<'a>> {
        if tokens.peek().starts_with(|c: char| c == '-' || c.is_ascii_digit()) {
            return Ok(Operand::Literal(tokens.literal()?));
        }
        let offset = |tokens: &mut Tokens| if tokens.eat("+") { tokens.integer() } else { Ok(0) };
        let operand = match tokens.take()? {
            "!" => Operand::Not(Box::new(self.operand(tokens, scope)?)),
            "{" => Operand::List(tokens.list("}", |tokens| self.operand(tokens, scope))?),
            "(" => Operand::List(tokens.list(")", |tokens| self.operand(tokens, scope))?),
            "[" => {
                let base = self.operand(tokens, scope)?;
                let address = match tokens.eat(",") {
                    true => Operand::List(vec![base, self.operand(tokens, scope)?]),
                    false => Operand::Address(Box::new(base), offset(tokens)?),
                };
                tokens.expect("]")?;
                address
            }
            name => match self.register(name, scope) {
                Some(register) => Operand::Register(register),
                None => Operand::Name(name, offset(tokens)?),
            },
        };
        if tokens.eat("|") {
            return Ok(Operand::List(vec![operand, self.operand(tokens, scope)?]));
        }
        Ok(operand)
    }

    fn register(&self, name: &str, scope: usize) -> Option<usize> {
        let mut declared = self.visible(scope).flat_map(|scope| &scope.registers);
        declared.find_map(|&(stem, first, count)| match (name.strip_prefix(stem)?, count) {
            ("", None) => Some(first),
            (digits, Some(count)) => {
                digits.parse::<usize>().ok().filter(|&n| n < count).map(|n| first + n)
            }
            _ => None,
        })
    }
}
