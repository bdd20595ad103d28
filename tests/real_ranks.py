"""Ranks under torchrun, on gloo over the loopback interface."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def torchrun(script, *arguments, ranks=2, **options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    with subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *launch, script, *arguments],
        env={
            **os.environ,
            "GLOO_SOCKET_IFNAME": loopback,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        },
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()  # which torchrun passes on to the ranks


def run_on_ranks(script, folder, ranks=2):
    """The script writes `<rank>.json` into `folder`. By its keys, the values of all ranks."""
    with torchrun(script, folder, ranks=ranks) as process:
        assert process.wait(240) == 0
    results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
    return {name: tuple(result[name] for result in results) for name in results[0]}
