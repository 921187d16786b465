"""torch.compile, before or after prepare, changes no result and does not recompile in steady steps."""

import pytest
import torch
from support.models import Block, LanguageModel, adamw, prepared, train
from support.oracle import matches_oracle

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
