//! Barriers, and the instructions by which lanes exchange values.

use super::decoder::{Decoded, Decoder};
use crate::Status;
use crate::exec::{
    ALL_LANES, Action, Barrier, BarrierVote, Fault, Op, WARP, action, each_lane, lanes_in,
};
use crate::ptx::Type;

pub fn barrier(d: &mut Decoder) -> Decoded<Op> {
    if d.flag("warp") {
        d.require(&["sync"])?;
        let action: Action = Box::new(|cx| {
            cx.shared.sync_warp(cx.first_thread, cx.registers.active);
            Ok(())
        });
        return Ok(Op::Together { members: d.source(32)?, excuses_exited: true, action });
    }
    d.flag("cta");
    let is_aligned = d.flag("aligned");
    if d.flag("cluster") {
        return cluster_barrier(d, is_aligned);
    }
    let name = d.require(&["sync", "arrive", "red"])?;
    if name != "red" {
        let (id, waits) = (d.source(32)?, name == "sync");
        let count = if waits && d.peek(0).is_none() { None } else { Some(d.source(32)?) };
        d.layout.shared.is_asynchronous |= count.is_some();
        return Ok(Op::Barrier(Barrier { id, count, waits, vote: None }));
    }
    let tally: fn(u32, u32) -> u32 = match d.require(&["popc", "and", "or"])? {
        "popc" => |in_favour, _| in_favour,
        "and" => |in_favour, voters| if in_favour == voters { u32::MAX } else { 0 },
        _ => |in_favour, _| if in_favour > 0 { u32::MAX } else { 0 },
    };
    d.require(&["u32", "pred"])?;
    let (result, id, ballot) = (d.destination(32)?, d.source(32)?, d.predicate()?);
    Ok(Op::Barrier(Barrier {
        id,
        count: None,
        waits: true,
        vote: Some(BarrierVote { result, ballot, tally }),
    }))
}

fn cluster_barrier(d: &mut Decoder, is_aligned: bool) -> Decoded<Op> {
    if d.require(&["arrive", "wait"])? == "wait" {
        d.flag("acquire");
        return Ok(Op::Wait(Box::new(|cx| cx.wait_in_cluster())));
    }
    let is_relaxed = d.one_of(&["release", "relaxed"]) == Some("relaxed");
    let action: Action = Box::new(move |cx| cx.arrive_in_cluster(is_relaxed));
    Ok(match is_aligned {
        true => {
            Op::Together { members: d.constant(ALL_LANES.into()), excuses_exited: true, action }
        }
        false => Op::Run(action),
    })
}

pub fn shuffle(d: &mut Decoder) -> Decoded<Op> {
    d.require(&["sync"])?;
    d.require(&["b32"])?;
    // From a lane, the operand `b`, the bits that name its segment and the limiting lane: the lane to
    // read, and whether that is in range.
    match d.require(&["up", "down", "bfly", "idx"])? {
        "up" => shuffle_by(d, |lane, b, _, limit| (lane - b, lane - b >= limit)),
        "down" => shuffle_by(d, |lane, b, _, limit| (lane + b, lane + b <= limit)),
        "bfly" => shuffle_by(d, |lane, b, _, limit| (lane ^ b, lane ^ b <= limit)),
        _ => shuffle_by(d, |lane, b, segment, limit| {
            let source = lane & segment | b & !segment;
            (source, source <= limit)
        }),
    }
}

fn shuffle_by(
    d: &mut Decoder,
    pick: impl Fn(i32, i32, i32, i32) -> (i32, bool) + Send + Sync + 'static,
) -> Decoded<Op> {
    let (result, flag) = d.destination_and_predicate(32)?;
    let (a, b, c, members) = (d.source(32)?, d.source(32)?, d.source(32)?, d.source(32)?);
    let action = action(
        #[inline(always)]
        move |cx| {
            let [a, b, c, masks] = [a, b, c, members].map(|reg| cx.registers.row(reg));
            let (mut sources, mut in_range) = ([0; WARP], [0; WARP]);
            for lane in 0..WARP {
                let (me, segment) = (lane as i32, (c[lane] >> 8 & 31) as i32);
                let limit = me & segment | c[lane] as i32 & 31 & !segment;
                let (source, valid) = pick(me, b[lane] as i32 & 31, segment, limit);
                sources[lane] = if valid { source } else { me } as u32;
                in_range[lane] = u32::from(valid).wrapping_neg();
            }
            if masks.iter().fold(ALL_LANES, |common, mask| common & mask) != ALL_LANES
                && let Some(lane) =
                    lanes_in(cx.registers.active).find(|&l| masks[l] >> sources[l] & 1 == 0)
            {
                let problem =
                    format!("absent lanes: reads lane {}, which is not in the mask", sources[lane]);
                return Err(Fault::new(Status::LaunchFailed, lane, problem));
            }
            cx.registers.set_row(result, &each_lane(|lane| a[sources[lane] as usize % WARP]));
            if let Some(flag) = flag {
                cx.registers.set_row(flag, &in_range);
            }
            Ok(())
        },
    );
    Ok(Op::Together { members, excuses_exited: false, action })
}

