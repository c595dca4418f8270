//! Tokenizers, data files and batches, as a script uses them.

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use halfstep::models::{Generator, Gpt, GptConfig, LanguageModel, Sampling};
use halfstep::ops::CrossEntropy;
use halfstep::text::{BatchConfig, Batches, Completion, Evaluation, Event, Pretrained, Reader};
use halfstep::{Error, Precision};

use super::*;

const TEXT: &str = "the quick brown fox jumps over the lazy dög\n";

fn write(folder: &Path, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.join(name);
    fs::write(&path, contents).unwrap();
    path
}

#[test]
fn a_saved_model_is_opened_with_its_tokenizer_and_continues_a_prompt() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let corpus = Reader::default().read_str("a pangram", TEXT)?;
    let original = Gpt::new(&GptConfig::new(corpus.vocabulary(), 16, 1, 2, 16), Device::Cpu)?;
    original.save(folder.path())?;
    corpus.tokenizer_files.save(&folder)?;

    let pretrained = Pretrained::open(&folder, |event| panic!("{event:?}"))?;
    let tokenizer = pretrained.tokenizer()?;
    assert_eq!(tokenizer.encode(TEXT)?, corpus.ids(0..usize::MAX)?);
    assert_eq!(pretrained.reader().read_str("again", TEXT)?.fingerprint(), corpus.fingerprint());

    let model = pretrained.load_frozen(Precision::FP32, Device::Cpu)?;
    let sampling = Sampling::new(8).temperature(0.0);
    let mut completion = Completion::new(tokenizer.encode_prompt("the dög")?);
    let mut generator = Generator::new(&*model, 1);
    generator.add(completion.prompt(), &sampling)?;
    let mut pieces = String::new();
    while !generator.is_done() {
        pieces += completion.push(generator.step()?[0], &tokenizer)?;
    }
    assert_eq!(completion.ids(), original.generate(completion.prompt(), &sampling)?);
    assert!(completion.is_done && pieces == tokenizer.decode(completion.ids())?);
    assert_refused(tokenizer.encode_prompt("Fox"), &["no token", "'F'"]);
    Ok(())
}

#[test]
fn a_token_file_gives_its_ids_and_reports_a_guess_of_their_width() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let ids: Vec<u32> = (0..400).map(|i| i * 7919 % 100_000).collect();
    let path = write(folder.path(), "wide.bin", bytemuck::cast_slice(&ids));
    let notices = RefCell::new(String::new());
    let corpus = Reader::default().read(&[&path], |event| {
        if let Event::Notice(words) = event {
            notices.borrow_mut().push_str(words);
        }
    })?;
    assert!(notices.into_inner().contains("32 bits"));
    assert!(corpus.is_on_disk() && corpus.ids(0..corpus.tokens())? == ids);
    assert_refused(corpus.check_vocabulary(50_000), &["wide.bin", "index 7"]);
    assert!(!corpus.tokenizer_files.has_tokenizer());
    Ok(())
}

#[test]
fn a_steps_rows_depend_only_on_the_seed_the_step_and_the_global_batch() -> Result<()> {
    let corpus = Arc::new(Reader::default().read_str("pangrams", &TEXT.repeat(20))?);
    let ids = |batch, accumulate, step| -> Result<Vec<f32>> {
        let mut config = BatchConfig::new(batch, 8);
        config.accumulate = accumulate;
        let micro_batches = Batches::new(corpus.clone(), config)?.step(step)?;
        Ok(micro_batches.iter().flat_map(|[ids, ..]| values(ids)).collect())
    };
    assert_eq!(ids(6, 1, 3)?, ids(2, 3, 3)?);
    assert_ne!(ids(6, 1, 3)?, ids(6, 1, 4)?);

    let batches = Arc::new(Batches::new(corpus.clone(), BatchConfig::new(6, 8))?);
    let ahead = batches.prefetch(3..4, Device::Cpu)?.next().unwrap()?;
    assert_eq!(values(&ahead[0][0]), ids(6, 1, 3)?);
    Ok(())
}

