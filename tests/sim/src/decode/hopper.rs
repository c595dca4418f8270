//! mbarriers, TMA copies, proxy fences and `setmaxnreg`.

use super::decoder::{Decoded, Decoder};
use crate::exec::{Action, Op, WARP, each_lane, lanes_in};
use crate::ptx::{Operand, Space};

pub fn mbarrier(d: &mut Decoder) -> Decoded<Op> {
    let name = d.require(&["init", "arrive", "try_wait"])?;
    d.require(&["b64"])?;
    d.require(&["shared", "shared::cta"])?;
    d.layout.shared.narrowest_store = d.layout.shared.narrowest_store.min(8);
    if name == "init" {
        let (address, count) = (d.address(Space::Shared)?, d.source(32)?);
        return Ok(Op::Run(Box::new(move |cx| {
            let (addresses, counts) = (address.read(&cx.registers), *cx.registers.row(count));
            lanes_in(cx.registers.active)
                .try_for_each(|lane| cx.init_barrier(lane, addresses[lane], counts[lane]))
        })));
    } else if name == "arrive" {
        let Operand::Name("_", 0) = d.operand()? else {
            return Err("an mbarrier's state is not simulated".into());
        };
        let address = d.address(Space::Shared)?;
        let bytes = if d.flag("expect_tx") { d.source(32)? } else { d.constant(0) };
        return Ok(Op::Run(Box::new(move |cx| {
            cx.arrive(&address.read(&cx.registers), &{ *cx.registers.row(bytes) })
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

/// `cp.async.bulk.tensor`, from global to shared memory.
pub fn copy(d: &mut Decoder) -> Decoded<Action> {
    let rank = usize::from(d.require(&["1d", "2d", "3d", "4d", "5d"])?.as_bytes()[0] - b'0');
    for word in ["async", "bulk", "tensor", "global", "mbarrier::complete_tx::bytes"] {
        d.require(&[word])?;
    }
    d.require(&["shared::cluster", "shared::cta"])?;
    d.flag("tile");
    let to = d.address(Space::Shared)?;
    let [map, Operand::List(corner)] = d.list()? else {
        return Err("expected a tensor map and coordinates".into());
    };
    if corner.len() != rank {
        return Err(format!("expected {rank} coordinates"));
    }
    let corner = corner.iter().map(|x| d.source_in(x, 32)).collect::<Decoded<Vec<_>>>()?;
    let (map, barrier) = (d.source_in(map, 64)?, d.address(Space::Shared)?);
    if d.flag("L2::cache_hint") {
        d.source(64)?;
    }
    Ok(Box::new(move |cx| {
        let maps = each_lane(cx.registers.read::<u64>(map));
        let addresses = [to.read(&cx.registers), maps, barrier.read(&cx.registers)];
        lanes_in(cx.registers.active).try_for_each(|lane| {
            let corner: Vec<i64> =
                corner.iter().map(|&x| (cx.registers.row(x)[lane] as i32).into()).collect();
            cx.copy_box(lane, addresses.map(|all| all[lane]), &corner)
        })
    }))
}

pub fn proxy_fence(d: &mut Decoder) -> Decoded<Action> {
    d.require(&["proxy"])?;
    d.require(&["async"])?;
    d.flag("shared::cta");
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
    Ok(Op::Wait(Box::new(move |cx| match cx.registers.active {
        u32::MAX => cx.set_register_count(count, grows),
        _ => Err(cx.fault("absent lanes: setmaxnreg needs a whole warp")),
    })))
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
