"""Starts servers on Unix sockets, and asks them. The benchmarks use this too."""

import http.client
import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

PATIENCE = 500  # seconds


@contextmanager
def serving(command, log, **options):
    """Runs a server, whose output goes to the file `log`, and ends all its processes."""
    with open(log, "w") as file:
        options.update(stdout=file, stderr=file, start_new_session=True)
        server = subprocess.Popen(command, **options)
    try:
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def connect(server, path):
    """A connection to a server's socket, as soon as it listens."""
    deadline = time.monotonic() + PATIENCE
    while server.poll() is None and time.monotonic() < deadline:
        connection = socket.socket(socket.AF_UNIX)
        if connection.connect_ex(str(path)) == 0:
            connection.settimeout(PATIENCE)
            return connection
        connection.close()
        time.sleep(0.02)
    raise ConnectionError(f"{server.args} does not listen on {path}")


def post(connection, text="Some text"):
    """The status and the body of the answer to one request, which ends the connection."""
    client = http.client.HTTPConnection("localhost")
    client.sock = connection
    with connection:
        client.request("POST", "/", text, {"Content-Type": "text/plain"})
        response = client.getresponse()
        return response.status, response.read()
