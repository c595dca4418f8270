//! A small model with a tokenizer of bytes, and chat templates in the styles of published models.

use std::path::Path;

use halfstep::models::{Gpt, GptConfig};
use serde_json::{Value, json};

/// The special tokens, whose ids follow those of the 256 bytes.
const SPECIAL: &str = "<s> </s> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> \
    <|eot_id|> <|eom_id|> <start_of_turn> <end_of_turn> [INST] [/INST]";

pub fn template(style: &str) -> String {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/templates");
    std::fs::read_to_string(folder.join(format!("{style}.jinja"))).unwrap()
}

/// Saves a small random model, whose tokenizer puts `<s>` first and has this `chat_template`.
pub fn save_model(folder: &Path, template: impl Into<Value>, context: usize) {
    let mut stand_ins = '\u{100}'..;
    let letter = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => (char::from(byte), byte),
        _ => (stand_ins.next().unwrap(), byte),
    };
    let added = SPECIAL.split(' ').zip(256..).map(|(content, id)| {
        json!({ "id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false })
    });
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true });
    let text = json!({ "Sequence": { "id": "A", "type_id": 0 } });
    let tokenizer = json!({
        "added_tokens": Vec::from_iter(added),
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{ "SpecialToken": { "id": "<s>", "type_id": 0 } }, text],
            "pair": [text],
            "special_tokens": { "<s>": { "id": "<s>", "ids": [256], "tokens": ["<s>"] } },
        },
        "model": { "type": "BPE", "vocab": Value::from_iter((0..=255).map(letter)), "merges": [] },
    });
    let config = json!({
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": template.into(),
    });
    halfstep::seed(1);
    let sizes = GptConfig::new(256 + SPECIAL.split(' ').count(), context, 1, 2, 32);
    std::fs::create_dir_all(folder).unwrap();
    Gpt::new(&sizes, halfstep::Device::Cpu).unwrap().save(folder).unwrap();
    std::fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    std::fs::write(folder.join("tokenizer_config.json"), config.to_string()).unwrap();
}

/// Makes messages in which the user and the assistant take turns.
pub fn turns(texts: &[&str]) -> Vec<Value> {
    let roles = ["user", "assistant"].into_iter().cycle();
    roles.zip(texts).map(|(role, text)| json!({ "role": role, "content": text })).collect()
}
