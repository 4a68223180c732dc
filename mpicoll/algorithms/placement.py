"""Which ranks share a node, and which nodes share a switch."""

from collections.abc import Hashable, Sequence


class Placement:
    """Nodes are numbered so that those under one switch are neighbours."""

    def __init__(self, nodes: Sequence[Hashable], switches: Sequence[str] = (), servers: int = 0) -> None:
        """Each rank's node and switch path. The servers are further ranks, after these."""
        members: dict[Hashable, list[int]] = {}
        for rank, node in enumerate(nodes):
            members.setdefault(node, []).append(rank)
        self.size, self.servers = len(nodes), servers
        self.nodes = list(members.values())
        if switches:
            self.nodes.sort(key=lambda ranks: switches[ranks[0]].split("."))
        self.widest = max(map(len, self.nodes))
        self.order = [rank for ranks in self.nodes for rank in ranks]
        self.node_of, self.position = [0] * self.size, [0] * self.size
        for index, ranks in enumerate(self.nodes):
            for rank in ranks:
                self.node_of[rank] = index
        for position, rank in enumerate(self.order):
            self.position[rank] = position

    @classmethod
    def uniform(cls, nodes: int, ranks_per_node: int, servers: int = 0) -> "Placement":
        return cls([rank // ranks_per_node for rank in range(nodes * ranks_per_node)], servers=servers)

    def neighbours(self, rank: int) -> list[int]:
        """The ranks of this rank's node, itself included."""
        return self.nodes[self.node_of[rank]]

    def nodes_from(self, root: int) -> list[list[int]]:
        """The nodes in order from the root's, with the root first on it."""
        start = self.node_of[root]
        own = [root, *(rank for rank in self.nodes[start] if rank != root)]
        return [own, *self.nodes[start + 1 :], *self.nodes[:start]]
