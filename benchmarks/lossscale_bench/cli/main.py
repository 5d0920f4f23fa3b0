"""The `lossscale` command. A command imports slow modules only after its flags are validated."""

import argparse
import importlib
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from absl import flags
from absl.flags import argparse_flags

import lossscale_bench
from lossscale_bench.cli import pipes
from lossscale_bench.errors import UsageError

COMMANDS = {
    "run": "time loss scaling, store the samples and report",
    "report": "tables, plots, HTML and TensorBoard logs from stored runs",
    "compare": "a verdict per case between two runs",
    "releases": "one sweep on several TensorFlow releases, compared",
    "bisect": "the first commit that slowed the step",
    "parity": "check that N devices give one device's numbers",
    "numerics": "show what loss scaling does for real training",
}
_EPILOG = """Example: lossscale run --quick --out=first
`lossscale COMMAND --help` lists a command's flags. Exit status: 0 success, 1 a regression or a failed case,
2 a usage error, unusable input or a crash, 3 undecided."""


def load_command(name: str) -> tuple[Any, flags.FlagValues]:
    """Returns the module of the command `name`, and its flags."""
    module = importlib.import_module(f"lossscale_bench.cli.{name}")
    values = flags.FlagValues()
    module.define_flags(values)
    return module, values


def _build_parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    version: dict[str, Any] = {"action": "version", "version": f"lossscale {lossscale_bench.__version__}"}
    parser = argparse_flags.ArgumentParser(prog="lossscale", epilog=_EPILOG, inherited_absl_flags=None, **style)
    parser.add_argument("--version", **version)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        module, values = load_command(name)
        for flag in (values[each] for each in values):
            default = ",".join(flag.default) if isinstance(flag.default, list) else flag.default
            flag.help = flag.help.partition(";\n")[0] + (f" Default: {default}." if default else "")
            values.register_key_flag_for_module(sys.argv[0], flag)  # Only those are listed by --help.
        usage, _, description = module.__doc__.removeprefix("usage: ").partition("\n")
        command_parser = commands.add_parser(
            name, help=summary, usage=usage, description=description, inherited_absl_flags=values, **style
        )
        command_parser.add_argument("--version", **version)
        command_parser.set_defaults(name=name, module=module, values=values)
    return parser


def _dispatch_command(arguments: Sequence[str]) -> int:
    try:
        parsed, remaining = _build_parser().parse_known_args(arguments)
    except SystemExit as system_exit:  # argparse has printed the help, the version or what is wrong.
        return int(system_exit.code or 0)
    except flags.Error as error:
        raise UsageError(str(error)) from error
    # The remaining arguments are paths, which may stand between flags. After "--" they may look like flags.
    end = remaining.index("--") if "--" in remaining else len(remaining)
    if unknown := [word for word in remaining[:end] if word.startswith("-")]:
        raise UsageError(f"There is no flag {unknown[0]}. Valid flags: {', '.join(f'--{f}' for f in parsed.values)}.")
    paths = remaining[:end] + remaining[end + 1 :]
    if paths and not hasattr(parsed.module, "TAKES_PATHS"):
        raise UsageError(
            f"{parsed.name} takes only flags, but got {paths[0]!r}. Lists are comma-separated, without spaces."
        )
    return int(parsed.module.main(parsed.values, *paths))


def run_command(arguments: Sequence[str]) -> int:
    """Returns the exit status. An error is always 2, so that it cannot be mistaken for a verdict."""
    try:
        return _dispatch_command(arguments)
    except (UsageError, OSError) as error:
        print(f"lossscale: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("lossscale: interrupted", file=sys.stderr)
        return 130
    except Exception:
        traceback.print_exc()
    return 2


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    streams = pipes.install_streams()
    sys.exit(pipes.get_exit_status(run_command(sys.argv[1:]), streams))
