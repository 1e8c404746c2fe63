"""Runs each argument as a cell in a real Jupyter kernel, and prints what each gave."""

import json
import sys

from jupyter_client.manager import start_new_kernel

manager, client = start_new_kernel(kernel_name="python3")  # It listens on loopback.
try:
    for cell in sys.argv[1:]:
        reply = client.execute_interactive(
            cell, user_expressions={"result": "result"}, timeout=60, output_hook=lambda _: None
        )["content"]
        value = reply.get("user_expressions", {}).get("result", {}).get("data", {})
        print(json.dumps(reply.get("evalue") or value.get("text/plain")))
finally:
    client.stop_channels()
    manager.shutdown_kernel(now=True)
