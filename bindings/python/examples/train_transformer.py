#!/usr/bin/env python3
"""Trains a small transformer with DDP and with FSDP2, on ranks that may all share one GPU.

    torchrun --nproc-per-node 4 train_transformer.py [--backend gloo] [--device cpu]

Rank 0 first trains alone on the whole batches, and the ranks' losses must match its own.
"""

import argparse
import os
import statistics
import time

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import ferrolane.torch  # noqa: F401

VOCABULARY, HEADS, SEQUENCES_PER_RANK = 256, 4, 4
# The ranks add their gradients in another order than one process does.
TOLERANCE = 1e-3


class Transformer(nn.Module):
    def __init__(self, layers: int, width: int, length: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(length, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, HEADS, 4 * width, 0, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY)

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each token from those before it."""
        given, following = text[:, :-1], text[:, 1:]
        mask = nn.Transformer.generate_square_subsequent_mask(given.shape[1], text.device)
        state = self.tokens(given) + self.places.weight
        for layer in self.layers:
            state = layer(state, mask, is_causal=True)
        scores = self.head(self.norm(state))
        return functional.cross_entropy(scores.flatten(0, 1), following.flatten())


def make_batches(options: argparse.Namespace, sequences: int) -> Tensor:
    """Each sequence counts upwards from anywhere, in steps of 1 to 3."""
    generator, shape = torch.Generator().manual_seed(1), (options.steps, sequences, 1)
    first = torch.randint(VOCABULARY, shape, generator=generator)
    stride = torch.randint(1, 4, shape, generator=generator)
    return ((first + stride * torch.arange(options.length + 1)) % VOCABULARY).to(options.device)


def make_model(options: argparse.Namespace, mode: str) -> nn.Module:
    torch.manual_seed(0)
    model = Transformer(options.layers, options.width, options.length).to(options.device)
    if mode == "ddp":
        return DistributedDataParallel(model)
    if mode == "fsdp":
        mesh = init_device_mesh(options.device, (distributed.get_world_size(),))
        for part in [*model.layers, model]:
            fully_shard(part, mesh=mesh)
    return model


def train(model: nn.Module, batches: Tensor) -> tuple[Tensor, float]:
    """Each step's loss, and the median of the steps' seconds."""
    optimizer, losses, times = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), [], []
    for batch in batches:
        started = time.perf_counter()
        loss = model(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(time.perf_counter() - started)
    return torch.tensor(losses), statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="ferrolane")
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=usual)
    parser.add_argument("--modes", nargs="+", choices=["ddp", "fsdp"], default=["ddp", "fsdp"])
    for name, default in {"steps": 20, "layers": 4, "width": 512, "length": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    distributed.init_process_group(options.backend)
    rank, size = distributed.get_rank(), distributed.get_world_size()
    batches = make_batches(options, size * SEQUENCES_PER_RANK)
    expected = train(make_model(options, "alone"), batches)[0] if rank == 0 else None
    for mode in options.modes:
        losses, seconds = train(make_model(options, mode), batches.chunk(size, dim=1)[rank])
        losses = losses.to(options.device)
        distributed.all_reduce(losses)
        if expected is not None:
            losses = losses.cpu() / size
            torch.testing.assert_close(losses, expected, rtol=TOLERANCE, atol=0)
            print(
                f"{mode} on {size} ranks, {options.backend}, {options.device}: "
                f"{seconds * 1e3:.1f} ms a step; the loss goes from {losses[0]:.3f} to "
                f"{losses[-1]:.3f}, within {(losses - expected).abs().max():.0e} of one process's"
            )
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
