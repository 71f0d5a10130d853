"""Aligns the nodes' clocks by the ends of collectives, which all members leave at the same moment.

The nodes form a tree whose edges are shared groups. Its root is the lowest rank's node. A node that shares no
group keeps the offset from its clock pings to the gateway.
"""

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from stream_processors.engine.clocks.fit import ClockFit
from stream_processors.engine.ingest.coverage import Coverage
from stream_processors.engine.ingest.decoding import SYNCHRONISES, collective_key
from stream_processors.engine.ingest.topology import Topology
from stream_processors.engine.support.arrays import append, distinct, order_by, runs, select, widen
from stream_processors.engine.support.state_codec import Saved

# How long a collective's end on one node waits for its end on the other. A larger clock jump is not followed.
_PAIRING_S = 60.0
# A node's fit is dropped when this many of its ends have found no partner for this long.
_UNPAIRED_ENDS = 8
_UNPAIRED_S = 10.0
# The gateways' clocks may differ by this much. A fit that is further from the clock pings is not used.
_GATEWAY_SKEW_S = 0.02
# A group is not used as an edge if it has this many times fewer operations than the busiest group.
_RARE = 64
# A node is compared with its parent in this many groups and ranks, so that one odd rank is outvoted.
_LINKS = 3
# A node's clock is far off if its batches are dated this far from those of the other nodes.
_FAR_OFF_S = 10.0


class SavedClocks(Saved):
    """The tree of nodes, and the fitted line of each."""

    parent: Array
    levels: list[Array]
    lines: Array


class Clocks:
    """Arrays by node. `shift` is job time minus node time, and `error` bounds its error against the root."""

    def __init__(self) -> None:
        self.root = 0
        self.shift = self.drift = self.error = np.zeros(0)
        self.disputed = np.zeros(0, bool)
        self._fit = ClockFit()
        self._parent = np.zeros(0, np.int64)
        # Nodes by their depth in the tree, from 1 down.
        self._levels: list[Array] = []
        self._at = np.zeros(0)
        # By node: when one of its ends was last paired, and when a pair last agreed with the clock pings.
        self._paired, self._agreed = np.zeros((2, 0))
        self.relink()

    @property
    def jumps(self) -> int:
        return self._fit.jumps

    def relink(self) -> None:
        """Forget the groups, because a restarted job numbers them anew."""
        self._activity = np.zeros(0)
        self._linked_by = np.zeros(0, bool)
        self._is_hub = self._is_child = np.zeros(0, bool)
        self._hubs: Columns = {}
        self._children: Columns = {}

    def update(self, operations: Columns, topology: Topology, coverage: Coverage, now: float) -> None:
        """Refine the fit. Pass only operations whose end times are real."""
        nodes = len(coverage.offset)
        if not nodes:
            return
        if nodes > len(self._parent):
            self._fit.grow(nodes)
            self._parent = widen(self._parent, nodes, -1)
        if len(topology) and nodes > 1:
            self.root = _root(topology, coverage)
        if operations and nodes > 1:
            usable = np.flatnonzero(SYNCHRONISES.take(operations["op"]) & (operations["seq"] >= 0))
            if len(usable):
                ends = {name: operations[name].take(usable) for name in ("membership", "seq", "end")}
                self._choose_links(ends["membership"], topology)
                self._sample(ends, topology, coverage, now)
        self._compose(coverage)

    def save(self) -> SavedClocks:
        return SavedClocks(self._parent, self._levels, self._fit.save())

    def load(self, saved: SavedClocks, coverage: Coverage) -> None:
        """Restore the saved fits. They are used until collectives end again."""
        self._parent, self._levels = widen(saved.parent, len(self._parent), -1), saved.levels
        self._fit.load(saved.lines)
        self._compose(coverage)

    def to_job_time(self, time: Array, node: Array | int) -> Array:
        aligned: Array = time + self.shift.take(node)
        if np.count_nonzero(self.drift):
            drifted = time - self._at.take(node)
            drifted *= self.drift.take(node)
            aligned += drifted
        return aligned

    def _choose_links(self, active: Array, topology: Topology) -> None:
        memberships = topology.memberships
        self._activity = widen(self._activity, len(memberships.rank), 0) * 0.98
        self._activity += np.bincount(active, minlength=len(memberships.rank))
        linked_by = widen(self._linked_by, len(memberships.rank), False)
        # The threshold to leave the tree is lower than the one to join it, so that the tree does not flap.
        usable = self._activity > np.where(linked_by, 0.1, 1) * min(self._activity.max() / _RARE, 0.9)
        if (
            len(self._linked_by) == len(usable)
            and (usable == linked_by).all()
            and self._parent[self.root] < 0
        ):
            return
        self._linked_by = usable

        parent, depths, self._is_hub, self._is_child = _grow_tree(
            usable, topology, self.root, len(self._parent)
        )
        self._fit.forget(np.flatnonzero(parent != self._parent))
        self._parent = parent
        self._levels = [np.flatnonzero(depths == level) for level in range(1, depths.max() + 1)]

    def _sample(self, ends: Columns, topology: Topology, coverage: Coverage, now: float) -> None:
        memberships = topology.memberships

        def held(before: Columns, wanted: Array) -> Columns:
            rows = select(ends, wanted.take(ends["membership"]))
            rows["key"] = collective_key(memberships.channel[rows["membership"]], rows["seq"])
            rows["since"] = np.full(len(rows["key"]), now)
            rows = append(before, rows)
            return select(rows, (rows["since"] > now - _PAIRING_S) & wanted.take(rows["membership"]))

        self._children = children = held(self._children, self._is_child)
        hubs = held(self._hubs, self._is_hub)
        self._hubs = hubs = select(hubs, hubs["key"].argsort(kind="stable"))
        self._forget_unpaired(topology, now)
        if not len(hubs["key"]):
            return
        # A slow rank sees the end late, so use the earliest end on each node.
        first = runs(hubs["key"])[0]
        keys, hub_end = hubs["key"].take(first), np.minimum.reduceat(hubs["end"], first)
        match = np.minimum(keys.searchsorted(children["key"]), len(keys) - 1)
        found = keys[match] == children["key"]
        if found.any():
            end, match = children["end"][found], match[found]
            node = topology.node[memberships.rank[children["membership"][found]]]
            order = order_by(match, node)
            first = runs(node[order] << 32 | match[order])[0]
            node, end = node[order[first]], np.minimum.reduceat(end[order], first)
            difference = end - hub_end[match[order[first]]]
            if (kept := self._plausible(node, difference, coverage, now)).any():
                self._fit.add(node[kept], end[kept], difference[kept])
            self._children = select(children, ~found)
            self._paired[node] = now

    def _plausible(self, node: Array, difference: Array, coverage: Coverage, now: float) -> Array:
        """Tell which differences to use: those within the error of the clock pings, or all if none has been.

        A rank that waits for a core sees every end one time slice late, which would bias a median. If no
        difference agrees with the pings, the nodes have pinged gateways whose own clocks differ.
        """
        parent = self._parent[node]
        by_round_trips = coverage.offset[parent] - coverage.offset[node]
        allowed = np.abs(difference - by_round_trips) <= coverage.error[node] + coverage.error[parent]
        self._agreed = widen(self._agreed, len(self._parent), -np.inf)
        self._fit.forget(distinct(node[allowed & np.isinf(self._agreed[node])]))
        self._agreed[node[allowed]] = now
        return np.asarray(allowed | (self._agreed[node] < now - _PAIRING_S))

    def _forget_unpaired(self, topology: Topology, now: float) -> None:
        """Drop the fit of a node whose ends find no partner any more. Its clock may have jumped far."""
        self._paired = widen(self._paired, len(self._parent), -np.inf)
        node, since = (
            topology.node[topology.memberships.rank[self._children["membership"]]],
            self._children["since"],
        )
        waiting = (since > self._paired[node]) & (since < now - _UNPAIRED_S)
        self._fit.forget(np.flatnonzero(np.bincount(node[waiting]) >= _UNPAIRED_ENDS))

    def _compose(self, coverage: Coverage) -> None:
        self._at = np.where(np.isfinite(coverage.until), coverage.until, 0.0)
        self.shift, self.drift = coverage.offset.copy(), np.zeros(len(self._at))
        self.error = coverage.error + coverage.error[self.root]
        self.error[self.root] = 0.0
        self.disputed = np.zeros(len(self._at), bool)
        if not self._levels:
            return
        difference, error = self._fit.difference(self._at), self._fit.error(self._at)
        for nodes in self._levels:
            parent = self._parent[nodes]
            by_round_trips = coverage.offset[parent] - coverage.offset[nodes]
            slack = coverage.error[nodes] + coverage.error[parent] + error[nodes] + _GATEWAY_SKEW_S
            self.disputed[nodes] = np.abs(difference[nodes] - by_round_trips) > slack
            fitted = np.isfinite(difference[nodes]) & ~self.disputed[nodes]
            child, parent = nodes[fitted], parent[fitted]
            self.shift[child] = (
                self.to_job_time(self._at[child] - difference[child], parent) - self._at[child]
            )
            self.drift[child] = self.drift[parent] - self._fit.drift[child]
            self.error[child] = self.error[parent] + error[child]


