"""What a model server sees: a Comm per rank, and `tokens x hidden` elements reduced in place."""

import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from yali_numba.measure.testbed import Testbed
from yali_numba.measure.trial import Case, Trial
from yali_numba.protocol.dtypes import as_dtype
from yali_numba.protocol.layout import FLOAT, MAX_RANKS
from yali_numba.util.sizes import format_size

from .results import Figure, number
from .session import Session, case_of, figure_of, graph_replays
from .unfused import time_after_a_kernel, time_unfused

TARGETS = tomllib.loads(Path(__file__).with_name("serving.toml").read_text())
_WORLDS = tuple(range(2, MAX_RANKS + 1))
_RANKS, _SHAPES = (2, 4, 8), 20
_OTHER_HIDDEN = (2880, 7168)
_OTHER_CALLS = [(dtype, "allreduce") for dtype in ("float16", "float32")]
_OTHER_CALLS += [("bfloat16", collective) for collective in ("reduce_scatter", "allgather")]
# Each is held against a bfloat16 all-reduce at as many ranks.
VARIATIONS = tuple((ranks, *call) for ranks in _RANKS for call in _OTHER_CALLS)


def _case(tokens: int, hidden: int = TARGETS["hidden"], dtype: str = "bfloat16") -> Case:
    """Whatever the dtype, it has the bytes that bfloat16 would."""
    return case_of(2 * tokens * hidden, dtype, in_place=True)


def _fused_case(tokens: int, hidden: int = TARGETS["hidden"]) -> Case:
    return _case(tokens, hidden)._replace(collective="allreduce_rmsnorm", hidden=hidden)


def _peers(table: str, ranks: int) -> dict[str, list[float]]:
    return dict(TARGETS[table]["peers"].get(str(ranks), {}))


def _against_peers(
    session: Session, table: str, arrays: str, case: Callable[..., Case], *also: str
) -> None:
    """The peers of the tables in `also` compete too. NCCL is shown, and sets no target."""
    targets, ratios = TARGETS | TARGETS[table], []
    for ranks in _RANKS:
        cases = [case(tokens, targets["hidden"]) for tokens in targets["tokens"]]
        on_nccl = _on_nccl(session, cases, ranks) if arrays == "ordinary" else {}
        for column, tokens in enumerate(targets["tokens"]):
            shown = _peers(table, ranks) | on_nccl
            peers = {name: times[column] for name, times in shown.items()}
            rivals = [t[column] for one in (table, *also) for t in _peers(one, ranks).values()]
            facts = {"ranks": ranks, "tokens": tokens, "peers": peers}
            facts |= {"target": targets["worst"] * min(rivals)} if rivals else {}
            with session.figure(f"{ranks} ranks, {tokens} tokens, {table}", **facts) as figure:
                figure |= session.yali(cases[column], ranks, arrays=arrays)
                ratios += [figure["value"] / min(rivals)] if rivals else []
    with session.figure("over the best peer, geometric mean", target=targets["mean"]) as figure:
        figure |= {"value": statistics.geometric_mean(ratios), "unit": "x"}


def _on_nccl(session: Session, cases: list[Case], ranks: int) -> dict[str, list[float]]:
    """By one Comm for all ranks, which groups NCCL's calls. Our kernel does a norm's part."""
    if not nccl_shares_a_gpu():
        print("NCCL's row is skipped: ranks that share a GPU need NCCL 2.30", file=sys.stderr)
        return {}
    name = "NCCL, then our norm" if cases[0].hidden else "NCCL"
    return {name: [session.yali(case, ranks, "nccl")["value"] for case in cases]}


def nccl_shares_a_gpu() -> bool:
    from yali_numba.nccl.gpu import version

    return version() >= 23000


def ordinary(session: Session) -> None:
    _against_peers(session, "ordinary", "ordinary", _case)


def addressable(session: Session) -> None:
    """A kernel for ordinary tensors serves these too."""
    _against_peers(session, "addressable", "addressable", _case, "ordinary")


def fused(session: Session) -> None:
    _against_peers(session, "fused", "ordinary", _fused_case)


def fused_wide(session: Session) -> None:
    _against_peers(session, "fused_wide", "ordinary", _fused_case)


def drawn_shapes() -> list[tuple[int, int]]:
    """Tokens and widths, spread evenly by ratio. Every fifth width is no multiple of 8."""
    rng, shapes = random.Random(0), []
    for index in range(_SHAPES):
        tokens, eighths = round(512 ** rng.random()), round(64 * 32 ** rng.random())
        shapes.append((tokens, 8 * eighths + (rng.randrange(1, 8) if index % 5 == 4 else 0)))
    return shapes


def widths(session: Session) -> None:
    """The fused call, against itself on about as many bytes at the usual width."""
    for ranks, (tokens, hidden) in itertools.product(_RANKS, drawn_shapes()):
        factor, usual = TARGETS["odd_width" if hidden % 8 else "width"], TARGETS["hidden"]
        facts = {"hidden": hidden, "basis": f"{factor} x hidden {usual}"}
        with session.figure(f"{ranks} ranks, {tokens} x {hidden}", **facts) as figure:
            plainer = _fused_case(max(1, round(tokens * hidden / usual)))
            figure["target"] = factor * session.yali(plainer, ranks, arrays="ordinary")["value"]
            figure |= session.yali(_fused_case(tokens, hidden), ranks, arrays="ordinary")


