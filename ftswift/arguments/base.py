"""The base class of every command's arguments: flat keywords outside, small frozen option groups inside."""

import copy
import difflib
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Self, TypeVar

from ftswift.arguments.accepted import AcceptedFlags, find_acceptance, find_value_acceptance
from ftswift.arguments.config_file import read_config_file
from ftswift.arguments.dataset_values import with_hub_prefix
from ftswift.arguments.option import Option, Resume, list_options
from ftswift.arguments.rewording import reworded
from ftswift.arguments.spelling import respelled_errors
from ftswift.arguments.unsupported import UnsupportedFlags, find_unsupported_reason
from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)

Group = TypeVar("Group")


class Arguments:
    """A command's flags, checked and read-only. A subclass lists its `option_groups` and extends `check`.

    Each flag is an attribute, and `given` names those that the user set. `config=` is a YAML or JSON file of more
    flags. `spellings` maps a flag to the name that was typed. Of those that change nothing, `set_aside` has the values,
    and `without_effect` what happens instead.
    """

    option_groups: ClassVar[tuple[type, ...]]
    unsupported_flags: ClassVar[UnsupportedFlags] = {}
    accepted_flags: ClassVar[AcceptedFlags] = {}
    positional: ClassVar[tuple[str, str] | None] = None
    """The option that may be given without its flag, and how the usage line shows it."""

    def __init__(self, *, config: Any = None, **values: Any) -> None:
        self.__dict__.update(spellings={}, set_aside={}, without_effect={})
        sources = {f" in {config}": read_config_file(config)} if config is not None else {}
        sources = {where: reworded(typed, self.all_options()) for where, typed in (sources | {"": values}).items()}
        self._reject_other_flags(sources)
        given: dict[str, Any] = {}
        for where, typed in sources.items():
            given |= self._read_typed(self._without_accepted(typed), where)
        with respelled_errors(self.spellings, given.values()):
            given = self._translate(given)
            self._set_values(given, given)
            self.check()

    def flags_as_typed(self) -> AbstractContextManager[None]:
        """Returns a context in which errors name each flag as the user typed it, such as `--train_type`."""
        return respelled_errors(self.spellings, self._chosen.values())

    def log_accepted_flags(self) -> None:
        """Names in one line the flags that change nothing, with what happens instead."""
        by_reason: dict[str, list[str]] = {}
        for key, instead in self._flags_without_effect().items():
            by_reason.setdefault(instead, []).append(f"--{key}")
        if by_reason:
            listed = "; ".join(f"{', '.join(flags)} ({instead})" for instead, flags in by_reason.items())
            logger.warning("Accepted without effect: %s.", listed)

    def _flags_without_effect(self) -> dict[str, str]:
        return self.without_effect

    def _translate(self, given: dict[str, Any]) -> dict[str, Any]:
        """Turns ms-swift's ways of saying a thing into ours, where that takes more than another name for a flag."""
        for name in given.keys() & {"dataset", "val_dataset"}:
            given[name] = tuple(with_hub_prefix(spec, given.get("use_hf")) for spec in given[name])
        if given.get("do_sample") is False or given.get("temperature") == 0:
            idle = ["top_k", "top_p", *(name for name in ("temperature", "do_sample") if given.get(name))]
            self._set_aside(given, idle, "decoding is greedy")
        elif given.keys() & {"do_sample", "top_k", "top_p"}:
            given.setdefault("temperature", 1.0)
        return given

    def _set_aside(self, given: dict[str, Any], names: Iterable[str], instead: str) -> None:
        """Takes flags of ours out of `given`, where another flag leaves them without effect."""
        for name in [name for name in names if name in given]:
            key = self.spellings.get(name, name)
            self.set_aside[key], self.without_effect[key] = given.pop(name), instead

    @classmethod
    def _acceptance(cls, key: str, value: Any) -> str | None:
        name = key.replace("-", "_")
        if option := cls.all_options().get(name):
            return None if value is None else find_value_acceptance(option.name, value)
        return find_acceptance(name, value, cls.accepted_flags)

    def _without_accepted(self, values: Mapping[str, Any]) -> dict[str, Any]:
        accepted = {key: instead for key, value in values.items() if (instead := self._acceptance(key, value))}
        self.without_effect.update(accepted)
        self.set_aside.update({key: values[key] for key in accepted})
        return {key: value for key, value in values.items() if key not in accepted}

    @classmethod
    def _reject_other_flags(cls, sources: Mapping[str, Mapping[str, Any]]) -> None:
        """Raises one error for all flags that are neither ours nor accepted, and all values that cannot be read."""
        options, refusals = cls.all_options(), []
        for where, values in sources.items():
            for key, value in values.items():
                if cls._acceptance(key, value):
                    continue
                if (option := options.get(key.replace("-", "_"))) is None:
                    refusals.append(cls._refusal(key, where))
                elif isinstance(value, str):
                    try:
                        with respelled_errors({option.name: key}, [value]):
                            option.read(value)
                    except InputError as error:
                        refusals.append(str(error))
        if refusals:
            raise InputError(" ".join(refusals))

    def _read_typed(self, values: Mapping[str, Any], where: str) -> dict[str, Any]:
        spellings = self._main_names(values, where)
        self.spellings.update(spellings)
        with respelled_errors(spellings, values.values()):
            return self._read(values, where)

    def _set_values(self, values: Mapping[str, Any], given: Iterable[str]) -> Self:
        self.__dict__["given"], self.__dict__["_chosen"] = frozenset(given), values
        self.__dict__["_values"] = {
            group: group(**{o.name: values[o.name] for o in list_options(group) if o.name in values})
            for group in self.option_groups
        }
        return self

    def replace(self, **changes: Any) -> Self:
        """Returns a copy in which `changes` count as given. The checks that span groups are not repeated."""
        return copy.copy(self)._set_values({**self._chosen, **self._read(changes, "")}, {*self.given, *changes})

    def with_defaults(self, values: Mapping[str, Any]) -> Self:
        """Returns a copy in which `values` replace the defaults.

        They do not count as given, so they are never refused as having no effect.
        """
        return copy.copy(self)._set_values({**self._read(values, " in the run's record"), **self._chosen}, self.given)

    def __getattr__(self, name: str) -> Any:
        for group in () if name.startswith("_") else self._values.values():
            if name in vars(group):
                return getattr(group, name)
        raise AttributeError(f"{type(self).__name__} has no option {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is read-only; pass {name}= when you create it")

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in self.given_values().items())
        return f"{type(self).__name__}({given})"

    def check(self) -> None:
        """Raises `InputError` if flags of different groups conflict."""

    def group(self, group: type[Group]) -> Group:
        """Returns this command's instance of an option group."""
        return self._values[group]

    def to_dict(self) -> dict[str, Any]:
        """Returns every flag's value, except secrets: this is what gets stored and shown."""
        shown = ((group, o.name) for group in self._values.values() for o in list_options(type(group)) if not o.secret)
        return {name: getattr(group, name) for group, name in shown}

    def given_values(self) -> dict[str, Any]:
        """Returns those of them that the user set."""
        return {name: value for name, value in self.to_dict().items() if name in self.given}

    def reject_if_given(self, names: Sequence[str], reason: str) -> None:
        """Raises "--name has no effect `reason`" if the user gave one of `names`, so that no flag is ignored in
        silence.
        """
        for name in names:
            if name in self.given:
                raise InputError(f"--{name} has no effect {reason}; leave it out.")

    @classmethod
    def all_options(cls) -> dict[str, Option]:
        """Returns every option, under its name and under each alias. A name wins over another option's alias."""
        options = [option for group in cls.option_groups for option in list_options(group)]
        by_spelling = {name: option for option in options for name in (option.name, *option.aliases)}
        return by_spelling | {option.name: option for option in options}

    @classmethod
    def flags_with(cls, *rules: Resume) -> list[str]:
        """Returns the names of the flags that have these resume rules, rule by rule."""
        options = [option for group in cls.option_groups for option in list_options(group)]
        return [option.name for rule in rules for option in options if option.resume is rule]

    @classmethod
    def find_option(cls, key: str, where: str = "") -> Option:
        """Returns the option that `key` spells, or raises with advice. `where` says where the key came from."""
        if option := cls.all_options().get(key.replace("-", "_")):
            return option
        raise InputError(cls._refusal(key, where))

    @classmethod
    def _refusal(cls, key: str, where: str) -> str:
        name = key.replace("-", "_")
        if reason := find_unsupported_reason(name, cls.unsupported_flags):
            return f"--{key}{where} is not offered: {reason}."
        nearest = difflib.get_close_matches(name.lower(), [*cls.all_options(), "config"], n=1)
        advice = f"Did you mean --{nearest[0]}?" if nearest else "--help lists the flags."
        return f"Unknown flag --{key}{where}. {advice}"

    @classmethod
    def _main_names(cls, keys: Iterable[str], where: str) -> dict[str, str]:
        """Maps each flag's main name to the key that stands for it."""
        spellings: dict[str, str] = {}
        for key in keys:
            if (name := cls.find_option(key, where).name) in spellings:
                raise InputError(f"--{key}{where} is another name for --{spellings[name]}; give only one.")
            spellings[name] = key
        return spellings

    @classmethod
    def _read(cls, values: Mapping[str, Any], where: str) -> dict[str, Any]:
        options, keys = cls.all_options(), cls._main_names(values, where)
        return {name: options[name].read(values[key]) for name, key in keys.items() if values[key] is not None}
