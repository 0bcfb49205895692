"""Put the commands together, and turn every way of ending into a message and an exit status."""

import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import click

from porter.cli import checkpoints, compare, onnx, port, record, regress, terminal, translate, zoo
from porter.support import reads
from porter.support.errors import NeedsArguments, PorterError, WrongCommand


def _show_version(_context: click.Context, _option: click.Parameter, wanted: bool) -> None:
    if wanted:
        import porter

        terminal.finish({"porter": porter.__version__}, "--json" in sys.argv, [f"porter {porter.__version__}"])


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """List the commands in the order in which they were added, and not alphabetically."""
        return list(self.commands)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option("--version", is_flag=True, expose_value=False, callback=_show_version, help="Show the version.")
def app() -> None:
    """Move a trained model between frameworks and runtimes, and prove the result.

    Example: porter port s3fd --from tf
    """


_ONNX = _Commands(
    "onnx",
    [onnx.export, onnx.edit],
    help="Export a torch model to ONNX, or edit an ONNX graph.\n\n"
    "Example: porter onnx export models.py:build --input x.npy -o model.onnx",
)
_ZOO = _Commands(
    "zoo",
    [zoo.list_entries, zoo.fetch, zoo.add, zoo.update],
    help="Work with known checkpoints.\n\nExample: porter zoo list",
)
for _command in (
    *(port.port, translate.translate, port.verify, record.record, port.list_architectures),
    *(checkpoints.inspect, checkpoints.convert, checkpoints.diff),
    *(compare.compare, compare.match, compare.new),
    *(_ONNX, _ZOO, regress.regress),
):
    app.add_command(_command)


def _interrupt(*_: object) -> None:
    # A second Ctrl-C must not cut the clean-up short.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def _handle_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and (name != "SIGHUP" or signal.getsignal(signal.SIGHUP) != signal.SIG_IGN):
            signal.signal(getattr(signal, name), handler)


@contextmanager
def _interruptible() -> Iterator[None]:
    _handle_signals(_interrupt)
    try:
        yield
    finally:
        _handle_signals(signal.SIG_IGN)


def main() -> NoReturn:
    # Starting OpenBLAS's threads takes longer than they save in porter's few matrix products.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Garbage collection takes a tenth of a short command, and only users' own models leave much garbage.
    if not {"compare", "match"} & {*sys.argv[1:2]}:
        gc.set_threshold(100_000)
    terminal.prepare()
    status = terminal.after_flushing(_run(sys.argv[1:]))
    gc.freeze()
    sys.exit(status)


def _directions(arguments: list[str]) -> str:
    from porter.cli import directions

    return directions.after(arguments)


@reads.command()
def _run(arguments: list[str]) -> int:
    as_json = "--json" in arguments
    try:
        with _interruptible(), terminal.showing_progress(), app.make_context("porter", list(arguments)) as context:
            app.invoke(context)
        return 0
    except click.exceptions.Exit as done:
        return done.exit_code
    except NeedsArguments as error:
        return terminal.fail(error.after(["porter", *arguments]), error.exit_status, as_json)
    except WrongCommand as error:
        return terminal.fail(str(error) + _directions(arguments), error.exit_status, as_json)
    except PorterError as error:
        return terminal.fail(str(error), error.exit_status, as_json)
    except click.ClickException as error:
        message, where = error.format_message(), getattr(error, "ctx", None)
        if message.startswith("Usage:"):
            print(message, file=sys.stderr)
            return 2
        if message.startswith(("No such command", "Missing argument")):
            message += _directions(arguments)
        return terminal.fail(f"{message}\nSee: {where.command_path if where else 'porter'} --help", 2, as_json)
    except KeyboardInterrupt:
        return terminal.fail("interrupted. No partial file was left.", 130, as_json)
    except Exception as error:
        if os.environ.get("PORTER_DEBUG"):
            raise
        from porter.support.modules import failure

        hint = "This is a bug in porter or a plugin. PORTER_DEBUG=1 shows the traceback."
        return terminal.fail(f"{failure(error)}\n{hint}", 3, as_json)
