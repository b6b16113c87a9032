"""Yet more faulty runs, each with a fixed twin, and healthy runs. Labels are model-labelled."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.optim import SGD, Adadelta, Adam, Adamax, AdamW, NAdam, RAdam, RMSprop

from run import faulty_run, healthy_run
from runs import blobs, fitting, linear_data, loop, mlp


def waves(classes, count=16, noise=0.7):
    """A function that draws noisy copies of one signal of length 12 for each class."""
    templates = torch.randn(classes, 1, 12)

    def draw():
        labels = torch.randint(classes, (count,))
        return templates[labels] + noise * torch.randn(count, 1, 12), labels

    return draw


class Variational(nn.Module):
    """A small VAE. Returns the reconstruction and the KL term."""

    def __init__(self, features, latent=3):
        super().__init__()
        self.encoder = nn.Linear(features, 2 * latent)
        self.decoder = mlp(latent, 16, features)

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, 1)
        z = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        kl = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        return self.decoder(z), kl


class Lookup(nn.Module):
    """One attention head, which must find the marked item among five and report its value."""

    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(4, 8), nn.Linear(4, 8)
        self.value = nn.Linear(4, 3)

    def forward(self, x):
        scores = self.query(x[:, :1]) @ self.key(x).mT / math.sqrt(8)
        return (scores.softmax(-1) @ self.value(x)).squeeze(1)


def marked_items(count=24):
    values, marked = torch.randn(count, 5, 3), torch.randint(5, (count,))
    x = torch.cat([values, 2.0 * F.one_hot(marked, 5)[..., None]], -1)
    return x, values[torch.arange(count), marked]


# Faulty


@faulty_run("nonfinite", parameters=("decoder.2.weight", "encoder.weight"), onset=(90, 130))
def handwritten_cross_entropy_in_a_vae(fixed=False):
    """The decoder grows so sure of a pixel that its sigmoid is exactly 1, and 0 meets log 0."""
    model, patterns = Variational(12), torch.randint(2, (4, 12)).float()

    def loss(step):
        x = patterns[torch.randint(4, (24,))]
        logits, kl = model(x)
        if fixed:
            return F.binary_cross_entropy_with_logits(logits, x, reduction="sum") / 24 + 0.1 * kl
        p = logits.sigmoid()
        return -(x * p.log() + (1 - x) * (1 - p).log()).sum() / 24 + 0.1 * kl

    return loop(model, Adam(model.parameters(), 0.01), loss, 150)


@faulty_run("exploding", parameters=("0.weight", "2.weight"), onset=(0, 130))
def q_values_bootstrap_without_bound(fixed=False):
    """The target sums over next actions where it should take the best. Clipping hides the climb."""
    model, payoffs = mlp(4, 24, 3, act=nn.LeakyReLU), 0.5 * torch.randn(4, 3)

    def loss(step):
        state, following = torch.randn(2, 32, 4)
        action = torch.randint(3, (32, 1))
        with torch.no_grad():
            future = model(following)
            future = future.amax(1, keepdim=True) if fixed else future.sum(1, keepdim=True)
        target = (0.5 + state @ payoffs).gather(1, action) + 0.7 * future
        return F.mse_loss(model(state).gather(1, action), target)

    return loop(model, RMSprop(model.parameters(), 0.01), loss, 180, clip=10.0)


@faulty_run("not_zeroed", parameters=("rnn.weight_ih_l0", "out.weight"), onset=(0, 45))
def zero_grad_indented_once_per_epoch(fixed=False):
    """The gradients are cleared at the top of each epoch, and pile up over its 40 batches."""
    model = nn.ModuleDict({"rnn": nn.RNN(2, 10), "out": nn.Linear(10, 1)})
    optimizer = SGD(model.parameters(), 0.02, momentum=0.7)

    def train():
        losses = []
        for _ in range(3):
            optimizer.zero_grad()
            for _ in range(40):
                x = torch.randn(4, 24, 2)
                if fixed:
                    optimizer.zero_grad()
                guess = model["out"](model["rnn"](x)[0][-1])
                loss = F.mse_loss(guess, x[-1, :, :1] - 0.5 * x[-2, :, 1:])
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
        return losses

    return model, optimizer, train


@faulty_run("not_updated", parameters=("key.weight", "value.weight"), onset=(19, 55))
def checkpoint_restored_by_assignment(fixed=False):
    """Rolling back with assign=True puts in new parameters, of which the optimizer has none."""
    model, saved = Lookup(), {}
    fit = fitting(model, marked_items)

    def loss(step):
        if step == 15:
            saved.update({name: value.clone() for name, value in model.state_dict().items()})
        if step == 20:
            model.load_state_dict(saved, assign=not fixed)
        return fit(step)

    return loop(model, NAdam(model.parameters(), 0.01), loss, 140)


@faulty_run("vanishing", parameters=("0.weight", "2.weight"), onset=(5, 110))
def coupled_weight_decay_erases_the_network(fixed=False):
    """A decay chosen for AdamW is given to Adam. The layers shrink to 0, and the signal too."""
    model = mlp(8, 16, 16, 16, 4, act=nn.Tanh)
    optimizer = (AdamW if fixed else Adam)(model.parameters(), 0.01, weight_decay=0.3)
    return loop(model, optimizer, fitting(model, linear_data(8, 4)), 160)


@faulty_run("spike", "exploding", onset=(39, 43))
def one_batch_in_raw_sensor_units(fixed=False):
    """One batch skips normalisation. Momentum carries the blow on, and the loss never recovers."""
    model = nn.Sequential(nn.Conv1d(1, 3, 5), nn.Flatten(), nn.Linear(24, 8), nn.Tanh())
    model = nn.ModuleDict({"body": model, "head": nn.Linear(8, 4), "skip": nn.Linear(12, 4)})
    draw = waves(4)

    def loss(step):
        x, y = draw()
        if step == 40 and not fixed:
            x = 2048 + 600 * x
        return F.cross_entropy(model["head"](model["body"](x)) + model["skip"](x.flatten(1)), y)

    return loop(model, SGD(model.parameters(), 0.03, momentum=0.9), loss, 130)


@faulty_run("blocked", parameters=("body.0.weight", "body.2.weight"), onset=(24, 55))
def quantisation_switched_on_without_a_bypass(fixed=False):
    """From step 25 the activations are rounded, with no straight-through estimator."""
    model = nn.ModuleDict({"body": mlp(12, 16, 6), "head": nn.Linear(6, 4)})
    draw = linear_data(12, 4)

    def loss(step):
        x, y = draw()
        hidden = model["body"](x)
        if step >= 25:
            rounded = (16 * hidden).round() / 16
            hidden = hidden + (rounded - hidden).detach() if fixed else rounded
        return F.mse_loss(model["head"](hidden), y)

    return loop(model, Adamax(model.parameters(), 8e-3), loss, 190)


@faulty_run("disconnected", parameters=("boxes.weight", "boxes.bias"), onset=(19, 50))
def loss_balancing_turns_a_term_into_a_number(fixed=False):
    """After warm-up the terms are rebalanced, and one is taken from the log as a plain float."""
    heads = {"classes": nn.Linear(16, 4), "boxes": nn.Linear(16, 2)}
    model = nn.ModuleDict({"trunk": nn.Linear(8, 16), **heads})
    draw, truth = blobs(8, 4), 0.6 * torch.randn(8, 2)

    def loss(step):
        x, y = draw()
        hidden = model["trunk"](x).relu()
        named = F.cross_entropy(model["classes"](hidden), y)
        placed = F.smooth_l1_loss(model["boxes"](hidden), x @ truth)
        if step < 20:
            return named + placed
        return 0.5 * named + 1.5 * (placed if fixed else placed.item())

    return loop(model, AdamW(model.parameters(), 8e-3), loss, 160)


@faulty_run("not_updated", parameters=("G.0.weight", "G.2.weight"), onset=(0, 50))
def both_gan_optimizers_hold_the_discriminator(fixed=False):
    """G's optimizer was built from D's parameters. Reports how far off the fakes' mean lies."""
    model = nn.ModuleDict({"G": mlp(3, 12, 2), "D": mlp(2, 16, 1, act=nn.LeakyReLU)})
    for_d = Adam(model["D"].parameters(), 0.01, betas=(0.5, 0.9))
    for_g = Adam(model["G" if fixed else "D"].parameters(), 4e-3, betas=(0.5, 0.9))

    def train():
        errors = []
        for _ in range(110):
            real, fake = 1.5 + 0.7 * torch.randn(48, 2), model["G"](torch.randn(48, 3))
            model.zero_grad()
            on_real, on_fake = model["D"](torch.cat([real, fake.detach()])).chunk(2)
            ((on_real - 1).square() + on_fake.square()).mean().backward()
            for_d.step()
            model.zero_grad()
            (model["D"](fake) - 1).square().mean().backward()
            for_g.step()
            errors.append((fake.mean(0) - 1.5).norm().item())
        return errors

    return model, [for_d, for_g], train


