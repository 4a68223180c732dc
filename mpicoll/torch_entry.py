"""Registers the torch backend. It runs inside every `import torch`, so it imports nothing and cannot fail."""

import sys
from contextlib import suppress
from typing import Any

NAME = "mpicoll"


def calling_frame(function: str) -> Any:
    """The nearest frame of that function of torch's, if this call came through it."""
    frame: Any = sys._getframe()
    while frame and not (frame.f_code.co_name == function and frame.f_globals["__name__"].startswith("torch.")):
        frame = frame.f_back
    return frame


def _wants_mpicoll() -> bool:
    # torch tells a rendezvous handler nothing of the backend.
    frame = calling_frame("init_process_group")
    return bool(frame) and NAME in str(frame.f_locals.get("backend"))


def _create(*arguments: Any) -> Any:
    from mpicoll.torch.rendezvous import create_group

    return create_group(*arguments)


def _over_mpi(url: str, **options: Any) -> Any:
    from mpicoll.torch.rendezvous import meet

    return meet(url, _wants_mpicoll(), options.get("timeout"))


def register() -> None:
    with suppress(Exception):
        import torch.distributed as dist

        if NAME.upper() in dist.Backend._plugins:
            return
        handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
        from_environment, defaults = handlers["env"], dict(dist.Backend.default_device_backend_map)
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
        dist.Backend.default_device_backend_map.update(defaults)
        handlers.setdefault("mpi", _over_mpi)
        # With no init_method torch asks for MASTER_ADDR, which this backend has no use for.
        handlers["env"] = lambda url, **options: (_over_mpi if _wants_mpicoll() else from_environment)(url, **options)
