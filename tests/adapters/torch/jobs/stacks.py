"""One model on each real parallel set-up: `train(SET_UP, FAULT)`.

Every step has two micro-batches. A fault is born in the second block, on the last rank that runs
it, in step 3 and micro-batch 1.
"""

import os
import sys
from collections import Counter
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parts import digest, rank
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

WIDTH, ROWS, LENGTH, STEPS, BAD_STEP = 6, 4, 4, 14, 3
FAULTS = {"forward": 2, "backward": 3}
MISTAKES = Counter()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 10), nn.Linear(10, WIDTH)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x, gates):
        hidden = self.up(self.norm(x)).sigmoid()
        hidden = hidden / gates[..., :1]  # line: forward
        hidden = (hidden * gates[..., 1:]).sqrt()  # line: backward
        return x + self.down(self.dropout(hidden))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, 3)
        self.call = lambda block, *args: block(*args)
        self.before = self.after = lambda x: x

    def forward(self, x, gates):
        x = self.before(self.stem(x))
        for block, own in zip(self.blocks, gates.chunk(2, -1), strict=True):
            x = self.call(block, x, own)
        return self.head(self.after(x))


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def steps(fault, *, seed=None, guilty=None, lasting=False):
    """Yield each step's two micro-batches."""
    seed = 0 if MISTAKES["same_data"] else rank() if seed is None else seed
    draws = torch.Generator().manual_seed(seed)
    guilty = rank() == dist.get_world_size() - 1 if guilty is None else guilty
    for step in range(STEPS):
        x = torch.randn(2, ROWS, LENGTH, WIDTH, generator=draws)
        labels = torch.randint(3, (2, ROWS, LENGTH), generator=draws)
        gates = torch.ones(2, ROWS, 1, 4)
        if fault and guilty and (step == BAD_STEP or (lasting and step > BAD_STEP)):
            gates[1, 0, 0, FAULTS[fault]] = 0
        yield list(zip(x, gates, labels, strict=True))


def loop(model, data, no_sync=nullcontext, within=nullcontext):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
    for micro_batches in data:
        for place, (x, gates, labels) in enumerate(micro_batches):
            with nullcontext() if place else no_sync(), within():
                (loss_of(model(x, gates), labels) / 2).backward()
        optimizer.step()
        if not MISTAKES["never_cleared"]:
            optimizer.zero_grad()
    digest(model)


def mesh_of(**sizes):
    return dist.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def fully_sharded(model, mesh=None, **options):
    from torch.distributed.fsdp import fully_shard

    mesh = mesh or mesh_of(shard=dist.get_world_size())
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh, **options)
    return model


def split(model, mesh, *, sequence=False):
    from torch.distributed.tensor import DTensor, Replicate, Shard, parallel

    layout = Shard(1) if sequence else Replicate()
    plan = {
        "up": parallel.ColwiseParallel(input_layouts=layout),
        "down": parallel.RowwiseParallel(output_layouts=layout),
    }
    if sequence:
        plan["norm"] = parallel.SequenceParallel()
        whole = partial(DTensor.from_local, device_mesh=mesh, placements=[Replicate()])
        model.before = lambda x: whole(x).redistribute(placements=[layout]).to_local()
        model.after = lambda x: DTensor.from_local(x, mesh, [layout]).full_tensor()
    for block in model.blocks:
        parallel.parallelize_module(block, mesh, plan)
    return model


def ddp(fault):
    model = DDP(Model())
    loop(model, steps(fault), model.no_sync)