#[test]
fn only_completions_count_however_a_step_is_split() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let records = r#"{"prompt": "ab", "completion": "c"} {"prompt": "b", "completion": "aaacc"}"#;
    let corpus = Reader::default().read(&[write(folder.path(), "a.jsonl", records)], |_| ())?;
    let model = Gpt::new(&GptConfig::new(corpus.vocabulary(), 8, 1, 2, 16), Device::Cpu)?;
    let score = Evaluation::new(&corpus, 0..corpus.tokens(), 8, 2)?.score(&model)?;
    // Each completion ends with a newline.
    assert_eq!(score.tokens, 2 + 6);

    let mut config = BatchConfig::new(1, 8);
    config.accumulate = 2;
    config.val_fraction = 0.0;
    let mut mean = 0.0;
    for batch in Batches::new(corpus, config)?.step(0)? {
        mean += Batches::loss(&model, CrossEntropy::new(), &batch)?.item()? / 2.0;
    }
    approx::assert_relative_eq!(mean, score.loss, max_relative = 1e-5);
    Ok(())
}

#[test]
fn bad_input_is_an_error_that_names_it() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let read = |paths: &[PathBuf]| Reader::default().read(paths, |_| ());
    let broken = write(folder.path(), "broken.jsonl", "{\"text\": \"a\"}\n{");
    assert!(
        matches!(read(std::slice::from_ref(&broken)), Err(Error::File { path, .. }) if path == broken)
    );
    assert_refused(read(&[broken]), &["line 2"]);
    assert_refused(read(&[]), &["no file"]);
    assert_refused(Pretrained::open(&folder, |_| ()), &["no config.json"]);

    let batches =
        |text: &str, config| Batches::new(Reader::default().read_str("mine", text)?, config);
    assert_refused(batches("a", BatchConfig::new(1, 8)), &["mine", "1 training token,"]);
    assert_refused(batches(TEXT, BatchConfig::new(0, 8)), &["needs a row"]);
    assert_refused(batches(TEXT, BatchConfig::new(1, 0)), &["context"]);
    Ok(())
}

#[test]
fn a_batch_has_special_tokens_padding_and_a_mask_and_is_cut_to_fit() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    assert_refused(halfstep::text::Tokenizer::open(&folder), &["no tokenizer.json"]);
    let vocabulary = serde_json::json!({
        "[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "[PAD]": 3, "play": 4, "##ing": 5, "go": 6,
    });
    let file = serde_json::json!({
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "post_processor": { "type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2] },
        "model": {
            "type": "WordPiece", "vocab": vocabulary, "unk_token": "[UNK]",
            "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
        },
    });
    std::fs::write(folder.path().join("tokenizer.json"), file.to_string()).unwrap();
    let tokenizer = halfstep::text::Tokenizer::open(&folder)?;
    let [ids, mask] = tokenizer.encode_batch(&["playing going", "stop", ""], 5, Device::Cpu)?;
    assert_eq!(ids.to_vec::<i64>()?, [[1, 4, 5, 6, 2], [1, 0, 2, 3, 3], [1, 2, 3, 3, 3]].concat());
    assert_eq!(mask.to_vec::<i64>()?, [[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [1, 1, 0, 0, 0]].concat());
    assert_eq!(tokenizer.encode_batch(&["go"], usize::MAX, Device::Cpu)?[0].shape(), [1, 3]);
    assert_eq!(tokenizer.encode_batch(&[""; 0], 5, Device::Cpu)?[0].shape(), [0, 0]);
    assert_refused(tokenizer.encode_batch(&["go"], 2, Device::Cpu), &["2 special tokens"]);
    Ok(())
}

#[cfg(feature = "hub")]
#[test]
fn fetching_takes_a_folder_as_it_is_and_refuses_what_is_no_id() -> Result<()> {
    use halfstep::text::hub::fetch;

    let folder = tempfile::tempdir().unwrap();
    assert_eq!(fetch(folder.path().to_str().unwrap(), |_| ())?, folder.path());
    for id in ["", "a/b/c", "../absent", "a b"] {
        assert_refused(fetch(id, |_| ()), &["OWNER/NAME"]);
    }
    Ok(())
}
