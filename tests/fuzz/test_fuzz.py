"""A few of the fuzzer's cases. `python -m tests.fuzz` runs as many as it is told."""

import dataclasses
import subprocess
import sys

import pytest

from . import actions, drawing
from .actions import run_case
from .cases import Case, Data, Net, Spread, Training, parse, simpler

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* does not support masking")

# Written out, so that the core suite's time does not change whenever a table gains a row.
FEW = {
    "unbuilt": Case(
        Net("subclassed", "masked_ids", ("counter", "shared"), options=("unbuilt",)),
        Training(optimizer="adam", loss="fused"),
        Data(batch=5),
        Spread("drawn_layouts", (2, 2), 3),
        start="argument",
        actions=("fit",),
    ),
    "table": Case(
        Net(stem="table_by_rows", blocks=("added_loss",), classes=5),
        Training(optimizer="adagrad"),
        Data(batch=3),
        Spread("zero_3", (4,)),
        Spread(mesh=(3,)),
        actions=("restore", "train_on_batch"),
    ),
    "own_step": Case(
        Net("sequential", blocks=("regularised",)),
        Training("own_step", optimizer_options=("accumulation",)),
        first=Spread("tensor_parallel", (1, 2)),
        start="scope",
        actions=("freeze", "fit"),
    ),
}
REGRESSIONS = {
    "attention_beside_the_fused_loss": Case(
        Net(blocks=("attention",)), Training(loss="fused"), actions=("train_on_batch",)
    ),
    "bfloat16_metric_of_split_classes": Case(
        Net(stem="floats", blocks=(), width=12, precision="mixed_bfloat16"),
        Training(loss="fused", metric=True),
        Data(batch=5, batches=3, weighted=True, seed=43),
        first=Spread("auto_sizes", (1, 2, 2), layouts=51),
        start="argument",
        actions=("roll_back",),
    ),
    "split_slots_that_a_stages_trace_made": Case(
        Net("subclassed", "masked_floats", ("counter", "tied", "mixture"), width=24),
        Training(step="own_step", optimizer="scheduled", optimizer_options=("ema",)),
        Data(batch=7, batches=3, seed=48),
        first=Spread("auto_sizes", (4, 1), layouts=49),
        actions=("fit",),
    ),
    "biased_attention": Case(
        Net(blocks=("relative_bias", "bias_by_key")),
        first=Spread("zero_3", (4,), options=("remat",)),
        actions=("train_on_batch",),
    ),
    "subclass_of_the_fused_loss": Case(
        training=Training(loss="fused_subclass"), actions=("train_on_batch",)
    ),
    "split_kernel_on_a_split_sequence": Case(
        Net(stem="masked_ids", blocks=("convolution", "rms_norm"), width=24),
        first=Spread("drawn_layouts", (2, 2), 38),
        actions=("fit",),
    ),
    "saving_with_accumulation": Case(
        training=Training(optimizer_options=("accumulation",)), actions=("restore",)
    ),
    "plan_of_sublayers_not_yet_built": Case(
        Net("subclassed", blocks=("grouped_attention", "dense"), options=("unbuilt",)),
        first=Spread(mesh=(1, 4), options=("remat", "saved_plan")),
        actions=("train_on_batch",),
    ),
    "loading_a_subclass_with_a_table": Case(
        Net("subclassed", "whole_table"), actions=("deepcopy", "predict")
    ),
    "planning_for_parts_of_a_fixed_batch": Case(
        Net(blocks=("stateful_rnn",)),
        data=Data(batch=8),
        first=Spread("hybrid", (2, 2), options=("two_parts", "saved_plan")),
        actions=("train_on_batch",),
    ),
    "an_empty_array_in_parts": Case(
        Net(stem="masked_ids", blocks=("relative_bias",), width=6),
        first=Spread("hybrid", (3,), options=("two_parts",)),
        actions=("fit",),
    ),
    "a_compiled_function_in_a_branch": Case(
        Net(blocks=("attention_in_cond",)),
        first=Spread("context", (4,)),
        actions=("train_on_batch",),
    ),
    "a_recurrent_layer_in_a_compiled_step_in_stages": Case(
        Net(stem="masked_ids", blocks=("bidirectional", "dense")),
        Training("jitted_step"),
        first=Spread("pipeline", (1, 3)),
        actions=("train_on_batch",),
    ),
    "a_placed_tables_gradient_in_inexact_micro_batches": Case(
        Net(stem="ids", blocks=("dense",), placement="halves"),
        first=Spread("hybrid", (2, 2, 1), options=("inexact_parts",)),
        actions=("fit",),
    ),
    "lora_on_and_off": Case(
        Net(stem="ids", blocks=("attention", "convolution")),
        first=Spread("hybrid", (2, 2)),
        actions=("lora_disabled", "train_on_batch"),
    ),
    "copied_weights": Case(actions=("train_on_batch", "copy_weights", "train_on_batch")),
}


def drawn(seed, count, start=0):
    return [drawing.draw(seed, number, devices=4) for number in range(start, start + count)]


@pytest.mark.parametrize("name", FEW)
def test_a_few_cases(name):
    run_case(FEW[name])


@pytest.mark.parametrize("start", range(0, 8, 2))
def test_more_cases(start):
    for case in drawn(1, 2, start):
        print(case)
        run_case(case)


@pytest.mark.engines("jax", "tf-xla")
def test_documents_in_a_model_that_is_built_for_any_number_of_rows():
    run_case(Case(Net("subclassed", blocks=("packed_attention",)), actions=("fit",)))


@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_case_that_once_failed(name):
    run_case(REGRESSIONS[name])


@pytest.mark.engines("jax")
def test_a_seed_gives_the_same_cases_and_their_text_replays_them():
    cases = drawn(0, 3)
    assert len(set(cases)) == 3
    assert [parse(repr(case)) for case in cases] == drawn(0, 3)


@pytest.mark.engines("jax")
def test_shrinking_drops_one_feature_at_a_time():
    case = Case(net=Net(blocks=("dense", "lstm")), actions=("fit",))
    assert dataclasses.replace(case, net=Net(blocks=("lstm",))) in simpler(case)
    assert not list(simpler(Case()))


@pytest.mark.engines("jax")
def test_a_weight_that_is_slightly_off_fails_a_case(monkeypatch):
    def nudge(pair):
        kernel = pair.model.weights[0]
        kernel.assign(kernel.numpy() * 1.0002)

    monkeypatch.setitem(actions.CHANGES, "nudge", nudge)
    with pytest.raises(AssertionError, match="kernel is off by"):
        run_case(Case(actions=("nudge",)))


@pytest.mark.hosts
def test_a_case_runs_in_two_processes(engine):
    case = Case(
        Net(blocks=("mirrored_dense",), precision="mixed_bfloat16"),
        first=Spread("zero_3", (4,)),
        actions=("train_on_batch", "restore"),
        processes=2,
    )
    command = [sys.executable, "-m", "tests.fuzz", "--engine", engine, "--replay", repr(case)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "1 cases, 1 passed" in done.stdout, done.stdout + done.stderr[-3000:]
