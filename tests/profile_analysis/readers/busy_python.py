"""A program for py-spy to record: it serialises or hashes until its input is closed."""

import hashlib
import json
import sys
import threading


def serialise():
    """Holds the GIL."""
    json.dumps([{"a": number} for number in range(2000)], indent=1)


def digest(data=bytes(4 << 20)):
    """Releases the GIL."""
    hashlib.sha256(data).digest()


def loop(work):
    while True:
        work()


threading.Thread(target=loop, args=(globals()[sys.argv[1]],), name="worker", daemon=True).start()
print("ready", flush=True)
sys.stdin.read()
