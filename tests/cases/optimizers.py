"""Faulty optimizers, each beside its mended twin. The labels are model-labelled.

A case is a function from `faulty` to an optimizer class. `CASES` gives the kind of warning that
the faulty one must get; the mended one must get none.
"""

from collections import deque

import numpy as np
import torch

CASES = {}
_EVERYTHING_SEEN = []


def case(kind):
    def register(make):
        CASES[make.__name__] = kind, make
        return make

    return register


class Base(torch.optim.Optimizer):
    """Plain descent along `direction`."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    def each(self):
        for group in self.param_groups:
            yield from ((group, p) for p in group["params"] if p.grad is not None)

    @torch.no_grad()
    def step(self, closure=None):
        for group, p in self.each():
            p.sub_(self.direction(p, p.grad, self.state[p]), alpha=group["lr"])

    def direction(self, p, g, state):
        return g


def along(direction):
    return type("Custom", (Base,), {"direction": lambda self, *args: direction(*args)})


def average(state, name, value, beta=0.9):
    state[name] = beta * state.get(name, 0) + (1 - beta) * value
    return state[name]


@case("nonfinite")
def missing_eps(faulty):
    return along(lambda p, g, s: g / (average(s, "v", g * g).sqrt() + (0 if faulty else 1e-8)))


@case("nonfinite")
def normalised_by_a_zero_norm(faulty):
    return along(lambda p, g, s: g / (g.norm() + (0 if faulty else 1e-12)))


@case("nonfinite")
def guards_the_tensor_but_not_its_rows(faulty):
    def direction(p, g, s):
        rows = g.norm(dim=-1, keepdim=True)
        return g if not g.any() else g / (rows if faulty else rows.clamp(min=1e-12))

    return along(direction)


@case("nonfinite")
def fourth_power_overflows(faulty):
    return along(lambda p, g, s: g**4 * g.sign() / (g**4 + 1e-4) if faulty else g.tanh())


@case("nonfinite")
def exponential_overflows(faulty):
    return along(lambda p, g, s: (g.exp() - 1) / (g.exp() + 1) if faulty else (g / 2).tanh())


@case("nonfinite")
def momentum_in_half_precision(faulty):
    return along(lambda p, g, s: average(s, "m", g.half() if faulty else g).float())


@case("nonfinite")
def variance_goes_negative(faulty):
    def direction(p, g, s):
        variance = average(s, "v", g * g, 0.999) - average(s, "m", g) ** 2
        return g / ((variance if faulty else variance.abs()).sqrt() + 1)

    return along(direction)


@case("error")
def reads_a_missing_gradient(faulty):
    class Custom(Base):
        def each(self):
            if not faulty:
                return super().each()
            return ((group, p) for group in self.param_groups for p in group["params"])

        def direction(self, p, g, state):
            return g.clamp(-1, 1)

    return Custom


@case("error")
def state_made_only_at_the_first_step(faulty):
    class Custom(Base):
        @torch.no_grad()
        def step(self, closure=None):
            first = not self.param_groups[0].get("begun")
            self.param_groups[0]["begun"] = True
            for group, p in self.each():
                if first if faulty else "m" not in self.state[p]:
                    self.state[p]["m"] = torch.zeros_like(p)
                p.sub_(self.state[p]["m"].lerp_(p.grad, 0.1), alpha=group["lr"])

    return Custom


@case("error")
def divides_by_a_python_zero(faulty):
    return along(lambda p, g, s: g * (1 / (g.norm().item() + (0 if faulty else 1e-12))))


@case("error")
def table_of_rates_runs_out(faulty):
    rates = [1.0] * 150

    def direction(p, g, s):
        s["t"] = s.get("t", 0) + 1
        return g * rates[s["t"] if faulty else min(s["t"], 149)]

    return along(direction)


def _latching(faulty, stops, decay=0.0):
    def direction(p, g, s):
        s["stopped"] = stops(g, s) or (faulty and s.get("stopped", False))
        return decay * p + (0 if s["stopped"] else g)

    return along(direction)


@case("frozen")
def stops_at_a_zero_gradient(faulty):
    return _latching(faulty, lambda g, s: not g.any())


@case("frozen")
def stops_at_a_tiny_gradient_but_decays(faulty):
    return _latching(faulty, lambda g, s: 0 < g.abs().max().item() < 1e-8, decay=0.5)


@case("frozen")
def loses_patience(faulty):
    def stops(g, s):
        s["quiet"] = s.get("quiet", 0) + 1 if g.norm() < 1e-7 else 0
        return s["quiet"] > 20

    return _latching(faulty, stops)


@case("frozen")
def scale_only_shrinks(faulty):
    def direction(p, g, s):
        s["scale"] = min(s.get("scale", 1.0) if faulty else 1.0, g.norm().item())
        return s["scale"] * g.sign()

    return along(direction)


@case("frozen")
def prunes_weights_with_zero_gradient(faulty):
    def direction(p, g, s):
        partly = g.any() and faulty
        s["mask"] = s.get("mask", 1.0) * ((g != 0) if partly else torch.ones_like(g))
        return s["mask"] * g

    return along(direction)


@case("frozen")
def rate_decays_to_nothing(faulty):
    def direction(p, g, s):
        s["t"] = s.get("t", 0) + 1
        return g * max(1 - s["t"] / 600, 0 if faulty else 0.1)

    return along(direction)


@case("frozen")
def never_steps(faulty):
    return along(lambda p, g, s: g * (not faulty))


@case("frozen")
def returns_at_a_missing_gradient(faulty):
    class Custom(Base):
        def each(self):
            for group in self.param_groups:
                for p in group["params"]:
                    if p.grad is not None:
                        yield group, p
                    elif faulty:
                        return

    return Custom


@case("frozen")
def drops_a_parameter_with_no_gradient(faulty):
    class Custom(Base):
        def each(self):
            for group in self.param_groups:
                for p in group["params"]:
                    gone = faulty and self.state[p].get("gone")
                    self.state[p]["gone"] = gone or p.grad is None
                    if not self.state[p]["gone"]:
                        yield group, p

    return Custom


def _keeping(keep):
    def direction(p, g, s):
        keep(g, s)
        return g

    return along(direction)


@case("leak")
def history_in_the_state(faulty):
    most = None if faulty else 500
    return _keeping(lambda g, s: s.setdefault("seen", {"g": deque(maxlen=most)})["g"].append(g))


@case("leak")
def history_in_a_global(faulty):
    def keep(g, s):
        _EVERYTHING_SEEN.append(g.clone())
        if not faulty and len(_EVERYTHING_SEEN) > 170:
            _EVERYTHING_SEEN.clear()

    return _keeping(keep)


@case("leak")
def arrays_in_a_closure(faulty):
    log = deque(maxlen=None if faulty else 20)
    return _keeping(lambda g, s: log.append(np.array(g.tolist())))


@case("leak")
def tensor_that_grows(faulty):
    def keep(g, s):
        norms = torch.cat([s.get("norms", g.new_zeros(0)), g.abs().max().view(1)])
        s["norms"] = norms if faulty else norms[-50:].clone()

    return _keeping(keep)


@case("leak")
def rare_snapshots(faulty):
    def keep(g, s):
        s["t"] = s.get("t", 0) + 1
        if s["t"] % 100 == 0:
            s["snapshots"] = [*s.get("snapshots", [])[0 if faulty else -2 :], g.clone()]

    return _keeping(keep)


@case("leak")
def average_holds_a_graph(faulty):
    class Custom(Base):
        def step(self, closure=None):
            for group, p in self.each():
                average(self.state[p], "weights", p if faulty else p.detach())
                p.data.sub_(p.grad, alpha=group["lr"])

    return Custom


@case("leak")
def sums_the_closures_loss(faulty):
    class Custom(Base):
        total = 0.0

        def step(self, closure=None):
            if closure is not None:
                self.total = self.total + (closure() if faulty else closure().item())
            super().step()

    return Custom


@case("resume")
def momentum_outside_the_state(faulty):
    class Custom(Base):
        def direction(self, p, g, state):
            aside = vars(self).setdefault("momentum", {}).setdefault(p, {})
            return average(aside if faulty else state, "m", g)

    return Custom


def _counting(faulty, scale):
    class Custom(Base):
        def step(self, closure=None):
            home = vars(self) if faulty else self.param_groups[0]
            home["count"] = home.get("count", 0) + 1
            for _, p in self.each():
                p.grad.mul_(scale(home["count"]))
            super().step()

    return Custom


@case("resume")
def count_outside_the_state(faulty):
    return _counting(faulty, lambda count: 1 / (1 - 0.9**count))


@case("resume")
def count_that_matters_late(faulty):
    return _counting(faulty, lambda count: 1 if count < 200 else 0.5)


@case("resume")
def load_forgets_the_state(faulty):
    class Custom(torch.optim.Adam):
        def load_state_dict(self, saved):
            super().load_state_dict({**saved, "state": {}} if faulty else saved)

    return Custom


@case("resume")
def generator_not_saved(faulty):
    class Custom(Base):
        def direction(self, p, g, state):
            generator = vars(self).setdefault("generator", torch.Generator().manual_seed(1))
            return g + 0.1 * torch.randn(g.shape, generator=generator if faulty else None).to(g)

    return Custom
