"""Draws cases that are valid, and far from each other."""

import dataclasses
import functools
import itertools
import math
import operator
import os

import hypothesis
from hypothesis import strategies as st

from ..support import ON_TENSORFLOW
from . import actions, data, distributions, models, pair, training
from .cases import Case, Data, Net, Spread, Training, leaves

# A case differs from the simplest in at least this many fields.
DISTANCE = 11

# No case has both a feature of the first list and one of the second. See `features`.
CONFLICTS = [
    # What Keras can't build or do.
    ("sequential", "joined two_outputs tied_ids"),
    ("functional", "unbuilt"),
    ("subclassed", "clone stateful_rnn"),
    ("twice_in_a_sequential", "deepcopy"),
    ("tied_ids", "lora freeze regularised_head"),
    ("constrained", "lora_everywhere peft_lora qlora lora_disabled"),
    ("stateful_rnn", "short"),
    ("clipnorm", "global_clipnorm clipvalue"),
    ("global_clipnorm", "clipvalue"),
    ("mixed_on_tensorflow", "regularised regularised_head added_loss"),
    ("on_tensorflow", "float8"),  # if it is frozen
    # It goes on reading the variables that it was traced with.
    ("kept_tf_function", "qlora lora_everywhere peft_lora lora_disabled"),
    ("metric", "custom_step"),  # our custom steps update no metrics
    # A copy has the adapter merged into its kernel, or is a stock model without the custom step.
    ("lora lora_everywhere peft_lora qlora lora_disabled", "deepcopy clone"),
    ("clone", "custom_step"),
    # What the docs refuse.
    ("unbuilt", "stateful_rnn"),
    ("placed", "remat selective table pipeline"),
    ("on_dtensor", "packed_attention"),
    ("float8", "lora_everywhere peft_lora qlora lora_disabled freeze"),
    ("table", "accumulation ema jitted_step lora_everywhere peft_lora qlora lora_disabled"),
    ("placed", "jitted_step"),
    ("saved_plan", "scope"),
    # A quantised layer has other weights than those that the plan or the rules were made for.
    ("qlora", "saved_plan tensor_parallel drawn_layouts annotated"),
    ("view", "parts_beside_other_axes over_the_limit"),
    ("inexact_parts", "table stateful_rnn"),
    # Inexact parts give the whole batch's numbers only where all is a plain mean over the rows.
    (
        "inexact_parts",
        "across_examples random masked_ids masked_floats sum mean_with_sample_weight",
    ),
    ("inexact_parts", "fused_ignoring custom_step two_outputs"),
    # They sum a repeated id's gradients before squaring or clipping; stock TensorFlow does not.
    ("inexact_lookups", "adagrad adam amsgrad rmsprop clipnorm global_clipnorm clipvalue"),
    # A recurrent layer's state is not among what a checkpoint holds.
    ("stateful_rnn", "restore resume roll_back"),
    # In 16 bits, rounding may send a token to another expert than the reference's.
    ("mixed_bfloat16", "routes"),
    # Each process has two devices, and TensorFlow's reference for random values would need one.
    ("two_processes", "halves overlapping reversed_devices random odd_mesh"),
    ("one_process", "by_process"),
    # A table's updates are lazy, so with these they are not a dense weight's.
    ("table", "momentum adam amsgrad rmsprop weight_decay"),
]


def features(case: Case) -> set[str]:
    """Every name in a case, its parts' tags, and a few facts about it."""
    values = [v if isinstance(v, tuple) else [v] for v in leaves(case).values()]
    found = {name for name in itertools.chain(*values) if isinstance(name, str)}
    parts = models.parts_of(case.net)
    facts = {
        "joined": any(part.join is not models.chain for part in parts),
        "placed": case.net.placement != "unplaced",
        "twice_in_a_sequential": case.net.kind == "sequential" and "shared" in case.net.blocks,
        "short": case.data.short,
        "metric": case.training.metric,
        "custom_step": case.training.step != "stock_step",
        "mixed_on_tensorflow": ON_TENSORFLOW and case.net.precision != "float32",
        "inexact_lookups": ON_TENSORFLOW and {"ids", "inexact_parts"} <= found,
        "on_tensorflow": ON_TENSORFLOW,
        "kept_tf_function": ON_TENSORFLOW and found & {"layers_in_jit", "mixture_in_jit"},
        "on_dtensor": os.environ["KERAS_DTENSOR_ENGINE"] == "dtensor",
        "one_process": case.processes == 1,
        "two_processes": case.processes == 2,
        "parts_beside_other_axes": any(map(has_parts_beside_other_axes, spreads_in_use(case))),
        "odd_mesh": any(math.prod(spread.mesh) % 2 for spread in spreads_in_use(case)),
    }
    return found.union(*(part.tags for part in parts), (f for f, holds in facts.items() if holds))


def has_parts_beside_other_axes(spread: Spread) -> bool:
    """Whether it has exact micro-batches, and perhaps an axis that does not split the rows."""
    by_rows = spread.kind.startswith("zero_") or (
        spread.kind == "data_parallel" and not spread.mesh[1:]
    )
    return not by_rows and not {"two_parts", "three_parts"}.isdisjoint(spread.options)


def spreads_in_use(case: Case) -> list[Spread]:
    return [case.first, case.second][: 2 if set(case.actions) & set(actions.MOVING) else 1]


