"""torch.compile, before or after prepare, changes no result and does not recompile in steady steps."""

import pytest
import torch
from support.compiling import Graphs
from support.models import Block, LanguageModel, adamw, prepared, sgd, train
from support.oracle import matches_oracle
from support.paths import not_simulated

from zeroshard.optim import adam


@pytest.mark.ranks(2, seconds=150)
@pytest.mark.parametrize(
    ("what", "when", "stage", "precision"),
    [
        ("blocks", "before", 3, "fp32"),
        ("blocks", "after", 2, "bf16"),
        ("model", "before", 2, "fp32"),
        ("model", "after", 3, "bf16"),
    ],
)
def test_compiled_training(what, when, stage, precision):
    graphs = []

    def backend(graph, inputs):
        graphs.append(sum("linear" in str(node.target) for node in graph.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compiled(model):
        if what == "model":
            return torch.compile(model, backend=backend)
        for index, block in enumerate(model.blocks):
            if index % 2:
                block.compile(backend=backend)
            else:
                model.blocks[index] = torch.compile(block, backend=backend)
        return model

    def loop(run):
        torch._dynamo.reset()
        plain = model = LanguageModel(depth=10)
        if run.sharded and when == "before":
            model = compiled(model)
        model, optimizer = prepared(run, model, adamw)
        if run.sharded and when == "after":
            model = compiled(model)
        losses = train(run, model, optimizer, steps=2)
        with torch._dynamo.config.patch(error_on_recompile=True):
            losses += train(run, model, optimizer, steps=2)
        assert not run.sharded or adam.applies(optimizer, optimizer._unprepared)
        state = {name.replace("_orig_mod.", ""): value for name, value in plain.state_dict().items()}
        run.models.clear()
        return losses, state

    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        matches_oracle(loop, 1e-5 if precision == "fp32" else 0.05, stage=stage, precision=precision, units=[Block])
    assert max(graphs) >= 2, "a block's two layers should be in one graph"
    assert len(graphs) <= 6, graphs


@pytest.mark.ranks(2, seconds=150)
@pytest.mark.parametrize(
    ("how", "recompute", "fp8"),
    [
        ("in place", False, False),
        ("in place", True, False),
        ("wrapped", True, False),
        ("whole", True, False),
        pytest.param("in place", True, True, marks=not_simulated("it has no 8-bit floats")),
    ],
)
def test_all_blocks_share_one_graph_and_nothing_is_compiled_after_the_second_step(how, recompute, fp8):
    graphs = Graphs()

    def loop(run):
        torch._dynamo.reset()
        plain = model = LanguageModel(width=16, depth=4)
        if fp8:
            from torchao import float8

            float8.convert_to_float8_training(model.blocks, config=float8.Float8LinearConfig(emulate=True))
        for index, block in enumerate(model.blocks if run.sharded else ()):
            if how == "wrapped":
                model.blocks[index] = torch.compile(block, backend=graphs)
            elif how == "in place":
                block.compile(backend=graphs, fullgraph=True)
        model, optimizer = prepared(run, model, sgd)
        if run.sharded and how == "whole":
            model = torch.compile(model, backend=graphs)
        losses = train(run, model, optimizer, steps=2)
        with torch.compiler.set_stance("fail_on_recompile"):
            losses += train(run, model, optimizer, steps=2)
        run.models.clear()
        return losses, {name.replace("_orig_mod.", ""): value for name, value in plain.state_dict().items()}

    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        matches_oracle(loop, stage=3, units=[Block], recompute=recompute)
    assert graphs.runs_of_those_with("gelu") == [4 * 4 * (2 if recompute else 1)]
