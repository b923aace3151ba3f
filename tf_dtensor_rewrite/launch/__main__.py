"""`python -m tf_dtensor_rewrite.launch -n 4 train.py` runs a script as a cluster on one machine."""

import argparse
import os
import signal
import sys

from tf_dtensor_rewrite.launch.supervisor import GRACE_SECONDS, run


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tf_dtensor_rewrite.launch",
        usage="%(prog)s -n N [options] (SCRIPT | -m MODULE) [arguments]",
        description="Runs a script in several processes of this machine, each with the TF_CONFIG "
        "that dr.initialize() reads. Ends them all if one fails, and exits with that one's status.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-n", "--processes", type=int, required=True, metavar="N", help="how many to start")
    add("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    add("--gpus_per_process", type=int, metavar="N", help="by default, an equal share of all")
    add("--log_dir", metavar="FOLDER", help="also keep each process's output in a file there")
    add("--timeout", type=float, metavar="SECONDS", help="end a run that takes longer")
    add(
        "--grace",
        type=float,
        default=GRACE_SECONDS,
        metavar="SECONDS",
        help="how long a process that is told to end has until it is killed (default %(default)s)",
    )
    add("--keep_going", action="store_true", help="leave the others running when one fails")
    add("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    program, is_module = options.pop("program"), options.pop("is_module")
    if program[:1] == ["--"]:
        del program[0]
    if not program:
        parser.error("name a script to run, or a module after -m")
    if not is_module and not os.path.exists(program[0]):
        parser.error(f"there is no script {program[0]!r}. For a module, put -m before its name")
    try:
        return run(["-m" if is_module else "--", *program], **options).status
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback of the launcher.
    sys.exit(main())
