//! Roundings, each of which is a format with the way to scale it and to round to it, and their names.

use std::fmt;
use std::str::FromStr;

use crate::{DType, Error, Format, Group, Result, Scale, Scaling};

/// How a tensor is rounded to a [`Format`].
///
/// A `Format` converts into the plain rounding, which is to nearest and without scaling. A rounding
/// parses from the name of a format, or of a published rounding such as `mxfp4`. Words may follow
/// that change it, as in `bf16-stochastic` and `nvfp4-tile16`. `docs/formats.md` lists them.
///
/// ```
/// use halfstep::{Device, Format, Rounding, Tensor};
///
/// let scaled = Rounding::to(Format::FP8_E4M3).scaled();
/// assert_eq!(scaled, "fp8e4m3-scaled".parse()?);
///
/// // E4M3 ends at 448, so it can only hold 1,024 if it is scaled.
/// let x = Tensor::from_slice(&[1024f32], &[1], Device::Cpu)?;
/// assert_eq!(x.round_to(Format::FP8_E4M3, Format::FP32)?.item()?, 448.0);
/// assert_eq!(x.round_to(scaled, Format::FP32)?.item()?, 1024.0);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Rounding {
    /// The format to round to.
    pub format: Format,
    /// Whether a value rounds up or down at random, with probabilities that make the result
    /// unbiased. The draws follow from the [`seed`](crate::seed), and are the same on every device.
    pub stochastic: bool,
    /// Whether the format is first scaled to fit the values.
    pub scaled: bool,
    /// How the format is scaled, if it is. By default the scale is the smallest power of two that
    /// lets it hold the tensor's largest magnitude.
    pub scaling: Scaling,
}

impl Rounding {
    /// NVFP4: E2M1 in blocks of 16, each with an E4M3 scale, under an FP32 scale for the tensor.
    pub const NVFP4: Self = Self::to(Format::FP4_E2M1)
        .scaled_by(Scaling::new(Group::Block(16), Scale::TwoLevel(Format::FP8_E4M3)));

    const NAMED: [(&str, Self); 9] = [
        ("mxfp8", Self::mx(Format::FP8_E4M3)),
        ("mxfp6", Self::mx(Format::FP6_E2M3)),
        ("mxfp4", Self::mx(Format::FP4_E2M1)),
        ("nvfp4", Self::NVFP4),
        ("fp8-tensor", Self::fp8(Group::Tensor)),
        ("fp8-row", Self::fp8(Group::Row)),
        ("fp8-block", Self::fp8(Group::Block(128))),
        ("fp8-tile", Self::fp8(Group::Tile(128))),
        (
            "fp8-delayed",
            Self::to(Format::FP8_E4M3).scaled_by(Scaling::new(Group::Tensor, Scale::Delayed)),
        ),
    ];

    /// Rounds to the nearest value of `format`, without scaling.
    pub const fn to(format: Format) -> Self {
        Self { format, stochastic: false, scaled: false, scaling: Scaling::PLAIN }
    }

    /// Makes a microscaling (MX) format: `format` in blocks of 32, each scaled by a power of two.
    pub const fn mx(format: Format) -> Self {
        Self::to(format).scaled_by(Scaling::new(Group::Block(32), Scale::PowerOfTwo))
    }

    /// Makes E4M3 with an FP32 scale for each group.
    pub(super) const fn fp8(group: Group) -> Self {
        Self::to(Format::FP8_E4M3).scaled_by(Scaling::new(group, Scale::Float))
    }

    /// Gives integers the scaling that their bare name stands for: ternary values are scaled by the
    /// tensor's mean magnitude, and wider ones by each row's amax.
    pub(super) const fn integers(format: Format) -> Self {
        Self::to(format).scaled_by(match format {
            Format::TERNARY => Scaling::new(Group::Tensor, Scale::Mean),
            _ => Scaling::new(Group::Row, Scale::Float),
        })
    }

    /// Makes this rounding stochastic.
    pub const fn stochastic(self) -> Self {
        Self { stochastic: true, ..self }
    }

    /// Makes this rounding scale its format by a power of two, to fit each tensor.
    pub const fn scaled(self) -> Self {
        self.scaled_by(Scaling::PLAIN)
    }

