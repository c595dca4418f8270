"""Holds what llama.cpp makes of our GGUF files against `transformers` and the command.

    python llama_cpp.py HALFSTEP logits|tokenizers|chat [MODEL]

LLAMA_CPP names the prefix where llama.cpp is installed, which has bin/, include/ and lib/.
MODEL is the model that chats, in place of SmolLM2-135M-Instruct.
"""

import ctypes
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

PREFIX, HERE = Path(os.environ["LLAMA_CPP"]), Path(__file__).parent
VOCABULARY, LENGTH = 640, 96
scratch = tempfile.TemporaryDirectory()
root = Path(scratch.name)
prose = (HERE.parents[1] / "assets/corpus.txt").read_text()
TEXTS = [
    prose[:3000],
    "It's 12345 o'clock, and WE'LL pay $3.50!\n\n\tdef f(x):\r\n        return x**2   \n",
    "naïve café — 東京 😀 Привет, мир  1  22   333",
    "one</s>two<s> three <tool>four",
    "a",
]


def halfstep(*words, stdin=None):
    command = [sys.argv[1], *map(str, words), "--device", "cpu", "--threads", "1"]
    done = subprocess.run(command, check=False, capture_output=True, text=True, input=stdin)
    assert done.returncode == 0, done.stderr
    return done.stdout


def library():
    paths = [f"-I{PREFIX}/include", f"-L{PREFIX}/lib", f"-Wl,-rpath,{PREFIX}/lib"]
    build = ["cc", "-shared", "-fPIC", HERE / "llama_cpp.c", *paths, "-lllama"]
    subprocess.run([*build, "-o", root / "calls.so"], check=True)
    calls = ctypes.CDLL(root / "calls.so")
    calls.open_model.restype = calls.llama_model_get_vocab.restype = ctypes.c_void_p
    return calls


llama = library()


class Exported:
    """A folder's GGUF file, opened by llama.cpp."""

    def __init__(self, folder, *flags):
        path = folder.with_suffix(".gguf")
        halfstep("export", "--from", folder, "--out", path, *flags)
        self.model = ctypes.c_void_p(llama.open_model(bytes(path)))
        assert self.model, f"llama.cpp cannot load {folder.name}"
        self.vocabulary = ctypes.c_void_p(llama.llama_model_get_vocab(self.model))
        self.size = llama.llama_vocab_n_tokens(self.vocabulary)

    def logits(self, ids):
        out = np.empty((len(ids), self.size), np.float32)
        array = (ctypes.c_int * len(ids))(*ids)
        assert llama.compute_logits(self.model, array, len(ids), out.ctypes) == 0
        return out

    def encode(self, text):
        data = text.encode()
        ids = (ctypes.c_int * (3 * len(data) + 8))()
        count = llama.llama_tokenize(self.vocabulary, data, len(data), ids, len(ids), True, True)
        return ids[:count]

    def decode(self, ids):
        buffer, pieces = ctypes.create_string_buffer(1024), b""
        for id in ids:
            size = llama.llama_token_to_piece(self.vocabulary, id, buffer, len(buffer), 0, True)
            pieces += buffer.raw[:size]
        return pieces.decode()

    def ends(self):
        return {id for id in range(self.size) if llama.llama_vocab_is_eog(self.vocabulary, id) & 1}


def finish(tokenizer, start):
    tokenizer.add_special_tokens(["<s>", "</s>", "<turn>"])
    tokenizer.add_tokens([AddedToken("<tool>", normalized=False)])
    if start:
        special = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=special)
    return tokenizer


def byte_level(*steps, start=False, ignore_merges=False):
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    # Training on whole lines makes merges that cross words, so a wrong rule gives other ids.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(prose[:20000].splitlines() + TEXTS[1:3] * 30, trainer)
    has_rule = any(isinstance(step, pre_tokenizers.Split) for step in steps)
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not has_rule)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    return finish(tokenizer, start)


def words(digits):
    rule = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|" + digits
    rule += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return pre_tokenizers.Split(Regex(rule), "isolated")


