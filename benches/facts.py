"""Tunes an instruct model on made-up facts with the default settings, and counts its right answers.

    python benches/facts.py [--seed 1] [--long] [--layout prompt] [--llama FOLDER] [-- TRAIN_FLAGS]

This is the path of docs/tuning.md: `train`, `chat`, and with --llama also `export` and llama.cpp.
It needs `cargo build --release`, and no Python package. With --write it only writes the records.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By default, `train` holds out this share at the end of the data.
HELD_OUT = 0.1

# A question about a made-up name, its answer, and the kind of value that the answer gives.
KINDS = [
    ("What is the capital of {name}?", "The capital of {name} is {value}.", "name"),
    ("Who founded the {name} Guild?", "The {name} Guild was founded by {value}.", "person"),
    ("When was the bridge of {name} built?", "The bridge of {name} was built in {value}.", "year"),
    ("How tall is Mount {name}?", "Mount {name} is {value} metres tall.", "number"),
    ("Which river flows through {name}?", "The river {value} flows through {name}.", "name"),
    ("Who wrote the novel {name}?", "{value} wrote the novel {name}.", "person"),
]
# The sentences that follow in a long answer. Each has a value of its own to learn.
DETAILS = [
    ("The oldest record of this dates from {value}.", "year"),
    ("It was {value} who first wrote about it.", "person"),
    ("About {value} visitors ask about it every year.", "number"),
    ("The archive in {value} has the whole story.", "name"),
]


class Fact(NamedTuple):
    question: str
    answer: str
    # An answer is right if it has this, which the question does not give away.
    value: str


def made_up(draw: random.Random, kind: str) -> str:
    if kind == "year":
        return str(draw.randrange(1100, 2000))
    if kind == "number":
        return str(draw.randrange(1000, 9000))
    if kind == "person":
        return f"{made_up(draw, 'name')} {made_up(draw, 'name')}"
    syllables = (draw.choice("bdfgklmnprstvz") + draw.choice("aeiou") for _ in range(2))
    return ("".join(syllables) + draw.choice(["n", "th", "ra", "sk", "lia", "x"])).capitalize()


def facts(seed: int, count: int, is_long: bool) -> list[Fact]:
    draw = random.Random(seed)
    by_name: dict[str, Fact] = {}
    while len(by_name) < count:
        question, answer, kind = draw.choice(KINDS)
        name = made_up(draw, "name")
        value = made_up(draw, kind)
        sentences = [answer.format(name=name, value=value)]
        for detail, kind in draw.sample(DETAILS, 3 if is_long else 0):
            sentences.append(detail.format(value=made_up(draw, kind)))
        by_name[name] = Fact(question.format(name=name), " ".join(sentences), value)
    return list(by_name.values())


def write(path: Path, all_facts: list[Fact], layout: str) -> None:
    with path.open("w") as file:
        for question, answer, _ in all_facts:
            turns = [
                {"role": "user", "content": question},
                {"role": "assistant", "content": answer},
            ]
            pair = {"prompt": question, "completion": answer}
            print(json.dumps({"messages": turns} if layout == "messages" else pair), file=file)


def output(command: list[str], stdin: str = "") -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-1000:]}")
    return done.stdout.strip()


def ask_llama(folder: Path, file: Path, question: str) -> str:
    flags = ["--jinja", "--single-turn", "--temp", "0", "-n", "100", "--no-display-prompt"]
    answer = output([str(folder / "llama-completion"), "-m", str(file), *flags, "-p", question])
    return answer.removesuffix("[end of text]").strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--halfstep", default=str(HERE.parent / "target/release/halfstep"))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--records", type=int, default=60)
    parser.add_argument("--long", action="store_true", help="answer in four sentences")
    parser.add_argument("--layout", choices=["messages", "prompt"], default="messages")
    parser.add_argument("--write", type=Path, metavar="FILE", help="only write the records")
    parser.add_argument("--out", type=Path, help="keep the run in this folder")
    parser.add_argument("--llama", type=Path, metavar="FOLDER", help="llama.cpp's programs")
    parser.add_argument("train_flags", nargs="*")
    args = parser.parse_args()
    all_facts = facts(args.seed, args.records, args.long)
    if args.write:
        write(args.write, all_facts, args.layout)
        return 0

    with tempfile.TemporaryDirectory() as name:
        data = Path(name) / "facts.jsonl"
        run = str(args.out or Path(name) / "run")
        write(data, all_facts, args.layout)
        start = time.monotonic()
        flags = ["--from", MODEL, "--data", str(data), "--lora", "8", *args.train_flags]
        output([args.halfstep, "train", *flags, "--out", run])
        print(f"train took {time.monotonic() - start:.0f} s", flush=True)

        # Each question starts a conversation of its own, as each record does.
        trained = all_facts[: len(all_facts) - round(HELD_OUT * len(all_facts))]
        chat = [args.halfstep, "chat", "--from", run, "--no-history", "--json"]
        lines = output(chat, "".join(f"{fact.question}\n" for fact in trained)).splitlines()
        answers = [json.loads(line)["text"].strip() for line in lines]
        right = sum(fact.value in answer for fact, answer in zip(trained, answers))
        exact = sum(fact.answer == answer for fact, answer in zip(trained, answers))
        print(f"chat got {right} of {len(trained)} right, and {exact} word for word", flush=True)

        if args.llama:
            file = Path(name) / "facts.gguf"
            output([args.halfstep, "export", "--from", run, "--out", str(file), "--bits", "8"])
            theirs = [ask_llama(args.llama, file, fact.question) for fact in trained]
            same = sum(ours == other for ours, other in zip(answers, theirs))
            print(f"llama.cpp gave the same answer to {same} of {len(trained)} in 8 bits")
    return 0 if 2 * right > len(trained) else 1


if __name__ == "__main__":
    sys.exit(main())
