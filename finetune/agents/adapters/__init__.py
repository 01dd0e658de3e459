"""Adapters of `Gate` to agent frameworks. Each module requires the extra of the same name."""

DECLINED_MESSAGE = "A person declined this call."
