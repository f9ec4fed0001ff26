"""Jobs with bad rows in their data. Row 41 is the bad one, and row 97 too where there are two."""

import queue
import threading

import torch
import torch.nn.functional as F
from parts import Apply, Net, digest, rank, sgd
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset, TensorDataset

import stepgate


def table(count=128):
    draws = torch.Generator().manual_seed(1)
    return torch.rand(count, 6, generator=draws) + 1, torch.randint(3, (count,), generator=draws)


def fit(model, data, step_of=lambda model, x, y: F.cross_entropy(model(x), y), every=1):
    optimizer = sgd(model)
    for number, batch in enumerate(data, 1):
        if (loss := step_of(model, *batch)) is not None:
            loss.backward()
        if number % every == 0:
            optimizer.step()
            optimizer.zero_grad()


def ahead(loader):
    """Fetches one batch ahead and copies it, as a wrapper that moves it to a device does."""
    batches = iter(loader)
    current = [each.clone() for each in next(batches)]
    for following in batches:
        yield current
        current = [each.clone() for each in following]
    yield current


def on_a_thread(loader):
    waiting = queue.Queue(3)
    threading.Thread(
        target=lambda: [*map(waiting.put, loader), waiting.put(None)], daemon=True
    ).start()
    return iter(waiting.get, None)


def by_first_feature(samples):
    return torch.utils.data.default_collate(sorted(samples, key=lambda each: float(each[0][1])))


def a_zero(how):
    """The model takes the log of its input."""
    x, y = table()
    x[41, 0] = 0
    data, options = TensorDataset(x, y), {"batch_size": 8, "shuffle": True}
    model = nn.Sequential(Apply(torch.log), Net(nn.BatchNorm1d(8)))
    if how == "subset":
        data = Subset(Subset(data, range(20, 128)), torch.arange(107, 3, -1))
    elif how in ("workers", "unordered"):
        options |= {"num_workers": 2, "in_order": how == "workers"}
    elif how == "sorted":
        options["collate_fn"] = by_first_feature
    elif how == "ranks":
        options, model = {"batch_size": 8, "sampler": DistributedSampler(data)}, DDP(model)
    loader = DataLoader(data, **options)
    if how == "skipping":
        loader = (batch for batch in loader if batch[0].min() == 0 or batch[1][0] != 1)
    elif how == "chunks":
        loader = (part for x, y in loader for part in zip(x.chunk(2), y.chunk(2), strict=True))
    elif how == "permuted":
        loader = ((x[order], y[order]) for x, y in loader for order in [torch.randperm(8)])
    elif how == "told":
        picks = torch.randperm(128).split(8)
        loader = ((stepgate.set_rows(pick), x[pick], y[pick])[1:] for pick in picks)
    elif how == "names":
        named = (
            ([f"{n}.png" for n in pick.tolist()], pick) for pick in torch.randperm(128).split(8)
        )
        loader = ((stepgate.set_rows(names), x[pick], y[pick])[1:] for names, pick in named)
    loader = {"ahead": ahead, "thread": on_a_thread}.get(how, iter)(loader)
    fit(model, loader, every=4 if how in ("accumulated", "chunks") else 1)


def a_dead_feature():
    """As many features as rows, and the NaN is in a vector over the features."""
    x, y = table()
    x[:, 2] = 1
    scaled = Apply(lambda x: x * x.std(0).log())
    fit(nn.Sequential(scaled, Net()), DataLoader(TensorDataset(x, y), 6))


def left_alone():
    x, y = table()
    x[41, 0] = torch.nan

    def step_of(model, x, y):
        loss = F.cross_entropy(model(x), y)
        return loss if loss.isfinite() else None

    fit(Net(), DataLoader(TensorDataset(x, y), 8), step_of)


class Unreadable(Dataset):
    def __len__(self):
        return 128

    def __getitem__(self, index):
        index -= 41
        return torch.ones(6) * (1 / index), 0


def an_error(how):
    x, y = table()
    if how in ("dataset", "worker"):
        fit(Net(), DataLoader(Unreadable(), 8, shuffle=True, num_workers=how == "worker"))
    elif how == "label":
        y[41] = 7
        fit(Net(), DataLoader(TensorDataset(x, y), 8, shuffle=True))
    elif how == "token":
        tokens = x.long()
        tokens[41, 3] = 9
        model = nn.Sequential(nn.Embedding(9, 1), nn.Flatten(), Net())
        fit(model, DataLoader(TensorDataset(tokens, y), 8, shuffle=True))
    elif how == "own":
        x[41] = -1
        check = Apply(lambda x: x if x.min() > 0 else int("negative"))
        fit(nn.Sequential(check, Net()), DataLoader(TensorDataset(x, y), 8))
    else:
        fit(Net(), DataLoader(TensorDataset(x, y), 8))
        raise OSError("the disk is full")


