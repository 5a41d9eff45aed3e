"""Networks of the kinds that people deploy, for which no maker publishes an ONNX file on PyPI or the Hub.

Speed does not depend on what a network has learnt, so their weights are seeded. Needs the `export` dependency group.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

import torch
import transformers
from torch import nn
from torch.nn import functional

Tensor: TypeAlias = Any


def _layer(
    inputs: int, outputs: int, size: int = 3, stride: int = 1, activation: Any = nn.SiLU, groups: int = 1
) -> Any:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


def _perceptron(*widths: int) -> Any:
    layers = [layer for inputs, outputs in pairwise(widths) for layer in (nn.Linear(inputs, outputs), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _doubled(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Gated(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x)


def _squeeze_and_excite(width: int, squeezed: int, activation: Any, gate: Any) -> Any:
    squeeze, excite = nn.Conv2d(width, squeezed, 1), nn.Conv2d(squeezed, width, 1)
    return Gated(nn.AdaptiveAvgPool2d(1), squeeze, activation(), excite, gate())


def _inverted(inputs: int, wide: int, outputs: int, size: int, stride: int, activation: Any, *gate: Any) -> Any:
    """Expand, depthwise, project."""
    expand = [_layer(inputs, wide, 1, 1, activation)] if wide != inputs else []
    depthwise, project = _layer(wide, wide, size, stride, activation, wide), _layer(wide, outputs, 1, 1, nn.Identity)
    return (Residual if (inputs, stride) == (outputs, 1) else nn.Sequential)(*expand, depthwise, *gate, project)


def _staged(stages: list[tuple[int, int, int, int, int]], activation: Any, *, gated: bool) -> Any:
    """Each stage has an expansion, a width, a number of blocks, a first stride and a filter size."""
    blocks, width = [_layer(3, 32, 3, 2, activation)], 32
    for expansion, outputs, count, stride, size in stages:
        for index in range(count):
            gate = [_squeeze_and_excite(expansion * width, width // 4, activation, nn.Sigmoid)] if gated else []
            blocks.append(_inverted(width, expansion * width, outputs, size, 1 if index else stride, activation, *gate))
            width = outputs
    head = _layer(width, 1280, 1, 1, activation), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)
    return nn.Sequential(*blocks, *head)


def mobilenet_v2() -> Any:
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    return _staged([(*stage, 3) for stage in stages], nn.ReLU6, gated=False)


def efficientnet_b0() -> Any:
    early = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3)]
    return _staged([*early, (6, 112, 3, 1, 5), (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)], nn.SiLU, gated=True)


def mobilenet_v3_large() -> Any:
    wides = [16, 64, 72, 72, 120, 120, 240, 200, 184, 184, 480, 672, 672, 960, 960]
    widths = [16, 16, 24, 24, 40, 40, 40, 80, 80, 80, 80, 112, 112, 160, 160, 160]
    blocks = [_layer(3, 16, 3, 2, nn.Hardswish)]
    for index, (wide, (inputs, outputs)) in enumerate(zip(wides, pairwise(widths), strict=True)):
        size, stride = 5 if outputs in (40, 160) else 3, 2 if index in (1, 3, 6, 12) else 1
        squeezed = -(-wide // 32) * 8
        gate = [_squeeze_and_excite(wide, squeezed, nn.ReLU, nn.Hardsigmoid)] if outputs in (40, 112, 160) else []
        blocks.append(_inverted(inputs, wide, outputs, size, stride, nn.ReLU if index < 6 else nn.Hardswish, *gate))
    pooled = _layer(160, 960, 1, 1, nn.Hardswish), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*blocks, *pooled, nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000))


class CrossStage(nn.Module):
    """Half of the channels go through bottlenecks, and every intermediate result is joined at the end."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, block: Any = nn.Sequential) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = _layer(inputs, outputs, 1), _layer((2 + depth) * half, outputs, 1)
        self.blocks = nn.ModuleList(block(_layer(half, half), _layer(half, half)) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).split(self.first[0].out_channels // 2, 1))
        for block in self.blocks:
            parts.append(block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """A one-stage detector of the size and shape of the smallest YOLOs: 80 classes at three scales."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _layer(3, 16, stride=2)
        self.stages = nn.ModuleList(
            nn.Sequential(_layer(width // 2, width, stride=2), CrossStage(width, width, depth, Residual))
            for width, depth in [(32, 1), (64, 2), (128, 2), (256, 1)]
        )
        self.before_pools, self.after_pools = _layer(256, 128, 1), _layer(512, 256, 1)
        self.neck = nn.ModuleList(CrossStage(*widths) for widths in [(384, 128), (192, 64), (192, 128), (384, 256)])
        self.down = nn.ModuleList(_layer(width, width, stride=2) for width in (64, 128))
        self.box_heads, self.class_heads = (
            nn.ModuleList(
                nn.Sequential(_layer(width, head), _layer(head, head), nn.Conv2d(head, head, 1))
                for width in (64, 128, 256)
            )
            for head in (64, 80)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.stages[1](self.stages[0](self.stem(x)))
        middle = self.stages[2](fine)
        pools = [self.before_pools(self.stages[3](middle))]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        coarse = self.after_pools(torch.cat(pools, 1))
        middle = self.neck[0](torch.cat([_doubled(coarse), middle], 1))
        fine = self.neck[1](torch.cat([_doubled(middle), fine], 1))
        middle = self.neck[2](torch.cat([self.down[0](fine), middle], 1))
        coarse = self.neck[3](torch.cat([self.down[1](middle), coarse], 1))
        sides, classes = (
            torch.cat([head(scale).flatten(2) for head, scale in zip(heads, (fine, middle, coarse), strict=True)], 2)
            for heads in (self.box_heads, self.class_heads)
        )
        # Each side of a box is the mean of a distribution over 16 distances.
        shares = sides.reshape(sides.shape[0], 4, 16, -1).transpose(1, 2).softmax(1)
        return functional.conv2d(shares, torch.arange(16.0).reshape(1, 16, 1, 1)).flatten(1, 2), classes.sigmoid()


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128, 256)) -> None:
        super().__init__()

        def twice(inputs: int, outputs: int) -> Any:
            layer = partial(_layer, activation=nn.ReLU)
            return nn.Sequential(layer(inputs, outputs), layer(outputs, outputs))

        self.encoder = nn.ModuleList(twice(*pair) for pair in pairwise((3, *widths)))
        self.up = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in pairwise(reversed(widths)))
        self.decoder = nn.ModuleList(twice(*pair) for pair in pairwise(reversed(widths)))
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.encoder[:-1]:
            skips.append(block(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.encoder[-1](x)
        for up, block in zip(self.up, self.decoder, strict=True):
            x = block(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x).softmax(1)


class Upscaler(nn.Module):
    """Four times the resolution by plain convolutions and a pixel shuffle, as in the compact Real-ESRGAN."""

    def __init__(self) -> None:
        super().__init__()
        layers = [nn.Conv2d(*pair, 3, padding=1) for pair in pairwise([3, *[64] * 17, 48])]
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight, 0.25)
        self.body = nn.Sequential(*(each for layer in layers[:-1] for each in (layer, nn.PReLU(64))), layers[-1])
        for activation in self.body[1::2]:
            nn.init.uniform_(activation.weight, 0.1, 0.4)

    def forward(self, x: Tensor) -> Tensor:
        return functional.pixel_shuffle(self.body(x), 4) + functional.interpolate(x, scale_factor=4)


def style_transfer() -> Any:
    """The network of Johnson and others, with reflected borders and instance normalization."""

    def layer(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> Any:
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, padding_mode="reflect")
        return nn.Sequential(convolution, nn.InstanceNorm2d(outputs, affine=True), nn.ReLU())

    return nn.Sequential(
        *(layer(3, 32, 9), layer(32, 64, stride=2), layer(64, 128, stride=2)),
        *(Residual(layer(128, 128), layer(128, 128)[:-1]) for _ in range(5)),
        *(nn.Upsample(scale_factor=2), layer(128, 64), nn.Upsample(scale_factor=2), layer(64, 32), layer(32, 3, 9)[0]),
    )


class Attention(nn.Module):
    def __init__(self, width: int, context: int, heads: int = 8) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(size, width, bias=False) for size in (width, context, context))
        self.out, self.head_shape = nn.Linear(width, width), (heads, width // heads)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        parts = self.query(x), self.key(context), self.value(context)
        heads = (part.reshape(x.shape[0], -1, *self.head_shape).transpose(1, 2) for part in parts)
        return self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class DiffusionBlock(nn.Module):
    """One of the blocks that Stable Diffusion 1.5 repeats: two convolutions, then a transformer over the pixels."""

    def __init__(self, width: int = 320) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1)) for _ in range(2)
        )
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(1280, width))
        self.enter = nn.Sequential(nn.GroupNorm(32, width), nn.Conv2d(width, width, 1))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.among_pixels, self.to_prompt = Attention(width, width), Attention(width, 768)
        self.widen, self.narrow = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)
        self.leave = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor, time: Tensor, prompt: Tensor) -> Tensor:
        x = x + self.second(self.first(x) + self.time(time)[:, :, None, None])
        tokens = self.enter(x).flatten(2).transpose(1, 2)
        normalized = self.norms[0](tokens)
        tokens = tokens + self.among_pixels(normalized, normalized)
        tokens = tokens + self.to_prompt(self.norms[1](tokens), prompt)
        value, gate = self.widen(self.norms[2](tokens)).split(self.narrow.in_features, -1)
        tokens = tokens + self.narrow(value * functional.gelu(gate))
        return x + self.leave(tokens.transpose(1, 2).reshape(x.shape))


class Tagger(nn.Module):
    """Two recurrent layers, and a label for each step."""

    def __init__(self, cell: Any, *, bidirectional: bool) -> None:
        super().__init__()
        self.layers = cell(128, 256, 2, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(512 if bidirectional else 256, 32)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(x)[0])


class Ranker(nn.Module):
    """Scores candidates from 13 numbers and 26 categories each, as in the Criteo data."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(1000, 16) for _ in range(26))

    def embed(self, categories: Tensor) -> list[Tensor]:
        return [table(categories[:, column]) for column, table in enumerate(self.tables)]


class DotRanker(Ranker):
    """DLRM: the features meet in dot products, two by two."""

    def __init__(self) -> None:
        super().__init__()
        self.bottom, self.top = _perceptron(13, 128, 64, 16), _perceptron(16 + 27 * 26 // 2, 256, 128, 1)
        rows, columns = torch.tril_indices(27, 27, -1)
        self.pairs = 27 * rows + columns

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        dense = self.bottom(numbers).relu()
        features = torch.stack([dense, *self.embed(categories)], 1)
        products = (features @ features.transpose(1, 2)).flatten(1)[:, self.pairs]
        return self.top(torch.cat([dense, products], 1)).sigmoid()


class CrossRanker(Ranker):
    """DCN-V2: low-rank cross layers beside a perceptron."""

    def __init__(self, width: int = 13 + 26 * 16) -> None:
        super().__init__()
        self.crosses = nn.ModuleList(nn.Sequential(nn.Linear(width, 32, False), nn.Linear(32, width)) for _ in range(3))
        self.deep, self.head = _perceptron(width, 256, 128, 64), nn.Linear(width + 64, 1)

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        x = first = torch.cat([numbers, *self.embed(categories)], 1)
        for cross in self.crosses:
            x = first * cross(x) + x
        return self.head(torch.cat([x, self.deep(first).relu()], 1)).sigmoid()


def segformer() -> Any:
    """SegFormer-B0, for 150 classes."""
    config = transformers.SegformerConfig(num_labels=150)
    return transformers.SegformerForSemanticSegmentation(config)


def swin_tiny() -> Any:
    return transformers.SwinForImageClassification(transformers.SwinConfig(num_labels=1000))


NETWORKS: dict[str, Callable[[], Any]] = {
    "yolo": Detector,
    "unet": UNet,
    "segformer": segformer,
    "upscaler": Upscaler,
    "style-transfer": style_transfer,
    "diffusion-block": DiffusionBlock,
    "mobilenet-v2": mobilenet_v2,
    "mobilenet-v3": mobilenet_v3_large,
    "efficientnet": efficientnet_b0,
    "swin": swin_tiny,
    "lstm": partial(Tagger, nn.LSTM, bidirectional=True),
    "gru": partial(Tagger, nn.GRU, bidirectional=False),
    "mlp": partial(_perceptron, 64, 256, 128, 10),
    "dlrm": DotRanker,
    "dcn": CrossRanker,
}
