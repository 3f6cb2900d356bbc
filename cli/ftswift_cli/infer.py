"""`ftswift infer`."""

import sys

from ftswift.arguments.commands import InferArguments
from ftswift.data.conversation import Conversation, Message
from ftswift.evaluation.infer import build_generator, generate_results
from ftswift_cli.console import echo, print_json, print_piece

ARGUMENTS = InferArguments


def run(args: InferArguments) -> None:
    """Answers `--prompt` or a file, or else starts a chat."""
    if args.prompt is not None:
        build_generator(args).stream(Conversation(({"role": "user", "content": args.prompt},), "--prompt"), print_piece)
        echo()
    elif args.val_dataset or args.load_dataset_config:
        for result in generate_results(args):
            if not args.result_path:
                print_json(result)
    else:
        _chat(args)


def _chat(args: InferArguments) -> None:
    generator = build_generator(args)
    echo('Type a message. "clear" forgets the conversation; "exit" or Ctrl-D ends it.', file=sys.stderr)
    history: list[Message] = []
    while True:
        echo("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line or line.strip() in ("exit", "quit"):
            return
        if line.strip() == "clear":
            history.clear()
        elif line.strip():
            history.append({"role": "user", "content": line.strip()})
            answer = generator.stream(Conversation(tuple(history), "The conversation"), print_piece)
            history.append({"role": "assistant", "content": answer})
            echo(flush=True)
