//! Ops against PyTorch's, over random shapes and options: values, gradients and second derivatives.

use halfstep::ops::{self, Attention, CrossEntropy, Loss, Reduction, Window};
use halfstep::{Device, Result, Tensor};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

/// Draws inputs, and collects the cases for `random_ops.py`.
struct Cases {
    generator: ChaCha8Rng,
    device: Device,
    all: Vec<Value>,
}

fn stored(x: &Tensor) -> Result<Value> {
    Ok(
        json!({ "shape": x.shape(), "is_float": x.dtype().is_float(), "values": x.to_vec::<f64>()? }),
    )
}

impl Cases {
    /// Draws a number from `least` to `most`.
    fn number(&mut self, least: usize, most: usize) -> usize {
        self.generator.random_range(least..=most)
    }

    fn pair(&mut self, least: usize, most: usize) -> [usize; 2] {
        [self.number(least, most), self.number(least, most)]
    }

    /// Draws a shape and one of its axes.
    fn shape(&mut self) -> (Vec<usize>, isize) {
        let rank = self.number(1, 4);
        let mut shape = Vec::from_iter((0..rank).map(|_| self.number(1, 4)));
        let axis = self.number(0, rank - 1);
        shape[axis] = self.number(1, 40);
        (shape, axis as isize)
    }

    /// Draws a tensor, which half of the time is stored with its first and last axes swapped.
    fn floats(&mut self, shape: &[usize]) -> Result<Tensor> {
        let x = (Tensor::randn(shape, self.device)? * 0.7)?;
        if self.generator.random() {
            x.transpose(0, -1)?.contiguous()?.transpose(0, -1)
        } else {
            Ok(x)
        }
    }

    fn ids(&self, count: usize, shape: &[usize]) -> Result<Tensor> {
        Tensor::randint(0..count as i64, shape, self.device)
    }

    /// Adds the case in which `run` should do what the PyTorch `expression` does to `inputs`.
    fn add(
        &mut self,
        expression: impl ToString,
        inputs: &[&Tensor],
        run: impl Fn(&[Tensor]) -> Result<Tensor>,
    ) -> Result<()> {
        let tracked = |x: &&Tensor| if x.dtype().is_float() { x.tracked() } else { Ok(x.detach()) };
        let inputs = inputs.iter().map(tracked).collect::<Result<Vec<_>>>()?;
        let floats = Vec::from_iter(inputs.iter().filter(|x| x.dtype().is_float()));
        let mut results = vec![run(&inputs)?];
        if results[0].dtype().is_float() && !floats.is_empty() {
            // The sine gives a linear op a second derivative too.
            let loss = || run(&inputs)?.sin()?.sum(..);
            results.extend(loss()?.gradients(&floats)?);
            let first = loss()?.gradients_with_graph(&floats)?;
            let terms = first.iter().zip(&floats).map(|(x, y)| (x * y.detach())?.sum(..));
            let second =
                ops::stack(&terms.collect::<Result<Vec<_>>>()?, 0)?.sum(0)?.gradients(&floats)?;
            results.extend(first.into_iter().chain(second));
        }
        self.all.push(json!({
            "expression": expression.to_string(),
            "device": self.device.to_string(),
            "inputs": inputs.iter().map(stored).collect::<Result<Vec<_>>>()?,
            "results": results.iter().map(stored).collect::<Result<Vec<_>>>()?,
        }));
        Ok(())
    }

