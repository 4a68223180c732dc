"""A set of ranks, wired up: their placement, shared memory, engine and host backends."""

import hashlib
import mmap
import os
import pickle
from array import array
from functools import partial, reduce
from itertools import accumulate
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from mpicoll import backends, dtypes, launch, native, polling
from mpicoll.algorithms import Placement, cost, selection
from mpicoll.backends import Prepared, library, network, segments
from mpicoll.backends.shm import SharedMemoryBackend
from mpicoll.calls import Call
from mpicoll.diagnostics import board
from mpicoll.diagnostics.channel import Channel, Member
from mpicoll.diagnostics.monitor import Monitor
from mpicoll.errors import Error
from mpicoll.native import core
from mpicoll.process import Process
from mpicoll.settings import Settings

_FIRST_BYTES = 256  # of each rank's pickle travel with its length, which is usually all of it


class Blueprint(NamedTuple):
    """What a group is made from. `members` are its ranks' numbers on the channel, servers last."""

    process: Process
    channel: Channel
    members: list[int]
    name: str
    settings: Settings
    servers: int = 0


def host_links(leaders: list[Member], chosen: Settings) -> cost.Links:
    """Typical figures for the slowest node's kind of network. `mpicoll tune` replaces guesses like these."""
    kind, found = min((leader.network or ("ethernet", 1.25e9) for leader in leaders), key=lambda port: port[1])
    links = cost.Links(chosen.network_rate or found, 2.5e-6, 8e9, 1.5e-6, 0.5e-6, interference=0.5)
    if kind == "ethernet":
        # Over TCP, MPIs shake hands for messages from 64 KiB, and the reply queues behind bulk data.
        links = links._replace(network_latency=15e-6, message_seconds=8e-6, message_bytes=60 << 10, oversize_cost=1.15)
    return links._replace(message_bytes=chosen.piece_bytes or links.message_bytes)


