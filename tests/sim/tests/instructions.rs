//! Single instructions at their edges, against values worked out from the PTX manual.

mod common;

use common::{Rig, ptx, shape};

/// Runs PTX on a warp and gives each lane's result, which is in `p`, `h`, `r` or `d`: whichever
/// `result` names. These have 1, 16, 32 and 64 bits. `lane` holds the lane's index.
fn lanes(code: &str, result: char) -> Vec<u64> {
    let widen = match result {
        'p' => "selp.b64 d, 1, 0, p;",
        'h' => "cvt.u64.u16 d, h;",
        'r' => "cvt.u64.u32 d, r;",
        _ => "",
    };
    let source = ptx(&format!(
        ".reg .pred p; .reg .b16 h; .reg .b32 r, lane; .reg .b64 d, at;
        mov.u32 lane, %laneid; mad.wide.u32 at, lane, 8, %array;
        {code}; {widen} st.global.u64 [at], d;"
    ));
    let results = Rig::new(source.as_bytes()).apply("test", shape(1, 32), &[0; 32]);
    results.unwrap_or_else(|error| panic!("{code}: {error}"))
}

/// Each line is `code => hex`. The result is the destination of the last instruction.
fn check(table: &str) {
    for line in table.trim().lines() {
        let (code, expected) = line.split_once(" => ").unwrap();
        let result = code.rsplit(';').next().unwrap().split_whitespace().nth(1).unwrap();
        let got = lanes(code, result.chars().next().unwrap());
        assert_eq!(format!("{:x}", got[31]), expected, "{}", code.trim());
    }
}

#[test]
fn integer_arithmetic() {
    check(
        "add.s16 h, 0x7fff, 1 => 8000
        sub.s64 d, 0x100000000, 1 => ffffffff
        mul.hi.s32 r, -2, 3 => ffffffff
        mul.hi.u32 r, -2, 3 => 2
        mul.hi.u64 d, -1, -1 => fffffffffffffffe
        mul.hi.s64 d, -1, 5 => ffffffffffffffff
        mul.hi.u16 h, 0x8000, 6 => 3
        mul.wide.s32 d, -2, 3 => fffffffffffffffa
        mul.wide.s16 r, -2, 3 => fffffffa
        mul.wide.u16 r, -2, 3 => 2fffa
        mad.lo.s64 d, 0x100000000, 3, -1 => 2ffffffff
        mad.hi.u32 r, -1, 2, 5 => 6
        mad.wide.s32 d, -1, 2, 1 => ffffffffffffffff
        mul24.lo.s32 r, 0x1ffffff, 2 => fffffffe
        div.s32 r, -7, 2 => fffffffd
        div.u16 h, -7, 2 => 7ffc
        rem.s64 d, -7, 2 => ffffffffffffffff
        abs.s16 h, -5 => 5
        neg.s32 r, 1 => ffffffff
        min.s32 r, -1, 1 => ffffffff
        max.u64 d, -1, 1 => ffffffffffffffff
        add.cc.u32 r, -1, 1; addc.u32 r, 2, 3 => 6
        add.cc.u32 r, 1, 1; addc.u32 r, 2, 3 => 5
        sub.cc.u64 d, 0, 1; subc.cc.u64 d, 0, 0; subc.u64 d, 5, 1 => 3
        mad.lo.cc.u32 r, -1, -1, -1; madc.hi.u32 r, -1, -1, 0 => ffffffff",
    );
}

#[test]
fn bit_operations() {
    check(
        "shl.b32 r, 1, 32 => 0
        shl.b16 h, 0x8001, 1 => 2
        shr.s32 r, -8, 40 => ffffffff
        shr.u16 h, -1, 4 => fff
        shr.s64 d, -16, 2 => fffffffffffffffc
        shf.l.wrap.b32 r, 0x12345678, 0x9abcdef0, 36 => abcdef01
        shf.r.clamp.b32 r, 0x12345678, 0x9abcdef0, 36 => 9abcdef0
        lop3.b32 r, 0xf0, 0xcc, 0xaa, 0x1a => 1a
        not.b64 d, 1 => fffffffffffffffe
        mov.pred p, 1; not.pred p, p => 0
        popc.b64 r, -1 => 40
        clz.b32 r, 0 => 20
        clz.b64 r, 1 => 3f
        brev.b32 r, 6 => 60000000
        bfind.s32 r, -1 => ffffffff
        bfind.shiftamt.u32 r, 0x10 => 1b
        bfe.u32 r, 0xabcd, 4, 8 => bc
        bfe.s32 r, 0xabcd, 4, 8 => ffffffbc
        bfe.s32 r, 0x80000000, 28, 8 => fffffff8
        bfe.s32 r, -1, 4, 0 => 0
        bfe.u64 d, -1, 60, 8 => f
        bfi.b64 d, 0x1ab, -1, 32, 8 => ffffffabffffffff
        prmt.b32 r, 0x33221180, 0x77665544, 0x7804 => 77ff8044
        mov.b32 r, {-2, 1} => 1fffe
        mov.b64 d, {1, 2, 3, 4} => 4000300020001
        { .reg .b32 r; mov.b64 {_, r}, 0x500000006; cvt.u16.u32 h, r; }add.u16 h, h, 1 => 6",
    );
}

