"""A small GPT under FSDP2, tensor parallel, Inductor or the Hugging Face Trainer."""

import os
import queue
import tempfile
import threading
from collections.abc import Callable
from itertools import count

import torch
from torch import nn
from torch.nn import functional as F

import stepgate

WORDS, WIDTH, HEAD_WIDTH, CONTEXT, BATCH, BATCHES, BLOCKS = 256, 128, 32, 64, 8, 64, 2
BAD_STEP = 40
"""In the set-up `faulty`, this step's batch has a row whose weight is 0/0."""


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm_1, self.norm_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        normed = self.norm_1(hidden)
        heads = (
            layer(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.down(F.gelu(self.up(self.norm_2(hidden))))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCKS)))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden = self.blocks(self.words(tokens[:, :-1]) + self.places(torch.arange(CONTEXT)))
        logits = self.head(hidden).flatten(0, 1)
        losses = F.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="none").view_as(mask)
        return {"loss": ((losses * mask).sum(1) / mask.sum(1)).mean()}


def _spread(model: GPT, setup: str) -> None:
    from torch.distributed import device_mesh, fsdp
    from torch.distributed.tensor import parallel

    torch.distributed.init_process_group("gloo")
    mesh = device_mesh.init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
    if setup == "tp":
        plan = {name: parallel.ColwiseParallel() for name in ("query", "key", "value", "up")}
        plan |= {name: parallel.RowwiseParallel() for name in ("out", "down")}
        for block in model.blocks:
            parallel.parallelize_module(block, mesh, plan)
    else:
        for part in (*model.blocks, model):
            fsdp.fully_shard(part, mesh=mesh)


def _trainer_step(model: GPT, tokens: torch.Tensor) -> Callable[[], object]:
    """The Trainer owns its loop, so it runs on a thread, and waits there between steps."""
    import transformers

    go, done = queue.SimpleQueue(), queue.SimpleQueue()

    class Turns(transformers.TrainerCallback):
        def on_step_end(self, *args: object, **kwargs: object) -> None:
            done.put(None)
            go.get()

    def train() -> None:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        rows = [{"tokens": row, "mask": torch.ones(CONTEXT)} for row in tokens.flatten(0, 1)]
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder, per_device_train_batch_size=BATCH, max_steps=10**6, use_cpu=True, **quiet
            )
            go.get()
            transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Turns()]).train()

    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    threading.Thread(target=train, daemon=True).start()
    return lambda: (go.put(None), done.get())


def build(setup: str, variant: str, address: str) -> Callable[[], object]:
    if variant == "armed":
        stepgate.connect(address)
    torch.set_num_threads(1)
    torch.autograd.set_detect_anomaly(variant == "anomaly")
    torch.manual_seed(0)
    model, rank = GPT(), int(os.environ["RANK"])
    torch.manual_seed(0 if setup == "tp" else rank)
    tokens = torch.randint(WORDS, (BATCHES, BATCH, CONTEXT + 1))
    if setup == "trainer":
        return _trainer_step(model, tokens)
    if setup == "inductor":
        model.compile()
    else:
        _spread(model, setup)
    optimizer, steps = torch.optim.AdamW(model.parameters(), lr=1e-4), count()

    def step() -> None:
        number, mask = next(steps), torch.ones(BATCH, CONTEXT)
        if (setup, number, rank) == ("faulty", BAD_STEP, 1):
            mask[0] = 0
        optimizer.zero_grad()
        model(tokens[number % BATCHES], mask)["loss"].backward()
        optimizer.step()

    return step
