"""`tf-dtensor-rewrite`: reads a model, shards it, checks it, and writes it with its plan."""

import contextlib
import functools
import gc
import itertools
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from google.protobuf import text_format

from tf_dtensor_rewrite import grappler_like, progress
from tf_dtensor_rewrite.cli import (
    auto,
    convert,
    destination,
    flags,
    matching,
    parallel,
    serving,
    staging,
    syntax,
    verify_inputs,
)
from tf_dtensor_rewrite.cli.auto import AUTO
from tf_dtensor_rewrite.cli.gist import gist
from tf_dtensor_rewrite.cli.graph_file import GraphFile
from tf_dtensor_rewrite.cli.location import Location
from tf_dtensor_rewrite.cli.model import Model, Rewrite, sources_of
from tf_dtensor_rewrite.cli.saved_model import SavedModel
from tf_dtensor_rewrite.cli.verify import verify
from tf_dtensor_rewrite.config import Config
from tf_dtensor_rewrite.errors import MeshError
from tf_dtensor_rewrite.graph import Graph
from tf_dtensor_rewrite.graph.exporter import export_graph
from tf_dtensor_rewrite.layouts import Mesh, configure_cpu_devices
from tf_dtensor_rewrite.report import page

_SPARE_CPUS = 64
"""For --verify: the graph's own meshes are read only after the number of devices is fixed."""


def run() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Removes a partial output too.
    gc.freeze()  # Or each full collection would walk through all that TensorFlow has imported.
    sys.exit(main(sys.argv[1:]))


def main(argv: Sequence[str]) -> int:
    """Runs the command, and returns its exit status."""
    options = None
    try:
        options = flags.parse(argv)
        if options.help:
            print(flags.usage())
            return 0
        with warnings.catch_warnings(), progress.job(quiet=options.quiet):
            warnings.showwarning = lambda message, *_, **__: _tell(f"warning: {message}")
            _execute(options)
        return 0
    except KeyboardInterrupt:
        _tell("interrupted")
        return 130
    except Exception as error:
        if options is not None and options.debug:
            raise
        _tell(f"error: {_explain(error)}")
        return 1


def _execute(options: Any) -> None:
    source, targets = _paths(options)
    staged = functools.partial(staging.staged, overwrite=options.overwrite)
    meshes = syntax.parse_meshes(options.mesh)
    layouts = [syntax.parse_layout(text, meshes) for text in options.layout if text != AUTO]
    pins = [syntax.parse_input_shape(text) for text in options.input_shape]
    search = auto.Search.of(options)
    dump = _dumper(targets["--dump_dir"]) if options.dump_dir else None
    config = flags.config_of(options, after_pass=dump)
    if options.verify:
        _provide_devices(meshes)

    with progress.step(f"Reading {source}"):
        model = _read(source, options)
    matching.pin_shapes(sources_of(model.entries), pins)
    matching.apply_layouts(sources_of(model.entries), layouts)
    samples = verify_inputs.read(map(Location.of, options.verify_inputs), model.entries)

    programs = {}
    if not options.passes:
        programs = convert.plan(
            model.entries,
            meshes,
            config,
            replicate=source.is_dir(),
            parallel=parallel.Parallel.of(options),
            search=search,
        )
    notes = [f"== {entry.name}\n{program}\n" for entry, program in programs.items()]
    if options.output:
        with staged(targets["--output"]) as path:
            if options.passes:
                model.write_after_passes(_rewriter(options.passes, config), path)
            else:
                converted = convert.lower(programs, config)
                with progress.step("Writing the model"):
                    model.write(converted, path)
            if options.verify:
                with progress.step("Verifying"):
                    notes.append(verify(model, path, samples))
    if options.report:
        with staged(targets["--report"]) as path:
            html = page.render({entry.name: program for entry, program in programs.items()})
            path.write_text(html)
    if options.save_layouts:
        with staged(targets["--save_layouts"]) as path:
            default = [*meshes, *next(iter(programs.values())).meshes][0]
            path.write_text(auto.saved_layouts(model.entries, default))
    notes += [f"Wrote {path}" for path in targets.values()]
    if options.output and isinstance(model, SavedModel):
        notes.append(serving.instructions(targets["--output"]))
    if not options.quiet:
        print(*notes, sep="\n")


