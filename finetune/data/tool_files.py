"""Reading a file of tool definitions."""

from finetune.data.readers import read_records
from finetune.errors import InputError
from finetune.text.toolcalls import Tool, read_tools


def load_tools(path: str) -> list[Tool]:
    """Read a file that has one tool in each record, or a list of tools under `tools`.

    Raises:
        InputError: With the file and line, if a definition is malformed.
    """
    tools: list[Tool] = []
    for record in read_records(path, ("name",)):
        try:
            if record.error:
                raise InputError(record.error)
            tools += read_tools(record.fields.get("tools", [record.fields])).values()
        except InputError as error:
            raise InputError(f"{record.location}: {error}") from None
    return tools
