"""A compiled step's time at a profile's rates: its products' arithmetic, and the bytes it sends."""

import collections
import functools

import numpy as np


def of_program(text, plan, mesh, profile, rounds):
    """Seconds of arithmetic, and of sending. A loop of no known length takes `rounds` turns."""
    from keras_dtensor.backends.xla import arithmetic, hlo

    computations = hlo.parsed(text)

    @functools.cache
    def cost(name):
        """With the number of cuDNN's calls, whose branch is the one that usual masks take."""
        total, known = np.zeros(3), computations[name]
        for found in known.values():
            line, inner = found.string, list(map(cost, arithmetic.callees(found, computations)))
            if found[4] == "conditional":
                inner = [max(inner, key=lambda own: own[::-1].tolist())]
            turns = hlo.trip_count(line) or (rounds if found[4] == "while" else 1)
            sent = sum(seconds(one, plan, profile) for one in hlo.sent_by(found, known, 1, mesh))
            total += turns * sum(inner)
            busy = arithmetic.of_instruction(found, known) / profile.flops
            total += busy, sent, arithmetic.ATTENTION in line
        return total

    return cost(list(computations)[-1])[:2]


def seconds(sent, plan, profile):
    from keras_dtensor.planner import links

    return sent.bytes / links.rates(profile, sent.op, plan.mesh.shape, sent.axes)[0]


def of_step(program, plan, profile, rounds):
    """The busiest stage's arithmetic and sending, and the idle share that its pipeline adds."""
    if not plan.stages and not program.shares_blocks:
        return *of_program(plan.compiled.text, plan, plan.mesh, profile, rounds), 0
    from keras_dtensor.backends.xla.pipelines import actions, costs

    piece = functools.cache(lambda x, mesh: of_program(x.text, plan, mesh, profile, rounds))
    stages = collections.defaultdict(lambda: np.zeros(2))
    for action in program.action_list.actions:
        if isinstance(action, actions.Run):
            stages[action.mesh] += piece(action.program, action.mesh)
        for mesh, sent in costs.sent_by(action):
            stages[mesh][1] += seconds(sent, plan, profile)
    if not plan.stages:
        return *stages[plan.mesh], 0
    parts = 1 + max(turn.micro_batch for turn in plan.compiled.turns)
    return *max(stages.values(), key=sum), plan.schedule.idle_share(parts)
