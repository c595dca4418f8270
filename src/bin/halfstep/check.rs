//! `halfstep check`: runs the table of ops on a device. The tests run the same table.

use std::io::read_to_string;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use halfstep::check::{self, Outcome};
use halfstep::{Device, Precision};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use wait_timeout::ChildExt;

use crate::{Failure, hardware};

#[derive(clap::Args)]
pub struct Flags {
    /// Print the names of the ops, and check none
    #[arg(long)]
    list: bool,
    /// Check one op, in this process
    #[arg(long, value_name = "OP")]
    only: Option<String>,
    /// Seconds after which an op's check on a GPU counts as hung
    #[arg(long, default_value_t = 600)]
    time_limit: u32,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// Only open the device, and describe it in JSON for a parent process
    #[arg(long, hide = true)]
    describe: bool,
    #[command(flatten)]
    hardware: hardware::Flags,
}

/// The part of a child's JSON report that the parent reads.
#[derive(Deserialize)]
struct Report {
    ops: [Outcome; 1],
}

/// The device that is checked.
#[derive(Serialize, Deserialize)]
struct Subject {
    device: String,
    hardware: String,
    /// Why BF16 and TF32 cannot be checked, if they cannot.
    limitation: Option<String>,
}

impl Subject {
    fn open(flags: &Flags) -> Result<Self> {
        let device = flags.hardware.open()?;
        device.bypass_pool()?;
        let limitation = device.require(Precision::BF16).err().map(|why| why.to_string());
        Ok(Self { device: device.to_string(), hardware: device.describe()?, limitation })
    }

    /// Describes the device, but opens a GPU only in a child process. In exclusive-process mode, a
    /// context in this process would keep out the children that check the ops.
    fn find(flags: &Flags) -> Result<Self> {
        let device = flags.hardware.choose()?;
        if device == Some(Device::Cpu) || flags.only.is_some() {
            return Self::open(flags);
        }
        let device = device.map_or("auto".into(), |device| device.to_string());
        let found: Result<Self, String> = ask_child(&["--describe"], &device, DESCRIBE_SECONDS)?;
        let found = found.map_err(anyhow::Error::msg)?;
        if found.device.parse::<Device>()? == Device::Cpu {
            Device::Cpu.bypass_pool()?;
        }
        Ok(found)
    }
}

/// A driver that takes longer than this to open a GPU is taken to have hung.
const DESCRIBE_SECONDS: u32 = 600;

/// Runs `halfstep check` with these arguments, and reads the JSON that it prints.
fn ask_child<T: DeserializeOwned>(arguments: &[&str], device: &str, seconds: u32) -> Result<T> {
    let mut child = Command::new(std::env::current_exe()?)
        .args(["check", "--json", "--device", device])
        .args(["--threads", &halfstep::threads().to_string()])
        .args(arguments)
        .stdout(Stdio::piped())
        .spawn()?;
    let output = child.stdout.take().context("no output")?;
    let reader = std::thread::spawn(|| read_to_string(output));
    let Some(status) = child.wait_timeout(Duration::from_secs(seconds.into()))? else {
        child.kill()?;
        // The next child may be refused the GPU until this one has gone.
        child.wait_timeout(Duration::from_secs(30))?;
        bail!("no result after {seconds} s");
    };
    let output = reader.join().map_err(|_| anyhow!("cannot read the output"))??;
    serde_json::from_str(&output).ok().with_context(|| format!("the check ended with {status}"))
}

/// Checks an op in a child process. On a GPU each op needs one, because a fault spoils its whole
/// process and a hang never returns.
fn in_child(op: &str, device: Device, seconds: u32) -> Outcome {
    let report = ask_child::<Report>(&["--only", op], &device.to_string(), seconds);
    report.map(|Report { ops: [outcome] }| outcome).unwrap_or_else(|error| {
        let mut lost = Outcome::default();
        lost.op = op.into();
        lost.failures.push(format!("{error:#}"));
        lost
    })
}

pub fn run(flags: &Flags) -> Result<(), Failure> {
    if flags.describe {
        let subject = Subject::open(flags).map_err(|error| format!("{error:#}"));
        show!("{}", json!(subject));
        return Ok(());
    }
    let mut ops = check::ops();
    if flags.list {
        show!("{}", ops.join("\n"));
        return Ok(());
    }
    if let Some(only) = &flags.only {
        let unknown = || format!("there is no op {only:?}; choose from {}", ops.join(", "));
        ops = vec![*ops.iter().find(|op| *op == only).with_context(unknown)?];
    }
    let Subject { device, hardware, limitation } = Subject::find(flags)?;
    let device: Device = device.parse()?;
    if let Some(why) = limitation.filter(|_| flags.only.is_none()) {
        say!("SKIPPED in bf16 and tf32: {why}");
    }
    if !flags.json {
        show!("{device}: {hardware}\n{:<14} cases  error/tolerance", "op");
    }
    let mut outcomes = Vec::new();
    for op in ops {
        let outcome = if device == Device::Cpu || flags.only.is_some() {
            check::op(op, device)?
        } else {
            in_child(op, device, flags.time_limit)
        };
        if !flags.json {
            let verdict = if outcome.failures.is_empty() { "ok" } else { "FAILED" };
            show!("{op:<14} {:>5}  {:>15.2}  {verdict}", outcome.cases, outcome.worst);
            outcome.failures.iter().for_each(|failure| show!("    {failure}"));
        }
        outcomes.push(outcome);
    }
    if flags.json {
        show!(
            "{:#}",
            json!({ "device": device.to_string(), "hardware": hardware, "ops": outcomes })
        );
    }
    let failed: Vec<_> =
        outcomes.iter().filter(|op| !op.failures.is_empty()).map(|op| &op.op[..]).collect();
    if failed.is_empty() {
        return Ok(());
    }
    Err(Failure::Run(anyhow!("failed on {device}: {}", failed.join(", "))))
}
