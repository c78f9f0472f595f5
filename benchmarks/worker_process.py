"""The harness side of the protocol in workers/protocol.py."""

import contextlib
import json
import queue
import subprocess
import tempfile
import threading
import time


class WorkerError(Exception):
    """A case raised an exception, exceeded its timeout, or terminated the worker."""

    def __init__(self, message, details=""):
        super().__init__(message)
        self.details = details


class WorkerProcess:
    """A worker subprocess that starts on the first request, and restarts on the first request after a failure."""

    def __init__(self, command, environment):
        self.command, self.environment = command, environment
        self.process = self.version = self.startup_seconds = None

    def run_case(self, case, timeout):
        """Return the worker's report, or None if it does not support `case`. `timeout` includes any startup."""
        deadline = time.monotonic() + timeout
        if self.process is None:
            self._start_process(deadline)
        with contextlib.suppress(BrokenPipeError):  # `_read_message` reports the exit status.
            self.process.stdin.write(json.dumps(case, default=str).encode() + b"\n")
        report = self._read_message(deadline)
        if report is not None and "error" in report:
            if "out of memory" in report["error"].lower() or "RESOURCE_EXHAUSTED" in report["error"]:
                raise WorkerError("out of memory", report["traceback"])
            self.close()  # Other device errors can invalidate the CUDA context.
            raise WorkerError(report["error"].splitlines()[0][:200], report["traceback"])
        return report

    def close(self):
        """Terminate the subprocess, if it is running."""
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.process.stdin.close()
            self._log.close()
            self.process = None

    def _start_process(self, deadline):
        start_time = time.monotonic()
        self._log, self._lines = tempfile.TemporaryFile(), queue.SimpleQueue()  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self.process = subprocess.Popen(self.command, env=self.environment, bufsize=0, **pipes)
        threading.Thread(target=_forward_lines, args=(self.process.stdout, self._lines), daemon=True).start()
        self.version = self._read_message(deadline)["version"]
        self.startup_seconds = time.monotonic() - start_time

    def _read_message(self, deadline):
        try:
            line = self._lines.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            self.close()
            raise WorkerError("timeout") from None
        if line is not None:
            return json.loads(line)
        exit_status = self.process.wait()
        self._log.seek(0)
        log = self._log.read().decode(errors="replace")[-4000:]
        self.close()
        raise WorkerError(f"worker exited with status {exit_status}", log)


def _forward_lines(stream, lines):
    """Put each protocol line of `stream` on the queue `lines`, and then None. Imports can print other lines."""
    with stream:
        for line in stream:
            if line.startswith((b'{"', b"null")):
                lines.put(line)
    lines.put(None)
