"""Jobs that a replay could harm, or on which it could blame the wrong thing."""

import collections
import dataclasses
import gc
import os
import random
import signal
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from faulty import blanked, ratio, root, unbiased
from parts import Apply, Net, batches, digest, loader, rank, sgd, train
from torch import nn

import stepgate

CALLS = [0]


class Remembers(nn.Module):
    """All that it keeps feeds into its output, so a replay that leaves a mark moves the weights."""

    def __init__(self):
        super().__init__()
        self.queue = collections.deque(maxlen=3)
        self.notes = types.SimpleNamespace(seen={}, counts=np.zeros(1))
        self.draws = np.random.default_rng(0), random.Random(0)
        self.average = torch.zeros(8)

    def forward(self, x):
        CALLS[0] += 1
        self.queue.append(x.detach().mean())
        self.notes.seen[len(self.notes.seen)] = None
        self.notes.counts += 1
        self.average.data = 0.9 * self.average + 0.1 * x.detach().mean(0)
        counts = CALLS[0] + len(self.notes.seen) + self.notes.counts[0]
        noise = sum(each.random() for each in (*self.draws, random, np.random))
        return x + sum(self.queue) + self.average + 0.01 * float(counts + noise)


def remembers():
    random.seed(0)
    np.random.seed(0)
    train(model := Net(Remembers()))
    digest(model)


def converts_sharded_weights():
    from torch.distributed.fsdp import fully_shard

    model, mesh = Net(), dist.init_device_mesh("cpu", (2,))
    for part in (model.body, model):
        fully_shard(part, mesh=mesh)
    optimizer = sgd(model)
    for _ in range(2):
        train(model, batches(12), optimizer)
        optimizer.zero_grad()
        model.to("cpu")
    digest(model)


def counts_shapes_on_meta():
    model = unbiased(Apply(ratio))
    with torch.device("meta"):
        twin = Net()

    def between():
        twin(torch.empty(4, 6, device="meta")).sum().backward()
        (torch.empty(3, device="meta") * 2).sum()

    train(model, blanked(), between=between)


def changes_its_input(late):
    """The input is changed in place after the model has read it, to one that would give a NaN."""
    model = unbiased(Apply(lambda x: root(x) * 1))
    optimizer = sgd(model)
    for step, (x, y) in enumerate(blanked()):
        F.cross_entropy(model(x), y).backward()
        if step == 5 or not late:
            x.sub_(1).log_()
        optimizer.step()
        optimizer.zero_grad()


def large_values():
    """The step's values are many times what a replay keeps, and the NaN is born among the first."""

    def middle(x):
        wide = ratio(x).repeat(2**14, 1)
        for _ in range(40):
            wide = wide.tanh()
        return wide[:4]

    train(unbiased(Apply(middle)), blanked()[:7])


def many_micro_batches():
    """Their inputs are many times what the tape keeps."""
    model = unbiased(Apply(root))
    optimizer = sgd(model)
    for step in range(2):
        for place in range(64):
            x = torch.randn(2**15, 6) * ((step, place) != (1, 9))
            model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def scaled(fused, lasting):
    model = unbiased(Apply(ratio))
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu")
    for step, (x, y) in enumerate(batches(40)):
        optimizer.zero_grad()
        blank = step >= 5 if lasting else step == 5
        scaler.scale(F.cross_entropy(model(x * (not blank)), y)).backward()
        scaler.step(optimizer)
        scaler.update()


def steps_inside_forward():
    class Learner(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = unbiased(Apply(root))
            self.optimizer = sgd(self.net)

        def forward(self, x, y):
            train(self.net, [(x, y)], self.optimizer)

    learner = Learner()
    for x, y in blanked():
        learner(x, y)


def leaves_a_loss_on_a_layer():
    def middle(x):
        model.extra = root(x).mean()
        return x

    model = unbiased(Apply(middle))
    train(model, blanked(), loss_of=lambda out, y: F.cross_entropy(out, y) + model.extra)


def steps_in_backward():
    model = unbiased(Apply(root))
    optimizers = {weight: torch.optim.SGD([weight], 0.01) for weight in model.parameters()}

    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)
    for x, y in blanked():
        F.cross_entropy(model(x), y).backward()


def two_updates_a_step():
    model = Net()
    optimizer = sgd(model)
    for batch in batches():
        with stepgate.step():
            train(model, [batch, batch], optimizer)


