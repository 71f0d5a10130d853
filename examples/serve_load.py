"""Sends requests to serve_model.py at random times, without waiting for answers, and reports the latency."""

import argparse
import http.client
import json
import random
import signal
import statistics
import sys
import threading
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

WORDS = ("where", "does", "the", "time", "of", "a", "request", "go", "and", "why")
MAX_IN_FLIGHT = 256
own = threading.local()


def ask(address, prompt):
    """Return the seconds from sending a request to having its answer, or None if it failed."""
    try:
        if not getattr(own, "connection", None):
            own.connection = http.client.HTTPConnection(address, timeout=90)
            own.connection.connect()
        body, began = json.dumps({"prompt": prompt}).encode(), time.perf_counter()
        own.connection.request("POST", "/generate", body)
        answer = own.connection.getresponse()
        answer.read()
        return time.perf_counter() - began if answer.status == http.client.OK else None
    except (OSError, http.client.HTTPException):
        own.connection = None
        return None


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000", help="the server")
    parser.add_argument("--rate", type=float, default=20, help="requests a second")
    parser.add_argument("--seconds", type=float, default=30, help="for how long, or until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    options = parser.parse_args()
    if options.rate <= 0:
        parser.error("--rate must be above 0")
    address, chance = urllib.parse.urlsplit(options.url).netloc or options.url, random.Random(0)
    began, due, asked = time.monotonic(), 0.0, []
    interrupted = threading.Event()
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    with ThreadPoolExecutor(MAX_IN_FLIGHT) as pool:
        while not interrupted.is_set() and (due := due + chance.expovariate(options.rate)) < options.seconds:
            time.sleep(max(0, began + due - time.monotonic()))
            asked.append(pool.submit(ask, address, " ".join(chance.choices(WORDS, k=chance.randint(4, 40)))))
    latencies = [seconds for future in asked if (seconds := future.result()) is not None]
    if len(latencies) < 2:
        sys.exit(f"{len(latencies)} of {len(asked)} requests to {options.url} were answered: is it serving?")
    cuts = statistics.quantiles(latencies, n=100, method="inclusive")
    figures = {"count": len(latencies), "errors": len(asked) - len(latencies)}
    figures |= {"rate_per_s": len(latencies) / (time.monotonic() - began)}
    figures |= {f"p{percent}_s": cuts[percent - 1] for percent in (50, 90, 99)}
    print(
        json.dumps(figures) if options.json else "  ".join(f"{k} {round(v, 4)}" for k, v in figures.items())
    )


if __name__ == "__main__":
    main()
