//! Takes one statement apart, and builds the actions that work lane by lane.

use super::layout::Layout;
use crate::exec::{
    Action, Lane, Op, Predicate, Preset, Reg, Registers, WARP, action, each_lane, lanes_in, window,
};
use crate::ptx::{Body, Operand, Space, Statement, Type};

pub type Decoded<T> = Result<T, String>;

pub struct Decoder<'a, 'k> {
    pub name: &'a str,
    pub body: &'a Body<'a>,
    pub statement: &'a Statement<'a>,
    pub layout: &'a mut Layout<'k>,
    modifiers: Vec<&'a str>,
    operands: &'a [Operand<'a>],
}

/// A register that may be wider than the instruction's type.
#[derive(Clone, Copy)]
pub struct Destination {
    pub reg: Reg,
    pub wide: bool,
}

#[derive(Clone, Copy)]
pub struct Address {
    base: Reg,
    wide: bool,
    offset: u64,
}

impl Address {
    #[inline(always)]
    pub fn read(&self, registers: &Registers) -> [u64; WARP] {
        if self.wide {
            let base = registers.read::<u64>(self.base);
            each_lane(|lane| base(lane).wrapping_add(self.offset))
        } else {
            let base = registers.row(self.base);
            each_lane(|lane| base[lane].wrapping_add(self.offset as u32).into())
        }
    }
}

impl<'a, 'k> Decoder<'a, 'k> {
    pub fn decode(
        body: &'a Body<'a>,
        statement: &'a Statement<'a>,
        layout: &'a mut Layout<'k>,
        decode: impl FnOnce(&mut Self) -> Decoded<Op>,
    ) -> Decoded<(Option<Predicate>, Op)> {
        let mut parts = statement.opcode.split('.');
        let name = parts.next().unwrap_or_default();
        let (modifiers, operands) = (parts.collect(), &statement.operands[..]);
        let mut d = Decoder { name, body, statement, layout, modifiers, operands };
        let guard = statement.guard.as_ref().map(|guard| d.predicate_in(guard)).transpose()?;
        let op = decode(&mut d)?;
        match (&d.modifiers[..], d.operands) {
            ([], []) => Ok((guard, op)),
            ([modifier, ..], _) => Err(format!("unknown modifier .{modifier} of {name}")),
            _ => Err(format!("too many operands for {}", statement.opcode)),
        }
    }

    pub fn unknown(&self) -> String {
        format!("unknown instruction {}", self.statement.opcode)
    }

    /// Takes the first modifier that `parse` accepts.
    pub fn modifier<T>(&mut self, parse: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let at = self.modifiers.iter().position(|modifier| parse(modifier).is_some())?;
        parse(self.modifiers.remove(at))
    }

