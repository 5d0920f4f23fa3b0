"""Times a step of PyTorch's fused Adam under autocast, without and with GradScaler.

usage: python -m peers.pytorch_step_time

Prints one line of JSON for each of four models of `keras_models`. It needs torch and torchvision, and no TensorFlow.
"""

import json
from collections.abc import Callable

import torch
import torchvision
from torch import nn

from peers import timing

ModelAndInput = tuple[nn.Module, torch.Tensor]


def build_small() -> ModelAndInput:
    hidden = [nn.Linear(64, 256), nn.ReLU(), nn.BatchNorm1d(256), nn.Linear(256, 128), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(128, 10)), torch.randn(128, 64)


def build_wide() -> ModelAndInput:
    hidden = [layer for _ in range(8) for layer in (nn.Linear(4096, 4096), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(4096, 10)), torch.randn(256, 4096)


def build_transformer() -> ModelAndInput:
    blocks = [nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True) for _ in range(8)]
    model = nn.Sequential(nn.Embedding(32000, 768), *blocks, nn.Linear(768, 32000), nn.Flatten(0, 1))
    return model, torch.randint(32000, [16, 256])


def build_resnet50() -> ModelAndInput:
    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    return model, torch.randn(128, 3, 224, 224).to(memory_format=torch.channels_last)


def build_runner(build: Callable[[], ModelAndInput], is_scaled: bool) -> timing.RunSteps:
    model, x = (part.cuda() for part in build())
    with torch.no_grad():
        y = torch.randint(10, [len(model(x))]).cuda()
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    scaler = torch.amp.GradScaler(init_scale=128.0, enabled=is_scaled)

    def run_steps(step_count: int) -> None:
        for _ in range(step_count):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = nn.functional.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        torch.cuda.synchronize()

    run_steps(5)
    return run_steps


def main() -> None:
    for build in (build_small, build_wide, build_transformer, build_resnet50):
        runners = {"bare": build_runner(build, is_scaled=False), "grad_scaler": build_runner(build, is_scaled=True)}
        result = {
            "model": build.__name__.removeprefix("build_"),
            "gpu": torch.cuda.get_device_name(),
            "software": f"PyTorch {torch.__version__}",
            "step_seconds": timing.measure_interleaved(runners),
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
