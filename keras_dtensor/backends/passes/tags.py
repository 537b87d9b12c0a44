"""Tags: name scopes that say which devices, layer, call or micro-batch an op belongs to.

Both frameworks give an op's name scope to its gradient too, and XLA keeps it in the HLO.
"""

from __future__ import annotations

import re

from ...sharding.sites import Devices

# Stands for the mesh of the model's distribution.
HOME: Devices = ()
# On an array of the batch, for micro-batches to cut.
ROWS = "kd_batch_rows"
# On code that treats examples independently. An `any` or `all` over them only skips work.
ROWS_APART = "kd_rows_apart"
# On a maximum over rows that only says how much work may be skipped, so a micro-batch may
# use its own maximum.
ONLY_SKIPS = "kd_only_skips"
# On a barrier that only orders work to save memory, and that no number depends on.
ORDERS = "kd_orders"

_TAG = re.compile(r"kd_site(\d+)")
_LAYER = re.compile(r"kd_layer(\d+)")
_CALL = re.compile(r"kd_call(\d+)")
_PART = re.compile(r"kd_part(\d+)")
_ANY = re.compile(f"kd_(?:layer|call|site|part)\\d+|{ROWS_APART}|{ONLY_SKIPS}|{ORDERS}")
_known: list[Devices] = []


def name(devices: Devices) -> str:
    """Return the tag for ops that run on `devices`."""
    if devices not in _known:
        _known.append(devices)
    return f"kd_site{_known.index(devices)}"


def read(scope: str) -> Devices | None:
    """Return the devices of the innermost such tag in an op's name scope."""
    numbers = _TAG.findall(scope)
    return _known[int(numbers[-1])] if numbers else None


def layer(number: int) -> str:
    """Return a layer's tag. It has a number, since a cached program may outlive automatic names."""
    return f"kd_layer{number}"


def read_layer(scope: str) -> int | None:
    numbers = _LAYER.findall(scope)
    return int(numbers[-1]) if numbers else None


def call(number: int) -> str:
    """Return the tag of one call of a layer, by which a step is cut into blocks."""
    return f"kd_call{number}"


def read_call(scope: str) -> int | None:
    numbers = _CALL.findall(scope)
    return int(numbers[-1]) if numbers else None


def part(number: int) -> str:
    """Return the tag for the ops that slice an inexact micro-batch out of the batch."""
    return f"kd_part{number}"


def read_part(scope: str) -> int | None:
    found = _PART.search(scope)
    return int(found[1]) if found else None


def only(scope: str) -> str:
    """Reduce a name scope to its innermost tag of each kind. The result may be empty."""
    innermost = {tag.rstrip("0123456789"): tag for tag in _ANY.findall(scope)}
    return "".join(f"{tag}/" for tag in innermost.values())


def without_layers(scope: str) -> str:
    return re.sub(r"kd_(?:layer|call)\d+/?", "", scope)
