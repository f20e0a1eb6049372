"""Noticing at start-up that a dependency has renamed something private that we lean on."""


def require_names(owner: object, *names: str) -> None:
    """Without it, our override of a renamed method would never be called, and nothing would say so."""
    kind = owner if isinstance(owner, type) else type(owner)
    for name in names:
        if not hasattr(owner, name):
            raise RuntimeError(
                f"hf_multiloss relies on {kind.__module__}.{kind.__name__}.{name}, which the installed "
                "libraries no longer have. Upgrade hf_multiloss, or install their earlier releases."
            )