def _paths(options: Any) -> tuple[Location, dict[str, Location]]:
    """The input, and the paths to write by their flags."""
    only_plans = (options.report or options.save_layouts) and not options.verify
    if not options.input or not (options.output or only_plans):
        raise ValueError(f"--{'output' if options.input else 'input'} is missing. See --help.")
    whole = [name for name in ("report", "save_layouts", *parallel.FLAGS) if options[name].value]
    whole += ["layout=auto"] if AUTO in options.layout else []
    if options.passes and whole:
        raise ValueError(f"--{whole[0]} needs a whole conversion. Leave out --passes.")
    source = Location.of(options.input)
    if not source.exists():
        raise ValueError(f"--input={source} does not exist.")
    names = ("output", "report", "dump_dir", "save_layouts")
    given = {f"--{name}": options[name].value for name in names}
    targets = {flag: Location.of(text) for flag, text in given.items() if text}
    read = dict.fromkeys(map(Location.of, options.flag_files), "a flag file")
    read |= dict.fromkeys(map(Location.of, options.verify_inputs), "a file of inputs")
    destination.check(source, read, targets, overwrite=options.overwrite)
    return source, targets


def _read(source: Location, options: Any) -> Model:
    if not source.is_dir():
        if source.name == "saved_model.pb":
            raise ValueError(f"For a SavedModel, give its directory: --input={source.parent}.")
        if options.signatures:
            raise ValueError(f"{source} is not a SavedModel, so it has no --signatures.")
        return GraphFile(source, options.outputs)
    model = SavedModel(source, options.signatures)
    if options.outputs:
        raise ValueError("--outputs is for a GraphDef. Of a SavedModel, choose --signatures.")
    if {"expand", "lower_collectives"} & set(options.passes):
        raise ValueError(
            "A signature must keep its whole tensors. To shard it, leave out --passes."
        )
    return model


def _provide_devices(meshes: Sequence[Mesh]) -> None:
    needed = serving.count_cpus(device for mesh in meshes for device in mesh.devices)
    with contextlib.suppress(MeshError):  # TensorFlow has started, perhaps with enough of them.
        configure_cpu_devices(needed if meshes else _SPARE_CPUS)
    for mesh in meshes:
        try:
            mesh.check_runnable()
        except MeshError:
            raise MeshError(
                f"--verify runs the model, but this machine lacks the devices of {mesh}. Leave "
                "out --verify, or verify the same layouts on a mesh of CPUs."
            ) from None


def _rewriter(passes: Sequence[str], config: Config) -> Rewrite:
    return lambda graph, outputs: grappler_like.rewrite(
        graph, passes, outputs=outputs, config=config
    )


def _dumper(directory: Location) -> Callable[[str, Graph], None]:
    numbers = itertools.count(1)

    def dump(name: str, graph: Graph) -> None:
        text = text_format.MessageToString(export_graph(graph))
        file = directory / f"{next(numbers):03}_{name}.pbtxt"
        directory.mkdir()
        if not file.is_dir():
            file.remove()  # Writing through a link would change another file.
        file.write_text(text)

    return dump


def _explain(error: Exception) -> str:
    if isinstance(error, ValueError | OSError):
        return str(error)
    return (
        f"The model cannot be converted ({type(error).__name__}: {gist(error)}). If TensorFlow "
        "runs it, this is a bug, and --debug shows where."
    )


def _tell(message: str) -> None:
    print(f"tf-dtensor-rewrite: {message}", file=sys.stderr)