def in_a_layer(session: Session) -> None:
    """The fused call with a small kernel before it, which keeps calls from overlapping."""
    for ranks, tokens in itertools.product(_RANKS, (1, 16, 128)):
        case = _fused_case(tokens, TARGETS["fused_wide"]["hidden"])
        with session.figure(f"{ranks} ranks, {tokens} x {case.hidden}, with the kernel") as figure:
            alone = session.yali(case, ranks, arrays="ordinary")["value"]
            figure |= time_after_a_kernel(session, case, ranks)
            figure["beside"] = f"back to back, without it ({number(alone)} us)"


def per_token_fp8(session: Session) -> None:
    """The fused call with an fp8 output and a scale for each token, against its plain output."""
    for ranks, tokens in itertools.product(_RANKS, TARGETS["tokens"]):
        # Not in place, where a call's input would be the last one's output.
        case = _fused_case(tokens)._replace(in_place=False)
        name = f"{ranks} ranks, {format_size(case.nbytes)}"
        with session.figure(name, basis=f"{TARGETS['fp8']} x the plain norm") as figure:
            plain = session.yali(case, ranks, arrays="ordinary")["value"]
            figure["target"] = TARGETS["fp8"] * plain
            figure |= _time_with_token_scales(session.testbed(ranks, arrays="ordinary"), case)


def _time_with_token_scales(testbed: Testbed, case: Case) -> Figure:
    """A trial verifies only the plain output, and the tests have the bits of this one."""
    trial, tokens, endpoints = Trial(testbed, case), case.count // case.hidden, testbed.endpoints
    spare = testbed.spare_arenas("token_scales", max(TARGETS["tokens"]) * FLOAT)
    outs, scales = [], []
    for endpoint, (_, out), scale in zip(endpoints, testbed.arenas, spare, strict=True):
        outs.append(endpoint.array(out, case.count, as_dtype("float8_e4m3fn")))
        scales.append(endpoint.array(scale, tokens, as_dtype("float32")))
    arrays = (trial.arrays[name] for name in ("send", "residual", "weight"))
    trial.call = partial(
        testbed.comm.allreduce_rmsnorm,
        *arrays,
        outs,
        token_scales=scales,
        stream=[each.stream for each in endpoints],
    )
    method = graph_replays(trial)
    return figure_of(trial.time(method, before=trial.refresh), method)


def unfused(session: Session) -> None:
    """The fused call, with the time of the calls that it replaces as its target."""
    for ranks, tokens in itertools.product(_RANKS, TARGETS["tokens"]):
        case = _fused_case(tokens)
        name = f"{ranks} ranks, {format_size(case.nbytes)}"
        with session.figure(name, basis="our all-reduce and a compiled norm") as figure:
            figure["target"] = time_unfused(session, case, ranks)["value"]
            figure |= session.yali(case, ranks, arrays="ordinary")


def _worst(factors: dict[str, float]) -> Figure:
    at = max(factors, key=factors.__getitem__)
    return {"value": factors[at], "unit": "x", "at": at, "all": factors}


def _slowest_beside_allreduce(
    session: Session, ranks: int, arrays: str, dtype: str, collective: str
) -> Figure:
    def factor(tokens: int) -> float:
        other = _case(tokens, dtype=dtype)._replace(collective=collective)
        times = [session.yali(case, ranks, arrays=arrays) for case in (other, _case(tokens))]
        return float(times[0]["value"] / times[1]["value"])

    return _worst({f"{tokens} tokens": factor(tokens) for tokens in TARGETS["tokens"]})


def _steepest_step(session: Session, ranks: int, arrays: str) -> Figure:
    """From each size to the next: how much more the time grows than the size does."""
    shapes = itertools.product([1 << n for n in range(12)], (TARGETS["hidden"], *_OTHER_HIDDEN))
    sizes = sorted((tokens * hidden, tokens, hidden) for tokens, hidden in shapes)
    timed = [session.yali(_case(t, h), ranks, arrays=arrays)["value"] for _, t, h in sizes]
    per_element = [time / size for time, (size, _, _) in zip(timed, sizes, strict=True)]
    steps = zip(sizes[1:], itertools.pairwise(per_element), strict=True)
    return _worst({f"{tokens} x {hidden}": b / a for (_, tokens, hidden), (a, b) in steps})


def evenness(session: Session) -> None:
    for arrays, ranks in itertools.product(("ordinary", "addressable"), _WORLDS):
        label = f"{ranks} ranks, {arrays}"
        facts = {"row": label, "column": "Steepest step", "target": TARGETS["step"]}
        with session.figure(f"{label}, steepest step", **facts) as figure:
            figure |= _steepest_step(session, ranks, arrays)
        for dtype, collective in (call for world, *call in VARIATIONS if world == ranks):
            field, value = (
                ("dtype", dtype) if collective == "allreduce" else ("collective", collective)
            )
            facts |= {"column": value, "target": TARGETS[field]}
            with session.figure(f"{label}, {value}", **facts) as figure:
                figure |= _slowest_beside_allreduce(session, ranks, arrays, dtype, collective)


def cold_start(session: Session) -> None:
    command = [sys.executable, "-m", "benchmarks.cold_calls", session.device]
    session.testbed()  # for the description of the machine
    name = f"4 ranks, nvlink table, empty cache, {os.cpu_count()} cores: first call"
    with session.figure(name, unit="s", target=TARGETS["cold_seconds"]) as figure:
        with tempfile.TemporaryDirectory() as empty:
            environment = {**os.environ, "YALI_CACHE_DIR": empty}
            printed = subprocess.check_output(command, env=environment, timeout=300)
        figure["value"], *later = map(float, printed.split())
    if "error" not in session.figures[-1]:
        with session.figure("then the slower of 256 KiB and 128 MiB", unit="s") as figure:
            figure["value"] = max(later)
