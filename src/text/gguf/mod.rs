//! Writing a model, with its tokenizer and its chat template, as a GGUF file for llama.cpp.

mod architecture;
mod container;
mod splitting;
mod tensors;
mod values;
mod vocabulary;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, ensure};
use architecture::Architecture;
use container::{Encoding, Keys, MAGIC, Writer};
use tensors::Planned;

use super::{Event, OnEvent, Pretrained, in_file};
use crate::models::Builder;
use crate::models::decoder::HEAD_PATH;
use crate::models::hf::format::WeightFormat;
use crate::ops::Packed;
use crate::tensor::Context;
use crate::{Device, Error, Result, disk};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/export.md")]
struct Guide;

/// The export of a model to a GGUF file, which llama.cpp and Ollama load. [`Gguf::new`] makes every
/// check that needs no weights, and [`Gguf::write`] then holds one tensor in memory at a time.
///
/// ```no_run
/// use halfstep::text::{Gguf, Pretrained};
///
/// let model = Pretrained::open("HuggingFaceTB/SmolLM2-135M-Instruct", |_| ())?;
/// Gguf::new(&model, "smol.gguf", Some(8), |_| ())?.write(|_, _| ())?;
/// # Ok::<(), halfstep::Error>(())
/// ```
pub struct Gguf {
    path: PathBuf,
    bits: Option<usize>,
    keys: Keys,
    tensors: Vec<Planned>,
    builder: Builder,
}

debug_with!([] Gguf, path, bits);

impl Gguf {
    /// Prepares to write `model` to `path`, which must be new or an earlier GGUF file.
    ///
    /// With `bits`, which are 8 or 4, the blocks' matrices are packed as [`quantize`] packs them without
    /// calibration. Otherwise each has FP16 or BF16, whichever changes it less. A model that is quantized
    /// already keeps its integers, and an adapter is merged in. A model or a tokenizer that llama.cpp
    /// would compute differently is refused, by the name of the setting.
    ///
    /// [`quantize`]: crate::models::quantize()
    pub fn new(
        model: &Pretrained,
        path: impl AsRef<Path>,
        bits: Option<usize>,
        on_event: impl Fn(Event),
    ) -> Result<Self> {
        let Pretrained { folder, config, tokenizer_files, adapter, .. } = model;
        let path = path.as_ref();
        in_file(path, || check_target(path))?;
        bits.map(WeightFormat::packed).transpose()?;
        let mut keys = Keys::default();
        let architecture = in_file(adapter.as_ref().unwrap_or(folder), || {
            if let Some((own, asked)) = config.bits().zip(bits) {
                ensure!(
                    own == asked,
                    "it is quantized to {own} bits; for {asked}, start from the original"
                );
            }
            let architecture = Architecture::of(config)?;
            architecture.describe(&mut keys);
            ensure!(
                tokenizer_files.has_tokenizer(),
                "it has no tokenizer.json, and llama.cpp needs one"
            );
            vocabulary::describe(tokenizer_files, config.vocabulary(), &mut keys, &on_event)
                .context("its tokenizer cannot be exported")?;
            Ok(architecture)
        })?;
        let tensors = tensors::plan(&architecture);
        if config.bits().is_some() && adapter.is_some() {
            report!(
                on_event,
                Notice,
                "The matrices that the adapter changes cannot keep their integers"
            );
        }
        if bits.or(config.bits()).is_some() {
            report_odd_rows(&tensors, &on_event);
        }
        let mut source = config.open_weights(folder)?;
        let spec = &architecture.spec;
        if spec.tied {
            source
                .weights
                .tie(&format!("{}.weight", spec.embedding_path), &format!("{HEAD_PATH}.weight"))?;
        }
        let format = WeightFormat { frozen_dtype: None, ..config.format().clone() };
        let builder = Builder::new(Some(source), &format, Device::Cpu)?;
        Ok(Self { path: path.into(), bits, keys, tensors, builder })
    }

    /// Writes the file, with the guarantees of [`disk::write`]. `progress` is called with the number of
    /// tensors that are written, and the number of all.
    pub fn write(self, mut progress: impl FnMut(usize, usize)) -> Result<()> {
        let Self { path, bits, keys, tensors, mut builder } = self;
        let failed = |error| Error::file(&path, error);
        let fill = |partial: &Path| {
            let file = BufWriter::new(File::create(partial).map_err(failed)?);
            let entries = tensors.iter().map(|x| (x.name.clone(), x.shape.clone()));
            let mut writer = Writer::new(file, keys, entries).map_err(failed)?;
            let mut matrices = BTreeMap::new();
            for (index, tensor) in tensors.iter().enumerate() {
                let values = tensor.read(&mut builder, bits)?;
                writer.begin(index, values.encoding()).map_err(failed)?;
                values.encode(tensor.interleaved, |x| writer.file.write_all(x).map_err(failed))?;
                *matrices.entry(values.encoding()).or_insert(0) += usize::from(tensor.is_matrix());
                progress(index + 1, tensors.len());
            }
            builder.finish()?;
            let usual = matrices.into_iter().max_by_key(|&(_, count)| count);
            writer.finish(usual.map_or(Encoding::F32, |(encoding, _)| encoding)).map_err(failed)
        };
        disk::write_with(&path, |partial| Context::internal().enter(|| fill(partial)))
    }
}

/// Fails unless `path` can be written without losing anything but an earlier export.
fn check_target(path: &Path) -> anyhow::Result<()> {
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(".".as_ref());
    ensure!(folder.is_dir(), "there is no folder {}", folder.display());
    let Ok(old) = path.metadata() else { return Ok(()) };
    ensure!(old.is_file(), "it is not a file; name one, such as model.gguf");
    let mut start = Vec::new();
    File::open(path)?.take(MAGIC.len() as u64).read_to_end(&mut start)?;
    ensure!(
        start.is_empty() || start == MAGIC,
        "it exists and is not a GGUF file, so it is not replaced"
    );
    Ok(())
}

/// Says which matrices cannot be packed.
fn report_odd_rows(tensors: &[Planned], on_event: OnEvent) {
    let matrices = tensors.iter().filter(|tensor| tensor.is_matrix());
    let lengths = matrices.map(|tensor| (&tensor.name, tensor.shape[tensor.shape.len() - 1]));
    let odd = Vec::from_iter(lengths.filter(|(_, length)| !length.is_multiple_of(Packed::GROUP)));
    if let Some((name, length)) = odd.first() {
        let cause =
            format!("llama.cpp packs only rows that are a multiple of {} long", Packed::GROUP);
        let count = odd.len();
        report!(
            on_event,
            Notice,
            "{cause}, so {count} of the matrices get 16 bits, such as {name} with rows of {length}"
        );
    }
}
