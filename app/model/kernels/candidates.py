"""This module lists the routes that a run's device, model and packages allow, for the proofs to choose among."""

import functools
import importlib.util
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from app.compat.attention import caches_cudnn_plans, flash_obstacle
from app.compat.layers import SCAN_PACKAGES
from app.config import Optimizer
from app.config.execution import ONLY_ON_REQUEST, PARTS, PLAIN, ROUTES
from app.config.resolved import ResolvedConfig
from app.messages import UserError
from app.model.kernels.matmul import has_native_bf16, prefers_onednn
from app.model.kernels.stage import files_with_rope, swappable
from app.model.traits import ModelTraits

_PLANNED_FOR = (9, 0)  # the compute capability of a GPU that a run is only planned or traced for


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def takes_route(config: ResolvedConfig, part: str, route: str) -> bool:
    """Tell whether the config allows a fast route, without checking that the route can run or is correct."""
    given = getattr(config.routes, part)
    return given == route or (given is None and config.kernels is not False)


@dataclass(frozen=True)
class Candidates:
    """Candidates need no weights, so the model may be on the meta device. A "meta" `device` is taken for a GPU."""

    model: PreTrainedModel
    config: ResolvedConfig
    device: torch.device
    planned_attention: bool
    chunked_head: bool

    @functools.cached_property
    def routes(self) -> dict[str, list[str]]:
        """Return the routes to try for each part that the run has, the fastest first.

        A route that the user set is its part's only candidate, and is refused if it cannot run.
        """
        found, parts = {}, self._parts()
        for part in PARTS:
            if (given := getattr(self.config.routes, part)) is not None:
                if obstacle := self.obstacle(part, given) if part in parts else "this run has no use for it":
                    raise UserError(f"routes.{part}={given} cannot be used, since {obstacle}. Add routes.{part}=null.")
                found[part] = [given]
            elif part in parts:
                allowed = [getattr(PLAIN, part)] if self.config.kernels is False else ROUTES[part]
                usable = [r for r in allowed if (part, r) not in ONLY_ON_REQUEST and not self.obstacle(part, r)]
                found[part] = usable[:1] if self.config.kernels else usable
        return found

    @property
    def fastest(self) -> dict[str, str]:
        return {part: routes[0] for part, routes in self.routes.items()}

    @property
    def fast_parts(self) -> list[str]:
        return [part for part, route in self.fastest.items() if route != getattr(PLAIN, part)]

    def is_given(self, part: str) -> bool:
        """Tell whether the user asked for the part's route, so that no other may replace it."""
        return self.config.kernels is True or getattr(self.config.routes, part) is not None

    def slow_notes(self) -> Iterator[str]:
        """Yield a warning for each part that is much slower on this GPU than it could be."""
        if self._on_cpu or self.config.kernels is False:
            return
        if "attention" in self.routes and (obstacle := self.obstacle("attention", "flash2")):
            yield f"No fused kernel takes attention, since {obstacle}. It runs one sample at a time, which is slower."
        if self.planned_attention and "scan" in self.routes and (obstacle := self.obstacle("scan", "fla")):
            fix = "" if is_installed("fla") else " Run `pip install 'spanloom[hybrid]'`."
            yield f"The model's recurrent layers run one sample at a time, which is much slower, since {obstacle}.{fix}"
        if "norm" in self.routes and self.config.model.bf16 and (obstacle := self.obstacle("norm", "liger")):
            yield f"Norms, activations and RoPE are not fused unless they are compiled, since {obstacle}."

    def obstacle(self, part: str, route: str) -> str | None:
        """Return what keeps a route from running, as a clause that follows "since"."""
        if route == getattr(PLAIN, part):
            return None
        if route == "liger":
            return self._without_triton() or _missing("liger_kernel", "liger-kernel")
        if part in ("rope", "experts"):  # their other routes are written in torch, and run anywhere
            return None
        return getattr(self, f"_{part}")(route)

    def _parts(self) -> set[str]:
        traits, parts = ModelTraits(self.model), {part for part, *_ in swappable(self.model)}
        has = {
            "rope": bool(files_with_rope(self.model)),
            "attention": self.planned_attention and not traits.is_only_recurrent,
            "scan": traits.is_recurrent,
            "experts": bool(traits.experts),
            "head": self.chunked_head,
            "optimizer": self.config.optimizer._target_ is None and not self.config.model.frozen,
        }
        return parts | {part for part in has if has[part]}

    def _linear(self, route: str) -> str | None:
        if route == "onednn":
            return None if self._suits_onednn else "it is only for fp32 on an AMD processor with AVX-512"
        if self.config.topology.sharded:
            return "FSDP sums the gradients itself"
        if self.config.model.lora is not None or self.config.model.frozen:
            return "the linear layers are frozen"
        return "a CPU cannot add a bf16 product to an fp32 sum" if self._on_cpu and self.config.model.bf16 else None

    def _adapter(self, route: str) -> str | None:
        uses_onednn = self._suits_onednn and takes_route(self.config, "linear", "onednn")
        return "routes.linear=onednn is faster on this processor" if uses_onednn else None

    def _attention(self, route: str) -> str | None:
        if route.startswith("cpu_"):
            if not self._on_cpu:
                return "it is for a CPU"
            is_native = self.config.model.bf16 and has_native_bf16()
            return "it needs bf16, on a processor that has it" if route == "cpu_blocked" and not is_native else None
        if obstacle := self._without_bf16_gpu():
            return obstacle
        major = self._capability[0]
        if route == "flash3":
            return "it needs a Hopper GPU" if major != 9 else flash_obstacle("FA3")
        if route in ("flash4", "cudnn") and (major not in (9, 10) or torch.version.hip):
            return "it needs a Hopper or a data-centre Blackwell GPU"
        if route == "cudnn" and not caches_cudnn_plans():
            return "it needs torch 2.16 and cuDNN 9.18, before which each call plans anew"
        return flash_obstacle("FA4") if route == "flash4" else None

    def _scan(self, route: str) -> str | None:
        if route == "stock":
            has_any = not self._on_cpu and any(map(is_installed, SCAN_PACKAGES))
            return None if has_any else "transformers has no kernels for it here"
        if not self.planned_attention:
            return "the model mixes its tokens by itself under collator=bshd"
        return self._without_bf16_gpu() or _missing("fla", "flash-linear-attention")

    def _norm(self, route: str) -> str | None:
        return None if self._on_cpu else "it is for a CPU"

    def _head(self, route: str) -> str | None:
        return self._without_triton()

    def _optimizer(self, route: str) -> str | None:
        if (route == "compiled") != (self.config.optimizer.name is Optimizer.adamw8bit):
            return f"optimizer={self.config.optimizer.name} has no such route"
        return self._without_triton() if route == "triton" else None

    def _without_triton(self) -> str | None:
        if self._on_cpu and os.environ.get("TRITON_INTERPRET") != "1":
            return "it needs a GPU"
        if self._capability < (8, 0):
            return "Triton needs an Ampere GPU or a later one"
        return _missing("triton", "Triton")

    def _without_bf16_gpu(self) -> str | None:
        if self._on_cpu:
            return "it needs a GPU"
        if self._capability < (8, 0):
            return "this GPU is older than Ampere, and has no bf16"
        return None if self.config.model.bf16 else "the run is in fp32"

    @property
    def _on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def _suits_onednn(self) -> bool:
        return self._on_cpu and not self.config.model.bf16 and prefers_onednn()

    @property
    def _capability(self) -> tuple[int, int]:
        is_here = self.device.type == "cuda" and torch.cuda.is_available()
        return torch.cuda.get_device_capability(self.device) if is_here else _PLANNED_FOR


def _missing(module: str, package: str) -> str | None:
    return None if is_installed(module) else f"{package} is not installed"
