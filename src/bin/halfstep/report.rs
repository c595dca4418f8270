//! `halfstep report`: redrawing and joining finished runs.

use std::path::PathBuf;

use anyhow::anyhow;
use halfstep::lab::{self, Comparison};

use crate::folder::REPORT;
use crate::{Failure, hardware, streams};

#[derive(clap::Args)]
#[command(mut_args = crate::train::hiding(&["device", "threads"]))]
pub struct Flags {
    /// The folder of a finished run, or of compare or sweep. It is only read
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    /// A folder for report.html, the SVG figures and the CSV tables, or a name that ends in .html for the page alone. No file is ever replaced [default: a new folder under reports/]
    #[arg(long, value_name = "DIR|FILE.html")]
    out: Option<PathBuf>,
    /// The report's heading
    #[arg(long)]
    title: Option<String>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// Every subcommand accepts these flags, though a report needs no device.
    #[command(flatten)]
    _hardware: hardware::Flags,
}

pub fn run(flags: &Flags) -> Result<(), Failure> {
    let mut table = Comparison::read(&flags.runs)?;
    table.title = flags.title.clone().unwrap_or(table.title);
    let mut runs = table.variants.iter().flat_map(|variant| &variant.runs);
    // A single run gets the report that it wrote itself, and not a comparison with one row.
    let mut single = runs.next().filter(|_| runs.next().is_none()).cloned();
    if let (Some(run), Some(title)) = (&mut single, &flags.title) {
        run.name.clone_from(title);
    }

    let out = flags.out.clone().map_or_else(|| lab::new_folder("reports"), Ok)?;
    let page = if out.extension().is_some_and(|end| end.eq_ignore_ascii_case("html")) {
        if out.symlink_metadata().is_ok() {
            return Err(anyhow!("{} already exists; choose another --out", out.display()).into());
        }
        single.map_or_else(|| table.write_report(&out), |run| run.write_report(&out))?;
        out
    } else {
        single.map_or_else(|| table.export(&out), |run| run.export(&out))?;
        say!("The figures and the numbers are in {}", out.display());
        out.join(REPORT)
    };
    streams::show_as(flags.json, &table, &table);
    table.notes.iter().for_each(|note| say!("note: {note}"));
    say!("The report is {}", page.display());
    Ok(())
}
