//! Records and tokens as people have them: their shapes, their containers, and their folders.

use std::cell::RefCell;
use std::fs;
use std::path::Path;

use halfstep::Result;
use halfstep::text::{Corpus, Event, Reader};
use serde_json::{Value, json};

use super::assert_refused;

const PAIRS: [[&str; 2]; 3] =
    [["Où, \"ici\";\nou là?", " Café — très bon"], ["2+2=", "4.50"], ["NA", "=null"]];

/// Reads a file with these contents, and returns the corpus with what the reader said.
fn hear(reader: &Reader, name: &str, bytes: impl AsRef<[u8]>) -> Result<(Corpus, String)> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), bytes).unwrap();
    hear_path(reader, &folder.path().join(name))
}

fn hear_path(reader: &Reader, path: &Path) -> Result<(Corpus, String)> {
    let said = RefCell::new(String::new());
    let corpus = reader.read(&[path], |event| {
        if let Event::Notice(words) | Event::Warning(words) = event {
            said.borrow_mut().push_str(words);
        }
    })?;
    Ok((corpus, said.into_inner()))
}

/// Returns the text of a corpus, and its fingerprint, which also tells what is learned.
fn seen(reader: &Reader, name: &str, bytes: impl AsRef<[u8]>) -> Result<(String, String)> {
    let (corpus, _) = hear(reader, name, bytes)?;
    let text = corpus.tokenizer_files.load()?.decode(&corpus.ids(0..corpus.tokens())?)?;
    Ok((text, corpus.fingerprint()))
}

fn read(name: &str, bytes: impl AsRef<[u8]>) -> Result<(String, String)> {
    seen(&Reader::default(), name, bytes)
}

fn naming(columns: &str) -> Result<Reader> {
    let mut reader = Reader::default();
    reader.columns = columns.parse()?;
    Ok(reader)
}

fn lines() -> String {
    PAIRS.map(|[a, b]| format!("{}\n", json!({ "prompt": a, "completion": b }))).concat()
}

fn table(header: &str, separator: char) -> String {
    let quoted = |cell: &str| format!("\"{}\"", cell.replace('"', "\"\""));
    format!("{header}\n") + &PAIRS.map(|[a, b]| format!("{}{separator}{b}\n", quoted(a))).concat()
}

#[test]
fn tables_and_json_read_as_clean_files_do_however_they_were_saved() -> Result<()> {
    let want = read("clean.jsonl", lines())?;
    assert!(want.0.starts_with("Où, \"ici\";\nou là? Café — très bon\n2+2=4.50\n"));
    let plain = table("prompt,completion", ',');
    let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let western =
        |text: &str| text.chars().map(|c| if c == '—' { 0x97 } else { c as u8 }).collect();
    let saved: [(&str, Vec<u8>); 17] = [
        ("a.csv", plain.clone().into()),
        ("no-extension", plain.clone().into()),
        ("a.CSV", format!("\u{feff}{}", plain.replace('\n', "\r\n")).into()),
        ("a.csv", table(" Prompt ;\"COMPLETION\";;", ';').into()),
        ("a.csv", table("sep=~\nprompt~completion", '~').into()),
        ("a.csv", table("\nOur questions,\n,\nprompt,completion", ',').into()),
        ("a.csv", (plain.replace("50\n", "50,,\n\nprompt,completion\n") + ",\n \n").into()),
        ("a.csv", plain.trim_end().into()),
        ("a.csv", western(&plain)),
        ("a.csv", utf16(&plain)),
        ("a.tsv", utf16(&format!("\u{feff}{}", table("prompt\tcompletion", '\t')))),
        ("a.csv", table("prompt\tcompletion", '\t').into()),
        ("a.jsonl", western(&lines())),
        ("a.jsonl", utf16(&lines())),
        ("a.jsonl", lines().replace("\"4.50\"", "4.50").into()),
        ("a.jsonl", lines().replace("\"prompt\"", "\"Prompt \"").into()),
        ("a.jsonl", lines().replace('{', "{\"Text\":\"x\",\"messages\":null,").into()),
    ];
    for (index, (name, bytes)) in saved.into_iter().enumerate() {
        assert_eq!(read(name, bytes)?, want, "case {index}");
    }
    assert!(hear(&Reader::default(), "a.csv", western(&plain))?.1.contains("Windows-1252"));
    assert_eq!(read("a.csv", "text\nSo, so; so\n\"a\nb\"")?.0, "So, so; so\na\nb\n");
    assert_eq!(read("a.csv", "prompt, completion\na,  b")?.0, "a b\n");
    assert_refused(read("a.csv", "prompt, completion\na, \"b\""), &["line 2 has a space"]);
    assert_eq!(read("a.csv", ",text\n0,pandas\n1,index")?.0, "pandas\nindex\n");
    assert_eq!(read("a.tsv", "id\ttext\n1\t\"No\" he said\n")?.0, "\"No\" he said\n");
    assert_eq!(read("a.csv", "text,prompt,completion\na,,\n,b,c\n,,d")?.0, "a\nbc\n\nd\n");
    Ok(())
}

