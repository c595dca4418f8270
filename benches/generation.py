"""Times greedy generation on the CPU in halfstep, transformers and llama.cpp by turns.

    python benches/generation.py [--model HUB_ID] [--llama-cpp FOLDER]

Run it with a Python that has torch, transformers and gguf, after `cargo build --release`. The rate
leaves out the first token, and each side's figure is its best run.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT, COUNT = "The history of the printing press begins", 128
THREADS = len(os.sched_getaffinity(0))


def run(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


def halfstep(program: str, model: object, precision: str) -> float:
    flags = ["--from", model, "--precision", precision, "--device", "cpu", "--temperature", 0]
    report = run(program, "generate", *flags, "--prompt", PROMPT, "--max-tokens", COUNT, "--json")
    return float(json.loads(report)["tokens_per_s"])


def transformers(name: str, dtype: torch.dtype) -> float:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    prompt = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")

    def seconds(count: int) -> float:
        start = time.perf_counter()
        model.generate(**prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        return time.perf_counter() - start

    seconds(4)
    return (COUNT - 1) / (seconds(COUNT) - seconds(1))


def write_gguf(name: str, path: Path) -> None:
    """A Llama's weights for timing only: no tokenizer, and the rotary pairs in the wrong order."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, value in model.named_parameters():
        writer.add_tensor(names.get_name(key, [".weight"]), value.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(folder: Path, model: Path) -> float:
    flags = ["-m", model, "-t", THREADS, "-p", 0, "-n", COUNT, "-r", 1, "-o", "json"]
    return float(json.loads(run(folder / "llama-bench", *flags))[0]["avg_ts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--halfstep", default=Path(__file__).parents[1] / "target/release/halfstep")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its programs")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    args = parser.parse_args()
    torch.set_num_threads(THREADS)

    with tempfile.TemporaryDirectory() as scratch:
        sides: dict[str, Callable[[], float]] = {}
        for precision in ["fp32", "bf16"]:
            sides[f"halfstep {precision}"] = partial(halfstep, args.halfstep, args.model, precision)
        for bits in [8, 4]:
            out = Path(scratch, str(bits))
            run(args.halfstep, "quantize", "--from", args.model, "--bits", bits, "--out", out)
            sides[f"halfstep {bits} bits"] = partial(halfstep, args.halfstep, out, "bf16")
        for name in ["float32", "bfloat16", "float16"]:
            sides[f"transformers {name}"] = partial(transformers, args.model, getattr(torch, name))
        if args.llama_cpp:
            write_gguf(args.model, Path(scratch, "whole.gguf"))
            for kind in ["BF16", "Q8_0", "Q4_0"]:
                out = Path(scratch, f"{kind}.gguf")
                run(args.llama_cpp / "llama-quantize", Path(scratch, "whole.gguf"), out, kind)
                sides[f"llama.cpp {kind}"] = partial(llama_cpp, args.llama_cpp, out)
        rounds = [[measure() for measure in sides.values()] for _ in range(args.rounds)]

    best = dict(zip(sides, map(max, zip(*rounds))))
    theirs = max(rate for side, rate in best.items() if side.startswith("transformers"))
    print("side                    tokens/s  vs transformers")
    for side, rate in best.items():
        print(f"{side:<23} {rate:>8.1f} {rate / theirs:>16.2f}")


if __name__ == "__main__":
    main()
