"""Writes over saved tensors: loud, silent and harmless."""

import contextlib
import ctypes
import threading

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import repros
from repros.compat import torch_since
from tests.explainer.marks import assert_marked, assert_quiet, leaf, spoil, watch

LOUD, SILENT, HARMLESS = [], [], []


def listed(kind):
    return lambda program: kind.append(program) or program


def aliasing_hooks():
    return saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)


@listed(LOUD)
def method():
    y = leaf(3).exp()  # SAVED
    y.clamp_(max=1)  # WRITE
    y.sum().backward()


@listed(LOUD)
def out_argument():
    other = torch.ones(3)
    y = leaf(3) * other  # SAVED
    torch.add(other, 1, out=other)  # WRITE
    y.sum().backward()


@listed(LOUD)
def disjoint_slice_with_a_shared_counter():
    x = leaf(4) * 1
    y = x[:2].sin()  # SAVED
    x[2:] = 0  # WRITE
    y.sum().backward()


@listed(LOUD)
def change_of_shape_only():
    x = leaf(2, 3) * 1
    y = x.sin()  # SAVED
    x.unsqueeze_(0)  # WRITE
    y.sum().backward()


@listed(LOUD)
def after_a_harmless_write_through_data():
    other = torch.ones(3)
    y = leaf(3) * other  # SAVED
    other.data.mul_(1)
    other.add_(1)  # WRITE
    other.add_(1)
    y.sum().backward()


@listed(LOUD)
def foreach_optimizer():
    layer = nn.Linear(3, 3)
    y = layer(leaf(2, 3)).sum()  # SAVED
    y.backward(retain_graph=True)
    torch.optim.Adam(layer.parameters(), foreach=True).step()  # WRITE
    y.backward()


@listed(LOUD)
def embedding_with_max_norm():
    table = nn.Embedding(4, 3, max_norm=0.1)
    y = leaf(2, 4) @ table.weight  # SAVED
    z = table(torch.tensor([0, 1]))  # WRITE
    (y + z).sum().backward()


@listed(LOUD)
def input_of_a_non_reentrant_checkpoint():
    x = leaf(3) * 1
    y = checkpoint(torch.sin, x, use_reentrant=False)  # SAVED
    x += 1  # WRITE
    y.sum().backward()


@listed(LOUD)
def library_layers_in_a_reentrant_checkpoint():
    layers = nn.Sequential(nn.Sigmoid(), nn.ReLU(inplace=True))
    y = checkpoint(layers, leaf(3), use_reentrant=True)  # SAVED, WRITE
    y.sum().backward()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


@listed(LOUD)
def custom_function():
    x = leaf(3) * 1
    y = Square.apply(x)  # SAVED
    x.zero_()  # WRITE
    y.sum().backward()


@listed(LOUD)
def written_by_a_hook_during_backward():
    other = torch.ones(3)
    y = leaf(3) * other  # SAVED
    z = y + 1
    z.register_hook(lambda grad: (other.add_(1), None)[1])  # WRITE
    z.sum().backward()


@listed(LOUD)
def second_derivative():
    x, scale = leaf(3), torch.ones(3)
    (first,) = torch.autograd.grad(x.sin(), x, scale, create_graph=True)  # SAVED
    scale.add_(1)  # WRITE
    first.sum().backward()


LIBRARY = torch.library.Library("test_overwritten", "DEF")
LIBRARY.define("double_(Tensor(a!) x) -> Tensor(a!)")
LIBRARY.impl("double_", lambda x: x.mul_(2), "CPU")


@listed(LOUD)
def extension_whose_kernel_moves_the_counter():
    other = torch.ones(3)
    y = leaf(3) * other  # SAVED
    torch.ops.test_overwritten.double_(other)  # WRITE
    y.sum().backward()


@listed(SILENT)
def after_a_write_that_does_no_harm():
    y = leaf(3).relu()  # SAVED
    y.data.mul_(2)
    y.data.zero_()  # WRITE
    y.data.sub_(1)
    y.sum().backward()


