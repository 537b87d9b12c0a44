"""`AutoParallel` beside hand-written plans on eight devices, and the time that planning takes."""

import argparse
import pathlib
import resource
import runpy
import statistics
import time

import numpy as np
from common import in_own_process, report, require
from traffic import sent_bytes

DEVICES = 8
MODELS = ("gpt2", "llama", "bert", "vit", "resnet", "mlp")
# Of the least memory that a hand-written plan needs, and of the most.
LIMITS = {"tight": (min, 1.05), "loose": (max, 2)}
ROUNDS, STEPS = 5, 2
# The largest error in an update, as a share of Adam's learning rate, that rounding explains.
MOSTLY_WITHIN = 0.05


class Contender:
    """One model under one distribution, after a first step that is checked against one device."""

    def __init__(self, name, distribution, expected):
        from hand_plans import compiled

        import keras_dtensor as kd

        self.model, self.batch = compiled(name)
        loss = kd.distribute(self.model, distribution).train_on_batch(*self.batch, return_dict=True)
        (step,) = self.model._dtensor_session.programs.values()
        program = getattr(step.program, "first", step.program)
        self.plan = kd.plan(self.model)
        self.memory, self.sent = program.memory_bytes(), sent_bytes(program.compiled).total()
        self.seconds = []
        require(np.isclose(loss["loss"], expected["loss"], rtol=1e-4), "the loss differs")
        for weight, value in zip(self.model.weights, expected["weights"], strict=True):
            blocks = {}
            for where, block in weight.local_shards():
                require(
                    np.array_equal(blocks.setdefault(str(where), block), block), "replicas differ"
                )
            require(len(blocks) == np.prod(weight.layout.parts), f"{weight.path} is not split")
            # Adam makes a whole step of a gradient that is only rounding error, like a key bias's.
            if weight.ndim > 1 and weight.name != "bias":
                error = np.quantile(np.abs(weight.numpy() - value), 0.99)
                require(error < MOSTLY_WITHIN * 1e-3, f"{weight.path} differs by {error}")

    def time(self):
        start = time.perf_counter()
        for _ in range(STEPS):
            self.model.train_on_batch(*self.batch)
        self.seconds.append((time.perf_counter() - start) / STEPS)

    def figures(self):
        estimate = self.plan.estimate
        return {
            "mesh": "x".join(map(str, self.plan.mesh.sizes)) + " remat" * bool(self.plan.remat),
            "memory": self.memory,
            "sent": self.sent,
            "seconds": statistics.median(self.seconds),
            "estimate": estimate and estimate.memory_bytes,
            "limit": self.plan.memory_limit,
        }


def compare(kd, name):
    import hand_plans

    model, batch = hand_plans.compiled(name)
    plans = hand_plans.plans(model, batch)
    expected = model.train_on_batch(*batch, return_dict=True) | {"weights": model.get_weights()}
    hand = {label: Contender(name, plan, expected) for label, plan in plans.items()}
    auto = {}
    for label, (pick, factor) in LIMITS.items():
        limit = int(pick(one.memory for one in hand.values()) * factor)
        for objective in ("traffic", "time"):
            chosen = kd.AutoParallel(memory_limit=limit, objective=objective)
            auto[f"{label} {objective}"] = Contender(name, chosen, expected)
    for _ in range(ROUNDS):
        for contender in (*hand.values(), *auto.values()):
            contender.time()
    return [{label: one.figures() for label, one in side.items()} for side in (hand, auto)]


def planning_time(kd, name):
    if name == "12-blocks":
        from hand_plans import compiled

        with kd.weightless():
            (model, batch), auto = compiled("gpt2", 12), kd.AutoParallel(memory_limit="100MiB")
    else:
        examples = runpy.run_path(str(pathlib.Path(__file__).parents[1] / "examples" / "llama.py"))
        with kd.weightless():
            model, batch = examples["llama_70b"]()
        auto = kd.AutoParallel(devices=256, profile="h100")
    start = time.perf_counter()
    plan = kd.plan(model, auto, batch)
    seconds = time.perf_counter() - start
    return [seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, str(plan.mesh)]


def show(name, hand, auto):
    for label in LIMITS:
        traffic, fast = auto[f"{label} traffic"], auto[f"{label} time"]
        fitting = {key: one for key, one in hand.items() if one["memory"] <= traffic["limit"]}
        least, fastest = (min(fitting, key=lambda k, x=x: hand[k][x]) for x in ("sent", "seconds"))
        require(max(traffic["memory"], fast["memory"]) <= traffic["limit"], "the limit is passed")
        cells = [
            f"{name}, {label}",
            f"{traffic['sent'] / 2**20:.1f} ({traffic['mesh']})",
            f"{traffic['sent'] / hand[least]['sent']:.2f} of {least}",
            f"{fast['seconds'] * 1e3:.0f} ({fast['mesh']})",
            f"{fast['seconds'] / hand[fastest]['seconds']:.2f} of {fastest}",
            ", ".join(f"{one['estimate'] / one['memory']:.2f}" for one in (traffic, fast)),
        ]
        print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    parser.add_argument("--engine", choices=("jax", "tf-xla"), default="jax")
    parser.add_argument("--all", action="store_true", help="show every plan's figures")
    given = parser.parse_args()
    if given.worker:
        import keras_dtensor as kd

        kd.initialize(virtual_cpus=DEVICES)
        report((compare if given.worker in MODELS else planning_time)(kd, given.worker))
        return
    print('| Model, limit | "traffic": MiB sent | Ratio | "time": ms | Ratio | Estimate / memory |')
    print("|---|---|---|---|---|---|")
    notes = []
    for name in given.models:
        hand, auto = in_own_process(__file__, given.engine, name, devices=DEVICES)
        show(name, hand, auto)
        if theirs := hand.get("KerasHub's map 2x4"):
            ratio = auto["loose traffic"]["sent"] / theirs["sent"]
            notes.append(f"Llama: {ratio:.2f} of the bytes that KerasHub's layout map sends")
        notes += [f"{name}, {k}: {v}" for k, v in (hand | auto).items() if given.all]
    for name in ("12-blocks", "llama-70b"):
        seconds, peak, mesh = in_own_process(__file__, given.engine, name, devices=DEVICES)
        notes.append(f"Planning {name}: {seconds:.1f} s, {peak:.1f} GiB in all, for {mesh}")
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
