"""Everything that needs a GPU, most important first, in about nine minutes.

With TOY=1 every part runs on a CPU, at a tiny size, to show that it starts and ends.
"""

import os
import pathlib
import signal
import subprocess
import sys
import time

ROOT = pathlib.Path(__file__).parents[1]
# Each part's command, and the second of the run by which it must end. Time left over is passed on.
PARTS = {
    "The self-test": ("-m keras_dtensor doctor --self-test", 70),
    "LoRA beside PEFT": ("benchmarks/beside_peft.py", 220),
    "Offload": ("benchmarks/offload.py", 310),
    "The GPU tests": ("-m pytest --quiet --gpu -m gpu tests/backends/test_gpu.py", 400),
    "GPT-2's speed and memory": ("benchmarks/speed.py --only gpu --rounds 1", 485),
    "A real compile, and one without the device": ("benchmarks/for_gpus.py --only real", 510),
    "A table of 20M x 128": ("benchmarks/embeddings.py --gpu --rounds 1", 535),
    "Routed experts beside dense ones": ("benchmarks/experts.py --only gpu", 565),
}
PROBE = "import jax, sys; sys.exit(jax.default_backend() != 'gpu')"


def outcome(command, seconds):
    """Its output goes straight to ours. A part that overruns ends with all that it has started."""
    environment = os.environ | {"KERAS_BACKEND": "jax", "PYTHONUNBUFFERED": "1"}
    child = subprocess.Popen(
        [sys.executable, *command.split()], cwd=ROOT, env=environment, start_new_session=True
    )
    try:
        return "failed" if child.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def run(parts, start):
    outcomes = []
    for name, (command, end) in parts.items():
        print(f"\n== {name}", flush=True)
        outcomes.append(outcome(command, start + end - time.monotonic()))
        print(f"== {name}: {outcomes[-1]}, at {time.monotonic() - start:.0f} s", flush=True)
    return outcomes


def main():
    start = time.monotonic()
    parts = PARTS
    if os.environ.get("TOY"):  # where a slow machine must not cut a part short
        os.environ["JAX_PLATFORMS"] = "cpu"
        parts = {name: (command, 4 * end) for name, (command, end) in PARTS.items()}
    elif subprocess.run([sys.executable, "-c", PROBE], check=False).returncode:
        sys.exit("JAX finds no GPU. Run this on a machine with one, or rehearse it with TOY=1.")
    sys.exit(set(run(parts, start)) != {"passed"})


if __name__ == "__main__":
    main()
