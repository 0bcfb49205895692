"""The `porter` command. Each command imports what it needs only once it runs."""

import signal


def main() -> None:
    # Until there is something to clean up, Ctrl-C just ends the process.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from porter.cli import app

    app.main()