    fn along_an_axis(&mut self) -> Result<()> {
        let (shape, axis) = self.shape();
        let len = shape[axis as usize];
        let a = &self.floats(&shape)?;
        let k = self.number(1, len);
        for i in [0, 1] {
            self.add(format!("a.topk({k}, {axis})[{i}]"), &[a], |x| {
                Ok(x[0].topk(k, axis)?[i].clone())
            })?;
            // These have many ties.
            let coarse = &(a * 2)?.floor()?;
            let sort = format!("a.sort(dim={axis}, stable=True)[{i}]");
            self.add(sort, &[coarse], |x| Ok(x[0].sort(axis)?[i].clone()))?;
            let sort = format!("a.sort(dim={axis}, stable=True, descending=True)[{i}]");
            self.add(sort, &[coarse], |x| Ok(x[0].sort_descending(axis)?[i].clone()))?;
        }
        self.add(format!("a.argsort({axis})"), &[a], |x| x[0].argsort(axis))?;
        self.add(format!("a.argmin({axis})"), &[a], |x| x[0].argmin(axis))?;
        self.add(format!("(a / 4).cumsum({axis})"), &[a], |x| (&x[0] / 4)?.cumsum(axis))?;
        let with_zeros = &a.lt(-1)?.if_else(0, a.cos()?)?;
        self.add(format!("a.cumprod({axis})"), &[with_zeros], |x| x[0].cumprod(axis))?;
        self.add(format!("a.flip({axis})"), &[a], |x| x[0].flip(axis))?;
        let large = &(a + a.sign())?;
        self.add(format!("F.normalize(a, dim={axis})"), &[large], |x| x[0].normalize(axis))?;
        self.add(format!("a.softmax({axis})"), &[a], |x| x[0].softmax(axis))?;
        self.add(format!("(a > 0.5).any({axis})"), &[a], |x| x[0].gt(0.5)?.any(axis))?;
        self.add(format!("(a > -1).all({axis})"), &[a], |x| x[0].gt(-1)?.all(axis))?;
        self.add(format!("a.reshape({len}, -1)"), &[a], |x| x[0].reshape(&[len, ops::INFER]))?;

        let mut picked = shape.clone();
        picked[axis as usize] = k;
        let source = &self.floats(&picked)?;
        let repeating = &self.ids(len, &picked)?;
        let distinct = &self.floats(&shape)?.topk(k, axis)?[1];
        let entries = &self.ids(len, &[k])?;
        self.add(format!("a.gather({axis}, b)"), &[a, repeating], |x| x[0].gather(axis, &x[1]))?;
        self.add(format!("a.scatter({axis}, b, c)"), &[a, distinct, source], |x| {
            x[0].scatter(axis, &x[1], &x[2])
        })?;
        self.add(format!("a.scatter_add({axis}, b, c)"), &[a, repeating, source], |x| {
            x[0].scatter_add(axis, &x[1], &x[2])
        })?;
        self.add(format!("a.index_add({axis}, b, c)"), &[a, entries, source], |x| {
            x[0].index_add(axis, &x[1], &x[2])
        })
    }

    fn elementwise(&mut self) -> Result<()> {
        let (shape, _) = self.shape();
        let [a, b] = &[self.floats(&shape)?, self.floats(&shape)?];
        let row = &self.floats(&shape[shape.len() - 1..])?;
        self.add("a.lerp(b, c)", &[a, b, row], |x| x[0].lerp(&x[1], &x[2]))?;
        self.add("a.lerp(b, 0.8)", &[a, row], |x| x[0].lerp(&x[1], 0.8))?;
        self.add("F.logsigmoid(a * 5)", &[a], |x| (&x[0] * 5)?.logsigmoid())?;
        self.add("F.softplus(a * 5)", &[a], |x| (&x[0] * 5)?.softplus())?;
        self.add("(a * a + 1).rsqrt()", &[a], |x| (x[0].pow(2)? + 1)?.rsqrt())?;
        self.add("F.gelu(a * 3)", &[a], |x| (&x[0] * 3)?.gelu())?;
        self.add("F.gelu(a * 3, approximate='tanh')", &[a], |x| (&x[0] * 3)?.gelu_tanh())?;
        self.add("F.silu(a) * b.tanh()", &[a, b], |x| ops::swiglu(&x[0], &x[1].tanh()?))?;
        self.add("(a > 0).nonzero()", &[a], |x| x[0].gt(0)?.nonzero())?;
        self.add("((a > 0) & ~(b > 0)) ^ ((a > 1) | (b < 0.5))", &[a, row], |x| {
            let left = x[0].gt(0)?.logical_and(&x[1].gt(0)?.logical_not()?)?;
            left.logical_xor(&x[0].gt(1)?.logical_or(&x[1].lt(0.5)?)?)
        })?;
        let steps = self.number(0, 50);
        let device = self.device;
        self.add(format!("torch.linspace(-1.5, 2, {steps})"), &[], |_| {
            Tensor::linspace(-1.5, 2.0, steps, device)
        })
    }

