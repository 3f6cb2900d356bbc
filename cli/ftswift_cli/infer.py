"""`ftswift infer`."""

import sys

from ftswift.arguments.commands import InferArguments
from ftswift.data.conversation import Conversation, Message
from ftswift.infer import answers, responder_for
from ftswift_cli.console import print_answer, print_json

ARGUMENTS = InferArguments


def run(args: InferArguments) -> None:
    if args.prompt is None and not args.val_dataset and not args.load_dataset_config:
        _chat(args)
        return
    for result in answers(args):
        if args.prompt is not None:
            print_answer(result["response"])
        elif not args.result_path:
            print_json(result)


def _chat(args: InferArguments) -> None:
    responder = responder_for(args)
    print('Type a message. "clear" forgets the conversation; "exit" or Ctrl-D ends it.', file=sys.stderr)
    history: list[Message] = []
    while True:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line or line.strip() in ("exit", "quit"):
            return
        if line.strip() == "clear":
            history.clear()
        elif line.strip():
            history.append({"role": "user", "content": line.strip()})
            (answer,) = responder.answer([Conversation(tuple(history), "The conversation")])
            history.append({"role": "assistant", "content": answer})
            print_answer(answer)
