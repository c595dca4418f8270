"""examples/bert.rs in PyTorch."""

from functools import reduce
from itertools import chain, islice, repeat

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoTokenizer, get_cosine_schedule_with_warmup

MODEL = "distilbert/distilbert-base-uncased"
WIDTH = 768
STEPS = 60

RENAMES = [
    ("distilbert.embeddings.", ""),
    ("distilbert.transformer.layer", "layers"),
    ("LayerNorm", "norm"),
    ("attention.out_lin", "self_attn.out_proj"),
    ("sa_layer_norm", "norm1"),
    ("output_layer_norm", "norm2"),
    ("ffn.lin1", "linear1"),
    ("ffn.lin2", "linear2"),
]


class Classifier(nn.Module):
    def __init__(self, file):
        super().__init__()
        self.word_embeddings = nn.Embedding(30522, WIDTH)
        self.position_embeddings = nn.Embedding(512, WIDTH)
        self.norm = nn.LayerNorm(WIDTH, eps=1e-12)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, 12, 4 * WIDTH, activation="gelu", layer_norm_eps=1e-12, batch_first=True
            )
            for _ in range(6)
        )
        self.pre_classifier = nn.Linear(WIDTH, WIDTH)
        self.classifier = nn.Linear(WIDTH, 2)
        weights = {
            reduce(lambda x, pair: x.replace(*pair), RENAMES, name): tensor
            for name, tensor in load_file(file).items()
        }
        for i in range(6):
            for kind in ["weight", "bias"]:
                parts = [weights[f"layers.{i}.attention.{x}_lin.{kind}"] for x in "qkv"]
                weights[f"layers.{i}.self_attn.in_proj_{kind}"] = torch.cat(parts)
        print("new:", self.load_state_dict(weights, strict=False).missing_keys)

    def forward(self, ids, mask):
        x = self.word_embeddings(ids) + self.position_embeddings.weight[: ids.shape[1]]
        x = F.dropout(self.norm(x), 0.1, self.training)
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=mask == 0)
        pooled = self.pre_classifier(x[:, 0]).relu()
        return self.classifier(F.dropout(pooled, 0.2, self.training))


TEMPLATES = [
    ("The NOUN was WORD.", 0),
    ("We all thought that the NOUN was really WORD.", 0),
    ("The NOUN was not WORD.", 1),
    ("To be honest, the NOUN was not WORD at all.", 1),
]
TRAINING = [
    "film meal hotel book concert service",
    "bad awful boring poor terrible dull unpleasant weak disappointing ugly",
    "good great fun lovely excellent pleasant amazing nice impressive beautiful",
]
HELD_OUT = [
    "play trip lecture",
    "dreadful horrible tedious lousy miserable",
    "wonderful superb enjoyable fantastic delightful",
]


def reviews(words, tokenizer, device):
    texts, labels = [], []
    for template, negates in TEMPLATES:
        for noun in words[0].split():
            for is_good, adjectives in enumerate(words[1:]):
                for adjective in adjectives.split():
                    texts.append(template.replace("NOUN", noun).replace("WORD", adjective))
                    labels.append(is_good ^ negates)
    batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(device)
    return TensorDataset(batch.input_ids, batch.attention_mask, torch.tensor(labels, device=device))


device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(MODEL)
training = DataLoader(reviews(TRAINING, tokenizer, device), 16, shuffle=True)
torch.manual_seed(1)
model = Classifier(hf_hub_download(MODEL, "model.safetensors")).to(device)
model.word_embeddings.requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
schedule = get_cosine_schedule_with_warmup(optimizer, 6, STEPS)

batches = chain.from_iterable(repeat(training))
for step, (ids, mask, labels) in enumerate(islice(batches, STEPS), 1):
    loss = F.cross_entropy(model(ids, mask), labels)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

ids, mask, labels = reviews(HELD_OUT, tokenizer, device).tensors
with torch.no_grad():
    accuracy = 100 * (model.eval()(ids, mask).argmax(1) == labels).float().mean().item()
print(f"on {device}, accuracy on unseen words: {accuracy:.2f}%")
