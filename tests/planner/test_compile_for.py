"""Steps compiled for GPUs that are not there. They need JAX's CUDA plugin, and nothing runs."""

import pathlib
import re
import subprocess
import sys

import keras
import pytest

import keras_dtensor as kd

from ..attention.models import attending
from ..end_to_end.test_docs import ROOT, run_page
from ..support import assert_close, assert_same_state, mlp, normal

pytestmark = [pytest.mark.cuda, pytest.mark.engines("jax")]

CLASSES, WIDTH, LENGTH = 4096, 256, 1024


def eight():
    return kd.Mesh({"batch": 8})


def llama(distribution, gpu="h100", length=LENGTH, rows=None, **more):
    import keras_hub

    with kd.weightless():
        sizes = CLASSES, 1, 2, WIDTH, 384, distribution.mesh.shape.get("model", 1)
        backbone = keras_hub.models.LlamaBackbone(*sizes, dtype="mixed_bfloat16")
        model = keras_hub.models.LlamaCausalLM(backbone)
        loss = kd.losses.SparseCategoricalCrossentropy(True, chunks=4)
        model.compile("adamw", loss, weighted_metrics=[])
    rows = rows or distribution.mesh.size
    ids, mask = (keras.KerasTensor((rows, length), dtype) for dtype in ("int32", "bool"))
    batch = {"token_ids": ids, "padding_mask": mask}, ids
    return kd.plan(model, distribution, batch, compile_for=gpu, **more)


def summed(plan):
    """The dtypes in which the devices add up more than a few numbers."""
    kinds = "reduce-scatter", "all-reduce"
    return {c.dtype for c in plan.compiled.collectives if c.op in kinds and c.bytes > 8 * WIDTH}


@pytest.fixture(scope="module")
def on_eight():
    return llama(kd.FullySharded(eight(), remat=True))


def test_attention_is_cudnns_and_has_no_square(on_eight):
    step = on_eight.compiled
    assert [one[1:3] for one in step.attention] == [("fused", "causal, padding")]
    assert "__cudnn$fmhaSoftmaxBackward" in step.text and "PADDING_CAUSAL" in step.text
    assert not re.search(rf"\[(\d+,)+{LENGTH},{LENGTH}\]", step.text)
    assert "for NVIDIA H100" in on_eight.summary()
    assert step.uncounted.startswith("cuDNN's workspace") and "scores" not in step.uncounted


@pytest.mark.parametrize("extra", ["bias", "mask"])
def test_the_plan_names_the_workspace_that_a_bias_or_a_dense_mask_needs(extra):
    class Attend(keras.layers.Layer):
        def call(self, x, square):
            given = {"bias": square} if extra == "bias" else {"mask": square > 0}
            return keras.ops.dot_product_attention(x, x, x, **given)

    inputs = keras.Input((512, 2, 64)), keras.Input((1, 512, 512))
    x = keras.layers.Dense(64, dtype="mixed_bfloat16")(inputs[0])
    model = keras.Model(inputs, Attend(dtype="mixed_bfloat16")(x, inputs[1]))
    model.compile("sgd", "mse")
    x, square = (keras.KerasTensor((24, *given.shape[1:])) for given in inputs)
    plan = kd.plan(model, kd.DataParallel(eight()), ((x, square), x), compile_for="h100")
    # Three rows and two heads on each device.
    assert re.search("not counted: cuDNN's workspace.* 6.0 MiB in float32", plan.summary())


def test_the_state_is_split_and_counted(on_eight):
    step, estimate = on_eight.compiled, on_eight.estimate
    assert (estimate.profile, estimate.compiled_memory) == ("h100", step.memory_bytes)
    assert estimate.compiled_collectives == step.collectives
    state = 3 * sum(p.bytes for p in on_eight.placements if p.role == "weight") / 8
    assert step.memory_bytes - step.working_bytes == pytest.approx(state, rel=0.02)