    fn losses(&mut self) -> Result<()> {
        let [batch, length] = self.pair(1, 4);
        let classes = self.number(5, 9);
        let shape = [batch, classes, length];
        let [a, b] = &[self.floats(&shape)?, self.floats(&shape)?];
        let reductions =
            [(Reduction::Mean, "mean"), (Reduction::Sum, "sum"), (Reduction::None, "none")];
        let (reduction, name) = reductions[self.number(0, 2)];
        // A sum is scaled down, since the sine would magnify its rounding.
        let scale = if name == "sum" { 0.01 } else { 1.0 };
        let pos_weight = &Tensor::full(2.5, &[length], a.dtype(), self.device)?;
        for (function, loss, options) in [
            ("mse_loss", Loss::mse(), ""),
            ("l1_loss", Loss::l1(), ""),
            ("huber_loss", Loss::huber(0.5), "delta=0.5"),
            ("binary_cross_entropy_with_logits", Loss::bce_with_logits(), ""),
            (
                "binary_cross_entropy_with_logits",
                Loss::bce_with_pos_weight(pos_weight),
                "pos_weight=torch.tensor(2.5)",
            ),
            ("kl_div", Loss::kl_div(), ""),
            ("kl_div", Loss::kl_div_log_target(), "log_target=True"),
        ] {
            let loss = loss.reduction(reduction);
            let expression =
                format!("{scale} * F.{function}(a, b.sigmoid(), reduction='{name}', {options})");
            self.add(expression, &[a, b], |x| loss.apply(&x[0], &x[1].sigmoid()?)? * scale)?;
        }
        let expression = "F.kl_div(a.log_softmax(1), b.softmax(1), reduction='batchmean')";
        self.add(expression, &[a, b], |x| ops::kl_div(&x[0].log_softmax(1)?, &x[1].softmax(1)?))?;

        let smoothing = [0.0, 0.2][self.number(0, 1)];
        let loss = CrossEntropy::new().class_axis(1).smoothing(smoothing).reduction(reduction);
        let options = format!("reduction='{name}', label_smoothing={smoothing}");
        // The first target counts, since PyTorch's mean of none is NaN. Of the rest, some are ignored.
        let mut labels = (self.ids(classes + 1, &[batch, length])? - 1)?.to_vec::<i64>()?;
        labels[0] = labels[0].max(0);
        let labels = &Tensor::from_slice(&labels, &[batch, length], self.device)?;
        let weights = &(self.ids(4, &[classes])? + 1)?;
        for (targets, expression) in [(labels, "b, ignore_index=-1"), (&b.softmax(1)?, "b")] {
            let plain = format!("{scale} * F.cross_entropy(a, {expression}, {options})");
            self.add(plain, &[a, targets], |x| loss.apply(&x[0], &x[1])? * scale)?;
            let weighted = format!(
                "{scale} * F.cross_entropy(a, {expression}, weight=c.double() / 4, {options})"
            );
            self.add(weighted, &[a, targets, weights], |x| {
                loss.apply_weighted(&x[0], &x[1], &(&x[2] / 4)?)? * scale
            })?;
        }
        Ok(())
    }

    fn convolutions(&mut self) -> Result<()> {
        let groups = self.number(1, 3);
        let most = [1, 3, 10][self.number(0, 2)];
        let [inputs, outputs] = self.pair(1, most);
        let [size, stride, dilation, padding] =
            [self.pair(1, 3), self.pair(1, 3), self.pair(1, 2), self.pair(0, 2)];
        let extra = stride.map(|stride| self.number(0, stride - 1));
        let [height, width] = self.pair(5, 9);
        let batch = self.number(1, 3);
        let image = &self.floats(&[batch, groups * inputs, height, width])?;
        let line = &image.select(2, 0)?;
        let bias = &self.floats(&[groups * outputs])?;
        let scale = ((inputs * size[0] * size[1]) as f64).sqrt();
        let weight = &(self.floats(&[groups * outputs, inputs, size[0], size[1]])? / scale)?;
        let transposed = &(self.floats(&[groups * inputs, outputs, size[0], size[1]])? / scale)?;

        let window = Window::uneven(stride, padding).dilation(dilation).groups(groups);
        let options = format!(
            "a, b, c, stride={stride:?}, padding={padding:?}, dilation={dilation:?}, groups={groups}"
        );
        self.add(format!("F.conv2d({options})"), &[image, weight, bias], |x| {
            ops::conv2d(&x[0], &x[1], Some(&x[2]), window)
        })?;
        self.add(
            format!("F.conv_transpose2d({options}, output_padding={extra:?})"),
            &[image, transposed, bias],
            |x| ops::conv_transpose2d(&x[0], &x[1], Some(&x[2]), window.output_padding(extra)),
        )?;

        let [[stride, _], [padding, _], [dilation, _], [extra, _]] =
            [stride, padding, dilation, extra];
        let window = Window::new(stride, padding).dilation([dilation; 2]).groups(groups);
        let options = format!(
            "a, b, stride={stride}, padding={padding}, dilation={dilation}, groups={groups}"
        );
        self.add(format!("F.conv1d({options})"), &[line, &weight.select(2, 0)?], |x| {
            ops::conv1d(&x[0], &x[1], None, window)
        })?;
        self.add(
            format!("F.conv_transpose1d({options}, output_padding={extra})"),
            &[line, &transposed.select(2, 0)?],
            |x| ops::conv_transpose1d(&x[0], &x[1], None, window.output_padding([extra; 2])),
        )
    }

