//! mbarriers, addresses in a cluster, proxy fences, `griddepcontrol` and `setmaxnreg`.

use super::decoder::{Decoded, Decoder, with_word};
use crate::exec::{Action, Op, WARP, join_address, lanes_in, split_address};
use crate::ptx::{Operand, Space};

pub fn mbarrier(d: &mut Decoder) -> Decoded<Op> {
    let name = d.require(&["init", "arrive", "expect_tx", "try_wait"])?;
    d.require(&["b64"])?;
    let may_be_remote = matches!(name, "arrive" | "expect_tx") && d.flag("shared::cluster");
    if !may_be_remote {
        d.require(&["shared", "shared::cta"])?;
    }
    d.flag(match name {
        "arrive" => "release",
        "try_wait" => "acquire",
        _ => "relaxed",
    });
    d.one_of(&["cta", "cluster"]);
    d.layout.shared.narrowest_store = d.layout.shared.narrowest_store.min(8);
    if name == "init" {
        let (address, count) = (d.address(Space::Shared)?, d.source(32)?);
        return Ok(Op::Run(Box::new(move |cx| {
            let (addresses, counts) = (address.read(&cx.registers), *cx.registers.row(count));
            lanes_in(cx.registers.active)
                .try_for_each(|lane| cx.init_barrier(lane, addresses[lane], counts[lane]))
        })));
    } else if name != "try_wait" {
        let arrives = name == "arrive";
        if arrives && !matches!(d.operand()?, Operand::Name("_", 0)) {
            return Err("an mbarrier's state is not simulated".into());
        }
        let address = d.address(Space::Shared)?;
        let bytes = if !arrives || d.flag("expect_tx") { d.source(32)? } else { d.constant(0) };
        let count =
            if arrives && d.peek(0).is_some() { d.source(32)? } else { d.constant(arrives.into()) };
        return Ok(Op::Run(Box::new(move |cx| {
            let addresses = address.read(&cx.registers);
            if !may_be_remote {
                lanes_in(cx.registers.active)
                    .try_for_each(|lane| cx.require_own(addresses[lane]))?;
            }
            let [counts, bytes] = [count, bytes].map(|reg| *cx.registers.row(reg));
            cx.arrive(&addresses, &counts, &bytes)
        })));
    }
    d.require(&["parity"])?;
    let (result, address, parity) = (d.destination(1)?, d.address(Space::Shared)?, d.source(32)?);
    // The time for which it may sleep.
    d.peek(0).map(|_| d.source(32)).transpose()?;
    Ok(Op::Wait(Box::new(move |cx| {
        let (addresses, parities) = (address.read(&cx.registers), *cx.registers.row(parity));
        let of = |lane: usize| (addresses[lane], parities[lane]);
        let (address, parity) = of(cx.first_lane());
        if parity > 1 || lanes_in(cx.registers.active).any(|lane| of(lane) != (address, parity)) {
            return Err(
                cx.fault("lanes that wait together must name one mbarrier, and a parity of 0 or 1")
            );
        }
        let ended = cx.has_ended(address, parity)?;
        cx.registers.write(result, &[ended; WARP]);
        Ok(ended || cx.engines.stalled)
    })))
}

/// `mapa`: the address at the same offset in another block of the cluster.
pub fn map_address(d: &mut Decoder) -> Decoded<Action> {
    d.require(&["shared::cluster"])?;
    let bits = d.ty()?.bits();
    with_word!(bits, T => d.map2(|address: u32, rank: u32| {
        join_address(rank as usize, split_address(address.into()).1) as T
    }))
}

/// `griddepcontrol`. Grids run one at a time, so letting the next one start changes nothing.
pub fn grid_dependency(d: &mut Decoder) -> Decoded<Action> {
    let waits = d.require(&["wait", "launch_dependents"])? == "wait";
    Ok(Box::new(move |cx| {
        if waits {
            cx.shared.wait_for_earlier_grid(cx.warp());
        }
        Ok(())
    }))
}

pub fn init_fence(d: &mut Decoder) -> Decoded<Action> {
    for word in ["mbarrier_init", "release", "cluster"] {
        d.require(&[word])?;
    }
    Ok(Box::new(|cx| {
        cx.fence_barriers();
        Ok(())
    }))
}

pub fn proxy_fence(d: &mut Decoder) -> Decoded<Action> {
    d.require(&["proxy"])?;
    d.require(&["async"])?;
    d.one_of(&["shared::cta", "shared::cluster"]);
    Ok(Box::new(|cx| {
        let known = cx.shared.release(cx.first_thread, cx.registers.active);
        cx.shared.order_mut().fence(cx.first_thread / WARP, &known);
        Ok(())
    }))
}

pub fn set_register_count(d: &mut Decoder) -> Decoded<Op> {
    for word in ["sync", "aligned", "u32"] {
        d.require(&[word])?;
    }
    let (grows, count) = (d.require(&["inc", "dec"])? == "inc", d.integer()? as u32);
    if !(24..=256).contains(&count) || !count.is_multiple_of(8) {
        return Err(format!("a count of {count} registers"));
    }
    Ok(Op::WaitTogether(Box::new(move |cx| cx.set_register_count(count, grows))))
}

/// `mov` from `%globaltimer`.
pub fn clock(d: &mut Decoder) -> Decoded<Action> {
    d.require(&["u64"])?;
    let (result, _) = (d.destination(64)?, d.operand()?);
    Ok(Box::new(move |cx| {
        cx.engines.nanoseconds += if cx.engines.stalled { 1_000_000_000 } else { 1 };
        cx.registers.write(result, &[cx.engines.nanoseconds; WARP]);
        Ok(())
    }))
}
