"""Further faulty runs, each with a fixed twin, and healthy runs. Labels are model-labelled."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import LBFGS, SGD, Adagrad, Adam, AdamW, RMSprop, SparseAdam

from run import faulty_run, healthy_run
from runs import blobs, fitting, linear_data, loop, mlp


def pictures(classes, count=16, noise=0.7):
    """A function that draws noisy copies of one 6 by 6 picture for each class."""
    templates = torch.randn(classes, 1, 6, 6)

    def draw():
        labels = torch.randint(classes, (count,))
        return templates[labels] + noise * torch.randn(count, 1, 6, 6), labels

    return draw


class Pooling(nn.Module):
    """Embeds tokens, pools them by attention, and classifies."""

    def __init__(self, vocabulary, classes, width=12):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.score = nn.Linear(width, 1, bias=False)
        self.out = nn.Linear(width, classes)

    def forward(self, tokens, bias=0.0):
        x = self.embed(tokens)
        weights = (self.score(x).squeeze(-1) + bias).softmax(1)
        return self.out((weights[..., None] * x).sum(1))


# Faulty


@faulty_run("nonfinite", parameters=("0.weight", "2.weight"), onset=(46, 48))
def duplicate_pair_in_a_siamese_batch(fixed=False):
    """One pair holds the same item twice. The loss is finite; the root of 0 has no gradient."""
    model, centres = mlp(8, 24, 4), torch.randn(5, 8)

    def loss(step):
        first, second = torch.randint(5, (2, 32))
        a, b = (centres[kind] + 0.3 * torch.randn(32, 8) for kind in (first, second))
        if step == 47:
            b[3], second[3] = a[3], first[3]
        distance = ((model(a) - model(b)).square().sum(1) + (1e-8 if fixed else 0)).sqrt()
        return torch.where(first == second, distance, (2 - distance).relu()).square().mean()

    return loop(model, RMSprop(model.parameters(), 3e-3), loss, 120)


@faulty_run("nonfinite", parameters=("embed.weight", "score.weight"), onset=(62, 64))
def empty_document_masks_every_token(fixed=False):
    """A document of length 0 gives attention a row of minus infinity, and clipping spreads it."""
    model = Pooling(20, 4)

    def loss(step):
        labels, lengths = torch.randint(4, (24,)), torch.randint(2, 7, (24,))
        tokens = torch.randint(4, 20, (24, 6))
        tokens[:, 1] = labels
        if step == 63:
            lengths[9] = 0
        padding = torch.arange(6) >= lengths[:, None]
        bias = torch.zeros(24, 6).masked_fill(padding, -1e4 if fixed else -math.inf)
        return F.cross_entropy(model(tokens, bias), labels)

    return loop(model, AdamW(model.parameters(), 0.01), loss, 120, clip=1.0)


@faulty_run("exploding", "spike", parameters=("rnn.weight_hh_l0",), onset=(48, 65))
def relu_recurrence_meets_longer_sequences(fixed=False):
    """A recurrent gain above 1 does no harm over 3 tokens. Then the sequences grow to 26."""
    rnn = nn.RNN(2, 10, nonlinearity="tanh" if fixed else "relu")
    model = nn.ModuleDict({"rnn": rnn, "out": nn.Linear(10, 1)})
    with torch.no_grad():
        rnn.weight_hh_l0.copy_((0.5 if fixed else 1.6) * torch.eye(10))

    def loss(step):
        x = torch.randn(min(26, 3 + 2 * max(0, step - 49)), 16, 2)
        return F.mse_loss(model["out"](rnn(x)[0][-1]), x[-1, :, :1] + 0.5 * x[-2, :, 1:])

    return loop(model, SGD(model.parameters(), 0.05 if fixed else 0.01), loss, 80, clip=1.0)


@faulty_run("not_zeroed", parameters=("critic.0.weight", "critic.2.weight"), onset=(0, 40))
def critic_optimizer_never_cleared(fixed=False):
    """The actor's zero_grad line was copied and not renamed. Reports the critic's error."""
    model = nn.ModuleDict({"actor": nn.Linear(4, 3), "critic": mlp(4, 16, 1, act=nn.Tanh)})
    for_actor = Adam(model["actor"].parameters(), 0.03)
    for_critic = SGD(model["critic"].parameters(), 0.05)
    payoffs = 0.2 * torch.randn(4, 3) + 0.7 * torch.randn(4, 1)

    def train():
        errors = []
        for _ in range(130):
            state = torch.randn(32, 4)
            policy = model["actor"](state).log_softmax(1)
            action = torch.multinomial(policy.detach().exp(), 1)
            advantage = 1 + (state @ payoffs).gather(1, action) - model["critic"](state)
            for_actor.zero_grad()
            (-policy.gather(1, action) * advantage.detach()).mean().backward()
            for_actor.step()
            (for_critic if fixed else for_actor).zero_grad()
            error = advantage.square().mean()
            error.backward()
            for_critic.step()
            errors.append(error.item())
        return errors

    return model, [for_actor, for_critic], train


@faulty_run("not_updated", parameters=("0.weight",), onset=(29, 65))
def backbone_thawed_outside_the_optimizer(fixed=False):
    """The optimizer took only what was trainable at first. The thawed filters stay as they were."""
    model = nn.Sequential(nn.Conv2d(1, 4, 6), nn.Tanh(), nn.Flatten(), nn.Linear(4, 6))
    model[0].requires_grad_(False)
    optimizer = AdamW([p for p in model.parameters() if p.requires_grad], 0.02)
    fit = fitting(model, pictures(6), F.cross_entropy)

    def loss(step):
        if step == 30:
            model[0].requires_grad_(True)
            if fixed:
                optimizer.add_param_group({"params": list(model[0].parameters())})
        return fit(step)

    return loop(model, optimizer, loss, 150)


@faulty_run("not_updated", parameters=("embed.weight",), onset=(39, 75))
def vocabulary_grown_midway(fixed=False):
    """New tokens get a new, larger table, while the optimizer keeps the old one."""
    model = nn.ModuleDict({"embed": nn.Embedding(10, 6), "out": nn.Linear(6, 5)})
    optimizer, tags = Adam(model.parameters(), 0.02), torch.randint(5, (60,))

    def loss(step):
        table = model["embed"]
        if step == 40:
            table.weight = nn.Parameter(torch.cat([table.weight.data, 0.02 * torch.randn(50, 6)]))
            table.num_embeddings = 60
            if fixed:
                optimizer.add_param_group({"params": [table.weight]})
        tokens = torch.randint(table.num_embeddings, (48,))
        return F.cross_entropy(model["out"](table(tokens)), tags[tokens])

    return loop(model, optimizer, loss, 160)


@faulty_run("not_updated", parameters=("users.weight", "films.weight"), onset=(0, 35))
def bfloat16_factors_under_plain_sgd(fixed=False):
    """Tables of unit-sized entries were cast to bfloat16, where nearly every update rounds away."""
    model = nn.ModuleDict({"users": nn.Embedding(12, 4), "films": nn.Embedding(12, 4)})
    for table in model.values():
        nn.init.uniform_(table.weight, 1.05, 1.5)
    model.to(torch.float32 if fixed else torch.bfloat16)
    ratings = 5.6 + 0.1 * torch.randn(12, 1) + 0.1 * torch.randn(1, 12)
    index = torch.arange(12)

    def loss(step):
        guess = model["users"](index) @ model["films"](index).T
        return F.mse_loss(guess.float(), ratings + 0.05 * torch.randn(12, 12))

    return loop(model, SGD(model.parameters(), 0.005), loss, 400)


@faulty_run("disconnected", parameters=("encoder.0.weight", "encoder.2.weight"), onset=(15, 45))
def feature_cache_outlives_the_first_epoch(fixed=False):
    """A cache meant for a frozen encoder serves stale features from the second epoch on."""
    model = nn.ModuleDict({"encoder": mlp(12, 16, 6), "head": nn.Linear(6, 4)})
    draw, cache = linear_data(12, 4), {}
    batches = [draw() for _ in range(16)]

    def loss(step):
        x, y = batches[step % 16]
        features = cache.get(step % 16)
        if features is None or fixed:
            features = model["encoder"](x)
            cache[step % 16] = features.detach()
        return F.mse_loss(model["head"](features), y)

    return loop(model, Adam(model.parameters(), 5e-3), loss, 190)


@faulty_run("vanishing", "blocked", parameters=("encoder.weight",), onset=(12, 90))
def code_temperature_annealed_without_a_floor(fixed=False):
    """The softmax over a codebook turns one-hot long before the encoder has learnt to use it."""
    model = nn.ModuleDict({"encoder": nn.Linear(10, 8), "codes": nn.Linear(8, 10)})
    centres = torch.randn(8, 10)

    def loss(step):
        x = centres[torch.randint(8, (32,))] + 0.02 * torch.randn(32, 10)
        temperature = max(0.8**step, 0.5 if fixed else 1e-8)
        return F.mse_loss(model["codes"]((model["encoder"](x) / temperature).softmax(1)), x)

    return loop(model, SGD(model.parameters(), 0.5, momentum=0.8), loss, 170)


@faulty_run("blocked", parameters=("spread.weight", "spread.bias"), onset=(12, 110))
def log_sigma_stuck_beyond_its_clamp(fixed=False):
    """An easy first phase drives log sigma past the clamp. It cannot return as the noise grows."""
    model = nn.ModuleDict({"mean": nn.Linear(4, 1), "spread": nn.Linear(4, 1)})
    nn.init.zeros_(model["spread"].weight)
    nn.init.constant_(model["spread"].bias, 1.5)
    truth = 0.3 * torch.randn(4, 1)

    def loss(step):
        x, noise = 0.7 + 0.6 * torch.rand(32, 4), min(0.9, 0.15 * 1.03 ** max(0, step - 50))
        y = x @ truth + noise * torch.randn(32, 1)
        raw = model["spread"](x)
        log_sigma = raw if fixed else raw.clamp(min=-1)
        misfit = ((model["mean"](x) - y) / log_sigma.exp()).square() / 2
        return (misfit + log_sigma).mean() - math.log(noise)

    return loop(model, Adam(model.parameters(), 0.02), loss, 170)


# Healthy


@healthy_run
def convnet_with_cosine_restarts():
    """The rate sinks to almost nothing and leaps back every 30 steps."""
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5))
    optimizer = SGD(model.parameters(), 0.05, momentum=0.9, nesterov=True)
    loss = fitting(model, pictures(5, noise=1.3), F.cross_entropy)
    return loop(model, optimizer, loss, 120, lambda s: (1 + math.cos(math.pi * (s % 30) / 30)) / 2)


@healthy_run
def three_tasks_in_a_row():
    """Each task is learnt almost perfectly, so each change sends the gradient leaping."""
    model = mlp(6, 24, 2, act=nn.SiLU)
    tasks = [fitting(model, linear_data(6, 2, noise=0.02)) for _ in range(3)]
    optimizer = SGD(model.parameters(), 0.1, momentum=0.8)
    return loop(model, optimizer, lambda step: tasks[step // 80](step), 240)


@healthy_run
def layers_frozen_one_after_another():
    """Lower layers are frozen on purpose once they have settled, and stay in the optimizer."""
    model = mlp(8, 16, 16, 16, 4, act=nn.GELU)
    fit = fitting(model, blobs(8, 4), F.cross_entropy)

    def loss(step):
        if step in (50, 80, 110):
            model[2 * (50, 80, 110).index(step)].requires_grad_(False)
        return fit(step)

    return loop(model, AdamW(model.parameters(), 0.01), loss, 160)


@healthy_run
def sparse_table_with_a_long_tail():
    """Sparse gradients touch a few of 2000 rows, and a second optimizer has the dense head."""
    model = nn.ModuleDict({"table": nn.Embedding(2000, 8, sparse=True), "head": nn.Linear(8, 3)})
    optimizers = [
        SparseAdam(model["table"].parameters(), 0.1),
        Adagrad(model["head"].parameters(), 0.1),
    ]
    frequency, tags = torch.arange(1.0, 2001) ** -1.6, torch.randint(3, (2000,))

    def train():
        losses = []
        for _ in range(120):
            tokens = torch.multinomial(frequency, 32, replacement=True)
            model.zero_grad()
            loss = F.cross_entropy(model["head"](model["table"](tokens)), tags[tokens])
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
            losses.append(loss.item())
        return losses

    return model, optimizers, train


@healthy_run
def heavy_tailed_importance_weights():
    """Now and then a batch weighs dozens of times the usual. Clipping absorbs it."""
    model, draw = mlp(8, 24, 2), linear_data(8, 2)
    weights = (1.5 * torch.randn(180)).exp()

    def loss(step):
        x, y = draw()
        return weights[step] * F.mse_loss(model(x), y)

    return loop(model, Adam(model.parameters(), 5e-3), loss, 180, clip=0.5)


@healthy_run
def hinge_loss_reaches_exactly_zero():
    """Once every margin is met, the loss and all gradients are exactly zero."""
    model, labels = mlp(6, 16, 3), torch.arange(48) % 3
    x = 1.5 * torch.randn(3, 6)[labels] + 0.4 * torch.randn(48, 6)
    optimizer = SGD(model.parameters(), 0.05, momentum=0.9)
    return loop(model, optimizer, lambda _: F.multi_margin_loss(model(x), labels), 200)


@healthy_run
def lbfgs_with_a_line_search():
    """Each step calls its closure several times, at trial points that may be far off."""
    model, x = mlp(1, 12, 1, act=nn.Tanh), torch.linspace(-2, 2, 48)[:, None]
    optimizer = LBFGS(model.parameters(), max_iter=3, history_size=6, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), (2 * x).sin())
        loss.backward()
        return loss

    return model, optimizer, lambda: [optimizer.step(closure).item() for _ in range(40)]


@healthy_run
def mean_teacher_inside_the_model():
    """The teacher is never given a gradient or an optimizer. It follows the student by average."""
    student, draw = mlp(8, 24, 4), blobs(8, 4)
    model = nn.ModuleDict({"student": student, "teacher": copy.deepcopy(student)})

    def loss(step):
        (x, y), (unlabelled, _) = draw(), draw()
        with torch.no_grad():
            for slow, fast in zip(model["teacher"].parameters(), student.parameters(), strict=True):
                slow.lerp_(fast, 0.05)
            target = model["teacher"](unlabelled).softmax(1)
        guess = student(unlabelled + 0.2 * torch.randn_like(unlabelled)).softmax(1)
        return F.cross_entropy(student(x), y) + min(3, step / 20) * F.mse_loss(guess, target)

    return loop(model, Adam(student.parameters(), 0.01), loss, 130)


@healthy_run
def stochastic_depth_skips_whole_blocks():
    """The last block runs on one step in five, and has no gradient on the others."""
    blocks = nn.ModuleList(mlp(8, 12, 8) for _ in range(4))
    model, draw = nn.ModuleDict({"blocks": blocks, "out": nn.Linear(8, 4)}), blobs(8, 4)

    def loss(step):
        x, y = draw()
        for block, survival in zip(blocks, (0.9, 0.6, 0.4, 0.2), strict=True):
            if torch.rand(()) < survival:
                x = x + block(x)
        return F.cross_entropy(model["out"](x), y)

    return loop(model, Adam(model.parameters(), 0.01), loss, 140)


@healthy_run
def reinforce_with_rare_rewards():
    """At first many batches earn nothing, so their gradient is exactly 0. Reports the miss rate."""
    model, best = mlp(3, 16, 12, act=nn.Tanh), torch.tensor([7, 2, 10])
    optimizer = Adam(model.parameters(), 0.01)

    def train():
        misses = []
        for _ in range(220):
            state = torch.randint(3, (12,))
            policy = model(F.one_hot(state, 3).float()).log_softmax(1)
            action = torch.multinomial(policy.detach().exp(), 1)
            reward = (action == best[state, None]).float()
            optimizer.zero_grad()
            (-(reward - reward.mean()) * policy.gather(1, action)).mean().backward()
            optimizer.step()
            misses.append(1 - reward.mean().item())
        return misses

    return model, optimizer, train
