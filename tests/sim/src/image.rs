//! Opens what `cuModuleLoadData` is given, and refuses what the card or its driver could not run.

use std::collections::HashMap;

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, SymbolIndex};

use crate::{Error, Gpu, Result, Status};

pub const FATBIN_MAGIC: [u8; 4] = 0xBA55_ED50_u32.to_le_bytes();
pub const FATBIN_HEADER: usize = 16;
const PTX: usize = 1;
const CUBIN: usize = 2;

pub struct Image {
    pub ptx: String,
    /// Registers per thread by kernel. Empty without machine code.
    pub registers: HashMap<String, u32>,
}

struct Entry<'a> {
    kind: usize,
    arch: u32,
    payload: &'a [u8],
}

impl Image {
    pub fn open(bytes: &[u8], gpu: &Gpu) -> Result<Image> {
        if !bytes.starts_with(&FATBIN_MAGIC) {
            let ptx = text(bytes)?;
            check_jit(ptx, gpu)?;
            return Ok(Image { ptx: ptx.into(), registers: HashMap::new() });
        }
        let entries = entries(bytes).ok_or_else(|| invalid("the fatbin is cut short"))?;
        let newest = |kind| {
            entries.iter().filter(|e| e.kind == kind && e.arch <= gpu.arch).max_by_key(|e| e.arch)
        };
        let Some(ptx) = newest(PTX) else {
            let report = format!("the fatbin has no PTX for sm_{} or older", gpu.arch);
            return Err(Status::NoBinaryForGpu.because(report));
        };
        let (ptx, cubin) = (text(ptx.payload)?, newest(CUBIN));
        // Machine code runs within its card's generation, on any driver of its toolkit's major
        // version. Failing that, the driver compiles the PTX.
        let native = cubin.is_some_and(|cubin| cubin.arch / 10 == gpu.arch / 10);
        if !native || toolkit(ptx)? / 1000 > gpu.driver / 1000 {
            check_jit(ptx, gpu)?;
        }
        let registers = cubin.map_or(Some(HashMap::new()), |cubin| registers(cubin.payload));
        let registers = registers.ok_or_else(|| invalid("the machine code is unreadable"))?;
        Ok(Image { ptx: ptx.into(), registers })
    }
}

fn invalid(report: &str) -> Error {
    Status::InvalidImage.because(report)
}

/// A little-endian number of `size` bytes.
fn field(bytes: &[u8], at: usize, size: usize) -> Option<usize> {
    Some(bytes.get(at..at + size)?.iter().rfold(0, |n, &byte| n << 8 | usize::from(byte)))
}

/// The size of a whole fatbin, from its header.
pub fn fatbin_size(header: &[u8]) -> Option<usize> {
    field(header, 8, 8)?.checked_add(FATBIN_HEADER)
}

fn entries(fatbin: &[u8]) -> Option<Vec<Entry<'_>>> {
    let mut rest = fatbin.get(FATBIN_HEADER..fatbin_size(fatbin)?)?;
    let mut entries = Vec::new();
    while !rest.is_empty() {
        let header = field(rest, 4, 4).filter(|&size| size > 0)?;
        let (payload, next) = rest.get(header..)?.split_at_checked(field(rest, 8, 8)?)?;
        entries.push(Entry { kind: field(rest, 0, 2)?, arch: field(rest, 28, 4)? as u32, payload });
        rest = next;
    }
    Some(entries)
}

fn text(bytes: &[u8]) -> Result<&str> {
    let text = str::from_utf8(bytes).ok().filter(|text| text.contains(".version"));
    let text = text.ok_or_else(|| invalid("expected PTX or a fatbin built with --no-compress"))?;
    Ok(text.trim_end_matches('\0'))
}

/// The word after a directive in the head of a PTX file.
fn directive<'a>(ptx: &'a str, name: &str) -> Option<&'a str> {
    ptx.lines().find_map(|line| line.trim().strip_prefix(name))?.split([' ', ',']).nth(1)
}

/// The CUDA release that introduced this PTX's version, counted as drivers are.
fn toolkit(ptx: &str) -> Result<u32> {
    let version = directive(ptx, ".version").and_then(|version| version.split_once('.'));
    match version.map(|(major, minor)| (major.parse::<u32>(), minor.parse::<u32>())) {
        // CUDA 12.6 brought no new PTX version.
        Some((Ok(8), Ok(minor @ 6..))) => Ok(12000 + (minor + 1) * 10),
        Some((Ok(major), Ok(minor))) => Ok((major + 4) * 1000 + minor * 10),
        _ => Err(Status::InvalidPtx.because("the PTX has no .version")),
    }
}

fn check_jit(ptx: &str, gpu: &Gpu) -> Result<()> {
    let needed = toolkit(ptx)?;
    if needed > gpu.driver {
        let report = format!("the PTX needs driver {needed}, and this is {}", gpu.driver);
        return Err(Status::UnsupportedPtxVersion.because(report));
    }
    let target = directive(ptx, ".target").unwrap_or("no target");
    let digits = target.trim_start_matches("sm_");
    let runs = match digits.strip_suffix('a') {
        Some(digits) => digits.parse() == Ok(gpu.arch),
        None => digits.parse().is_ok_and(|arch: u32| arch <= gpu.arch),
    };
    if !runs {
        let report = format!("PTX for {target} does not run on sm_{}", gpu.arch);
        return Err(Status::InvalidPtx.because(report));
    }
    Ok(())
}

/// Reads the register counts among a cubin's `.nv.info` records.
fn registers(cubin: &[u8]) -> Option<HashMap<String, u32>> {
    const SIZED: u8 = 4;
    const REGISTER_COUNT: u8 = 0x2f;
    let elf = ElfFile64::<LittleEndian>::parse(cubin).ok()?;
    let mut records = elf.section_by_name(".nv.info").map_or(Ok(&[][..]), |s| s.data()).ok()?;
    let mut counts = HashMap::new();
    while let [format, attribute, ..] = *records {
        if (format, attribute) == (SIZED, REGISTER_COUNT) {
            let kernel = elf.symbol_by_index(SymbolIndex(field(records, 4, 4)?)).ok()?;
            counts.insert(kernel.name().ok()?.to_string(), field(records, 8, 4)? as u32);
        }
        let size = if format == SIZED { field(records, 2, 2)? } else { 0 };
        records = records.get(4 + size..)?;
    }
    Some(counts)
}