@listed(SILENT)
def assigning_data_that_a_checkpoint_reads_through_a_view():
    layer = nn.Linear(3, 3, bias=False)
    y = checkpoint(layer, leaf(2, 3), use_reentrant=True)  # SAVED
    layer.weight.data = layer.weight.data - 0.5  # WRITE
    y.sum().backward()


@listed(SILENT)
def weight_that_a_checkpoint_took_from_autocasts_cache():
    layer = nn.Linear(3, 3)
    with torch.autocast("cpu"):
        layer(leaf(2, 3))
        y = checkpoint(layer, leaf(2, 3), use_reentrant=False)  # SAVED
    layer.weight.data.add_(1)  # WRITE
    y.sum().backward()


@listed(SILENT)
def row_that_a_checkpoint_looks_up():
    table = torch.ones(4, 3)
    block = lambda x: (x * (table + 1).t()[:, [0, 1]].sum(1)).sin()  # noqa: E731  # SAVED
    y = checkpoint(block, leaf(3), use_reentrant=False)
    table[1] = 0  # WRITE
    y.sum().backward()


@listed(SILENT)
def through_data():
    y = leaf(3).exp()  # SAVED
    y.data.mul_(2)  # WRITE
    y.sum().backward()


@listed(SILENT)
def assigning_data():
    layer = nn.Linear(3, 3, bias=False)
    y = leaf(3, 3) * layer.weight  # SAVED
    layer.weight.data = layer.weight.data + 1  # WRITE
    y.sum().backward()


@listed(SILENT)
def under_hooks_that_alias():
    with aliasing_hooks():
        y = leaf(3).exp()  # SAVED
    y[0] += 5  # WRITE
    y.sum().backward()


@listed(SILENT)
def under_hooks_that_copy_too_late():
    with saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.clone):
        y = leaf(3).exp()  # SAVED
    y += 1  # WRITE
    y.sum().backward()


@listed(SILENT)
def under_save_on_cpu():
    with save_on_cpu():
        y = leaf(3).exp()  # SAVED
        y.neg_()  # WRITE
    y.sum().backward()


@listed(SILENT)
def in_nested_checkpoints():
    def inner(x):
        y = x.exp()  # SAVED
        y *= 2  # WRITE
        return y.sin()

    outer = lambda x: checkpoint(inner, x.cos(), use_reentrant=False).cos()  # noqa: E731
    checkpoint(outer, leaf(3), use_reentrant=False).sum().backward()


@listed(SILENT)
def frozen_statistics_then_a_training_forward():
    norm = nn.BatchNorm1d(3).eval()
    y = norm(leaf(4, 3))  # SAVED
    norm.train()(leaf(4, 3))  # WRITE
    y.square().sum().backward()


@listed(SILENT)
def parameter_that_a_reentrant_checkpoint_reads_again():
    weight = leaf(3)
    block = lambda x: (x + weight).sin()  # noqa: E731  # SAVED
    y = checkpoint(block, leaf(3), use_reentrant=True)
    with torch.no_grad():
        weight += 1  # WRITE
    y.sum().backward()


@listed(SILENT)
def buffer_that_a_non_reentrant_checkpoint_reads_again():
    shift = torch.ones(3)
    block = lambda x: (x + shift).sin()  # noqa: E731  # SAVED
    y = checkpoint(block, leaf(3), use_reentrant=False)
    shift.mul_(3)  # WRITE
    y.sum().backward()


@listed(SILENT)
def backward_on_another_thread():
    def block(x):
        y = x.exp()  # SAVED
        y *= 2  # WRITE
        return y.sin()

    thread = threading.Thread(target=checkpoint(block, leaf(3), use_reentrant=False).sum().backward)
    thread.start()
    thread.join()


