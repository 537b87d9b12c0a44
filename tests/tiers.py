"""Which tests are the core, and on which engine CI runs each of the others."""

import hashlib

from .engines import ENGINES

JAX, XLA, DTENSOR = ({name} for name in ENGINES)
ALL = set(ENGINES)

# CI runs one in this many cases of the layer sweep.
SWEEP_SAMPLE = 4

# `make test`: the tests whose ids begin like this, on these engines.
CORE = {
    # Every guard of an engine's fault
    "conformance/test_engine_faults.py": ALL,
    "conformance/test_random.py::test_initial_weights": ALL,
    "conformance/test_layers.py::test_training_equals_one_device[recurrent-2x2": DTENSOR,
    "backends/test_deadlocks.py": JAX | XLA,
    "backends/test_jax_ops.py": JAX,
    "tensors/test_tensors.py::test_reversing_and_masking": ALL,
    # What is assumed of other libraries, and what is promised to users
    "test_compat.py": JAX | DTENSOR,
    "backends/test_job_cache.py": JAX,
    "test_imports.py": JAX,
    "test_reference.py::test_the_reference": JAX,
    "test_reference.py::test_every_link": JAX,
    "integration/test_patches.py": JAX,
    "test_runtime.py::test_a_process_from_import_to_shutdown": JAX,
    "checkpoint/test_save_and_restore.py::test_format_1_still_opens": ALL,
    "checkpoint/test_no_rereading.py::test_a_stored_fit": JAX,
    "training/test_health.py::test_a_run_stops": ALL,
    "embedding/test_config.py": JAX,
    "planner/test_files.py::test_version_1_files": JAX,
    "training/test_saving.py::test_format_1": JAX,
    "planner/test_files.py::test_a_plan_of_version_4": JAX,
    # Values and parsers
    "cli/test_launch.py::test_bad_input_gets_one_line_without_keras_being_imported[doctor": JAX,
    "cluster/test_environment.py": JAX,
    "sharding/test_compat.py": JAX,
    "sharding/test_values.py": JAX,
    "parallel/test_planning.py": JAX,
    # Each feature once
    "attention/test_blockwise.py::test_a_mask_is_recognised_and_trains_as_on_one_device[mis": JAX
    | XLA,
    "attention/test_masks.py": JAX,
    "attention/test_split.py::test_a_bias_gets_its_gradient[ring": JAX,
    "backends/test_compiled_steps.py": JAX | XLA,
    "backends/test_fused_attention.py": JAX,
    "checkpoint/test_callbacks.py::test_a_run_broken_off": JAX,
    "checkpoint/test_save_and_restore.py::test_a_checkpoint_restores_bit_for_bit": JAX | XLA,
    "checkpoint/hugging_face/test_exporting.py::test_lora_is_merged": JAX,
    "checkpoint/hugging_face/test_tokenizing.py::test_fit_on_strings": JAX,
    "conformance/test_fused_loss.py::test_other_layers": ALL,
    "conformance/test_keras_hub.py::test_training_equals_one_device[llama-2x2": JAX,
    "conformance/test_memory_savers.py::test_the_logits_are_neither": JAX | XLA,
    "conformance/test_memory_savers.py::test_the_fused_loss_equals_the_stock_one[tied": ALL,
    "conformance/test_memory_savers.py::test_an_option_saves_memory[remat-0.75-8": JAX,
    "documents/test_packed_rows.py::test_short_rows": JAX,
    "attention/test_written.py::test_dropout": JAX,
    "attention/test_written.py::test_it_is_recognised_and_trains_as_on_one_device[b": JAX,
    "embedding/test_fit.py::test_tables_combine_with_each_distribution[auto": ALL,
    "experts/test_routing.py::test_training_equals_one_device[fsdp": JAX,
    "fuzz/test_fuzz.py::test_a_few_cases": ALL,
    "lora/test_peft.py::test_training_equals_two_matrices[hybrid": JAX,
    "lora/test_quantized.py::test_no_kernel": JAX,
    "parallel/test_hybrid.py::test_the_trace_gives_megatrons_layouts[{'micro": JAX | XLA,
    "parallel/test_micro_batches.py::test_the_numbers_are_those_of_the_whole_batch[weighted": JAX,
    "parallel/test_pipeline.py::test_training_equals_one_device[interleaved": JAX,
    "parallel/test_shard_map.py": JAX,
    "planner/test_auto_parallel.py::test_a_wide_model": JAX,
    "scope/test_placement.py::test_a_distribution_splits_weights": ALL,
    "scope/test_views.py::test_fit_differentiates": ALL,
    "tensors/test_tensors.py::test_dtypes_are_kept": JAX | DTENSOR,
    "variables/test_copies.py::test_copies_keep": JAX | DTENSOR,
    "training/test_fit.py::test_fully_sharded_stages": JAX,
    "training/test_helpers.py::test_a_helper_is_unharmed": JAX | XLA,
    "training/test_step_cache.py": JAX,
    "training/test_verify.py::test_a_fault_is_traced_to_its_layer_and_its_shortcut[the fused": JAX,
    "variables/test_captures.py::test_a_stateful_rnn_carries": JAX,
}


def in_core(test, engine):
    test = test.removeprefix("tests/")
    return any(test.startswith(start) and engine in engines for start, engines in CORE.items())


def drawn_engine(test, engines, seed, sampled=False):
    """One of `engines`, or None if the sample leaves the test out. Other tests have no say."""
    number = int.from_bytes(hashlib.sha256(f"{seed} {test}".encode()).digest())
    number, place = divmod(number, len(engines))
    return None if sampled and number % SWEEP_SAMPLE else sorted(engines)[place]
