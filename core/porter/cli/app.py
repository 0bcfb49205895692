"""Put the commands together, and turn every way of ending into a message and an exit status."""

import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, NoReturn

import typer

from porter.cli import checkpoints, debugging, graphs, porting, regress, terminal, zoo
from porter.support.errors import PorterError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command("port")(porting.port)
app.command("verify")(porting.verify)
app.command("record")(porting.record)
app.command("list")(porting.list_architectures)
app.command("inspect")(checkpoints.inspect)
app.command("convert")(checkpoints.convert)
app.command("diff")(checkpoints.diff)
app.command("compare")(debugging.compare)
app.command("match")(debugging.match)
app.command("new")(debugging.new)
onnx = typer.Typer(
    no_args_is_help=True, help="Work on ONNX graphs.\n\nExample: porter onnx edit in.onnx -o out.onnx --batch N"
)
onnx.command("edit")(graphs.edit)
app.add_typer(onnx, name="onnx")
entries = typer.Typer(no_args_is_help=True, help="Work with known checkpoints.\n\nExample: porter zoo list")
entries.command("list")(zoo.list_entries)
entries.command("fetch")(zoo.fetch)
entries.command("add")(zoo.add)
entries.command("update")(zoo.update)
app.add_typer(entries, name="zoo")
app.command("regress")(regress.regress)


def _show_version(wanted: bool) -> None:
    if wanted:
        import porter

        terminal.finish({"porter": porter.__version__}, "--json" in sys.argv, [f"porter {porter.__version__}"])


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Move a model's weights between TensorFlow, PyTorch and ONNX, and prove the result.

    Example: porter port s3fd --from tf
    """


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
    # Its idle threads cost more start-up time than porter's few matrix products win back.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Collecting costs a tenth of a short command. Only users' own models leave much garbage.
    if not {"compare", "match"} & {*sys.argv[1:2]}:
        gc.set_threshold(100_000)
    terminal.prepare()
    status = terminal.after_flushing(_run(sys.argv[1:]))
    gc.freeze()
    sys.exit(status)


def _run(arguments: list[str]) -> int:
    command, as_json = typer.main.get_command(app), "--json" in arguments
    try:
        with _interruptible(), terminal.showing_progress(), command.make_context("porter", list(arguments)) as context:
            command.invoke(context)
        return 0
    except typer.Exit as done:
        return done.exit_code
    except PorterError as error:
        return terminal.fail(str(error), error.exit_status, as_json)
    except typer.TyperException as error:
        message, where = error.format_message(), getattr(error, "ctx", None)
        if message.startswith("Usage:"):
            print(message, file=sys.stderr)
            return 2
        return terminal.fail(f"{message}\nSee: {where.command_path if where else 'porter'} --help", 2, as_json)
    except KeyboardInterrupt:
        return terminal.fail("interrupted. No partial file was left.", 130, as_json)
    except Exception as error:
        if os.environ.get("PORTER_DEBUG"):
            raise
        from porter.support.modules import failure

        hint = "This is a bug in porter or a plugin. PORTER_DEBUG=1 shows the traceback."
        return terminal.fail(f"{failure(error)}\n{hint}", 3, as_json)