def is_valid(case: Case) -> bool:
    found = features(case)
    if any(found & set(some.split()) and found & set(others.split()) for some, others in CONFLICTS):
        return False
    for spread in case.first, case.second:
        if (
            "sequence_parallel" in spread.options
            and spread.kind not in distributions.WITH_SEQUENCES
        ):
            return False
        if spread.kind == "tensor_parallel" and len(spread.mesh) < 2:
            return False
    starts_with_a_run = bool(case.actions) and case.actions[0] in actions.RUNS.keys() - {"verify"}
    return case.data.short < case.data.batch and (starts_with_a_run or "unbuilt" not in found)


def one(*choices):
    """A repeated choice is more likely."""
    return st.sampled_from(choices)


def some(names, odds: int):
    """Each of the names, one time in `odds`."""
    flags = st.tuples(*(one(*[()] * (odds - 1), (name,)) for name in names))
    return flags.map(lambda drawn: sum(drawn, ()))


def spreads(devices: int):
    shapes = [
        shape
        for axes in (1, 2, 3)
        for shape in itertools.product(range(1, devices + 1), repeat=axes)
        if devices // 2 <= math.prod(shape) <= devices
    ]
    groups = [[shape for shape in shapes if len(shape) == axes] for axes in (1, 2, 3)]
    groups += [[shape for shape in shapes if max(shape) < math.prod(shape)]]  # two axes that split
    mesh = one(*filter(None, groups)).flatmap(st.sampled_from)
    kind = one(*distributions.KINDS, *distributions.WITH_SEQUENCES, "drawn_layouts")
    parts = one((), (), (), *((name,) for name in distributions.PARTS))
    options = st.builds(operator.add, some(distributions.OPTIONS, 4), parts)
    return st.builds(Spread, kind, mesh, one(*range(100)), options)


def action_lists():
    """Two to four actions, which train at least once and end with a run."""
    run, change = one(*actions.RUNS, "fit", "fit", "verify"), one(*actions.CHANGES, "switch")
    # Each run compiles, so none has more than two.
    shapes = one((run, run), *[(change, run)] * 2, (run, change, run), (run, change, change, run))
    drawn = shapes.flatmap(lambda shape: st.tuples(*shape))
    return drawn.filter(lambda names: set(names) & set(actions.TRAINING))


@functools.cache
def cases(devices: int, processes: int):
    # These take long to compile, so they are drawn half as often.
    quick = [name for name, part in models.BLOCKS.items() if "recurrent" not in part.tags]
    block = one(*models.BLOCKS, *quick)
    net = st.builds(
        Net,
        one(*models.KINDS),
        one(*models.STEMS, "floats", "masked_floats"),
        one(1, 2, 2, 3).flatmap(lambda count: st.tuples(*[block] * count)),
        one(4, 6, 12, 24),
        one(4, 5, 12),
        one(*["unplaced"] * 7, *models.PLACEMENTS),
        some(models.OPTIONS, 3),
        one("float32", "float32", *models.PRECISIONS),
    )
    trainings = st.builds(
        Training,
        one("stock_step", "stock_step", *training.STEPS),
        one("sgd", *training.OPTIMIZERS),
        some(training.OPTIMIZER_OPTIONS, 6),
        one(*training.LOSSES),
        one(*training.REDUCTIONS),
        one(False, True),
        one(1, 1, 1, 2, 3),
    )
    sizes = one(4, 1, 3, 5, 6, 7, 8, 12), one(2, 3), one(0, 0, 0, 0, 0, 1, 2, 3)
    datas = st.builds(Data, *sizes, one(False, True), one(*data.FORMS), one(*range(100)))
    parts = net, trainings, datas, spreads(devices), spreads(devices)
    counts = one(*[1] * 3, *range(1, processes + 1))
    return st.builds(Case, *parts, one(*pair.STARTS), action_lists(), counts).map(tidied)


def tidied(case: Case) -> Case:
    """Drops what has no meaning in this case. Rejecting the case would make it rare."""

    def without(given, name):
        return dataclasses.replace(given, options=tuple(o for o in given.options if o != name))

    first, second = (
        spread
        if spread.kind in distributions.WITH_SEQUENCES
        else without(spread, "sequence_parallel")
        for spread in (case.first, case.second)
    )
    if len(spreads_in_use(case)) == 1:
        second = Spread(mesh=(1, 1))
    if os.environ["KERAS_DTENSOR_ENGINE"] == "dtensor":
        first, second = (without(without(x, "over_the_limit"), "offload") for x in (first, second))
    net = without(case.net, "unbuilt") if case.net.kind == "functional" else case.net
    if not any("attention" in name or "bias" in name for name in net.blocks):
        net = without(net, "fused_kernel")
    return dataclasses.replace(case, net=net, first=first, second=second)


def pool(seed: str, devices: int, processes: int) -> list[Case]:
    drawn = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=8,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        database=None,
        deadline=None,
    )
    @hypothesis.given(cases(devices, processes))
    def collect(case):
        drawn.append(case)

    collect()
    return drawn


def draw(seed: int, number: int, devices: int, processes: int = 1) -> Case:
    """Hypothesis starts from the simplest case, and often mutates an earlier one. A case costs
    seconds, so each is the last of a short run of its own."""
    simplest, attempts = leaves(Case()).items(), itertools.count()
    while True:
        for case in reversed(pool(f"{seed} {number} {next(attempts)}", devices, processes)):
            if is_valid(case) and len(leaves(case).items() - simplest) >= DISTANCE:
                return case


def only_verified(case: Case, precision: str) -> Case:
    """The case's model and first distribution, for `kd.verify` alone, which needs no reference."""
    options = tuple(name for name in case.net.options if name != "unbuilt")
    net = dataclasses.replace(case.net, options=options, precision=precision)
    return dataclasses.replace(case, net=net, second=Spread(), actions=("verify",))
