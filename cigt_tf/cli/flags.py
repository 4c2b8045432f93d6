"""Reading one command's flags with absl."""

import dataclasses
import sys
import textwrap
from collections.abc import Callable
from typing import Any

from absl import flags as absl

from cigt_tf.errors import CigtError, suggest_choices


@dataclasses.dataclass(frozen=True)
class Invocation:
    command: str
    arguments: list[str]
    from_script: bool

    def format_command(self, command: str) -> str:
        """Return `command` as this user would type it."""
        return f"python {command}.py" if self.from_script else f"cigt {command}"


class Flags:
    def __init__(self, invocation: Invocation, operands: str = "") -> None:
        """`operands` is as in a usage line, such as "MODEL PATH..."."""
        self._invocation, self._operands, self._values = invocation, operands, absl.FlagValues()
        self._values.set_gnu_getopt()
        self._placeholders: dict[str, str] = {}

    def add_string(self, name: str, placeholder: str, help_text: str) -> None:
        self._define_flag(absl.DEFINE_string, name, None, f"={placeholder}", help_text)

    def add_strings(self, name: str, placeholder: str, help_text: str) -> None:
        self._define_flag(absl.DEFINE_multi_string, name, [], f"={placeholder}", help_text)

    def add_integer(self, name: str, help_text: str) -> None:
        self._define_flag(absl.DEFINE_integer, name, None, "=N", help_text)

    def add_float(self, name: str, placeholder: str, default: float, help_text: str) -> None:
        self._define_flag(absl.DEFINE_float, name, default, f"={placeholder}", help_text)

    def add_boolean(self, name: str, help_text: str) -> None:
        self._define_flag(absl.DEFINE_boolean, name, False, "", help_text)

    def _define_flag(
        self, define: Callable[..., Any], name: str, default: Any, placeholder: str, help_text: str
    ) -> None:
        define(name, default, help_text, flag_values=self._values, module_name=__name__)
        self._placeholders[name] = placeholder

    def parse(self) -> tuple[absl.FlagValues, list[str]]:
        """Return the flags and the operands. For --help, print and exit."""
        usage = (
            f"Usage: {self._invocation.format_command(self._invocation.command)} {self._operands}"
        )
        usage = f"{usage.strip()} [flags]"
        if {"-h", "--help"} & set(self._invocation.arguments):
            print(usage, "", *map(self._format_help, self._placeholders), sep="\n")
            sys.exit(0)
        try:
            _, *operands = self._values(["cigt", *self._invocation.arguments])
        except absl.UnrecognizedFlagError as error:
            name = f"--{error.flagname}"
            hint = suggest_choices(name, (f"--{known}" for known in self._placeholders))
            raise CigtError(f"There is no flag {name}. {hint}") from None
        except absl.Error as error:
            raise CigtError(str(error)) from None
        allowed = self._operands.split()
        required = [name for name in allowed if not name.startswith("[")]
        if len(operands) < len(required):
            raise CigtError(f"{required[len(operands)].strip('.')} is missing. {usage}")
        if len(operands) > len(allowed) and not self._operands.endswith("..."):
            raise CigtError(f"'{operands[len(allowed)]}' is not expected here. {usage}")
        return self._values, operands

    def _format_help(self, name: str) -> str:
        start = f"  --{name}{self._placeholders[name]}".ljust(26)
        help_text = self._values[name].help.partition(";\n")[0]  # absl adds a line to some
        return textwrap.fill(help_text, 100, initial_indent=start, subsequent_indent=" " * 26)
