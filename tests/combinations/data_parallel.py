"""Runs a plan in which every rank has the whole model. The oracle has a plain model for each rank."""

import warnings

from support.ranks import on_ranks

import zeroshard
from combinations.comparing import as_weights, require_close, require_equal
from combinations.loop import train
from combinations.plans import rounds
from combinations.sides import PlainSide, ShardedSide


def check(plan, folder, seconds):
    plain = PlainSide(plan)
    start = as_weights(plain.models[0].state_dict())
    is_rounded, before = plan.optimizer == "muon", None  # Muon computes in bf16
    for number, phase in enumerate(plan.phases):
        options = phase.options
        is_rounded |= rounds(options)
        plain.begin(phase)
        expected = train(plain, phase.steps)
        results = on_ranks(phase.ranks, _run_phase, plan, number, folder, seconds=seconds)
        for rank, result in enumerate(results):
            where = f"phase {number}, rank {rank}"
            require_close(result["seen"], expected[rank], start, is_rounded, where)
            if not plan.ignores:
                shared = {name: value for name, value in result["saved"].items() if ".norm." not in name}
                require_equal(shared, results[0]["saved"], f"{where}: the state beside rank 0's", subset=True)
            # Compact state is rounded again when it comes from other options or ranks.
            if before and (phase.repeats or not options.get("compact_state")):
                saver = rank if rank < len(before) else 0
                require_equal(result["loaded"], before[saver]["saved"], f"{where}: the load")
            # Below stage 3, compressed updates leave the resident weights other than a load does.
            if phase.repeats and not (options.get("compress_traffic") and options["stage"] < 3):
                require_equal(result["seen"], before[rank]["unbroken"], f"{where}: beside the run that never stopped")
        before = results


def _run_phase(plan, number, folder):
    warnings.simplefilter("ignore")
    phase, later = plan.phases[number], plan.phases[number + 1 :]
    side = ShardedSide(plan, phase, folder)
    model, optimizers, result = side.model, side.optimizers[side.rank], {}
    if number:
        assert zeroshard.load(f"{folder}/checkpoint", model, optimizers) == {"phase": number - 1}
        result["loaded"] = side.state()
    result["seen"] = train(side, phase.steps)[side.rank]
    result["saved"] = side.state()
    zeroshard.save(f"{folder}/checkpoint", model, optimizers, {"phase": number}, background=phase.background)
    if later and later[0].repeats:
        result["unbroken"] = train(side, later[0].steps)[side.rank]
    zeroshard.save(f"{folder}/last", model)  # which waits for the save before it
    return result