@faulty_run("not_updated", parameters=("0.weight",), onset=(24, 60))
def model_cast_to_half_for_a_late_phase(fixed=False):
    """The model goes to bfloat16 as the rate drops, far from converged. The updates round away."""
    model, draw = mlp(6, 12, 3, act=nn.Tanh), linear_data(6, 3, count=64)
    for parameter in model.parameters():
        with torch.no_grad():
            parameter.copy_(parameter.sign() * (0.26 + parameter.abs() / 2))

    def loss(step):
        if step == 25 and not fixed:
            model.bfloat16()
        x, y = draw()
        return F.l1_loss(model(x.to(model[0].weight.dtype)).float(), y)

    return loop(model, SGD(model.parameters(), 0.05), loss, 300, lambda s: 1 if s < 25 else 0.1)


# Healthy


@healthy_run
def conv_bias_before_batch_norm():
    """Batch norm cancels the bias before it, whose gradient is mere rounding error all along."""
    model = nn.Sequential(
        nn.Conv1d(1, 6, 3), nn.BatchNorm1d(6), nn.ReLU(), nn.Flatten(), nn.Linear(60, 4)
    )
    optimizer = SGD(model.parameters(), 0.03, momentum=0.9)
    return loop(model, optimizer, fitting(model, waves(4, noise=1.0), F.cross_entropy), 130)


