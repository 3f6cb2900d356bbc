"""`ftswift infer`."""

import sys

from ftswift.arguments.commands import InferArguments
from ftswift.data.conversation import Conversation, Message
from ftswift.evaluation.infer import generate_results, load_responder
from ftswift_cli.chat_input import read_messages
from ftswift_cli.console import echo, print_json, print_piece

ARGUMENTS = InferArguments


def run(args: InferArguments) -> None:
    """Answers `--prompt` or a file, or else starts a chat."""
    if args.prompt is not None:
        load_responder(args)(Conversation(({"role": "user", "content": args.prompt},), "--prompt"), print_piece)
        echo()
    elif args.val_dataset or args.load_dataset_config:
        for result in generate_results(args):
            if not args.result_path:
                print_json(result)
    else:
        _chat(args)


def _chat(args: InferArguments) -> None:
    respond = load_responder(args)
    echo('Type a message. "clear" forgets the conversation; "exit" or Ctrl-D ends it.', file=sys.stderr)
    history: list[Message] = []
    for message in read_messages():
        if message in ("exit", "quit"):
            return
        if message == "clear":
            history.clear()
        elif message:
            history.append({"role": "user", "content": message})
            answer = respond(Conversation(tuple(history), "The conversation"), print_piece)
            history.append({"role": "assistant", "content": answer})
            echo(flush=True)
