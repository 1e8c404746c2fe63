"""Fail if a test was skipped in every one of these JUnit reports, unless it needs a GPU."""

import sys
from xml.etree import ElementTree

ran, skipped = set(), {}
for report in sys.argv[1:]:
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"{case.get('classname')}::{case.get('name')}"
        skip = case.find("skipped")
        if skip is None:
            ran.add(name)
        elif skip.get("message") != "needs an NVIDIA GPU":
            skipped[name] = skip.get("message")

never = [f"{name}: {reason}" for name, reason in skipped.items() if name not in ran]
if never or not ran:
    sys.exit("\n".join(["These tests never ran:", *never]))
print(f"{len(ran)} tests ran in at least one of {len(sys.argv) - 1} runs")