#[test]
fn comparisons() {
    check(
        "setp.lt.s16 p, -1, 0 => 1
        setp.lo.u32 p, -1, 0 => 0
        setp.eq.b64 p, 0x100000000, 0 => 0
        setp.ne.f32 p, 0f7fc00000, 0f00000000 => 0
        setp.neu.f32 p, 0f7fc00000, 0f00000000 => 1
        setp.ge.f64 p, 0d8000000000000000, 0d0000000000000000 => 1
        setp.gt.ftz.f32 p, 0f00000001, 0f00000000 => 0
        setp.nan.f16 p, 0x7c01, 0 => 1
        set.lt.f16x2.f16x2 r, 0xbc003c00, 0 => 3c000000
        set.gt.u32.f16x2 r, 0xbc003c00, 0 => ffff
        testp.finite.f32 p, 0f7f800000 => 0
        testp.subnormal.f32 p, 0f80000001 => 1",
    );
}

#[test]
fn floating_point_arithmetic() {
    check(
        "add.rp.f32 r, 0f3f800000, 0f00000001 => 3f800001
        sub.rz.f32 r, 0f3f800000, 0f00000001 => 3f7fffff
        mul.rz.f32 r, 0f7f000000, 0f7f000000 => 7f7fffff
        mul.ftz.f32 r, 0f80800000, 0f3f000000 => 80000000
        fma.rn.f32 r, 0f3f800001, 0f3f7ffffe, 0fbf800000 => a8800000
        fma.rm.f32 r, 0f3f800001, 0f3f7ffffe, 0f00000000 => 3f7fffff
        add.sat.f32 r, 0f7fc00000, 0f3f800000 => 0
        sub.f32 r, 0f7f800000, 0f7f800000 => 7fffffff
        div.rn.f32 r, 0f3f800000, 0f40400000 => 3eaaaaab
        div.rz.f32 r, 0f3f800000, 0f40400000 => 3eaaaaaa
        min.f32 r, 0f00000000, 0f80000000 => 80000000
        max.f32 r, 0f80000000, 0f00000000 => 0
        max.f32 r, 0f7fc00000, 0fbf800000 => bf800000
        max.NaN.f32 r, 0f7fc00000, 0fbf800000 => 7fffffff
        copysign.f32 r, 0f80000000, 0f40000000 => c0000000
        ex2.approx.ftz.f32 r, 0fc3000000 => 0
        lg2.approx.f32 r, 0f41000000 => 40400000
        tanh.approx.f32 r, 0fff800000 => bf800000
        fma.rn.f64 d, 2.0, 3.0, 1.0 => 401c000000000000
        add.f16x2 r, 0x7bff3c00, 0x7bff3c00 => 7c004000
        max.bf16x2 r, 0x7fc0bf80, 0x3f804000 => 3f804000
        fma.rn.f16x2 r, 0x40003c00, 0x40004000, 0x3c003c00 => 45004200
        rcp.approx.ftz.f32 r, 0f7f000000 => 0
        fma.rn.bf16 h, 0x3f81, 0x3f81, 0xbf82 => 3880",
    );
}

#[test]
fn conversions() {
    check(
        "cvt.s32.s8 r, 0x180 => ffffff80
        cvt.u64.s16 d, -1 => ffffffffffffffff
        cvt.u8.u32 h, 0x1ff => ff
        cvt.sat.u8.s32 r, -5 => 0
        cvt.rni.s32.f32 r, 2.5 => 2
        cvt.rmi.s32.f32 r, -2.5 => fffffffd
        cvt.rzi.u32.f32 r, -2.5 => 0
        cvt.rzi.s32.f32 r, 0f7f800000 => 7fffffff
        cvt.rzi.s32.f32 r, 0f7fc00000 => 0
        cvt.rpi.f32.f32 r, -0.5 => 80000000
        cvt.rn.f32.u32 r, -1 => 4f800000
        cvt.rz.f32.u64 r, -1 => 5f7fffff
        cvt.rn.f32.s64 r, 0x4000004000000001 => 5e800001
        cvt.rn.f16.f32 h, 65520.0 => 7c00
        cvt.rz.f16.f32 h, 65520.0 => 7bff
        cvt.rn.f16.f64 h, 0d3ff0020000000001 => 3c01
        cvt.rn.bf16.f32 h, 0f3f818000 => 3f82
        cvt.rn.bf16.f32 h, 0fffffffff => 7fff
        cvt.rn.relu.f16x2.f32 r, 1.0, -1.0 => 3c000000
        cvt.rna.tf32.f32 r, 0f3f801000 => 3f802000
        cvt.f32.f16 r, 1 => 33800000",
    );
}

