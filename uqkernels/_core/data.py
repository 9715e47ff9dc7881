"""A user's loader as batches of arguments and targets, shared out among the ranks of a distributed job."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, IterableDataset
from tqdm.auto import tqdm

from uqkernels._core.arguments import contents, map_tensors, takes_whole, with_contents
from uqkernels._core.precision import has_float64
from uqkernels.hf.labels import TARGET_KEYS, NextTokens, inputs_and_targets, keywords_of, without_targets
from uqkernels.moments import Moments

_T = TypeVar("_T")

_LOADER_SETTINGS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers"),
)

# The most batches that are held back until one shows whether the labels are shifted already.
_MOST_WAITING = 16
# A sparse tensor of up to so many elements is hashed as its dense form is, so both give the same fit.
_MOST_DENSIFIED = 1 << 24
_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)

# True: every rank has the same loader, or one with a DistributedSampler. "sharded": each has its own part.
Distributed = bool | Literal["sharded"]


class Batch(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]
    targets: Any

    def copied(self, device: torch.device | None) -> "Batch":
        """A copy on `device`, which neither the loader nor the model can overwrite. Ties are kept."""

        def copy(x: Any) -> Any:
            if isinstance(x, Moments):
                return Moments(*map(copy, x))
            if not isinstance(x, Tensor):
                return x
            if id(x) not in copies:
                is_narrowed = device and x.dtype == torch.float64 and not has_float64(device)
                narrowed = x.float() if is_narrowed else x
                copies[id(x)] = narrowed.to(device, copy=not isinstance(x, nn.Parameter))
            return copies[id(x)]

        copies: dict[int, Any] = {}
        for x in contents(tuple(self)):
            if isinstance(x, (Tensor, Moments)):
                copies[id(x)] = copy(x)
        return Batch(*with_contents(tuple(self), copies))

    def keys(self, examples: int, seed: int) -> list[int]:
        """A hash of each example's own values, which does not depend on its batch, its turn or its rank."""
        keys = [seed % 2**32] * examples
        for x in _values(self):
            flat = _bytes(x.float() if x.is_floating_point() else x)
            if x.shape[:1] == (examples,):
                rows: Any = flat.reshape(examples, -1)
            else:  # Such a tensor cannot tell the examples apart, so their places do.
                whole = zlib.crc32(flat)
                rows = [b"%d %d" % (whole, place) for place in range(examples)]
            keys = list(map(zlib.crc32, rows, keys))
        return keys


