//! Where the windows of a convolution lie, for the CPU's kernels.
//!
//! Think of one channel of all the images, each with its padding, as one long array. A tap of a
//! window then lies at the window's corner plus the tap's offset. A [`Band`] is the part of that
//! array that some consecutive windows cover, and is all that a kernel copies.

use std::ops::Range;

use super::Geometry;

/// How windows move along one axis, from a source to a target.
#[derive(Clone)]
struct Axis {
    /// The length of the source, without padding.
    source: usize,
    /// The place in the source at which the padded source starts.
    origin: isize,
    /// The index of each tap in the weight, with its distance from the window's corner.
    taps: Vec<(usize, usize)>,
    windows: usize,
    stride: usize,
    /// The length of the target.
    target: usize,
    /// Window `i` gives pixel `phase` + `i`·`spacing` of the target.
    phase: usize,
    spacing: usize,
}

impl Axis {
    fn forward(g: &Geometry, i: usize) -> Self {
        Self {
            source: g.image[i],
            origin: -(g.padding[i] as isize),
            taps: (0..g.size[i]).map(|tap| (tap, tap * g.dilation[i])).collect(),
            windows: g.out[i],
            stride: g.stride[i],
            target: g.out[i],
            phase: 0,
            spacing: 1,
        }
    }

    /// The pixels of the image that are whole strides from pixel `phase` lie under the same taps.
    /// So their gradients are a convolution of the result's gradient with those taps, at stride 1.
    fn backward(g: &Geometry, i: usize, phase: usize) -> Self {
        let stride = g.stride[i] as isize;
        let shift = |tap: usize| {
            let corner = (phase + g.padding[i]) as isize - (tap * g.dilation[i]) as isize;
            (corner % stride == 0).then_some((tap, corner / stride))
        };
        let shifts = (0..g.size[i]).filter_map(shift);
        let origin = shifts.clone().map(|(_, shift)| shift).min().unwrap_or(0);
        Self {
            source: g.out[i],
            origin,
            taps: shifts.map(|(tap, shift)| (tap, shift.abs_diff(origin))).collect(),
            windows: (g.image[i] - phase).div_ceil(g.stride[i]),
            stride: 1,
            target: g.image[i],
            phase,
            spacing: g.stride[i],
        }
    }

    /// The distance from a window's corner to its farthest tap.
    fn reach(&self) -> usize {
        self.taps.iter().map(|&(_, offset)| offset).max().unwrap_or(0)
    }

    /// The length of the padded source, up to the last tap of the last window.
    fn padded(&self) -> usize {
        (self.windows - 1) * self.stride + self.reach() + 1
    }
}

/// One passage of windows over a source of `[batch, groups · inputs, height, width]`, which gives
/// pixels of a target of `[batch, groups · outputs, height, width]`. Both are contiguous.
pub(super) struct Sweep {
    pub batch: usize,
    pub groups: usize,
    /// The number of the source's channels in a group.
    pub inputs: usize,
    /// The number of the target's channels in a group.
    pub outputs: usize,
    /// Whether the source's channels are the first axis of the weight, and not the second.
    pub is_backward: bool,
    axes: [Axis; 2],
}

/// Consecutive pixels, which start at `tensor` in a tensor's first channel and at `buffer` in a
/// kernel's buffer.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub tensor: usize,
    pub buffer: usize,
    pub len: usize,
}

/// The part of a padded channel that some consecutive windows cover.
pub(super) struct Band {
    pub len: usize,
    /// Where each window starts in the band.
    pub corners: Vec<usize>,
    /// The source's pixels in the band. The rest of the band is padding.
    pub source: Vec<Segment>,
    /// The target's pixel of each window. In the tensor they are [`Sweep::spacing`] apart.
    pub target: Vec<Segment>,
}

impl Sweep {
    /// The sweep from the image to the result.
    pub fn forward(g: &Geometry) -> Self {
        Self {
            batch: g.batch,
            groups: g.groups,
            inputs: g.channels / g.groups,
            outputs: g.outputs / g.groups,
            is_backward: false,
            axes: [0, 1].map(|i| Axis::forward(g, i)),
        }
    }

    /// The sweeps from the result's gradient to the image's. Each pixel is in the target of one.
    pub fn backward(g: &Geometry) -> impl Iterator<Item = Self> {
        let phases =
            move |i| (0..usize::min(g.stride[i], g.image[i])).map(move |x| Axis::backward(g, i, x));
        let sweep = move |axes| Self {
            batch: g.batch,
            groups: g.groups,
            inputs: g.outputs / g.groups,
            outputs: g.channels / g.groups,
            is_backward: true,
            axes,
        };
        phases(0).flat_map(move |down| phases(1).map(move |across| sweep([down.clone(), across])))
    }

