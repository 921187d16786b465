"""Small models and loops. Their sizes divide by no number of ranks."""

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY = 29


def mlp(inputs=5, outputs=2, width=17):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, 19), nn.LayerNorm(19), nn.Linear(19, outputs)
    )


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width + 1),
            nn.Linear(2 * width + 1, width),
        )

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class LanguageModel(nn.Module):
    def __init__(self, width=7, depth=3, tied=False):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def hidden(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, tokens):
        return self.head(self.hidden(tokens))


def sgd(params, **settings):
    return torch.optim.SGD(params, **{"lr": 0.03, "momentum": 0.8} | settings)


def adamw(params, **settings):
    """With a large eps, Adam still feels a wrong constant factor in the gradients."""
    return torch.optim.AdamW(params, **{"lr": 0.02, "eps": 0.03, "weight_decay": 0.1} | settings)


def loss_of(run, model):
    if hasattr(model, "embed"):
        return F.cross_entropy(model(run.tokens(VOCABULARY, 9)), run.tokens(VOCABULARY, 9))
    return F.mse_loss(model(run.randn(4, 5)), run.randn(4, 2))


def prepared(run, model, make_optimizer=sgd, **options):
    model.to(run.device)
    return run.prepare(model, make_optimizer(model.parameters()), **options)


def train(run, model, optimizer, loss=loss_of, steps=3):
    """The ordinary loop. Returns its losses."""
    losses = []
    for _ in range(steps):
        value = loss(run, model)
        run.backward(value, optimizer if hasattr(optimizer, "backward") else None)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(value.detach())
    return losses
