"""Controls that know their own value, and say beside themselves when it is invalid."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from html import escape
from typing import Any

import ipywidgets

Parser = Callable[[str], Any]


class Field(ipywidgets.VBox):
    def __init__(self, body: ipywidgets.Widget, controls: list[ipywidgets.Widget]) -> None:
        self.controls, self.problem = controls, ""
        self._note = ipywidgets.HTML(_dom_classes=["gradviz-problem"])
        super().__init__([body, self._note], _dom_classes=["gradviz-field"])
        self.on_change(self.check)
        self.check()

    def read(self) -> Any:
        """The setting. Raises `ValueError` with a few words on what is wanted instead."""
        return self.controls[0].value

    def on_change(self, act: Callable[[], object]) -> None:
        for control in self.controls:
            control.observe(lambda _: act(), "value")

    def show(self, visible: bool) -> None:
        self.layout.display = None if visible else "none"
        self.check()

    def check(self) -> None:
        try:
            self.problem = ""
            if self.layout.display != "none":
                self.read()
        except ValueError as error:
            self.problem = str(error)
        self._note.value = escape(self.problem)
        (self.add_class if self.problem else self.remove_class)("gradviz-invalid")


class Entry(Field):
    def __init__(self, label: str, value: Any, parse: Parser, blank: str = "") -> None:
        """With a word for `blank`, it may be left empty, which reads as None."""
        self._parse, self._blank = parse, blank
        listed = value if isinstance(value, list | tuple) else [] if value is None else [value]
        text = ipywidgets.Text(", ".join(map(str, listed)), description=label, placeholder=blank)
        super().__init__(text, [text])

    def read(self) -> Any:
        text = self.controls[0].value.strip()
        return None if self._blank and not text else self._parse(text)


def choice(
    label: str, options: Mapping[str, Any] | Iterable[Any], value: Any, wide: bool = False
) -> Field:
    pairs = (
        list(options.items()) if isinstance(options, Mapping) else [(str(o), o) for o in options]
    )
    if value not in [option for _, option in pairs]:
        offered = ", ".join(repr(option) for _, option in pairs)
        raise ValueError(f"{label} takes one of {offered}, but got {value!r}.")
    menu = ipywidgets.Dropdown(options=pairs, value=value, description=label)
    field = Field(menu, [menu])
    return field.add_class("gradviz-wide") if wide else field


def slider(label: str, options: Iterable[Any], value: Any) -> Field:
    control = ipywidgets.SelectionSlider(
        options=list(options), value=value, description=label, continuous_update=False
    )
    return Field(control, [control]).add_class("gradviz-slider")


def switch(label: str, value: bool) -> Field:
    box = ipywidgets.Checkbox(bool(value), description=label, indent=False)
    return Field(box, [box]).add_class("gradviz-switch")


class Ticks(Field):
    """Reads as the list of ticked names."""

    def __init__(self, label: str, groups: Mapping[str, Iterable[str]], ticked: Iterable[str]):
        """A group with a name gets a box of its own, which ticks all of it."""
        chosen, rows = set(ticked), []
        self.boxes: dict[str, ipywidgets.Checkbox] = {}
        for group, names in groups.items():
            members = {name: _box(name, name in chosen) for name in names}
            self.boxes |= members
            heads = [_head(group, list(members.values()))] if group else []
            if members:
                rows.append(
                    ipywidgets.Box([*heads, *members.values()], _dom_classes=["gradviz-row"])
                )
        title = ipywidgets.Label(label, _dom_classes=["gradviz-label"])
        body = ipywidgets.VBox([title, ipywidgets.Box(rows, _dom_classes=["gradviz-row"])])
        super().__init__(body, list(self.boxes.values()))
        self.add_class("gradviz-ticks")

    def read(self) -> list[str]:
        if not (ticked := [name for name, box in self.boxes.items() if box.value]):
            raise ValueError("Tick at least one.")
        return ticked


def _box(name: str, ticked: bool) -> ipywidgets.Checkbox:
    return ipywidgets.Checkbox(ticked, description=name, indent=False)


def _head(group: str, members: list[ipywidgets.Checkbox]) -> ipywidgets.Checkbox:
    head = _box(group, all(box.value for box in members)).add_class("gradviz-head")
    following = False

    def lead(change: Any) -> None:
        for box in () if following else members:
            box.value = change.new

    def follow(_: object) -> None:
        nonlocal following
        following, head.value = True, all(box.value for box in members)
        following = False

    head.observe(lead, "value")
    for box in members:
        box.observe(follow, "value")
    return head


def whole(least: int = 1, most: int = 10**8) -> Parser:
    def parse(text: str) -> int:
        value = _number(text)
        if not least <= value <= most or value != int(value):
            raise ValueError(f"A whole number from {least} to {most:,}.")
        return int(value)

    return parse


def positive(text: str) -> float:
    if not 0 < (value := _number(text)) < math.inf:
        raise ValueError("A number above 0.")
    return value


def not_negative(text: str) -> float:
    if not 0 <= (value := _number(text)) < math.inf:
        raise ValueError("A number, 0 or more.")
    return value


def shape(text: str) -> tuple[int, ...]:
    sizes = [_number(part) for part in re.split(r"[\s,x×]+", text.strip("(), "))]
    if not all(1 <= size < math.inf and size == int(size) for size in sizes):
        raise ValueError("Sizes, such as 64, 32.")
    if math.prod(sizes) > 1e8:
        raise ValueError("At most 1e8 elements.")
    return tuple(map(int, sizes))


def rates(text: str) -> list[float]:
    return [positive(part) for part in re.split(r"[\s,]+", text.strip("[], "))]


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
