"""Pack what the GPU checks need beside PyTorch, for a machine with no package index and no BCC."""

import argparse
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from uv import find_uv_bin

ROOT = Path(__file__).parent.parent
LIMIT_BYTES = 60_000_000
TEST_PACKAGES = ("hypothesis", "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist")
# Only HTML reports and Kafka need these, and they would make the pack a quarter larger.
LEFT_OUT = ("plotly", "faust")


def fill(folder: Path, python_version: str) -> None:
    """Unpack the locked wheels there, and add the compiled probes."""
    # PyTorch's own wheels need this release of glibc too.
    target = [f"--python-version={python_version}", f"--python-platform={platform.machine()}-manylinux_2_28"]
    install = [find_uv_bin(), "pip", "install", "--quiet", f"--target={folder}", *target, "--link-mode=copy"]
    packages = ["--constraints", ROOT / "requirements.lock", f"{ROOT}[all]", *TEST_PACKAGES]
    subprocess.run([*install, "--reinstall-package=rankwatch", *packages], check=True)
    for name in LEFT_OUT:
        shutil.rmtree(folder / name)
    programs = subprocess.check_output([sys.executable, "-m", "edge_agent.ebpf.compiler"], cwd=ROOT)
    (folder / "edge_agent/ebpf/compiled.json").write_bytes(programs)


def main() -> None:
    """Write gpu-pack/pythonX.Y-MACHINE.tar.xz."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python_version", help="of the machine with the GPU, such as 3.12")
    version = ".".join(parser.parse_args().python_version.split(".")[:2])
    pack = ROOT / "gpu-pack" / f"python{version}-{platform.machine()}.tar.xz"
    with tempfile.TemporaryDirectory() as scratch:
        fill(Path(scratch, "site"), version)
        with tarfile.open(Path(scratch, pack.name), "w:xz", preset=3) as archive:
            archive.add(Path(scratch, "site"), ".")
        size = Path(scratch, pack.name).stat().st_size
        if size > LIMIT_BYTES:
            sys.exit(
                f"The pack would take {size / 1e6:.0f} MB, over the limit of {LIMIT_BYTES / 1e6:.0f} MB."
            )
        pack.parent.mkdir(exist_ok=True)
        shutil.move(Path(scratch, pack.name), pack)
    print(f"Wrote {pack}, {size / 1e6:.1f} MB. Copy it with this checkout, and run `make test-gpu` there.")


if __name__ == "__main__":
    main()