    pub fn one_of(&mut self, names: &[&str]) -> Option<&'a str> {
        self.modifier(|modifier| names.contains(&modifier).then_some(modifier))
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.one_of(&[name]).is_some()
    }

    pub fn require(&mut self, names: &[&str]) -> Decoded<&'a str> {
        self.one_of(names).ok_or_else(|| self.unknown())
    }

    pub fn ty(&mut self) -> Decoded<Type> {
        self.modifier(Type::named).ok_or_else(|| self.unknown())
    }

    pub fn is_float(&self) -> bool {
        self.modifiers.iter().any(|modifier| Type::named(modifier).is_some_and(Type::is_float))
    }

    pub fn space(&mut self) -> Space {
        self.modifier(Space::named).unwrap_or(Space::Generic)
    }

    pub fn peek(&self, ahead: usize) -> Option<&'a Operand<'a>> {
        self.operands.get(ahead)
    }

    pub fn operand(&mut self) -> Decoded<&'a Operand<'a>> {
        self.operands.split_off_first().ok_or_else(|| "too few operands".into())
    }

    /// The items of the next operand, or itself if it is no list.
    pub fn list(&mut self) -> Decoded<&'a [Operand<'a>]> {
        Ok(match self.operand()? {
            Operand::List(items) => items,
            single => std::slice::from_ref(single),
        })
    }

    pub fn integer(&mut self) -> Decoded<u64> {
        match self.operand()? {
            Operand::Literal(literal) => Ok(literal.bits(true)),
            _ => Err("expected a literal".into()),
        }
    }

    pub fn source(&mut self, bits: u32) -> Decoded<Reg> {
        let operand = self.operand()?;
        self.source_in(operand, bits)
    }

    pub fn source_in(&mut self, operand: &Operand, bits: u32) -> Decoded<Reg> {
        let preset = match *operand {
            Operand::Register(index) if bits <= self.body.registers[index].bits().max(32) => {
                return Ok(self.layout.registers[index]);
            }
            Operand::Literal(literal) if bits == 1 => {
                Preset::Constant((literal.bits(true) != 0).to_bits())
            }
            Operand::Literal(literal) => Preset::Constant(literal.bits(bits == 64)),
            Operand::Name(name, offset) => match self.layout.addresses.get(name) {
                Some(&(Space::Shared, address)) => {
                    Preset::SharedAddress(address.wrapping_add_signed(offset) as usize)
                }
                Some((_, address)) => Preset::Constant(address.wrapping_add_signed(offset)),
                None => {
                    special(name).filter(|_| bits <= 32).ok_or(format!("unknown name {name}"))?
                }
            },
            _ => return Err(format!("expected a source of {bits} bits")),
        };
        Ok(self.layout.preset(preset))
    }

    pub fn constant(&mut self, bits: u64) -> Reg {
        self.layout.preset(Preset::Constant(bits))
    }

    pub fn destination(&mut self, bits: u32) -> Decoded<Reg> {
        let operand = self.operand()?;
        self.destination_in(operand, bits)
    }

    pub fn destination_in(&self, operand: &Operand, bits: u32) -> Decoded<Reg> {
        match self.roomy_destination(operand, bits)? {
            Destination { reg, wide } if wide == (bits == 64) => Ok(reg),
            _ => Err(format!("expected a destination of {bits} bits")),
        }
    }

    pub fn roomy_destination(&self, operand: &Operand, bits: u32) -> Decoded<Destination> {
        match *operand {
            Operand::Register(index) if bits <= self.body.registers[index].bits().max(32) => {
                let wide = self.body.registers[index].bits() == 64;
                Ok(Destination { reg: self.layout.registers[index], wide })
            }
            Operand::Name("_", 0) => Ok(Destination { reg: self.layout.sink, wide: bits == 64 }),
            _ => Err(format!("expected a destination of {bits} bits")),
        }
    }

    /// `d` or `d|p`.
    pub fn destination_and_predicate(&mut self, bits: u32) -> Decoded<(Reg, Option<Reg>)> {
        match self.list()? {
            [d] => Ok((self.destination_in(d, bits)?, None)),
            [d, p] => Ok((self.destination_in(d, bits)?, Some(self.destination_in(p, 1)?))),
            _ => Err("expected one or two destinations".into()),
        }
    }

    pub fn predicate(&mut self) -> Decoded<Predicate> {
        let operand = self.operand()?;
        self.predicate_in(operand)
    }

    fn predicate_in(&mut self, operand: &Operand) -> Decoded<Predicate> {
        Ok(match operand {
            Operand::Not(inner) => Predicate { reg: self.source_in(inner, 1)?, negated: true },
            _ => Predicate { reg: self.source_in(operand, 1)?, negated: false },
        })
    }

    pub fn address(&mut self, space: Space) -> Decoded<Address> {
        let &Operand::Address(ref base, offset) = self.operand()? else {
            return Err("expected an address".into());
        };
        let start = match **base {
            Operand::Register(index) => {
                let (base, wide) =
                    (self.layout.registers[index], self.body.registers[index].bits() == 64);
                return Ok(Address { base, wide, offset: offset as u64 });
            }
            Operand::Name(name, offset) => match self.layout.addresses.get(name) {
                Some(&(home, address)) if space == Space::Generic => window(home) + address,
                Some(&(home, address)) if space == home => address,
                _ => return Err(format!("unknown name {name}")),
            }
            .wrapping_add_signed(offset),
            Operand::Literal(literal) => literal.bits(true),
            _ => return Err("expected an address".into()),
        };
        let offset = start.wrapping_add_signed(offset);
        // The address of a shared variable also holds its block's rank.
        let is_shared = matches!(**base, Operand::Name(name, _) if self.layout.addresses[name].0 == Space::Shared);
        let base = if is_shared { Preset::SharedAddress(0) } else { Preset::Constant(0) };
        Ok(Address { base: self.layout.preset(base), wide: true, offset })
    }

    /// An action from a function that vectorises. It also sees the garbage in inactive lanes.
    pub fn map1<A: Lane, R: Lane>(
        &mut self,
        f: impl Fn(A) -> R + Send + Sync + 'static,
    ) -> Decoded<Action> {
        let (r, a) = (self.destination(R::BITS)?, self.source(A::BITS)?);
        Ok(map3(
            r,
            [a; 3],
            #[inline(always)]
            move |a, _: u32, _: u32| f(a),
        ))
    }

    pub fn map2<A: Lane, B: Lane, R: Lane>(
        &mut self,
        f: impl Fn(A, B) -> R + Send + Sync + 'static,
    ) -> Decoded<Action> {
        let (r, a, b) = (self.destination(R::BITS)?, self.source(A::BITS)?, self.source(B::BITS)?);
        Ok(map3(
            r,
            [a, b, b],
            #[inline(always)]
            move |a, b, _: u32| f(a, b),
        ))
    }

    pub fn map3<A: Lane, B: Lane, C: Lane, R: Lane>(
        &mut self,
        f: impl Fn(A, B, C) -> R + Send + Sync + 'static,
    ) -> Decoded<Action> {
        let r = self.destination(R::BITS)?;
        Ok(map3(r, [self.source(A::BITS)?, self.source(B::BITS)?, self.source(C::BITS)?], f))
    }

    /// An action from a function of [extended](Type::extend) bits. It is slower than a `map`, but compiles to
    /// little code, which suits rare instructions.
    pub fn scalar(
        &mut self,
        result: Type,
        sources: &[Type],
        f: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static,
    ) -> Decoded<Action> {
        let operand = self.operand()?;
        let destination = self.roomy_destination(operand, result.bits())?;
        let sources = sources.iter().map(|&ty| Ok((self.source(ty.bits())?, ty)));
        Ok(scalar(destination, result, sources.collect::<Decoded<_>>()?, Box::new(f)))
    }
}

