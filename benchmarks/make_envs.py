"""Create one virtual environment for each peer, since their requirements conflict.

Running it again brings existing environments to the pinned versions.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from settings import PEERS, Peer

DEFAULT_ENVS = Path(__file__).resolve().parent / ".envs"
TORCH = "torch==2.13.0"


def interpreter(envs: Path, peer: Peer) -> Path:
    """Returns the path of a peer's Python."""
    return envs / peer.folder / "bin" / "python"


def install(envs: Path, peer: Peer) -> None:
    """Creates a peer's environment if it is missing, and installs the pinned versions."""
    python = interpreter(envs, peer)
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", envs / peer.folder], check=True)
    pins = [f"{peer.package}=={peer.version}", f"transformers=={peer.transformers}", f"peft=={peer.peft}"]
    subprocess.run([python, "-m", "pip", "install", TORCH, *pins, "psutil", "msgspec"], check=True)  # ms-swift's GRPO


def drop_media_packages(python: Path) -> None:
    """LLaMA-Factory installs torchaudio and torchvision, which do not load beside a CPU build of torch.

    Training on text calls neither, but torchaudio is imported, so an empty module takes its place.
    """
    subprocess.run([python, "-m", "pip", "uninstall", "--yes", "torchaudio", "torchvision"], check=True)
    ask = "import sysconfig; print(sysconfig.get_path('purelib'))"
    site_packages = subprocess.check_output([python, "-c", ask], text=True).strip()
    Path(site_packages, "torchaudio.py").touch()


def main() -> None:
    """Installs the chosen peers."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=Path, default=DEFAULT_ENVS, help="default: benchmarks/.envs")
    parser.add_argument("--tools", nargs="+", choices=list(PEERS), default=list(PEERS))
    args = parser.parse_args()
    for tool in args.tools:
        install(args.envs, PEERS[tool])
        if tool == "llama-factory":
            drop_media_packages(interpreter(args.envs, PEERS[tool]))


if __name__ == "__main__":
    main()
