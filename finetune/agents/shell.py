"""Finds the literal operands of a POSIX shell command. It does not evaluate the command."""

import re
from collections.abc import Iterator

_TOKEN = re.compile(r"""[;&|()`\n]|[<>]+&?|#.*|(?:"(?:\\.|[^"\\])*+"|'[^']*'|\\[\s\S]|[^\s;&|()`<>])++""")
_QUOTED = re.compile(r""""((?:\\.|[^"\\])*+)"|'([^']*)'|\\(\W)""")
# An unterminated here-document matches to the end too, so that the search does not restart at each `<<`.
_HEREDOC = re.compile(
    r"""(?<!<)<<-?[ ]?['"]?(\w++)['"]?(?P<rest>.*+)(?:\n.*+)*?(?:(?P<terminator>\n\t*+\1$)|\Z)""", re.MULTILINE
)
_ASSIGNMENT = re.compile(r"[\w-]+=")
_COMMAND_PREFIXES = {"sudo", "env", "exec", "time", "nohup", "xargs", "if", "then", "else", "while", "do", "!", "{"}
_SHELL_PROGRAM = re.compile(r"(.*/)?(ba|z|da|k)?sh")
_MAX_SHELL_DEPTH = 4


def find_operands(command: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yield `(program, operand)` for each argument and redirection target in `command`, with quotes removed.

    Program names, leading assignments, comments and here-document bodies are not operands.
    """
    program = ""
    previous_token = ""
    command = _HEREDOC.sub(lambda match: match["rest"] if match["terminator"] else match[0], command)
    for token in _TOKEN.findall(command):
        word = _QUOTED.sub(lambda match: "".join(match.groups("")), token)
        if token in ";&|()`\n":
            program = ""
        elif token.startswith(("<", ">", "#")):
            pass
        elif not program and not previous_token.startswith(("<", ">")):
            program = "" if word in _COMMAND_PREFIXES or _ASSIGNMENT.match(word) else word
        elif _SHELL_PROGRAM.fullmatch(program) and re.fullmatch(r"-\w*c", previous_token) and depth < _MAX_SHELL_DEPTH:
            yield from find_operands(word, depth + 1)
        else:
            yield program, word.partition("=")[2] if _ASSIGNMENT.match(word) else word
        previous_token = token