#[test]
fn narrow_loads_fill_their_register_and_atomics_take_turns() {
    check(
        "st.u8 [at+1], 0x80; ld.s8 d, [at+1] => ffffffffffffff80
        st.v2.u16 [at], {1, 0x8000}; ld.global.u16 r, [at+2] => 8000
        st.v4.u8 [at+4], {1, 2, 3, 4}; ld.u64 d, [at] => 403020100000000
        red.global.add.u32 [%array], lane; ld.u32 r, [%array] => 1f0
        red.min.s64 [at], -3; atom.cas.b64 d, [at], -3, 9; ld.u64 d, [at] => 9",
    );
}

#[test]
fn lanes_exchange_values() {
    let check = |code, expected: fn(u64) -> u64| {
        assert_eq!(lanes(code, 'r'), (0..32).map(expected).collect::<Vec<_>>(), "{code}");
    };
    check("shfl.sync.up.b32 r, lane, 3, 0, -1", |l| if l < 3 { l } else { l - 3 });
    check("shfl.sync.down.b32 r, lane, 3, 0x181f, -1", |l| if l % 8 > 4 { l } else { l + 3 });
    check("shfl.sync.down.b32 r|p, lane, 3, 31, -1; selp.b32 r, 1, 0, p", |l| (l < 29).into());
    check("shfl.sync.idx.b32 r, lane, 5, 0x1c1f, -1", |l| l / 4 * 4 + 1);
    check("setp.lt.u32 p, lane, 4; vote.sync.ballot.b32 r, !p, -1", |_| 0xffff_fff0);
    check(
        "setp.lt.u32 p, lane, 16; selp.b32 r, 0xffff, 0xffff0000, p;
        setp.lt.u32 p, lane, 20; vote.sync.all.pred p, p, r; selp.b32 r, 1, 0, p",
        |l| (l < 16).into(),
    );
    check("rem.u32 r, lane, 4; match.any.sync.b32 r, r, -1", |l| 0x1111_1111 << (l % 4));
    check("redux.sync.add.u32 r, lane, -1", |_| 496);
    check("sub.s32 r, lane, 3; redux.sync.min.s32 r, r, -1", |_| 0xffff_fffd);
    // The arm after the meeting place still runs before it.
    check(
        "rem.u32 r, lane, 3; table: .branchtargets meet, near, far; brx.idx r, table;
        near: mov.u32 r, 10;
        meet: activemask.b32 lane; add.u32 r, r, lane; bra done;
        far: mov.u32 r, 20; bra meet;
        done: add.u32 r, r, 1",
        |l| l % 3 * 10,
    );
}

#[test]
fn stmatrix_gives_each_row_the_registers_of_four_lanes() {
    // Value `h` of lane `l` in matrix `m` is 64m + 2l + h. Lane `l` then reads word `l` of a matrix.
    let stored = |form: &str, registers: &str, matrix: u64| {
        let code = format!(
            ".shared .align 16 .b8 tile[512]; .reg .b32 s, m<4>;
            mad.lo.u32 m0, lane, 0x20002, 0x10000; add.u32 m1, m0, 0x400040;
            add.u32 m2, m1, 0x400040; add.u32 m3, m2, 0x400040; mad.lo.u32 s, lane, 16, tile;
            stmatrix.sync.aligned.m8n8.{form}.shared.b16 [s], {{{registers}}}; bar.warp.sync -1;
            mad.lo.u32 s, lane, 4, tile; ld.shared.u32 r, [s+{}]",
            128 * matrix
        );
        lanes(&code, 'r')
    };
    let pairs = |first: fn(u64) -> u64, apart: u64| -> Vec<u64> {
        (0..32).map(|l| first(l) | (first(l) + apart) << 16).collect()
    };
    assert_eq!(stored("x4", "m0, m1, m2, m3", 3), pairs(|l| 192 + 2 * l, 1));
    assert_eq!(stored("x2.trans", "m0, m1", 1), pairs(|l| 64 + l % 4 * 16 + l / 4, 8));
    assert_eq!(stored("x1", "m0", 1), [0xffff_ffff; 32]);
}

#[test]
fn conversions_to_fp8_clamp_and_put_the_first_number_high() {
    check(
        "cvt.rn.satfinite.e4m3x2.f32 h, 0f3F800000, 0fC0000000 => 38c0
        cvt.rn.satfinite.e5m2x2.f32 h, 0f3F800000, 0f80000000 => 3c80
        cvt.rn.satfinite.e4m3x2.f32 h, 0f7F800000, 0f7FC00000 => 7e7f
        cvt.rn.satfinite.e5m2x2.f32 h, 0fFF800000, 0f37800000 => fb01",
    );
}