class Group:
    def __init__(self, blueprint: Blueprint, comm: Any, on_stall: polling.OnStall) -> None:
        """Collective over `comm`, which holds the servers too."""
        process, channel, members, name, own_settings, servers = blueprint
        self.wire = polling.duplicate(comm, on_stall)
        self.wire.Set_errhandler(process.mpi.ERRORS_RETURN)
        self.process, self.rank, self.size = process, int(comm.rank), len(members) - servers
        exchange = partial(polling.gather_objects, self.wire, on_stall=on_stall)
        self.members = [channel.members[member] for member in members]
        node = self.members[self.rank].node
        self.local_ranks = [rank for rank in range(self.size) if self.members[rank].node == node]
        self.node_ranks = self.local_ranks if self.rank < self.size else [self.rank]

        # Whatever shapes a plan must be the same everywhere, so rank 0's settings hold for all.
        first, caches = exchange((own_settings, process.caches) if self.rank == 0 else None)[0]
        self.settings: Settings = first._replace(timeout=own_settings.timeout, warn_after=own_settings.warn_after)
        self.blueprint = blueprint._replace(settings=self.settings)
        digest = hashlib.blake2b(repr((name, [m.world_rank for m in self.members])).encode(), digest_size=4).digest()
        limits = own_settings.warn_after, own_settings.timeout
        self.monitor = Monitor(channel, process.recorder, (int.from_bytes(digest), name), members, self.size, limits)

        cores = reduce(or_, (member.cores for member in channel.members if member.node == node))
        crowded = sum(member.node == node for member in channel.members) > cores.bit_count()
        slot_bytes = self._slot_bytes(caches[0])
        memory, sharing = self._share_desks(exchange, slot_bytes)
        self._place(sharing, exchange)
        self.engine = self.monitor.engine = core.Engine(
            memory=memory,
            local_rank=self.node_ranks.index(self.rank),
            ranks=array("i", self.node_ranks).tobytes(),
            slot_bytes=slot_bytes,
            cache_bytes=caches[1] // len(self.node_ranks),
            crowded=crowded,
            mpi=network.mpi_handles(self.wire),
            pattern=network.agreement_pattern(self.placement, self.rank),
            group=self.monitor.id,
            on_stall=self.monitor.on_stall,
            on_failure=self.monitor.on_failure,
        )
        self.engine.linked = len(self.placement.nodes) > 1 and self.rank < self.size
        self.shm = SharedMemoryBackend(self.rank, self.size)
        workers = self.wire.Split(int(self.rank >= self.size), self.rank) if servers else self.wire
        self.library = library.LibraryBackend(workers, self.monitor.wait_for)
        self._segments: dict[int, tuple[int, int, int]] = {}
        self._segment_count = 0
        process.recorder.note_group(self.monitor.id, name, self.monitor.world_ranks[: self.size])
        process.watchdog.monitors[self.monitor.id] = self.monitor

    def _slot_bytes(self, level2_bytes: int) -> int:
        ranks = max(len(self.node_ranks), 2)
        piece = self.settings.piece_bytes or max(min(level2_bytes // 8, (1 << 20) // ranks), 4096)
        return piece // 64 * 64 * ranks

    def _share_desks(self, exchange: segments.Exchange, slot_bytes: int) -> tuple[Any, list[bool]]:
        """This rank's view of its node's desks, and for each rank whether its node shares them."""
        desk_bytes = core.DESK_HEADER + core.SLOTS * slot_bytes
        count, segment = len(self.node_ranks), None
        if self.settings.shared_memory and len({m.node for m in self.members[: self.size]}) < self.size:
            hold = partial(board.hold_place, local_rank=self.node_ranks.index(self.rank))
            segment = segments.share(exchange, self.rank, self.node_ranks, desk_bytes + board.NOTICE_BYTES, hold)
        if segment and count > core.MAX_LOCAL_RANKS:
            os.close(segment.descriptor)
            segment = None
        if segment:
            memory = segment.mapping.bytes()
            notices = memory[count * desk_bytes :].reshape(count, board.NOTICE_BYTES)
            self.monitor.board = board.Board(segment.descriptor, notices, self.node_ranks, self.rank)
        else:
            memory, self.node_ranks = np.frombuffer(mmap.mmap(-1, desk_bytes), np.uint8), [self.rank]
        return memory, exchange(segment is not None)

    def _place(self, sharing: list[bool], exchange: segments.Exchange) -> None:
        workers, channel = self.members[: self.size], self.blueprint.channel
        nodes = [member.node if shares else (rank,) for rank, (member, shares) in enumerate(zip(workers, sharing))]
        self.placement = Placement(nodes, [member.switch for member in workers], self.blueprint.servers)
        leaders = [channel.members[node] for node in {member.node for member in workers}]
        links = host_links(leaders, self.settings)
        kind = min((leader.network or ("ethernet",))[0] for leader in leaders)
        library_name = launch.library_name(self.process.mpi)
        self.machine_shape = selection.machine_shape(self.placement, library_name, f"{kind} {links.network_rate:.3g}")
        path = selection.table_path(self.settings.tuning_dir, self.machine_shape)
        table = exchange(selection.load_table(path) if self.rank == 0 else None)[0]
        model = cost.Model(self.placement, links)
        self.network = network.NetworkBackend(self.rank, model, table)

    def host_backend(self, call: Call) -> backends.Backend:
        if call.algorithm == "aggregate" and not self.placement.servers:
            raise ValueError("algorithm='aggregate' needs reduction servers: pass aggregators= to mpicoll.init")
        if call.algorithm == "mpi" and call.kind in library.KINDS and not call.reproducible:
            return self.library
        if len(self.placement.nodes) > 1 or (call.algorithm, call.kind) == ("aggregate", "all_reduce"):
            return self.network
        # On one node `hierarchical` is shared memory alone, which only a measurement can overrule.
        tuned = call.algorithm == "auto" and call.kind in self.network.table
        name = self.network.choose(call).algorithm if tuned or call.algorithm != "auto" else "hierarchical"
        return self.network if name in ("ring", "tree", "halving") and call.algorithm != "mpi" else self.shm

    def prepare(self, call: Call) -> Prepared:
        backend = self.host_backend(call)
        if call.nbytes == 0 and (call.kind != "all_to_all" or call.counts is None or not call.row_bytes):
            return Prepared(backends.only_agree(call, "agreement"))
        return backend.prepare(call)

    def run_unrecorded(self, call: Call, source: Any, target: Any) -> None:
        """Runs a call that the ranks are already sure to agree on."""
        plan, then = self.prepare(call)
        if not self.engine.run(plan, source, target, native.UNRECORDED, -1):
            raise self.monitor.fail(Error("the ranks have fallen out of step inside a call"))
        if then:
            then(source, target)

    def exchange(self, own: Any) -> list[Any]:
        """Every rank's object. For use inside a call, while this thread has the engine."""
        data = pickle.dumps(own)
        framed = len(data).to_bytes(8, "little") + data
        heads = np.empty((self.size, _FIRST_BYTES), np.uint8)
        head = np.frombuffer(framed[:_FIRST_BYTES].ljust(_FIRST_BYTES, b"\0"), np.uint8)
        self.run_unrecorded(Call("all_gather", "uint8", heads.shape), head, heads)
        counts = tuple(max(int(length) + 8 - _FIRST_BYTES, 0) for length in heads.view("<u8")[:, 0])
        tails = np.empty(sum(counts), np.uint8)
        if tails.size:
            tail = np.frombuffer(framed[_FIRST_BYTES:], np.uint8)
            self.run_unrecorded(Call("all_gather", "uint8", tails.shape, counts=counts), tail, tails)
        starts = accumulate(counts, initial=0)
        return [
            pickle.loads(head[8:].tobytes() + tails[start : start + count].tobytes())
            for head, start, count in zip(heads, starts, counts)
        ]

    def allocate(self, call: Call) -> np.ndarray[Any, Any]:
        """An array in a new segment, or in private memory where there can be none."""
        dtype, segment = dtypes.DTYPES[call.dtype or "uint8"], None
        stride = -(-call.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        if call.nbytes and self.placement.widest > 1:
            segment = segments.share(self.exchange, self.rank, self.node_ranks, stride)
        self._segment_count += 1
        if segment is None:
            return np.empty(call.shape, dtype)
        os.close(segment.descriptor)
        number, mapping = self._segment_count, segment.mapping
        self._segments[number] = (number, mapping.address, stride)
        self.engine.set_segments(native.table(list(self._segments.values())))
        mapping.on_release = partial(_retire, self._segments, self.engine, number)
        start = self.node_ranks.index(self.rank) * stride
        return mapping.bytes()[start : start + call.nbytes].view(dtype).reshape(call.shape)

    def split(self, color: int | None, key: int, number: int) -> "tuple[Group, Any] | None":
        """The new group and an MPI communicator for its user. For use inside a call."""
        wishes = self.exchange((color, key))
        ranks = sorted((rank for rank, wish in enumerate(wishes) if wish[0] == color), key=lambda rank: wishes[rank][1])
        # Split blocks, but every rank has just been seen to arrive.
        comm = self.library.comm.Split(
            self.process.mpi.UNDEFINED if color is None else ranks[0], ranks.index(self.rank)
        )
        if color is None:
            return None
        blueprint = self.blueprint._replace(
            members=[self.blueprint.members[rank] for rank in ranks],
            name=f"{self.monitor.name}/split {number} color {color}",
            settings=self.settings._replace(timeout=self.monitor.timeout),
            servers=0,
        )
        try:
            return Group(blueprint, comm, partial(self.monitor.on_stall, late=ranks, pairwise="split()")), comm
        except BaseException as error:
            raise self.monitor.fail(error) from None

    def close(self, how: str) -> None:
        monitor = self.monitor
        monitor.depart(how)
        self.process.watchdog.retire(monitor)
        if monitor.failure is None:  # otherwise MPI and the peers may still use all of this
            self.engine.close()
            if monitor.board:
                monitor.board.close()
                monitor.board = None
            if self.library.comm is not self.wire:
                self.library.comm.Free()
            self.wire.Free()


def _retire(table: dict[int, tuple[int, int, int]], engine: core.Engine, number: int) -> None:
    del table[number]
    engine.retire_segment(number)
