"""Checks the texts and ids in a folder's cases.json against `apply_chat_template`."""

import json
import sys
from datetime import datetime
from pathlib import Path
from unittest.mock import patch

from jinja2 import TemplateError
from transformers import AutoTokenizer

cases = json.loads((Path(sys.argv[1]) / "cases.json").read_text())
assert cases
with patch("transformers.utils.chat_template_utils.datetime") as clock:
    clock.now.return_value = datetime(2024, 7, 26)
    tokenizers = {
        folder: AutoTokenizer.from_pretrained(folder)
        for folder in {case["folder"] for case in cases}
    }
    for case in cases:
        apply = tokenizers[case["folder"]].apply_chat_template
        try:
            text = apply(case["messages"], tokenize=False, **case["arguments"])
        except TemplateError:
            text = None
        assert text == case["text"], (case["folder"], text, case["text"])
        # The template that shows Python's ways has no turns, so a whole conversation has no ids there.
        if text is not None and not case["folder"].endswith("python"):
            assert apply(case["messages"], **case["arguments"])["input_ids"] == case["ids"], case