pub fn map3<A: Lane, B: Lane, C: Lane, R: Lane>(
    r: Reg,
    [a, b, c]: [Reg; 3],
    f: impl Fn(A, B, C) -> R + Send + Sync + 'static,
) -> Action {
    action(
        #[inline(always)]
        move |cx| {
            let (mut low, mut high) = ([0; WARP], [0; WARP]);
            {
                let (a, b, c) = (cx.registers.read(a), cx.registers.read(b), cx.registers.read(c));
                for lane in 0..WARP {
                    let bits = f(a(lane), b(lane), c(lane)).to_bits();
                    (low[lane], high[lane]) = (bits as u32, (bits >> 32) as u32);
                }
            }
            cx.registers.set_row(r, &low);
            if R::BITS == 64 {
                cx.registers.set_row(r.high(), &high);
            }
            Ok(())
        },
    )
}

fn scalar(
    destination: Destination,
    result: Type,
    sources: Vec<(Reg, Type)>,
    f: Box<dyn Fn([u64; 4]) -> u64 + Send + Sync>,
) -> Action {
    Box::new(move |cx| {
        let mut arguments = [[0; 4]; WARP];
        for (position, &(reg, ty)) in sources.iter().enumerate() {
            for (arguments, bits) in arguments.iter_mut().zip(cx.registers.extended(reg, ty)) {
                arguments[position] = bits;
            }
        }
        let mut results = [0; WARP];
        lanes_in(cx.registers.active)
            .for_each(|lane| results[lane] = result.extend(f(arguments[lane])));
        destination.write(&mut cx.registers, &results);
        Ok(())
    })
}

impl Destination {
    #[inline(always)]
    pub fn write(self, registers: &mut Registers, values: &[u64; WARP]) {
        registers.set_row(self.reg, &each_lane(|lane| values[lane] as u32));
        if self.wide {
            registers.set_row(self.reg.high(), &each_lane(|lane| (values[lane] >> 32) as u32));
        }
    }
}

/// Runs actions in order.
pub fn sequence(actions: Vec<Action>) -> Action {
    Box::new(move |cx| actions.iter().try_for_each(|action| action(cx)))
}

fn special(name: &str) -> Option<Preset> {
    let (name, axis) = name.split_once('.').unwrap_or((name, ""));
    Some(match (name, ["x", "y", "z"].iter().position(|&known| known == axis)) {
        ("%tid", Some(axis)) => Preset::ThreadIndex(axis),
        ("%ntid", Some(axis)) => Preset::BlockSize(axis),
        ("%ctaid", Some(axis)) => Preset::BlockIndex(axis),
        ("%nctaid", Some(axis)) => Preset::GridSize(axis),
        ("%clusterid", Some(axis)) => Preset::ClusterIndex(axis),
        ("%nclusterid", Some(axis)) => Preset::Clusters(axis),
        ("%cluster_ctaid", Some(axis)) => Preset::IndexInCluster(axis),
        ("%cluster_nctaid", Some(axis)) => Preset::ClusterSize(axis),
        ("%cluster_ctarank", None) => Preset::Rank,
        ("%cluster_nctarank", None) => Preset::Ranks,
        ("%laneid", None) => Preset::LaneIndex,
        ("%lanemask_lt", None) => Preset::LanesBelow,
        ("%dynamic_smem_size", None) => Preset::DynamicSharedSize,
        ("WARP_SZ", None) => Preset::Constant(WARP as u64),
        _ => return None,
    })
}

/// Evaluates an expression with `$T` standing for the Rust type of a PTX integer type.
macro_rules! with_integer {
    ($d:ident, $ty:expr, $T:ident => $body:expr) => {
        with_integer!($d, $ty, $T => $body; Unsigned(16) u16, Unsigned(32) u32, Unsigned(64) u64,
            Signed(16) i16, Signed(32) i32, Signed(64) i64)
    };
    ($d:ident, $ty:expr, $T:ident => $body:expr; $($kind:ident($bits:literal) $rust:ty),*) => {
        match $ty {
            $(Type::$kind($bits) => {
                type $T = $rust;
                $body
            })*
            _ => Err($d.unknown()),
        }
    };
}
pub(super) use with_integer;

/// Like `with_integer`, where the sign and the bits above the type do not matter.
macro_rules! with_word {
    ($bits:expr, $T:ident => $body:expr) => {
        if $bits == 64 {
            type $T = u64;
            $body
        } else {
            type $T = u32;
            $body
        }
    };
}
pub(super) use with_word;
