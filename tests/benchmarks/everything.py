"""Every figure in the manual, each beside its peer. It takes about four hours on two cores, and prints as it goes."""

import subprocess
import sys
from pathlib import Path

from common import arguments


def main():
    parser = arguments(__doc__)
    parser.add_argument("--only", action="append", help="a script's name, without .py; may be repeated")
    options = parser.parse_args()
    places = ["--data", options.data, "--work", options.work]
    model = ["--model", options.work / "adults-0.safetensors"]  # accuracy.py trains it
    runs = [
        ["starting_weights", "accuracy", "screening", "degradation", *places],
        ["accuracy", *places],
        *(["adaptation", part, *places] for part in ("accuracy", "parts", "advice", "episodes", "speed")),
        *(["segmenting", part, *places, *model] for part in ("ratio", "orientation", "speed", "one_film", "memory")),
        *(["federation", part, *places] for part in ("overhead", "scale", "dropouts")),
        *(["large_site", part, *places] for part in ("growth", "copies")),
        ["private_step"],
        *(
            [script, *places]
            for script in ("labels", "reply_idle", "suggestions", "review_page", "whole_job", "node_memory", "timings")
        ),
    ]
    failed = []
    for script, *words in runs:
        if script in (options.only or [script]):
            print(f"\n== {(name := ' '.join([script, *(word for word in words[:1] if word != '--data')]))}", flush=True)
            if subprocess.run([sys.executable, Path(__file__).with_name(f"{script}.py"), *words]).returncode:
                failed.append(name)
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
