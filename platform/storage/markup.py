"""Tables in Markdown and LaTeX, in which a user's words stay words."""

import re
from collections.abc import Sequence

_LATEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # At the start of a row, these would be read as options of the line break before it.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "−": "$-$",
}


def one_line(words: str) -> str:
    """Without line breaks, control characters, or the lone surrogates of a file name that is not valid Unicode."""
    return " ".join("".join(character if character.isprintable() else " " for character in words).split())


def markdown_text(words: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&!~$])", r"\\\1", one_line(words))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(markdown_text, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def latex_text(words: str) -> str:
    return one_line(words).translate(str.maketrans(_LATEX))


def latex_table(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]], *, text_columns: int) -> str:
    """A float that needs booktabs and graphicx, and shrinks to the line's width. Later columns are set flush right."""
    head, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in (header, *rows))
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{latex_text(caption)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * text_columns}{'r' * (len(header) - text_columns)}}}",
        *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines)
