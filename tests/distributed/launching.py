"""Starts a script as two ranks on the loopback interface, and runs a script's checks inside them."""

import contextlib
import datetime
import os
import socket
import subprocess
import sys
import time
import traceback
import warnings
from pathlib import Path

import torch
from torch import distributed as dist

HERE = Path(__file__).parent
# Far longer than a launch takes. It only ends a hang.
SECONDS = 900


def run_ranks(script, folder, *arguments):
    """Returns each rank's exit code and output. They find each other through a file."""
    logs = [folder / f"rank{rank}.log" for rank in range(2)]
    command = [sys.executable, HERE / script, folder, *arguments]
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(_running(command, log, RANK=str(r))) for r, log in enumerate(logs)]
        deadline = time.monotonic() + SECONDS
        with contextlib.suppress(subprocess.TimeoutExpired):
            for rank in ranks:
                rank.wait(deadline - time.monotonic())
    return [rank.returncode for rank in ranks], [log.read_text() for log in logs]


def run_torchrun(script, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    log = folder / "torchrun.log"
    with (
        _running([*command, HERE / script, folder], log) as job,
        contextlib.suppress(subprocess.TimeoutExpired),
    ):
        job.wait(SECONDS)
    return job.returncode, log.read_text()


@contextlib.contextmanager
def _running(command, log, **variables):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    path = os.pathsep.join([str(HERE.parent), os.environ.get("PYTHONPATH", "")])
    variables |= {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    with log.open("w") as output:
        process = subprocess.Popen(command, env=os.environ | variables, stdout=output, stderr=output)
    try:
        yield process
    finally:
        # torchrun stops its workers when it is asked to end, but not when it is killed.
        process.terminate()
        try:
            process.wait(40)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def folder():
    return Path(sys.argv[1])


def join_job():
    meeting, limit = (folder() / "meeting").as_uri(), datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", meeting, limit, world_size=2, rank=int(os.environ["RANK"]))


def run_checks(namespace):
    """Every function named check_*, or those named on the command line. Returns whether all passed."""
    from dither.errors import DitherWarning

    warnings.simplefilter("error", DitherWarning)
    warnings.filterwarnings("ignore", "Do not trust this posterior yet")
    passed = True
    for name in sys.argv[2:] or [name for name in namespace if name.startswith("check_")]:
        began = time.process_time()
        # As users often do, so that nothing agrees by luck.
        torch.manual_seed(100 + dist.get_rank())
        try:
            namespace[name]()
        except BaseException:
            passed = False
            print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
        else:
            print(f"passed {name} in {time.process_time() - began:.1f} s", flush=True)
        dist.barrier()
    return passed


def main(namespace):
    join_job()
    passed = run_checks(namespace)
    dist.destroy_process_group()
    # After DDP, torch's gloo threads outlive their group. One that frees a tensor while Python shuts down
    # aborts the process, so the shutdown is skipped.
    sys.stdout.flush()
    os._exit(not passed)


def assert_same_on_all_ranks(tree):
    found = [None, None]
    dist.all_gather_object(found, tree)
    torch.testing.assert_close(*found, rtol=0, atol=0)
