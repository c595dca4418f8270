"""Checks that the files which pyarrow, pandas and NumPy write give the tokens of plain JSONL and `.bin`.

The argument is the path of the command.
"""

import json
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}~{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
command = Path(sys.argv[1]).resolve()
temporary = tempfile.TemporaryDirectory()
folder = Path(temporary.name)


def halfstep(line):
    words = [command, *line.split(), "--device", "cpu", "--threads", "1"]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)


def score(name):
    done = halfstep(f"eval --from run/model --json --data {name}")
    assert done.returncode == 0, (name, done.stderr)
    return json.loads(done.stdout)


def refused(name, *words):
    done = halfstep(f"eval --from run/model --data {name}")
    assert done.returncode == 2 and all(word in done.stderr for word in [name, *words]), (
        name,
        done.stderr,
    )


def score_of(records):
    (folder / "plain.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return score("plain.jsonl")


def turn(role, content):
    return {"role": role, "content": content}


def call(**arguments):
    return turn("assistant", "") | {
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]
    }


(folder / "letters.txt").write_text((string.printable + "é") * 9, encoding="utf-8")
sizes = "--layers 1 --heads 1 --width 8 --context 200 --batch 1 --steps 1 --sample 0"
assert halfstep(f"train --data letters.txt --out run {sizes}").returncode == 0
(folder / "run/model/chat_template.jinja").write_text(TEMPLATE)

pairs = [{"prompt": f'Is "{i}",\nor é?', "completion": i} for i in range(5)]
want = score_of(pairs)
frame = pd.DataFrame(pairs)
for name, write in {
    "indexed.csv": frame.to_csv,
    "packed.csv.gz": frame.to_csv,
    "excel.csv": lambda path: frame.to_csv(path, sep=";", encoding="cp1252", lineterminator="\r\n"),
    "wide.tsv": lambda path: frame.to_csv(path, sep="\t", encoding="utf-16", index=False),
    "array.json": lambda path: frame.to_json(path, orient="records"),
    "lines.jsonl.gz": lambda path: frame.to_json(path, orient="records", lines=True),
    "pandas.parquet": frame.to_parquet,
    "categories.parquet": frame.astype({"prompt": "category"}).to_parquet,
}.items():
    write(folder / name)
    assert score(name) == want, name
with pa.CompressedOutputStream(str(folder / "lines.jsonl.zst"), "zstd") as stream:
    stream.write((folder / "plain.jsonl").read_bytes())
assert score("lines.jsonl.zst") == want

chats = [
    {"messages": [turn("user", "é?"), turn("assistant", "Yes.")], "tools": None},
    {
        "messages": [turn("user", "Add."), call(x=1), turn("tool", "2"), turn("assistant", "2")],
        "tools": [{"name": "f"}],
    },
    {"messages": [turn("system", "Be brief."), turn("user", "Go."), call(y=[0.5])], "tools": []},
]
want = score_of(chats)
table = pa.Table.from_pylist(
    [chat | {"image": {"bytes": b"\xff\xd8", "path": None}} for chat in chats]
)
for index, options in enumerate(
    [
        {"compression": "snappy"},
        {"compression": "gzip", "row_group_size": 1},
        {"compression": "zstd", "data_page_version": "2.0", "use_dictionary": False},
        {"compression": {"image.bytes": "brotli"}, "use_compliant_nested_type": False},
    ]
):
    pq.write_table(table, folder / f"{index}.parquet", **options)
    assert score(f"{index}.parquet") == want, options
pd.DataFrame(chats).map(lambda value: value and json.dumps(value)).to_csv(folder / "cells.csv")
assert score("cells.csv") == want
for codec, word in [("brotli", "Brotli"), ("lz4", "LZ4")]:
    pq.write_table(table, folder / "other.parquet", compression=codec)
    refused("other.parquet", word)
pq.write_table(pa.table({"text": ["a", None]}), folder / "null.parquet")
refused("null.parquet", "record 2", "null")
repeated = pa.DictionaryArray.from_arrays(np.zeros(10_000, "int32"), ["a" * 1_000_000])
pq.write_table(pa.table({"text": repeated}), folder / "bomb.parquet", write_statistics=False)
refused("bomb.parquet", "256 MiB")

ids = np.arange(600) * 7 % 90
ids.astype("<u2").tofile(folder / "tokens.bin")
want = score("tokens.bin")
ids.astype("<u4").tofile(folder / "tokens.u32.bin")
assert score("tokens.u32.bin") == want
for dtype in ["u1", "i1", "<u2", ">i2", "<i4", ">u4", "<i8", "<u8"]:
    np.save(folder / "tokens.npy", ids.astype(dtype).reshape(-1 if dtype < "=" else (20, 30)))
    assert score("tokens.npy") == want, dtype
for array, word in [
    (ids.astype("f4"), "<f4"),
    (ids - 1, "negative"),
    (np.asfortranarray(ids.reshape(20, 30)), "by columns"),
    (np.array([[1], [2, 3]], dtype=object), "integers"),
    (np.zeros(3, [("a", "i4"), ("b", "i4")]), "integers"),
]:
    np.save(folder / "bad.npy", array)
    refused("bad.npy", word)
