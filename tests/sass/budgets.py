"""Which counts are taken of each case's launches, and what each should be."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import counts
from counts import Launch, Trace

# Follows a launch's thread: (launch, block, thread).
Follow = Callable[[Launch, int, int], Trace]

PRODUCTS = ("forward", "backward_input", "backward_update")
# For each of those: the other instructions to an HMMA, and the epilogue's to an element.
MAINLOOP_BUDGETS = {
    "bf16, 128x128": (2.0, 2.0, 2.5),
    "bf16, 64x64": (3.0, 3.0, 3.5),
    "f32, 64x64": (4.0, None, None),
}
EPILOGUE_BUDGETS = (35, 12, 90)
PASS_BUDGETS = {
    "prepare_free": 35,
    "kl_parts_free_log_uniform": 50,
    "kl_backward_free_log_uniform": 70,
    "update_posterior": 110,
}
# The weights that `inputs.rs` gives each pass.
WEIGHTS = 4096 * 4096
# The outputs of its depthwise convolution, and the values that it transposes.
DEPTHWISE_OUTPUTS = 2048 * 256
TRANSPOSED = 8 * 64 * 1024


@dataclass(frozen=True)
class Count:
    kernel: str
    what: str
    value: float
    budget: float | None = None
    more_is_better: bool = False

    def is_worse_than(self, bound: float) -> bool:
        return self.value < bound if self.more_is_better else self.value > bound


def of_case(case: str, launches: list[Launch], follow: Follow) -> Iterator[Count]:
    if case == "weights":
        for launch in launches:
            if launch.name in PASS_BUDGETS:
                yield from of_pass(launch, follow)
    elif case.startswith("conv"):
        for launch in filter(is_product, launches):
            yield from of_convolution(case, launch, follow)
    elif case == "depthwise":
        for launch in filter(is_product, launches):
            work = all_instructions(launch, follow(launch, 0, 33))
            yield Count(launch.name, "per output", work / DEPTHWISE_OUTPUTS)
    elif case == "transpose":
        work = all_instructions(launches[0], follow(launches[0], 0, 0))
        yield Count(launches[0].name, "per element", work / TRANSPOSED)
    elif case.startswith("sparse"):
        yield from of_pruned(launches[-1], follow)
    else:
        yield from of_linear(case, launches, follow)


def is_product(launch: Launch) -> bool:
    return launch.name.startswith(("forward", "backward"))


def all_instructions(launch: Launch, trace: Trace) -> int:
    """If every thread does as much as this one."""
    return len(trace) * launch.blocks * launch.threads


def of_linear(case: str, launches: list[Launch], follow: Follow) -> Iterator[Count]:
    for index, product in enumerate(PRODUCTS):
        named = [launch for launch in launches if launch.name.rpartition("_")[0] == product]
        if case == "Hopper":
            # The last layer is too narrow for a whole tile, and goes backward first.
            yield from of_hopper(named[0 if product == "forward" else -1], index, follow)
        else:
            yield from of_portable(case, named[0 if product == "forward" else -1], index, follow)


def of_portable(case: str, launch: Launch, index: int, follow: Follow) -> Iterator[Count]:
    """A whole tile outside the first column, which also sums the bias's gradient."""
    trace = follow(launch, launch.blocks - 1, 0)
    epilogue = counts.epilogue(trace)
    elements = launch.threads // 4
    mainloop_budget = MAINLOOP_BUDGETS.get(case, (None,) * 3)[index]
    in_table = case in ("bf16, 128x128", "bf16, 64x64")
    rows = [
        ("longest run with no HMMA", counts.longest_run_without_mma(trace), 40),
        ("epilogue per element", len(epilogue) / elements, EPILOGUE_BUDGETS[index]),
        ("round trips", counts.round_trips(epilogue), 2),
        ("KiB of code run", counts.code_kibibytes(trace), 32),
    ]
    yield Count(launch.name, "others per HMMA", counts.others_per_mma(trace), mainloop_budget)
    for what, value, budget in rows:
        yield Count(launch.name, what, value, budget if in_table else None)
    yield Count(launch.name, "bytes per access", counts.narrowest_access(epilogue), 16, True)


def of_convolution(case: str, launch: Launch, follow: Follow) -> Iterator[Count]:
    """The last tile. It is whole, unless the channels are too few for whole vectors."""
    trace = follow(launch, launch.blocks - 1, 0)
    yield Count(launch.name, "others per HMMA", counts.others_per_mma(trace), 4)
    yield Count(launch.name, "plain loads in mainloop", counts.plain_loads_in_mainloop(trace), 0)
    yield Count(launch.name, "KiB of code run", counts.code_kibibytes(trace), 32)
    if case.startswith("conv of"):
        return
    epilogue = counts.epilogue(trace)
    yield Count(launch.name, "epilogue per element", len(epilogue) / (launch.threads // 4))
    yield Count(launch.name, "round trips", counts.round_trips(epilogue), 2)
    yield Count(launch.name, "bytes per access", counts.narrowest_access(epilogue), 16, True)


def of_pruned(launch: Launch, follow: Follow) -> Iterator[Count]:
    """For each kept weight and site: in the loop over the weights, and with all else."""
    trace = follow(launch, 0, 0)
    yield Count(launch.name, "per weight in the loop", counts.per_multiplication(trace), 6)
    yield Count(
        launch.name, "per weight in all", all_instructions(launch, trace) / launch.products, 6
    )


def of_hopper(launch: Launch, index: int, follow: Follow) -> Iterator[Count]:
    """The last of the product's 64 tiles, as a consumer and as a finisher."""
    consumer = follow(launch, 63, 128)
    finisher = follow(launch, 63, 384)
    handing_over = len(consumer) - counts.places_of(consumer, "HGMMA")[-1]
    yield Count(launch.name, "others per HGMMA", counts.others_per_mma(consumer))
    yield Count(launch.name, "hand-over per element", handing_over / 64)
    yield Count(launch.name, "epilogue per element", len(finisher) / 128, EPILOGUE_BUDGETS[index])
    yield Count(launch.name, "round trips", counts.round_trips(finisher), 2)
    yield Count(launch.name, "KiB of code run", counts.code_kibibytes(consumer + finisher), 32)
    yield Count(launch.name, "bytes per access", counts.narrowest_access(finisher), 16, True)


def of_pass(launch: Launch, follow: Follow) -> Iterator[Count]:
    """A thread that writes none of the block's sums."""
    trace = follow(launch, 0, 33)
    per_weight = all_instructions(launch, trace) / WEIGHTS
    yield Count(launch.name, "per weight", per_weight, PASS_BUDGETS[launch.name])
    yield Count(launch.name, "KiB of code run", counts.code_kibibytes(trace), 32)
    yield Count(launch.name, "bytes per access", counts.narrowest_access(trace), 16, True)
