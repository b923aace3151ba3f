"""The command's flags, from the command line and from flag files."""

import dataclasses
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from absl import flags

from tf_dtensor_rewrite.cli import auto, flag_file, parallel
from tf_dtensor_rewrite.cli.location import Location
from tf_dtensor_rewrite.config import Config

MAX_FLAGFILE_DEPTH = 16

USAGE = """\
Shards a SavedModel or a GraphDef over devices. Stock TensorFlow runs the result.

Example:
  tf-dtensor-rewrite --input=saved_model/ --output=sharded/ --mesh=data=2,model=4 \\
      --batch_axis=data --tensor=model --report=plan.html --verify

  --input=PATH          A SavedModel's directory, or a GraphDef in binary or text.
  --output=PATH         Where the result goes. Only --overwrite replaces a model there.
  --mesh=AXES           As data=2,model=4, or in full NAME:AXES@GPU:0-3. Repeats.
  --tensor=AXES --fsdp=AXES --expert=AXES --batch_axis=AXES
                        What each axis is for. The layouts then follow from the model's graph.
  --layout=REGEX=SPECS  For the variables and inputs whose whole name matches. Commas separate
                        dimensions, an empty entry is unsharded, + joins axes, ... is the rest,
                        and @NAME picks the mesh. Repeats, and overrides. --layout=auto searches.
  --memory_limit=16GiB  The most that a device may hold.
  --flops=1e14 --flops_per_byte=150 --bandwidth=data=12G,model=200G --latency=1e-5
                        The hardware that --layout=auto plans for.
  --save_layouts=FILE   Writes the chosen layouts as a flag file.
  --input_shape=NAME=8,128  Pins an input's unknown sizes. Repeats.
  --signatures=A,B      The signatures of a SavedModel to keep. By default, all.
  --outputs=Y,Z         The tensors and ops of a GraphDef that will be fetched.
  --report=FILE         Writes the plan as a web page.
  --verify              Compares the old model with the new on seeded inputs.
  --verify_inputs=FILE  Compares them on these: an .npz, or a TFRecord file of examples. Repeats.
  --passes=A,B          Runs only these passes.
  --dump_dir=DIR        Writes the graph there after each pass.
  --flagfile=FILE       Reads flags from a file. # starts a comment.
  --quiet, --debug      Print neither progress nor the plan; show an error's traceback.

"""

_Define = Callable[..., Any]
_FLAGS: list[tuple[_Define, Any, str]] = [
    (flags.DEFINE_string, None, "input output report dump_dir save_layouts memory_limit"),
    (flags.DEFINE_string, None, " ".join(auto.FLAGS + parallel.FLAGS)),
    (flags.DEFINE_multi_string, [], "mesh layout input_shape verify_inputs"),
    (flags.DEFINE_list, [], "signatures outputs passes"),
    (flags.DEFINE_bool, False, "overwrite verify quiet debug help"),
]
_BY_TYPE: dict[type, _Define] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
}


def parse(argv: Sequence[str]) -> flags.FlagValues:
    """Fresh values for one run, with the files that they were read from as `flag_files`.

    Raises ValueError for a flag that is unknown or malformed.
    """
    values = flags.FlagValues()
    for define, default, names in _FLAGS:
        for name in names.split():
            define(name, default, "", flag_values=values)
    for alias, name in (("h", "help"), ("helpfull", "help"), ("signature", "signatures")):
        flags.DEFINE_alias(alias, name, flag_values=values)
    for name, default in _config_defaults().items():
        _BY_TYPE.get(type(default), flags.DEFINE_string)(name, None, "", flag_values=values)
    files: list[Location] = []
    arguments = list(_with_flag_files(argv, list(values), files))
    try:
        _, *strays = values(["", *arguments])
    except flags.Error as error:
        raise ValueError(f"{str(error).rstrip('.')}. See --help.") from None
    if strays:
        raise ValueError(f"{strays[0][:200]!r} is not a flag. Write --name=value; see --help.")
    if values.verify_inputs:
        values["verify"].parse(True)
    flags.DEFINE_multi_string("flag_files", list(map(str, files)), "", flag_values=values)
    return values


def config_of(values: flags.FlagValues, **others: Any) -> Config:
    given: dict[str, Any] = {
        name: values[name].value for name in _config_defaults() if values[name].present
    }
    if values.memory_limit is not None:
        given["memory_limit"] = auto.amount("memory_limit", values.memory_limit)
    return Config(**given, **others)


def usage() -> str:
    defaults = _config_defaults().items()
    shown = " ".join(f"--{name}={'' if v == () else str(v).lower()}" for name, v in defaults)
    return USAGE + textwrap.fill(
        f"Config: {shown}", 96, subsequent_indent=" " * 8, break_on_hyphens=False
    )


def _config_defaults() -> dict[str, Any]:
    """Every field of Config that text can express is a flag."""
    return {name: v for name, v in dataclasses.asdict(Config()).items() if v is not None}


def _with_flag_files(
    argv: Sequence[str], known: Sequence[str], files: list[Location], depth: int = 0
) -> Iterator[str]:
    """The arguments, with each --flagfile replaced by its flags and added to `files`."""
    args = iter(argv)
    for arg in args:
        flag, equals, path = arg.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            yield arg
        elif depth == MAX_FLAGFILE_DEPTH:
            raise ValueError(
                f"Flag files nest over {MAX_FLAGFILE_DEPTH} deep at {arg}. Does one name itself?"
            )
        else:
            files.append(Location.of(path if equals else next(args, "")))
            inner = flag_file.read(files[-1], [*known, "flagfile"])
            yield from _with_flag_files(inner, known, files, depth + 1)
