"""What the dispatcher asks of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch

from attnd_kernels.pages import Paged
from attnd_kernels.spec.kv_layout import KVLayout
from attnd_kernels.spec.layouts import MAX_HEAD_DIM
from attnd_kernels.spec.problem import Problem

Tensors = Mapping[str, torch.Tensor]


@dataclass(slots=True, eq=False)
class Job:
    """A checked request with its tensors, ready to run on one back end."""

    problem: Problem
    inputs: Tensors
    outputs: dict[str, torch.Tensor]  # as in `problem.outputs`, perhaps strided; filled by `Backend.run`
    backend: str
    variant: Hashable  # the compiled kernel that it needs
    batch_key: Hashable  # jobs with equal keys can share a launch; it implies back end and variant
    paged: Paged | None = field(default=None, kw_only=True)
    # If the back end cannot read those pages: fills the wider ones that it reads instead.
    widen: Callable[[], None] | None = field(default=None, kw_only=True)

    def write_to(self, name: str, target: torch.Tensor) -> bool:
        """Has the kernel write that output straight into `target`, if it can, and says whether it will.

        `target` is contiguous, and shares no memory with an input.
        """
        return False

    def is_repeatable(self) -> bool:
        """Whether the job holds no converted copy of an input, and so may run again after they change."""
        return False


class Backend(ABC):
    """One way to compute attention.

    The back end, the variant and the tiling depend on the request alone, never on its neighbours in a batch.
    That is what makes results batch-invariant.
    """

    name: ClassVar[str]
    compiles = 0  # kernels made ready so far, by the compiler or from its cache on disk
    sparse_masks: ClassVar[frozenset[str]] = frozenset()  # the tensors of `Problem.sparse` that it reads
    max_head_dim: ClassVar[int] = MAX_HEAD_DIM

    def shortfall(self, problem: Problem) -> str | None:
        """As `refusal`, for what the two attributes above rule out. The dispatcher asks both."""
        if problem.sparse and (unread := problem.sparse.tensors - self.sparse_masks):
            return f"does not take {' or '.join(sorted(unread))}"
        if problem.head_dim > self.max_head_dim:
            return f"takes head sizes up to {self.max_head_dim}"
        return None

    def refusal(self, problem: Problem, inputs: Tensors) -> str | None:
        """Why this back end cannot run the request, or None if it can."""
        return None

    def reads(self, layout: KVLayout) -> bool:
        """Whether it takes such pages as they are. If not, the dispatcher first widens them."""
        return not layout.is_quantised

    @abstractmethod
    def prepare(self, problem: Problem, inputs: Tensors, paged: Paged | None = None) -> Job:
        """Makes a job and allocates its outputs.

        `inputs` may have any strides, and have been through `mask_tensors.normalise`. With `paged`,
        they lack k and v, and the pages must stay where they are until the job has run.
        """

    @abstractmethod
    def run(self, jobs: Sequence[Job]) -> None:
        """Computes compiled jobs that share a batch key. On a GPU: one launch, on the current stream."""

    def run_in_slices(self, job: Job, slices: int) -> Iterator[None]:
        """Computes a job in about that many launches of like length, and yields between them."""
        self.run([job])
        yield from ()

    def common_variants(self) -> Sequence[Hashable]:
        """The variants to compile before a server reports ready."""
        return ()

    def is_compiled(self, variant: Hashable) -> bool:
        return True

    def compile(self, variant: Hashable) -> None:  # noqa: B027 (a back end may have nothing to compile)
        """Takes seconds. Safe to call from another thread while `run` goes on."""
