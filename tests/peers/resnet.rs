//! The model of `examples/resnet.rs`, against what `resnet_logits.py` records.

#[path = "../../examples/shared/resnet.rs"]
mod model;

use std::io::Write;
use std::path::Path;
use std::process::Command;

use halfstep::nn::{Layer, Module, StateDict};
use halfstep::text::hub;
use halfstep::{Device, Result, eval_mode, no_grad};

#[test]
#[ignore = "needs PyTorch, and ResNet-18 from the hub"]
fn the_example_resnet_gives_pytorchs_logits() -> Result<()> {
    let weights = match hub::fetch("timm/resnet18.a1_in1k", |_| ()) {
        Ok(folder) => folder.join("model.safetensors"),
        Err(why) => {
            _ = writeln!(std::io::stderr(), "SKIPPED, since the hub did not serve it: {why}");
            return Ok(());
        }
    };
    let folder = tempfile::tempdir()?;
    let results = folder.path().join("results.safetensors");
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("peers/resnet_logits.py");
    assert!(
        Command::new("python3").arg("-B").args([&script, &weights, &results]).status()?.success()
    );
    let theirs = StateDict::open(results)?;

    let model = model::resnet18(1000, Device::Cpu)?;
    model.load_weights(&weights)?;
    let images = theirs.get("images")?;
    let evaluated = no_grad(|| eval_mode(|| model.forward(&images)))?;
    let trained = no_grad(|| model.forward(&images))?;
    let (_, running_var) = model.named_buffers().pop().unwrap();
    for (name, ours) in
        [("evaluated", evaluated), ("trained", trained), ("running_var", running_var.value())]
    {
        let error = (ours - theirs.get(name)?)?.abs()?.max(..)?.item()?;
        println!("{name} differs by {error:.1e}");
        assert!(error < 1e-4);
    }
    Ok(())
}