    /// The number of windows in the batch.
    pub fn windows(&self) -> usize {
        self.batch * self.axes[0].windows * self.axes[1].windows
    }

    /// The number of taps of a window, in one channel.
    pub fn taps(&self) -> usize {
        self.axes[0].taps.len() * self.axes[1].taps.len()
    }

    /// The number of pixels in one channel of one image of the source.
    pub fn source_plane(&self) -> usize {
        self.axes[0].source * self.axes[1].source
    }

    /// The number of pixels in one channel of one image of the target.
    pub fn target_plane(&self) -> usize {
        self.axes[0].target * self.axes[1].target
    }

    /// The distance in the target between the pixels of neighbouring windows in a row.
    pub fn spacing(&self) -> usize {
        self.axes[1].spacing
    }

    /// The number of pixels by which each further window lengthens a band, on average.
    pub fn pixels_per_window(&self) -> f64 {
        self.axes.iter().map(|axis| axis.padded() as f64 / axis.windows as f64).product()
    }

    /// The length of the band of one window.
    pub fn window_len(&self) -> usize {
        self.axes[0].reach() * self.axes[1].padded() + self.axes[1].reach() + 1
    }

    /// The index of each tap in a filter that is `width` taps wide.
    pub fn tap_indices(&self, width: usize) -> Vec<usize> {
        let [down, across] = &self.axes;
        down.taps.iter().flat_map(|y| across.taps.iter().map(move |x| y.0 * width + x.0)).collect()
    }

    /// The offset of each tap of each of `channels`, whose bands lie `stride` apart.
    pub fn tap_offsets(&self, channels: usize, stride: usize) -> Vec<usize> {
        let [down, across] = &self.axes;
        let width = across.padded();
        let mut offsets = Vec::with_capacity(channels * self.taps());
        for channel in 0..channels {
            for (_, y) in &down.taps {
                offsets.extend(across.taps.iter().map(|(_, x)| channel * stride + y * width + x));
            }
        }
        offsets
    }

    /// Finds the band of these windows, of which there must be at least one.
    pub fn band(&self, windows: Range<usize>) -> Band {
        let [down, across] = &self.axes;
        let [height, width] = [down.padded(), across.padded()];
        let mut corners = Vec::with_capacity(windows.len());
        let mut target = Vec::new();
        for row in windows.start / across.windows..windows.end.div_ceil(across.windows) {
            let image = row / down.windows;
            let y = row % down.windows;
            let first = row * across.windows;
            let xs = windows.start.saturating_sub(first)..across.windows.min(windows.end - first);
            let tensor = image * self.groups * self.outputs * self.target_plane()
                + (down.phase + y * down.spacing) * across.target
                + (across.phase + xs.start * across.spacing);
            let segment = Segment { tensor, buffer: corners.len(), len: xs.len() };
            segment.append(&mut target, across.spacing);
            let left = (image * height + y * down.stride) * width;
            corners.extend(xs.map(|x| left + x * across.stride));
        }
        let start = corners[0];
        let end = corners[corners.len() - 1] + self.window_len();
        corners.iter_mut().for_each(|corner| *corner -= start);

        let mut source = Vec::new();
        for row in start / width..end.div_ceil(width) {
            let y = (row % height).checked_add_signed(down.origin).filter(|&y| y < down.source);
            // The row's first pixel would lie here, though the padded row may leave it out.
            let left = (row * width) as isize - across.origin;
            let from = left.max(start.max(row * width) as isize);
            let to = (left + across.source as isize).min(end.min((row + 1) * width) as isize);
            let Some(y) = y.filter(|_| from < to) else { continue };
            let image = row / height * self.groups * self.inputs * self.source_plane();
            let tensor = image + y * across.source + from.abs_diff(left);
            let segment = Segment { tensor, buffer: from as usize - start, len: to.abs_diff(from) };
            segment.append(&mut source, 1);
        }
        Band { len: end - start, corners, source, target }
    }
}

impl Segment {
    /// Adds this segment to the last of `segments` if it continues that, and otherwise after it.
    fn append(self, segments: &mut Vec<Self>, spacing: usize) {
        let follows = |x: &Self| [x.tensor + x.len * spacing, x.buffer + x.len];
        match segments.last_mut() {
            Some(last) if follows(last) == [self.tensor, self.buffer] => last.len += self.len,
            _ => segments.push(self),
        }
    }
}
