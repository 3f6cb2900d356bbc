"""How a run's record names its base model."""

from dataclasses import dataclass
from pathlib import Path

from ftswift.arguments.model import ModelSourceOptions


@dataclass(frozen=True, kw_only=True)
class ModelIdentity:
    """The name, hub and revision by which a run finds its base model again."""

    name: str
    """A repo id, or an absolute path when `hub` is None."""
    hub: str | None = None
    revision: str | None = None

    def __post_init__(self) -> None:
        if self.hub is None and self.name.startswith("./"):  # all that a pushed record tells of a folder
            object.__setattr__(self, "name", str(Path(self.name).resolve()))

    def as_options(self, *, trust_remote_code: bool) -> ModelSourceOptions:
        """Returns the flags that load exactly this model."""
        model = f"{self.hub}:{self.name}" if self.hub else self.name
        return ModelSourceOptions(
            model=model, model_revision=self.revision, trust_remote_code=trust_remote_code, check_model=False
        )