class Data:
    """This rank's share of a loader, on the model's device.

    Args:
        loader: yields `(inputs, targets)` pairs, mappings with a `labels` key, objects with `y` or `labels`,
            or bare inputs. A sequence or a mapping of inputs is spread over the model's arguments, unless
            the model can only take it whole. A mapping's labels mean what the model's own loss takes them
            to mean.
        labelled: whether targets are needed. They are then tensors, and otherwise None. A fit also needs
            every example, so a DataLoader's `drop_last` is then set aside.
        repeats: whether it will be read more than once, for which an iterator's batches must be kept.
        distributed: how to share it out if a process group exists. With False, this process works alone.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        model: nn.Module,
        *,
        labelled: bool = True,
        repeats: bool = False,
        distributed: Distributed = True,
    ) -> None:
        if distributed not in (True, False, "sharded"):
            raise ValueError(f'distributed must be True, False or "sharded", got {distributed!r}')
        is_dataset = isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)
        if labelled and (is_dataset or isinstance(loader, (Tensor, Mapping))):
            raise TypeError(
                f"loader must yield batches, got a {type(loader).__name__}. Wrap a dataset in a DataLoader, "
                "or a single batch in a list."
            )
        in_group = distributed and dist.is_available() and dist.is_initialized()
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if in_group else (0, 1)
        self.device = _device_of(model)
        self._model = model
        self._next_tokens = NextTokens(model)
        self._labelled = labelled
        self._passes = itertools.count()
        # Whether every rank reads all batches, and keeps its share of them.
        self._deals = self.ranks > 1 and distributed != "sharded"
        if self._deals and isinstance(loader, DataLoader) and isinstance(loader.sampler, DistributedSampler):
            loader = _without_padding(loader, loader.sampler)
            self._deals = False
        elif labelled and type(loader) is DataLoader:
            loader = _with_last_batch(loader)
        if repeats and isinstance(loader, Iterator):
            loader = [batch.copied(None) for batch in self._read(loader)]
        self._loader = loader
        self._has_yielded = False

    def batches(self, description: str | None = None) -> Iterator[Batch]:
        """One pass, with a progress bar if it has a `description`. All ranks must read it to the end.

        Batches are dealt in turn, so this rank's i-th is number `rank + ranks * i` of the loader.
        """
        source = self._loader
        if description is not None and self.rank == 0:
            source = tqdm(source, desc=description, disable=None, leave=False)
        count = checksum = 0
        source = _seeded(source, next(self._passes)) if self._deals else source
        for count, batch in enumerate(self._read(source), 1):
            if self._deals:
                checksum = _checksum(batch, checksum)
                if (count - 1) % self.ranks != self.rank:
                    continue
            yield batch.copied(self.device)
        counts, checksums = zip(*self.gathered((count, checksum)), strict=True)
        if not any(counts) and self._has_yielded:
            raise ValueError("loader is read more than once, but was used up by one pass. Pass list(loader).")
        if not any(counts):
            raise ValueError("loader yielded no batches")
        self._has_yielded = True
        if len(set(checksums)) > 1:
            raise ValueError(
                "the ranks' loaders yield different batches. Give all the same loader or a "
                'DistributedSampler, or pass distributed="sharded" if each holds its own part of the data.'
            )

    def total(self, x: Tensor) -> Tensor:
        """The sum of `x` over the ranks. `x` may be overwritten."""
        if self.ranks == 1:
            return x
        summed = x.to(self.device).contiguous()
        dist.all_reduce(summed)
        return summed.to(x.device)

    def gathered(self, x: _T) -> list[_T]:
        """Every rank's `x`, in their order."""
        everyone = [x] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(everyone, x)
        return everyone

    def _read(self, items: Iterable[Any]) -> Iterator[Batch]:
        """The batches of `items`, with a language model's labels shifted as its loss would shift them."""
        tokens = self._next_tokens
        waiting: list[Batch] = []

        def released() -> Iterator[Batch]:
            if waiting and tokens.are_shifted is None:
                tokens.are_shifted = False
            while waiting:
                batch = waiting.pop(0)
                yield batch._replace(targets=tokens.targets(batch.targets))

        for item in items:
            batch = self._parsed(item)
            if not tokens.concern(item, batch.kwargs, batch.targets):
                yield from released()
                yield batch
                continue
            tokens.observe(batch.kwargs, batch.targets)
            waiting.append(batch.copied(None))
            if tokens.are_shifted is not None or len(waiting) == _MOST_WAITING:
                yield from released()
        yield from released()

    def _parsed(self, item: Any) -> Batch:
        if isinstance(item, Batch):
            return item
        inputs, targets = item, None
        if _is_sequence(item):
            if len(item) not in (1, 2):
                raise ValueError(f"loader must yield (inputs, targets) pairs, got {len(item)} items")
            inputs, targets = (*item, None)[:2]
        if isinstance(inputs, Mapping):
            named, targets = inputs_and_targets(self._model, _with_signed_labels(inputs), targets)
            args, kwargs = ((inputs,), {}) if takes_whole(self._model, (), named) else ((), named)
        else:
            args, kwargs = _positional(self._model, inputs), {}
            if targets is None:
                targets = getattr(inputs, "labels", getattr(inputs, "y", None))
        if not self._labelled:
            return Batch(args, kwargs, None)
        if targets is None:
            got = (
                f"a mapping of {', '.join(map(repr, inputs))}"
                if isinstance(inputs, Mapping)
                else "inputs alone"
            )
            raise ValueError(
                f"loader must yield (inputs, targets) pairs, or mappings with a 'labels' key, got {got}"
            )
        if isinstance(targets, Tensor):
            return Batch(args, kwargs, targets)
        try:
            numbers = targets.copy() if isinstance(targets, np.ndarray) else targets  # It may be reversed.
            return Batch(args, kwargs, torch.tensor(numbers, dtype=torch.float64, device="cpu"))
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"targets must be a tensor or numbers, got {type(targets).__name__}") from error


