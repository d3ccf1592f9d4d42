"""This module settles a run's routes before step 1. A route that fails its proof on any rank is replaced on all."""

import functools
import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from app.compat.distributed import compiler_failure
from app.config.execution import CHECKPOINTING, COMPILE, HEAD, PLAIN, Routes
from app.messages import UserError, first_line, warn
from app.model.check import NeedsOwnAttention
from app.model.proofs.comparison import Disagreement, NoReference
from app.model.support import OWN_ATTENTION
from app.training.engine import Engine
from app.training.failures import is_out_of_memory
from app.training.update_proof import prove_update

# These plain routes are Spanloom's own code. The others are the model's or torch's, and serve as the reference.
_PROVED_WHEN_PLAIN = ("attention", "experts", "head")


class Problem(NamedTuple):
    text: str
    """The text is a clause that says what happened, such as "its output is off by 50%"."""
    is_fault: bool
    """A proof that could not be completed is not a fault, since the route may still be correct."""


@dataclass
class Proving:
    """Every rank makes the same calls. The engine's execution holds what has been settled so far."""

    engine: Engine
    longest: int
    """The run's longest sample has this many tokens."""

    def settle_parts(self) -> None:
        """Give each part of the step the fastest route that passes its proof."""
        engine, options = self.engine, self.engine.loss_model.options
        engine.choose(routes={})
        for part, own in engine.candidates.routes.items():
            if part == "head" and not options.chunked_head:  # the model's own head has been chosen already
                self._take(part, "stock")
            else:
                # Nodes may differ in their GPUs and their installed packages.
                everywhere = engine.mesh.all_gather_object(own)
                common = [route for route in own if all(route in other for other in everywhere)]
                if not common:
                    raise UserError(f"The nodes do not all have routes.{part}={own[0]}. Add train.kernels=null.")
                if lacking := [rank for rank, other in enumerate(everywhere) if own[0] not in other]:
                    self._report(f"Rank {lacking[0]} cannot run routes.{part}={own[0]}, so no rank does.")
                self._settle(part, common)

    def settle_layers(self) -> None:
        """Prove the routes together in a whole layer. On a failure, drop compiling first, then whatever is at fault."""
        engine = self.engine
        name, prove = "A whole layer", engine.prover.prove_layers
        while True:
            execution = engine.execution
            memory_settings = (execution.memory, *execution.cheaper)
            recomputing = [memory for memory in memory_settings if memory.activation_checkpointing]
            memory = recomputing[0] if recomputing else execution.memory
            if not (execution.compile or recomputing or self.fast_parts()):
                return
            problem = self._agreed(name, prove, engine.routes, memory, execution.compile)
            if problem is None:
                return
            if execution.compile:
                self._reject("train.compile=true", problem, "train.compile=false", COMPILE in execution.auto_keys)
                engine.choose(compile=False)
            elif not problem.is_fault:
                return self._report(f"A whole layer was not proved, since {problem.text}. Its routes were, one by one.")
            elif self.fast_parts() and not (recomputing and self._agreed(name, prove, PLAIN, memory, False)):
                self.give_up_fast_routes(f"in a whole layer, {problem.text}")
            else:
                fix = f"{CHECKPOINTING}=false"
                self._reject(f"{CHECKPOINTING}=true", problem, fix, CHECKPOINTING in execution.auto_keys)
                engine.configure(engine.execution.without_checkpointing())

    def give_up_fast_routes(self, problem: str) -> None:
        """Take the plain routes, after the fast ones have failed together though each passed alone."""
        engine, parts = self.engine, self.fast_parts()
        names = " ".join(f"routes.{part}={engine.execution.routes[part]}" for part in parts)
        is_auto = not any(map(engine.candidates.is_given, parts))
        replacement = "the plain routes" if is_auto else "train.kernels=false"
        self._reject(names, Problem(problem, is_fault=True), replacement, is_auto)
        for part in parts:
            self._settle(part, [getattr(PLAIN, part)])

    def fast_parts(self) -> list[str]:
        """Return the parts of the forward and backward pass that are on one of Spanloom's fast routes."""
        routes = self.engine.execution.routes
        return [part for part in routes if part != "optimizer" and routes[part] not in ("stock", getattr(PLAIN, part))]

    def _settle(self, part: str, routes: list[str]) -> None:
        engine, is_auto = self.engine, not self.engine.candidates.is_given(part)
        for route, following in zip(routes, [*routes[1:], None], strict=True):
            is_plain, name = route == getattr(PLAIN, part), f"routes.{part}={route}"
            problem = None
            if not is_plain or part in _PROVED_WHEN_PLAIN:
                problem = self._agreed(name, self._prove, part, replace(engine.routes, **{part: route}))
            if problem is not None and is_plain and not problem.is_fault:
                self._report(f"{name} was not proved, since {problem.text}. There is no plainer route.")
            elif problem is not None and following is not None:
                self._reject(name, problem, f"routes.{part}={following}", is_auto)
                continue
            elif problem is not None and not is_plain:
                key = f"routes.{part}" if getattr(engine.candidates.config.routes, part) else "train.kernels"
                self._reject(name, problem, f"{key}=null", is_auto=False)
            elif problem is not None:
                return self._leave_to_the_model(part, name, problem, is_auto)
            return self._take(part, route)

    def _take(self, part: str, route: str) -> None:
        self.engine.choose(routes={**self.engine.execution.routes, part: route})

    def _leave_to_the_model(self, part: str, name: str, problem: Problem, is_auto: bool) -> None:
        """Fall back to the model's own head or attention, the only choice left once Spanloom's plain route fails."""
        failure = f"{name} failed its start-up proof: {problem.text}."
        if part == "attention":
            raise NeedsOwnAttention(failure) if is_auto else UserError(f"{failure} {OWN_ATTENTION}")
        if part == "experts":
            raise UserError(f"{failure} There is no plainer route.")
        self._reject(name, problem, "model.head=stock", is_auto and HEAD in self.engine.execution.auto_keys)
        self.engine.choose(chunked_head=False)
        self._take("head", "stock")

    def _prove(self, part: str, routes: Routes) -> None:
        engine = self.engine
        if part == "optimizer":
            prove_update(engine.model, engine.candidates.config, routes.optimizer, engine.mesh.device)
        else:
            engine.prover.prove(part, routes, self.longest, engine.setup.has_spans)

    def _agreed(self, name: str, proof: Callable[..., None], *arguments: object) -> Problem | None:
        """Run a proof, which has no collective, and return the first problem that any rank had with it."""
        mesh = self.engine.mesh
        problem = _attempt(name, functools.partial(proof, *arguments), mesh.device)
        if problem is not None:
            gc.collect()  # frees the failed proof's tensors
        problems = {rank: own for rank, own in enumerate(mesh.all_gather_object(problem)) if own is not None}
        if not problems:
            return None
        rank = min(problems, key=lambda rank: not problems[rank].is_fault)
        where = f"on rank {rank}, " if len(problems) < mesh.size else ""
        return problems[rank]._replace(text=where + problems[rank].text)

    def _reject(self, name: str, problem: Problem, replacement: str, is_auto: bool) -> None:
        failure = f"{name} failed its start-up proof: {problem.text}."
        if not is_auto:
            raise UserError(f"{failure} It was asked for, so it is not replaced. Add {replacement}.")
        self._report(f"{failure} Using {replacement}.")

    def _report(self, line: str) -> None:
        engine = self.engine
        engine.choose(problems=(*engine.execution.problems, line))
        if engine.mesh.is_main:
            warn(line)


def _attempt(name: str, proof: Callable[[], None], device: torch.device) -> Problem | None:
    try:
        with torch.enable_grad():
            proof()
    except Disagreement as disagreement:
        return Problem(str(disagreement), is_fault=True)
    except NoReference as error:
        cause = _described(error.__cause__ or error)
        return Problem(f"the plain code cannot run apart from the model ({cause})", is_fault=False)
    except Exception as error:  # a kernel, its compiler or its import may raise anything
        if is_out_of_memory(error):
            return Problem("the proof ran out of memory", is_fault=False)
        _require_usable(device, name, error)
        return Problem(f"it raised {_described(compiler_failure(error) or error)}", is_fault=True)
    return None


def _require_usable(device: torch.device, name: str, error: Exception) -> None:
    """After an error such as an illegal memory access, CUDA refuses all further work in the process."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError:
            raise UserError(
                f"{name} crashed in its start-up proof, and left the GPU unusable by this process: "
                f"{_described(error)}. Set another route, or add train.kernels=false."
            ) from None


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error).rstrip('.')}"
