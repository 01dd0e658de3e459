"""Replaces passwords, tokens and keys in a log row.

A secret is recognized by the name that it is given under, or by a well-known format. Every pattern runs in linear time.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

REDACTED = "[REDACTED]"
_MIN_REPEATED_LENGTH = 6  # a shorter secret would also match ordinary text
_MAX_REPEATED_COUNT = 200

_SECRET_NAME = (
    r"(?:pass(?:word|wd|phrase|code)s?|secrets?|token|credentials?|authorization|cookies?"
    r"|(?:api|access|secret|private|signing|encryption|license|account|master|client|auth|ssh|app)[ _-]?keys?"
    r"|(?-i:[A-Z]_KEY)|(?<![a-z])(?:pass|pwd|pin|otp|cvv|auth|jwt|sig|signature|session[_-]?id))"
    r"(?:[_-]?(?:value|hash|base|confirmation|\d))?"
)
_SECRET_KEY = re.compile(rf"{_SECRET_NAME}\Z", re.IGNORECASE)
_VALUE = (
    r"""(?:\\"(?P<escaped>[^"\\\n]++)|"(?P<double>(?:[^"\\\n]|\\.)++)|'(?P<single>[^'\n]++)"""
    r"""|(?P<bare>[^\s"'\\&,;{}\[\]][^\s"'\\]*+))"""
)
# In each pattern, the last group that matched is the secret.
_FORMAT_PATTERNS = [
    re.compile(r"""(-----BEGIN [A-Z ]{0,20}PRIVATE KEY[^"']*?(?:-----END [A-Z ]{0,40}-----|(?=\\?["'])|\Z))"""),
    re.compile(
        r"(?<![\w-])((?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|xapp-|hf_|npm_|pypi-|gsk_"
        r"|whsec_|AIza|ya29\.)[\w-]{16,}+|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,}+\.[\w-]++\.[\w-]*+)"
    ),
    re.compile(r"://[^\s/:@\"']*+:([^\s/\"']{1,256})@"),
    re.compile(r"hooks\.slack\.com/services/([\w/]++)"),
]
_CONTEXT_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"""authorization\\?["']?\s?[:=]\s?\\?["']?(?:(?:bearer|basic|token|digest) )?+([^\s"'\\]++)""",
        r"\bbearer ((?=[a-z]{0,20}[\d._-])[\w.~+/=-]{6,}+|[a-z]{16,}+)",
        r"\bcookie: ([^\n\"'\\]++)",
        rf"""{_SECRET_NAME}(?<!authorization)\\?["']?[ \t]{{0,8}}(?:=>|:=|=(?!=)|:)[ \t]{{0,8}}{_VALUE}""",
        rf"(?<!\S)--?[\w-]{{0,30}}?{_SECRET_NAME} (?!-){_VALUE}",
        rf"{_SECRET_NAME} (?:is|was):? (?=\S{{0,40}}[\d_@#$%*\"']|\S++\s*+\Z){_VALUE}",
        rf"{_SECRET_NAME} (?:to )?(?=[^\s\d]{{0,40}}\d)(?=\S{{4}}){_VALUE}",
        r"(?<!\S)(?:-u|--user)[ =]?[\"']?[^\s:]{1,100}:([^\s\"'\\]++)",
        rf"\b(?:mysql\w{{0,8}}|mariadb)\b[^\n]{{0,200}}? (?-i:-p){_VALUE}",
        rf"\b(?:sshpass|login)\b[^\n]{{0,200}}? (?-i:-p) ?{_VALUE}",
    )
]


def redact_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a row of plain JSON in which each secret is `REDACTED`, also where it is repeated."""
    redactor = _Redactor()
    # Tool definitions name a `password` argument without holding one, so only the formats apply to them.
    redacted = {key: redactor.redact_value(value, use_names=key != "tools") for key, value in row.items()}
    secrets = sorted(redactor.secrets, key=len, reverse=True)
    if not secrets:
        return redacted
    pattern = re.compile("|".join(map(re.escape, secrets)))
    return {key: value if key == "tools" else _replace_matches(value, pattern) for key, value in redacted.items()}


class _Redactor:
    def __init__(self) -> None:
        self.secrets: set[str] = set()

    def redact_value(self, value: Any, use_names: bool, is_secret: bool = False) -> Any:
        if isinstance(value, dict):
            # A header or an environment variable may be written as {"name": "API_KEY", "value": "..."}.
            names = {"value": str(value.get("name") or value.get("key") or "value")}
            return {
                key: self.redact_value(item, use_names, is_secret or (use_names and _is_secret(names.get(key) or key)))
                for key, item in value.items()
            }
        if isinstance(value, list):
            # In an argument vector, the secret follows its flag.
            flags = [isinstance(item, str) and item.startswith("-") and _is_secret(item) for item in value]
            return [
                self.redact_value(item, use_names, is_secret or follows_flag)
                for item, follows_flag in zip(value, [False, *flags], strict=False)
            ]
        if is_secret and value not in (None, "") and not isinstance(value, bool):
            self._redact_text(str(value), use_names)  # records the token in "Bearer TOKEN"
            return self._record_secret(str(value))
        return self._redact_text(value, use_names) if isinstance(value, str) else value

    def _redact_text(self, text: str, use_names: bool) -> str:
        if text.startswith(("{", "[")):  # a call's arguments may be JSON text, which must stay valid
            with suppress(ValueError, RecursionError):
                value = json.loads(text)
                redacted = self.redact_value(value, use_names)
                return text if redacted == value else json.dumps(redacted, ensure_ascii=False)
        for pattern in _FORMAT_PATTERNS + (_CONTEXT_PATTERNS if use_names else []):
            text = pattern.sub(self._redact_match, text)
        return text

    def _redact_match(self, match: re.Match[str]) -> str:
        assert match.lastindex
        start, end = match.span(match.lastindex)
        secret = match[match.lastindex]
        if match.lastgroup == "bare":  # the punctuation after an unquoted value belongs to the sentence
            secret = secret.rstrip(".,;)}") or secret
            end = start + len(secret)
        return match.string[match.start() : start] + self._record_secret(secret) + match.string[end : match.end()]

    def _record_secret(self, secret: str) -> str:
        if len(secret) >= _MIN_REPEATED_LENGTH and secret not in REDACTED and len(self.secrets) < _MAX_REPEATED_COUNT:
            self.secrets.add(secret)
        return REDACTED


def _is_secret(name: str) -> bool:
    return bool(_SECRET_KEY.search(name[-100:]))


def _replace_matches(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, dict):
        return {
            key: item if key in ("role", "type") else _replace_matches(item, pattern) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_replace_matches(item, pattern) for item in value]
    return pattern.sub(REDACTED, value) if isinstance(value, str) else value
