//! Branches, and the order in which diverged lanes run.

use super::decoder::{Decoded, Decoder};
use crate::Status;
use crate::exec::{Fault, Instruction, Op};
use crate::ptx::Operand;

pub fn decode(d: &mut Decoder) -> Decoded<Op> {
    d.flag("uni");
    match d.name {
        "bra" => {
            let label = label(d)?;
            d.body.target(d.statement, label).map(Op::Branch).ok_or(format!("no label {label}"))
        }
        "brx" => {
            d.require(&["idx"])?;
            let (index, name) = (d.source(32)?, label(d)?);
            let targets = d.body.table(d.statement, name).ok_or(format!("no targets {name}"))?;
            Ok(Op::BranchTable(index, targets))
        }
        "trap" => Ok(Op::Run(Box::new(|cx| {
            let lane = cx.registers.active.trailing_zeros() as usize;
            Err(Fault::new(Status::LaunchFailed, lane, "trap"))
        }))),
        _ => Ok(Op::Exit),
    }
}

fn label<'a>(d: &mut Decoder<'a, '_>) -> Decoded<&'a str> {
    match d.operand()? {
        Operand::Name(name, 0) => Ok(name),
        _ => Err("expected a label".into()),
    }
}

/// Ranks instructions in reverse postorder, which puts both arms of a branch before the place
/// where they meet. Their order in the text would not do: nvcc moves unlikely arms to the end.
pub fn rank(code: &mut [Instruction]) {
    let mut seen = vec![false; code.len()];
    let mut rank = code.len();
    let mut stack = vec![(0, false)];
    while let Some((pc, finished)) = stack.pop() {
        if finished {
            rank -= 1;
            code[pc].rank = rank;
        } else if !std::mem::replace(&mut seen[pc], true) {
            let (mut successors, falls_through) = match &code[pc].op {
                Op::Branch(target) => (vec![*target], false),
                Op::BranchTable(_, targets) => (targets.clone(), false),
                op => (Vec::new(), !matches!(op, Op::Exit)),
            };
            if falls_through || code[pc].guard.is_some() {
                successors.push(pc + 1);
            }
            // The furthest is explored first and so ranked last, as a loop's exit should be.
            successors.sort_unstable();
            stack.push((pc, true));
            stack.extend(successors.into_iter().map(|pc| (pc, false)));
        }
    }
}
