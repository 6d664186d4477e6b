"""The line at the foot of the screen."""

from rich.segment import Segment

from gpuscope.tui.widgets.drawing import Drawing, Line, bar, width_of


class Status(Drawing):
    """The keys worth knowing, then what is being read and what is selected."""

    def __init__(self) -> None:
        super().__init__()
        self.hints = self.selection = ""
        self.progress: float | None = None

    def draw(self, width: int, height: int) -> list[Line]:
        right: Line = []
        if self.progress is not None:
            done = self.styled(bar(self.progress, 6), "accent", on="selection")
            right += [self.styled(" reading ", "quiet"), done, Segment(" ")]
        if self.selection:
            right.append(self.styled(f" {self.selection} ", "warning", "reverse"))
        left: Line = []
        for words in f"? help, {self.hints}".split(", "):
            keys, _, meaning = words.partition(" ")
            hint = [self.styled(f" {keys}", "accent", "bold"), self.styled(f" {meaning} ", "quiet")]
            if width_of(left + hint + right) <= width:
                left += hint
        return [[*left, Segment(" " * (width - width_of(left + right))), *right]]
