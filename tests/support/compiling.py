"""A backend for torch.compile that says what was compiled, and how often it ran."""

import torch


class Graphs:
    def __init__(self):
        self.code = []
        self.runs = []

    def __call__(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        place = len(self.runs)
        self.code.append(graph.code)
        self.runs.append(0)

        def counting(*args):
            self.runs[place] += 1
            return compiled(*args)

        return counting

    def runs_of_those_with(self, operation):
        return [runs for code, runs in zip(self.code, self.runs, strict=True) if operation in code]
