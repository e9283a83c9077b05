"""`launch`: run a task on every rank of a run. This side never imports torch."""

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

from pipetrain.config.schema import Config
from pipetrain.launch import fork_server
from pipetrain.launch.messages import ABORT, STARTED, LaunchRequest, LaunchResult
from pipetrain.launch.output import Output, relayed
from pipetrain.launch.processes import STOP_SIGNALS
from pipetrain.utils import run_log
from pipetrain.utils.errors import Interrupted, RunError
from pipetrain.utils.redaction import now_hidden

if TYPE_CHECKING:
    from pipetrain.distributed.world import World

Task = Callable[[Config, "World"], Any]

TRANSFORMERS_BASE = ["transformers.modeling_utils", "transformers.models.auto.modeling_auto"]
DUPLICATE_SECONDS = 0.02  # wrappers such as `timeout` deliver one Ctrl-C twice
ABORT_SECONDS = 3.0


def launch(task: str | Task, config: Config, run_dir: Path, preload: Sequence[str] = (), precheck: str = "") -> Any:
    """Call `task(config, world)` on every rank and return the result of the first rank that this launcher started.

    `task` is a callable or its dotted name. Its module and those in `preload` are imported once, and the function that
    `precheck` names is called with the config, before the ranks are forked.
    Raises RefusedError, RunError or Interrupted with the first cause, once all ranks have ended.
    """
    module = task.rpartition(".")[0] if isinstance(task, str) else getattr(task, "func", task).__module__
    request = LaunchRequest(
        task=task if isinstance(task, str) else cloudpickle.dumps(task),
        precheck=precheck,
        config=config,
        run_dir=Path(run_dir).absolute(),
        preload=[module, *preload, *(TRANSFORMERS_BASE if config.model.kind == "hf" else [])],
        environment=dict(os.environ),
        directory=os.getcwd(),
        path=[os.path.abspath(entry) for entry in sys.path],
        hidden=now_hidden(),
        keeps_log=run_log.is_wanted.get(),
    )
    sys.stdout.flush()
    sys.stderr.flush()
    with (
        caught_signals() as signals,
        relayed() as output,
        fork_server.borrow() as server,
        server.submit(request, output.descriptors) as channel,
    ):
        ended = _await_result(channel, signals, output)
        server.imported = ended.imported
    if ended.failure:
        raise ended.failure.exception()
    return pickle.loads(ended.result)


def _await_result(channel: Connection, signals: list[int], output: Output) -> LaunchResult:
    started, forwarded = False, False
    try:
        while True:
            ready = wait([channel, *output.pipes], 0.05)
            output.relay()
            if channel in ready:
                if isinstance(message := channel.recv(), LaunchResult):
                    return message
                if message is STARTED:
                    started = True
                    continue
                with contextlib.suppress(OSError):  # a closed terminal must not end the run
                    print(message, file=sys.stderr, flush=True)
            if signals and not started:
                raise Interrupted(signals[0])
            if signals and not forwarded:
                channel.send(signals[0])
                forwarded = True
            if signal.SIGINT in signals[1:]:
                channel.send(ABORT)
                while channel.poll(ABORT_SECONDS) and not isinstance(channel.recv(), LaunchResult):
                    pass  # the run folder is not free until the ranks are dead
                raise Interrupted(signal.SIGINT)
    except (EOFError, ConnectionError):
        if signals:
            raise Interrupted(signals[0]) from None
        raise RunError(
            "The process that watches the ranks was killed or crashed, and the ranks ended with it. "
            "If nobody killed it, the machine may have run out of memory."
        ) from None


@contextlib.contextmanager
def caught_signals() -> Iterator[list[int]]:
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    last = 0.0

    def catch(number: int, _frame: object) -> None:
        nonlocal last
        if time.monotonic() - last > DUPLICATE_SECONDS:
            received.append(number)
        last = time.monotonic()

    previous = {number: signal.signal(number, catch) for number in STOP_SIGNALS}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
