import pytest
import torch

from repros.compare import sketches
from repros.compare.inside.sketching import sketch_of


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("shape", [(), (8,), (31, 31), (64, 128), (3, 200_001)])
@pytest.mark.parametrize("where", ["everywhere", "one element", "one amount"])
def test_sketches_are_as_far_apart_as_their_tensors(shape, where):
    one, change = drawn(*shape), drawn(*shape, seed=1) if where == "everywhere" else torch.ones(shape)
    if where == "one element":
        change.view(-1)[:-1] = 0
    ratio = sketches.gap(sketch_of(one), sketch_of(one + change)) / change.norm()
    assert (0.6 if where == "everywhere" else 0.2) < ratio < (1.4 if where == "everywhere" else 3)


def test_layout_does_not_matter_and_order_does():
    images = drawn(2, 3, 5, 5)
    assert sketches.is_same(sketch_of(images), sketch_of(images.contiguous(memory_format=torch.channels_last)))
    assert not sketches.agree(sketch_of(images), sketch_of(images.transpose(2, 3)))


def test_one_last_place_among_a_million_is_rounding_and_not_the_same():
    other = (one := drawn(1_000_000)).clone()
    other[777] = other[777].nextafter(torch.tensor(9.0))
    assert sketches.agree(sketch_of(one), sketch_of(other))
    assert not sketches.is_same(sketch_of(one), sketch_of(other))


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo().min, -torch.inf])
def test_a_mask_hides_no_difference(fill):
    mask = torch.full((16, 16), fill).triu(1)
    one, other = (sketch_of(drawn(16, 16) * each + mask, may_be_masked=True) for each in (1, 1.06))
    assert not sketches.agree(one, other)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.float16, torch.complex64])
def test_each_dtype(dtype):
    one, other = ((drawn(100, seed=seed) > 0).to(dtype) for seed in (0, 1))
    assert sketches.is_same(sketch_of(one), sketch_of(one.clone()))
    assert not sketches.agree(sketch_of(one), sketch_of(other))


def test_half_precision_has_its_own_tolerance():
    exact = drawn(1000)
    assert sketches.agree(sketch_of(exact), sketch_of(exact.bfloat16()))
    assert not sketches.agree(sketch_of(exact), sketch_of(exact.bfloat16().float()))
