"""Run by torchrun on two CPU processes. Each rank writes what it saw into the given folder."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradviz

STEPS, POISONED = 9, 8


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        # One output, so that a rank's shard of the head is empty.
        self.body, self.head = nn.Sequential(nn.Linear(6, 9), nn.Tanh()), nn.Linear(9, 1)

    def forward(self, x):
        return self.head(self.body(x) + x.square().sum(1, keepdim=True).log()).square().mean()


def build():
    torch.manual_seed(0)
    return Net(), torch.randn(STEPS, 2, 8, 6)  # step, micro-batch, example, feature


def train(model, optimizer, batches):
    for step in batches:
        optimizer.zero_grad()
        for x in step:
            model(x).backward()
        yield
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


def wrapped(kind):
    model, batches = build()
    batches[POISONED, 1, 5] = 0  # in rank 1's half
    batches = batches.chunk(2, dim=2)[dist.get_rank()]
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh("cpu", (2,))
        fully_shard(model.body, mesh=mesh)
        fully_shard(model, mesh=mesh)
    return model, torch.optim.Adam(model.parameters(), 0.01), batches


def weights(model):
    return [getattr(p, "to_local", p.detach)().tolist() for p in model.parameters()]


def observe(kind, folder):
    model, optimizer, batches = wrapped(kind)
    list(train(model, optimizer, batches[:POISONED]))
    unwatched = weights(model)

    model, optimizer, batches = wrapped(kind)
    path, halted = folder / f"{kind}.json", None
    try:
        with gradviz.watch(model, optimizer, halt=True, replay=True, path=path) as w:
            for _ in train(model, optimizer, batches):
                if dist.get_rank() == 0:
                    str(w)  # which would hang if reading spoke to the other rank
    except gradviz.GradientError as error:
        halted = error.result.findings[0]
    same = weights(model) == unwatched

    model, _, batches = wrapped(kind)
    with gradviz.record(model) as recording:
        model(batches[0, 0]).backward()
    return {
        "halted": [halted.step, halted.op],
        "same": same,
        "recorded": recording.trace.parameters["grad_norm"].to_dict(),
        "kinds": [finding.kind for finding in recording.trace.findings],
    }


if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder = Path(sys.argv[1])
    seen = {kind: observe(kind, folder) for kind in ("ddp", "fsdp")}
    (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()
