"""Detect a norm with a different epsilon."""

from porter.diagnosis.site import Finding, Site, contrast

USUAL = (1e-3, 1e-5, 1e-6, 1e-12, 1e-4, 1e-2, 1e-8, 2e-5)


def explain(site: Site) -> Finding | None:
    own, stated = site.target.config.get("epsilon"), site.source.config.get("epsilon")
    if own is None:
        return None
    candidates = USUAL if stated is None else (stated,)
    for epsilon in candidates:
        if epsilon and epsilon != own and site.restored_by(epsilon=epsilon):
            return contrast("norm-epsilon", f"has epsilon {epsilon:g}", f"has {own:g}", f"Set it to {epsilon:g}.")
    return None
