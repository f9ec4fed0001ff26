"""Jobs of several ranks."""

import time

import faulty
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parts import Apply, Net, batches, digest, rank, sgd, train
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()


def shared(model, how):
    """Return a model and what to do between backward and the update, for one way to average."""
    weights = list(model.parameters())

    def flat():
        average([joined := torch.cat([weight.grad.flatten() for weight in weights])])
        for weight, part in zip(weights, joined.split([w.numel() for w in weights]), strict=True):
            weight.grad.copy_(part.view_as(weight))

    if how == "hooks":
        for weight in weights:
            weight.register_post_accumulate_grad_hook(lambda w: average([w.grad]))
    elif how in ("ddp", "views"):
        model = DDP(model, gradient_as_bucket_view=how == "views")
    elif how == "fsdp":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        for part in (next(model.children()), model):
            fully_shard(part, mesh=mesh)
    by_hand = {"flat": flat, "each": lambda: average(weight.grad for weight in weights)}
    return model, by_hand.get(how, lambda: None)


def nan_on_rank_1(how):
    model, between = shared(faulty.unbiased(Apply(faulty.root)), how)
    train(model, faulty.blanked() if rank() == 1 else batches(), between=between)


def trains(how, fault=""):
    model, between = shared(Net(nn.Dropout(0.2)), how)
    optimizer = sgd(model, 0.05 * (1 + (fault == "rate") * rank()))
    train(model, batches(seed=0 if fault == "data" else None), optimizer, between=between)
    digest(model)


def head_outside_ddp():
    body, head = DDP(nn.Linear(6, 8)), nn.Linear(8, 3)
    train(nn.Sequential(body, head))


def one_graph(picks):
    """Every rank feeds the model the same input, and takes its loss from rows of its own."""
    model, (x, y) = DDP(Net()), batches(1, seed=0)[0]
    torch.manual_seed(rank())

    def loss_of(out, y):
        rows = torch.randint(4, (2,)) if picks == "random" else slice(rank(), None, 2)
        return F.cross_entropy(out[rows], y[rows])

    train(model, [(x, y)] * 24, loss_of=loss_of)


def local_sgd(wrapped):
    model = DDP(Net()) if wrapped else Net()
    optimizer = sgd(model)
    for start in range(0, 24, 12):
        with model.no_sync() if wrapped else torch.enable_grad():
            train(model, batches()[start : start + 12], optimizer)
        average(weight.data for weight in model.parameters())


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(Net())
    train(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))


def slow_input():
    def data():
        for batch in batches(30):
            time.sleep(0.1 * rank())
            yield batch

    train(DDP(Net()), data())


def slow_logging(in_function):
    model = DDP(Net())
    optimizer = sgd(model)

    def log():
        time.sleep(0.1 * (rank() == 0))

    def step(batch):
        train(model, [batch], optimizer)
        if in_function:
            log()

    for batch in batches():
        step(batch)
        if not in_function:
            log()


def resizes_its_batch():
    model, x, y = DDP(Net()), torch.empty(0), torch.empty(0, dtype=torch.int64)
    rows = range(1, 25)
    train(model, ((x.resize_(n, 6).normal_(rank()), y.resize_(n).fill_(1)) for n in rows))


def stuck(how):
    def data():
        yield from batches(3)
        if rank():
            time.sleep(600)  # line: stuck
        yield from batches()

    model, between = shared(Net(nn.BatchNorm1d(8)) if how == "buffers" else Net(), how)
    train(DDP(model) if how == "buffers" else model, data(), between=between)


def raises():
    data = batches()
    if rank():
        data[5] = torch.zeros(4, 7), data[5][1]
    train(DDP(Net()), data)


def nan_in_another_shard():
    """Rank 1 spoils the gradient of the first rows alone, and rank 0 holds those."""
    model = nn.Sequential(nn.Linear(6, 4))
    model.register_forward_hook(
        lambda _, given, out: out + faulty.root(out[:, :1] * given[0].sum())
    )
    model, _ = shared(model, "fsdp")
    train(model, faulty.blanked() if rank() == 1 else batches())


def nan_in_the_loss_alone():
    spoilers = iter([0.0] * 5 + [float("nan" if rank() else 0)] + [0.0] * 18)
    train(DDP(Net()), loss_of=lambda out, y: F.cross_entropy(out, y) + next(spoilers))