def reads_an_iterator():
    """A replay cannot turn an iterator back, so it is given the next step's value."""
    gates = iter([1.0] * 5 + [0.0] + [1.0] * 100)
    train(Net(Apply(lambda x: ratio(x * next(gates)))))


def only_compiled_code_makes_it():
    def faulty_compiler(graph, inputs):
        return lambda *args: [out / args[-1].abs().sum().sign() for out in graph(*args)]

    model = unbiased(Apply(torch.compile(lambda x: x.tanh(), backend=faulty_compiler)))
    train(model, blanked())


def ignores_all_labels():
    data = batches()
    data[5][1].fill_(-100)
    model = Net()
    optimizer = sgd(model)
    for features, labels in data:
        F.cross_entropy(model(features), labels).backward()
        optimizer.step()
        optimizer.zero_grad()


def masks_a_whole_row():
    train(unbiased(Apply(lambda x: x.masked_fill(x == 0, -torch.inf).softmax(1))), blanked())


def overflows_float16():
    data = batches()
    data[5][0].mul_(1000)
    train(Net(Apply(lambda x: x.half().square().float())), data)


def never_initialises():
    with torch.device("meta"):
        model = Net()
    torch.use_deterministic_algorithms(True)  # Empty memory then holds NaN.
    model.to_empty(device="cpu")
    model.body.reset_parameters()
    train(model)


def carries_state_between_steps():
    """As a recurrent model's training does, with `detach`."""
    model, carried = unbiased(Apply(root)), torch.zeros(4, 3)
    optimizer = sgd(model)
    for x, y in blanked():
        optimizer.zero_grad()
        carried = model(x) + 0.5 * carried.detach()
        F.cross_entropy(carried, y).backward()
        optimizer.step()


def computes_on_another_thread():
    """No tape follows that thread, and its NaN must not be blamed on what reads it."""
    model = unbiased(Apply(ratio))
    with ThreadPoolExecutor(1) as pool:

        def call(x):
            hidden = pool.submit(lambda: model.middle(model.body(x))).result()
            return model.head(hidden)

        train(call, blanked(), sgd(model))


def autocast_as_a_decorator():
    model = Net()
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    train(model)
    digest(model)


def renormalises(rows):
    """Row 7 is all zeros, so its norm is. It is never looked up, and few samples cover it."""
    model = nn.Sequential(nn.Embedding(rows, 8, padding_idx=7), nn.Linear(8, 3))
    optimizer, table = sgd(model), model[0].weight
    for _, y in batches():
        train(model, [(y, y)], optimizer)
        with torch.no_grad():
            table /= table.norm(dim=1, keepdim=True)


def hands_a_gradient_on(how):
    body, head = nn.Linear(6, 8, bias=False), nn.Sequential(Apply(root), nn.Linear(8, 3))
    optimizer = sgd(nn.ModuleList([body, head[1].requires_grad_(how != "split")]))
    for x, y in blanked():
        optimizer.zero_grad()
        if how == "split":
            cut = (hidden := body(x)).detach().requires_grad_()
            F.cross_entropy(head(cut), y).backward()
            hidden.backward(cut.grad)
        else:
            (slope,) = torch.autograd.grad(head(body(x.requires_grad_())).sum(), x)
            F.cross_entropy(head(body((x + 0.1 * slope).detach())), y).backward()
        optimizer.step()


def hooks_an_output():
    """The hook is put on outside any module, so a replay does not have it."""
    last = int(dist.is_initialized())
    divisors = iter([1] * 5 + [int(rank() != last)] + [1] * 18)

    def loss_of(out, y):
        out.register_hook(lambda gradient: gradient / next(divisors))
        return F.cross_entropy(out, y)

    train(nn.parallel.DistributedDataParallel(Net()) if last else Net(), loss_of=loss_of)


def sets_gradients_itself():
    model = unbiased(Apply(root))
    optimizer = sgd(model)
    for x, _ in blanked():
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        found = torch.func.grad(lambda w, x=x: torch.func.functional_call(model, w, x).sum())(
            weights
        )
        for name, weight in model.named_parameters():
            weight.grad = found[name]
        optimizer.step()


@dataclasses.dataclass
class Inputs:
    x: torch.Tensor


class Outputs(collections.OrderedDict):
    """Its items are attributes too, as those of a Hugging Face model's output are."""

    def __init__(self, logits):
        super().__init__(logits=logits)
        self.logits = logits


