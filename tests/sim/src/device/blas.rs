//! The stand-in for cuBLAS: its handles, and a matrix product in plain host loops.

use super::{Device, Stream, Work, invalid_handle};
use crate::exec::Global;
use crate::format::{Format, Rounding};
use crate::fp8::Fp8;
use crate::{Result, Status};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Blas(usize);

/// A column-major matrix, of a shape that is given as it enters the product.
pub struct Matrix {
    pub address: u64,
    pub format: Format,
    /// If the elements are FP8 codes instead: their format, and the address of their scale or 0.
    pub fp8: Option<(Fp8, u64)>,
    pub rows: usize,
    pub columns: usize,
    /// Whether memory holds the transpose.
    pub transposed: bool,
    pub leading: usize,
}

/// C = alpha·A·B + beta·C, summed in FP32.
pub struct Gemm {
    pub a: Matrix,
    pub b: Matrix,
    pub c: Matrix,
    pub alpha: f32,
    pub beta: f32,
    /// Whether A and B are rounded to TF32 first.
    pub tf32: bool,
}

impl Matrix {
    fn width(&self) -> usize {
        if self.fp8.is_some() {
            1
        } else if self.format == Format::F32 {
            4
        } else {
            2
        }
    }

    /// The bytes from its first element to its last.
    fn bytes<'a>(&self, global: &'a mut Global) -> Result<&'a mut [u8]> {
        let Matrix { address, rows, columns, leading, .. } = *self;
        let (height, count) = if self.transposed { (columns, rows) } else { (rows, columns) };
        let refuse = |report| Err(Status::InvalidValue.because(report));
        if leading < height.max(1) {
            return refuse(format!("a leading dimension of {leading} for columns of {height}"));
        }
        if address % self.width() as u64 != 0 {
            return refuse(format!("a matrix at the misaligned address {address:#x}"));
        }
        let span = if height * count == 0 { 0 } else { (count - 1) * leading + height };
        global.slice(address, span * self.width())
    }

    /// The offset of each element's bytes, column by column.
    fn offsets(&self) -> impl Iterator<Item = usize> {
        let (down, across) = if self.transposed { (self.leading, 1) } else { (1, self.leading) };
        (0..self.columns)
            .flat_map(move |j| (0..self.rows).map(move |i| (i * down + j * across) * self.width()))
    }

    fn read(&self, global: &mut Global) -> Result<Vec<f32>> {
        if let Some((format, scale)) = self.fp8 {
            let scale = match scale {
                0 => 1.0,
                address => bytemuck::pod_read_unaligned(global.slice(address, 4)?),
            };
            let codes = self.bytes(global)?;
            return Ok(self
                .offsets()
                .map(|at| format.table()[usize::from(codes[at])].0 * scale)
                .collect());
        }
        let bytes = self.bytes(global)?;
        let bits =
            |at| bytes[at..][..self.width()].iter().rfold(0, |x, &byte| x << 8 | u64::from(byte));
        Ok(self.offsets().map(|at| self.format.decode(bits(at)) as f32).collect())
    }
}

impl Gemm {
    /// As in BLAS, a term whose factor is zero is left out, NaNs and all.
    pub(super) fn run(&self, global: &mut Global) -> Result<()> {
        let [mut a, mut b, c] = [self.a.read(global)?, self.b.read(global)?, self.c.read(global)?];
        if self.tf32 {
            let round = |x: &mut f32| *x = Format::Tf32.round((*x).into(), Rounding::Away) as f32;
            a.iter_mut().chain(&mut b).for_each(round);
        }
        let (m, k, mut sums) = (self.a.rows, self.a.columns, vec![0f32; c.len()]);
        for (at, y) in b.into_iter().enumerate() {
            let (column, terms) = (&mut sums[at / k * m..][..m], &a[at % k * m..][..m]);
            column.iter_mut().zip(terms).for_each(|(sum, x)| *sum += x * y);
        }
        let scale = |factor: f32, x: f32| if factor == 0.0 { 0.0 } else { factor * x };
        let (format, width, bytes) = (self.c.format, self.c.width(), self.c.bytes(global)?);
        for ((at, sum), old) in self.c.offsets().zip(sums).zip(c) {
            let value = scale(self.alpha, sum) + scale(self.beta, old);
            let bits = format.encode(format.round(value.into(), Rounding::Nearest));
            bytes[at..][..width].copy_from_slice(&bits.to_le_bytes()[..width]);
        }
        Ok(())
    }
}

impl Device {
    /// The real library allocates here, which a capture may forbid.
    pub(crate) fn create_blas(&mut self) -> Result<Blas> {
        self.unsafe_in_capture("creating a cuBLAS handle")?;
        let blas = Blas(self.handle());
        self.blas.insert(blas, Stream::default());
        Ok(blas)
    }

    pub(crate) fn destroy_blas(&mut self, blas: Blas) -> Result<()> {
        self.blas.remove(&blas).ok_or_else(invalid_handle)?;
        self.synchronize_all()
    }

    pub(crate) fn set_blas_stream(&mut self, blas: Blas, stream: Stream) -> Result<()> {
        self.queue(stream)?;
        *self.blas.get_mut(&blas).ok_or_else(invalid_handle)? = stream;
        Ok(())
    }

    /// Queues a product on `stream`, or else on the handle's own.
    pub(crate) fn gemm(&mut self, blas: Blas, stream: Option<Stream>, gemm: Gemm) -> Result<()> {
        let stream = stream.unwrap_or(*self.blas.get(&blas).ok_or_else(invalid_handle)?);
        for matrix in [&gemm.a, &gemm.b, &gemm.c] {
            matrix.bytes(&mut self.global)?;
        }
        self.enqueue(stream, Work::Gemm(gemm))
    }
}