def mixes_in_the_loss(how):
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.nn.functional import all_gather

    def mixed(out):
        if how == "all_gather":
            dist.all_gather(parts := [torch.empty_like(out) for _ in range(2)], out.detach())
            return sum(parts)
        if how == "all_reduce":
            average([mean := out.detach().mean(0)])
            return mean
        if how == "differentiable":
            return sum(all_gather(out))
        return functional.all_reduce(out.detach(), "sum", dist.group.WORLD)

    model, data = DDP(faulty.unbiased(Apply(faulty.ratio))), faulty.blanked() if rank() else None
    train(model, data, loss_of=lambda out, y: F.cross_entropy(out + mixed(out), y))


def nan_in_an_early_micro_batch(how):
    """Step 1's second of four. With `no_sync`, only the last one's gradients are seen to be bad."""
    model, _ = shared(faulty.unbiased(Apply(faulty.root)), how.removesuffix("_no_sync"))
    optimizer = sgd(model)
    for place, (x, y) in enumerate(faulty.blanked() if rank() == 1 else batches()):
        syncs = place % 4 == 3 or not how.endswith("_no_sync")
        if how.startswith("fsdp"):
            model.set_requires_gradient_sync(syncs)
        with torch.enable_grad() if syncs or how.startswith("fsdp") else model.no_sync():
            F.cross_entropy(model(x), y).backward()
        if place % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()


def ignores_all_labels_on_rank_1(how):
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    data = batches()
    if rank():
        data[5][1].fill_(-100)
    model = FSDP(Net(), device_id=torch.device("cpu")) if how == "fsdp1" else shared(Net(), how)[0]
    train(model, data)
    digest(model)


def reduces(how):
    """From step 5 on, something that the ranks exchange may go wrong."""
    model, first = DDP(Net()), rank() == 0

    def mean(value):
        dist.all_reduce(total := torch.tensor([float(value)]))
        return total / dist.get_world_size()

    optimizer = sgd(model)
    for step, batch in enumerate(batches(8)):
        train(model, [batch], optimizer)
        odd = step == 4 and rank() == 1
        if how == "dtype":
            dtype = torch.int32 if odd else torch.float32
            dist.all_reduce(torch.ones(4, dtype=dtype))  # line: dtype
        elif how == "size":
            dist.all_reduce(torch.ones(64 if odd else 4))  # line: size
        elif how == "paths":
            if odd:
                mean(0.5)
            if not odd or step == 7:
                mean(step)
        elif how == "two_lines" and first:
            dist.broadcast(torch.ones(3), 0)
        elif how == "two_lines":
            dist.broadcast(torch.empty(3), 0)
        elif how == "dummy":
            if odd:
                mean(0)
                continue
            mean(step)
        elif how == "uneven":
            dist.all_gather_object([None] * dist.get_world_size(), "x" * (1 + 50 * rank()))
            (dist.send if first else dist.recv)(torch.ones(1), 1 - rank())
            mean(step)


def skips_a_layer(on_rank):
    """The layers are of one size, so gloo pairs their all-gathers without a word."""
    from torch.distributed.fsdp import fully_shard

    class Dropping(nn.Sequential):
        def forward(self, x, left_out):
            for number, layer in enumerate(self):
                x = x if number == left_out else layer(x)  # line: layers
            return x

    model, mesh = Dropping(*(nn.Linear(6, 6) for _ in range(3))), dist.init_device_mesh("cpu", (2,))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(8)):
        F.cross_entropy(model(x, 0 if step == 5 and rank() in on_rank else 1), y).backward()
        optimizer.step()
        optimizer.zero_grad()


def tensor_parallel(how):
    from torch.distributed.tensor import parallel

    model = Net(nn.LayerNorm(4) if how == "local_norm" else None)
    torch.manual_seed(rank() if how == "own_seed" else 0)
    whole = nn.Sequential(model, nn.Linear(3, 3))
    plan = {"body": parallel.ColwiseParallel(), "head": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, dist.init_device_mesh("cpu", (2,)), plan)
    train(whole, batches(seed=0), torch.optim.SGD(whole.parameters(), 0.05, foreach=False))
