//! `cp.async.bulk`: TMA loads, stores and prefetches of a box, and the groups of stores.

use super::decoder::{Decoded, Decoder};
use crate::exec::{Action, BoxCopy, Context, Fault, Reg, WARP, lanes_in};
use crate::ptx::{Operand, Space};

/// The operand `[map, {x, y}]`.
struct Place {
    map: Reg,
    corner: Vec<Reg>,
    /// The operand `{x, y}` of im2col mode, which follows the mbarrier.
    tap: Option<[Reg; 2]>,
}

impl Place {
    fn decode(d: &mut Decoder, rank: usize) -> Decoded<Place> {
        let [map, Operand::List(corner)] = d.list()? else {
            return Err("expected a tensor map and coordinates".into());
        };
        if corner.len() != rank {
            return Err(format!("expected {rank} coordinates"));
        }
        let corner = corner.iter().map(|x| d.source_in(x, 32)).collect::<Decoded<_>>()?;
        Ok(Place { map: d.source_in(map, 64)?, corner, tap: None })
    }

    /// Starts a copy for each active lane, whose box lies at its one of `tiles`.
    fn each_copy(
        &self,
        cx: &mut Context,
        tiles: [u64; WARP],
        start: impl Fn(&mut Context, &BoxCopy) -> Result<(), Box<Fault>>,
    ) -> Result<(), Box<Fault>> {
        lanes_in(cx.registers.active).try_for_each(|lane| {
            let corner: Vec<i64> =
                self.corner.iter().map(|&x| (cx.registers.row(x)[lane] as i32).into()).collect();
            let map = cx.registers.read(self.map)(lane);
            let tap = self.tap.map(|tap| tap.map(|x| (cx.registers.row(x)[lane] as u16).into()));
            start(cx, &BoxCopy { lane, map, corner: &corner, tap, tile: tiles[lane] })
        })
    }
}

pub fn decode(d: &mut Decoder) -> Decoded<Action> {
    d.require(&["async"])?;
    d.require(&["bulk"])?;
    match d.require(&["tensor", "commit_group", "wait_group"])? {
        "tensor" => copy(d),
        "commit_group" => Ok(Box::new(|cx| {
            cx.commit_stores();
            Ok(())
        })),
        _ => {
            d.flag("read");
            let keep = d.integer()? as u32;
            Ok(Box::new(move |cx| cx.wait_for_stores(keep)))
        }
    }
}

fn copy(d: &mut Decoder) -> Decoded<Action> {
    let rank = usize::from(d.require(&["1d", "2d", "3d", "4d", "5d"])?.as_bytes()[0] - b'0');
    d.require(&["global"])?;
    d.flag("tile");
    let action: Action =
        match d.require(&["mbarrier::complete_tx::bytes", "bulk_group", "prefetch"])? {
            "bulk_group" => store(d, rank)?,
            "prefetch" => {
                d.require(&["L2"])?;
                Place::decode(d, rank)?;
                Box::new(|_| Ok(()))
            }
            _ => load(d, rank)?,
        };
    if d.flag("L2::cache_hint") {
        d.source(64)?;
    }
    Ok(action)
}

fn load(d: &mut Decoder, rank: usize) -> Decoded<Action> {
    let may_be_remote = d.require(&["shared::cluster", "shared::cta"])? == "shared::cluster";
    let tile = d.address(Space::Shared)?;
    let mut place = Place::decode(d, rank)?;
    let barrier = d.address(Space::Shared)?;
    if d.flag("im2col") {
        let ([x, y], 4) = (d.list()?, rank) else {
            return Err("im2col mode is simulated for 4 axes, which take two offsets".into());
        };
        place.tap = Some([d.source_in(x, 16)?, d.source_in(y, 16)?]);
    }
    let mask = (may_be_remote && d.flag("multicast::cluster")).then(|| d.source(16)).transpose()?;
    Ok(Box::new(move |cx| {
        let barriers = barrier.read(&cx.registers);
        place.each_copy(cx, tile.read(&cx.registers), |cx, copy| {
            if !may_be_remote {
                cx.require_own(copy.tile)?;
            }
            let mask = mask.map(|mask| cx.registers.row(mask)[copy.lane] as u16);
            cx.load_box(copy, barriers[copy.lane], mask)
        })
    }))
}

fn store(d: &mut Decoder, rank: usize) -> Decoded<Action> {
    d.require(&["shared::cta"])?;
    let place = Place::decode(d, rank)?;
    let tile = d.address(Space::Shared)?;
    Ok(Box::new(move |cx| {
        place.each_copy(cx, tile.read(&cx.registers), |cx, copy| cx.store_box(copy))
    }))
}
