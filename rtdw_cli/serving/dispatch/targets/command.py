"""A command, run once for each message. Rows reach it on stdin and nowhere else."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from rtdw_cli.errors import BadData
from rtdw_cli.serving.dispatch.settings import Settings
from rtdw_cli.serving.dispatch.targets import Message, MessageTarget, Undelivered

_GRACE_SECONDS = 2  # between SIGTERM and SIGKILL


class Command(MessageTarget):
    SETTINGS = ("batch",)
    IS_ACTION = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        given = settings.values["command"]
        words = ["/bin/sh", "-c", given] if isinstance(given, str) else given
        if not (
            given and isinstance(words, list) and all(isinstance(w, str) and "\0" not in w for w in words)
        ):
            raise settings.error("command", 'expected a shell line, or words such as ["./notify", "-q"].')
        self._words, self._folder, self._name = words, settings.folder, settings.name
        self._process: subprocess.Popen[bytes] | None = None
        # Its arguments may hold a token.
        self.shown = "command" if isinstance(given, str) else f"command {Path(words[0]).name}"

    def send(self, message: Message) -> None:
        environment = os.environ | {"RTDW_SUBSCRIPTION": self._name, "RTDW_IDEMPOTENCY_KEY": message.key}
        try:
            self._process = process = subprocess.Popen(
                self._words, stdin=subprocess.PIPE, cwd=self._folder, env=environment, start_new_session=True
            )
        except OSError as error:
            raise Undelivered(f"it can't be started: {error.strerror}") from None
        try:
            process.communicate(message.lines, self.timeout)
        except subprocess.TimeoutExpired:
            self.close()
            raise Undelivered(f"it was stopped after {self.timeout:g} s") from None
        finally:
            self._process = None
        if (status := process.returncode) < 0:
            raise Undelivered(f"it was ended by signal {-status}")
        if status:
            raise Undelivered(f"exit status {status}", is_final=status == BadData.status)

    def close(self) -> None:
        """End the command and all that it has started."""
        if process := self._process:
            with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(_GRACE_SECONDS)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
