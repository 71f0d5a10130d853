"""Jobs that are hard on a profiler: `hostile_job.py KIND`. Each logs every step, or every request."""

import http.client
import itertools
import random
import socket
import subprocess
import sys
import threading
import time

CONNECTIONS = 4


def log(number: int, started_s: float) -> None:
    sys.stdout.write(f"rank=0 step={number} loss=0 step_ms={(time.perf_counter() - started_s) * 1000:.3f}\n")
    sys.stdout.flush()


def hot_loop(_) -> None:
    sum(i * i % 7 for i in range(4_000_000))


def tiny_operators(inputs) -> None:
    for _ in range(50_000):
        inputs + inputs


def allocations(_) -> None:
    for _ in range(20):
        [{"text": str(number), "pair": (number, [number])} for number in range(10_000)]


def recursion(inputs) -> None:
    def descend(depth):
        return descend(depth - 1) if depth else ([str(number) for number in range(300)], inputs + inputs)

    for depth in random.sample(range(900), 900):
        descend(depth)


def threads(inputs) -> None:
    def work():
        while True:
            time.sleep(random.uniform(0.02, 0.1))
            [str(number) for number in range(100)], inputs + inputs

    while threading.active_count() < 200:
        threading.Thread(target=work, daemon=True).start()
    sum(number % 7 for number in range(2_000_000))


def train(work) -> None:
    import torch

    torch.set_num_threads(1)
    model, inputs = torch.nn.Linear(8, 1), torch.ones(8)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    for number in itertools.count():
        started_s = time.perf_counter()
        work(inputs)
        optimizer.zero_grad()
        model(inputs).sum().backward()
        optimizer.step()
        log(number, started_s)


def server() -> None:
    import torch
    import uvicorn
    from fastapi import FastAPI

    torch.set_num_threads(1)
    app, model = FastAPI(), torch.nn.TransformerEncoderLayer(64, 4, 256).eval()

    @app.get("/")
    def predict() -> list[list[float]]:
        with torch.inference_mode():
            return model(torch.randn(32, 64)).tolist()

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    subprocess.Popen([sys.executable, __file__, "load", str(listener.getsockname()[1])])
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


def load(port: str) -> None:
    """Each connection sends its next request as soon as it has the answer, so the server is never idle."""
    numbers = itertools.count()

    def ask():
        connection = http.client.HTTPConnection("127.0.0.1", int(port))
        for number in numbers:
            started_s = time.perf_counter()
            connection.request("GET", "/")
            connection.getresponse().read()
            log(number, started_s)

    for _ in range(CONNECTIONS):
        threading.Thread(target=ask).start()


if __name__ == "__main__":
    function = globals()[sys.argv[1]]
    function(*sys.argv[2:]) if function in (server, load) else train(function)
