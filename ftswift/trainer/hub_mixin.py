"""`PushToHubMixin`: the one place where a Trainer's pushes pass."""

from typing import Any, NoReturn

from ftswift.errors import InputError


class PushToHubMixin:
    """This version pushes to no hub, and refuses a request to.

    Left alone, the Trainer would send the model and the token to Hugging Face, though ModelScope is
    the default hub and the token may be one of its own.
    """

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _refusal()

    def push_to_hub(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _refusal()


def _refusal() -> InputError:
    return InputError(
        "This version of ftswift does not push to a hub. Leave push_to_hub off, and upload the saved folder "
        "with the hub's own client."
    )
