"""Running llama.cpp's own programs: its converter, and its quantizer."""

import json
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from ftswift.arguments.export import QUANTIZER_TYPES, ExportOutputOptions
from ftswift.utils.errors import FtswiftError, InputError
from ftswift.utils.json_files import read_json

logger = logging.getLogger(__name__)

USE_CONVERTER = "Name llama.cpp's convert_hf_to_gguf.py with --gguf_converter, or export without GGUF."
QUANTIZER, TOKENIZER_CONFIG = "llama-quantize", "tokenizer_config.json"


def require_gguf_tools(output: ExportOutputOptions) -> None:
    """Raises if a program that this export would run is missing."""
    converter = output.gguf_converter
    if converter and not (Path(converter).is_file() and (converter.endswith(".py") or os.access(converter, os.X_OK))):
        raise InputError(
            f"--gguf_converter {converter} is no program; name convert_hf_to_gguf.py in llama.cpp's source."
        )
    if output.to_gguf in QUANTIZER_TYPES and not shutil.which(QUANTIZER):
        raise InputError(
            f"--to_gguf {output.to_gguf} needs {QUANTIZER} on the PATH. Install llama.cpp, or use --to_gguf q8_0."
        )


@dataclass(frozen=True)
class LlamaCppConversion:
    """The conversion of one model by the converter that the user named."""

    converter: Path
    chat_template: str | None

    def write(self, model: Path, path: Path, title: str, kind: str) -> None:
        """Writes the weights in the folder `model` to the GGUF file `path`, with matrices of type `kind`."""
        with TemporaryDirectory(dir=path.parent.parent) as scratch:
            # The converter takes the template from the model's files, which must stay as they are.
            for file in model.iterdir():
                if file.name != TOKENIZER_CONFIG:
                    (Path(scratch) / file.name).symlink_to(file.absolute())
            settings = read_json(model / TOKENIZER_CONFIG) if (model / TOKENIZER_CONFIG).is_file() else {}
            settings |= {"chat_template": self.chat_template} if self.chat_template else {}
            (Path(scratch) / TOKENIZER_CONFIG).write_text(json.dumps(settings), encoding="utf-8")
            program = [sys.executable] * (self.converter.suffix == ".py") + [str(self.converter.absolute())]
            # The converter would take braces in its output's path for a pattern.
            flags = ["--outfile", "converted.gguf", "--outtype", kind, f"--model-name={title}"]
            _run(self.converter.name, [*program, ".", *flags], Path(scratch) / "converted.gguf").rename(path)


def quantize(source: Path, path: Path, kind: str) -> None:
    """Writes the GGUF file `source` to `path` as `kind`, one of llama-quantize's types."""
    _run(QUANTIZER, [QUANTIZER, str(source), str(path), kind.upper()], path)


def _run(name: str, command: Sequence[str], result: Path) -> Path:
    """Runs a program in the folder of the file that it must write, and returns that file."""
    logger.info("Running %s.", name)
    finished = subprocess.run(
        command,
        cwd=result.parent,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if finished.returncode or not result.is_file():
        last_lines = " ".join(map(str.strip, finished.stdout.strip().splitlines()[-3:]))
        raise FtswiftError(
            f"{name} ended with code {finished.returncode} and no GGUF file, so nothing is exported. Check that it "
            f"supports this model and has its requirements. It said: {last_lines}"
        )
    return result
