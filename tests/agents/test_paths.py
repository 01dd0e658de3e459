import pytest

from finetune import InputError, ToolCall, Validator


@pytest.fixture
def validate_call(tmp_path):
    workspace = tmp_path / "workspace"
    (workspace / "src").mkdir(parents=True)
    (workspace / "link").symlink_to(tmp_path)
    validator = Validator(allowed_folders=workspace, working_folder=workspace)
    return lambda arguments, name="f": validator.validate({"name": name, "arguments": arguments})


@pytest.mark.parametrize(
    "name", ["attachment", "to", "repo", "path_to_delete", "dirToRemove", "content_from_file", "path_str"]
)
@pytest.mark.parametrize(
    "path",
    ["..", "~", "/", "/srv", "/Q3 report.pdf", "/srv/My Files/a", "../My Notes", "$HOME/a", "link/a", "C:\\a", "/*"],
)
def test_outside_path_is_refused_under_any_name(validate_call, name, path):
    for value in (path, (path,), [{"name": path}]):
        assert "outside the allowed folders" in validate_call({name: value})[0]


@pytest.mark.parametrize(
    "arguments",
    [
        {"old_string": "/api/users", "new_string": "../users"},
        {"file_content": "/etc/hosts", "separator": "/", "xpath": "/html/body", "url": "/api/users"},
        {"note": "/help me", "summary": "See ../a", "size": "~5", "price": "$5", "ratio": "1/2", "more": "..."},
        {"source": "// a\nimport b.c", "attachment": "src/Q3 report.pdf"},
        {"command": ["/usr/bin/ls", "src"]},
    ],
)
def test_text_is_not_taken_for_a_path(validate_call, arguments):
    assert validate_call(arguments) == []


def test_pattern_is_a_path_for_glob_and_text_for_grep(validate_call):
    assert validate_call({"pattern": "/etc/**"}, "Glob")
    assert validate_call({"pattern": "../utils"}, "Grep") == []


@pytest.mark.parametrize(
    "command",
    [
        "/usr/bin/ls",
        "A=/usr/bin env /usr/bin/ls src 2>/dev/null | /usr/bin/wc -l 2>&1",
        "grep '/api/users' src/a.py # not /etc",
        "cd src && cat ../a.txt",
        "echo $PATH",
        "git diff main..HEAD",
        "cat > a.py <<'END'\nprint(1 / 2)\nEND\nls",
    ],
)
def test_command_inside_is_accepted(validate_call, command):
    assert validate_call({"command": command}) == []


@pytest.mark.parametrize(
    "command",
    [
        "rm -rf ~",
        "rm -rf /",
        'rm -rf "$HOME"',
        "ls; cat '/etc/my file'",
        "echo a >../a",
        "sort --output=/etc/a",
        "echo $(cat link/a)",
        "bash -lc 'cat /etc/hosts'",
        "cat <<END\na\nEND\nrm ../a",
        "echo '1 << 2'\nrm ../a",
        ["cat", "/etc/hosts"],
        ["sh", "-c", "cat /etc/hosts"],
    ],
)
def test_command_with_outside_operand_is_refused(validate_call, command):
    assert "outside the allowed folders" in validate_call({"command": command})[0]


@pytest.mark.parametrize(
    "call",
    [
        {"name": "f", "params": {"path": "a"}},
        {"name": "f", "path": "a"},
        {"name": "f", "arguments": {}, "options": {"path": "a"}},
        {"name": "f", "arguments": {"x": 1}, "tool_input": {"path": "a"}},
        {"function": {"name": "f"}, "arguments": {"path": "a"}},
        '<tool_call>{"name": "f", "params": {"path": "a"}}</tool_call>',
    ],
)
def test_arguments_under_an_unknown_key_are_refused(call):
    assert "unknown key" in Validator().validate(call)[0]
    with pytest.raises(InputError, match="unknown key"):
        ToolCall.read(call)


def test_provider_metadata_is_not_taken_for_arguments():
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {}, "caller": {"type": "direct"}}
    assert ToolCall.read(call) == ToolCall("f", {}, "1")
