//! A report's numbers as CSV files, each with one header and then one record to a line.

use std::fmt::Display;

use csv::{QuoteStyle, WriterBuilder};

use crate::lab::numerics::heatmap::LAYERS;
use crate::lab::sweep::pairing::PAIRED_METRICS;
use crate::lab::wording::printable;
use crate::lab::{Comparison, Outcome};

/// Writes one record, without its line break. The crate quotes all cells of a writer by one rule,
/// whereas these files quote text and nothing else, so each cell of text is first written alone.
fn record(cells: impl IntoIterator<Item = String>, quotes: QuoteStyle) -> String {
    let mut bytes = Vec::new();
    let mut writer =
        WriterBuilder::new().quote_style(quotes).buffer_capacity(256).from_writer(&mut bytes);
    writer.write_record(cells).expect("writing one record to memory cannot fail");
    drop(writer);
    bytes.pop();
    String::from_utf8_lossy(&bytes).into()
}

/// Writes a cell of text. A spreadsheet would run text that starts as a formula does, so that gets
/// an apostrophe first, unless it is a plain number.
fn text(text: &str) -> String {
    let text = printable(text);
    let is_number = text.parse().is_ok_and(f64::is_finite);
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    let guard = if is_formula && !is_number { "'" } else { "" };
    record([format!("{guard}{text}")], QuoteStyle::Always)
}

/// Writes a number with all its digits, or an empty cell if it is absent or not finite.
fn number(number: impl Into<Option<f64>>) -> String {
    number.into().filter(|x| x.is_finite()).map(|x| format!("{x:?}")).unwrap_or_default()
}

/// A CSV file as it is being written.
struct Table {
    name: &'static str,
    lines: Vec<String>,
}

impl Table {
    fn new(name: &'static str, header: impl Into<String>) -> Self {
        Self { name, lines: vec![header.into()] }
    }

    fn add(&mut self, cells: &[&dyn Display]) {
        self.lines.push(record(cells.iter().map(ToString::to_string), QuoteStyle::Never));
    }
}

/// Returns the name and the contents of each file that has a record.
fn files(tables: impl IntoIterator<Item = Table>) -> Vec<(String, String)> {
    let tables = tables.into_iter().filter(|table| table.lines.len() > 1);
    tables.map(|table| (format!("{}.csv", table.name), table.lines.join("\n") + "\n")).collect()
}

/// Makes the files about single runs. Each run comes with the name of its row in the report's
/// table, and with its final difference from FP32.
pub fn of_runs<'a>(
    all: impl IntoIterator<Item = (&'a str, &'a Outcome, Option<f64>)>,
) -> Vec<(String, String)> {
    let columns = "precision,simulated,loss,from_fp32,steps,skipped_steps,step_ms,peak_bytes,error";
    let mut runs = Table::new("runs", format!("run,seed,{columns}"));
    let mut settings = Table::new("settings", "run,seed,name,value");
    let mut curves = Table::new("curves", "run,seed,metric,step,value");
    let mut modules = Table::new("modules", "run,seed,figure,module,first_step,last_step,value");
    for (name, run, from_fp32) in all {
        let id = format!(
            "{},{}",
            text(name),
            run.setup.seed().map(|x| x.to_string()).unwrap_or_default()
        );
        runs.add(&[
            &id,
            &text(run.setup.get("precision").unwrap_or_default()),
            &run.simulated,
            &number(run.loss),
            &number(from_fp32),
            &run.steps,
            &run.skipped_steps,
            &number(run.step_ms),
            &run.peak_bytes,
            &text(run.error.as_deref().unwrap_or_default()),
        ]);
        run.setup.facts().for_each(|(name, value)| settings.add(&[&id, &text(name), &text(value)]));
        for (metric, curve) in &run.curves {
            let metric = text(metric);
            curve.spans.iter().for_each(|x| curves.add(&[&id, &metric, &x.step, &number(x.mean)]));
        }
        for column in &run.heatmap.columns {
            let [first, last] = column.steps;
            for (module, cells) in run.heatmap.modules.iter().zip(&column.cells) {
                for (layer, value) in LAYERS.iter().zip(cells).filter_map(|(x, y)| Some((x, (*y)?)))
                {
                    modules.add(&[&id, &text(layer), &text(module), &first, &last, &value]);
                }
            }
        }
    }
    files([runs, settings, curves, modules])
}

/// Makes the files of a comparison: its table, its differences from FP32, and those of its runs.
pub fn of_comparison(Comparison { variants, shown, .. }: &Comparison) -> Vec<(String, String)> {
    let header = "run,seeds,simulated,loss,from_fp32,least_from_fp32,greatest_from_fp32,\
        seed_spread,skipped_steps,step_ms,peak_bytes,findings";
    let own: String = shown.iter().map(|metric| format!(",{}", text(metric))).collect();
    let mut results = Table::new("results", format!("{header}{own}"));
    let mut differences = Table::new("differences", "run,metric,step,seeds,mean,least,greatest");
    let mut runs = Vec::new();
    for variant in variants {
        let name = text(&variant.name);
        let own = shown.iter().map(|metric| format!(",{}", number(variant.last(metric))));
        results.add(&[
            &name,
            &variant.runs.len(),
            &variant.simulated,
            &number(variant.loss),
            &number(variant.from_fp32),
            &number(variant.from_fp32_range.map(|[least, _]| least)),
            &number(variant.from_fp32_range.map(|[_, greatest]| greatest)),
            &number(variant.seed_spread),
            &variant.skipped_steps,
            &number(variant.step_ms),
            &variant.peak_bytes,
            &(text(&variant.verdict()) + &String::from_iter(own)),
        ]);
        for (metric, spans) in PAIRED_METRICS.iter().zip(&variant.paired.curves) {
            for span in spans {
                let [mean, least, greatest] = [span.mean, span.min, span.max].map(number);
                differences.add(&[
                    &name,
                    &text(metric),
                    &span.step,
                    &span.count,
                    &mean,
                    &least,
                    &greatest,
                ]);
            }
        }
        let each = variant.runs.iter().zip(&variant.paired.by_run);
        runs.extend(each.map(|(run, &from_fp32)| (&*variant.name, run, from_fp32)));
    }
    [files([results, differences]), of_runs(runs)].concat()
}
