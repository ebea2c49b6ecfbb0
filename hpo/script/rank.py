"""A rank other than 0 that runs the script's set-up itself. Only rank 0 runs this."""

from __future__ import annotations

import os
import signal
import socket
import sys
from functools import partial

from ..effects.files import KeptFiles
from ..ranks import rendezvous
from ..ranks.follower import follow, give_up
from ..study.config import RunnerConfig
from ..worker.messages import Channel, Launch
from ..worker.spec import ObjectiveSpec
from ..worker.supervisor_connection import STOP_SIGNALS, die_with_parent
from .program import run_program


def main(descriptor: int, leader: int) -> None:
    die_with_parent(leader)
    for number in STOP_SIGNALS:  # It ends with rank 0.
        signal.signal(number, lambda *_: None)
    os.set_inheritable(descriptor, False)
    channel = Channel(socket.socket(fileno=descriptor))
    launch = channel.next()
    assert isinstance(launch, Launch)
    rendezvous.use_own_gpu(int(os.environ["RANK"]))

    def work(spec: ObjectiveSpec, options: RunnerConfig, kept: KeptFiles) -> bool:
        kept.end(put_back=True)
        follow(channel, lambda: spec.objective)

    run_program(launch.options, launch.set_up, work, partial(give_up, channel))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
