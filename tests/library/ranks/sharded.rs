//! Scripts whose weights are split among the ranks.

use std::path::Path;

use halfstep::models::Config;
use halfstep::nn::{
    BatchNorm, Conv2d, Ema, Embedding, LayerNorm, Sequential, TransformerEncoderLayer,
    shard_weights,
};
use halfstep::optim::Update;
use halfstep::{LossScale, autocast, impl_module, no_grad};
use serde_json::Value;

use super::*;

/// A user's model, which has a tied table, and runs its layers in another order than it made them.
#[derive(Clone)]
struct Tagger {
    norm: LayerNorm,
    table: Embedding,
    encoder: TransformerEncoderLayer,
    image: Sequential,
    unused: Linear,
    gain: Parameter,
}
impl_module!(Tagger { norm, table, encoder, image, unused, gain });

impl Tagger {
    fn new(device: Device) -> Result<Self> {
        halfstep::seed(1);
        Ok(Self {
            norm: LayerNorm::new(6, device)?,
            table: Embedding::new(11, 6, device)?,
            encoder: TransformerEncoderLayer::new(6, 2, 10, device)?,
            image: Sequential::new()
                .then(Conv2d::new(1, 1, 1, device)?)
                .then(BatchNorm::new(1, device)?),
            unused: Linear::new(3, 3, device)?,
            gain: parameter(&[0.5], &[], device),
        })
    }

    fn loss(&self, step: usize) -> Result<Tensor> {
        let tokens = Vec::from_iter((0..4).map(|i| (i * i + step + 3 * ranks::rank()) as i64 % 11));
        let tokens = ids(&tokens, &[1, 4], self.gain.value().device());
        let x = self.image.forward(&self.table.forward(&tokens)?.unsqueeze(1)?)?.squeeze(1)?;
        let x = self.encoder.forward(&self.encoder.forward_recomputed(&x)?)?;
        let logits = self.norm.forward(&x)?.matmul(&self.table.weight.value().t()?)?;
        ops::cross_entropy(&(logits * self.gain.value())?.squeeze(0)?, &tokens.squeeze(0)?)
    }
}

fn all_values(model: &impl Module) -> Vec<f32> {
    model.parameters().iter().flat_map(|x| values(&x.value())).collect()
}

#[test]
fn a_users_model_trains_to_the_same_bits_as_with_whole_weights() {
    let name = "sharded::a_users_model_trains_to_the_same_bits_as_with_whole_weights";
    on_ranks(3, name, |device, _| {
        for precision in [Precision::FP32, Precision::BF16, Precision::BF16_PURE] {
            let train = |model: Tagger| {
                // The head stays whole, so that the optimizer has both kinds of parameter.
                let head = parameter(&[1.0; 5], &[5], device);
                let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.05))
                    .group([head.clone()], Sgd::new(0.1))
                    .precision(precision)
                    .shard(!model.gain.is_sharded());
                let mut average = Ema::new(&model, 0.5)?;
                let mut losses = Vec::new();
                for step in 0..3 {
                    let loss =
                        optimizer.autocast(|| model.loss(step)? * head.value().mean(..)?)?;
                    optimizer.backward(&loss)?;
                    losses.push(optimizer.step()?.loss);
                    average.update(&model)?;
                }
                Result::<_>::Ok((
                    losses,
                    all_values(&model),
                    all_values(average.model()),
                    all_values(&head),
                ))
            };
            let sharded = shard_weights(|| Tagger::new(device))?;
            assert!(sharded.parameters().iter().all(Parameter::is_sharded));
            assert_eq!(train(sharded)?, train(Tagger::new(device)?)?, "{precision}");
        }
        Ok(())
    });
}

