"""Stands in for `aws s3 cp` of a large checkpoint: writes to a file for some seconds, with little CPU."""

import sys
import time
from pathlib import Path

_PART = bytes(2**18)


def main():
    bucket, until_s = Path(sys.argv[1]), time.monotonic() + float(sys.argv[2])
    while time.monotonic() < until_s:
        bucket.write_bytes(_PART)
        time.sleep(0.2)


if __name__ == "__main__":
    main()
