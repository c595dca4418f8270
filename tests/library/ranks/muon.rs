//! Muon on several ranks.

use halfstep::nn::shard_weights;
use halfstep::optim::Muon;

use super::*;

#[test]
fn sharding_the_state_or_the_weights_changes_no_bit() {
    on_ranks(3, "muon::sharding_the_state_or_the_weights_changes_no_bit", |device, _| {
        // Two parameters share a stack, one has packed moments, one is a stack, and one is too small
        // to reach every rank.
        let shapes: [&[usize]; 5] = [&[7, 5], &[5, 830], &[7, 5], &[2, 3, 5], &[2, 2]];
        for recipe in ["bf16-kahan", "fp32+moments=8bit"] {
            let train = |shards_state: bool, shards_weights: bool| {
                halfstep::seed(1);
                let new = |shape| Parameter::new(&Tensor::randn(shape, device)?);
                let build = || shapes.map(new).into_iter().collect::<Result<Vec<_>>>();
                let model = if shards_weights { shard_weights(build) } else { build() }?;
                let mut optimizer = Optimizer::new(model.clone(), Muon::new(0.1))
                    .precision(recipe.parse()?)
                    .shard(shards_state);
                let mut run = Run::new("").watch(2);
                for _ in 0..2 {
                    // Whole numbers have the same sum in any order, and each rank draws its own.
                    let draw = |shape| (Tensor::randn(shape, device)? * 8)?.floor();
                    let slopes = shapes.map(draw).into_iter().collect::<Result<Vec<_>>>()?;
                    run.step(&model, &mut optimizer, |optimizer| {
                        let mut loss = Tensor::zeros(&[], DType::F32, device)?;
                        for (w, slope) in model.iter().zip(&slopes) {
                            loss = (loss + (w.value() * slope)?.sum(..)?)?;
                        }
                        optimizer.backward(&loss)?;
                        optimizer.step()
                    })?;
                }
                assert_same_on_all(&model[1].value());
                Result::<_>::Ok(Vec::from_iter(model.iter().map(|w| values(&w.value()))))
            };
            let plain = train(false, false)?;
            assert!(train(true, false)? == plain && train(true, true)? == plain, "{recipe}");
        }
        Ok(())
    });
}