#[test]
fn a_damaged_or_ambiguous_record_is_named_with_its_cause() {
    let deep = format!("{{\"text\":\"a\",\"b\":{}{}}}", "[".repeat(100_000), "]".repeat(100_000));
    let turn = |turn: &str| format!("{{\"messages\":[{turn}]}}");
    let cases: [(&str, &[u8], &str); 19] = [
        ("a.csv", b"prompt,completion\na,b\n\nc,\"d\ne,f\n", "line 4 opens a quote"),
        ("a.csv", b"prompt,completion\n\"a\nb\",c\nd,\"e\nf,\"g\"\n", "line 4 has text after"),
        ("a.csv", b"prompt,completion\na,b, c\n", "line 2 has a cell past"),
        ("a.csv", b"prompt,completion\na,b\nc\n", "line 3 ends before its \"completion\""),
        ("a.csv", b"text,text\na,b\n", "\"text\" twice"),
        ("a.csv", b"Text,TEXT\na,b\n", "both \"Text\" and \"TEXT\""),
        ("a.csv", b"prompt,completion\n", "no row"),
        ("a.csv", b"id,Question,answer\n1,a,b\n", "--columns prompt=Question,completion=answer"),
        ("a.csv", b"text\ncaf\xc3\xa9\ncaf\xe9\n", "line 3 is not valid UTF-8"),
        ("a.csv", b"text\n\xcf\xf0\xe8\xe2\xe5\xf2\n", "line 2 is not valid UTF-8"),
        ("a.csv", b"messages\n\"[{'role': 'user'}]\"\n", "json.dumps"),
        ("a.json", br#"[{"text":"a"},{"text":"b"},{"text":}]"#, "record 3 is not JSON"),
        ("a.json", br#"[{"text":"a"},{"text":null}]"#, "record 2 on line 1"),
        ("a.json", br#"{"text":{"0":"a"}}"#, "orient"),
        ("a.json", deep.as_bytes(), "nested past the limit"),
        (
            "a.json",
            &turn(r#"{"from":"Bob","value":"a"}"#).into_bytes(),
            "turn 1: it is from \"Bob\"",
        ),
        (
            "a.json",
            &turn(r#"{"role":"user","content":[{"type":"image"}]}"#).into_bytes(),
            "\"image\"",
        ),
        ("a.json", &turn(r#"{"role":"user","content":"a"}"#).into_bytes(), "chat template"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
    ];
    for (name, bytes, cause) in cases {
        assert_refused(read(name, bytes), &[name, cause]);
    }
}

#[test]
fn named_columns_choose_the_shape_and_must_exist() -> Result<()> {
    let want = read("clean.jsonl", lines())?;
    let renamed = table("The Question,answer", ',');
    assert_eq!(seen(&naming("prompt=the question, completion=answer")?, "a.csv", &renamed)?, want);
    assert_eq!(seen(&naming("prompt=text")?, "a.csv", table("text,completion", ','))?, want);
    assert_eq!(seen(&naming("text=prompt")?, "a.jsonl", lines())?.0.lines().last(), Some("NA"));
    assert_refused(seen(&naming("text=bdy")?, "a.csv", &renamed), &["no \"bdy\"", "\"answer\""]);
    assert_refused(
        seen(&naming("system=rules")?, "a.jsonl", lines()),
        &["no record has \"rules\""],
    );
    assert_refused(seen(&naming("text=a")?, "a.txt", "a"), &["not a file of records"]);
    assert_refused(naming("question=prompt"), &["\"question\" is not a part"]);
    assert_refused(naming("text=a,prompt=b"), &["prompt does not go with text=a"]);
    assert_refused(naming("text=a,text=b"), &["twice"]);
    assert_refused(naming("text"), &["PART=COLUMN"]);
    Ok(())
}

#[test]
fn without_a_template_alpaca_is_a_prompt_unless_it_has_a_text() -> Result<()> {
    let of = |record: Value| read("a.json", record.to_string());
    let alpaca = json!({ "instruction": "Add.", "input": "1, 2", "output": "3" });
    assert_eq!(of(alpaca)?, of(json!({ "prompt": "Add.\n\n1, 2", "completion": "\n3" }))?);
    let with_text = json!({ "instruction": "Add.", "input": "", "output": "3", "text": "whole" });
    assert_eq!(of(with_text)?, of(json!({ "text": "whole" }))?);
    Ok(())
}

#[test]
fn with_a_template_every_shape_gives_the_tokens_of_its_messages() -> Result<()> {
    let letters = String::from_iter((' '..='~').chain(['\n']));
    let mut files = Reader::default().read_str("ASCII", &letters)?.tokenizer_files;
    files.set_chat_template(
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<{{ m.role }}>{{ m.content }}\
         {% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}~{% endfor %}\
         {% if add_generation_prompt %}<assistant>{% endif %}",
    );
    let mut reader = Reader::default();
    reader.tokenizer = Some(files);
    let of = |record: &Value| seen(&reader, "a.jsonl", record.to_string());
    let turn = |role: &str, content: &str| json!({ "role": role, "content": content });
    let from = |from: &str, value: &str| json!({ "from": from, "value": value, "weight": null });
    let [system, user, answer] =
        [turn("system", "S"), turn("user", "a\n\nb"), turn("assistant", "4")];
    let messages = json!([system, user, answer]);
    let want = of(&json!({ "messages": messages }))?;
    assert!(want.0.starts_with("<system>S~<user>a\n\nb~<assistant>4~"), "{want:?}");
    let parts = json!([{ "type": "text", "text": "a\r\n" }, { "type": "text", "text": "\nb" }]);
    for record in [
        json!({ "messages": messages, "prompt": "a", "text": null, "tools": [] }),
        json!({ "messages": messages, "text": "already rendered" }),
        json!({ "messages": messages.to_string() }),
        json!({ "messages": [system, { "role": "user", "content": parts, "tool_calls": null }, answer] }),
        json!({ "conversations": [from("system", "S"), from("human", "a\n\nb"), from("gpt", "4")] }),
        json!({ "conversations": [from("User", "a\n\nb"), from("bing", "4")], "system": "S" }),
        json!({ "instruction": "a", "input": "b", "output": 4, "system": "S", "text": "whole" }),
        json!({ "instruction": "a", "context": "b", "response": "4", "system_prompt": "S" }),
        json!({ "prompt": [system, user], "completion": [answer] }),
        json!({ "prompt": [system, user], "completion": "4" }),
        json!({ "prompt": "a\n\nb", "completion": "4", "system": "S" }),
    ] {
        assert_eq!(of(&record)?, want, "{record}");
    }
    let cell = |turns: Value| format!("\"{}\"", turns.to_string().replace('"', "\"\""));
    let in_cells =
        format!("prompt,completion\n{},{}", cell(json!([system, user])), cell(json!([answer])));
    assert_eq!(seen(&reader, "a.csv", in_cells)?, want);

    // An answer inside a prompt is not learned, and neither is one whose weight is 0.
    let all = of(&json!({ "messages": [user, answer, user, answer] }))?;
    let last = of(&json!({ "prompt": [user, answer, user], "completion": [answer] }))?;
    assert!(all.0 == last.0 && all.1 != last.1);
    let unlearned = json!({ "role": "assistant", "content": "4", "weight": 0 });
    assert_eq!(of(&json!({ "messages": [user, unlearned, user, answer] }))?, last);
    assert_refused(of(&json!({ "messages": [user, answer, user, unlearned] })), &["\"weight\""]);
    assert_eq!(
        of(&json!({ "history": [["a\n\nb", "4"]], "instruction": "a\n\nb", "output": "4" }))?,
        all
    );

    let (tools, call) =
        (json!([{ "name": "add" }]), json!({ "name": "add", "arguments": { "x": 1 } }));
    let calls = json!({ "role": "assistant", "content": null, "tool_calls": [{ "type": "function", "function": call }] });
    let want =
        of(&json!({ "messages": [user, calls, turn("tool", "1"), answer], "tools": tools }))?;
    assert!(
        want.0.starts_with("[{\"name\": \"add\"}]") && want.0.contains("{\"x\": 1}"),
        "{want:?}"
    );
    let turns = [
        from("human", "a\n\nb"),
        from("function_call", &call.to_string()),
        from("observation", "1"),
        from("gpt", "4"),
    ];
    assert_eq!(of(&json!({ "conversations": turns, "tools": tools.to_string() }))?, want);
    Ok(())
}

#[test]
fn a_folder_gives_its_data_in_natural_order_and_not_its_test_split() -> Result<()> {
    let text_of = |names: &[&str]| -> Result<(String, String)> {
        let folder = tempfile::tempdir().unwrap();
        for name in names {
            let path = folder.path().join("test").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{name} ")).unwrap();
        }
        let (corpus, said) = hear_path(&Reader::default(), &folder.path().join("test"))?;
        Ok((corpus.tokenizer_files.load()?.decode(&corpus.ids(0..corpus.tokens())?)?, said))
    };
    let (text, said) = text_of(&[
        "p10.txt",
        "P9.TXT",
        "z/1.txt",
        "p09.txt",
        "README.txt",
        ".a.txt",
        ".git/b.txt",
        "dataset_info.json",
        "_SUCCESS",
    ])?;
    assert_eq!((&*text, &*said), ("P9.TXT p09.txt p10.txt z/1.txt ", ""));
    let (text, said) = text_of(&["data/train-0.txt", "data/test-0.txt", "val/a.txt", "a.png"])?;
    assert!(
        text == "data/train-0.txt "
            && said.contains("test-0.txt and 1 other")
            && said.contains("a.png")
    );
    let (text, said) = text_of(&["a.txt", "dev-notes.txt"])?;
    assert!(text == "a.txt dev-notes.txt " && said.contains("dev-notes.txt too"));
    assert_refused(text_of(&["README.md", "a.arrow"]), &["no file that ends in", "a.arrow"]);
    Ok(())
}

#[cfg(feature = "containers")]
mod containers {
    use halfstep_tests::containers::{Compression, gzip, npy, parquet, zstd};

    use super::*;

    #[test]
    fn compressed_files_read_as_plain_ones() -> Result<()> {
        let lines = lines();
        let want = read("clean.jsonl", &lines)?;
        let (first, rest) = lines.as_bytes().split_at(13);
        for (extension, pack) in [("gz", gzip as fn(&[u8]) -> Vec<u8>), ("ZST", zstd)] {
            assert_eq!(
                read(&format!("a.jsonl.{extension}"), [pack(first), pack(rest)].concat())?,
                want
            );
            assert_eq!(read("no-extension", pack(lines.as_bytes()))?, want);
            let table = table("prompt;completion", ';');
            assert_eq!(read(&format!("a.Csv.{extension}"), pack(table.as_bytes()))?, want);
            assert_eq!(read(&format!("a.txt.{extension}"), pack(lines.as_bytes()))?.0, lines);
            let packed = pack(lines.as_bytes());
            assert_refused(read("a.jsonl", &packed[..packed.len() - 6]), &["cut short", "line"]);
            assert_refused(read("a.jsonl", pack(&packed)), &["compressed twice"]);
            assert_refused(read(&format!("a.bin.{extension}"), &packed), &["not compressed"]);
        }
        assert_refused(read("bomb.txt.zst", zstd(&[b'a'; 1 << 20]).repeat(8000)), &["256 MiB"]);
        Ok(())
    }

    #[test]
    fn parquet_reads_as_json_does() -> Result<()> {
        let want = read("clean.jsonl", lines())?;
        let rows = PAIRS.map(|[a, b]| [a, b, "unused"]);
        let [gzip, zstd] =
            [Compression::GZIP(Default::default()), Compression::ZSTD(Default::default())];
        for codec in [Compression::UNCOMPRESSED, Compression::SNAPPY, gzip, zstd] {
            assert_eq!(
                read("a.PARQUET", parquet(["prompt", "completion", "id"], &rows, codec))?,
                want
            );
        }
        let other = parquet(["question", "answer", "id"], &rows, Compression::SNAPPY);
        assert_refused(
            read("a.parquet", &other),
            &["record 1", "prompt=question,completion=answer"],
        );
        assert_eq!(seen(&naming("prompt=question,completion=answer")?, "a", &other)?, want);
        assert_refused(read("a.parquet", &other[..other.len() - 9]), &["a.parquet", "not a whole"]);

        // Only the column that is not used holds this word, and here it is no longer UTF-8.
        let mut damaged = parquet(["prompt", "completion", "id"], &rows, Compression::UNCOMPRESSED);
        let at = damaged.windows(6).position(|word| word == b"unused").unwrap();
        damaged[at] = 0xff;
        assert_eq!(read("a.parquet", &damaged)?, want);
        assert_refused(seen(&naming("text=id")?, "a.parquet", &damaged), &["damaged", "record 1"]);
        Ok(())
    }

    #[test]
    fn a_parquet_schema_of_any_depth_is_refused_without_overflowing_the_stack() {
        // This is a footer in Thrift's compact form, whose schema has 2¹⁵ + 2 elements: the root, the
        // groups with one child each, and a column.
        let groups = b"\x35\0\x18\0\x15\x02\0".repeat(1 << 15);
        let start = b"\x15\x02\x19\xfc\x82\x80\x02\x48\x01r\x15\x02\0";
        let footer = [&start[..], &groups, b"\x15\x0c\x25\0\x18\x01a\0\x16\0\x19\x0c\0"].concat();
        let file = [b"PAR1", &footer[..], &(footer.len() as u32).to_le_bytes(), b"PAR1"].concat();
        assert_refused(read("a.parquet", file), &["nested past the limit of 64"]);
    }

    #[test]
    fn npy_of_every_integer_dtype_is_read_from_the_disk() -> Result<()> {
        let ids = |bytes: Vec<u8>| {
            let file = tempfile::Builder::new().suffix(".NPY").tempfile().unwrap();
            fs::write(&file, bytes).unwrap();
            let corpus = Reader::default().read(&[&file], |_| ())?;
            assert!(corpus.is_on_disk());
            corpus.ids(1..corpus.tokens())
        };
        for saved in [
            npy("|u1", &[4], &[5u8, 0, 127, 9]),
            npy("|i1", &[4], &[5i8, 0, 127, 9]),
            npy("<u2", &[2, 2], &[5u16, 0, 127, 9]),
            npy(">i2", &[4], &[5i16, 0, 127, 9]),
            npy(">u4", &[4], &[5u32, 0, 127, 9]),
            npy("<i4", &[4], &[5i32, 0, 127, 9]),
            npy("<i8", &[4], &[5i64, 0, 127, 9]),
        ] {
            assert_eq!(ids(saved)?, [0, 127, 9]);
        }
        assert_refused(ids(npy("<i2", &[3], &[1i16, 2, -100])), &["index 2 is negative"]);
        assert_refused(ids(npy("<u8", &[2], &[1u64, 1 << 32])), &["index 1", "2²⁴"]);
        assert_refused(ids(npy("<f4", &[2], &[1f32, 2.0])), &["<f4", "integers"]);
        let whole = npy("<u2", &[4], &[1u16; 4]);
        assert_refused(ids(whole[..whole.len() - 2].into()), &["counts 4 tokens", "has 3"]);
        assert_refused(ids(whole[..30].into()), &["cut short"]);
        Ok(())
    }
}
