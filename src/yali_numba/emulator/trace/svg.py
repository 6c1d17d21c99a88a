"""A recording as a picture: a band per block with a stripe per thread, and its rings beneath."""

import re
import textwrap
from typing import Any
from xml.etree import ElementTree

from ...protocol.layout import RING_SLOTS
from .recording import (
    COPY,
    OTHER,
    READ,
    REDUCE,
    SIGNAL,
    WAIT,
    WRITE,
    Point,
    Recording,
    Row,
    SlotUse,
)

# These stay apart for most readers with colour blindness.
COLOURS = {WAIT: "#f0c36d", SIGNAL: "#000000", COPY: "#56b4e9", REDUCE: "#009e73", OTHER: "#c4c8cc"}
COLOURS |= {READ: COLOURS[COPY], WRITE: COLOURS[REDUCE]}
_INK, _FAINT, _BAND, _SLOT, _FAULT = "#24292f", "#57606a", "#f3f4f6", "#cc79a7", "#d1242f"

_WIDTH, _LEFT, _RIGHT, _TOP, _MARGIN = 1200, 150, 24, 84, 16
_STRIPE, _SLOT_HEIGHT, _GAP, _LINE = 7, 9, 26, 16
_REPORT_COLUMNS = 150
# A file's name or a line of source may hold these, and XML has no way to write them.
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def to_svg(recording: Recording) -> str:
    return _Picture(recording).draw()


