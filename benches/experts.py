"""Times a training step of a mixture of experts in halfstep and in transformers by turns.

    python benches/experts.py [--experts 32] [--threads 2]

Run it with a Python that has transformers, after `cargo build --release`. Both sides train all the
weights of the same random Qwen3 mixture in FP32 on the CPU, with AdamW and on the same tokens. A
step's time is the median of a run, and each side's figure is its best run.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from compare import HERE, Result, race, run, train

BATCH, CONTEXT, STEPS = 4, 256, 5
CONFIG = {
    "vocab_size": 4096,
    "hidden_size": 512,
    "moe_intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
}


def in_transformers(folder: Path, experts: int, threads: int, implementation: str) -> None:
    """Trains the model in `folder`, which it first makes if need be, and prints the steps' times."""
    import torch
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    torch.set_num_threads(threads)
    if not (folder / "model").exists():
        torch.manual_seed(0)
        config = Qwen3MoeConfig.from_dict(CONFIG | {"num_experts": experts})
        Qwen3MoeForCausalLM(config).save_pretrained(folder / "model")
    model = Qwen3MoeForCausalLM.from_pretrained(
        folder / "model", experts_implementation=implementation
    )
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5, fused=True)
    ids = torch.frombuffer(bytearray((folder / "data.bin").read_bytes()), dtype=torch.int16).long()
    times = []
    for step in range(STEPS):
        start = time.perf_counter()
        window = ids[step * BATCH * CONTEXT :][: BATCH * CONTEXT + 1]
        logits = model(window[:-1].view(BATCH, CONTEXT), use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), window[1:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(1e3 * (time.perf_counter() - start))
    print(json.dumps(times))


def transformers(folder: Path, implementation: str) -> Result:
    child = ["--child", str(folder), implementation]
    output, peak = run([sys.executable, __file__, *sys.argv[1:], *child])
    return Result(statistics.median(json.loads(output.splitlines()[-1])), peak)


def halfstep(folder: Path, program: str, threads: int) -> Result:
    flags = f"--batch {BATCH} --context {CONTEXT} --steps {STEPS} --threads {threads} --device cpu"
    flags += " --precision fp32 --order sequential --val-fraction 0"
    inputs = ["--from", str(folder / "model"), "--data", str(folder / "data.bin")]
    with tempfile.TemporaryDirectory() as out:
        steps, peak = train(program, [*inputs, *flags.split()], Path(out))
    return Result(statistics.median(step["step_ms"] for step in steps), peak)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--halfstep", default=str(HERE.parent / "target/release/halfstep"))
    parser.add_argument("--experts", type=int, default=32)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        in_transformers(Path(args.child[0]), args.experts, args.threads, args.child[1])
        return 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ids = random.Random(1).choices(range(4096), k=(STEPS + 1) * BATCH * CONTEXT)
        (folder / "data.bin").write_bytes(b"".join(x.to_bytes(2, "little") for x in ids))
        sides: dict[str, Callable[[], Result]] = {
            f"torch {kind}": partial(transformers, folder, kind) for kind in ("grouped_mm", "eager")
        }
        sides["halfstep"] = partial(halfstep, folder, args.halfstep, args.threads)
        print("work      side                   step ms  vs PyTorch's  peak MiB", flush=True)
        return 0 if race("experts", sides, args.rounds) else 1


if __name__ == "__main__":
    sys.exit(main())