    /// Makes this rounding scale its format as `scaling` says.
    pub const fn scaled_by(self, scaling: Scaling) -> Self {
        Self { scaled: true, scaling, ..self }
    }

    /// The scaling, unless there is none or it is the plain one. A plain scale only shifts the
    /// format's exponents, whereas any other multiplies the values of each group.
    pub(crate) fn groups(self) -> Option<Scaling> {
        (self.scaled && self.scaling != Scaling::PLAIN).then_some(self.scaling)
    }

    /// The values that share a scale. An unscaled format has the scale 1 for the whole tensor.
    pub(crate) fn group(self) -> Group {
        self.groups().map_or(Group::Tensor, |scaling| scaling.group)
    }

    /// Whether kernels compute in this rounding on every device that has its format.
    pub(crate) fn is_native(self) -> bool {
        [Format::FP32, Format::TF32, Format::BF16, Format::FP16].map(Self::to).contains(&self)
    }

    pub(crate) fn is_delayed(self) -> bool {
        self.scaled && self.scaling.scale == Scale::Delayed
    }

    /// The dtype that holds the rounded values. Scaled values may be out of range of 16 bits.
    pub(crate) fn dtype(self) -> DType {
        if self.scaled { DType::F32 } else { self.format.dtype() }
    }

    /// Whether this rounding leaves every FP32 value as it is.
    pub(crate) fn is_exact(self) -> bool {
        self.format == Format::FP32
    }

    /// Fails, and says why, if the parts of the scaling do not fit together.
    pub(crate) fn check(self) -> Result<()> {
        let Some(Scaling { group, scale, epsilon }) = self.groups() else { return Ok(()) };
        let problem = match (group, scale) {
            (Group::Block(size) | Group::Tile(size), _) if !(1..=65536).contains(&size) => {
                "a block or a tile must be 1 to 65536 values wide"
            }
            (Group::Row | Group::Block(_) | Group::Tile(_), Scale::Delayed) => {
                "only a whole tensor can have a delayed scale"
            }
            (Group::Block(_) | Group::Tile(_), Scale::Mean) => {
                "only a tensor or a row can be scaled by its mean"
            }
            (_, Scale::TwoLevel(format)) if !format.is_finite_float() => {
                "the lower of two levels of scales must be a finite float, such as fp8e4m3"
            }
            (_, Scale::TwoLevel(format)) if (self.format.max() * format.max()).is_infinite() => {
                "the two levels together have more range than FP32"
            }
            _ if epsilon > Some(37) => "the epsilon must be eps0 to eps37",
            _ => return Ok(()),
        };
        Err(Error::Setting(format!("in {self}, {problem}")))
    }

    /// The rounding that the bare name of `format` stands for.
    fn named_by(format: Format) -> Self {
        if format.is_integer() { Self::integers(format) } else { Self::to(format) }
    }

    /// Applies one word of a name, or returns `None` if the word means nothing.
    fn with_word(self, word: &str) -> Option<Self> {
        // A group that is given to an unscaled format gets an FP32 scale.
        let scaling = if self.scaled { self.scaling } else { Self::fp8(Group::Tensor).scaling };
        let group = |group| self.scaled_by(Scaling { group, ..scaling });
        let scale = |scale| self.scaled_by(Scaling::new(scaling.group, scale));
        let (stem, digits) = word.split_at(word.trim_end_matches(char::is_numeric).len());
        Some(match (word, stem) {
            ("stochastic", _) => self.stochastic(),
            ("scaled", _) => self.scaled(),
            ("unscaled", _) => Self { scaled: false, scaling: Scaling::PLAIN, ..self },
            ("tensor", _) => group(Group::Tensor),
            ("row", _) => group(Group::Row),
            (_, "block") => group(Group::Block(digits.parse().ok()?)),
            (_, "tile") => group(Group::Tile(digits.parse().ok()?)),
            ("pow2", _) => scale(Scale::PowerOfTwo),
            ("floor", _) => scale(Scale::Floor),
            ("fp32", _) => scale(Scale::Float),
            ("delayed", _) => scale(Scale::Delayed),
            ("mean", _) => scale(Scale::Mean),
            ("noeps", _) => self.scaled_by(Scaling { epsilon: None, ..scaling }),
            (_, "eps") => self.scaled_by(scaling.epsilon(digits.parse().ok()?)),
            _ if word.starts_with("fp") => scale(Scale::TwoLevel(word.parse().ok()?)),
            // A word such as `e5m2` moves the bits of a finite float, and keeps their number.
            _ if self.format.is_finite_float() => {
                Self { format: format!("fp{}{word}", self.format.bits()).parse().ok()?, ..self }
            }
            _ => return None,
        })
    }