    fn images(&mut self) -> Result<()> {
        let [groups, members] = self.pair(1, 3);
        let [height, width] = self.pair(3, 9);
        let channels = groups * members;
        let a = &self.floats(&[2, channels, height, width])?;
        let [weight, bias] = &[self.floats(&[channels])?, self.floats(&[channels])?];
        self.add(format!("F.group_norm(a, {groups}, b, c)"), &[a, weight, bias], |x| {
            ops::group_norm(&x[0], groups, &x[1], &x[2], 1e-5)
        })?;
        let size = self.pair(1, 14);
        let aligned = self.generator.random();
        let resize =
            format!("F.interpolate(a, {size:?}, mode='bilinear', align_corners={aligned})");
        self.add(resize, &[a], |x| x[0].resize_bilinear2d(size, aligned))?;
        self.add(format!("F.adaptive_avg_pool2d(a, {size:?})"), &[a], |x| {
            x[0].adaptive_avg_pool2d(size)
        })?;
        let tied = &(a * 2)?.floor()?;
        self.add(format!("F.adaptive_max_pool2d(a, {size:?})"), &[tied], |x| {
            x[0].adaptive_max_pool2d(size)
        })?;
        let [size, stride, padding] = [self.pair(2, 3), self.pair(1, 3), self.pair(0, 1)];
        let options = format!("{size:?}, {stride:?}, {padding:?}");
        let window = Window::uneven(stride, padding);
        self.add(format!("F.max_pool2d(a, {options})"), &[tied], |x| {
            x[0].max_pool2d(size, window)
        })?;
        self.add(format!("F.avg_pool2d(a, {options})"), &[a], |x| x[0].avg_pool2d(size, window))
    }

    fn attention(&mut self) -> Result<()> {
        let [batch, shared] = self.pair(1, 2);
        let heads = shared * self.number(1, 2);
        let [queries, keys] = self.pair(1, 9);
        let size = self.number(2, 9);
        let q = &self.floats(&[batch, heads, queries, size])?;
        let [k, v] = &[
            self.floats(&[batch, shared, keys, size])?,
            self.floats(&[batch, shared, keys, size])?,
        ];
        let bias = &self.floats(&[1, heads, queries, keys])?;
        let call =
            |mask| format!("F.scaled_dot_product_attention(a, b, c, {mask}, enable_gqa=True)");
        self.add(call("d"), &[q, k, v, bias], |x| {
            Attention::new().bias(&x[3]).apply(&x[0], &x[1], &x[2])
        })?;
        let real = &self.ids(3, &[batch, keys])?.minimum(1)?;
        self.add(call("d[:, None, None].bool()"), &[q, k, v, real], |x| {
            Attention::new().key_padding(&x[3]).apply(&x[0], &x[1], &x[2])
        })
    }
}

#[test]
#[ignore = "needs PyTorch"]
fn ops_and_their_two_derivatives_agree_with_pytorchs() -> Result<()> {
    let times: usize = std::env::var("HALFSTEP_FUZZ").map_or(1, |times| times.parse().unwrap());
    halfstep::seed(1);
    let generator = ChaCha8Rng::seed_from_u64(1);
    let cases = std::cell::RefCell::new(Cases { generator, device: Device::Cpu, all: Vec::new() });
    crate::devices::on_each_device(|device| {
        let mut cases = cases.borrow_mut();
        cases.device = device;
        for _ in 0..times * if device == Device::Cpu { 40 } else { 8 } {
            cases.along_an_axis()?;
            cases.elementwise()?;
            cases.losses()?;
            cases.convolutions()?;
            cases.images()?;
            cases.attention()?;
        }
        Ok(())
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, json!(cases.borrow().all).to_string()).unwrap();
    crate::python("random_ops.py", file.path());
    Ok(())
}
