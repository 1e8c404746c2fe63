"""The architecture that cutlass's Python DSL compiles for."""

from typing import Any

from ._runtime import Runtime


def adapt(helpers: Any) -> None:
    runtime = Runtime("cuda")

    def capability(device_id: int = 0) -> tuple[int | None, int | None]:
        if not runtime.count():
            return None, None
        device = runtime.properties(device_id)
        return device["major"], device["minor"]

    runtime.answer(helpers, "get_compute_capability_major_minor", capability)
