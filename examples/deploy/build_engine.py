"""A deployment build step: build the checked-in policy, and fail if it misses its budget."""

import argparse
import sys

import autotune


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "policy", "samples", "folder"):
        parser.add_argument(name)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--max-err", help="overrides the policy's budget")
    args = parser.parse_args()

    try:
        try:
            result = autotune.build(
                args.model,
                args.policy,
                data=args.samples,
                max_err=args.max_err,
                backend=args.backend,
            )
        except autotune.BudgetNotMet as miss:
            result = miss.result
        # Saving a miss too moves the last build's engine aside, so that it cannot be shipped.
        result.save(args.folder)
    except autotune.AutotuneError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status

    for warning in result.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    print(result.verdict)
    return 0 if result.met else 1


if __name__ == "__main__":
    sys.exit(main())