@listed(HARMLESS)
def disjoint_slices_interleaved():
    x = leaf(4, 2) * 1
    with aliasing_hooks():
        y = x[:, 0].sin()
    x[:, 1] = 0
    y.sum().backward()


@listed(HARMLESS)
def row_that_a_checkpoint_never_looks_up():
    table = torch.ones(4, 3)
    y = checkpoint(lambda x: (x * (table + 1).t()[:, [0, 1]].sum(1)).sin(), leaf(3), use_reentrant=False)
    table[3] = 0
    y.sum().backward()


@listed(HARMLESS)
def buffer_that_a_checkpoint_needs_only_for_its_shape():
    average = torch.zeros(3)
    y = checkpoint(lambda x: x * torch.ones_like(average), leaf(3), use_reentrant=True)
    average += 1
    y.sum().backward()


@listed(HARMLESS)
def unchanged_value():
    y = leaf(3).exp()
    y.data.clamp_(min=0)
    y.sum().backward()


@listed(HARMLESS)
def changed_and_put_back():
    y = leaf(3).exp()
    y.data.neg_()
    y.data.neg_()
    y.sum().backward()


@listed(HARMLESS)
def statistics_that_training_backward_ignores():
    norm = nn.BatchNorm1d(3)
    y = norm(leaf(4, 3)) + checkpoint(norm, leaf(4, 3) * 2, use_reentrant=False)
    y = y + checkpoint(norm, leaf(4, 3) * 3, use_reentrant=True)
    norm.running_var.data.add_(1)
    y.square().sum().backward()


@listed(HARMLESS)
def value_that_the_formula_does_not_notice():
    block = lambda x: F.dropout(x.relu(), 0.5, inplace=True).sin()  # noqa: E731
    checkpoint(block, leaf(16), use_reentrant=False).sum().backward()


@listed(HARMLESS)
def input_that_backward_needs_only_for_its_shape():
    x = leaf(1, 1, 4, 4) * 1
    y = F.max_pool2d(x, 2)
    x.data.zero_()
    y.sum().backward()


@listed(HARMLESS)
def hooks_that_copy():
    with saved_tensors_hooks(lambda t: t.detach().half(), lambda t: t.float()):
        y = leaf(3).exp()
    y += 1
    y.sum().backward()


@listed(HARMLESS)
def output_of_a_checkpoint():
    y = checkpoint(torch.exp, leaf(3), use_reentrant=False)
    y += 1
    y.sum().backward()


@listed(HARMLESS)
def average_kept_inside_a_checkpoint():
    average = torch.zeros(3)

    def block(x):
        average.copy_(0.9 * average + 0.1 * x.detach())
        return x.sin()

    checkpoint(block, leaf(3), use_reentrant=True).sum().backward()


@listed(HARMLESS)
def graph_that_never_runs_backward():
    y = leaf(3).exp()
    y += 1


@listed(HARMLESS)
def storage_freed_and_refilled_as_in_fsdp():
    weight = torch.ones(3)
    y = leaf(3) * weight
    weight.untyped_storage().resize_(0)
    weight.untyped_storage().resize_(12)
    weight.data.copy_(torch.ones(3))
    y.sum().backward()


@listed(SILENT)
def an_operator_that_spoils_its_own_save():
    y = leaf(3) * 1
    y.mul_(y.data)  # SAVED WRITE
    y.sum().backward()


@listed(SILENT)
def under_vmap():
    y = leaf(2, 3).exp()  # SAVED
    torch.vmap(lambda row: row.mul_(2))(y.data)  # WRITE
    y.sum().backward()


@listed(LOUD)
def moved_to_other_memory():
    other = torch.ones(3)
    y = leaf(3) * other  # SAVED
    other.set_(torch.zeros(3))  # WRITE
    y.sum().backward()


@listed(SILENT)
def by_a_callback():
    y = leaf(3).exp()  # SAVED
    y.detach().map_(torch.ones(3), lambda one, other: one + other)  # WRITE
    y.sum().backward()


