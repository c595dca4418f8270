//! The file of counts: a JSON line for each host call, and for each kernel that has run.

use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use crate::exec::Counts;
use crate::{Result, Status};

/// A file that is only appended to, a whole line at a time and with no buffer.
#[derive(Clone, Debug)]
pub struct Log(Arc<File>);

/// Kernel names are PTX identifiers, which need no escapes.
pub enum Line<'a> {
    /// A call by its name, and the size of what it copied or allocated.
    Bytes(&'static str, usize),
    Launch(&'a str),
    GraphLaunch(usize),
    Kernel(&'a str, &'a Counts),
}

impl Log {
    pub fn open(path: &Path) -> Result<Log> {
        let file = File::options().append(true).create(true).open(path).map_err(|error| {
            Status::InvalidValue.because(format!("cannot write counts to {path:?}: {error}"))
        })?;
        Ok(Log(Arc::new(file)))
    }

    pub(crate) fn append(&self, line: Line) -> Result<()> {
        let fields = match line {
            Line::Bytes(call, bytes) => format!(r#""call":"{call}","bytes":{bytes}"#),
            Line::Launch(kernel) => format!(r#""call":"launch","kernel":"{kernel}""#),
            Line::GraphLaunch(kernels) => format!(r#""call":"graph_launch","kernels":{kernels}"#),
            Line::Kernel(kernel, counts) => {
                let lines: Vec<_> = counts.conflict_lines.iter().map(usize::to_string).collect();
                let lines = format!("[{}]", lines.join(","));
                let fields: [(_, &dyn Display); _] = [
                    ("blocks", &counts.blocks),
                    ("shared_requests", &counts.shared_requests),
                    ("bank_conflicts", &counts.bank_conflicts),
                    ("conflict_lines", &lines),
                    ("global_requests", &counts.global_requests),
                    ("sectors", &counts.sectors),
                    ("bytes_asked", &counts.bytes_asked),
                    ("bytes_wide", &counts.bytes_wide),
                    ("bytes_moved", &counts.bytes_moved),
                    ("most_loads", &counts.most_loads),
                    ("wgmma", &counts.wgmma),
                    ("fp8_products", &counts.fp8_products),
                    ("tma_copies", &counts.tma_copies),
                    ("tma_bytes_read", &counts.tma_bytes_read),
                    ("barrier_phases", &counts.barrier_phases),
                ];
                let fields = fields.map(|(key, value)| format!(r#""{key}":{value}"#)).join(",");
                format!(r#""kernel":"{kernel}",{fields}"#)
            }
        };
        (&*self.0)
            .write_all(format!("{{{fields}}}\n").as_bytes())
            .map_err(|error| Status::InvalidValue.because(format!("cannot write counts: {error}")))
    }
}
