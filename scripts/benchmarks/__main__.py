"""Run the agent and its baseline in turn, each in a fresh lab, and print medians and ratios."""

import argparse
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from harness import Host, Lab

from . import balancer, fleet, floor, objects, rotation, stream, tenfold, upgrades, velero, work
from .sides import Agent, Baseline, OtherBuild, Side
from .work import Sample

Session = Callable[[Lab, Side], Iterator[Sample]]

# A session yields its kinds of work in this order, each building on the one before.
SESSIONS: dict[Session, list[str]] = {
    work.bootstrap: ["bootstrap"],
    work.three_hosts: ["up", "upgrade"],
    work.backup_and_restore: ["backup", "restore"],
    work.large_backup_and_restore: ["backup-large", "restore-large"],
    work.behind_virtual_ip: ["virtual-ip"],
}
FLOORS: dict[Session, Callable[[Lab], Iterator[Sample]]] = {
    work.bootstrap: floor.bootstrap,
    work.three_hosts: floor.three_hosts,
    work.backup_and_restore: floor.backup_and_restore,
    work.large_backup_and_restore: floor.large_backup_and_restore,
}
# These have no baseline program, and print their own figures.
ALONE: dict[str, Callable[[Lab, int], None]] = {
    "stream": stream.throughput,
    "stream-one-disk": stream.throughput_on_etcds_disk,
    "idle": stream.idle,
    "balancer": balancer.beside_haproxy,
    "undelete": objects.undelete,
    "history": objects.history,
    "one-object": objects.one_object,
    "velero": velero.beside_undelete,
    "apply": fleet.five_hosts,
    "plan": fleet.planning,
    "laptop": fleet.overhead,
    "rehearsal": upgrades.rehearsal,
    "etcd-restart": upgrades.etcd_restart,
    "rotate": rotation.three_hosts,
    "tenfold": tenfold.small_objects,
    "secrets": rotation.secrets,
}
# The agent's time, at most, as a share of the baseline's.
TARGETS = {
    "bootstrap": 1.0,
    "up": 0.62,
    "upgrade": 0.1,
    "backup": 0.5,
    "restore": 0.8,
    "backup-large": 0.5,
    "restore-large": 0.65,
}
MEMORY_TARGET = 64  # MiB


def print_steps(host: Host) -> None:
    while host.agent_runs:
        print(host.agent_runs.pop(0).timeline(), file=sys.stderr)
    # After each of these the kubelet waits 10 s or more.
    for line in host.sh("journalctl --unit kubelet --output short-precise").splitlines():
        if "Error syncing pod" in line and "network is not ready" not in line:
            print(line, file=sys.stderr)


def measure(session: Session, side: Side | None, wanted: list[str], show_steps: bool) -> Iterator[Sample]:
    """With no side, the floor."""
    with Lab() as lab:
        for sample in session(lab, side) if side else FLOORS[session](lab):
            for host in lab.hosts.values() if show_steps else ():
                print_steps(host)
            if sample.work in wanted:
                print(f"{side.name if side else 'floor'} {sample.work}: {sample.seconds:.1f} s", file=sys.stderr)
                yield sample
            if sample.work == "up" and "upgrade" not in wanted:
                return  # the baseline's upgrade takes many minutes


def times(samples: list[Sample]) -> str:
    seconds = [sample.seconds for sample in samples]
    return f"{median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f}, n={len(seconds)})" if seconds else "-"


def failed_writes(samples: list[Sample]) -> str:
    def count(way: str) -> str:
        writers = [sample.writes[way] for sample in samples]
        total = sum(len(writer.acknowledged) + len(writer.failures) for writer in writers)
        return f"{way} {'+'.join(str(len(writer.failures)) for writer in writers)} of {total}"

    return ", ".join(map(count, samples[0].writes if samples else ())) or "-"


def row(name: str, ours: list[Sample], theirs: list[Sample], floors: list[Sample]) -> list[str]:
    ratio = median(s.seconds for s in ours) / median(s.seconds for s in theirs) if theirs else None
    peak = max(sample.peak_memory or 0 for sample in ours)
    size = max(sample.database or 0 for sample in ours)
    misses = {
        "time": ratio is not None and ratio > TARGETS[name],
        "writes": any(it.failures for sample in ours for way, it in sample.writes.items() if way != "strict"),
        "memory": peak >= MEMORY_TARGET,
    }
    missed = ", ".join(what for what, miss in misses.items() if miss)
    return [
        name,
        times(ours),
        times(theirs),
        "-" if ratio is None else f"{ratio:.2f} (target {TARGETS[name]})",
        times(floors),
        f"{failed_writes(ours)} / {failed_writes(theirs)}",
        f"{peak:.0f} MiB" if peak else "-",
        f"{size:.0f} MiB" if size else "-",
        missed or "-",
    ]


def print_table(samples: dict[str, dict[str, list[Sample]]]) -> None:
    head = ["work", "agent", "baseline", "ratio", "floor", "failed writes", "peak memory", "database", "missed"]
    rows = [row(name, sides["agent"], sides["baseline"], sides["floor"]) for name, sides in samples.items()]
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    print(f"\nMedians on {len(os.sched_getaffinity(0))} cores. Failed writes are the agent's / the baseline's.\n")
    for cells in (head, ["-" * width for width in widths], *rows):
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)) + " |")
    for name, sides in samples.items():
        if others := sides[OtherBuild.name]:
            ratio = median(s.seconds for s in sides["agent"]) / median(s.seconds for s in others)
            print(
                f"{name}: {ratio:.2f} of the other build's {times(others)}; its failed writes: {failed_writes(others)}"
            )


def main() -> None:
    kinds = [kind for session in SESSIONS.values() for kind in session] + list(ALONE)
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(kinds)}; all by default. Or replay, alone")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="of the agent; 3 by default")
    parser.add_argument("--peer-runs", type=int, metavar="N", help="of the baseline; as many by default")
    parser.add_argument("--floor-runs", type=int, default=1, metavar="N", help="of the programs by hand; 1 by default")
    parser.add_argument("--beside", type=Path, metavar="FILE", help="another build of the agent, to run in turn")
    parser.add_argument("--steps", action="store_true", help="print when each of the agent's steps began and ended")
    args = parser.parse_args()
    peer_runs = args.runs if args.peer_runs is None else args.peer_runs
    if unknown := set(args.work) - set(kinds):
        parser.error(f"unknown work {min(unknown)!r}: choose from {', '.join(kinds)}")
    if args.runs < 1 or peer_runs < 0 or args.floor_runs < 0:
        parser.error("--runs must be at least 1, and --peer-runs and --floor-runs at least 0")
    if args.beside and not args.beside.is_file():
        parser.error(f"{args.beside} is not a file: give --beside the absolute path of an agent binary")

    samples: dict[str, dict[str, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    try:
        for session, offered in SESSIONS.items():
            wanted = [kind for kind in offered if kind in (args.work or kinds)]
            turns: list[tuple[Side | None, int]] = [(Agent(), args.runs)]
            if session in FLOORS:
                turns += [(OtherBuild(args.beside), args.runs)] if args.beside else []
                turns += [(Baseline(), peer_runs), (None, args.floor_runs)]
            for run in range(max(runs for _, runs in turns) if wanted else 0):
                for side in (side for side, runs in turns if run < runs):
                    for sample in measure(session, side, wanted, args.steps):
                        samples[sample.work][side.name if side else "floor"].append(sample)
    finally:
        if samples:
            print_table(samples)
    for kind in (kind for kind in args.work or kinds if kind in ALONE):
        with Lab() as lab:
            ALONE[kind](lab, args.runs)


main()
