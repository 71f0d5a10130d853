"""Each rank's excess over its peers in blocks of steps, which reach much further back than the window."""

import msgspec
import numpy as np

from rankwatch._internal.model.columns import Array
from stream_processors.engine.detectors.straggler import intermittent, wander
from stream_processors.engine.detectors.straggler.evidence import Comparison
from stream_processors.engine.detectors.straggler.wander import BLOCK_STEPS
from stream_processors.engine.support.arrays import widen
from stream_processors.engine.support.state_codec import Saved

# A small job has few peers to learn its noise from, so it needs a longer past than a large one.
_MIN_BLOCKS, _MAX_BLOCKS = 32, 128
_MAX_CELLS = 1 << 17
# Earlier steps that a block's first steps are compared with.
_LEAD_STEPS = 2
# A half-precision number holds this.
_MAX_RATIO = 1e4


class History(Saved):
    """Arrays by block and rank, oldest first."""

    # The mean excess without spikes, as a share of the peer median.
    excess: Array = msgspec.field(default_factory=lambda: np.zeros((0, 0), np.float16))
    # How often a slow step followed one that was not.
    onsets: Array = msgspec.field(default_factory=lambda: np.zeros((0, 0), np.uint8))
    # Steps since the last block.
    pending: int = 0
    # The `Timing` of the steps, which decides what the excess means.
    timing: int = 0

    def advance(self, fresh: int, ranks: int) -> wander.Past:
        """Count new steps as pending, and return the blocks from before them."""
        self.pending += fresh
        self.excess, self.onsets = widen(self.excess, ranks), widen(self.onsets, ranks, 0)
        return wander.Past(self.excess, self.pending)

    def rescale(self, factors: Array) -> None:
        """Restate the past for times that are now multiplied by these factors."""
        if len(factors) == self.excess.shape[1] and np.any(factors != 1):
            self.excess = ((1 + self.excess.astype(float)) * factors - 1).astype(np.float16)

    def add_blocks(self, comparison: Comparison, least_ratio: float) -> bool:
        """Add the blocks that the steps since the last one fill, and tell whether there were any."""
        self.pending = min(self.pending, len(comparison.excess))
        whole = self.pending // BLOCK_STEPS * BLOCK_STEPS
        if not whole:
            return False
        ratio = comparison.ratio(slice(-self.pending - _LEAD_STEPS, None))
        rows = slice(len(ratio) - self.pending, len(ratio) - self.pending + whole)
        excess = wander.in_blocks(wander.without_spikes(ratio, comparison.noise_ratio)[rows])
        onsets = intermittent.onsets(ratio, comparison.noise_ratio, least_ratio)[rows]
        ranks = ratio.shape[1]
        kept = min(max(_MAX_CELLS // ranks, _MIN_BLOCKS), _MAX_BLOCKS)
        self.excess = np.vstack([self.excess, np.minimum(excess, _MAX_RATIO).astype(np.float16)])[-kept:]
        counts = onsets.reshape(-1, BLOCK_STEPS, ranks).sum(1, np.uint8)
        self.onsets = np.vstack([self.onsets, counts])[-_MIN_BLOCKS:]
        self.pending -= whole
        return True