def arguments_of(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """The model's arguments. Those of the call may include targets, or be one batch with named inputs."""
    if len(args) != 1 or kwargs or isinstance(args[0], Tensor):
        return args, kwargs if TARGET_KEYS.isdisjoint(kwargs) else without_targets(model, kwargs)
    inputs, targets = (*args[0], None)[:2] if _is_pair(args[0]) else (args[0], None)
    if not isinstance(inputs, Mapping):
        return args, kwargs
    given, named = inputs_and_targets(model, inputs, targets)[0], keywords_of(model)
    # A model that takes the whole mapping as its one argument has no names for the entries.
    lacks_one = any(x.default is x.empty and x.name not in given for x in named.values())
    if named.keys().isdisjoint(given) or lacks_one or takes_whole(model, (), given):
        return args, kwargs
    return (), _moved(given, model)


def inputs_of_pair(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple | None:
    """The positional arguments, if those of the call could be one `(inputs, targets)` pair."""
    if len(args) != 1 or kwargs or not _is_pair(args[0]):
        return None
    return _moved(_positional(model, args[0][0]), model)


def _positional(model: nn.Module, inputs: Any) -> tuple:
    return tuple(inputs) if _is_sequence(inputs) and not takes_whole(model, inputs, {}) else (inputs,)


def _with_signed_labels(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Labels are shifted and compared with -100, which an unsigned dtype cannot hold."""
    unsigned = [
        name for name in TARGET_KEYS.intersection(batch) if getattr(batch[name], "dtype", None) in _UNSIGNED
    ]
    return dict(batch) | {name: batch[name].long() for name in unsigned}


def _is_pair(x: Any) -> bool:
    return type(x) in (tuple, list) and len(x) in (1, 2) and not any(isinstance(y, Moments) for y in x[1:])


def _moved(tree: Any, model: nn.Module) -> Any:
    device = _device_of(model)
    return map_tensors(lambda x: x.to(device), tree)


def _device_of(model: nn.Module) -> torch.device | None:
    return next((x.device for x in itertools.chain(model.parameters(), model.buffers())), None)


def _is_sequence(x: Any) -> bool:
    return isinstance(x, (tuple, list)) and not isinstance(x, Moments)


def _with_last_batch(loader: DataLoader) -> DataLoader:
    batches = loader.batch_sampler
    if type(batches) is not BatchSampler or not batches.drop_last:
        return loader
    sampler = None if isinstance(loader.dataset, IterableDataset) else batches.sampler
    return _rebuilt(loader, sampler, batches.batch_size)


def _without_padding(loader: DataLoader, sampler: DistributedSampler) -> DataLoader:
    """A DistributedSampler repeats examples to make its shares equal, and a fit would count those twice."""
    own = len(range(sampler.rank, len(loader.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    if sampler.drop_last:
        sampler = DistributedSampler(sampler.dataset, sampler.num_replicas, sampler.rank, shuffle=False)
    return _rebuilt(loader, list(sampler)[:own], loader.batch_size)


def _rebuilt(loader: DataLoader, sampler: Any, batch_size: int | None) -> DataLoader:
    return DataLoader(
        loader.dataset, batch_size, sampler=sampler, **{x: getattr(loader, x) for x in _LOADER_SETTINGS}
    )


def _seeded(source: Iterable[_T], seed: int) -> Iterator[_T]:
    """`source` on a random stream of its own, so that it shuffles alike on every rank."""
    state = torch.Generator().manual_seed(seed).get_state()
    items = itertools.chain.from_iterable([source])  # This puts off `iter(source)`, which may draw too.
    while True:
        with torch.random.fork_rng([]):
            torch.set_rng_state(state)
            following = list(itertools.islice(items, 1))
            state = torch.get_rng_state()
        if not following:
            return
        yield following[0]


def _checksum(batch: Batch, previous: int) -> int:
    for x in _values(batch):
        previous = zlib.crc32(_bytes(x), previous)
    return previous


def _values(batch: Batch) -> Iterator[Tensor]:
    """Dense tensors that hold all the numbers of a batch."""
    for held in contents(tuple(batch)):
        for x in held if isinstance(held, Moments) else [held]:
            if not isinstance(x, Tensor):
                continue
            if x.layout is torch.strided:
                yield x
            elif x.numel() <= _MOST_DENSIFIED:
                yield x.to_dense()
            else:
                entries = x.to_sparse_coo().coalesce()
                yield from (entries.indices(), entries.values())


def _bytes(x: Tensor) -> Any:
    on_host = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x.detach())
    return on_host.flatten().view(torch.uint8).numpy()
