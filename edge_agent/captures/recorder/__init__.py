"""Takes captures of this node's processes, with no agent or server. Start reading at `node_capture.py`."""
