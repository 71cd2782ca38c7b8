"""What a campaign or a soak prints."""

import json
import sys


def progress(text):
    print(text, file=sys.stderr, flush=True)


def summary(judge):
    return {
        "faults": dict(sorted(judge.faults.items())),
        "checked": dict(sorted(judge.checked.items())),
        "errors": dict(sorted(judge.errors.items())),
        "longest_call_seconds": round(judge.longest_call, 2),
        "violations": judge.violations,
    }


def show(report, as_json):
    if as_json:
        print(json.dumps(report, indent=2))
        return
    for name, value in report.items():
        if isinstance(value, dict):
            print(f"{name}:" if value else f"{name}: none")
            for key, entry in value.items():
                print(f"  {key:<32}{entry:>8}")
        elif isinstance(value, list):
            print(f"{name}: {len(value) or 'none'}")
            for entry in value:
                print("  " + "  ".join(f"{key}={field}" for key, field in entry.items()))
        else:
            print(f"{name}: {value}")
