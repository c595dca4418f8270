//! Gives a kernel's registers their rows, and its variables their addresses.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::Environment;
use crate::exec::{Preset, Reg, SharedLayout};
use crate::ptx::{Body, Entry, Operand, Space, Statement, Variable};

/// Unusable bytes around each shared variable, which catch overruns into the next.
const SHARED_GAP: usize = 128;

pub struct Layout<'a> {
    pub rows: u32,
    /// By index into [`Body::registers`].
    pub registers: Vec<Reg>,
    pub presets: HashMap<Preset, Reg>,
    /// Takes what is written to `_`.
    pub sink: Reg,
    pub carry: Reg,
    pub addresses: HashMap<&'a str, (Space, u64)>,
    pub parameters: Vec<Range<usize>>,
    pub shared: SharedLayout,
    pub local_bytes: usize,
    /// A number for each register that a `wgmma` holds while it runs.
    pub tracked: HashMap<usize, usize>,
}

/// Appends a variable to a space that ends at `end`.
fn place(end: &mut usize, variable: &Variable) -> Range<usize> {
    let start = end.next_multiple_of(variable.align);
    *end = start + variable.size;
    start..*end
}

impl<'a> Layout<'a> {
    pub fn new(module: &'a Environment, entry: &'a Entry, body: &'a Body) -> Self {
        let mut layout = Layout {
            rows: 3,
            registers: vec![Reg::default(); body.registers.len()],
            presets: HashMap::new(),
            sink: Reg(0),
            carry: Reg(2),
            addresses: HashMap::new(),
            parameters: Vec::new(),
            shared: SharedLayout {
                variables: Vec::new(),
                static_bytes: 0,
                dynamic_start: 0,
                narrowest_store: 16,
                is_asynchronous: body.statements.iter().any(|x| {
                    [
                        "wgmma",
                        "mbarrier",
                        "fence.proxy",
                        "fence.mbarrier_init",
                        "cp.async.bulk",
                        "barrier.cluster",
                    ]
                    .iter()
                    .any(|name| x.opcode.starts_with(name))
                }),
            },
            local_bytes: 0,
            tracked: HashMap::new(),
        };
        layout.place_variables(module, entry, body);
        layout.place_registers(body);
        let products =
            body.statements.iter().filter(|statement| statement.opcode.starts_with("wgmma"));
        for list in products.flat_map(|x| &x.operands).filter(|x| matches!(x, Operand::List(_))) {
            list.walk(&mut |operand| {
                if let &Operand::Register(register) = operand {
                    let next = layout.tracked.len();
                    layout.tracked.entry(register).or_insert(next);
                }
            });
        }
        layout
    }

    pub fn tracked_in(&self, statement: &Statement) -> Vec<usize> {
        let mut found = Vec::new();
        for operand in &statement.operands {
            operand.walk(&mut |operand| {
                if let Operand::Register(register) = operand {
                    found.extend(self.tracked.get(register));
                }
            });
        }
        found
    }

    pub fn preset(&mut self, preset: Preset) -> Reg {
        *self.presets.entry(preset).or_insert_with(|| {
            self.rows += 2;
            Reg(self.rows - 2)
        })
    }

    fn place_variables(&mut self, module: &'a Environment, entry: &'a Entry, body: &'a Body) {
        let mut mentioned = HashSet::new();
        for operand in body.statements.iter().flat_map(|statement| &statement.operands) {
            operand.walk(&mut |operand| {
                if let Operand::Name(name, _) = operand {
                    mentioned.insert(*name);
                }
            });
        }
        let mut parameter_end = 0;
        for parameter in &entry.parameters {
            let range = place(&mut parameter_end, parameter);
            self.addresses.insert(&parameter.name, (Space::Param, range.start as u64));
            self.parameters.push(range);
        }
        let variables = module.variables.iter().chain(&body.variables);
        let (dynamic, fixed): (Vec<_>, Vec<_>) = variables
            .filter(|variable| mentioned.contains(&*variable.name))
            .partition(|variable| variable.space == Space::Shared && variable.size == 0);
        let mut shared_end = SHARED_GAP;
        for variable in fixed {
            let address = match (variable.space, module.addresses.get(&variable.name)) {
                (Space::Shared, _) => {
                    let range = place(&mut shared_end, variable);
                    shared_end += SHARED_GAP;
                    place(&mut self.shared.static_bytes, variable);
                    self.shared.variables.push(range.clone());
                    range.start as u64
                }
                (Space::Local, _) => place(&mut self.local_bytes, variable).start as u64,
                (_, Some(&address)) => address,
                // The arguments of a call.
                (_, None) => continue,
            };
            self.addresses.insert(&variable.name, (variable.space, address));
        }
        // Swizzled tiles count on a GPU's habit of starting on a multiple of 1,024.
        let least = if self.shared.is_asynchronous { 1024 } else { 16 };
        let align = dynamic.iter().map(|variable| variable.align).fold(least, usize::max);
        self.shared.dynamic_start = shared_end.next_multiple_of(align);
        for variable in dynamic {
            self.addresses
                .insert(&variable.name, (Space::Shared, self.shared.dynamic_start as u64));
        }
    }

    /// PTX has thousands of registers, most of them written and used up within a run of statements
    /// without a label. These share rows, so that a warp's registers stay in the host's cache.
    fn place_registers(&mut self, body: &Body) {
        #[derive(Clone, Copy)]
        struct Life {
            run: usize,
            last: usize,
            temporary: bool,
        }
        let mut lives: Vec<Option<Life>> = vec![None; body.registers.len()];
        let mut births = Vec::new();
        let mut run = 0;
        for (at, statement) in body.statements.iter().enumerate() {
            run += usize::from(statement.labelled);
            let overwrites = statement.guard.is_none()
                && !statement.opcode.starts_with("bar")
                && !statement.opcode.starts_with("brx")
                && !statement.opcode.starts_with("wgmma");
            // The destination comes last, as it does in time.
            let guard = statement.guard.iter().map(|guard| (usize::MAX, guard));
            for (position, operand) in guard.chain(statement.operands.iter().enumerate().rev()) {
                let temporary =
                    overwrites && position == 0 && !matches!(operand, Operand::Address(..));
                operand.walk(&mut |operand| {
                    let &Operand::Register(register) = operand else { return };
                    let life = lives[register].get_or_insert_with(|| {
                        births.push((at, register));
                        Life { run, last: at, temporary }
                    });
                    *life = Life { last: at, temporary: life.temporary && life.run == run, run };
                });
            }
        }
        // Rows of temporaries, by width, each with the last statement that needs it.
        let mut pools: [Vec<(Reg, usize)>; 2] = Default::default();
        for (at, register) in births {
            let life = lives[register].expect("it was born");
            let wide = body.registers[register].bits() == 64;
            let pool = &mut pools[usize::from(wide)];
            if life.temporary
                && let Some((reg, last)) = pool.iter_mut().find(|(_, last)| *last < at)
            {
                (self.registers[register], *last) = (*reg, life.last);
                continue;
            }
            self.registers[register] = Reg(self.rows);
            if life.temporary {
                pool.push((Reg(self.rows), life.last));
            }
            self.rows += 1 + u32::from(wide);
        }
    }
}