def passes_records(kind):
    """The batch comes in a dataclass, and the output reaches a loss module in another record."""
    slotted = dataclasses.make_dataclass("Slotted", ["logits"], slots=True, frozen=True)
    pack, unpack = {
        "mapping": (Outputs, lambda out: out.logits + out["logits"]),
        "user_dict": (lambda x: collections.UserDict(logits=x), lambda out: out["logits"]),
        "slots": (slotted, lambda out: out.logits),
    }[kind]
    model = nn.Sequential(Apply(lambda batch: batch.x), unbiased(Apply(ratio)), Apply(pack))
    loss = Apply(lambda out: unpack(out).square().mean())
    train(model, [(Inputs(x), y) for x, y in blanked()], loss_of=lambda out, _: loss(out))


def sweeps():
    """Prints how many earlier models are alive as each trains. A seed repeats the order."""
    storages, data = [], loader(8, shuffle=True)
    for _ in range(4):
        torch.manual_seed(0)
        model = Net()
        optimizer = sgd(model)
        gc.collect()
        print(sum(each() is not None for each in storages), end="")
        train(model, data, optimizer)
        storages.append(weakref.ref(model.head.weight.untyped_storage()))


def keeps_master_weights():
    model = Net().bfloat16()
    masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
    optimizer = torch.optim.SGD(masters, 0.05)
    for x, y in batches():
        model.zero_grad()
        F.cross_entropy(model(x.bfloat16()).float(), y).backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad = torch.empty_like(master) if master.grad is None else master.grad
            master.grad.copy_(weight.grad)
        optimizer.step()
        for master, weight in zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master)


def trains_a_new_head():
    model = Net(nn.Dropout(0.1))
    train(model)
    model.requires_grad_(False)
    model.head = nn.Linear(8, 3)
    train(model, optimizer=sgd(model.head))


def is_signalled_in_a_replay():
    """Its handler sets what `forward` reads, and a weight's hook keeps a count."""
    state, (reader, writer) = types.SimpleNamespace(stop=False, hooked=0), os.pipe()
    signal.signal(signal.SIGALRM, lambda *_: setattr(state, "stop", True))
    os.write(writer, b"......!" + b"." * 99)  # No replay can put back what has been read.

    def middle(x):
        if os.read(reader, 1) == b"!" and not state.stop:
            signal.raise_signal(signal.SIGALRM)
        return ratio(x)

    model = unbiased(Apply(middle))
    model.head.weight.register_hook(lambda _: setattr(state, "hooked", state.hooked + 1))
    train(model, blanked()[:6])
    print(state)


def holds_arrays():
    """A counter among arrays that are too large to copy all at once."""
    from stepgate.adapters.torch.capture.state import MAX_ARRAY_BYTES, SavedState

    arrays = [np.zeros(size, "u1") for size in (MAX_ARRAY_BYTES // 2,) * 3 + (4,)]
    saved = SavedState([arrays])
    for each in arrays:
        each[0] = 1
    saved.restore()
    print(sum(not each[0] for each in arrays[:3]), arrays[3][0])


def frees_a_large_model(spoiled):
    """Prints whether its memory is free, after an evaluation. The NaN reaches no loss."""
    model = Net()
    model.table = nn.Parameter(torch.zeros(2**24 + 1))
    model.table.data[5] = torch.nan if spoiled else 0
    loss_of = lambda logits, y: F.cross_entropy(logits + model.table[0], y)  # noqa: E731
    train(model, optimizer=(optimizer := sgd(model)), loss_of=loss_of)
    memory = weakref.ref(model.table.untyped_storage())
    with torch.no_grad():
        model.eval()(torch.ones(2, 6))
    model = optimizer = None  # noqa: F841
    gc.collect()
    print(memory() is None)


def has_a_dataclass_for_a_loss():
    @dataclasses.dataclass
    class Loss(nn.Module):
        weight: float

        def __post_init__(self):
            super().__init__()

        def forward(self, logits, y):
            return self.weight * F.cross_entropy(logits, y)

    train(Net(), loss_of=Loss(1.0))


def hides_a_method(name):
    """An attribute takes the name of one of `nn.Module`'s methods, as older models often have."""
    model = unbiased(Apply(ratio))
    optimizer = sgd(model)
    for module in (model, model.middle):
        setattr(module, name, ["not", "a", "method"])
    train(model, blanked(), optimizer)
