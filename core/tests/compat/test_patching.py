"""A patch acts for one thread, and leaves no trace."""

import contextlib
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from etx._compat import patching


def doubled(original, *args, **kwargs):
    return 2 * original(*args, **kwargs)


def library():
    class Base:
        def method(self, x):
            return x

        @staticmethod
        def static(x):
            return x

        @classmethod
        def bound(cls, x):
            return x * cls.factor

    return Base, type("Derived", (Base,), {"factor": 1})


@pytest.mark.parametrize("name", ["method", "static", "bound"])
@pytest.mark.parametrize("place", ["base", "derived", "instance"])
def test_only_this_thread_is_patched_and_an_error_puts_the_attribute_back(place, name):
    base, derived = library()
    instance = derived()
    owner = {"base": base, "derived": derived, "instance": instance}[place]
    before = dict(vars(owner))
    with ThreadPoolExecutor(1) as other, patching.patch(owner, name, doubled):
        assert (getattr(instance, name)(x=3), other.submit(getattr(instance, name), 3).result()) == (6, 3)
    with pytest.raises(TypeError), patching.patch(owner, name, doubled):
        getattr(instance, name)()
    assert dict(vars(owner)) == before


def test_an_inner_patch_gets_the_outer_one_as_its_original():
    table = {"key": abs}
    with patching.patch(table, "key", doubled):
        with patching.patch(table, "key", doubled):
            assert table["key"](-1) == 4
        kept: patching.Function = table["key"]
        assert kept(-1) == 2
    assert (table, kept(-1)) == ({"key": abs}, 1)


def test_two_threads_may_leave_in_the_order_in_which_they_came():
    owner, theirs = types.SimpleNamespace(function=abs), contextlib.ExitStack()
    with ThreadPoolExecutor(1) as other:
        other.submit(theirs.enter_context, patching.patch(owner, "function", doubled)).result()
        with patching.patch(owner, "function", lambda _, x: "ours"):
            assert other.submit(owner.function, -1).result() == 2
            other.submit(theirs.close).result()
            assert (owner.function(-1), other.submit(owner.function, -1).result()) == ("ours", 1)
    assert owner.function is abs


def test_a_missing_name_is_an_error_unless_it_has_a_default():
    module = types.ModuleType("library")
    with pytest.raises(AttributeError, match="len"), patching.patch(module, "len", doubled):
        pass
    with patching.patch(module, "len", doubled, default=len):
        assert module.len("ab") == 4
    assert not hasattr(module, "len")


def test_dynamo_follows_a_patch_in_the_body_of_control_flow(module_of):
    owner = types.SimpleNamespace(function=torch.neg)
    model = module_of(lambda _, x: torch.cond(x.sum() > 0, lambda x: owner.function(x), torch.clone, (x,)))
    with patching.patch(owner, "function", doubled):
        patched = torch.export.export(model, (torch.ones(1),))
    plain = torch.export.export(model, (torch.ones(1),))
    assert [program.module()(torch.ones(1)).item() for program in (patched, plain)] == [-2, -1]
