//! The flags that choose the chat template, and that say whether prompts go through it.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use halfstep::text::{ChatTemplate, Reader, Tokenizer, TokenizerFiles, read_to_string};
use serde::Serialize;
use serde_json::Value;

const MAX_TEMPLATE_MIB: u32 = 1;

#[derive(Clone, clap::Args, Serialize)]
#[group(id = "template")]
pub struct TemplateFlags {
    /// A Jinja chat template to use in place of the model's. A tuned model keeps it
    #[arg(long, value_name = "FILE", help_heading = "Chat")]
    #[serde(skip)]
    chat_template: Option<PathBuf>,
    /// Set a variable of the chat template, as in enable_thinking=false, or its date, as in
    /// now=2025-12-31. It may repeat, and a tuned model keeps it
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable, help_heading = "Chat")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    chat_var: Vec<(String, Value)>,
}

#[derive(Clone, clap::Args, Serialize)]
#[group(id = "prompts")]
pub struct Flags {
    /// Take each prompt as it is, and not as a user's turn in the model's chat template
    #[arg(long, help_heading = "Chat")]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub raw: bool,
    #[command(flatten)]
    #[serde(flatten)]
    pub template: TemplateFlags,
}

/// Parses NAME=VALUE, where the value is JSON, one of Python's constants, or else a string.
fn variable(word: &str) -> Result<(String, Value)> {
    let is_name = |x: &str| !x.is_empty() && x.chars().all(|c| c.is_alphanumeric() || c == '_');
    let (name, value) = word
        .split_once('=')
        .filter(|(name, _)| is_name(name))
        .context("expected a name and a value, such as enable_thinking=false")?;
    let value = match value {
        "True" => true.into(),
        "False" => false.into(),
        "None" => Value::Null,
        _ => serde_json::from_str(value).unwrap_or_else(|_| value.into()),
    };
    Ok((name.into(), value))
}

impl TemplateFlags {
    /// Gives the template and its variables to a model's tokenizer files.
    pub fn apply(&self, files: &mut TokenizerFiles) -> Result<()> {
        if let Some(path) = &self.chat_template {
            let source = read_to_string(path, MAX_TEMPLATE_MIB)?;
            let name = path.display();
            ensure!(source.contains("{{"), "{name} is not a Jinja template, since it has no {{{{");
            files.set_chat_template(&source);
        }
        ensure!(
            self.chat_var.is_empty() || files.has_chat_template(),
            "--chat-var needs a chat template, and the model has none"
        );
        self.chat_var.iter().for_each(|(name, value)| files.set_chat_variable(name, value.clone()));
        // A tokenizer that does not load is reported later.
        let tokenizer = self.chat_var.first().and_then(|_| files.load().ok());
        let template = tokenizer.as_ref().and_then(Tokenizer::template);
        let is_unread = |name: &str| template.is_some_and(|x| !x.source().contains(name));
        for (name, _) in self.chat_var.iter().filter(|(name, _)| is_unread(name)) {
            say!(
                "warning: --chat-var {name} changes nothing, since the chat template has no such name"
            );
        }
        Ok(())
    }
}

impl Flags {
    /// Gives the template and its variables to a reader's tokenizer.
    pub fn apply(&self, reader: &mut Reader) -> Result<()> {
        let TemplateFlags { chat_template, chat_var } = &self.template;
        ensure!(
            reader.tokenizer.is_some() || chat_template.is_none() && chat_var.is_empty(),
            "a chat template needs a model's tokenizer; add --from or --tokenizer"
        );
        reader.tokenizer.iter_mut().try_for_each(|files| self.template.apply(files))
    }
}

/// Says what the user should know before a model's prompts go through its chat template.
pub fn remark(files: &TokenizerFiles, tokenizer: &Tokenizer, cure_for_raw: &str) {
    if tokenizer.template().is_some_and(ChatTemplate::uses_default_date) {
        say!(
            "The chat template's date is fixed, so that answers repeat. --chat-var now=YYYY-MM-DD sets it"
        );
    }
    if files.was_tuned_raw() {
        say!(
            "warning: the model was tuned with --raw, on prompts without its chat template; {cure_for_raw}"
        );
    }
}
