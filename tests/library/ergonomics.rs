//! What keeps scripts short: strings as paths, `?` on files, generic modules, and errors that say where.

use std::borrow::Borrow;
use std::marker::PhantomData;

use halfstep::Device::Cpu;
use halfstep::models::{Config, Gpt, GptConfig, LanguageModel};
use halfstep::nn::{BatchNorm, Conv2d, Embedding, Layer, LayerNorm, Linear, Module, Sequential};
use halfstep::{Error, impl_module, ops};

use super::*;

fn paths(module: &dyn Module) -> String {
    Vec::from_iter(module.named_parameters().into_iter().map(|(path, _)| path)).join(" ")
}

#[test]
#[allow(clippy::needless_borrow)]
fn paths_may_be_strings_and_io_errors_convert() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let name = |name: &str| format!("{}/{name}", folder.path().display());
    let layer = Linear::new(2, 2, Cpu)?;
    layer.save_weights(name("a"))?;
    let boxed: Box<dyn Layer> = Box::new(Linear::new(2, 2, Cpu)?);
    boxed.load_weights(name("a").as_str())?;
    let borrowed: &dyn Module = &*boxed;
    (&borrowed).save_weights(name("b"))?;
    assert_eq!(std::fs::read(name("a"))?, std::fs::read(name("b"))?);

    Gpt::new(&GptConfig::new(4, 4, 1, 1, 4), Cpu)?.save(name("gpt"))?;
    let model = Config::read(name("gpt"))?.load(name("gpt"), Cpu)?;
    model.save(name("boxed"))?;
    let borrowed: &dyn LanguageModel = &*model;
    borrowed.save(name("borrowed").as_ref())?;
    let weights =
        |folder: &str| -> Result<_> { Ok(std::fs::read(name(folder) + "/model.safetensors")?) };
    assert_eq!([weights("boxed")?, weights("borrowed")?], [weights("gpt")?, weights("gpt")?]);
    assert!(
        matches!(weights("absent"), Err(Error::Io(x)) if x.kind() == std::io::ErrorKind::NotFound)
    );
    Ok(())
}

#[test]
fn generic_structs_are_modules() -> Result<()> {
    struct Stack<'a, L, const N: usize> {
        layers: [L; N],
        shared: &'a Parameter,
    }
    impl_module!(impl<'a, L: Layer + 'a, const N: usize> Stack<'a, L, N> { layers: "h", shared });
    struct Wrap<M, F, T> {
        inner: M,
        after: F,
        kind: PhantomData<T>,
    }
    impl_module!(impl<F: Fn(u8) -> Vec<u8>, M, T: Borrow<Vec<u8>>> Wrap<M, F, T> where M: Module, { inner; after, kind });
    struct Concrete<M> {
        inner: M,
    }
    impl_module!(Concrete<Parameter> { inner });

    let shared = parameter(&[1.0], &[1], Cpu);
    let stack = Stack { layers: [Linear::new(1, 1, Cpu)?.without_bias()], shared: &shared };
    let wrap = Wrap { inner: stack, after: |x| vec![x], kind: PhantomData::<Vec<u8>> };
    assert_eq!(paths(&wrap), "inner.h.0.weight inner.shared");
    assert_eq!(paths(&Concrete { inner: shared.clone() }), "inner");
    Ok(())
}

#[test]
fn a_list_of_layers_runs_them_in_turn() -> Result<()> {
    let layers = vec![Linear::new(2, 3, Cpu)?, Linear::new(3, 1, Cpu)?];
    let x = Tensor::randn(&[4, 2], Cpu)?;
    assert_eq!(values(&layers.forward(&x)?), values(&layers[1].forward(&layers[0].forward(&x)?)?));
    assert_refused(layers.forward(&x.t()?), &["linear", "in layer 0"]);
    Ok(())
}

#[test]
fn an_error_names_the_module_that_it_arose_in() {
    struct Block {
        fc: Box<dyn Layer>,
    }
    impl_module!(Block { fc });
    struct Net {
        blocks: Vec<Block>,
    }
    impl_module!(Net { blocks });

    on_each_device(|device| {
        let layers: [(Box<dyn Layer>, &str); 6] = [
            (Box::new(Linear::new(3, 3, device)?), "linear"),
            (Box::new(Conv2d::new(3, 3, 1, device)?), "conv2d"),
            (Box::new(LayerNorm::new(3, device)?), "layer_norm"),
            (Box::new(BatchNorm::new(3, device)?), "batch_norm"),
            (Box::new(Embedding::new(3, 3, device)?), "embedding"),
            (
                Box::new(
                    Sequential::new().map(|x| x.reshape(&[7])).then(Linear::new(7, 1, device)?),
                ),
                "reshape",
            ),
        ];
        let (layers, names): (Vec<_>, Vec<_>) = layers.into_iter().unzip();
        let net = Net { blocks: layers.into_iter().map(|fc| Block { fc }).collect() };
        net.parameters();
        let x = Tensor::randn(&[2, 2, 2, 2], device)?;
        for (i, (block, name)) in net.blocks.iter().zip(names).enumerate() {
            // Listing a part of the model does not shorten its paths.
            block.parameters();
            let error = block.fc.forward(&x).unwrap_err();
            assert!(matches!(error, Error::Op { op, .. } if op == name), "{error}");
            assert_eq!(error.to_string().matches(&format!("blocks.{i}.fc.")).count(), 1, "{error}");
        }
        let weight = net.parameters()[0].value();
        assert_refused(x.matmul(&weight), &["blocks.0.fc.weight"]);
        assert_refused(&x + &weight, &["blocks.0.fc.weight"]);

        let unlisted = Sequential::new().map(Tensor::relu).then(Linear::new(3, 3, device)?);
        assert_refused(unlisted.forward(&x), &["(1.weight)"]);
        Ok(())
    });
}

#[test]
fn joining_many_tensors_names_only_one_that_does_not_fit() {
    let mut rows = vec![tensor(&[0.0; 2], &[1, 2], Cpu); 500];
    rows.push(tensor(&[0.0; 3], &[1, 3], Cpu));
    for result in [ops::cat(&rows, 0), ops::stack(&rows, 0)] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains("[1, 3]") && message.len() < 100, "{message}");
    }
}
