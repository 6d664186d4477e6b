"""Short names for C++ kernels."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain, zip_longest

_TOKEN = re.compile(r"[<>()]|[^<>()]+")
_NAMESPACES = re.compile(r"(?:\w+::)+")
_WORD = re.compile(r"[A-Za-z_]\w{3,}")
# What a generic kernel was instantiated with usually says what it does.
_DESCRIPTIVE = re.compile(r"[Ff]unctor|[Kk]ernel|Ops?$|Epilogue|_cuda$|^cutlass_|_impl$")
# The function that a lambda was written in.
_ENCLOSING = re.compile(r"(\w{4,})(?:<[^()]*>)?\([^()]*\)::[{\[]lambda")
_MOST_DIFFERENCES = 4
_WRAPPER = re.compile(r"Kernel2?|device_kernel")
_GENERIC = re.compile(
    r"gpu_kernel_impl\w*|gpu_\w*kernel\w*|[AB]?(?:Unary|Binary)Functor|ReduceOp|Kernel2?|cudnnKernel\w+"
    r"|(?:Pointwise|Binary|Unary)Op\w*Functor|Kernel_traits|\w+_kernel_traits"
)


def short_name(name: str) -> str:
    """A function's own name, with the template argument that tells most about it.

    Anything that is not a C++ signature comes back as it is.
    """
    plain = name.replace("(anonymous namespace)::", "").replace("<unnamed>::", "")
    # cuDNN cuts its longest names short, before their brackets close.
    if not plain.endswith((")", ">")) and not (plain.startswith("void ") and "<" in plain):
        return name
    outside, arguments, angles, parentheses = "", "", 0, 0
    for token in _TOKEN.findall(plain):
        if token == "(" and not angles:
            break
        # Between parentheses, < and > are comparisons.
        parentheses += (token == "(") - (token == ")")
        angles += token == "<" and not parentheses
        if angles:
            arguments += token
        else:
            outside += token
            # What came before the last word is the return type.
            arguments = "" if len(token.split()) > 1 or token.startswith(" ") else arguments
        angles -= token == ">" and not parentheses and angles > 0
    words = outside.split()
    if not words or outside.endswith(" ") or (len(words) > 1 and "<" not in plain):
        return name
    function = _NAMESPACES.sub("", words[-1])
    if function == "kernel":
        function = "::".join(words[-1].split("::")[-2:])
    hints = _WORD.findall(_NAMESPACES.sub("", arguments))
    descriptive = (h for h in hints if _DESCRIPTIVE.search(h) and not _GENERIC.fullmatch(h))
    enclosing = (h for h in _ENCLOSING.findall(arguments) if not _GENERIC.fullmatch(h))
    if hint := next(chain(descriptive, enclosing), None):
        return hint if _WRAPPER.fullmatch(function) else f"{function}<{hint}>"
    return function + _NAMESPACES.sub("", arguments)


def distinct_names(names: Iterable[str]) -> dict[str, str]:
    """The short name of each. Those that would be the same get the words where they differ."""
    short = {name: short_name(name) for name in names}
    # A namespace tells names apart only if nothing else does.
    return told_apart(
        short,
        lambda name, marks: short[name] + marks,
        lambda name: re.findall(r"\w+", f"{_NAMESPACES.sub('', name)} {name}"),
    )


def told_apart(
    names: Iterable[str], label: Callable[[str, str], str], words: Callable[[str], list[str]]
) -> dict[str, str]:
    """Labels, each made of a name and its marks: the first `words` in which it is unlike others."""
    marks = dict.fromkeys(names, "")
    for _ in range(_MOST_DIFFERENCES):
        groups = defaultdict(list)
        for name, mark in marks.items():
            groups[label(name, mark)].append(name)
        for group in (group for group in groups.values() if len(group) > 1):
            columns = zip_longest(*map(words, group), fillvalue="")
            differing = next((column for column in columns if len(set(column)) > 1), ())
            for name, word in zip(group, differing, strict=False):
                marks[name] += f" [{word}]" if word else ""
    return {name: label(name, mark) for name, mark in marks.items()}
