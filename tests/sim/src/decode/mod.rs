//! Turns each statement of a kernel into a closure over a warp's registers.
//!
//! A decoder takes the modifiers and operands that it understands. Any left over are an error.

mod bits;
mod collective;
mod compare;
mod control;
mod convert;
mod decoder;
mod float;
mod hopper;
mod integer;
mod layout;
mod matrix;
mod memory;
mod tma;
mod wgmma;

use std::collections::HashMap;
use std::sync::Arc;

use self::decoder::{Decoded, Decoder};
use self::layout::Layout;
use crate::exec::{Instruction, Kernel, Op};
use crate::ptx::{self, Body, Entry, Variable};
use crate::tensor_core::Rule;
use crate::{Result, Status};

/// What the kernels of a module share.
pub struct Environment {
    pub source: Arc<str>,
    pub variables: Vec<Variable>,
    /// Where the `.global` and `.const` variables were allocated.
    pub addresses: HashMap<String, u64>,
    pub rule: Rule,
    /// As [`Gpu::wrong`](crate::Gpu::wrong).
    pub wrong: Option<String>,
}

/// The instructions that go wrong in a kernel that [`Environment::wrong`] names.
#[derive(Clone, Copy, PartialEq)]
enum Planted {
    Products,
    Stores,
}

pub fn kernel(module: &Environment, entry: &Entry) -> Result<Kernel> {
    let body = Body::parse(&module.source, entry)?;
    let mut layout = Layout::new(module, entry, &body);
    let is_wrong = module.wrong.as_ref().is_some_and(|part| entry.name.contains(part));
    let uses = |name| body.statements.iter().any(|x| x.opcode.starts_with(name));
    let planted =
        is_wrong.then_some(if uses("wgmma") { Planted::Products } else { Planted::Stores });
    let mut code = Vec::new();
    for statement in &body.statements {
        let (guard, op) =
            Decoder::decode(&body, statement, &mut layout, |d| op(d, module.rule, planted))
                .map_err(|problem| {
                    let place = ptx::quote(&module.source, statement.line);
                    Status::InvalidPtx
                        .because(format!("{problem}\n  in kernel {}\n  at {place}", entry.name))
                })?;
        let tracked = if statement.opcode.starts_with("wgmma") {
            Vec::new()
        } else {
            layout.tracked_in(statement)
        };
        let is_move = statement.opcode.starts_with("mov")
            && matches!(
                statement.operands[..],
                [ptx::Operand::Register(_), ptx::Operand::Register(_)]
            );
        code.push(Instruction {
            tracked: (!tracked.is_empty()).then(|| Box::new((tracked, is_move))),
            op,
            guard,
            line: statement.line,
            joins: statement.labelled,
            rank: 0,
        });
    }
    control::rank(&mut code);
    Ok(Kernel {
        name: entry.name.clone(),
        source: module.source.clone(),
        code,
        rows: layout.rows as usize,
        presets: layout.presets.into_iter().map(|(preset, reg)| (reg, preset)).collect(),
        parameters: layout.parameters,
        shared: layout.shared,
        local_bytes: layout.local_bytes,
        max_threads: entry.max_threads,
        tracked: layout.tracked.len(),
        trades_registers: uses("setmaxnreg"),
    })
}

fn op(d: &mut Decoder, rule: Rule, planted: Option<Planted>) -> Decoded<Op> {
    let action = match d.name {
        "bra" | "brx" | "ret" | "exit" | "trap" => return control::decode(d),
        "bar" | "barrier" => return collective::barrier(d),
        "shfl" => return collective::shuffle(d),
        "vote" => return collective::vote(d),
        "match" => return collective::match_values(d),
        "redux" => return collective::reduce(d),
        "stmatrix" => return matrix::store(d),
        "ldmatrix" => return matrix::load(d),
        "mma" => return matrix::multiply(d, rule),
        "wgmma" => return wgmma::decode(d, rule, planted == Some(Planted::Products)),
        "mbarrier" => return hopper::mbarrier(d),
        "setmaxnreg" => return hopper::set_register_count(d),
        "elect" => return collective::elect(d),
        "fence" if d.statement.opcode.contains(".proxy") => hopper::proxy_fence(d),
        "cp" if d.statement.opcode.contains(".bulk") => tma::decode(d),
        "fence" if d.statement.opcode.contains(".mbarrier_init") => hopper::init_fence(d),
        "mapa" => hopper::map_address(d),
        "griddepcontrol" => hopper::grid_dependency(d),
        "mov" if matches!(d.peek(1), Some(ptx::Operand::Name("%globaltimer", 0))) => {
            hopper::clock(d)
        }
        "activemask" => collective::active_mask(d),
        "ld" => memory::load(d),
        "st" => memory::store(d, planted == Some(Planted::Stores)),
        "atom" | "red" => memory::atomic(d),
        "membar" | "fence" => memory::fence(d),
        "prefetch" => memory::prefetch(d),
        "cp" => memory::copy(d),
        "cvta" => memory::convert_address(d),
        "mov" => bits::mov(d),
        "cvt" => convert::decode(d),
        "setp" | "set" => compare::compare(d),
        "selp" => compare::select(d),
        "and" | "or" | "xor" | "not" | "lop3" => bits::logic(d),
        "shl" | "shr" | "shf" => bits::shift(d),
        "popc" | "clz" | "brev" | "bfind" | "bfe" | "bfi" | "prmt" => bits::field(d),
        "add" | "sub" | "mul" | "mad" | "div" | "abs" | "neg" | "min" | "max" if !d.is_float() => {
            integer::decode(d)
        }
        "rem" | "addc" | "subc" | "madc" | "mul24" => integer::decode(d),
        "add" | "sub" | "mul" | "mad" | "div" | "abs" | "neg" | "min" | "max" | "fma" | "rcp"
        | "sqrt" | "rsqrt" | "ex2" | "lg2" | "sin" | "cos" | "tanh" | "copysign" => {
            float::decode(d)
        }
        "testp" => compare::classify(d),
        _ => Err(d.unknown()),
    };
    action.map(Op::Run)
}