def pieces(normalizer=None, pre_tokenizer=None):
    trained = Tokenizer(models.BPE())
    trained.normalizer = normalizers.Replace(" ", "▁")
    trainer = trainers.BpeTrainer(vocab_size=360, show_progress=False)
    trained.train_from_iterator(prose[:20000].splitlines() + TEXTS[1:2] * 30, trainer)
    model = json.loads(trained.to_str())["model"]
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + list(model["vocab"])
    ids = {token: id for id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, [tuple(x) for x in model["merges"]], byte_fallback=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    return finish(tokenizer, start=True)


def save(name, kind, tokenizer, template=None, **settings):
    """Saves a model whose every weight matters, and is exact in FP16."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 4}
    sizes |= {"vocab_size": VOCABULARY, "max_position_embeddings": 128}
    sizes |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | settings))
    for path, weight in model.named_parameters():
        is_gain = weight.dim() == 1 and not path.endswith("bias")
        mean = 1 if is_gain and kind != "gemma3_text" else 0
        spread = 0.2 if weight.dim() == 1 else weight.shape[-1] ** -0.5
        weight.data = (mean + spread * torch.randn_like(weight)).half().float()
    model.save_pretrained(root / name)
    tokenizer.save(str(root / name / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (root / name / "tokenizer_config.json").write_text(json.dumps(config))
    return root / name


def compare_logits(name, exported, folder, is_packed):
    import torch
    from transformers import AutoModelForCausalLM

    ids = np.random.default_rng(0).integers(VOCABULARY, size=LENGTH).tolist()
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        want = model(torch.tensor([ids])).logits[0].numpy()
    errors = np.linalg.norm(exported.logits(ids) - want, axis=1) / np.linalg.norm(want, axis=1)
    # Both have the same weights, but llama.cpp rounds each matmul's input: to FP16, or to 255 levels
    # up to a block's peak of about 2.4 standard deviations. Those errors add at random over 7 matmuls
    # in each block, and 4 times their sum is allowed.
    roundoff = 2.4 / 127 / 12**0.5 if is_packed else 2**-11 / 3**0.5
    limit = 4 * roundoff * (7 * model.config.num_hidden_layers) ** 0.5
    # Rounding sends a few tokens to other experts, so with those the typical position is judged.
    error = np.median(errors) if "moe" in name else errors.max()
    print(f"{name}: the logits are off by {error:.1e} of their size, where {limit:.1e} is allowed")
    assert error < limit


def rope(kind, **keys):
    return {"rope_type": kind, "rope_theta": 500.0, **keys}


def logits():
    yarn = rope("yarn", factor=4.0, original_max_position_embeddings=32)
    llama3 = rope("llama3", factor=8.0, original_max_position_embeddings=32)
    llama3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

    def gemma(period, scaling, layers=4, **settings):
        kinds = ["sliding_attention"] * (period - 1) + ["full_attention"]
        local = {"rope_type": "default", "rope_theta": 50.0}
        ropes = {"full_attention": scaling, "sliding_attention": local}
        own = {"layer_types": (kinds * layers)[:layers], "num_hidden_layers": layers}
        own |= {"sliding_window": 8, "query_pre_attn_scalar": 24, "rope_parameters": ropes}
        return "gemma3_text", own | settings

    families = {
        "gpt2": ("gpt2", {}),
        "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
        "mistral": ("mistral", {"sliding_window": None, "intermediate_size": 80}),
        "qwen2": ("qwen2", {"tie_word_embeddings": True}),
        "qwen3": ("qwen3", {"head_dim": 32}),
        "qwen3_moe": ("qwen3_moe", experts | {"norm_topk_prob": True}),
        "smollm3": ("smollm3", {"num_hidden_layers": 5}),
        "gemma3": gemma(3, rope("linear", factor=8.0), final_logit_softcapping=2.0),
    }
    variants = {
        "gpt2_untied": ("gpt2", {"tie_word_embeddings": False, "n_inner": 72}),
        "llama_linear": ("llama", {"rope_parameters": rope("linear", factor=4.0)}),
        "llama_llama3": ("llama", {"rope_parameters": llama3}),
        "llama_yarn": ("llama", {"rope_parameters": yarn}),
        "mistral_long_window": ("mistral", {"sliding_window": 128}),
        "qwen2_yarn": ("qwen2", {"rope_parameters": yarn}),
        "qwen3_yarn": ("qwen3", {"rope_parameters": yarn}),
        "smollm3_yarn": ("smollm3", {"rope_parameters": yarn, "tie_word_embeddings": False}),
        "gemma3_yarn": gemma(2, yarn),
        "gemma3_global": gemma(1, rope("default")),
        "gemma3_62_layers": gemma(6, rope("default"), layers=62, head_dim=8),
    }
    tokenizer = byte_level()
    for name, (kind, settings) in (families | variants).items():
        folder = save(name, kind, tokenizer, **settings)
        compare_logits(name, Exported(folder), folder, is_packed=False)
    data = root / "data.txt"
    data.write_text(prose[:3000])
    for name in families:
        # The 8 bits are rounded by `export`, and the 4 bits are calibrated by `quantize`.
        for bits, flags in [(8, []), (4, ["--data", data, "--windows", 4, "--context", 32])]:
            packed, plain = root / f"{name}_{bits}", root / f"{name}_{bits}_unpacked"
            halfstep("quantize", "--from", root / name, "--bits", bits, "--out", packed, *flags)
            halfstep("quantize", "--from", packed, "--unpack", "--out", plain)
            exported = Exported(packed if flags else root / name, "--bits", bits)
            compare_logits(packed.name, exported, plain, is_packed=True)


def tokenizers():
    marks = normalizers.Replace(" ", "▁")
    first = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}<turn>{% endfor %}"
    gemma = pieces(marks, pre_tokenizers.Split(" ", "merged_with_previous"))
    gemma.add_tokens([AddedToken(word, normalized=False) for word in ["▁▁", "\n"]])
    llama2 = pieces(normalizers.Sequence([normalizers.Prepend("▁"), marks]))
    # Each case has a tokenizer, its chat template, and what its texts start with.
    cases = {
        "gpt2": (byte_level(), None, ""),
        "smollm": (byte_level(pre_tokenizers.Digits(True)), turns, ""),
        "llama3": (byte_level(words(r"\p{N}{1,3}"), start=True, ignore_merges=True), None, ""),
        "llama3_merging": (byte_level(words(r"\p{N}{1,3}")), None, ""),
        "qwen": (byte_level(words(r"\p{N}")), turns, ""),
        "llama2": (llama2, None, ""),
        "mistral": (pieces(None, first), "{{ bos_token }}" + turns, "<turn>"),
        "gemma": (gemma, "{{ bos_token }}" + turns, ""),
    }
    for name, (tokenizer, template, lead) in cases.items():
        exported = Exported(save(name, "llama", tokenizer, template, num_hidden_layers=1))
        for text in TEXTS:
            ids = exported.encode(lead + text)
            assert ids == tokenizer.encode(lead + text).ids, (name, text)
        text = TEXTS[1] + TEXTS[2]
        assert exported.decode(exported.encode(text)).removeprefix("<s>").strip() == text, name
        ends = ["</s>", "<turn>"] if template else ["</s>"]
        assert exported.ends() == set(map(tokenizer.token_to_id, ends)), name
        print(f"{name}: the same ids, text and end tokens")

    text = "".join(TEXTS).replace("\r", "") + "\\ ▁"
    (root / "letters.txt").write_text(text)
    sizes = ["--layers", 1, "--width", 32, "--context", 16, "--steps", 1, "--sample", 0]
    halfstep("train", "--data", root / "letters.txt", "--out", root / "letters", *sizes)
    exported = Exported(root / "letters")
    ids = Tokenizer.from_file(str(root / "letters/model/tokenizer.json")).encode(text).ids
    assert exported.encode(text) == ids and exported.decode(ids) == text and not exported.ends()
    print("characters: the same ids and text")


def serve(path):
    """Starts llama.cpp's server on the loopback, and returns it with a function that asks it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["-m", path, "--host", "127.0.0.1", "--port", port, "-c", 512, "-np", 1, "-t", 1]
    command = [PREFIX / "bin/llama-server", *map(str, flags), "--jinja", "--log-disable"]
    server = subprocess.Popen(command)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(question, limit):
        messages = [{"role": "user", "content": question}]
        body = json.dumps({"messages": messages, "temperature": 0, "max_tokens": limit}).encode()
        while server.poll() is None:
            try:
                reply = opener.open(f"http://127.0.0.1:{port}/v1/chat/completions", body)
                return json.load(reply)["choices"][0]["message"]["content"]
            except urllib.error.URLError as error:
                # The server refuses connections at first, and answers 503 while the model loads.
                if getattr(error, "code", 503) != 503:
                    raise
                time.sleep(0.2)
        raise AssertionError("llama-server has ended")

    return server, ask


def chat():
    model = sys.argv[3] if len(sys.argv) > 3 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    questions = [
        "What is the capital of France?",
        "What is 2 + 2?",
        "Who wrote Romeo and Juliet?",
        "What is the largest planet?",
    ]
    halfstep("export", "--from", model, "--bits", 8, "--out", root / "chat.gguf")
    server, ask = serve(root / "chat.gguf")
    try:
        for question in questions:
            flags = ["--temperature", 0, "--max-tokens", 12, "--precision", "fp32"]
            ours = halfstep("chat", "--from", model, *flags, stdin=question + "\n")
            theirs = ask(question, 12)
            print(f"{question} {theirs!r}")
            assert theirs.strip() == ours.strip(), ours
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    {"logits": logits, "tokenizers": tokenizers, "chat": chat}[sys.argv[2]]()