def test_neither_the_batch_nor_a_float32_table_is_gathered(on_eight):
    gathers = [c for c in on_eight.compiled.collectives if c.op == "all-gather"]
    assert {c.dtype for c in gathers if c.bytes > 64 * LENGTH} == {"bfloat16"}
    head = 2 * CLASSES * WIDTH * 7 // 8
    largest = max(gathers, key=lambda c: c.bytes)
    assert (largest.layer, largest.times, largest.bytes) == ("token_embedding", 1, head)
    assert f"[8,{LENGTH},{WIDTH}]" not in on_eight.compiled.text


def test_working_memory_does_not_grow_with_the_hosts(on_eight):
    many = llama(kd.FullySharded(kd.Mesh({"batch": 64}), remat=True))
    assert many.compiled.working_bytes <= 1.05 * on_eight.compiled.working_bytes


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "float32"])
def test_a_table_whose_width_the_devices_do_not_divide_is_not_gathered_either(policy):
    table = keras.layers.Embedding(CLASSES, 100, dtype=policy)
    model = keras.Sequential([keras.Input((LENGTH,), dtype="int32"), table, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    batch = keras.KerasTensor((8, LENGTH), "int32"), keras.KerasTensor((8, LENGTH, 1))
    text = kd.plan(model, kd.FullySharded(eight()), batch, compile_for="h100").compiled.text
    assert f"[{CLASSES // 8},100]" in text
    assert not re.search(rf"\[{CLASSES},10\d\]|\[8,{LENGTH},10\d\]", text)


def test_gpt2_gathers_its_tied_head_in_bfloat16_and_sums_its_positions_in_float32():
    import keras_hub

    sizes = CLASSES, 0, 1, WIDTH, 8, 0, 2 * LENGTH
    model = keras_hub.models.GPT2CausalLM(
        keras_hub.models.GPT2Backbone(*sizes, dtype="mixed_bfloat16")
    )
    model.compile("adam", kd.losses.SparseCategoricalCrossentropy(True), weighted_metrics=[])
    ids, mask = (keras.KerasTensor((8, LENGTH), dtype) for dtype in ("int32", "bool"))
    batch = {"token_ids": ids, "padding_mask": mask}, ids
    plan = kd.plan(model, kd.FullySharded(eight()), batch, compile_for="h100")
    gathers = [c for c in plan.compiled.collectives if c.op == "all-gather"]
    assert {c.dtype for c in gathers if c.bytes > 64 * LENGTH} == {"bfloat16"}
    assert summed(plan) == {"float32"}


def test_micro_batches_hold_one_part_and_keep_cudnns_attention():
    def step(rows, parts):
        distribution = kd.HybridParallel(fsdp=4, tensor=2, devices=8, micro_batches=parts)
        plan = llama(distribution, rows=rows)
        assert not plan.replicated
        return plan.compiled

    one, whole, parts = step(4, 1), step(16, 1), step(16, 4)
    assert parts.memory_bytes - one.memory_bytes < 0.2 * (whole.memory_bytes - one.memory_bytes)
    sizes = re.findall(r'"dimensions": ?\["(\d+)", ?"(\d+)", ?"1024"', parts.text)
    assert set(sizes) == {("1", "1")}  # one row and one head on each device
    assert parts.traffic_bytes == pytest.approx(4 * one.traffic_bytes, rel=0.05)


def test_gradients_are_summed_in_bfloat16_only_if_that_is_asked_for(on_eight):
    narrow = llama(kd.FullySharded(eight(), remat=True, reduce_dtype="bfloat16"))
    assert (summed(on_eight), summed(narrow)) == ({"float32"}, {"bfloat16"})
    assert narrow.compiled.traffic_bytes < 0.8 * on_eight.compiled.traffic_bytes


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16", "mixed_float16"])
def test_so_are_those_of_convolutions_and_biases(policy):
    def dtypes(**options):
        layers = keras.layers.Conv1D(64, 3, dtype=policy), keras.layers.Dense(2048, dtype=policy)
        model = keras.Sequential([keras.Input((8, 64)), *layers])
        model.compile("sgd", "mse")
        batch = keras.KerasTensor((16, 8, 64)), keras.KerasTensor((16, 6, 2048))
        plan = kd.plan(model, kd.DataParallel(eight(), **options), batch, compile_for="h100")
        return max(plan.compiled.collectives, key=lambda c: c.bytes).dtype, summed(plan)

    assert dtypes()[1] == {"float32"}
    assert dtypes(reduce_dtype="bfloat16")[0] == policy.replace("float32", "bfloat16").removeprefix(
        "mixed_"
    )


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        ("mixed_bfloat16", {}),
        ("mixed_float16", {"fsdp": 8}),
        ("mixed_bfloat16", {"micro_batches": 2}),
    ],
)
def test_so_are_loras(policy, options):
    layers = (
        keras.layers.Embedding(512, 64, dtype=policy, lora_rank=4),
        keras.layers.Conv1D(96, 3, dtype=policy, lora_rank=4),
        keras.layers.EinsumDense("btd,dhe->bthe", (None, 4, 32), dtype=policy, lora_rank=4),
        keras.layers.Dense(128, dtype=policy, lora_rank=4),
    )
    model = keras.Sequential([keras.Input((9,), dtype="int32"), *layers])
    model.compile("sgd", "mse")
    batch = keras.KerasTensor((16, 9), "int32"), keras.KerasTensor((16, 7, 4, 128))
    plan = kd.plan(model, kd.HybridParallel(devices=8, **options), batch, compile_for="h100")
    sums = [c for c in plan.compiled.collectives if "reduce" in c.op]
    assert sums and not [c for c in sums if c.dtype != "float32"]


