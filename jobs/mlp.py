"""A multilayer perceptron and its gradients, the same on NumPy and CuPy and at every ZeRO stage."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mpicoll import train


def parameters(widths: Sequence[int], seed: int) -> dict[str, train.Lazy]:
    def weight(layer: int, shape: tuple[int, int]) -> Any:
        values = np.random.default_rng([seed, 1, layer]).standard_normal(shape, np.float32)
        values *= np.float32((2 if layer < len(widths) - 2 else 1) / shape[0]) ** 0.5
        return values

    made = {}
    for layer, shape in enumerate(itertools.pairwise(widths)):
        made[f"layer{layer}.weight"] = train.Lazy(shape, partial(weight, layer, shape))
        made[f"layer{layer}.bias"] = train.Lazy(shape[1:], partial(np.zeros, shape[1], np.float32))
    return made


class Mlp:
    def __init__(self, trainer: train.Trainer, layers: int) -> None:
        self.trainer, self.xp = trainer, trainer.xp
        self.names = [(f"layer{layer}.weight", f"layer{layer}.bias") for layer in range(layers)]

    def forward(self, features: Any) -> list[Any]:
        """Each layer's input, and then the logits."""
        activations = [self.xp.asarray(features)]
        for names in self.names:
            with self.trainer.use(*names) as (weight, bias):
                output = activations[-1] @ weight.astype("float32", copy=False)
                output += bias.astype("float32", copy=False)
            activations.append(output if names is self.names[-1] else self.xp.maximum(output, 0, out=output))
        return activations

    def learn(self, features: Any, labels: Any, last: bool) -> float:
        """One forward and backward pass. Returns the samples' summed cross-entropy."""
        xp, (*inputs, logits) = self.xp, self.forward(features)
        logits -= logits.max(axis=1, keepdims=True)
        logits -= xp.log(xp.exp(logits).sum(axis=1, keepdims=True))
        correct = xp.asarray(labels)[:, None] == xp.arange(logits.shape[1])
        loss, delta = -(logits * correct).sum(), (xp.exp(logits) - correct) * self.trainer.loss_scale
        with self.trainer.backward(len(labels), last=last) as gradients:
            for layer, (weight_name, bias_name) in reversed(list(enumerate(self.names))):
                xp.matmul(inputs[layer].T, delta, out=gradients[weight_name])
                gradients[bias_name] = delta.sum(axis=0)
                gradients.ready(weight_name, bias_name)
                if layer:
                    with self.trainer.use(weight_name) as (weight,):
                        delta = delta @ weight.astype("float32", copy=False).T
                    delta *= inputs[layer] > 0
        return float(loss)

    def count_correct(self, features: Any, labels: Any) -> int:
        return int((self.forward(features)[-1].argmax(axis=1) == self.xp.asarray(labels)).sum())