def _root(topology: Topology, coverage: Coverage) -> int:
    """Return the node that sets job time: the lowest rank's, skipping nodes whose clocks are far off."""
    with np.errstate(invalid="ignore"):
        ahead = coverage.until + coverage.offset - coverage.received
    # If clock pings confirm the clock of a node that is behind, the node is only sending a backlog.
    far_off = (ahead > _FAR_OFF_S) | ((ahead < -_FAR_OFF_S) & np.isnan(coverage.error))
    return int(topology.node[np.where(far_off[topology.node], np.inf, topology.rank).argmin()])


def _grow_tree(usable: Array, topology: Topology, root: int, nodes: int) -> tuple[Array, Array, Array, Array]:
    """Return each node's parent and depth, and which memberships link parents and children."""
    memberships = topology.memberships
    on_channel: dict[int, dict[int, list[int]]] = {}
    on_node: dict[int, dict[int, None]] = {}
    candidates = np.flatnonzero(usable)
    candidates = candidates[np.argsort(topology.rank[memberships.rank[candidates]], kind="stable")]
    rows = (candidates, memberships.channel[candidates], topology.node[memberships.rank[candidates]])
    for membership, channel, node in zip(*(column.tolist() for column in rows), strict=True):
        on_channel.setdefault(channel, {}).setdefault(node, []).append(membership)
        on_node.setdefault(node, {})[channel] = None

    parent, depth, links = [-1] * nodes, [-1] * nodes, [0] * nodes
    is_hub, is_child = np.zeros((2, len(usable)), bool)
    for start in (root, *on_node):
        if depth[start] >= 0:
            continue
        depth[start] = 0
        queue = [start]
        for hub in queue:
            for channel in on_node.get(hub, ()):
                members = on_channel.pop(channel, {})
                for node, its_memberships in members.items():
                    if depth[node] < 0:
                        parent[node], depth[node] = hub, depth[hub] + 1
                        queue.append(node)
                    if parent[node] == hub and links[node] < _LINKS:
                        links[node] += 1
                        is_child[its_memberships[:_LINKS]] = is_hub[members[hub][:_LINKS]] = True
    return np.array(parent), np.array(depth), is_hub, is_child
