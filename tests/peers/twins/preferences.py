"""The PyTorch twin of tests/scripts/preferences.rs: DPO of a tiny GPT, against a frozen copy of itself."""

import copy

import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2LMHeadModel

WORDS = 16
PROMPT = 3
ANSWER = 4
BETA = 0.1


def pairs(count):
    prompts = torch.randint(WORDS, (count, PROMPT))
    chosen, rejected = torch.randint(WORDS // 2, (2, count, ANSWER)) * 2
    return torch.cat([prompts, chosen], 1), torch.cat([prompts, rejected + 1], 1)


def log_probability(model, ids):
    logits = model(ids).logits[:, PROMPT - 1 : -1]
    return -F.cross_entropy(logits.transpose(1, 2), ids[:, PROMPT:], reduction="none").sum(1)


def margins(policy, reference, pair):
    chosen, rejected = (log_probability(policy, ids) - log_probability(reference, ids) for ids in pair)
    return (chosen - rejected) * BETA


def main():
    torch.manual_seed(1)
    config = GPT2Config(vocab_size=WORDS, n_positions=PROMPT + ANSWER, n_layer=1, n_head=2, n_embd=16)
    policy = GPT2LMHeadModel(config).eval()  # This turns GPT-2's dropout off.
    reference = copy.deepcopy(policy).requires_grad_(False)
    held_out = pairs(64)
    before = log_probability(reference, held_out[0])
    assert margins(policy, reference, held_out).abs().max() == 0

    optimizer = torch.optim.AdamW(policy.parameters(), lr=0.01)
    for _ in range(60):
        loss = -F.logsigmoid(margins(policy, reference, pairs(16))).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()

    assert torch.equal(log_probability(reference, held_out[0]), before)
    assert margins(policy, reference, held_out).min() > 1


if __name__ == "__main__":
    main()
