"""What the console's control events set for all jobs: the silences, and the prefix for links."""

import math

from rankwatch._internal.model.silences import covers
from rankwatch.v1.anomaly_pb2 import Anomaly, Silence
from stream_processors.engine.support.state_codec import Saved

# The checkpoint key of this state. It is stored, so it keeps its released name.
KEY = "notes"
# If the console sent a silence twice, the old copy can arrive after the silence has ended.
_REMEMBER_ENDED_NS = 3600 * 10**9


class ConsoleCheckpoint(Saved):
    """What is stored under `KEY`."""

    link_prefix: str
    in_force: list[Silence]
    ended_ns: dict[str, int]


class ConsoleState:
    """Silences expire by arrival time, so a backlog is treated as it would have been when it arrived."""

    def __init__(self) -> None:
        self.link_prefix = ""
        # When the first silence in force expires.
        self.next_expiry_ns = math.inf
        self._in_force: dict[str, Silence] = {}
        self._ended_ns: dict[str, int] = {}

    def __bool__(self) -> bool:
        return bool(self.link_prefix or self._in_force or self._ended_ns)

    def take(self, silence: Silence, now_ns: int) -> bool:
        """Begin or end a silence. Return whether that changed anything."""
        if silence.HasField("ended_at") or silence.expires_at.ToNanoseconds() <= now_ns:
            return self._end(silence.id, now_ns)
        if silence.id in self._in_force or silence.id in self._ended_ns:
            return False
        self._begin(silence)
        return True

    def expire(self, now_ns: int) -> bool:
        """End the silences whose time is up, and tell whether there were any."""
        if now_ns < self.next_expiry_ns:
            return False
        expiries = {each.id: each.expires_at.ToNanoseconds() for each in self._in_force.values()}
        self.next_expiry_ns = min((at for at in expiries.values() if at > now_ns), default=math.inf)
        return sum(self._end(name, now_ns) for name, at in expiries.items() if at <= now_ns) > 0

    def _begin(self, silence: Silence) -> None:
        # A copy, since a part of a message keeps all of it in memory.
        self._in_force[silence.id] = Silence.FromString(silence.SerializeToString())
        self.next_expiry_ns = min(self.next_expiry_ns, silence.expires_at.ToNanoseconds())

    def _end(self, name: str, now_ns: int) -> bool:
        self._ended_ns = {key: at for key, at in self._ended_ns.items() if at > now_ns - _REMEMBER_ENDED_NS}
        self._ended_ns[name] = now_ns
        return self._in_force.pop(name, None) is not None

    def mark(self, record: Anomaly) -> None:
        """Give a record its link, and the silence that covers it for longest."""
        if self.link_prefix:
            record.link = self.link_prefix + record.id
        record.ClearField("silence")
        if found := [silence for silence in self._in_force.values() if covers(silence, record)]:
            record.silence.CopyFrom(max(found, key=lambda each: (each.expires_at.ToNanoseconds(), each.id)))

    def save(self) -> ConsoleCheckpoint:
        return ConsoleCheckpoint(self.link_prefix, list(self._in_force.values()), self._ended_ns)

    def load(self, saved: ConsoleCheckpoint) -> None:
        self.link_prefix, self._ended_ns = saved.link_prefix, saved.ended_ns
        for silence in saved.in_force:
            self._begin(silence)