def fsdp1(fault, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy = ModuleWrapPolicy([Block])
    model = FSDP(Model(), auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)
    loop(model, steps(fault))


def fsdp1_original_weights(fault):
    fsdp1(fault, use_orig_params=True)


def fsdp2(fault):
    loop(fully_sharded(Model()), steps(fault))


def fsdp2_mixed(fault):
    from contextlib import contextmanager

    from torch.distributed.fsdp import MixedPrecisionPolicy

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = fully_sharded(Model(), mp_policy=policy)

    @contextmanager
    def no_sync():
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    loop(model, steps(fault), no_sync)


def hsdp(fault):
    loop(fully_sharded(Model(), mesh_of(replicate=2, shard=2)), steps(fault))


def tensor_parallel(fault, sequence=False):
    loop(split(Model(), mesh_of(tp=2), sequence=sequence), steps(fault, seed=0))


def sequence_parallel(fault):
    tensor_parallel(fault, sequence=True)


def loss_parallel(fault):
    from torch.distributed.tensor import parallel

    model = split(Model(), mesh := mesh_of(tp=2))
    parallel.parallelize_module(model.head, mesh, parallel.ColwiseParallel(use_local_output=False))
    loop(model, steps(fault, seed=0), within=parallel.loss_parallel)


def fsdp2_tensor_parallel(fault):
    mesh = mesh_of(dp=2, tp=2)
    model = fully_sharded(split(Model(), mesh["tp"]), mesh["dp"])
    loop(model, steps(fault, seed=mesh["dp"].get_local_rank()))


def checkpointed(fault, reentrant=False):
    model = Model()
    model.call = partial(checkpoint, use_reentrant=reentrant)
    loop(fully_sharded(model), steps(fault))


def checkpointed_reentrant(fault):
    checkpointed(fault, reentrant=True)


def all_gather(fault):
    from torch.distributed.nn.functional import all_gather

    model = Model()
    model.after = lambda x: x + torch.stack(all_gather(x)).mean(0)
    loop(DDP(model), steps(fault))


def all_to_all(fault):
    from torch.distributed.nn.functional import all_to_all_single

    model = Model()
    model.after = lambda x: x + all_to_all_single(torch.empty_like(x), x)
    loop(DDP(model), steps(fault))


def inductor(fault):
    model = Model()
    for block in model.blocks:
        block.dropout.p = 0.0  # Compiled code draws other random numbers than a replay can.
    loop(DDP(torch.compile(model)), steps(fault))


def inductor_fsdp2(fault):
    model = Model()
    for block in model.blocks:
        block.dropout.p = 0.0
        block.compile()
    loop(fully_sharded(model), steps(fault))


def zero(stage, fault, lasting=True):
    """DeepSpeed drops a bad step by itself, so only a fault that lasts is a finding."""
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would need a compiler.
    model = Model()
    sizes = {"reduce_bucket_size": 200, "stage3_param_persistence_threshold": 8}
    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": stage, "allgather_bucket_size": 1000, **sizes},
    }
    groups = [{"params": [p for p in model.parameters() if p.dim() == n]} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, 0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for micro_batches in steps(fault, lasting=lasting):
        for x, gates, labels in micro_batches:
            engine.backward(loss_of(engine(x, gates), labels))
            engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        digest(model)


zero1, zero2, zero3 = (partial(zero, stage) for stage in (1, 2, 3))
zero3_once = partial(zero, 3, lasting=False)


class Stage(nn.Module):
    """A part of the model, under the names that it has in the whole. It passes the gates on."""

    def __init__(self, whole, place):
        super().__init__()
        self.stem = whole.stem if place == 0 else None
        self.blocks = nn.ModuleDict({str(place): whole.blocks[place]} if place < 2 else {})
        self.head = whole.head if place == 2 else None

    def forward(self, x, gates):
        x = self.stem(x) if self.stem else x
        for place, block in self.blocks.items():
            x = block(x, gates.chunk(2, -1)[int(place)])
        return self.head(x) if self.head else (x, gates.clone())


def pipeline(schedule, fault):
    """Three ranks. The fault is in the middle one, so one gets it forward and one backward."""
    from torch.distributed import pipelining

    part = Stage(Model(), rank())
    stage = pipelining.PipelineStage(part, rank(), 3, torch.device("cpu"))
    count = 4 if schedule == "Schedule1F1B" else 2
    stages = [stage] if "Interleaved" in schedule else stage
    plan = getattr(pipelining, schedule)(stages, count, loss_fn=loss_of)
    optimizer = torch.optim.AdamW(part.parameters(), 0.01)
    for micro_batches in steps(fault, seed=0, guilty=True):
        x, gates, labels = map(torch.cat, zip(*micro_batches, strict=True))
        if count == 4:  # This schedule wants a micro-batch for each stage.
            x, gates, labels = (each.roll(-2, 0) for each in (x, gates, labels))
        plan.step(*(x, gates)[: 2 * (rank() == 0)], target=labels if rank() == 2 else None)
        optimizer.step()
        optimizer.zero_grad()
    digest(part)


gpipe = partial(pipeline, "ScheduleGPipe")
one_f_one_b = partial(pipeline, "Schedule1F1B")
zero_bubble = partial(pipeline, "ScheduleInterleavedZeroBubble")


def send_recv(fault):
    """The same pipeline by hand, with one buffer for all that a rank receives."""
    me, part = rank(), Stage(Model(), rank())
    optimizer = torch.optim.AdamW(part.parameters(), 0.01)
    buffer = torch.empty(ROWS, LENGTH, WIDTH)
    for micro_batches in steps(fault, seed=0, guilty=True):
        for x, gates, labels in micro_batches:
            if me:
                dist.recv(buffer, me - 1)
                x = buffer.clone().requires_grad_()
            if me == 2:
                loss_of(part(x, gates), labels).backward()
            else:
                dist.send((out := part(x, gates)[0]).detach(), me + 1)
                dist.recv(buffer, me + 1)
                out.backward(buffer)
            if me:
                dist.send(x.grad, me - 1)
        optimizer.step()
        optimizer.zero_grad()
    digest(part)


def flat(fault):
    return DataLoader([each for step in steps(fault) for each in step], batch_size=None)


def hugging_face(fault):
    os.environ |= {"RANK": str(rank()), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}  # The group exists already.
    model = Model()
    from transformers import Trainer, TrainingArguments

    class Own(Trainer):
        def get_train_dataloader(self):
            return flat(fault)

        def compute_loss(self, model, inputs, **_):
            return loss_of(model(*inputs[:2]), inputs[2])

    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    arguments = TrainingArguments(
        ".", num_train_epochs=1, gradient_accumulation_steps=2, ddp_backend="gloo", **quiet
    )
    Own(model, arguments, train_dataset=range(STEPS)).train()
    digest(model)


def lightning(fault, manual=False):
    import lightning as L

    class Module(Model, L.LightningModule):
        def training_step(self, batch, index):
            loss = loss_of(self(*batch[:2]), batch[2])
            self.log("loss", loss)
            if manual:
                self.manual_backward(loss)
                if index % 2:
                    self.optimizers().step()
                    self.optimizers().zero_grad()
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    torch.manual_seed(0)
    module = Module()
    module.automatic_optimization = not manual
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    ranks = {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}
    L.Trainer(
        max_epochs=1,
        accumulate_grad_batches=1 if manual else 2,
        use_distributed_sampler=False,
        **ranks,
        **quiet,
    ).fit(module, flat(fault))
    digest(module)


def lightning_manual(fault):
    lightning(fault, manual=True)


def train(set_up, fault=""):
    # Memory that nobody has written, such as a buffer's padding, then holds NaN every time.
    torch.use_deterministic_algorithms(True, warn_only=True)
    with torch.random.fork_rng():
        np.save(f"whole-{rank()}", Model().blocks[1].up.weight.detach().numpy())
    globals()[set_up](fault)


def mistaken(set_up, mistake):
    MISTAKES[mistake] = True
    train(set_up)


def optimizer_first():
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    fully_sharded(model)
    for x, gates, labels in (each for _ in range(3) for step in steps("") for each in step):
        loss_of(model(x, gates), labels).backward()
        optimizer.step()
        model.zero_grad()


def validates():
    """Row 5 of the last rank's validation set gives a NaN."""
    model = fully_sharded(Model())
    loop(model, steps(""))
    x, gates = torch.randn(8, LENGTH, WIDTH), torch.ones(8, 1, 4)
    gates[5] *= -1 if rank() else 1
    gates[5, :, ::2] = 1
    with torch.no_grad():
        for batch in DataLoader(torch.utils.data.TensorDataset(x, gates), 4):
            model.eval()(*batch)  # line: validation
    dist.barrier()