def test_the_arithmetic_of_cublas_and_cudnn_is_counted():
    step = llama(kd.DataParallel(eight())).compiled
    kernels = WIDTH * (2 * WIDTH + 2 * WIDTH // 2 + 3 * 384 + CLASSES)
    causal_attention = 7 * LENGTH * LENGTH * WIDTH
    assert step.flops == pytest.approx(6 * LENGTH * kernels + causal_attention, rel=0.01)

    convolutions = [keras.layers.Conv2D(32, 3, padding="same") for _ in range(2)]
    model = keras.Sequential([keras.Input((16, 16, 32)), *convolutions])
    model.compile("sgd", "mse")
    batch = (keras.KerasTensor((32, 16, 16, 32)),) * 2
    step = kd.plan(model, kd.DataParallel(eight()), batch, compile_for="h100").compiled
    assert step.flops == 5 * 2 * (4 * 16 * 16 * 32) * (3 * 3 * 32)


@pytest.mark.parametrize("gpu", ["a100", "H200 ", "b200"])
def test_each_gpu_takes_the_kernels_that_it_has(gpu):
    with kd.weightless():
        model = attending("numpy", 512, width=256, dtype="mixed_bfloat16")
    x = keras.KerasTensor((8, 512, 8))
    batch = [x, keras.KerasTensor((8, 512), "int32")], x
    step = kd.plan(model, kd.DataParallel(eight()), batch, compile_for=gpu).compiled
    assert gpu.strip().upper() in step.device
    # Ampere's kernel stops at heads of 128, as does Blackwell's backward one in this cuDNN.
    assert step.attention[0].kernel == ("fused" if gpu == "H200 " else "blockwise")
    assert ("__cudnn$fmha" in step.text) == (gpu == "H200 ")


def test_a_model_trains_as_before_whether_it_has_begun_or_not():
    import jax

    (model, reference), data = (mlp("adam") for _ in range(2)), (normal(16, 8), normal(16, 4))
    quiet = {"verbose": 0, "shuffle": False}
    for distribution in (kd.FullySharded(), None):
        before = model.optimizer.built, list(map(id, model.optimizer.variables))
        plan = kd.plan(model, kd.FullySharded(kd.Mesh({"batch": 16})), data, compile_for="h100")
        assert plan.compiled.collectives
        assert (model.optimizer.built, list(map(id, model.optimizer.variables))) == before
        history = model.fit(*data, distribution=distribution, **quiet).history
        assert_close(history, reference.fit(*data, **quiet).history)
    assert_same_state(model, reference)
    assert (jax.default_backend(), kd.plan(model).compiled.device) == ("cpu", "cpu")
    assert "libtpu" not in pathlib.Path("/proc/self/maps").read_text()


def test_auto_parallel_is_held_to_its_limit_by_the_compiler(monkeypatch):
    from keras_dtensor.parallel.auto.solving import Chooser

    def planned(limit):
        with kd.weightless():
            layers = [keras.layers.Dense(1024, "relu") for _ in range(3)]
            model = keras.Sequential([keras.Input((1024,)), *layers])
            model.compile("adam", "mse")
        batch = (keras.KerasTensor((16384, 1024)),) * 2
        return kd.plan(
            model, kd.AutoParallel(devices=8, memory_limit=limit), batch, compile_for="h100"
        )

    roomy = planned(None)
    assert roomy.memory_limit == kd.DeviceProfile.named("h100").memory
    monkeypatch.setattr(Chooser, "DOUBT", 10)  # so that the estimate alone would take that plan
    limit = int(0.95 * roomy.estimate.compiled_memory)
    assert planned(limit).estimate.compiled_memory <= limit


def test_a_pipeline_has_its_fullest_stages_figures():
    sizes = kd.HybridParallel(pipeline=2, fsdp=2, tensor=2, devices=8, micro_batches=2, remat=True)
    plan = llama(sizes, rows=4)
    step = plan.compiled
    assert sorted(step.turns) == sorted(plan.schedule.tasks(2))
    assert plan.bytes_per_device < 0.2 * sum(p.bytes for p in plan.placements)
    held = step.memory_bytes - step.working_bytes  # with Adam's two slots
    assert held == pytest.approx(3 * plan.bytes_per_device, rel=0.05)
    assert "__cudnn$fmhaSoftmaxBackward" in step.text
    sent = [c for c in step.collectives if c.op == "send" and c.dtype == "bfloat16"]
    assert sum(c.bytes for c in sent) >= 2 * LENGTH * WIDTH * 2


def test_an_lstm_is_counted_as_a_loop_with_a_warning():
    model = keras.Sequential([keras.Input((3, 8)), keras.layers.LSTM(8)])
    with pytest.warns(UserWarning, match="can't size an LSTM"):
        plan = kd.plan(model, kd.DataParallel(eight()), normal(8, 3, 8), compile_for="h100")
    assert plan.compiled.step == "predict" and not plan.compiled.collectives


def test_devices_that_fill_no_hosts_are_refused():
    with pytest.raises(kd.LayoutError, match="9 devices can't be spread evenly"):
        kd.plan(mlp(), kd.DataParallel(kd.Mesh({"batch": 9})), normal(9, 8), compile_for="h100")


def test_the_command_needs_no_settings_on_a_machine_without_a_driver(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    (file := tmp_path / "model.json").write_text(mlp().to_json())
    command = f"-m keras_dtensor plan {file} --devices 8 --compile-for h200".split()
    printed = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    assert "Compiled train step, for NVIDIA H200" in printed.stdout
    assert "(profile h200)" in printed.stdout


def test_the_page_about_gpus_runs(tmp_path, monkeypatch):
    run_page(ROOT / "docs" / "gpus.md", "jax", tmp_path, monkeypatch)


def test_only_a_few_kernels_and_gradients_are_whole_at_a_time():
    with kd.weightless():
        layers = [keras.layers.Dense(4096, "tanh", False) for _ in range(48)]
        model = keras.Sequential([keras.Input((4096,)), *layers])
    everywhere, x = kd.FullySharded(kd.Mesh({"batch": 256})), keras.KerasTensor((256, 4096))
    model.compile("sgd", "mse")
    step = kd.plan(model, everywhere, (x, x), compile_for="h100").compiled
    assert step.working_bytes < 24 * 4096 * 4096 * 4
