//! Reading data files as tokens.

use std::collections::HashSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::ensure;

use super::characters::Characters;
use super::chat::RecordEncoder;
use super::input::Input;
use super::records::{Content, Record, Shapes, warn_of_slips};
use super::tokenizer::Framed;
use super::tokens::{MASKED, Part, Tokens, pieces};
use super::{Columns, Event, OnEvent, Tokenizer, TokenizerFiles, folder, in_file, invalid};
use crate::{Device, Result, Tensor};

/// An estimate tokenizes about this many bytes of text.
const SAMPLE_BYTES: usize = 2 << 20;

/// Reads text, records and token files as a [`Corpus`].
///
/// `Reader::default()` gives each distinct character a token, in sorted order, and
/// [`Pretrained::reader`](super::Pretrained::reader) uses a model's tokenizer.
///
/// ```
/// let folder = tempfile::tempdir().unwrap();
/// let path = folder.path().join("sums.jsonl");
/// std::fs::write(&path, r#"{"prompt": "1+1=", "completion": "2"}"#).unwrap();
/// let corpus = halfstep::text::Reader::default().read(&[path], |_| ())?;
/// // A newline ends each record.
/// assert_eq!((corpus.records, corpus.tokens()), (1, 6));
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Reader {
    /// The tokenizer to use. Without one, the tokens of text are its characters.
    pub tokenizer: Option<TokenizerFiles>,
    /// The columns that hold the parts of a record, where they do not have the usual names.
    pub columns: Columns,
    /// Whether to read as the first version of `halfstep train` did, so that its runs can resume.
    /// Only the last file is read, only `.jsonl` files have records, and those form one stream.
    pub is_legacy: bool,
    /// Whether a model's tokenizer may stop after a sample, which is enough to time a step.
    pub is_estimate: bool,
    /// Whether a prompt is taken as it is. By default it is a user's turn, and its completion is the
    /// assistant's, if the tokenizer has a chat template.
    pub is_raw: bool,
}

/// Where the tokens of one record lie, or those of a whole file that has no records.
pub struct Span {
    pub range: Range<usize>,
    pub has_prompt: bool,
}

/// The tokens of some data files, one file after another. A [`Reader`] makes it.
///
/// Text is held in memory, and a token file is read from the disk as its tokens are needed.
///
/// ```
/// let corpus = halfstep::text::Reader::default().read_str("a word", "banana")?;
/// assert_eq!(corpus.vocabulary(), 3);
/// assert_eq!(corpus.ids(0..4)?, [1, 0, 2, 0]);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Default)]
pub struct Corpus {
    /// The name by which messages refer to the data.
    pub name: String,
    /// The files of the tokenizer that made the tokens, to save with a model that learns them.
    pub tokenizer_files: TokenizerFiles,
    /// The number of records in the data.
    pub records: usize,
    /// The size of the data over the size of what was tokenized. It is 1 except in an estimate.
    pub scale: f64,
    /// In an estimate, the time that tokenizing the rest of the data would take.
    pub time_saved: Duration,
    pub(super) tokens: Tokens,
    /// Where each record lies, if each is to be scored alone. Otherwise the tokens are one stream.
    pub(super) spans: Option<Vec<Span>>,
}

debug_with!([] Corpus, name);

enum Encoder {
    Characters(Characters),
    Model(Box<Tokenizer>),
}

impl Reader {
    /// Reads files and folders in order. A `.bin` or `.npy` file holds tokens, a `.txt` file holds
    /// text, and JSON, CSV, TSV and Parquet files hold records. Text and records may be compressed
    /// with gzip or zstd. A file with another extension is judged by how it begins.
    pub fn read(&self, paths: &[impl AsRef<Path>], on_event: impl Fn(Event)) -> Result<Corpus> {
        self.read_files(&self.files(paths, &HashSet::new(), &on_event)?, &on_event)
    }

    /// Lists the files that `paths` stand for. A folder does not stand for the `excluded` ones.
    pub(super) fn files(
        &self,
        paths: &[impl AsRef<Path>],
        excluded: &HashSet<PathBuf>,
        on_event: OnEvent,
    ) -> Result<Vec<PathBuf>> {
        let last = paths.len().checked_sub(1).ok_or_else(|| invalid("there is no file to read"))?;
        let mut files = Vec::new();
        for path in paths[if self.is_legacy { last } else { 0 }..].iter().map(AsRef::as_ref) {
            match path.is_dir() {
                true => files.extend(in_file(path, || folder::files(path, excluded, on_event))?),
                false => files.push(path.to_owned()),
            }
        }
        Ok(files)
    }

