//! Update rules. Each built-in rule has a file of its own.
//!
//! To add a rule, write its settings as a struct, implement [`UpdateRule`] for it, and convert it
//! to a [`Rule`] with `From`. A rule that is written as tensor ops needs nothing outside its own
//! file.

mod adamw;
mod muon;
mod sgd;

use std::ops::Range;

pub use adamw::AdamW;
pub use muon::Muon;
pub use sgd::Sgd;

use super::fused::FusedRule;
use crate::{Error, Parameter, Result, Tensor};

/// What the optimizer needs to know about an update rule. A rule implements either
/// [`fused`](Self::fused) or [`update`](Self::update).
pub trait UpdateRule: Send {
    /// The rule's name and settings as a checkpoint stores them. Resuming compares this text, so
    /// the wording of a released rule can never change.
    fn stored_name(&self) -> String;

    /// The rule's name and settings as a report states them.
    fn description(&self) -> String {
        self.stored_name()
    }

    /// The number of state tensors, such as moments, that the rule keeps for each parameter. The
    /// optimizer allocates them as the rows of one tensor of zeros, `[count, elements]`. `None`
    /// means that the rule makes its own state. A fused rule has the tensors that its kernel reads.
    fn state_tensors(&self) -> Option<usize> {
        self.fused().map(|rule| rule.args.moments as usize)
    }

    /// Whether the rule must see whole matrices, and so cannot update a rank's shard of one. A
    /// fused rule works element by element or gathers what it needs, but tensor ops may do anything.
    fn needs_whole_tensors(&self) -> bool {
        self.fused().is_none()
    }

    /// Fails if one of the rule's own settings is out of range.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Fails if the rule cannot update this parameter.
    fn check_parameter(&self, _: &Parameter) -> Result<()> {
        Ok(())
    }

    /// The kernel that updates a whole group in place, if the rule has one.
    fn fused(&self) -> Option<FusedRule> {
        None
    }

    /// Returns a parameter's new value. This is called only for a rule that has no fused kernel.
    fn update(&self, _: Update) -> Result<Tensor> {
        unreachable!("the fused kernel runs this rule")
    }
}

/// A [custom rule](Rule::custom) is a closure. It makes its own state, and gets whole tensors.
impl<F: Fn(Update) -> Result<Tensor> + Send> UpdateRule for F {
    fn stored_name(&self) -> String {
        "custom".into()
    }

    fn update(&self, update: Update) -> Result<Tensor> {
        self(update)
    }
}

/// The arguments of a [custom rule](Rule::custom) for one parameter.
#[derive(Debug)]
#[non_exhaustive]
pub struct Update<'a> {
    /// The parameter's value.
    pub weight: &'a Tensor,
    /// The gradient in FP32: averaged over the micro-batches, unscaled, clipped and finite.
    pub grad: &'a Tensor,
    /// The rule's own tensors for this parameter, such as moments. The list starts empty, and
    /// checkpoints save it.
    pub state: &'a mut Vec<Tensor>,
    /// The learning rate that the schedule gives.
    pub lr: f64,
    /// The number of updates that this parameter has had, this one included.
    pub count: u32,
}

/// An update rule with its learning rate. [`AdamW`], [`Muon`] and [`Sgd`] convert into it, and
/// [`Rule::custom`] makes one from a closure.
pub struct Rule {
    pub(super) lr: f64,
    pub(super) weight_decay: f64,
    pub(super) inner: Box<dyn UpdateRule>,
}

debug_with!([] Rule, lr, weight_decay);

impl Rule {
    /// Makes a rule from a closure that takes an [`Update`] and returns the parameter's new value.
    /// Loss scaling, skipped steps, clipping and the schedule are still done for you. If the
    /// closure fails for any parameter, or returns a value that is not finite, the step is an error
    /// and changes nothing.
    ///
    /// This rule descends along the mean of all gradients so far:
    ///
    /// ```
    /// use halfstep::optim::{Optimizer, Rule, Update};
    /// use halfstep::{Device, Parameter, Tensor};
    ///
    /// let rule = Rule::custom(0.5, |Update { weight, grad, state, lr, count, .. }| {
    ///     // `state` is empty in a parameter's first update, and is kept for its next one.
    ///     let sum = match state.pop() {
    ///         Some(earlier) => (earlier + grad)?,
    ///         None => grad.clone(),
    ///     };
    ///     state.push(sum.clone());
    ///     weight - (sum * (lr / f64::from(count)))?
    /// });
    ///
    /// let w = Parameter::new(&Tensor::from_slice(&[10f32], &[], Device::Cpu)?)?;
    /// let mut optimizer = Optimizer::new([w.clone()], rule);
    /// for gradient in [2.0, 6.0] {
    ///     optimizer.backward(&(w.value() * gradient)?)?;
    ///     optimizer.step()?;
    /// }
    /// assert_eq!(w.value().item()?, 10.0 - 0.5 * 2.0 - 0.5 * 4.0);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn custom(lr: f64, update: impl Fn(Update) -> Result<Tensor> + Send + 'static) -> Self {
        Self { lr, weight_decay: 0.0, inner: Box::new(update) }
    }

    pub(super) fn check(&self) -> Result<()> {
        not_negative("the learning rate", self.lr)?;
        not_negative("the weight decay", self.weight_decay)?;
        self.inner.check()
    }
}

/// Fails unless a setting is 0 or more, and finite in FP32.
pub fn not_negative(name: &str, value: f64) -> Result<()> {
    within(name, value, 0.0..f32::MAX.into(), "0 or more, and finite in FP32")
}

/// Fails unless a setting is a positive, normal number in FP32.
pub fn positive(name: &str, value: f64) -> Result<()> {
    within(name, value, f32::MIN_POSITIVE.into()..f32::MAX.into(), "positive and finite in FP32")
}

/// Fails unless a setting is at least 0 and below 1, as the decay of a moving average must be.
fn fraction(name: &str, value: f64) -> Result<()> {
    within(name, value, 0.0..1.0, "at least 0 and below 1")
}

fn within(name: &str, value: f64, range: Range<f64>, expected: &str) -> Result<()> {
    if range.contains(&value) {
        Ok(())
    } else {
        Err(Error::Setting(format!("{name} must be {expected}, not {value:?}")))
    }
}
