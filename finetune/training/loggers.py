"""Checking `--report_to` before any model is loaded."""

from importlib.util import find_spec

from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

from finetune.errors import InputError, MissingExtraError, suggest_match

# The package and its modules, of which one is needed. Any other logger's package and module have its name.
_PACKAGES = {
    "azure_ml": ("azureml-sdk", ["azureml"]),
    "flyte": ("flytekit", ["flytekit"]),
    "kubeflow": ("", []),  # configured by the cluster's environment
    "tensorboard": ("tensorboard", ["tensorboard", "tensorboardX"]),
}


def check_loggers(report_to: str | list[str] | None) -> None:
    """Raise `InputError` if a logger is unknown or is not installed."""
    names = [report_to] if isinstance(report_to, str) else report_to or []
    if names in (["all"], ["none"]):
        return
    for name in names:
        if name not in INTEGRATION_TO_CALLBACK:
            known_names = sorted(INTEGRATION_TO_CALLBACK)
            raise InputError(
                f"--report_to must be none, all or any of {', '.join(known_names)}, got {name!r}."
                f"{suggest_match(name, known_names)}"
            )
        package, modules = _PACKAGES.get(name, (name, [name]))
        if modules and not any(map(find_spec, modules)):
            raise MissingExtraError(
                f"--report_to {name} needs a package that is not installed. Run: pip install {package}"
            )