#[test]
fn a_rank_holds_little_more_than_its_share_at_any_time() {
    on_ranks(4, "sharded::a_rank_holds_little_more_than_its_share_at_any_time", |device, _| {
        // The simulator is slow, so a dry run counts the bytes. It allocates what a real run does.
        let peak = |shards: bool, precision: &str, watch: u64| {
            let work = || {
                let build = || (0..60).map(|_| Linear::new(509, 509, device)).collect();
                let mut model: Vec<_> = if shards { shard_weights(build) } else { build() }?;
                // The order in which the layers were made must not matter.
                model.reverse();
                let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.1))
                    .precision(precision.parse()?);
                let x = Tensor::zeros(&[2, 509], DType::F32, device)?;
                let mut run = Run::new("").watch(watch);
                for _ in 0..2 {
                    run.step(&model, &mut optimizer, |optimizer| {
                        for _ in 0..2 {
                            optimizer
                                .backward(&optimizer.autocast(|| model.forward(&x)?.mean(..))?)?;
                        }
                        optimizer.step()
                    })?;
                }
                Ok(())
            };
            halfstep::memory::needs(device, work).map(|memory| memory.peak as f64)
        };
        for (precision, watch) in
            [("fp32", 0), ("bf16", 0), ("fp8-tensor", 0), ("mxfp8", 0), ("bf16", 1)]
        {
            let share = peak(true, precision, watch)? / peak(false, precision, watch)?;
            assert!(share < 0.3, "{precision}, watched every {watch}: {share}");
        }
        Ok(())
    });
}

#[test]
fn a_rank_without_targets_still_lends_its_shards() {
    on_ranks(3, "sharded::a_rank_without_targets_still_lends_its_shards", |device, _| {
        let train = |shards: bool| {
            halfstep::seed(0);
            let build = || Ok([Linear::new(3, 5, device)?, Linear::new(5, 3, device)?]);
            let model = if shards { shard_weights(build) } else { build() }?;
            let mut optimizer = Optimizer::new(model.parameters(), Sgd::new(1.0));
            let mut losses = Vec::new();
            for weights in [[[3.0, 0.0, 1.0], [0.0, 0.0, 2.0]], [[0.0; 3]; 2]] {
                for weight in weights.map(|of_ranks| own(&of_ranks)) {
                    // A mean over no targets may well be NaN.
                    let x = tensor(&[weight / weight, weight, -1.0], &[1, 3], device);
                    optimizer.backward_weighted(&model.forward(&x)?.mean(..)?, weight.into())?;
                }
                losses.push(optimizer.step()?.loss as f32);
            }
            Result::<_>::Ok([losses, all_values(&model)].concat())
        };
        assert_near(&train(true)?, &train(false)?);
        Ok(())
    });
}

#[test]
fn an_expert_may_have_no_rows_on_some_ranks() {
    on_ranks(2, "sharded::an_expert_may_have_no_rows_on_some_ranks", |device, _| {
        let train = |shards: bool| {
            halfstep::seed(0);
            let build = || Ok([Linear::new(3, 2, device)?, Linear::new(3, 2, device)?]);
            let experts = if shards { shard_weights(build) } else { build() }?;
            let mut optimizer = Optimizer::new(experts.parameters(), Sgd::new(1.0));
            let x = Tensor::randn(&[4, 3], device)?.tracked()?;
            for cut in [own(&[0, 1]), own(&[2, 4])] {
                let first = experts[0].forward(&x.narrow(0, 0, cut)?)?;
                let second = experts[1].forward(&x.narrow(0, cut, 4 - cut)?)?;
                optimizer.backward(&ops::cat(&[&first, &second], 0)?.mean(..)?)?;
                optimizer.step()?;
            }
            Result::<_>::Ok(all_values(&experts))
        };
        assert_eq!(train(true)?, train(false)?);
        Ok(())
    });
}

