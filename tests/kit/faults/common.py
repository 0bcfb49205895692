import numpy as np
import torch


def randomised(model, seed):
    """Seeded values near the usual scale, with nothing left at 0 or 1."""
    random = np.random.default_rng(seed)
    for variable in model.weights:
        shape = tuple(variable.shape)
        if variable.name in ("gamma", "moving_variance"):
            variable.assign(random.uniform(0.3, 1.5, shape) * (0.1 if "var" in variable.name else 0.5))
        elif "kernel" in variable.name:
            variable.assign(random.normal(size=shape) / np.sqrt(np.prod(shape[:-1])))
        elif "seed" not in variable.name:
            variable.assign(random.normal(size=shape) * 0.3)
    return model


def loaded(module, state):
    module.load_state_dict(
        {name: torch.tensor(np.array(values), dtype=torch.float32) for name, values in state.items()}, strict=False
    )
    return module.eval()


def swap(state, one, other):
    state[one], state[other] = state[other], state[one]


def change(name, function):
    return lambda state: state.update({name: function(state[name])})


def batch(seed, *shape):
    return np.random.default_rng(seed + 1000).normal(size=shape).astype(np.float32)
