// The arguments of a convolution, which is an implicit matmul: its left operand is the matrix of
// the images' windows, which is never stored. That matrix has a row for each window, and a column
// for each channel of each tap. The images are [batch, height, width, groups, channels], so the
// channels of a tap are adjacent in memory.
//
// The forward pass and the images' gradient sum along the rows of that matrix. The weight's
// gradient sums down its columns, so there the operand is its transpose. The groups are the batch
// of the matmul.
#pragma once

#include "gemm.cuh"

// A divisor with its reciprocal, which makes a division of a number below 2³¹ three instructions.
struct Divisor {
    u32 value, multiplier, shift;

    // Removes the innermost axis, of this length, from a flat index, and returns the index along
    // it.
    DEVICE i32 pop(u32& flat) const {
        const u32 quotient = (__umulhi(flat, multiplier) + flat) >> shift;
        const u32 index = flat - quotient * value;
        flat = quotient;
        return index;
    }
};

struct Pair {
    i32 y, x;
};

// The top left pixel of a window, which may lie in the padding, and the index of its image.
struct Corner {
    i32 image, y, x;
};

// A column of the matrix of windows. Its pixel is y rows and x columns from a window's corner.
struct Tap {
    i32 y, x, channel;
};

// This struct mirrors `Windows` in src/ops/matmul/, which describes the fields.
struct Windows {
    Divisor across, down, channels, taps_across;
    Pair image, stride, dilation, first_corner;
    u32 last_tap, is_flipped;
    u32 pitch[3];
    u32 is_scattered;

    DEVICE Corner corner(u32 row) const {
        const i32 x = across.pop(row);
        const i32 y = down.pop(row);
        return {i32(row), first_corner.y + y * stride.y, first_corner.x + x * stride.x};
    }

    DEVICE Tap tap(u32 column) const {
        const i32 channel = channels.pop(column);
        u32 tap = is_flipped ? last_tap - column : column;
        const i32 x = taps_across.pop(tap);
        return {i32(tap * dilation.y), x * dilation.x, channel};
    }

    DEVICE bool is_inside(Corner corner, Tap tap) const {
        return u32(corner.y + tap.y) < image.y && u32(corner.x + tap.x) < image.x;
    }

    // Returns the index of a pixel among those of all images.
    DEVICE u32 pixel(Corner corner, Tap tap) const {
        return (u32(corner.image) * image.y + corner.y + tap.y) * image.x + corner.x + tap.x;
    }
};

// Here `a` holds the images, with a row for each pixel. The epilogue can only add a bias, which
// has n elements for each group.
struct Convolution : Gemm {
    Windows windows;

    DEVICE EpilogueKind epilogue_kind() const { return EpilogueKind::STORE; }
    DEVICE const f32* bias_of(u32 group) const { return bias + group * n; }

    DEVICE u32 rows_skipped(int row) const {
        if (!windows.is_scattered) {
            return 0;
        }
        u32 image = row;
        const u32 x = windows.across.pop(image);
        const u32 y = windows.down.pop(image);
        return image * windows.pitch[0] + y * windows.pitch[1] + x * windows.pitch[2] - row;
    }
};
