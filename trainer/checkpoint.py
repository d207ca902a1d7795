"""Saves and loads the learners with torch.distributed.checkpoint. Every rank makes the same calls."""

import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from threading import Thread
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from sharding.errors import UserError
from sharding.hardware import synchronize
from sharding.world import Team, World
from trainer.config import Config
from trainer.learner.network import Learner
from trainer.outputs import saves
from trainer.outputs.checksums import FileChecksum, compute_checksums
from trainer.outputs.disk import explained
from trainer.outputs.saves import Part, Record

Tensors = dict[str, Tensor]

_INDEX_PARTS = {
    "torch": "Size",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorProperties "
    "TensorStorageMetadata ChunkStorageMetadata _MEM_FORMAT_ENCODING",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",  # Written under Python 3.13.
}


class Checkpoints:
    """Training waits only for a copy in host memory. A thread writes that, one save at a time."""

    def __init__(
        self,
        config: Config,
        learners: dict[str, Learner],
        world: World,
        folder: Path,
        report: Callable[[str], None],
    ) -> None:
        self.saved = 0  # The step of the newest checkpoint. Ranks agree on it after `wait`.
        self._config, self._learners, self._world = config, learners, world
        self._folder, self._report = folder, report
        # The thread's collectives would interleave with training's in any group that they shared.
        group = dist.new_group(backend="gloo", timeout=timedelta(hours=6))
        self._team = Team(world.rank, world.members, group)
        self._thread: Thread | None = None
        self._asked_at = time.monotonic()
        self._metrics: dict[str, float] = {}

    def is_overdue(self) -> bool:
        minutes = (time.monotonic() - self._asked_at) / 60
        return self._world.gather(minutes >= self._config.trainer.save_minutes)[0]

    def describe(self) -> dict[str, Part]:
        """The learners' schedules as they stand, which an abandoned step could still move."""
        parts = {}
        for role, node in saves.learners(self._config).items():
            optimizer, contents = self._learners[role].optimizer, node.checkpoint.save_contents
            names = self._schedule(role) if "extra" in contents else []
            schedule = {name: getattr(optimizer, name) for name in names}
            parts[role] = Part(contents=contents, optimizer=node.optim.optimizer, schedule=schedule)
        return parts

    def save(self, record: Record, export: Callable[[Path, bool], None]) -> None:
        """A failure is reported, not raised. `export` writes any adapter, and if told to the whole policy."""
        self.wait()
        if self.saved >= record.step:
            return
        self._world.progress("save")
        self._asked_at = time.monotonic()
        with self._tolerating(record.step):
            export(
                saves.staging(self._folder, record.step) / "actor",
                "hf_model" in record.learners["actor"].contents,
            )
            copies = {role: self._copy(role, part) for role, part in record.learners.items()}
            self._thread = Thread(target=self._write, args=(record, copies), name="checkpoint", daemon=True)
            self._thread.start()

    def wait(self) -> None:
        if self._thread and self._thread.is_alive():
            self._world.progress("save")
            self._thread.join()

    def drain(self) -> dict[str, float]:
        return {name: self._metrics.pop(name) for name in list(self._metrics)}

    def load(self, path: Path, record: Record) -> None:
        for role, part in record.learners.items():
            learner = self._learners[role]
            with learner.resident(optimizer=True):
                with explained(f"Cannot load {path / role}", "Name another as trainer.resume_from_path."):
                    self._load(path / role, role, part)
                synchronize(self._world.device)
            for name in part.schedule.keys() & self._schedule(role) if "extra" in part.contents else ():
                setattr(learner.optimizer, name, part.schedule[name])
        self.saved = record.step if path.parent == self._folder.resolve() else 0

    def _schedule(self, role: str) -> list[str]:
        scales_loss = self._learners[role].placement.dtype == torch.float16
        return ["steps", "updates", *["loss_scale"] * scales_loss]

    def _copy(self, role: str, part: Part) -> Tensors:
        learner, parameters = self._learners[role], self._learners[role].parameters
        with learner.resident(optimizer="optimizer" in part.contents):
            state: dict[str, Any] = {f"model.{name}": weight for name, weight in parameters.items()}
            for name, weight in parameters.items() if "optimizer" in part.contents else ():
                entries = learner.optimizer.inner.state.get(weight, {})
                state |= {f"optimizer.{name}.{field}": value for field, value in entries.items()}
            part.scalars = {key: state.pop(key) for key in list(state) if not torch.is_tensor(state[key])}
            # Not pinned: torch would keep that memory for the rest of the job.
            return {key: x.detach().to("cpu", copy=True) for key, x in state.items()}

    def _write(self, record: Record, copies: dict[str, Tensors]) -> None:
        def publish() -> None:
            with explained("It could not be published"):
                path = saves.publish(self._folder, record.model_copy(update={"files": files}))
                saves.prune(self._folder, self._config)
            self._report(f"The checkpoint of step {record.step} is in {path}")

        start, staged = time.perf_counter(), saves.staging(self._folder, record.step)
        with self._tolerating(record.step):
            for role in list(copies):
                writer = _Writer(staged / role, per_thread_copy_ahead=0)
                planner = _SavePlanner(self._world)  # It writes a shard that several ranks hold only once.
                with explained(f"Cannot write to {self._folder}"), _first_cause():
                    dcp.save(
                        copies.pop(role),
                        storage_writer=writer,
                        planner=planner,
                        process_group=self._team.group,
                    )
            files = self._compute_checksums(staged)
            self._team.on_first(publish)
            self.saved = record.step
            self._metrics["timing_s/write_checkpoint"] = time.perf_counter() - start

    def _compute_checksums(self, staged: Path) -> dict[str, FileChecksum]:
        """Each rank reads the files that it has just written, which its node still has in the page cache."""
        paths = list(staged.glob(f"*/__{self._team.rank}_*.distcp"))
        if self._team.is_first:
            paths += staged.glob("*/.metadata")
        local: dict[str, FileChecksum] | UserError
        try:
            with explained(f"Cannot read {staged} on rank {self._team.rank}"):
                local = compute_checksums(staged, paths)
        except UserError as error:
            local = error
        checksums = {}
        for part in self._team.gather(local):
            if isinstance(part, UserError):
                raise part
            checksums.update(part)
        return checksums

    def _load(self, path: Path, role: str, part: Part) -> None:
        parameters, inner = self._learners[role].parameters, self._learners[role].optimizer.inner
        reader = _Reader(path)
        stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
        targets = {f"model.{name}": weight.detach() for name, weight in parameters.items()}
        if odd := targets.keys() ^ {key for key in stored if key.startswith("model.")}:
            raise UserError(f"it is of another model, as only one of the two has {min(odd)}")

        # Built from what was saved, because an optimizer has no state before its first update.
        states: dict[Tensor, dict[str, Any]] = {}
        for key in (*stored, *part.scalars) if "optimizer" in part.contents else ():
            if key.startswith("optimizer."):
                name, _, field = key.removeprefix("optimizer.").rpartition(".")
                weight, entry = parameters[name], stored.get(key)
                if entry and entry.size == weight.shape:
                    targets[key] = torch.zeros_like(weight.detach(), dtype=entry.properties.dtype)
                elif entry:
                    targets[key] = torch.zeros(entry.size, dtype=entry.properties.dtype)
                states.setdefault(weight, {})[field] = targets[key] if entry else part.scalars[key]
        with _first_cause():
            planner = _LoadPlanner(self._world)
            dcp.load(targets, storage_reader=reader, planner=planner, process_group=self._team.group)
        order = [weight for group in inner.param_groups for weight in group["params"]]
        numbered = {number: states[weight] for number, weight in enumerate(order) if weight in states}
        if numbered:
            inner.load_state_dict(inner.state_dict() | {"state": numbered})

    @contextmanager
    def _tolerating(self, step: int) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            if self._world.is_first:
                saves.clear_debris(self._folder)
            self._report(f"Step {step} could not be saved. {error} Earlier checkpoints are unharmed.")


def read_index(directory: Path) -> dcp.Metadata:
    return _Reader(directory).read_metadata()


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:  # torch.save hides a full disk behind a complaint of its zip writer.
            raise error.__context__ or error from None


class _Reader(dcp.FileSystemReader):
    """torch's index is a pickle, through which a checkpoint could run any code."""

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            return _IndexUnpickler(file).load()


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):  # Before 3.11.5, Python wrote an enum's member so.
            return lambda kind, member: kind[member]
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _INDEX_PARTS.get(module, "").split():
            raise pickle.UnpicklingError(f"its index calls for {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, world: World) -> None:
        super().__init__()
        self._world = world

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        self._world.progress()
        return super().resolve_data(write_item)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, world: World) -> None:
        super().__init__()
        self._world = world

    def commit_tensor(self, read_item: dcp.ReadItem, tensor: Tensor) -> None:
        self._world.progress()


@contextmanager
def _first_cause() -> Iterator[None]:
    """torch gives every rank the failures of all, as something that is not even an Exception."""
    try:
        yield
    except dcp.CheckpointException as failures:
        rank, (error, _) = min(failures.failures.items())
        raise RuntimeError(f"on rank {rank}, {error}") from None
