"""`vllm serve` on loopback, with the tests' workers: `python -m ... MODEL PORT`."""

import json
import sys

from .engine import options

# isort: split
from vllm.entrypoints.cli.main import main


def _flag(name, value):
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{'' if value else 'no-'}{name}"
    return f"--{name}={value if isinstance(value, str) else json.dumps(value)}"


if __name__ == "__main__":
    model, port = sys.argv[1:]
    chosen = options() | {"host": "127.0.0.1", "port": port}
    sys.argv[1:] = ["serve", model, *map(_flag, chosen, chosen.values())]
    main()
