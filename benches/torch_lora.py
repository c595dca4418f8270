"""transformers with peft on the same steps as `halfstep train --lora 8 --order sequential`.

    torch_lora.py MODEL RECORDS.jsonl --batch 4 --steps 10 [--flatten] [--compile]

Each batch is padded to its longest record, or with --flatten laid in one row by transformers' own
collator. Attention and AdamW are fused. Prints one JSON line, with each step's time and loss.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
)


def encode(tokenizer: Any, messages: list[dict[str, str]]) -> dict[str, list[int]]:
    """Tokenizes a question and its answer. Only the answer and its end token have labels."""
    render = tokenizer.apply_chat_template
    prompt = render(messages[:-1], add_generation_prompt=True, return_dict=False)
    ids = render(messages, return_dict=False)
    ids = ids[: ids.index(tokenizer.eos_token_id, len(prompt)) + 1]
    return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("records", type=Path)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--flatten", action="store_true")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    lines = args.records.read_text().splitlines()
    records = [encode(tokenizer, json.loads(line)["messages"]) for line in lines]
    collate = DataCollatorWithFlattening() if args.flatten else DataCollatorForSeq2Seq(tokenizer)
    dtype = torch.bfloat16 if args.precision == "bf16" else torch.float32
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    adapters = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(base, adapters).to(args.device).train()
    forward = torch.compile(model, dynamic=True) if args.compile else model
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 2e-3, (0.9, 0.99), weight_decay=0.1, fused=True)

    times, losses = [], []
    for step in range(args.steps):
        start = time.perf_counter()
        batch = collate(records[step * args.batch : (step + 1) * args.batch])
        inputs = {name: tensor.to(args.device) for name, tensor in batch.items()}
        # With a cache, transformers would let flattened records see each other.
        loss = forward(**inputs, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(1e3 * (time.perf_counter() - start))
    report: dict[str, Any] = {"step_ms": times, "loss": losses}
    if args.device != "cpu":
        report["peak_mib"] = torch.cuda.max_memory_allocated() >> 20
    print(json.dumps(report))


if __name__ == "__main__":
    main()
