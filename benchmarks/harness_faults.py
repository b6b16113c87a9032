"""Faulty optimizers and their mended twins: python benchmarks/harness_faults.py [case ...]"""

import sys
from pathlib import Path

import torch

import gradviz

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "cases"))
from optimizers import CASES

SMALL = {"steps": 200, "shape": (16, 16), "num_parameters": 2, "progress": False}


def warnings_of(optimizer):
    findings = gradviz.stress(optimizer, **SMALL).findings
    return [finding for finding in findings if finding.severity == "warning"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    names = sys.argv[1:] or list(CASES)
    caught = quiet = 0
    for name in names:
        kind, make = CASES[name]
        found, false_alarms = warnings_of(make(True)), warnings_of(make(False))
        caught += (hit := bool(found) and found[0].kind == kind)
        quiet += not false_alarms
        print(f"{'caught' if hit else 'MISSED'} {name}", flush=True)
        for finding in found:
            print(f"    {finding.kind}: {finding.message}")
        for finding in false_alarms:
            print(f"    FALSE ALARM {finding.kind}: {finding.message}")
    print(f"{caught} of {len(names)} faults named first; {quiet} of {len(names)} twins quiet")
