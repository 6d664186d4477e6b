from types import SimpleNamespace

before, after = [], []


def _register(hooks, hook):
    hooks.append(hook)
    return SimpleNamespace(remove=lambda: hooks.remove(hook))


def register_module_forward_pre_hook(hook):
    return _register(before, hook)


def register_module_forward_hook(hook, *, always_call):
    return _register(after, hook)


class Module:
    def named_modules(self, prefix=""):
        yield prefix, self
        for name, child in vars(self).get("_modules", {}).items():
            if child is not None:
                yield from child.named_modules(f"{prefix}.{name}")

    def __setattr__(self, name, child):
        vars(self).setdefault("_modules", {})[name] = vars(self)[name] = child

    def _wrapped_call_impl(self):
        for hook in before:
            assert hook(self, ()) is None
        try:
            self.forward()
        finally:
            for hook in after:
                assert hook(self, (), None) is None

    __call__ = _wrapped_call_impl
