"""Records PyTorch's ResNet-18 with published weights, for `resnet.rs`.

python3 resnet_logits.py WEIGHTS RESULTS
"""

import sys

import torch
from safetensors.torch import load_file, save_file
from twins.resnet import resnet18

weights, results = sys.argv[1:]
torch.manual_seed(1)
model = resnet18(1000)
model.load_state_dict(load_file(weights))
images = torch.randn(3, 3, 224, 200)
with torch.no_grad():
    evaluated = model.eval()(images)
    trained = model.train()(images)
recorded = {"images": images, "evaluated": evaluated, "trained": trained}
save_file(recorded | {"running_var": model.layer4[1].bn2.running_var}, results)
