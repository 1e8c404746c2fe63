"""A script that answers as nvidia-smi does: FIELDS LOG ARGUMENTS. It logs what it cannot answer."""

import argparse
import json
import sys

_SUMMARY = "NVIDIA-SMI {driver_version}  Driver Version: {driver_version}  CUDA Version: 13.2"


def answer(gpu: dict[str, str], arguments: list[str]) -> str | None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("-L", "--list-gpus", action="store_true")
    for names in (["--query-gpu"], ["--format"], ["-i", "--id"]):
        parser.add_argument(*names, nargs="?", const="", default="")
    asked, unknown = parser.parse_known_args(arguments)
    fields = [each.strip().removeprefix("gpu_") for each in asked.query_gpu.split(",") if each]
    if unknown or not gpu.keys() >= set(fields):
        return None
    if not fields:
        listing = "GPU {index}: {name} (UUID: {uuid})"
        return (listing if asked.list_gpus else f"{_SUMMARY}\n{listing}").format_map(gpu)
    unit = " MiB" if "nounits" in asked.format else ""
    row = ", ".join(gpu[field].removesuffix(unit) for field in fields)
    return row if "noheader" in asked.format else f"{', '.join(fields)}\n{row}"


if __name__ == "__main__":
    described, log, *words = sys.argv[1:]
    if (text := answer(json.loads(described), words)) is None:
        with open(log, "w", encoding="utf-8") as file:
            file.write(f"it ran `nvidia-smi {' '.join(words)}`, which the stand-in cannot answer")
        sys.exit(2)
    print(text)