    pub(super) fn read_files(&self, files: &[PathBuf], on_event: OnEvent) -> Result<Corpus> {
        let is_chat = self.is_chat();
        let shapes = Shapes { columns: &self.columns, is_chat, is_legacy: self.is_legacy };
        let mut inputs = Vec::new();
        for path in files {
            let name = path.display().to_string();
            on_event(Event::Loading(&name));
            let input = in_file(path, || Input::read(path, shapes, on_event))?;
            if let Input::Records(all) = &input {
                warn_of_slips(&name, all, on_event);
            }
            inputs.push((name, input));
        }
        let has_records = inputs.iter().any(|(_, input)| matches!(input, Input::Records(_)));
        if !has_records && self.columns != Columns::default() {
            let reason =
                "--columns is given, but this is not a file of records, such as .csv or .jsonl";
            return Err(crate::Error::file(&files[0], reason));
        }
        Corpus::new(inputs, self, on_event)
    }

    /// Whether prompts go through the tokenizer's chat template.
    fn is_chat(&self) -> bool {
        let has_template = self.tokenizer.as_ref().is_some_and(TokenizerFiles::has_chat_template);
        has_template && !self.is_raw && !self.is_legacy
    }

    /// Reads text that is already in memory. Messages refer to it by `name`.
    pub fn read_str(&self, name: &str, text: &str) -> Result<Corpus> {
        Corpus::new(vec![(name.into(), Input::Text(text.replace("\r\n", "\n")))], self, &|_| ())
    }
}

impl Corpus {
    fn new(mut inputs: Vec<(String, Input)>, reader: &Reader, on_event: OnEvent) -> Result<Self> {
        let name = match &inputs[..] {
            [(only, _)] => only.clone(),
            all => format!("the {} files from {} on", all.len(), all[0].0),
        };
        let tokenizer_files = reader.tokenizer.clone().unwrap_or_default();
        let mut corpus =
            Self { name: name.clone(), tokenizer_files, scale: 1.0, ..Self::default() };
        let token_files = inputs.iter().filter(|(_, x)| matches!(x, Input::Tokens(_))).count();
        let has_text = token_files < inputs.len();
        on_event(Event::Loading(&name));
        let encoder = match reader.tokenizer.as_ref().filter(|_| has_text) {
            Some(files) => Encoder::Model(in_file(&name, || Ok(files.load()?))?.into()),
            None => Encoder::Characters(Characters::of(inputs.iter().flat_map(|x| x.1.texts()))),
        };
        if let Encoder::Characters(characters) = &encoder
            && has_text
        {
            corpus.require(token_files == 0, "token files and text go together only with the tokenizer that made the tokens; start from its model")?;
            corpus.tokenizer_files.use_characters(&characters.all);
        }
        if reader.is_estimate && reader.tokenizer.is_some() && token_files == 0 {
            let bytes: usize = inputs.iter().flat_map(|(_, x)| x.texts()).map(str::len).sum();
            corpus.scale = (bytes as f64 / SAMPLE_BYTES as f64).max(1.0);
            inputs.iter_mut().for_each(|(_, input)| input.shorten(corpus.scale.recip()));
        }
        let is_one_line = |record: &Record| !record.text().contains('\n');
        let are_lines = inputs
            .iter()
            .all(|(_, x)| matches!(x, Input::Records(all) if all.iter().all(is_one_line)));
        let start = Instant::now();
        let mut spans = Vec::new();
        let mut last = None;
        let mut chats = match &encoder {
            Encoder::Model(tokenizer) => Some(RecordEncoder::new(tokenizer, reader.is_chat())),
            Encoder::Characters(_) => None,
        };
        for (name, input) in inputs {
            on_event(Event::Loading(&name));
            in_file(&name, || {
                let part =
                    corpus.encode(input, &encoder, chats.as_mut(), reader.is_legacy, &mut spans)?;
                ensure!(part.len() > 0, "the file is empty of tokens");
                if let Part::Marked(ids) = &part {
                    last = ids.last().copied();
                }
                Ok(corpus.tokens.push(&name, part)?)
            })?;
        }
        corpus.time_saved = start.elapsed().mul_f64(corpus.scale - 1.0);
        let has_turns = chats.is_some_and(|x| x.finish(&mut corpus.tokenizer_files, on_event));
        // If every newline in the data ends a record, the newline can end generation too.
        let has_end = matches!(&encoder, Encoder::Model(x) if !x.ends().is_empty());
        if let Some(newline) = last.filter(|_| are_lines && !has_end && !has_turns) {
            corpus.tokenizer_files.end_at(newline);
        }
        let has_prompts = spans.iter().any(|span| span.has_prompt);
        corpus.spans = (has_prompts && !reader.is_legacy).then_some(spans);
        Ok(corpus)
    }

