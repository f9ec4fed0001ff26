"""Jobs of one process that look odd and are sound. Each makes 24 steps."""

import copy
import pickle
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from parts import Apply, Net, batches, digest, loader, sgd, train
from torch import nn


def masks_and_huge_gradients():
    mask = torch.tensor([0.0, 0.0, float("-inf")])
    model = Net()
    data = [(x, y % 2) for x, y in batches()]

    def enlarge():
        model.head.weight.grad.fill_(3e38)

    optimizer = sgd(model, lr=1e-42)
    optimizer.param_groups[0].update(momentum=0)
    train(model, data, optimizer, lambda out, y: F.cross_entropy(out + mask, y), enlarge)


def scaler_overflows(fused):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, growth_interval=3)
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(100 * F.cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**127


def accumulates():
    model = Net()
    model.body.requires_grad_(False)
    optimizer = sgd(model)
    for place, (x, y) in enumerate(loader(72)):
        F.cross_entropy(model(x), y).backward()
        if place % 3 == 2:
            optimizer.step()
            for weight in model.head.parameters():
                weight.grad.data.zero_()


def gan(period, with_loader):
    generator, critic = nn.Linear(2, 6), Net()
    optimizers = sgd(generator), sgd(critic)
    for step, (x, _) in enumerate(loader(24) if with_loader else batches()):
        fake = generator(torch.randn(4, 2))
        optimizers[1].zero_grad()
        (critic(fake.detach()).tanh().mean() - critic(x).tanh().mean()).backward()
        optimizers[1].step()
        if step % period == period - 1:
            optimizers[0].zero_grad()
            (-critic(fake).mean()).backward()
            optimizers[0].step()


def warms_up():
    model = Net()
    optimizer = sgd(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, step - 20))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        train(model, optimizer=optimizer, between=schedule.step)


def target_network():
    online = Net()
    target = copy.deepcopy(online)
    optimizer = sgd(online)
    for x, _ in batches():
        optimizer.zero_grad()
        F.mse_loss(online(x), 1 + target(x)).backward()
        optimizer.step()


def teacher():
    student, wise = Net(), nn.Linear(6, 3).eval()
    train(student, [(x, wise(x)) for x, _ in batches()], loss_of=F.mse_loss)


def rare_branches():
    experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
    calls = iter(range(24))
    middle = Apply(lambda x: experts[next(calls) == 22](x))
    middle.experts = experts
    train(Net(middle))


def optimises_its_input():
    model, image = Net(), torch.randn(4, 6, requires_grad=True)
    train(lambda _: model(image), optimizer=torch.optim.Adam([image]))


def gradient_penalty():
    model = Net()
    optimizer = sgd(model)
    for x, _ in batches():
        x.requires_grad = True
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        weights = [model.body.weight, model.head.weight, model.body.bias]
        gradients = torch.autograd.grad(slope.square().mean(), weights)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        model.head.bias.requires_grad_(False)
        optimizer.step()


def sparse_embeddings():
    model = nn.Embedding(3, 3, sparse=True)
    train(model, [(y, y) for _, y in batches()], torch.optim.SparseAdam(model.parameters()))


def wrapped_optimizer():
    class Lookahead(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self):
            self.inner.step()

    model = Net()
    train(model, optimizer=Lookahead(sgd(model)))


def loads_in_children():
    model = Net()
    optimizer = sgd(model)
    transform = nn.Linear(6, 6)

    def collate(rows):
        x, y = torch.utils.data.default_collate(rows)
        return transform(x).detach(), y

    for _ in range(2):
        train(model, loader(12, num_workers=1, collate_fn=collate), optimizer)


def compiled(what):
    model = Net(nn.Dropout(0.1))
    optimizer = torch.optim.Adam(model.parameters())

    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(call(x), y).backward()
        update()

    backend = {"backend": "aot_eager"}
    call = torch.compile(model, fullgraph=True, **backend) if what == "model" else model
    update = torch.compile(optimizer.step, **backend) if what == "optimizer" else optimizer.step
    run = torch.compile(step, **backend) if what == "step" else step
    for x, y in batches():
        run(x, y)
    print("graphs", torch._dynamo.utils.counters["stats"]["unique_graphs"])
    digest(model)


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def everyday_things():
    """Prints what a script can see of PyTorch, all of which must be as with no debugger."""
    import io
    import traceback

    model = Net(nn.BatchNorm1d(8))
    optimizer = sgd(model)
    train(model, optimizer=optimizer)
    with torch.device("meta"):
        print(nn.Linear(2, 2)(torch.ones(2)).device)
    torch.set_default_device("cpu")
    out = model(torch.ones(4, 6))
    torch.set_default_device(None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        F.mse_loss(out, torch.ones(3))
        torch.tensor(out)
    print([(each.filename, each.lineno) for each in caught])
    for wrong in (lambda: model(torch.ones(2)), lambda: out + torch.ones(5), out.backward):
        try:
            wrong()
        except RuntimeError:
            print(traceback.format_exc())
    saved = io.BytesIO()
    torch.save([model, optimizer, out.detach()], saved)
    print(b"stepgate" in saved.getvalue())
    for wrapped in (torch.save, torch.autograd.backward, dist.rendezvous, nn.Module.state_dict):
        print(pickle.loads(pickle.dumps(wrapped)) is wrapped)  # As a pool of processes does.
    model.eval()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        traced = torch.jit.trace(lambda x: x.relu().sum(), torch.ones(4, 6))
        traced = torch.jit.trace(model, torch.ones(4, 6))
    print([each.filename for each in caught if "stepgate" in each.filename])
    print(torch.fx.symbolic_trace(model).code, traced(torch.ones(4, 6)).sum().item())
    print(torch.func.vmap(torch.func.grad(lambda x: model(x[None]).sum()))(torch.ones(2, 6)))
    print(torch.func.vmap(torch.func.grad(Cube.apply))(torch.arange(3.0)))
    cubed = torch.compile(lambda x: Cube.apply(x), backend="aot_eager", fullgraph=True)
    print(torch.autograd.grad(cubed(x := torch.tensor(2.0, requires_grad=True)), x))
    digest(model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)))


class Busy(nn.Module):
    """Has every sort of state that a replay could disturb."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True).requires_grad_(False)
        self.net = Net(nn.Sequential(nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.3)))
        self.register_buffer("mean", torch.zeros(6))
        self.noise, self.calls, self.seen = torch.Generator(), 0, []

    def forward(self, x):
        self.calls += 1
        self.seen.append(self.calls)
        self.mean.lerp_(x.mean(0), 0.1)
        print("call", self.calls, len(self.seen))
        x = self.frozen.eval()(x[None])[0] + 1e-3 * torch.rand(6, generator=self.noise)
        return self.net(x.mul_(2))


def busy():
    model = Busy()
    optimizer = torch.optim.Adam(model.net.parameters())
    for _ in range(4):
        train(model, loader(shuffle=True), optimizer)
    digest(model)


def plain():
    model = Net(nn.Dropout(0.3))
    optimizer = sgd(model)
    for _ in range(4):
        train(model, loader(), optimizer)
        with torch.no_grad():
            for x, _ in loader(2):
                model(x)
