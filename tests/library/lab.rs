use std::time::Duration;

use halfstep::nn::{Layer, Linear, Module, Sequential};
use halfstep::optim::{AdamW, Optimizer};
use halfstep::{Precision, data, lab};

use super::*;

#[test]
fn a_profile_sorts_kernels_by_module_and_phase_and_counts_waits() {
    on_each_device(|device| {
        let model = Sequential::new()
            .then(Linear::new(8, 16, device)?)
            .map(Tensor::relu)
            .then(Linear::new(16, 2, device)?);
        let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.1));
        let ((), profile) = lab::profile(&model, || {
            let x = data::loading(|| {
                data::loading(|| std::thread::sleep(Duration::from_millis(20)));
                Tensor::randn(&[4, 8], device)
            })?;
            optimizer.backward(&model.forward(&x)?.sum(..)?)?;
            optimizer.step().map(drop)
        })?;
        let row =
            |rows: &[lab::Row], name| rows.iter().find(|row| row.name == name).unwrap().clone();
        let matmul = row(&profile.kernels, "matmul");
        assert_eq!(
            (matmul.launches, matmul.flops),
            (5, 2 * (2 * 4 * 8 * 16) + 3 * (2 * 4 * 16 * 2))
        );
        // The first layer has two matmuls, its activation in both passes, and the sum for its bias.
        assert_eq!(row(&profile.modules, "0").launches, 5);
        let adamw = row(&profile.kernels, "adamw");
        let peaks = profile.roofline;
        let moves_longer = adamw.bytes as f64 / peaks.bandwidth > adamw.flops as f64 / peaks.fp32;
        assert_eq!(adamw.bound == lab::Bound::Memory, moves_longer);
        // The simulator interprets arithmetic but copies at full speed, so either may bound it.
        if !device.describe()?.contains("simulated") {
            assert_eq!(adamw.bound, lab::Bound::Memory);
        }
        for rows in [&profile.kernels, &profile.modules, &profile.phases] {
            let seconds: f64 = rows.iter().map(|row| row.seconds).sum();
            assert!((seconds / profile.kernel_seconds - 1.0).abs() < 1e-6);
        }
        assert_eq!(profile.phases.len(), 3);
        assert!((0.02..profile.seconds).contains(&profile.data_seconds), "{profile}");

        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("trace.json");
        profile.write_trace(&file)?;
        let trace: serde_json::Value =
            serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        let spans = |name| {
            trace["traceEvents"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|x| x["ph"] == "X" && x["name"] == name)
                .count()
        };
        assert_eq!([spans("matmul"), spans("backward"), spans("data")], [5, 1, 1]);
        assert_refused(
            profile.write_trace(folder.path().join("no/trace.json")),
            &["no/trace.json"],
        );
        Ok(())
    });
}

#[test]
fn a_race_gives_the_error_of_the_precision_and_not_of_new_masks() {
    on_each_device(|device| {
        let layer = Linear::new(16, 16, device)?;
        let x = Tensor::randn(&[16, 16], device)?;
        let race = lab::against_fp32(Precision::BF16, || layer.forward(&x)?.dropout(0.5))?;
        // The error comes from three roundings of up to 2⁻⁸ each.
        assert!((1e-4..3.0 / 256.0).contains(&race.error), "{race}");
        assert!(race.timing.runs >= 5 && race.speed_up() > 0.0);
        Ok(())
    });
}

#[test]
fn cublas_agrees_with_our_matmul_on_views() {
    on_each_device(|device| {
        if let Err(why) = lab::cublas_version(device) {
            if device != Device::Cpu {
                drop(writeln!(std::io::stderr(), "SKIPPED on the GPU: {why}"));
            }
            return Ok(());
        }
        let x = Tensor::randn(&[9, 9], device)?;
        let views = [x.clone(), x.t()?, x.narrow(0, 1, 1)?.broadcast_to(&[9, 9])?];
        for (a, b) in views.iter().flat_map(|a| views.iter().map(move |b| (a, b))) {
            assert!(
                lab::relative_error(&lab::cublas_matmul(a, b)?, &a.matmul(b)?)?
                    < 9.0 * f64::from(f32::EPSILON)
            );
        }
        Ok(())
    });
}
