//! Models that leave halfstep: GGUF files in llama.cpp, adapters in `peft`, and 16-bit folders.

use halfstep::models::{Config, LlamaConfig};

use super::*;

/// Runs one part of `llama_cpp.py`, if `LLAMA_CPP` names the prefix where llama.cpp is installed.
fn in_llama_cpp(part: &str) {
    if std::env::var_os("LLAMA_CPP").is_none() {
        return drop(writeln!(std::io::stderr(), "SKIPPED, since LLAMA_CPP is not set"));
    }
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("peers/llama_cpp.py");
    let mut python = Command::new("python3");
    assert!(
        python.arg(script).arg(halfstep_tests::command()).arg(part).status().unwrap().success()
    );
}

#[test]
#[ignore = "needs llama.cpp and transformers"]
fn llama_cpp_gives_the_logits_of_every_family_in_16_8_and_4_bits() {
    in_llama_cpp("logits");
}

#[test]
#[ignore = "needs llama.cpp and transformers"]
fn llama_cpp_gives_the_ids_of_every_kind_of_tokenizer() {
    in_llama_cpp("tokenizers");
}

#[test]
#[ignore = "needs llama.cpp, and SmolLM2-135M-Instruct from the hub"]
fn llama_cpp_gives_our_answers_from_an_8_bit_file() {
    in_llama_cpp("chat");
}

#[test]
#[ignore = "needs transformers and peft"]
fn adapters_come_from_peft_and_go_back_as_they_came() {
    python("adapters.py", halfstep_tests::command());
}

#[test]
#[ignore = "needs transformers"]
fn transformers_loads_a_16_bit_folder_in_its_dtype() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let model = Config::Llama(LlamaConfig::new(50, 32, 1, 2, 16)).create(Device::Cpu)?;
    for (name, dtype) in
        [("float32", DType::F32), ("bfloat16", DType::BF16), ("float16", DType::F16)]
    {
        model.save_as(folder.path().join(name), dtype)?;
    }
    python("dtypes.py", folder.path());
    Ok(())
}