@healthy_run
def attention_annealed_to_a_standstill():
    """The rate ends at exactly 0 after convergence. Softmax ignores the key's bias throughout."""
    model = Lookup()
    optimizer, loss = AdamW(model.parameters(), 0.04), fitting(model, marked_items)
    return loop(model, optimizer, loss, 160, lambda s: max(0, 1 - s / 152) ** 2)


@healthy_run
def heads_take_turns_in_long_blocks():
    """Two data sets alternate every 25 steps, and the idle head's gradient is left at zero."""
    heads = nn.ModuleList([nn.Linear(24, 4), nn.Linear(24, 2)])
    model = nn.ModuleDict({"trunk": nn.Linear(8, 24), "heads": heads})
    tasks = [(blobs(8, 4), F.cross_entropy), (linear_data(8, 2), F.mse_loss)]
    optimizer = RMSprop(model.parameters(), 4e-3)

    def train():
        losses = []
        for step in range(200):
            turn = step // 25 % 2
            draw, criterion = tasks[turn]
            x, y = draw()
            optimizer.zero_grad(set_to_none=False)
            loss = criterion(heads[turn](model["trunk"](x).relu()), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return model, optimizer, train


@healthy_run
def bfloat16_with_float32_master_weights():
    """The optimizer holds float32 copies, which are written back to the model after each step."""
    model, draw = mlp(8, 16, 4).bfloat16(), blobs(8, 4)
    pairs = [(p, nn.Parameter(p.detach().float())) for p in model.parameters()]
    optimizer = Adam([master for _, master in pairs], 5e-3)

    def train():
        losses = []
        for _ in range(140):
            x, y = draw()
            model.zero_grad()
            loss = F.cross_entropy(model(x.bfloat16()).float(), y)
            loss.backward()
            for parameter, master in pairs:
                master.grad = parameter.grad.float()
            optimizer.step()
            with torch.no_grad():
                for parameter, master in pairs:
                    parameter.copy_(master)
            losses.append(loss.item())
        return losses

    return model, optimizer, train


@healthy_run
def probe_first_and_then_fine_tune():
    """The body joins at step 50, at a tenth of the head's rate, and the total norm jumps."""
    model = mlp(10, 24, 24, 3, act=nn.ELU)
    body, fit = model[:4].requires_grad_(False), fitting(model, linear_data(10, 3))
    groups = [{"params": model[4].parameters()}, {"params": body.parameters(), "lr": 2e-3}]

    def loss(step):
        if step == 50:
            body.requires_grad_(True)
        return fit(step)

    return loop(model, RAdam(groups, 0.02, betas=(0.9, 0.95)), loss, 160)


@healthy_run
def vae_with_cyclical_kl_weight():
    """The KL weight climbs from 0 and drops back every 40 steps. The gradients swing too."""
    model, mixing = Variational(10, latent=5), torch.randn(2, 10)

    def loss(step):
        x = torch.randn(32, 2) @ mixing + 0.05 * torch.randn(32, 10)
        rebuilt, kl = model(x)
        return (rebuilt - x).square().sum(1).mean() + 0.5 * min(1, step % 40 / 20) * kl

    return loop(model, Adam(model.parameters(), 0.01), loss, 150)


@healthy_run
def lstm_summed_over_growing_lengths():
    """The loss is summed over tokens, and a curriculum takes the length from 2 to 16."""
    model = nn.ModuleDict(
        {"embed": nn.Embedding(6, 6), "lstm": nn.LSTM(6, 12), "out": nn.Linear(12, 6)}
    )

    def loss(step):
        tokens = torch.randint(6, (2 ** (1 + step // 20), 12))
        logits = model["out"](model["lstm"](model["embed"](tokens))[0])
        return F.cross_entropy(logits[1:].flatten(0, 1), tokens[:-1].flatten(), reduction="sum")

    _, optimizer, train = loop(model, Adam(model.parameters(), 0.03), loss, 80)

    def train_reporting_per_token():
        return [total / (12 * (2 ** (1 + step // 20) - 1)) for step, total in enumerate(train())]

    return model, optimizer, train_reporting_per_token


@healthy_run
def critic_steps_thrice_for_each_generator_step():
    """A WGAN whose critic has clipped weights and an idle last bias. Reports the mean's error."""
    model = nn.ModuleDict({"G": nn.Linear(2, 2), "critic": mlp(2, 16, 1, act=nn.LeakyReLU)})
    generator, critic = model.values()
    for_critic, for_g = RMSprop(critic.parameters(), 0.01), RMSprop(generator.parameters(), 0.02)
    centre = torch.tensor([2.0, -1.5])

    def train():
        errors = []
        for _ in range(65):
            critic.requires_grad_(True)
            for _ in range(3):
                real, fake = centre + 0.5 * torch.randn(32, 2), generator(torch.randn(32, 2))
                for_critic.zero_grad()
                (critic(fake.detach()) - critic(real)).mean().backward()
                for_critic.step()
                for parameter in critic.parameters():
                    parameter.data.clamp_(-0.2, 0.2)
            critic.requires_grad_(False)
            for_g.zero_grad()
            (-critic(fake)).mean().backward()
            for_g.step()
            errors.append((generator.bias - centre).norm().item())
        return errors

    return model, [for_critic, for_g], train


@healthy_run
def sharpness_aware_double_backward():
    """Each step climbs along one gradient, takes a second one there, and returns to apply it."""
    model, draw = mlp(8, 16, 4), blobs(8, 4)
    optimizer = SGD(model.parameters(), 0.05, momentum=0.9)

    def train():
        losses = []
        for _ in range(130):
            x, y = draw()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
            climbs = [(p, 0.05 * p.grad / (norm + 1e-12)) for p in model.parameters()]
            for parameter, climb in climbs:
                parameter.data.add_(climb)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for parameter, climb in climbs:
                parameter.data.sub_(climb)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    return model, optimizer, train


@healthy_run
def pruned_in_rounds_while_training():
    """Three rounds of pruning leave a fifth of the weights. Pruned ones get no gradient."""
    model = mlp(8, 48, 4)
    fit = fitting(model, blobs(8, 4), F.cross_entropy)

    def loss(step):
        if step in (40, 70, 100):
            for layer in (model[0], model[2]):
                prune.l1_unstructured(layer, "weight", amount=0.4)
        return fit(step)

    return loop(model, Adadelta(model.parameters(), 2.0), loss, 160)