#[test]
fn a_sharded_weight_reads_as_a_value_and_takes_rank_0s() {
    on_ranks(2, "sharded::a_sharded_weight_reads_as_a_value_and_takes_rank_0s", |device, _| {
        let start = [3.0, -1.0, 4.0, 1.5, -5.0, 9.0, 2.0, -6.0, 5.0, 3.5];
        let whole = tensor(&start, &[2, 5], device);
        let made_before = Parameter::new(&(&whole * own(&[1.0, 7.0]))?)?;
        let w = shard_weights(|| Ok(made_before))?;
        let before = w.value();
        if ranks::rank() == 1 {
            assert_eq!(w.value().t()?.narrow(0, 1, 2)?.shape(), [2, 2]);
        }
        let reads: [fn(&Tensor) -> Result<Tensor>; 12] = [
            |x| Ok(x.clone()),
            |x| x.t()?.reshape(&[10]),
            |x| x.narrow(1, 2, 2),
            |x| x.lt(x.t()?.t()?.mean(..)?),
            |x| x.argmax(1),
            |x| x.max(..),
            |x| x.cumsum(1),
            |x| x.to_dtype(DType::BF16),
            |x| x.to_device(Device::Cpu),
            |x| x.sort(1).map(|[sorted, _]| sorted),
            |x| x.topk(2, 1).map(|[_, indices]| indices),
            |x| autocast(Precision::BF16, || no_grad(|| x.matmul(&x.t()?))),
        ];
        for read in reads {
            assert_eq!(values(&read(&w.value())?), values(&read(&whole)?));
        }

        let copy = w.deep_copy()?;
        let mut optimizer = Optimizer::new([w.clone()], Sgd::new(1.0));
        optimizer.backward(&w.value().sum(..)?)?;
        optimizer.step()?;
        assert_eq!(values(&w.value()), start.map(|x| x - 1.0));
        assert!(copy.is_sharded() && values(&copy.value()) == start && values(&before) == start);
        w.set(&(&whole * own(&[2.0, 7.0]))?)?;
        assert_eq!(values(&w.value()), start.map(|x| x * 2.0));
        Ok(())
    });
}

#[test]
fn an_optimizer_refuses_what_needs_whole_weights() {
    on_ranks(2, "sharded::an_optimizer_refuses_what_needs_whole_weights", |device, _| {
        let model = Linear::new(4, 4, device)?;
        let early = Optimizer::new(model.parameters(), Sgd::new(0.1));
        let model = shard_weights(|| Ok(model))?;
        assert_refused(early.check(), &["call shard_weights first"]);
        let custom = Rule::custom(0.1, |x: Update| x.weight - x.grad);
        assert_refused(Optimizer::new(model.parameters(), custom).check(), &["a custom rule"]);
        Ok(())
    });
}

/// Trains two layers for a step, so that their order is known, and expects `misuse` to fail.
fn assert_out_of_step(name: &str, misuse: fn(&[Linear; 2], &Tensor) -> Result<()>) {
    on_ranks(2, &format!("sharded::{name}"), |device, _| {
        let model = shard_weights(|| Ok([Linear::new(4, 4, device)?, Linear::new(4, 4, device)?]))?;
        let x = Tensor::randn(&[2, 4], device)?;
        let mut optimizer = Optimizer::new(model.parameters(), Sgd::new(0.1));
        optimizer.backward(&model.forward(&x)?.mean(..)?)?;
        optimizer.step()?;
        let result = misuse(&model, &x).and_then(|()| ranks::sum(1.0));
        assert_refused(result, &["out of step", "all ranks must read and set the same weights"]);
        Ok(())
    });
}

#[test]
fn a_pass_on_one_rank_alone_is_an_error() {
    assert_out_of_step("a_pass_on_one_rank_alone_is_an_error", |model, x| {
        if ranks::rank() == 0 { model.forward(x).map(drop) } else { Ok(()) }
    });
}

#[test]
fn ranks_that_choose_different_layers_get_an_error() {
    assert_out_of_step("ranks_that_choose_different_layers_get_an_error", |model, x| {
        model[ranks::rank()].forward(x).map(drop)
    });
}

#[test]
fn a_weight_that_one_rank_alone_has_set_cannot_be_read() {
    assert_out_of_step("a_weight_that_one_rank_alone_has_set_cannot_be_read", |model, x| {
        if ranks::rank() == 0 {
            model[0].weight.set(&model[1].weight.value())?;
        }
        model.forward(x).map(drop)
    });
}

