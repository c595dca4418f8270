use halfstep::custom::{Arg, Backward, Cast, CudaCode, Forward, Gradients, Grid, Op, apply};
use halfstep::{Precision, autocast, gradcheck, recompute};

use super::*;

/// x², with whatever gradient the function gives.
struct Square(fn(&Tensor, &Backward) -> Result<Gradients>);

const RIGHT: fn(&Tensor, &Backward) -> Result<Gradients> =
    |grad, context| Ok(vec![Some(((grad * context.saved(0)?)? * 2)?)]);

impl Op for Square {
    fn name(&self) -> &'static str {
        "square"
    }

    fn cast(&self, _: usize) -> Cast {
        Cast::Autocast
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        context.save(&inputs[0]);
        &inputs[0] * &inputs[0]
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        self.0(grad, context)
    }
}

#[test]
fn an_op_of_ones_own_follows_its_cast_rule_under_recomputation() {
    on_each_device(|device| {
        let x = tensor(&[257.0], &[], device).tracked()?;
        let y = autocast(Precision::BF16, || recompute(&x, |x| apply(Square(RIGHT), &[x])))?;
        assert_eq!((y.dtype(), y.item()?, gradient(&y, &x)), (DType::BF16, 65536.0, vec![512.0]));
        Ok(())
    });
}

#[test]
fn a_wrong_gradient_is_named() {
    let x = tensor(&[1.0, 2.0], &[2], Device::Cpu);
    let check = |backward| gradcheck(&[&x], |x| apply(Square(backward), &[&x[0]]));
    check(RIGHT).unwrap();
    assert_refused(
        check(|grad, _| Ok(vec![Some((grad * 2)?)])),
        &["gradcheck", "element 1 of input 0"],
    );
    assert_refused(check(|_, _| Ok(vec![])), &["square", "missing"]);
    assert_refused(check(|grad, _| Ok(vec![Some(grad.sum(..)?)])), &["square", "does not fit"]);
    assert_refused(check(|_, context| Ok(vec![Some(context.saved(1)?.clone())])), &["slot 1"]);
}

#[test]
fn a_launch_is_checked_before_it_runs() {
    static FILL: CudaCode = CudaCode::new(
        b".version 7.0\n.target sm_75\n.address_size 64\n\
          .visible .entry fill(.param .u64 out, .param .f32 value) {\n\
          .reg .b64 %rd<2>;\n.reg .f32 %f<1>;\n\
          ld.param.u64 %rd0, [out];\nld.param.f32 %f0, [value];\ncvta.to.global.u64 %rd1, %rd0;\n\
          st.global.f32 [%rd1], %f0;\nret;\n}\n",
    );
    on_each_device(|device| {
        // SAFETY: the kernel writes one float, and each output has one.
        let fill = |name, out: &mut Tensor, value| unsafe {
            FILL.launch(name, Grid::over(1, 1, 1), &mut [Arg::Output(out), value])
        };
        let new = || Tensor::zeros(&[2, 2], DType::F32, device);
        let mut out = new()?;
        if device == Device::Cpu {
            assert_refused(fill("fill", &mut out, Arg::F32(7.0)), &["fill", "GPU"]);
            return Ok(());
        }
        fill("fill", &mut out, Arg::F32(7.0))?;
        assert_eq!(values(&out), [7.0, 0.0, 0.0, 0.0]);
        assert_refused(fill("fill", &mut out, Arg::I64(7)), &["[8, 4]", "[8, 8]"]);
        assert_refused(fill("spill", &mut out, Arg::F32(7.0)), &["spill"]);
        assert_refused(fill("fill", &mut out.clone(), Arg::F32(7.0)), &["shares"]);
        let mut strided = new()?.t()?;
        assert_refused(fill("fill", &mut strided, Arg::F32(7.0)), &["contiguous"]);
        Ok(())
    });
}