LOSSES = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "huber": F.huber_loss,
    "by_hand": lambda made, wanted: (made - wanted).square().sum(1).mean().sqrt(),
    "flat": lambda made, wanted: F.mse_loss(made.view(-1), wanted.view(-1)),
    "unknown": lambda made, wanted: (made - wanted).norm(dim=1).mean(),
}


def a_spike(loss="mse", how="", corrupt=True):
    """Both bad rows come in step 60."""
    draws, every = torch.Generator().manual_seed(1), 2 if how == "accumulated" else 1
    world = 2 if how == "ranks" else 1
    size = 8 * every * world
    x = torch.randn(100 * size, 6, generator=draws)
    y = x[:, :3] / 2 + torch.randn(len(x), 3, generator=draws) / 50
    order = torch.randperm(len(x), generator=draws).tolist()
    for row, place in ((41, 60 * size + 1), (97, 61 * size - 2)):
        order[order.index(row)], order[place] = order[place], row
        y[row] += 80 * corrupt
    loader = DataLoader(TensorDataset(x, y), 8, sampler=order[rank() :: world])
    model, device = Net(), "cpu"
    if how == "device":
        import device as simulated

        simulated.install()
        device = simulated.NAME
    model = DDP(model) if world > 1 else model.to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=how == "scaled")
    for number, (inputs, targets) in enumerate(loader, 1):
        value = LOSSES[loss](model(inputs.to(device)), targets.to(device)) / every
        scaler.scale(value).backward()
        if number % every == 0:
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            stepgate.log(own_norm=norm)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    digest(model)


def a_spike_of_tokens(how):
    """A model that has learned to count meets a row that counts backwards, in step 150."""
    tokens = (torch.randint(12, (1600, 1)) + torch.arange(7)) % 12
    tokens[1203] = tokens[1203].flip(0)
    model = nn.Sequential(nn.Embedding(12, 16), nn.Linear(16, 12))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for batch in DataLoader(tokens, 8):
        batch = batch.T if how == "time_major" else batch
        if how == "time_major":
            loss = F.cross_entropy(model(batch[:-1]).view(-1, 12), batch[1:].flatten())
        elif how == "masked":
            each = F.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:], reduction="none")
            loss = (each * (batch[:, 1:] > 0)).sum() / (batch[:, 1:] > 0).sum()
        else:
            loss = F.cross_entropy(model(batch[:, :-1]).view(-1, 12), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def checkpointed_loss():
    """Prints how often the checkpointed function ran. Its loss is unusual in the last step."""
    from torch.utils.checkpoint import checkpoint

    calls, (x, y) = [], table(400)
    x[-8:] *= 1e4

    def part(x, y):
        calls.append(None)
        return F.cross_entropy(model(x), y)

    model = Net(nn.Identity())
    fit(
        model,
        DataLoader(TensorDataset(x, y), 8),
        lambda _, *b: checkpoint(part, *b, use_reentrant=False),
    )
    print(len(calls))


def validated():
    """Only the validation data has a negative number, of which the model takes the root."""

    def root(x):
        return x.sqrt()  # line: root

    x, y = table()
    model = nn.Sequential(Apply(root), Net())
    fit(model, DataLoader(TensorDataset(x[:16], y[:16]), batch_size=4))
    x[41, 0] = -1
    with torch.no_grad():
        for inputs, _ in DataLoader(TensorDataset(x, y), batch_size=8):
            model(inputs)


def hangs_in_step_three():
    def step_of(model, x, y):
        if x.equal(table()[0][24:32]):
            threading.Event().wait()
        return F.cross_entropy(model(x), y)

    fit(Net(), DataLoader(TensorDataset(*table()), 8), step_of)


def own_files():
    """Each rank numbers its own rows, and only rank 1's row 41 is bad."""
    x, y = table()
    x[41, 0] = torch.nan if rank() == 1 else 1
    fit(DDP(Net()), DataLoader(TensorDataset(x, y), 8))


def reordered(how):
    """The loop moves the rows of its batch, or only seems to."""
    x, y = table()
    x[41, 0] = torch.nan
    order = torch.tensor([3, 4, 5, 6, 7, 0, 1, 2])

    def step_of(model, x, y):
        if how == "indexed":
            x[:] = x[order]
        elif how == "placed":
            x[order] = x.clone()
        elif how == "copied":
            x.copy_(x.flip(0))
        elif how == "numpy":
            x = torch.from_numpy(x.numpy()[order.numpy()])
        elif how == "columns":
            x[:, 1] = x[:, 2] * 2
            x[x > 5] = 5
        return F.cross_entropy(model(x), y)

    fit(Net(), DataLoader(TensorDataset(x, y), 8), step_of)
