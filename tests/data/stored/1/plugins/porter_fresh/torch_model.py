"""fresh in PyTorch. Replace it with your library's own class, giving logits."""

from torch import nn


class Net(nn.Module):
    def __init__(self, classes, epsilon):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(8, eps=epsilon)
        self.head = nn.Linear(8, classes)

    def forward(self, x):
        return self.head(self.norm(self.conv(x)).relu().mean((2, 3)))


def build(settings):
    return Net(settings["classes"], settings["epsilon"])