@listed(SILENT)
def change_of_shape_under_hooks():
    x = leaf(3, 3) * 1
    with saved_tensors_hooks(lambda t: t, lambda t: t):
        y = x.sin()  # SAVED
    x.t_()  # WRITE
    y.sum().backward()


@listed(HARMLESS)
def change_of_shape_that_broadcasts_under_hooks():
    x = leaf(3) * 1
    with saved_tensors_hooks(lambda t: t, lambda t: t):
        y = x.sin()
    x.unsqueeze_(0)
    y.sum().backward()


@listed(SILENT)
def under_hooks_that_round_too_late():
    x = leaf(3) * 1.1
    with saved_tensors_hooks(torch.Tensor.detach, lambda t: t.half().float()):
        y = x.sin()  # SAVED
    x += 1  # WRITE
    y.sum().backward()


@listed(SILENT)
def input_of_a_reentrant_checkpoint_in_a_non_reentrant_one():
    def outer(x):
        x = x * 2
        y = checkpoint(torch.sin, x, use_reentrant=True)
        x.data.mul_(2)  # WRITE
        return y.sin()

    checkpoint(outer, leaf(3), use_reentrant=False).sum().backward()  # SAVED


@listed(HARMLESS)
def read_through_numpy():
    y = leaf(3).exp()
    y.detach().numpy().sum()
    y.sum().backward()


def names(programs):
    return pytest.mark.parametrize("program", programs, ids=lambda program: program.__name__)


@names(LOUD)
def test_a_loud_fault_is_named_and_still_raises(program, explained):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        program()
    findings, error = explained(program)
    assert type(error) is RuntimeError
    assert "modified by an inplace operation" in str(error)
    assert_marked(findings, silent=False)


def test_the_input_of_a_checkpoint_is_not_put_down_to_the_node_that_asked_for_it(explained):
    (finding,), _ = explained(input_of_a_non_reentrant_checkpoint)
    assert [each["op"] for each in finding["places"] if each["role"] == "saved"] == ["read again by the recomputation"]


@names([method, out_argument, disjoint_slice_with_a_shared_counter, foreach_optimizer, custom_function])
def test_the_error_reads_as_pytorchs_own(program, explained):
    with pytest.raises(RuntimeError) as native:
        program()
    assert str(explained(program)[1]).partition("Hint")[0] == str(native.value).partition("Hint")[0]


@names(SILENT)
def test_a_silent_fault_is_named(program, explained):
    program()
    findings, error = explained(program)
    assert error is None
    assert_marked(findings, silent=True)


@names(HARMLESS)
def test_a_write_that_cannot_change_the_gradient_is_no_fault(program, explained):
    assert explained(program) == ([], None)


@pytest.mark.skipif(not torch_since("2.4"), reason="fused Adam runs on the CPU from torch 2.4")
def test_a_fused_step_names_the_parameter_and_its_module(explained):
    model = nn.Sequential(nn.Tanh(), nn.Linear(3, 1))

    def program():
        y = model(leaf(2, 3)).sum()  # SAVED
        y.backward(retain_graph=True)
        torch.optim.Adam(model.parameters(), fused=True).step()  # WRITE
        y.backward()

    findings, _ = explained(program)
    assert_marked(findings, silent=True)
    assert findings[0]["name"] == "Sequential.1.weight"
    assert findings[0]["saved"]["module"] == "Sequential.1 (Linear)"
    assert findings[0]["write"]["op"] == "aten._fused_adam_.default"
    assert findings[0]["case"] == "step-before-backward"


@pytest.mark.skipif(not torch_since("2.4"), reason="custom_op came with torch 2.4")
@pytest.mark.parametrize("declared", [["x"], []], ids=["declared", "undeclared"])
def test_a_custom_op_still_raises_and_is_named_or_else_its_line_is(declared, explained):
    @torch.library.custom_op(f"test_overwritten::add{len(declared)}", mutates_args=declared)
    def add(x: torch.Tensor) -> torch.Tensor:
        return x.add_(1) / 2

    def program():
        other = torch.ones(3)
        y = leaf(3) * other
        add(other)
        y.sum().backward()

    (finding,), error = explained(program)
    assert type(error) is RuntimeError
    assert finding["write"]["source"] == ("add(other)" if declared else "return x.add_(1) / 2")