    /// Tokenizes the next file, and appends the spans of its tokens to `spans`.
    fn encode(
        &mut self,
        input: Input,
        encoder: &Encoder,
        chats: Option<&mut RecordEncoder>,
        is_legacy: bool,
        spans: &mut Vec<Span>,
    ) -> Result<Part> {
        let start = self.tokens.len;
        let part = match (input, encoder) {
            (Input::Tokens(file), _) => Part::File(file),
            (Input::Text(text), Encoder::Characters(all)) => all.encode_in_place(text),
            (Input::Text(text), Encoder::Model(tokenizer)) => {
                Part::Marked(tokenizer.encode(&text)?)
            }
            (Input::Records(mut records), _) => {
                self.records += records.len();
                let turns = match chats {
                    Some(chats) => chats.extract(&mut records)?,
                    None => vec![None; records.len()],
                };
                let mut others = records.iter().zip(frame(&records, encoder, is_legacy)?);
                let mut all = Vec::new();
                for marked in turns {
                    let at = start + all.len();
                    let mut has_prompt = true;
                    if let Some(marked) = marked {
                        all.extend(marked);
                    } else if let Some((record, Framed { ids, prompt_len })) = others.next() {
                        has_prompt = record.prompt().is_some();
                        all.extend(ids[..prompt_len].iter().map(|id| id | MASKED));
                        all.extend(&ids[prompt_len..]);
                    }
                    spans.push(Span { range: at..start + all.len(), has_prompt });
                }
                return Ok(Part::Marked(all));
            }
        };
        spans.push(Span { range: start..start + part.len(), has_prompt: false });
        Ok(part)
    }

    /// The number of tokens.
    pub fn tokens(&self) -> usize {
        self.tokens.len
    }

    /// The size of the smallest vocabulary that has all of the corpus's ids.
    pub fn vocabulary(&self) -> usize {
        self.tokens.largest as usize + 1
    }

    /// Whether some of the tokens are read from the disk as they are needed.
    pub fn is_on_disk(&self) -> bool {
        self.tokens.parts.iter().any(|(.., part)| matches!(part, Part::File(_)))
    }

    /// Describes the tokens by their count and checksum, so that a resumed run can tell whether its
    /// data has changed.
    pub fn fingerprint(&self) -> String {
        // Checkpoints store this text and compare it, so it must not change by a letter.
        format!("{} tokens with the checksum {:08x}", self.tokens.len, self.tokens.checksum)
    }

    /// Reads the ids in a range of tokens. The range is cut short at the end of the corpus.
    pub fn ids(&self, range: Range<usize>) -> Result<Vec<u32>> {
        Ok(self.tokens.marked(range)?.iter().map(|id| id & !MASKED).collect())
    }

    /// Returns the ids and the targets of the windows of `len` tokens that begin at `starts`, each
    /// as `[starts.len(), len]`. A target is −1 in a prompt, and past the end of the corpus.
    pub fn windows(&self, starts: &[usize], len: usize, device: Device) -> Result<[Tensor; 2]> {
        let rows: Vec<_> = starts.iter().map(|&start| start..start + len + 1).collect();
        Ok(self.tokens.tensors(&rows, len, device)?.0)
    }

    /// Fails if some token is not in a vocabulary of this size, and names the first such token.
    pub fn check_vocabulary(&self, size: usize) -> Result<()> {
        for (_, name, part) in self.tokens.parts.iter().filter(|_| self.vocabulary() > size) {
            for piece in pieces(0..part.len()) {
                let ids = part.read(piece.clone())?.into_iter().map(|id| id & !MASKED);
                if let Some((at, id)) = piece.zip(ids).find(|&(_, id)| id as usize >= size) {
                    let reason = format!(
                        "token id {id} at index {at} is past the model's vocabulary of {size}"
                    );
                    return Err(crate::Error::file(name, reason));
                }
            }
        }
        Ok(())
    }
}

/// Tokenizes each record, with its start and end tokens.
fn frame(records: &[Record], encoder: &Encoder, is_legacy: bool) -> Result<Vec<Framed>> {
    if let Some(Record { place, .. }) =
        records.iter().find(|x| matches!(x.content, Content::Chat(_)))
    {
        return Err(invalid(format!(
            "{place} has turns, which need a chat template; take an instruct model with --from, or its tokenizer with --tokenizer"
        )));
    } else if records.is_empty() {
        return Ok(Vec::new());
    }
    let characters = match encoder {
        Encoder::Model(tokenizer) => return tokenizer.encode_records(records, is_legacy),
        Encoder::Characters(characters) => characters,
    };
    // The newline is the end token, and so it also stands for an empty prompt.
    let frame = |record: &Record| {
        let is_empty = record.prompt() == Some("") && !is_legacy;
        let prompt = if is_empty { "\n" } else { record.prompt().unwrap_or_default() };
        let ids = characters.encode(&format!("{prompt}{}\n", record.text()));
        Framed { ids, prompt_len: prompt.chars().count() }
    };
    Ok(records.iter().map(frame).collect())
}