    /// Lists the words that turn `base` into this rounding, or returns `None` if no words do.
    fn words(self, base: Self) -> Option<String> {
        let Scaling { group, scale, epsilon } = self.scaling;
        let format = self.format.to_string();
        let mut words = vec![format.trim_start_matches(|c| c != 'e').to_string()];
        words.extend(self.stochastic.then(|| "stochastic".into()));
        match self.groups() {
            None => words.push(if self.scaled { "scaled" } else { "unscaled" }.into()),
            Some(_) => {
                words.push(match group {
                    Group::Tensor => "tensor".into(),
                    Group::Row => "row".into(),
                    Group::Block(size) => format!("block{size}"),
                    Group::Tile(size) => format!("tile{size}"),
                });
                words.push(match scale {
                    Scale::PowerOfTwo => "pow2".into(),
                    Scale::Floor => "floor".into(),
                    Scale::Float => "fp32".into(),
                    Scale::Delayed => "delayed".into(),
                    Scale::Mean => "mean".into(),
                    Scale::TwoLevel(format) => format.to_string(),
                });
                words.push(epsilon.map_or("noeps".into(), |digits| format!("eps{digits}")));
            }
        }
        // Only the words that change something are kept.
        let mut named = base;
        words.retain(|word| {
            let changed = named.with_word(word).unwrap_or(named);
            std::mem::replace(&mut named, changed) != changed
        });
        let is_right = named.format == self.format && named.groups() == self.groups();
        is_right.then(|| words.iter().map(|word| format!("-{word}")).collect())
    }
}

impl From<Format> for Rounding {
    fn from(format: Format) -> Self {
        Self::to(format)
    }
}

/// Writes the shortest name that parses to this rounding.
impl fmt::Display for Rounding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format = self.format.to_string();
        let published = Self::NAMED.into_iter().filter(|_| self.groups().is_some());
        let bases = published.chain([(&*format, Self::named_by(self.format))]);
        let names = bases.filter_map(|(name, base)| Some(format!("{name}{}", self.words(base)?)));
        // Only a scaling whose fields were set to something invalid has no name.
        let unnamed = || format!("{format} with {:?}", self.scaling);
        f.pad(&names.min_by_key(String::len).unwrap_or_else(unnamed))
    }
}

impl FromStr for Rounding {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let lowered = name.to_lowercase();
        let words = Vec::from_iter(lowered.split(['-', '_']).map(str::trim));
        let named = Self::NAMED.iter().find_map(|(name, base)| {
            Some((*base, words.strip_prefix(&Vec::from_iter(name.split('-'))[..])?))
        });
        let (base, rest) = match (named, words[0].parse()) {
            (Some(found), _) => found,
            (None, Ok(format)) => (Self::named_by(format), &words[1..]),
            (None, Err(error)) => {
                let known = Self::NAMED.map(|(name, _)| name).join(", ");
                return Err(Error::Setting(format!("{error}. The scaled formats are {known}")));
            }
        };
        let rounding = rest.iter().try_fold(base, |rounding, word| {
            rounding.with_word(word).ok_or_else(|| {
                Error::Setting(format!(
                    "in {name:?}, {word:?} is not stochastic or scaled, nor unscaled, a group (tensor, \
                     row, blockN, tileN), a scale (pow2, floor, fp32, delayed, mean, fpNeXmY), epsN, \
                     noeps, or another eXmY of as many bits"
                ))
            })
        })?;
        rounding.check().and(Ok(rounding))
    }
}
