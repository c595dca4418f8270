//! Saying what was given in place of a safetensors file, and how to get one from it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use memchr::memmem;
use memmap2::Mmap;

use crate::{Error, Result};

/// How to convert a file of `torch.save`.
const FROM_PYTORCH: &str = "convert it in Python with \
    safetensors.torch.save_file(torch.load(FILE, map_location=\"cpu\"), \"model.safetensors\"), \
    taking its \"state_dict\" if it holds a whole run";

/// Describes the contents of the file at `path`, unless they could be safetensors.
pub fn describe_file(path: &Path, bytes: &[u8]) -> Option<String> {
    // Safetensors begins with the length of its JSON, in 8 bytes of which the last 4 are zero.
    if bytes.get(4..9) == Some(b"\0\0\0\0{") {
        return None;
    }
    let start = &bytes[..bytes.len().min(256)];
    // A zip file names its first entry at its start, and all of them at its end.
    let end = &bytes[bytes.len().saturating_sub(1 << 16)..];
    let names = |name: &[u8]| [start, end].iter().any(|part| memmem::find(part, name).is_some());
    let text = encoding_rs::UTF_8.decode(start).0;
    let text = text.trim_start();
    let from_numpy = "convert it in Python with safetensors.numpy.save_file";
    let (kind, step): (_, &str) = match start {
        [] => ("an empty file", "write or download it again"),
        [b'P', b'K', 3, 4, ..] if names(b"data.pkl") || names(b"/byteorder") => {
            ("a PyTorch file", FROM_PYTORCH)
        }
        [0x80, 2..=5, ..] => ("a pickle, such as an older PyTorch file", FROM_PYTORCH),
        [b'P', b'K', 3, 4, ..] if names(b".npy") => (
            "a NumPy npz archive",
            &format!("{from_numpy}(dict(numpy.load(FILE)), \"model.safetensors\")"),
        ),
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => (
            "a NumPy array",
            &format!("{from_numpy}({{NAME: numpy.load(FILE)}}, \"model.safetensors\")"),
        ),
        [b'P', b'K', 3, 4, ..] => ("a zip archive", "unpack it"),
        [0x1f, 0x8b, 8, ..] => ("a gzip archive", "unpack it"),
        [b'G', b'G', b'U', b'F', ..] => (
            "a GGUF file",
            "take the original model's weights, or convert it with transformers' \
             from_pretrained(FOLDER, gguf_file=NAME) and save_pretrained",
        ),
        [0x89, b'H', b'D', b'F', ..] => (
            "an HDF5 file, as Keras writes",
            &format!("read its arrays with h5py, and {from_numpy}"),
        ),
        _ if text.starts_with("version https://git-lfs") => {
            ("a Git LFS pointer", "fetch the real file with `git lfs pull`")
        }
        _ if text.starts_with('<') => ("a web page", "download the raw file that it shows"),
        _ if text.starts_with('{') => ("JSON", "name the .safetensors file that goes with it"),
        _ if path.extension().is_some_and(|end| end == "onnx") => {
            ("an ONNX model", &format!("read its initializers with onnx, and {from_numpy}"))
        }
        _ => return None,
    };
    Some(format!("this is {kind}, not safetensors; {step}"))
}

/// Describes the file at `path`, if it is there and is known not to be safetensors.
fn describe_path(path: &Path) -> Option<String> {
    let file = path.is_file().then(|| File::open(path))?.ok()?;
    // SAFETY: the map is only read, and only for the length of this call.
    describe_file(path, &unsafe { Mmap::map(&file) }.ok()?)
}

/// Lists the files in `folder` that have one of these extensions, in order.
fn files_in(folder: &Path, extensions: &[&str]) -> BTreeSet<PathBuf> {
    let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    files
        .filter(|file| extensions.iter().any(|end| file.extension() == Some(end.as_ref())))
        .collect()
}

/// Describes the weights of another format that `folder` holds, as the end of a sentence. It is empty
/// if there are none.
pub fn other_weights(folder: &Path) -> String {
    let mut files = Vec::from_iter(files_in(
        folder,
        &["bin", "ckpt", "gguf", "h5", "npz", "onnx", "pt", "pth"],
    ));
    // A folder of `transformers` may hold other pickles too, such as `optimizer.pt`.
    files.sort_by_key(|file| {
        !file.file_name().is_some_and(|x| x.to_string_lossy().contains("model"))
    });
    let describe =
        |file: &PathBuf| Some(format!(", but {}: {}", file.display(), describe_path(file)?));
    files.iter().find_map(describe).unwrap_or_default()
}

/// Describes a folder that was given in place of a file.
pub fn describe_folder(folder: &Path) -> String {
    let step = match files_in(folder, &["safetensors"]).first() {
        Some(file) => format!("name a file in it, such as {}", file.display()),
        None => format!("it holds no such file{}", other_weights(folder)),
    };
    format!("this is a folder, not a safetensors file; {step}")
}

/// Fails if `path` is a file, where a model's folder is wanted.
pub fn refuse_file(path: &Path) -> Result<()> {
    if !path.is_file() {
        return Ok(());
    }
    let wanted = "a model is a folder with config.json and model.safetensors";
    Err(Error::file(
        path,
        match describe_path(path).filter(|_| path.extension() != Some("json".as_ref())) {
            Some(description) => format!("{wanted}, and {description}"),
            None => format!("{wanted}; name that folder, and not a file"),
        },
    ))
}
