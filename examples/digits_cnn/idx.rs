//! Reading images and labels in the IDX format of MNIST.

use std::io::Read;
use std::path::Path;

use halfstep::data::Dataset;
use halfstep::{DType, Device, Tensor};

use crate::common::Outcome;

/// Reads the folder's `train-images…` and `train-labels…` files, which may be gzipped.
pub fn read(folder: &Path, device: Device) -> Outcome<Dataset<2>> {
    let file = |start: &str, rank| {
        let named = |error| format!("{}: {start}: {error}", folder.display());
        find(folder, start).and_then(|bytes| parse(&bytes, rank, device)).map_err(named)
    };
    let images = (file("train-images", 3)?.unsqueeze(1)? / 255)?;
    let labels = file("train-labels", 1)?.to_dtype(DType::I64)?;
    let [count, _, height, width] = images.dims()?;
    if count != labels.len() || count < 5 || height.min(width) < 4 {
        let needed = "5 or more images of at least 4 x 4 pixels, with a label each";
        return Err(format!(
            "{}: expected {needed}, found {images:?} and {labels:?}",
            folder.display()
        )
        .into());
    }
    Ok(Dataset::new([images, labels])?)
}

fn find(folder: &Path, start: &str) -> Outcome<Vec<u8>> {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let paths = folder.read_dir()?.flatten().map(|entry| entry.path());
    let path = paths
        .filter(|path| path.is_file() && name(path).starts_with(start))
        .min()
        .ok_or("no such file")?;
    let mut file = std::fs::File::open(&path)?;
    let mut bytes = Vec::new();
    if name(&path).ends_with(".gz") {
        flate2::read::GzDecoder::new(file).read_to_end(&mut bytes)?;
    } else {
        file.read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

/// Parses an IDX file. Its header has two zeros, an 8 that means bytes, and the rank. Each size
/// follows as a big-endian u32.
fn parse(bytes: &[u8], rank: u8, device: Device) -> Outcome<Tensor> {
    let rest =
        bytes.strip_prefix(&[0, 0, 8, rank]).ok_or(format!("not IDX bytes of {rank} axes"))?;
    let (sizes, values) = rest.split_at_checked(4 * usize::from(rank)).ok_or("cut short")?;
    let shape: Vec<usize> =
        sizes.as_chunks().0.iter().map(|&size| u32::from_be_bytes(size) as usize).collect();
    Ok(Tensor::from_slice(values, &shape, device)?)
}
