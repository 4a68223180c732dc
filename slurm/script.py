"""From a job's parameters to its batch script. What the user typed stays text, or is refused."""

import re
import shlex
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2

from mpicoll.errors import InputError
from mpicoll.slurm.profile import Profile

_TIME = re.compile(r"(\d+-)?\d+(:\d+){0,2}|(?i:unlimited|infinite)")
_FLAG = re.compile(r"(--[A-Za-z][\w-]*|-[A-Za-z]|[A-Za-z][\w-]+)(?:[= ]\s*(.*))?", re.DOTALL | re.ASCII)


class Job(NamedTuple):
    template: str
    name: str
    python: str
    mpi: str
    program: Sequence[str] = ()  # of the `script` template: what to run, before its arguments
    arguments: Sequence[str] = ()
    nodes: int = 1
    tasks_per_node: int = 1
    cpus_per_task: int = 0
    gpus_per_node: int = 0
    time: str = ""
    account: str = ""
    partition: str = ""
    sbatch: Sequence[str] = ()
    env: Sequence[str] = ()
    wrapper: Sequence[str] = ()
    max_requeues: int = 10
    warning_seconds: int = 120


def quote(word: str) -> str:
    """One shell word on one line, so that no part of it can look like a directive."""
    if word.isprintable():
        return shlex.quote(word)
    data = word.encode(errors="surrogateescape")
    return (
        "$'"
        + "".join(chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in data)
        + "'"
    )


def directive(flag: str, value: object = None) -> str:
    """sbatch reads these lines itself: it expands no variable, and has no safe way to escape a quote."""
    text = str(value)
    if value is not None and (not text.isprintable() or re.search(r'["\\]', text)):
        raise InputError(f"{flag} {text!r}: a batch directive cannot hold a line break, a double quote or a backslash")
    shown = text if re.fullmatch(r"[\w%@:,./+=-]+", text, re.ASCII) else f'"{text}"'
    return flag if value is None else f"{flag}{'=' if flag.startswith('--') else ' '}{shown}"


def _parse_directive(text: str) -> tuple[str, str | None]:
    if not (match := _FLAG.fullmatch(text.strip(" "))):
        raise InputError(f"--sbatch {text!r} must be one sbatch option, such as --qos=high")
    return match[1] if match[1].startswith("-") else f"--{match[1]}", match[2]


def _directives(job: Job, site: Profile) -> list[str]:
    time = job.time or site.time
    if time and not _TIME.fullmatch(time):
        raise InputError(f"the time {time!r} is not one of SLURM's forms, such as 30, 2:00:00 or 1-12:00:00")
    wanted: dict[str, object] = {
        "--job-name": job.name,
        "--nodes": job.nodes,
        "--ntasks-per-node": job.tasks_per_node,
        "--cpus-per-task": job.cpus_per_task or site.cpus_per_task,
        "--time": time,
        "--account": job.account or site.account,
        "--partition": job.partition or site.partition,
    }
    if job.gpus_per_node:
        styles = {"gres": ("--gres", f"gpu:{job.gpus_per_node}"), "gpus-per-task": ("--gpus-per-task", 1)}
        flag, count = styles.get(site.gpu_style, ("--gpus-per-node", job.gpus_per_node))
        wanted[flag] = count
    wanted = {flag: value for flag, value in wanted.items() if value} | {
        "--output": "%x-%j.log",
        "--open-mode": "append",
    }
    if job.template != "check" and job.max_requeues:
        wanted["--requeue"] = None
    # USR1 ends a program that does not expect it, so the user's own gets it only with --warning-seconds.
    if job.warning_seconds:
        wanted["--signal"] = f"USR1@{job.warning_seconds}"
    wanted |= dict(map(_parse_directive, (*site.sbatch, *job.sbatch)))
    return [directive(flag, value) for flag, value in wanted.items()]


def _exports(job: Job, site: Profile) -> list[str]:
    exports = [f'{name}="{value}"' for name, value in ((name, value.replace('"', '\\"')) for name, value in site.env)]
    exports += [f"MPICOLL_SHARP={int(site.sharp)}"] if site.sharp is not None else []
    for name, equals, value in (setting.partition("=") for setting in job.env):
        if not equals or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise InputError(f"--env {name + equals + value!r} must be NAME=VALUE")
        exports.append(f"{name}={quote(value)}")
    return exports


def render(job: Job, site: Profile) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: resources.files(__package__).joinpath(name).read_text("utf-8")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["words"] = lambda words: "".join(f" {quote(word)}" for word in words)
    return environment.get_template(f"{job.template}.sbatch.j2").render(
        job=job,
        site=site,
        directives=_directives(job, site),
        exports=_exports(job, site),
        python=site.python or ("python3" if site.container else quote(job.python)),
        mpi=quote(job.mpi),
    )
