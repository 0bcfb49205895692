"""A small pre-norm encoder that several families port from or to."""

from exam import chain
from torch import nn

WIDTH, HEADS = 24, 3


class SelfAttention(nn.Module):
    def __init__(self, divisor=(WIDTH // HEADS) ** 0.5):
        super().__init__()
        self.divisor = divisor
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def heads(self, x):
        return [
            projection(x).reshape(x.shape[0], x.shape[1], HEADS, -1).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        ]

    def merge(self, mixed):
        return self.out(mixed.transpose(1, 2).flatten(2))

    def forward(self, x):
        query, key, value = self.heads(x)
        return self.merge((query @ key.transpose(2, 3) / self.divisor).softmax(-1) @ value)


class Block(nn.Module):
    def __init__(self, attention=SelfAttention, norm=nn.LayerNorm):
        super().__init__()
        self.norm1, self.attn, self.norm2 = norm(WIDTH), attention(), norm(WIDTH)
        self.mlp = chain(up=nn.Linear(WIDTH, 40), act=nn.ReLU(), down=nn.Linear(40, WIDTH))

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


def encoder(block=Block, **parts):
    return chain(stem=nn.Linear(10, WIDTH), first=block(**parts), second=block(**parts), head=nn.Linear(WIDTH, 5))
