"""What fits with only `memory_limit` given, compiled for H100s. It needs no GPU."""

from common import measured, print_groups, show
from jobs import job

GIB, BLOCKS = 2**30, {"1b": 16, "8b": 32, "70b": 80}
# The model, how it is tuned, the tokens of its one row, the devices and the limit.
ROWS = [
    ("8b", "qlora", 524288, 1, "auto"),
    ("8b", "qlora", 98304, 1, "22GiB"),
    ("70b", "qlora", 131072, 1, "auto"),
    ("8b", "full", 8192, 1, "40GiB"),
    ("8b", "full", 4194304, 8, "auto"),
]


def compiled(arguments, options):
    import keras_dtensor as kd

    model, batch = job(*arguments)
    try:
        plan = kd.plan(model, kd.HybridParallel(**options), batch, compile_for="h100")
    except kd.LayoutError as error:
        return {"refused": str(error).splitlines()[0].split(": ")[0]}
    step, chosen = plan.compiled, [one.option for one in plan.estimate.savings]
    sizes = {"memory": step.memory_bytes, "working": step.working_bytes, "host": step.host_bytes}
    return sizes | {"chosen": chosen}


def shown(got):
    if "refused" in got:
        return got["refused"]
    sizes = f"{got['memory'] / GIB:.1f} GiB, and {got['host'] / GIB:.0f} on the host"
    return sizes + ", with `" + ", ".join(got["chosen"]) + "`"


def longest_rows():
    for name, tuning, tokens, devices, limit in ROWS:
        options = {"devices": devices, "context": devices, "memory_limit": limit}
        got = measured("compiled", (name, BLOCKS[name], 1, tokens, tuning), options)
        show(f"Llama {name}, {tuning}, {tokens:,} tokens on {devices}, {limit}", shown(got), "Fits")


def loss_rows():
    fused, stock = (
        measured("compiled", ("8b", 2, 1, 65536, "full", loss), {"devices": 1, "remat": True})
        for loss in ("fused", "accuracy")
    )
    figure = f"{stock['working'] / fused['working']:.2f} ({stock['working'] / GIB:.1f} GiB)"
    show("Keras's loss with accuracy: working memory, over the fused loss's", figure, "≤ 1.1")


def card_rows():
    for name, blocks in BLOCKS.items():
        for tuning in ("qlora", "lora", "full")[: 1 if name == "70b" else 3]:
            arguments = name, blocks, 1, 4096, tuning
            got = measured("compiled", arguments, {"devices": 1, "remat": True})
            show(f"Llama {name}, {tuning}, 4,096 tokens", f"{got['memory'] / GIB:.1f} GiB", "")


if __name__ == "__main__":
    groups = {"longest": longest_rows, "loss": loss_rows, "cards": card_rows}
    print_groups(__doc__, "Job", {"compiled": compiled}, groups)
