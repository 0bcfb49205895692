def build():
    from torch import nn
    blocks = [
        nn.Sequential(nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3, 1e-3), nn.ELU()) for _ in range(4)
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(90, 2))


_factory = build


def build(settings):
    return _factory()
