"""How a trial's ranks meet: torchrun's variables, their port, and their messages."""

from __future__ import annotations

import os
import re
import socket
import sys
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

from ...trials.context import Decision, StepPosition, TrialInfo
from ...trials.result import RunResult
from ..errors import UsageError

_ADDRESS = "127.0.0.1"
_PEER_GONE = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|remote process exited|\bgloo/"
)


def variables(rank: int, size: int) -> dict[str, str]:
    loopback = "lo" if sys.platform == "linux" else "lo0"
    interfaces = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    return {
        **{name: os.environ.get(name, loopback) for name in interfaces},
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(size)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": _ADDRESS,
        "TORCHELASTIC_RUN_ID": "trialyard",
        "TORCHELASTIC_RESTART_COUNT": "0",
    }


def refuse_under_torchrun() -> None:
    is_one_of_several = "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    if is_one_of_several or "TORCHELASTIC_RUN_ID" in os.environ:
        raise UsageError(
            "This was started by torchrun or its kin, and each rank would take trials of its own. "
            "Start trialyard by itself, with --nproc-per-trial N: it then starts the ranks."
        )


class Rendezvous:
    """It holds its port from the start, so no other trial or runner can take that.

    It is this process's from then on. Call ``serve`` once the other ranks are forked.
    """

    def __init__(self) -> None:
        self._listener = socket.create_server((_ADDRESS, 0))
        self.port: int = self._listener.getsockname()[1]
        use_port(self.port)

    def serve(self) -> Rendezvous:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        # `init_process_group` in this process finds this server, and starts none of its own.
        start = partial(
            TCPStore,
            _ADDRESS,
            self.port,
            is_master=True,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=self._listener.detach(),
        )
        try:
            self._store = start()
        except NotImplementedError:  # In torch 2.6, the libuv server cannot take an open socket.
            self._store = start(use_libuv=False)
        return self


def use_port(port: int) -> None:
    os.environ.update(MASTER_ADDR=_ADDRESS, MASTER_PORT=str(port))


def has_process_group() -> bool:
    dist = sys.modules.get("torch.distributed")
    return dist is not None and bool(dist.is_available() and dist.is_initialized())


def destroy_process_group() -> None:
    if has_process_group():
        sys.modules["torch.distributed"].destroy_process_group()
        if state := sys.modules.get("accelerate.state"):  # It would make no group again.
            state.AcceleratorState._reset_state(True)  # noqa: SLF001


def is_echo(error: BaseException) -> bool:
    """Whether a collective has failed because another rank has gone."""
    return isinstance(error, RuntimeError) and bool(_PEER_GONE.search(str(error)))


def use_own_gpu(rank: int, *, at_once: bool) -> None:
    """So that ``.cuda()`` and ``"cuda"`` mean this rank's GPU, as they do with one process.

    Unless ``at_once``, it waits for CUDA to start, so that the script can first set its variables.
    """
    import torch

    def choose() -> None:
        torch.cuda.set_device(rank % torch.cuda.device_count())

    if not at_once:
        torch.cuda._lazy_call(choose)  # type: ignore[no-untyped-call]  # noqa: SLF001
    elif torch.cuda.is_available():
        choose()


# What rank 0 and the other ranks say to each other.


@dataclass(frozen=True, kw_only=True)
class Begin:
    info: TrialInfo
    port: int | None
    """For the trial's process group; ``None`` if the script's set-up has made one."""
    study: str
    directions: list[Any]
    params: dict[str, Any]
    user_attrs: dict[str, Any]
    study_attrs: dict[str, Any]


@dataclass(frozen=True)
class Sent:
    """A value under a key: a parameter, a pruner's answer, or one shared or gathered."""

    key: tuple[Any, ...]
    value: Any


@dataclass(frozen=True)
class ActAt:
    position: StepPosition
    action: Decision


class Order(Enum):
    """From rank 0."""

    ASK_POSITION = auto()  # Say which step you have last passed, and pass no other until ActAt.
    TOLD_TO_LEAVE = auto()  # Only for cutting a validation short.
    OBJECTIVE_OVER = auto()  # Rank 0's is, so nothing more will be sent.
    CLEAN_UP = auto()  # Every rank's objective is over.


@dataclass(frozen=True, kw_only=True)
class RankEnded:
    """A rank's objective is over, or its process has died."""

    rank: int
    ending: RunResult | None = None
    """Only if that rank has ended the trial by itself, with an error or by pruning it."""
    traceback: str = ""
    exit_code: int | None = None
    is_echo: bool = False
    """Its error seems to say only that another rank has gone, or what rank 0 will say too."""
