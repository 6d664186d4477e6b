"""Short names for C++ kernels."""

import re

_TOKEN = re.compile(r"[<>()]|[^<>()]+")
_NAMESPACES = re.compile(r"(?:\w+::)+")
_WORD = re.compile(r"[A-Za-z_]\w{3,}")
# What a generic kernel was instantiated with usually says what it does.
_TELLING = re.compile(r"[Ff]unctor|[Kk]ernel|Ops?$|Epilogue|_cuda$|^cutlass_|_impl$")
_WRAPPER = re.compile(r"Kernel2?|device_kernel")
_PLUMBING = re.compile(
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
    outside, arguments, depth = "", "", 0
    for token in _TOKEN.findall(plain):
        if token == "(" and depth == 0:
            break
        depth += token in "<("
        if depth == 0:
            outside += token
        else:
            arguments += token
        depth -= token in ">)"
    words = outside.split()
    if not words or outside.endswith(" ") or (len(words) > 1 and not arguments):
        return name
    function = _NAMESPACES.sub("", words[-1])
    hints = _WORD.findall(_NAMESPACES.sub("", arguments))
    telling = (h for h in hints if _TELLING.search(h) and not _PLUMBING.fullmatch(h))
    if hint := next(telling, None):
        return hint if _WRAPPER.fullmatch(function) else f"{function}<{hint}>"
    return function + _NAMESPACES.sub("", arguments)
