"""Text from outside, such as a path or a variable, which need not be UTF-8."""

from typing import Any


def escape_surrogates(text: str) -> str:
    """Python keeps a stray byte as a lone surrogate, which UTF-8 cannot encode. This escapes it, as `\\udce9`."""
    return text.encode(errors="backslashreplace").decode()


def escape_object_surrogates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for `json.loads` that applies `escape_surrogates` to keys and strings."""

    def escape_value(value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], str):
            return [escape_value(item) for item in value]
        return escape_surrogates(value) if isinstance(value, str) else value

    return {escape_surrogates(key): escape_value(value) for key, value in pairs}
