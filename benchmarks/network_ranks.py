"""Runs on separate hosts for network.py: times the named contenders call by call."""

import json
import sys
from pathlib import Path

import numpy as np

import mpicoll
from mpicoll.cli.measure import Case, interleave


def beside_python(case):
    """The async call, while this thread spins in the interpreter."""
    start = case.call(True, algorithm="ring", async_op=True)

    def call():
        handle = start()
        while not handle.done():
            sum(index * index for index in range(2000))
        handle.wait()

    return call


def sent_bytes():
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    comm, rows = mpicoll.init(aggregators=request.get("aggregators", 0)), []
    for nbytes in request["sizes"]:
        case = Case(comm, "all_reduce", nbytes)
        special = {"library": case.mpi_call, "async": lambda case=case: beside_python(case)}
        contenders = {
            name: special[name]() if name in special else case.call(True, algorithm=name) for name in request["names"]
        }
        times = interleave(comm, contenders, case.fill, request.get("seconds", 0.5), request.get("calls"))
        comm.barrier()
        before = sent_bytes()
        comm.barrier()
        contenders[request["names"][0]]()
        comm.barrier()
        first = times[request["names"][0]]
        rows.append(
            {
                "seconds": {name: float(np.median(values)) for name, values in times.items()},
                "slower": {name: float(np.median(values / first)) for name, values in times.items()},
                "sent": comm.all_reduce(sent_bytes() - before, op="max"),
            }
        )
    if comm.rank == 0:
        print(json.dumps(rows))
