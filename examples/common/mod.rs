//! The flags that every example takes.

use halfstep::{Device, Precision};

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

#[allow(dead_code)]
pub struct Flags {
    pub precision: Precision,
    pub device: Device,
    /// The file or folder of data, for the examples that take one.
    pub path: Option<String>,
}

pub fn flags() -> Outcome<Flags> {
    const USAGE: &str =
        "the flags are --precision RECIPE, such as bf16, and --device auto|cpu|cuda[:N]";
    let mut precision = None;
    let mut device = None;
    let mut path = None;
    let mut words = std::env::args().skip(1);
    while let Some(word) = words.next() {
        let (flag, joined) =
            word.split_once('=').map_or((&*word, None), |(a, b)| (a, Some(b.into())));
        let value = || joined.or_else(|| words.next()).ok_or(USAGE);
        match flag {
            "--precision" => precision = Some(value()?.parse()?),
            "--device" => {
                device = Some(value()?)
                    .filter(|name| name != "auto")
                    .map(|name| name.parse())
                    .transpose()?
            }
            _ if word.starts_with('-') || path.is_some() => return Err(USAGE.into()),
            _ => path = Some(word),
        }
    }
    let device = device.unwrap_or_else(Device::best);
    Ok(Flags { precision: precision.unwrap_or(device.default_precision()), device, path })
}
