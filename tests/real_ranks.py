"""Ranks under torchrun, on gloo over the loopback interface."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path


def run_on_ranks(script, folder, ranks=2):
    """The script writes `<rank>.json` into `folder`. By its keys, the values of all ranks."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *launch, str(script), str(folder)],
        env={
            **os.environ,
            "GLOO_SOCKET_IFNAME": loopback,
            "PYTHONPATH": str(Path(__file__).parent),
        },
    ) as process:
        try:
            assert process.wait(240) == 0
        finally:
            process.terminate()  # which torchrun passes on to the ranks
    results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
    return {name: tuple(result[name] for result in results) for name in results[0]}