class _Picture:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
        self._root.set("font-family", "Helvetica, Arial, sans-serif")
        self._tops: dict[Row, float] = {}

    def draw(self) -> str:
        recording = self._recording
        background = self._add("rect", width=_WIDTH, fill="white")
        self._text(_MARGIN, 28, recording.title, font_size=17, font_weight="bold")
        self._legend(56)
        bottom = self._rows()
        for arrow in recording.arrows:
            if arrow.source.row in self._tops:
                ends = *self._place(arrow.source), *self._place(arrow.target)
                self._arrow(*ends, arrow.releases, arrow.label)
        note = "time, in the emulator's steps: it shows order, and says nothing of speed"
        self._text(_LEFT, bottom, note, fill=_FAINT)
        height = self._fault(bottom + _GAP) if recording.fault else bottom + _MARGIN
        background.set("height", f"{height:g}")
        size = {"width": str(_WIDTH), "height": f"{height:g}"}
        self._root.attrib.update(size, viewBox=f"0 0 {_WIDTH} {height:g}")
        ElementTree.indent(self._root, "")
        return _NOT_IN_XML.sub("\ufffd", ElementTree.tostring(self._root, "unicode")) + "\n"

    def _legend(self, y: float) -> None:
        x = float(_MARGIN)
        slots = {"slot in use": _SLOT} if self._recording.slot_uses else {}
        kinds = {kind: COLOURS[kind] for kind in self._recording.kinds}
        for name, colour in {**kinds, **slots, "idle, or at a barrier": _BAND}.items():
            self._add("rect", x=x, y=y - 10, width=14, height=11, fill=colour)
            self._text(x + 19, y, name)
            x += 44 + 6 * len(name)
        for name, releases in ("release ends a wait", True), ("relaxed store ends a wait", False):
            self._arrow(x, y - 4, x + 32, y - 4, releases)
            self._text(x + 38, y, name)
            x += 60 + 6 * len(name)

    def _rows(self) -> float:
        recording, y = self._recording, float(_TOP)
        for row in recording.rows:
            self._tops[row], height = y, recording.threads * _STRIPE
            self._band(y, height)
            self._text(_MARGIN, y + height / 2 + 4, str(row), font_size=13, font_weight="bold")
            y += height
            slot_uses = [use for use in recording.slot_uses if use.row == row]
            for sender in sorted({use.sender for use in slot_uses}):
                y, height = y + 6, RING_SLOTS * _SLOT_HEIGHT
                self._band(y, height)
                self._text(_MARGIN, y + height / 2 + 4, f"ring from rank {sender}", fill=_FAINT)
                for use in slot_uses:
                    if use.sender == sender:
                        self._slot_use(use, y + use.slot * _SLOT_HEIGHT)
                y += height
            y += _GAP
        for span in sorted(recording.spans, key=lambda span: span.kind == SIGNAL):
            if span.row in self._tops:
                x, top = self._x(span.start), self._tops[span.row] + span.thread * _STRIPE
                size = {"width": max(2.5, self._x(span.end) - x), "height": _STRIPE - 1}
                hint = f"thread {span.thread}: {span.label}"
                self._add("rect", hint, x=x, y=top, fill=COLOURS[span.kind], **size)
        return y

    def _band(self, y: float, height: float) -> None:
        self._add("rect", x=_LEFT, y=y, width=_WIDTH - _LEFT - _RIGHT, height=height, fill=_BAND)

    def _slot_use(self, use: SlotUse, top: float) -> None:
        """It rises while the sender writes, and falls while the receiver reads."""
        times = [*use.writes, *(use.reads or [self._recording.end] * 2)]
        heights = (top + _SLOT_HEIGHT - 1, top, top, top + _SLOT_HEIGHT - 1)
        corners = zip(map(self._x, times), heights, strict=True)
        self._add("polygon", f"slot {use.slot}", points=_points(*corners), fill=_SLOT)

    def _arrow(
        self, x1: float, y1: float, x2: float, y2: float, releases: bool, hint: str = ""
    ) -> None:
        style = {} if releases else {"stroke_dasharray": "4 3"}
        self._add("line", hint, x1=x1, y1=y1, x2=x2, y2=y2, stroke=_INK, **style)
        tip, along = complex(x2, y2), complex(x2 - x1, y2 - y1)
        corners = [tip, *(tip - along / abs(along) * complex(8, side) for side in (3, -3))]
        self._add("polygon", points=_points(*((at.real, at.imag) for at in corners)), fill=_INK)

    def _fault(self, y: float) -> float:
        places = [self._place(mark) for mark in self._recording.marks]
        if len(places) > 1:
            self._add("polyline", points=_points(*places), stroke=_FAULT, stroke_width=2)
        for number, (x, middle) in enumerate(places, 1):
            self._add("circle", cx=x, cy=middle, r=9, fill=_FAULT)
            self._text(x, middle + 4, str(number), fill="white", text_anchor="middle")

        fault = self._recording.fault
        assert fault is not None
        parts = [str(fault).splitlines()[0]]
        parts += [f"{number}. {access}" for number, access in enumerate(fault.accesses, 1)]
        parts += [detail for detail in fault.details if isinstance(detail, str)]
        for line in "\n".join(parts).splitlines():
            inner = line.startswith(" ")
            for piece in textwrap.wrap(line.strip(), _REPORT_COLUMNS):
                style = {"font_family": "monospace", "fill": _INK if inner else _FAULT}
                self._text(_MARGIN + 24 * inner, y, piece, **style)
                y += _LINE
        return y

    def _x(self, time: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT - 3) * time / (self._recording.end or 1)

    def _place(self, point: Point) -> tuple[float, float]:
        return self._x(point.time) + 1, self._tops[point.row] + point.thread * _STRIPE + 3

    def _text(self, x: float, y: float, text: str, **style: Any) -> None:
        self._add("text", x=x, y=y, **{"font_size": 12, "fill": _INK, **style}).text = text

    def _add(self, tag: str, hint: str = "", **attributes: Any) -> ElementTree.Element:
        """`hint` shows when the pointer rests on the shape."""
        element = ElementTree.SubElement(self._root, tag)
        for name, value in attributes.items():
            text = f"{value:.1f}" if isinstance(value, float) else str(value)
            element.set(name.replace("_", "-"), text)
        if hint:
            ElementTree.SubElement(element, "title").text = hint
        return element


def _points(*corners: tuple[float, float]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in corners)
