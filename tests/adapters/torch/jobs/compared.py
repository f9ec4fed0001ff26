"""A small transformer, trained in many ways that should or should not agree.

`train` takes words, each of which changes one thing.
"""

import math
import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

VOCABULARY, WIDTH, HEAD, LENGTH, BATCH, PAD = 50, 32, 8, 12, 8, 0
WAYS = set()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        rows, length, _ = x.shape
        q, k, v = (
            f(x).view(rows, length, -1, HEAD).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        if "spelled_out" in WAYS:
            future = torch.ones(length, length).triu(1).bool()
            scores = (q @ k.transpose(-1, -2) / math.sqrt(HEAD)).masked_fill(future, -1e9)
            mixed = scores.softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        if "no_transpose" in WAYS:
            return self.out(mixed.reshape(rows, length, -1))  # line: no_transpose
        return self.out(mixed.transpose(1, 2).reshape(rows, length, -1))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * (2 if "wrong_backward" in WAYS else 1)


class Unordered(torch.autograd.Function):
    """Sums in an order that differs from run to run, as a kernel's atomic adds do."""

    @staticmethod
    def forward(context, x):
        shares = [0.1, 0.2, 0.3, 0.4]
        return sum(x * share for share in (shares[::-1] if "again" in WAYS else shares))

    @staticmethod
    def backward(context, gradient):
        return gradient


class Feed(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.last = last
        self.gate, self.up = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        gate, up = self.gate(x), self.up(x)
        gate = gate * torch.sigmoid(gate) if "spelled_out" in WAYS else F.silu(gate)
        if "relu" in WAYS:
            up = up.relu()
        elif self.last and "tanh" in WAYS:
            up = F.gelu(up, approximate="tanh")  # line: tanh
        elif self.last and "tanh_by_hand" in WAYS:
            inner = 0.7978845608 * (up + 0.044715 * up**3)
            up = 0.5 * up * (1 + torch.tanh(inner))  # line: by_hand
        elif self.last and "flipped" in WAYS:
            up = -F.gelu(-up)  # line: flipped
        else:
            up = F.gelu(up)  # line: gelu
        if self.last and "custom" in WAYS:
            up = Doubled.apply(up)  # line: custom
        if self.last and "unordered" in WAYS:
            up = Unordered.apply(up)  # line: unordered
        if "dropout" in WAYS:
            up = F.dropout(up, 0.1)  # line: dropout
        return self.down(gate * up)


class Block(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.norm2 = nn.LayerNorm(WIDTH, eps=1e-6 if last and "epsilon" in WAYS else 1e-5)
        self.feed_name = "mlp" if "renamed" in WAYS else "feed"
        self.add_module(self.feed_name, Feed(last))

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + getattr(self, self.feed_name)(self.norm2(x))  # line: norm2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList([Block(False), Block(True)])
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1]))
        for block in self.blocks:
            if WAYS & {"checkpoint", "reentrant"}:
                x = checkpoint(block, x, use_reentrant="reentrant" in WAYS)
            else:
                x = block(x)
        return self.head(x)


def spread(model):
    if "ddp" in WAYS:
        return nn.parallel.DistributedDataParallel(model)
    if "fsdp1" in WAYS:
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, use_orig_params=True, device_id=torch.device("cpu"))
    if WAYS & {"fsdp2", "tensor_parallel"}:
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    if "fsdp2" in WAYS:
        from torch.distributed.fsdp import fully_shard

        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh)
    if "tensor_parallel" in WAYS:
        from torch.distributed.tensor import parallel

        plan = {f"attention.{name}": parallel.ColwiseParallel() for name in "qkv"}
        plan |= {f"feed.{name}": parallel.ColwiseParallel() for name in ("gate", "up")}
        plan |= {name: parallel.RowwiseParallel() for name in ("attention.out", "feed.down")}
        for block in model.blocks:
            parallel.parallelize_module(block, mesh, plan)
    return torch.compile(model, backend="aot_eager") if "compiled" in WAYS else model


def batches(rank, ranks, first):
    generator = torch.Generator().manual_seed(1)
    text = torch.randint(1, VOCABULARY, (16 * BATCH, LENGTH + 1), generator=generator)
    if "padded" in WAYS:
        lengths = torch.randint(3, LENGTH + 2, (len(text), 1), generator=generator)
        text = text.masked_fill(torch.arange(LENGTH + 1) >= lengths, PAD)
    generator.manual_seed(3 if "another_shuffle" in WAYS else 2)
    order = torch.randperm(len(text), generator=generator)[first * BATCH :][rank::ranks].tolist()
    data = TensorDataset(text[:, :-1], text[:, 1:])
    return DataLoader(data, BATCH // ranks, sampler=order, generator=generator)


def loss_of(logits, targets, counted, parts):
    logits, targets = logits.flatten(0, 1), targets.flatten()
    if "by_count" in WAYS:
        return F.cross_entropy(logits, targets, ignore_index=PAD, reduction="sum") / counted
    loss = F.cross_entropy(logits, targets, ignore_index=PAD)  # line: loss
    return loss if parts == 1 or "undivided" in WAYS else loss / parts


def train(*ways):
    WAYS.update(ways)
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(int(os.environ.get("SEED", 0)) + ("another_seed" in WAYS))
    model = spread(Model().to(torch.bfloat16 if "bfloat16" in WAYS else torch.float32))
    trained = [
        w for name, w in model.named_parameters() if "frozen" not in WAYS or "head" not in name
    ]
    if "sgd" in WAYS:
        optimizer = torch.optim.SGD(trained, 0.1, momentum=0.9)
    else:
        betas = (0.9, 0.95 if "beta" in WAYS else 0.999)
        optimizer = torch.optim.AdamW(trained, 1e-2, betas, foreach=False)
    saved = next((way.removeprefix("at=") for way in ways if way.startswith("at=")), "")
    first = 3 * ("resumes" in WAYS)
    if first:
        state = torch.load(saved)
        model.load_state_dict(state["model"])
        if "no_state" not in WAYS:
            optimizer.load_state_dict(state["optimizer"])
    torch.manual_seed(5 + ("another_noise" in WAYS))
    parts, scale = 2 if "accumulates" in WAYS else 1, 1024 if "scaled" in WAYS else 1
    split = (0, 1) if "tensor_parallel" in WAYS else (rank, ranks)
    for step, (ids, targets) in enumerate(batches(*split, first), first):
        if step == 3 and "saves" in WAYS:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, saved)
        if "labels_rolled" in WAYS:
            targets = targets.clone().roll(1, 0)
        optimizer.zero_grad()
        counted = float((targets != PAD).sum())
        for some, wanted in zip(ids.chunk(parts), targets.chunk(parts), strict=True):
            with torch.autocast("cpu", torch.bfloat16) if "autocast" in WAYS else nullcontext():
                loss = loss_of(model(some), wanted, counted, parts)
            (loss * scale if scale > 1 else loss).backward()  # line: backward
        for weight in trained if WAYS & {"summed", "averaged", "scaled"} else ():
            if ranks > 1:
                dist.all_reduce(weight.grad)  # line: all_reduce
            weight.grad /= scale * (ranks if "averaged" in WAYS else 1)
        if "clips" in WAYS:
            nn.utils.clip_grad_norm_(trained, 0.1)
        optimizer.step()  # line: step
        if "clamps" in WAYS and step == 1:
            model.head.weight.data.clamp_(-0.1, 0.1)
    raise AssertionError("The trace did not end the job.")
