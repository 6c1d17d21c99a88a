"""Every lesson passes, and fails without any one of its fences and barriers."""

import ast
import re
from functools import partial
from xml.etree import ElementTree

import pytest

from yali_numba import lab
from yali_numba.kernels.spec import source_of

from support.launch import run
from support.lessons import LESSONS, ordering_lines, run_here, without_line

pytestmark = pytest.mark.usefixtures("no_compiler")  # test_on_gpus.py compiles them.

BY_NUMBER = {int(lesson.name[0]): lesson for lesson in LESSONS}
REMOVALS = [
    pytest.param(lesson, line, id=f"{lesson.stem}:{line}", marks=[pytest.mark.slow] * (number == 7))
    for number, lesson in BY_NUMBER.items()
    for line in ordering_lines(lesson)
]
each_lesson = pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.stem)


@pytest.fixture
def quickly(monkeypatch):
    """Three schedules, and no GPU. The test of the wheel runs the lessons as they are."""
    monkeypatch.setattr(lab, "check", partial(lab.check, seeds=range(3)))
    monkeypatch.setattr("yali_numba.lab.default_device", lambda local_rank: -1)


@each_lesson
def test_a_lesson_passes_and_draws_its_trace(lesson, quickly, tmp_path, capsys):
    run_here(lesson, tmp_path / "trace.svg")
    assert capsys.readouterr().out.startswith("no race, and on ['cpu', 'cpu'")
    assert "rank 1, block 0" in ElementTree.parse(tmp_path / "trace.svg").getroot().itertext()


def test_the_lessons_have_their_fences_and_barriers():
    assert [len(ordering_lines(lesson)) for lesson in LESSONS] == [4, 6, 8, 6, 0, 0, 7]


@pytest.mark.parametrize(("lesson", "number"), REMOVALS)
def test_without_a_fence_or_barrier_a_lesson_names_the_lines_that_race(lesson, number, tmp_path):
    copy = without_line(lesson, number, tmp_path)
    with pytest.raises(lab.Fault) as caught:
        run_here(copy, tmp_path / "trace.svg")
    assert caught.value.kind == "race"
    report, lines = str(caught.value), copy.read_text().splitlines()
    sides = re.findall(rf"plain \w+ by rank .*\n +\S+/{copy.name}:(\d+) in \w+: (.*)", report)
    assert len(sides) == 2 and all(lines[int(at) - 1].strip() == text for at, text in sides)
    drawn = "\n".join(ElementTree.parse(tmp_path / "trace.svg").getroot().itertext())
    assert "1. plain" in drawn and "2. plain" in drawn


@pytest.mark.parametrize(
    ("number", "before", "after", "error", "told"),
    [
        (1, "threadfence_system()  # Release", "threadfence()  #", lab.Fault, "inbox"),
        (1, "cuda.atomic.add(flag, rank, 0)", "flag[rank]", lab.Fault, "race.*flag"),
        (5, "BUFFERS = 3, 4, 4, 2", "BUFFERS = 3, 4, 4, 1", lab.Fault, "deadlock"),
        (5, "packet >> 32 == tag", "packet >> 32 != 0", AssertionError, None),
        (6, "exch(mailbox, place, EMPTY)", "add(mailbox, place, 0)", AssertionError, None),
        (6, "ANOTHER_NAN if bits == EMPTY else bits", "bits", lab.Fault, "deadlock"),
    ],
)
def test_other_mistakes_fail_a_lesson_too(number, before, after, error, told, tmp_path):
    source = BY_NUMBER[number].read_text()
    assert source.count(before) == 1
    (tmp_path / "mine.py").write_text(source.replace(before, after))
    with pytest.raises(error, match=told):
        run_here(tmp_path / "mine.py")


def test_lesson_1_may_fence_in_every_thread_before_the_barrier(quickly, tmp_path, capsys):
    barrier, _, release = lines = BY_NUMBER[1].read_text().splitlines(keepends=True)[23:26]
    assert "syncthreads" in barrier and "Release" in release
    moved = BY_NUMBER[1].read_text().replace("".join(lines), "".join([release[4:], *lines[:2]]))
    (tmp_path / "mine.py").write_text(moved)
    run_here(tmp_path / "mine.py")
    assert capsys.readouterr().out.startswith("no race")


@pytest.mark.parametrize("kernel", ["flash", "stream"])
def test_lesson_7_has_every_function_and_class_that_a_shipped_kernel_uses(kernel):
    names = set()
    for node in ast.walk(ast.parse(source_of(f"yali_numba.kernels.{kernel}").read_text())):
        if isinstance(node, ast.Call):
            names.add(ast.unparse(node.func).rpartition(".")[2])
    known = {*re.findall(r"\w+", BY_NUMBER[7].read_text()), "max", "min"}
    assert len(names) > 15 and not names - known


@each_lesson
def test_with_numbas_own_scope_a_lesson_races_between_gpus(lesson, monkeypatch):
    monkeypatch.setattr(lab, "check", partial(lab.check, atomic_scope="gpu"))
    with pytest.raises(lab.Fault, match="both are atomic, but the scope of one"):
        run_here(lesson)


def test_the_docs_show_the_report_and_the_picture_of_lesson_1_less_a_fence(tmp_path):
    docs, copy = LESSONS[0].parents[2] / "docs", tmp_path / "lessons" / LESSONS[0].name
    copy.parent.mkdir()
    without_line(LESSONS[0], ordering_lines(LESSONS[0])[1], tmp_path).rename(copy)
    with pytest.raises(lab.Fault) as caught:
        run_here(copy, tmp_path / "trace.svg")
    assert str(caught.value) in (docs / "lessons.md").read_text()
    assert (tmp_path / "trace.svg").read_text() == (docs / "images/trace-lesson.svg").read_text()


@pytest.mark.gpu
@each_lesson
def test_a_lesson_runs_on_the_gpu(lesson):
    done = run(None, 1, lesson, timeout=200)
    assert done.returncode == 0 and "on [0, 0" in done.stdout, done.stdout + done.stderr
