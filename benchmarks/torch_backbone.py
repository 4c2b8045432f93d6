"""Time timm's fine-tuning step in PyTorch, with the layers frozen that `pretrained` freezes.

It needs torch and timm, which the project does not install. It prints one JSON object.
"""

import json
import time

import timm
import torch

BATCH_SIZE, CLASS_COUNT, SECONDS = 32, 5, 8

model = timm.create_model("mobilenetv4_conv_small", num_classes=CLASS_COUNT)
model = model.eval().to(memory_format=torch.channels_last)  # frozen norms use moving statistics
frozen = torch.nn.Sequential(model.conv_stem, model.bn1, model.blocks[:3])
norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
for module in (frozen, model.conv_head, *norms):
    module.requires_grad_(False)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)
images = torch.randn(BATCH_SIZE, 3, 224, 224).to(memory_format=torch.channels_last)
labels, cached = torch.randint(CLASS_COUNT, (BATCH_SIZE,)), frozen(images)


def run_step(is_cached: bool) -> None:
    logits = model.forward_head(model.blocks[3:](cached if is_cached else frozen(images)))
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(logits, labels).backward()
    optimizer.step()


def measure_rate(is_cached: bool) -> float:
    run_step(is_cached)
    start, count = time.perf_counter(), 0
    while (now := time.perf_counter()) < start + SECONDS:
        run_step(is_cached)
        count += 1
    return count * BATCH_SIZE / (now - start)


print(json.dumps({"from_images": measure_rate(False), "from_features": measure_rate(True)}))
