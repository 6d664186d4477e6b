"""The built-in jobs that use PyTorch. Weights and data are random, from a fixed seed."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import ParamSpec

import torch
from torch import nn

from gpuscope.bench._timing import Failure, Workload

_P = ParamSpec("_P")
Step = Callable[[], object]

# A made-up arm, as Denavit-Hartenberg parameters: each link's length, twist and offset.
ARM = [(0.05 * (n % 3), (-1) ** n * math.pi / 2, 0.3 * (1 - n % 2)) for n in range(7)]


def _job(build: Callable[_P, Step]) -> Callable[_P, AbstractContextManager[Workload]]:
    """`build` makes its tensors on the GPU, and returns a step."""

    @contextmanager
    def set_up(*args: _P.args, **kwargs: _P.kwargs) -> Iterator[Workload]:
        if not torch.cuda.is_available():
            raise Failure(f"PyTorch {torch.__version__} cannot use the GPU")
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.manual_seed(0)
        with torch.device("cuda"):
            steps = [build(*args, **kwargs)]

        def run() -> None:
            steps[0]()
            torch.cuda.synchronize()

        def peak_bytes() -> int:
            """Less what outlives the case: libraries keep their workspaces for the next one."""
            steps.clear()
            gc.collect()
            return int(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())

        yield Workload(run, peak_bytes)

    return set_up


def _training(optimizer: torch.optim.Optimizer, loss: Callable[[], torch.Tensor]) -> Step:
    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def hand_poses(angles: torch.Tensor, links: torch.Tensor) -> torch.Tensor:
    """The 4 × 4 pose of the arm's end, for each row of joint angles."""
    turns = torch.eye(4, dtype=angles.dtype, device=angles.device).repeat(*angles.shape, 1, 1)
    turns[..., 0, 0] = turns[..., 1, 1] = angles.cos()
    turns[..., 1, 0] = angles.sin()
    turns[..., 0, 1] = -turns[..., 1, 0]
    pose, *rest = (turns @ links).unbind(1)
    for joint in rest:
        pose = pose @ joint
    return pose


def link(length: float, twist: float, offset: float) -> list[list[float]]:
    cos, sin = math.cos(twist), math.sin(twist)
    return [[1, 0, 0, length], [0, cos, -sin, 0], [0, sin, cos, offset], [0, 0, 0, 1]]


@_job
def kinematics(precision: str, batch: int) -> Step:
    links = torch.tensor([link(*each) for each in ARM], dtype=getattr(torch, precision))
    angles = 2 * math.pi * torch.rand(batch, len(ARM), dtype=links.dtype)
    return lambda: hand_poses(angles, links)


@_job
def transformer() -> Step:
    batch, length, width, vocabulary = 8, 512, 768, 32768
    layer = nn.TransformerEncoderLayer(
        width, 12, 4 * width, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
    )
    words, head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
    layers = nn.TransformerEncoder(layer, 12, nn.LayerNorm(width), enable_nested_tensor=False)
    causal = nn.Transformer.generate_square_subsequent_mask(length)
    tokens, targets = torch.randint(vocabulary, (2, batch, length))
    half = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16

    def loss() -> torch.Tensor:
        with torch.autocast("cuda", half):
            logits = head(layers(words(tokens), causal, is_causal=True))
            return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    # With no learning, every step does the same work.
    weights = nn.ModuleList([words, layers, head]).parameters()
    return _training(torch.optim.AdamW(weights, lr=0.0), loss)


def _objects(height: int, width: int, count: int) -> dict[str, torch.Tensor]:
    corners = torch.rand(count, 2) * torch.tensor([width, height]) / 2
    boxes = torch.cat([corners, corners + 32 + torch.rand(count, 2) * height / 3], dim=1)
    masks = torch.zeros(count, height, width, dtype=torch.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.int().tolist(), strict=True):
        mask[top:bottom, left:right] = 1
    return {"boxes": boxes, "labels": torch.randint(1, 91, (count,)), "masks": masks}


@_job
def mask_rcnn(case: str) -> Step:
    from torchvision.models.detection import maskrcnn_resnet50_fpn

    height, width = 800, 1088
    # With no threshold, random weights find the full hundred objects in each image.
    model = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, box_score_thresh=0.0)
    images = list(torch.rand(2, 3, height, width))
    if case == "training":
        targets = [_objects(height, width, 8) for _ in images]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
        return _training(optimizer, lambda: sum(model(images, targets).values()))

    # Until the normalisations have seen data, activations blow up and no box is proposed.
    for part in model.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 1.0
    with torch.no_grad():
        model.backbone(model.transform(images)[0].tensors)
    model.eval()
    step: Step = torch.no_grad()(lambda: model(images))
    return step
