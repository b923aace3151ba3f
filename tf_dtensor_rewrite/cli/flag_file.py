r"""Reads a flag file as people write one, which is often a command line pasted into an editor.

    --mesh = model = 4  # Spaces may surround "=", or take its place.
    --layout='.*up/kernel=,model' --layout=".*down/kernel=model," \
    --output my models/sharded

Unlike in a shell, a value needs no quotes: it runs up to the next flag or comment, and keeps its
spaces and backslashes. So regular expressions and paths can be written as they are.
"""

import re
from collections.abc import Collection, Iterator

from tf_dtensor_rewrite.cli.location import Location

_PATH_FLAGS = ("input", "output", "report", "dump_dir", "save_layouts", "verify_inputs", "flagfile")

_COMMAND = re.compile(r"(\$ )?(tf-dtensor-rewrite|python3? -m tf_dtensor_rewrite)(\s+|$)")
_DASHES = r"(?:--?|\N{EN DASH}|\N{EM DASH})"  # Word processors turn two hyphens into a dash.
_NAME = re.compile(rf"{_DASHES}(?P<name>\w[\w-]*)(?:\s*(?P<equals>=)|(?=\s)|$)")

_QUOTES = r"""['"\u2018\u2019\u201c\u201d]"""
# A closing quote ends a word or a part of one, so the one in 'Bob's model' is not taken for it.
_QUOTED = re.compile(
    r"""(?:'(.*?)'|"(.*?)"|\u2018(.*?)\u2019|\u201c(.*?)\u201d)(?=$|[\s=/,@#\\])"""
)


def read(file: Location, known: Collection[str]) -> list[str]:
    """The file's flags as `--name=value` or `--name`. `known` has the names of all flags."""
    try:
        lines = file.read_bytes().decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"The flag file {file} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise ValueError(f"Cannot read the flag file {file}: {error.strerror or error}.") from None
    # One dash may be part of a value, as in "model -v2", unless a flag's name follows it.
    names = "|".join(map(re.escape, known))
    next_flag = re.compile(rf"{_QUOTES}?(?:--[A-Za-z]|{_DASHES}(?:no)?(?:{names})(?![^\s=]))")
    arguments: list[str] = []
    unfinished = ""
    for number, line in enumerate([*lines, ""], start=1):
        line = line.strip()
        if unfinished and (next_flag.match(line) or line.startswith(("#", "//"))):
            line = f" {line}"
        try:
            pieces = list(_split(unfinished + line, next_flag))
            unfinished = pieces.pop()[:-1] if pieces and pieces[-1].endswith("\\") else ""
            arguments += map(_argument, pieces)
        except ValueError as error:
            raise ValueError(f"In line {number} of the flag file {file}, {error}") from None
    return arguments


def _split(line: str, next_flag: re.Pattern[str]) -> Iterator[str]:
    """The text of each flag on a line, without the comment."""
    if command := _COMMAND.match(line):
        line = line[command.end() :]
    start = position = 0
    while position < len(line):
        so_far, before = line[start:position], line[position - 1] if position else " "
        if before.isspace() and _is_comment(so_far, line[position:]):
            break
        if before.isspace() and so_far.strip() and next_flag.match(line, position):
            yield so_far.strip().removesuffix(" \\")
            start = position
        quoted = _QUOTED.match(line, position) if before.isspace() or before in "=/," else None
        position = quoted.end() if quoted else position + 1
    if last := line[start:position].strip():
        yield last


def _is_comment(flag: str, rest: str) -> bool:
    """Whether the rest of a line, which follows this much of a flag and a space, is a comment."""
    name = _NAME.match(flag)
    is_path = name is not None and name["name"] in _PATH_FLAGS
    value = flag[name.end() :].strip() if name else ""
    if is_path and re.match(r"#\d", rest) and not re.search(rf"{_QUOTES}$", value):
        raise ValueError(
            f"{rest[:40]!r} may be a comment or a part of the path. Put the path in quotes."
        )
    if is_path and not value and re.match(r"//\S", rest):  # As in "--input //server/model".
        return False
    return rest.startswith(("#", "//"))


def _argument(text: str) -> str:
    """One flag as a shell would pass it. Other text is the value of the flag before it."""
    if whole := _QUOTED.fullmatch(text):
        return _inside(whole)
    name = _NAME.match(text)
    if name is None:
        return text
    value = text[name.end() :].strip()
    if not (value or name["equals"]):
        return f"--{name['name']}"
    return f"--{name['name']}={_unquoted(value)}"


def _unquoted(value: str) -> str:
    """Removes the quotes around a value or its parts, as in `'.*kernel'=,model` or `"a b"/c`."""
    if re.match(_QUOTES, value) and not _QUOTED.match(value):
        raise ValueError(f"the quote that opens {value[:40]} is not closed.")
    return re.sub(rf"(?:^|(?<=[=/,])){_QUOTED.pattern}", _inside, value)


def _inside(quoted: re.Match[str]) -> str:
    return next(text for text in quoted.groups() if text is not None)
