//! PTX syntax. A module is outlined when it is loaded; a kernel's body is parsed when it is used.

mod body;
mod outline;
mod tokens;

pub use body::{Body, Operand, Statement};
pub use outline::{Entry, Outline, Variable};

/// A state space. An instruction that names none takes generic addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Generic,
    Global,
    Const,
    Shared,
    Local,
    Param,
}

impl Space {
    pub fn named(name: &str) -> Option<Space> {
        Some(match name {
            "global" => Space::Global,
            "const" => Space::Const,
            "shared" | "shared::cta" => Space::Shared,
            "local" => Space::Local,
            "param" | "param::entry" => Space::Param,
            _ => return None,
        })
    }
}

/// A fundamental type. The number is its width in bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Pred,
    /// Both `.u` and `.b` types.
    Unsigned(u32),
    Signed(u32),
    F16,
    Bf16,
    F16x2,
    Bf16x2,
    Tf32,
    F32,
    F64,
}

impl Type {
    pub fn named(name: &str) -> Option<Type> {
        Some(match name {
            "pred" => Type::Pred,
            "f16" => Type::F16,
            "bf16" => Type::Bf16,
            "f16x2" => Type::F16x2,
            "bf16x2" => Type::Bf16x2,
            "tf32" => Type::Tf32,
            "f32" => Type::F32,
            "f64" => Type::F64,
            _ => match name.split_at_checked(1).map(|(kind, bits)| (kind, bits.parse()))? {
                ("b" | "u", Ok(bits @ (8 | 16 | 32 | 64))) => Type::Unsigned(bits),
                ("s", Ok(bits @ (8 | 16 | 32 | 64))) => Type::Signed(bits),
                _ => return None,
            },
        })
    }

    #[inline]
    pub fn bits(self) -> u32 {
        match self {
            Type::Pred => 1,
            Type::Unsigned(bits) | Type::Signed(bits) => bits,
            Type::F16 | Type::Bf16 => 16,
            Type::F16x2 | Type::Bf16x2 | Type::Tf32 | Type::F32 => 32,
            Type::F64 => 64,
        }
    }

    /// Cuts bits down to the type, and extends them by its sign if it has one.
    #[inline(always)]
    pub fn extend(self, bits: u64) -> u64 {
        let spare = 64 - self.bits();
        match self {
            Type::Signed(_) | Type::Pred => ((bits << spare) as i64 >> spare) as u64,
            _ => bits << spare >> spare,
        }
    }

    pub fn is_float(self) -> bool {
        !matches!(self, Type::Pred | Type::Unsigned(_) | Type::Signed(_))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Literal {
    Integer(i64),
    /// As bits, which keeps a NaN's payload.
    F32(u32),
    F64(f64),
}

impl Literal {
    /// Its bits as an operand of 64 bits, or of fewer.
    pub fn bits(self, wide: bool) -> u64 {
        match self {
            Literal::Integer(n) => n as u64,
            Literal::F32(bits) if wide => f64::from(f32::from_bits(bits)).to_bits(),
            Literal::F32(bits) => bits.into(),
            Literal::F64(x) if wide => x.to_bits(),
            Literal::F64(x) => (x as f32).to_bits().into(),
        }
    }
}

/// A line of the source with its number, for a report.
pub fn quote(source: &str, line: usize) -> String {
    let words: Vec<_> = source.lines().nth(line - 1).unwrap_or("").split_whitespace().collect();
    format!("PTX line {line}: {}", words.join(" "))
}
