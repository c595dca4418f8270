//! Telling a gap that rounding causes from one that chance does.
//!
//! Training can amplify any small difference, so that two sound runs end far apart. That is common
//! at a high learning rate.

use super::blame::rounds_state;
use super::gap::Gap;
use super::trials::Trials;
use crate::lab::numerics::examination::Probes;
use crate::{Format, Precision, Result};

/// A gap is doubted if it is under this share of the gain, and some step's gradient had less than
/// this relative error.
const DOUBTFUL: f64 = 0.25;

/// Returns the largest gap that chance explains, in a run that finished. It is infinite if the
/// measurements give no reason to think that the recipe causes a gap at all.
pub fn noise(trials: &mut Trials, recipe: Precision, gap: &Gap, probes: &Probes) -> Result<f64> {
    if probes.are_accurate() && !rounds_state(recipe) {
        return Ok(f64::INFINITY);
    }
    let is_small = gap.size() < DOUBTFUL * gap.gain();
    if !is_small || probes.errors.iter().all(|&error| error >= DOUBTFUL) {
        return Ok(0.0);
    }

    // The roundings of this control are finer than BF16's, and change only the run's luck.
    let control = Precision::unscaled(Format::float(8, 9)?);
    let control =
        trials.run("Training a control, to measure chance", control, Vec::new(), |_| ())?;
    let noise = 3.0 * gap.straying(&control.seen.losses, control.loss);
    if noise <= gap.tolerance() || noise >= gap.size() {
        return Ok(noise);
    }

    // One control says little of a run that is this sensitive, so another seed must show the gap too.
    let seed = trials.seed.wrapping_add(1);
    let first_seed = std::mem::replace(&mut trials.seed, seed);
    let [exact, examined] = [Precision::FP32, recipe].map(|recipe| {
        trials.run(&format!("Training in {recipe} from seed {seed}"), recipe, Vec::new(), |_| ())
    });
    trials.seed = first_seed;
    let [exact, examined] = [exact?, examined?].map(|x| x.loss.unwrap_or(f64::INFINITY));
    let is_repeated = examined - exact > noise.max(gap.size() / 2.0);
    Ok(if is_repeated { noise } else { f64::INFINITY })
}
