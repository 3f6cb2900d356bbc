"""One rank of `ftswift sft --nproc_per_node N`. It logs; the launcher prints the result or the error."""

import sys

from ftswift.errors import FtswiftError, TrainingInterrupted
from ftswift.launching import words_of_rank
from ftswift.sft import sft_main
from ftswift_backends.launcher import serve
from ftswift_cli.console import console

if __name__ == "__main__":
    with console():
        code = serve(
            lambda: sft_main(words_of_rank(sys.argv[1:])),
            foreseen=(FtswiftError, OSError, KeyboardInterrupt),
            orderly=(TrainingInterrupted,),
        )
    sys.exit(code)
