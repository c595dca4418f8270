//! A top-2 mixture of experts, on points in clusters that each have a linear map of their own.
//! Tokens are routed on the device: only the number that each expert gets is read back.

use halfstep::nn::{Layer, Linear, Module, Sequential};
use halfstep::optim::{AdamW, Optimizer};
use halfstep::{Device, Result, Tensor, no_grad, ops};

const WIDTH: usize = 8;
const EXPERTS: usize = 4;
const CLUSTERS: usize = 4;

struct Mixture {
    router: Linear,
    experts: Vec<Sequential>,
}
halfstep::impl_module!(Mixture { router, experts });

impl Mixture {
    fn new(device: Device) -> Result<Self> {
        let expert = |_| {
            let hidden = Sequential::new().then(Linear::new(WIDTH, 16, device)?).map(Tensor::gelu);
            Ok(hidden.then(Linear::new(16, WIDTH, device)?))
        };
        let experts = (0..EXPERTS).map(expert).collect::<Result<_>>()?;
        Ok(Self { router: Linear::new(WIDTH, EXPERTS, device)?, experts })
    }

    /// Returns the output, the load-balancing loss, and each expert's share of the tokens.
    fn forward(&self, x: &Tensor) -> Result<[Tensor; 3]> {
        let probabilities = self.router.forward(x)?.softmax(-1)?;
        let [gates, chosen] = probabilities.topk(2, -1)?;
        let gates = (&gates / gates.sum(ops::keep(-1))?)?;
        let mut y = x.zeros_like()?;
        for (number, expert) in self.experts.iter().enumerate() {
            let [tokens, slots] = chosen.eq(number)?.nonzero_tuple()?;
            let gate = gates.index_select(0, &tokens)?.gather(1, &slots.unsqueeze(1)?)?;
            y =
                y.index_add(0, &tokens, &(gate * expert.forward(&x.index_select(0, &tokens)?)?)?)?;
        }
        let shares = chosen.one_hot(EXPERTS)?.mean([0, 1])?;
        let balance = ((&shares * probabilities.mean(0)?)?.sum(..)? * EXPERTS)?;
        Ok([y, balance, shares])
    }
}

#[test]
fn a_mixture_of_experts_fits_each_cluster_and_spreads_its_load() {
    crate::devices::on_each_device(|device| {
        halfstep::seed(1);
        let centres = (Tensor::randn(&[CLUSTERS, WIDTH], device)? * 2)?;
        let maps = (Tensor::randn(&[CLUSTERS, WIDTH, WIDTH], device)? / 3)?;
        let batch = |size| -> Result<_> {
            let clusters = Tensor::randint(0..CLUSTERS as i64, &[size], device)?;
            let offsets = Tensor::randn(&[size, 1, WIDTH], device)?;
            let y = offsets.matmul(&maps.index_select(0, &clusters)?)?.squeeze(1)?;
            Ok(((centres.index_select(0, &clusters)? + offsets.squeeze(1)?)?, y))
        };
        let model = Mixture::new(device)?;
        let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.02));

        for _ in 0..150 {
            let (x, y) = batch(64)?;
            let [prediction, balance, _] = model.forward(&x)?;
            optimizer.backward(&(ops::mse_loss(&prediction, &y)? + balance * 0.3)?)?;
            optimizer.step()?;
        }

        let (x, y) = batch(512)?;
        let [prediction, _, shares] = no_grad(|| model.forward(&x))?;
        let error = (ops::mse_loss(&prediction, &y)? / y.var(..)?)?.item()?;
        assert!(error < 0.15, "{error} of the variance is left");
        assert!(shares.min(..)?.item()? > 0.2, "the experts' shares are {shares}");
        Ok(())
    });
}
