"""Repeats a run of `halfstep train` in PyTorch, with the model from `transformers`.

    torch_twin.py RUN [--compile] [--steps N]

The model's shape, the data, the optimizer and the schedule all come from the run's folder, and the
weights are drawn anew. It trains in FP32 on the CPU, and prints what `torch_gpt.py` prints. With
--steps it only times that many steps, on random tokens.
"""

import argparse
import json
import sys
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import _muon
from torch_gpt import adamw, learning_rate, read_tokens, train
from transformers import AutoConfig, AutoModelForCausalLM

# The twin can repeat only a run that has these settings.
REQUIRED = {"from": None, "accumulate": 1, "order": "random", "z_loss": 0}


class Model(nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        config = AutoConfig.from_pretrained(folder)
        self.inner = AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        logits = self.inner(inputs, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def partition_parameters(self) -> tuple[list[Tensor], list[Tensor]]:
        """The matrices of the blocks, which Muon takes, and all other parameters."""
        tables = {x.weight for x in self.modules() if isinstance(x, nn.Embedding)}
        tables.add(self.inner.get_output_embeddings().weight)
        matrices = [x for x in self.parameters() if x.dim() == 2 and x not in tables]
        return matrices, [x for x in self.parameters() if x.dim() < 2 or x in tables]


def newton_schulz(
    update: Tensor, coefficients: tuple[float, ...], steps: int, eps: float
) -> Tensor:
    """Muon's iteration in FP32."""
    linear, cubic, quintic = coefficients
    is_tall = update.shape[0] > update.shape[1]
    x = (update.T if is_tall else update) / update.norm().clamp(min=eps)
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.T if is_tall else x


def choose_iteration(matrix: Tensor) -> None:
    """Gives `torch.optim.Muon` the faster of its own iteration and the one in FP32.

    Its own is in BF16, which takes over ten times as long on a processor without BF16 instructions.
    """

    def seconds(iterate: Any) -> float:
        work = partial(iterate, matrix.detach(), (3.4445, -4.775, 2.0315), 5, 1e-7)
        return min(timeit.repeat(work, number=1, repeat=5))

    own = _muon._zeropower_via_newtonschulz
    _muon._zeropower_via_newtonschulz = min(own, newton_schulz, key=seconds)


def optimizers_of(model: Model, settings: dict[str, Any]) -> list[torch.optim.Optimizer]:
    betas, decay = tuple(settings["betas"]), settings["weight_decay"]
    if settings.get("optimizer") != "muon":
        return [adamw(list(model.parameters()), betas, decay)]
    matrices, others = model.partition_parameters()
    choose_iteration(matrices[-1])
    momentum = settings["momentum"]
    muon = torch.optim.Muon(
        matrices, weight_decay=decay, momentum=momentum, adjust_lr_fn="match_rms_adamw"
    )
    return [muon, adamw(others, betas, decay)]


def rate_at(settings: dict[str, Any], step: int) -> float:
    """The rate of halfstep's schedule, whose cosine is one step ahead of nanoGPT's."""
    peak, warmup = settings["lr"], settings["warmup"]
    if step >= warmup and settings["schedule"] == "constant":
        return peak
    return learning_rate(step + (step >= warmup), settings["steps"], peak, warmup)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--steps", type=int)
    parser.set_defaults(device="cpu", precision="fp32", eval_every=0)
    args = parser.parse_args()
    settings = json.loads(Path(args.run, "summary.json").read_text())["settings"]
    for name, value in REQUIRED.items():
        if settings[name] != value:
            sys.exit(f"the twin cannot repeat a run whose {name} is {settings[name]}")
    args.data = None if args.steps else settings["data"]
    args.steps = args.steps or settings["steps"]
    args.batch, args.context, args.clip = settings["batch"], settings["context"], settings["clip"]

    torch.manual_seed(settings["seed"])
    model = Model(Path(args.run, "model"))
    tokens, _ = read_tokens(args.data, model.inner.config.vocab_size)
    figures = train(args, model, optimizers_of(model, settings), partial(rate_at, settings), tokens)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
