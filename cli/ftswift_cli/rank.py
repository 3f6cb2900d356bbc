"""One rank of a launched `ftswift sft` or `eval`. It logs; the launcher prints the result or the error."""

import sys

import ftswift
from ftswift.distributed.launch import rank_argv
from ftswift.utils.errors import FtswiftError, TrainingInterrupted
from ftswift_backends.launcher import run_rank
from ftswift_cli.console import console, pipe_safe_stdout

if __name__ == "__main__":
    with console(), pipe_safe_stdout():
        code = run_rank(
            lambda: getattr(ftswift, f"{sys.argv[1]}_main")(rank_argv(sys.argv[2:])),
            expected_errors=(FtswiftError, OSError, KeyboardInterrupt),
            clean_exit_errors=(TrainingInterrupted,),
        )
    sys.exit(code)
