"""Holds what TensorBoard reads in a run's folder against its JSON lines."""

import json
import sys
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

folder = Path(sys.argv[1])
metrics, numerics = (
    [json.loads(line) for line in (folder / name).read_text().splitlines()]
    for name in ["metrics.jsonl", "numerics.jsonl"]
)
events = EventAccumulator(str(folder / "tensorboard"), {"histograms": 0}).Reload()
for name in ["loss", "loss_scale", "<b>own</b>"]:
    read = [(event.step, event.value) for event in events.Scalars(name)]
    assert read == [(line["step"], np.float32(line[name])) for line in metrics], name
assert len(metrics) == 60 and len(events.Scalars("gradient_error")) > 0

counted = [line for line in numerics if line["histogram"]["counts"]]
assert len(counted) > 100
for line in counted:
    tag = "{module}/{phase}/{op} {tensor}".format(**line)
    read = [
        (event.step, event.histogram_value.min, event.histogram_value.bucket)
        for event in events.Histograms(tag)
    ]
    assert (line["step"], *line["histogram"].values()) in read, tag