def test_a_collective_raises_exactly_where_it_would(group, explained):
    def program():
        other = torch.ones(3)
        y = leaf(3) * other  # SAVED
        torch.distributed.all_gather([other], torch.zeros(3))  # WRITE
        y.sum().backward()

    findings, error = explained(program)
    with pytest.raises(RuntimeError) if error else contextlib.nullcontext():
        program()
    assert_marked(findings, silent=error is None)


def test_a_write_in_a_closure_is_not_the_optimizers(explained):
    (finding,), _ = explained(lambda: torch.optim.SGD([leaf(1)], lr=1).step(spoil))
    assert "out of place" in finding["advice"]


def test_a_view_is_described(explained):
    (finding,), _ = explained(disjoint_slice_with_a_shared_counter)
    assert "separate slices of one tensor" in finding["alias"]
    assert finding["case"] == "uniformer-dpe"


def test_a_fault_that_repeats_is_reported_once(explained):
    findings, _ = explained(lambda: [through_data() for _ in range(5)])
    assert len(findings) == 1


def write_through_pointer(tensor):
    ctypes.memset(tensor.data_ptr(), 0, 4)


def write_through_numpy(tensor):
    tensor.detach().numpy()[:] = tensor.detach().numpy()[::-1].copy()


def write_and_bump(tensor):
    write_through_pointer(tensor)
    torch.autograd.graph.increment_version(tensor)


def write_through_dlpack(tensor):
    torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor.data)).add_(1)


@pytest.mark.parametrize("write", [write_through_pointer, write_through_numpy, write_through_dlpack, write_and_bump])
def test_a_raw_write_gets_no_guessed_line(write, explained):
    def program():
        y = leaf(3).exp()  # SAVED
        y.data.mul_(1)
        write(y)
        y.data.mul_(1)
        y.sum().backward()

    (finding,), _ = explained(program)
    assert finding["write"] is None
    assert finding["silent"] == (write is not write_and_bump)
    assert "SAVED" in finding["saved"]["source"]
    assert "Cannot tell" in finding["cause"]


def test_a_graph_from_before_the_block_gets_no_guessed_line(explained):
    y = leaf(3).exp()
    (finding,), error = explained(lambda: y.add_(1).sum().backward())
    assert (finding["saved"], finding["write"], type(error)) == (None, None, RuntimeError)


def test_the_block_prints_its_findings_and_lets_the_error_through(capsys):
    with pytest.raises(RuntimeError, match="inplace"), repros.explain():
        method()
    printed = capsys.readouterr().err
    assert "y.clamp_(max=1)" in printed
    assert "repros show inplace-activation" in printed


def test_a_thread_that_began_earlier_may_run_backward(explained):
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()

        def program():
            def block(x):
                y = x.exp()  # SAVED
                y *= 2  # WRITE
                return y.sin()

            pool.submit(checkpoint(block, leaf(3), use_reentrant=True).sum().backward).result()

        assert_marked(explained(program)[0], silent=False)


def test_running_statistics_whose_address_has_left_torch_are_sound():
    def program():
        norm = torch.nn.BatchNorm1d(3)
        for _ in range(2):
            norm(torch.randn(4, 3)).square().sum().backward()
            norm.running_mean.data_ptr()  # as safetensors does

    assert_quiet(watch(program))


def test_lazy_layers_that_are_loaded_before_they_have_run():
    def program():
        model = torch.nn.LazyLinear(2)
        model.load_state_dict(torch.nn.LazyLinear(2).state_dict())
        model(torch.ones(3)).sum().backward()

    assert_quiet(watch(program))
