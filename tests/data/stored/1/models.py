import torch


def source():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 4))


def target():
    return torch.nn.Linear(6, 4)