pub fn vote(d: &mut Decoder) -> Decoded<Op> {
    d.require(&["sync"])?;
    d.require(&["pred", "b32"])?;
    let tally: fn(u32, u32) -> u32 = match d.require(&["ballot", "all", "any", "uni"])? {
        "ballot" => |in_favour, _| in_favour,
        "all" => |in_favour, voters| if in_favour == voters { u32::MAX } else { 0 },
        "any" => |in_favour, _| if in_favour != 0 { u32::MAX } else { 0 },
        _ => |in_favour, voters| if in_favour == 0 || in_favour == voters { u32::MAX } else { 0 },
    };
    let (result, ballot, members) = (d.destination(32)?, d.predicate()?, d.source(32)?);
    let action: Action = Box::new(move |cx| {
        let in_favour = cx.registers.ballot(ballot);
        let results = cx.registers.row(members).map(|voters| tally(in_favour & voters, voters));
        cx.registers.set_row(result, &results);
        Ok(())
    });
    Ok(Op::Together { members, excuses_exited: false, action })
}

/// `match.any`: each lane gets the mask of the members that hold its value.
pub fn match_values(d: &mut Decoder) -> Decoded<Op> {
    d.require(&["any"])?;
    d.require(&["sync"])?;
    let ty = d.ty()?;
    let (result, source, members) = (d.destination(32)?, d.source(ty.bits())?, d.source(32)?);
    let action: Action = Box::new(move |cx| {
        let (values, masks) = (cx.registers.extended(source, ty), cx.registers.row(members));
        let matches = each_lane(|lane| {
            let equal = |other: usize| u32::from(values[other] == values[lane]) << other;
            (0..WARP).fold(0, |mask, other| mask | equal(other)) & masks[lane] & cx.registers.active
        });
        cx.registers.set_row(result, &matches);
        Ok(())
    });
    Ok(Op::Together { members, excuses_exited: false, action })
}

/// `redux`: each lane gets the reduction of its members' integers.
pub fn reduce(d: &mut Decoder) -> Decoded<Op> {
    d.require(&["sync"])?;
    let combine: fn(u32, u32) -> u32 =
        match (d.require(&["add", "min", "max", "and", "or", "xor"])?, d.ty()?) {
            (_, ty) if ty.is_float() || ty.bits() != 32 => return Err(d.unknown()),
            ("add", _) => u32::wrapping_add,
            ("min", Type::Signed(_)) => |a, b| (a as i32).min(b as i32) as u32,
            ("max", Type::Signed(_)) => |a, b| (a as i32).max(b as i32) as u32,
            ("min", _) => u32::min,
            ("max", _) => u32::max,
            ("and", _) => |a, b| a & b,
            ("or", _) => |a, b| a | b,
            _ => |a, b| a ^ b,
        };
    let (result, source, members) = (d.destination(32)?, d.source(32)?, d.source(32)?);
    let action: Action = Box::new(move |cx| {
        let values = cx.registers.row(source);
        let reduce = |mask| lanes_in(mask).map(|lane| values[lane]).reduce(combine).unwrap_or(0);
        let results = cx.registers.row(members).map(reduce);
        cx.registers.set_row(result, &results);
        Ok(())
    });
    Ok(Op::Together { members, excuses_exited: false, action })
}

pub fn elect(d: &mut Decoder) -> Decoded<Op> {
    d.require(&["sync"])?;
    let (leader, Some(is_leader)) = d.destination_and_predicate(32)? else {
        return Err(d.unknown());
    };
    let action: Action = Box::new(move |cx| {
        let first = cx.first_lane();
        cx.registers.set_row(leader, &[first as u32; WARP]);
        cx.registers.write(is_leader, &each_lane(|lane| lane == first));
        Ok(())
    });
    Ok(Op::Together { members: d.source(32)?, excuses_exited: false, action })
}

pub fn active_mask(d: &mut Decoder) -> Decoded<Action> {
    d.require(&["b32"])?;
    let result = d.destination(32)?;
    Ok(Box::new(move |cx| {
        cx.registers.set_row(result, &[cx.registers.active; WARP]);
        Ok(())
    }))
}
