"""Finding the Trainer methods that a subclass has replaced, which the tuned path must not skip."""

STEP_METHODS = ("compute_loss", "training_step", "prediction_step", "_prepare_inputs", "_prepare_input")
MIXIN_MODULES = ("ftswift.trainer.swift_mixin", "ftswift.trainer.hub_mixin")


def is_overridden(trainer: object, method: str) -> bool:
    """Tells whether anything but transformers and the two mixins defines `method`, other ftswift classes included."""
    modules = [owner.__module__ for owner in type(trainer).__mro__ if method in vars(owner)]
    return method in vars(trainer) or not all(m.startswith("transformers.") or m in MIXIN_MODULES for m in modules)


def overridden_step_method(trainer: object) -> str | None:
    """Returns the first overridden method that sees each batch, if there is one."""
    return next((method for method in STEP_METHODS if is_overridden(trainer, method)), None)