/// Replays each family's recorded run on `count` ranks. The ranks take turns at a step's rows, so some
/// have fewer than others, or none.
fn follow_recorded_runs(count: usize, name: &str) {
    let shared = std::env::var("HALFSTEP_SHARED").expect("HALFSTEP_SHARED is not set");
    on_ranks(count, &format!("sharded::{name}"), |device, _| {
        // A run takes the simulator many seconds, so it gets the families that differ the most.
        let families = match device {
            Device::Cpu => "gpt2 llama llama3 mistral qwen2 qwen3 qwen3_moe gemma3",
            _ => "gpt2 qwen3_moe",
        };
        let recipes = [("fp32", 0.01), ("bf16", 0.1), ("fp16", 0.03)];
        for (i, family) in families.split(' ').enumerate() {
            let folder = PathBuf::from(format!("{shared}/reference/{family}_micro"));
            let taken = |j: &usize| device == Device::Cpu || (i + count) % 3 == *j;
            for (precision, norm_tolerance) in (0..3).filter(taken).map(|j| recipes[j]) {
                follow(&folder, precision, norm_tolerance, device)?;
            }
        }
        Ok(())
    });
}

fn follow(folder: &Path, precision: &str, norm_tolerance: f64, device: Device) -> Result<()> {
    let case: Value = serde_json::from_slice(&std::fs::read(folder.join("case.json"))?).unwrap();
    let flag = |name: &str| case["flags"][name].as_f64().unwrap();
    let [steps, batch, context] = ["steps", "batch", "context"].map(|name| flag(name) as usize);
    let bytes = std::fs::read(folder.join("tokens.bin"))?;
    let tokens = Vec::from_iter(bytes.chunks(2).map(|x| i64::from(x[0]) + 256 * i64::from(x[1])));
    let (first, second) = case["flags"]["betas"].as_str().unwrap().split_once(',').unwrap();
    let rule = AdamW::new(flag("lr"))
        .betas(first.parse().unwrap(), second.parse().unwrap())
        .weight_decay(flag("weight-decay"));

    let weights = folder.join("model");
    let model = shard_weights(|| Config::read(&weights)?.load(&weights, device))?;
    let mut optimizer = Optimizer::new(model.parameters(), rule)
        .clip_norm(flag("clip"))
        .precision(precision.parse()?)
        .loss_scale(LossScale::Static(if precision == "fp16" { 256.0 } else { 1.0 }));
    for step in 0..steps {
        for row in (0..batch).step_by(ranks::count()).map(|first| first + ranks::rank()) {
            let start = (step * batch + row % batch) * context;
            let window = |at: usize| ids(&tokens[at..at + context], &[1, context], device);
            let loss = optimizer.autocast(|| model.loss(&window(start), &window(start + 1)))?;
            optimizer.backward_weighted(&loss, f64::from(row < batch))?;
        }
        let got = optimizer.step()?;
        let [loss, norm] = ["loss", "grad_norm"].map(|key| case[key][step].as_f64().unwrap());
        assert!(
            (got.loss - loss).abs() <= case["tolerance"][precision].as_f64().unwrap()
                && (got.grad_norm / norm - 1.0).abs() <= norm_tolerance,
            "{folder:?} in {precision}, at step {step}: {got:?}, and not {loss} and {norm}"
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs recorded runs in $HALFSTEP_SHARED/reference"]
fn two_ranks_follow_the_recorded_runs() {
    follow_recorded_runs(2, "two_ranks_follow_the_recorded_runs");
}

#[test]
#[ignore = "needs recorded runs in $HALFSTEP_SHARED/reference"]
fn three_ranks_follow_the_recorded_runs() {
    follow_recorded_runs(3, "three_ranks_follow_the_recorded_runs");
}

#[test]
#[ignore = "needs recorded runs in $HALFSTEP_SHARED/reference"]
fn four_ranks_follow_the_recorded_runs() {
    follow_recorded_runs(4, "four_ranks_follow_the_recorded_runs");
}
