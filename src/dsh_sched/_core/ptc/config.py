"""The limits of a program."""

from typing import Any, Literal

import attrs

from dsh_sandbox.wire import Settings

from ..tools.definition import is_positive
from .preload import checked_preload, modules_of, paths_of


def _positive(config: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if not is_positive(value):
        raise ValueError(f"{field.name} must be a positive, finite number, not {value!r}")


def _count(config: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if type(value) is not int or not 1 <= value < 2**31:
        raise ValueError(f"{field.name} must be a whole number from 1 to {2**31 - 1:,}, not {value!r}")


@attrs.frozen
class SandboxConfig:
    """Waiting for tools costs no CPU budget, and waiting for approval no wall budget.

    ``confinement="process"`` goes without the kernel layer, and so without a security boundary.
    """

    cpu_ms: float = attrs.field(default=60_000, validator=_positive)
    wall_ms: float = attrs.field(default=600_000, validator=_positive)
    memory_mb: int = attrs.field(default=512, validator=_count)
    max_output_bytes: int = attrs.field(default=1_048_576, validator=_count)
    confinement: Literal["kernel", "process"] = attrs.field(default="kernel")
    preload: tuple[str, ...] = attrs.field(default=(), converter=checked_preload, kw_only=True)
    max_code_bytes: int = attrs.field(default=1_048_576, validator=_count, kw_only=True)
    max_frame_bytes: int = attrs.field(default=33_554_432, validator=_count, kw_only=True)
    max_pending_sub_calls: int = attrs.field(default=1_000, validator=_count, kw_only=True)
    max_sub_calls: int = attrs.field(default=100_000, validator=_count, kw_only=True)
    max_programs: int = attrs.field(default=128, validator=_count, kw_only=True)
    max_sessions: int = attrs.field(default=32, validator=_count, kw_only=True)
    seed: int | None = attrs.field(default=None, kw_only=True)

    @seed.validator
    def _check_seed(self, field: object, value: object) -> None:
        if value is not None and type(value) is not int:
            raise ValueError(f"seed must be a whole number, not {value!r}")

    @confinement.validator
    def _check_confinement(self, field: object, value: object) -> None:
        if value not in ("kernel", "process"):
            raise ValueError(f'confinement must be "kernel" or "process", not {value!r}')


@attrs.frozen
class WithoutLanguageLayer(SandboxConfig):
    """For probing the kernel layer, which has to hold by itself."""


def settings_of(config: SandboxConfig) -> Settings:
    return Settings(
        cpu_ms=config.cpu_ms,
        memory_mb=config.memory_mb,
        max_output_bytes=config.max_output_bytes,
        max_frame_bytes=config.max_frame_bytes,
        max_pending_sub_calls=config.max_pending_sub_calls,
        max_sub_calls=config.max_sub_calls,
        confinement=config.confinement,
        preload=modules_of(config.preload),
        preload_paths=paths_of(config.preload),
        language_layer=not isinstance(config, WithoutLanguageLayer),
        seed=config.seed,
    )
